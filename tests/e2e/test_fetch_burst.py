"""A burst of real runs arrives with its cost, scores and feedback, for little more than one request a trace."""

import json
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import pytest
from mastra_app import MastraApp, iso, mastra_app, now, wait_for_rows

from builders import run_import

RUNS = 250
TOTALS = json.dumps(["mastra_model_total_input_tokens", "mastra_model_total_output_tokens"])
VERSIONS = ["1.51.0", "1.85.0"]
SERVERS = [(version, store) for version in VERSIONS for store in ("vnext", "duckdb")]


class Burst(NamedTuple):
    app: MastraApp
    trace_ids: list[str]  # The score and the rating of each are its position here.
    sessions: dict[str, object]
    requests: int


@pytest.fixture(scope="module")
def servers(kitaru):
    """Servers of this module's own, as DuckDB grows slow with so many runs, and fails some empty listings."""
    with ExitStack() as stack:
        yield {server: stack.enter_context(mastra_app(*server, kitaru.env)) for server in SERVERS}


@pytest.fixture(scope="module")
def bursts(servers):
    """Return the start, the trace ids and the end of a burst on each server. One ages while the next runs."""
    return {server: (now(), servers[server].control("agentBurst", count=RUNS), now()) for server in SERVERS}


@pytest.fixture(scope="module", params=SERVERS, ids="-".join)
def burst(request, bursts, servers, fetch):
    app, (since, trace_ids, until) = servers[request.param], bursts[request.param]
    wait_for_rows(until)
    app.control("takeRequests")

    sessions = sessions_by_id(fetch(app, f"--since {since} --until {until}").traces)
    return Burst(app, trace_ids, sessions, len(app.control("takeRequests")))


def sessions_by_id(traces):
    sessions, failures = run_import(traces)
    assert failures == []
    return {session.external_id: session for session in sessions}


def judgements(sessions):
    facts = {trace_id: session.metadata["mastra"] for trace_id, session in sessions.items()}
    return {
        trace_id: [row["score"] for row in mastra["scores"]] + [row["value"] for row in mastra["feedback"]]
        for trace_id, mastra in facts.items()
    }


def positions(trace_ids):
    return {trace_id: [position, position] for position, trace_id in enumerate(trace_ids)}


def test_every_run_arrives_with_its_own_score_and_rating(burst):
    assert judgements(burst.sessions) == positions(burst.trace_ids)


def test_every_run_costs_what_mastra_says_when_it_is_asked_about_that_run_alone(burst):
    for trace_id in burst.trace_ids:
        rows = burst.app.get("/metrics", traceId=trace_id, name=TOTALS)["metrics"]
        mastras_total = round(sum(Decimal(str(row["estimatedCost"])) for row in rows), 12)
        assert sum(node.cost or 0 for node in burst.sessions[trace_id].nodes) == mastras_total > 0


def test_it_takes_little_more_than_one_request_a_trace(burst):
    assert RUNS < burst.requests <= 1.3 * RUNS


@pytest.mark.parametrize("version", VERSIONS)
def test_an_old_window_brings_the_feedback_that_was_given_today(servers, fetch, version):
    app, start = servers[version, "duckdb"], datetime.now(UTC) - timedelta(days=20)
    old = app.copies(app.run("tool_run")["trace_id"], [start + timedelta(seconds=number) for number in range(30)])
    app.control("giveFeedback", traceId=old[7], comment="Wrong parcel.")

    traces = fetch(app, f"--since {iso(start)} --until {iso(start + timedelta(minutes=1))}").traces
    comments = [(trace["traceId"], row["comment"]) for trace in traces for row in trace.get("feedback", ())]
    assert (len(traces), comments) == (len(old), [(old[7], "Wrong parcel.")])


def test_scores_and_ratings_that_were_written_in_bulk_all_arrive_though_duckdb_orders_them_at_random(servers, fetch):
    app, since = servers["1.85.0", "duckdb"], now()
    trace_ids = app.control("agentBurst", count=RUNS, inBulk=True)
    app.wait_for_clock()

    assert judgements(sessions_by_id(fetch(app, f"--since {since}").traces)) == positions(trace_ids)
