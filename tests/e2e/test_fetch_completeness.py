"""Ways in which a real Mastra server makes a simple client lose traces, or take them half-finished."""

import json
import secrets
from datetime import UTC, datetime, timedelta

import pytest
from expectations import billed, trace_ids
from fetching import held
from mastra_app import iso, now

from builders import run_import, total

BURST = 450
TIE = 250  # A page holds 100 rows.

each_store = pytest.mark.parametrize("store", ["postgres", "duckdb"])
each_version = pytest.mark.parametrize("version", ["1.51.0", "1.85.0"])


def input_tokens(trace):
    (session,), _ = run_import(trace)
    return total(session)


def outside_parent():
    return {"traceId": secrets.token_hex(16), "parentSpanId": secrets.token_hex(8)}


@each_store
def test_a_burst_of_concurrent_runs_arrives_whole(apps, fetch, store):
    app, since = apps("1.85.0", store), now()
    started = app.control("burst", count=BURST)
    app.wait_for_clock()

    assert len(set(started)) == BURST
    assert sorted(fetch(app, f"--since {since}").ids) == sorted(started)


@each_store
def test_more_runs_in_one_millisecond_than_a_page_holds_arrive_whole(apps, fetch, store):
    app, instant, tick = apps("1.85.0", store), datetime.now(UTC) - timedelta(days=100), timedelta(milliseconds=1)
    (original,) = app.control("burst", count=1)
    before, *tied, after = app.copies(original, [instant - tick, *[instant] * TIE, instant + tick])

    first, *between, last = fetch(app, f"--since {iso(instant - tick)} --until {iso(instant + 2 * tick)}").ids
    assert (first, sorted(between), last) == (before, sorted(tied), after)


@each_version
def test_a_root_under_an_outside_parent_arrives_once_and_no_inner_run_passes_for_a_root(apps, fetch, version):
    app, since = apps(version, "duckdb"), now()
    runs = [app.run("subagent", **outside_parent()), app.run("workflow", **outside_parent())]
    runs += [app.run("subagent"), app.run("scored")]
    app.wait_for_clock()

    assert fetch(app, f"--since {since}").ids == trace_ids(runs)
    assert fetch(app, f"--since {since} --agent support").ids == trace_ids([runs[0], runs[2]])
    assert fetch(app, f"--since {since} --agent billing").ids == []


def test_core_1_51_does_not_list_a_root_under_an_outside_parent_so_that_only_its_branches_show_it(apps):
    app, since = apps("1.51.0", "duckdb"), now()
    run, window = app.run("tool_run", **outside_parent()), json.dumps({"start": since})

    assert app.get("/traces", startedAt=window)["spans"] == []
    assert {row["traceId"] for row in app.get("/branches", startedAt=window)["branches"]} == {run["trace_id"]}


@each_version
def test_a_resumption_in_the_window_does_not_bring_in_a_run_that_began_before_it(apps, fetch, version):
    app = apps(version, "duckdb")
    waiting, since = app.run("approved"), now()
    app.approve(waiting)
    app.wait_for_clock()

    assert fetch(app, f"--since {since}").ids == []


@each_store
def test_a_run_is_held_back_until_its_slow_title_call_has_ended(apps, fetch, store, tmp_path):
    app, since = apps("1.85.0", store), now()
    untitled = app.control("runWithoutTitle")
    try:
        app.wait_for_clock()
        early = fetch(app, f"--since {since} --out {tmp_path} --settle 3")
    finally:
        titled = app.control("giveTitle", traceId=untitled["trace_id"])
    assert (early.status, held(tmp_path)) == (0, [])
    assert f"waiting: trace '{titled['trace_id']}'" in early.stderr

    app.wait_for_clock()
    assert fetch(app, f"--since {since} --out {tmp_path}").status == 0
    assert [input_tokens(trace) for trace in held(tmp_path)] == [billed(titled)["input_tokens"]]
    assert billed(untitled)["input_tokens"] < billed(titled)["input_tokens"]


@each_version
@each_store
def test_a_window_leaves_out_the_traces_of_scorers_and_their_ids_still_fetch_them(apps, fetch, version, store):
    app, since = apps(version, store), now()
    run = app.run("scored")
    scorers = app.control("scorerTraceIds", traceId=run["trace_id"])
    app.wait_for_clock()

    assert fetch(app, f"--since {since}").ids == [run["trace_id"]]
    assert len(scorers) == len(run["scores"])
    assert fetch(app, " ".join(f"--trace-id {trace_id}" for trace_id in scorers)).ids == scorers


@pytest.mark.parametrize(("version", "store"), [("1.51.0", "duckdb"), ("1.85.0", "vnext"), ("1.85.0", "libsql")])
def test_a_window_leaves_out_a_dataset_experiment_and_its_id_still_fetches_it(apps, fetch, version, store):
    app, since = apps(version, store), now()
    tried, run = app.control("experiment"), app.run("tool_run")
    app.wait_for_clock()

    assert fetch(app, f"--since {since}").ids == [run["trace_id"]]
    assert fetch(app, f"--since {since} --agent billing").ids == []
    assert fetch(app, f"--trace-id {tried}").ids == [tried]


@each_version
@pytest.mark.parametrize("store", ["duckdb", "vnext"])
def test_a_trace_that_another_agent_continued_is_found_through_either_agent(apps, fetch, version, store):
    app, since = apps(version, store), now()
    trace_id, between = app.run("tool_run")["trace_id"], now()
    app.run("fallback", traceId=trace_id)
    app.wait_for_clock()

    for flags in ("", "--agent support", "--agent standby", f"--until {between}"):
        assert fetch(app, f"--since {since} {flags}").ids == [trace_id], flags


def test_vnext_lists_only_the_last_root_of_a_trace_so_that_only_its_branches_show_the_first(apps):
    app, window = apps("1.85.0", "vnext"), json.dumps({"start": now()})
    app.run("fallback", traceId=app.run("tool_run")["trace_id"])

    assert [row["entityId"] for row in app.get("/traces", startedAt=window)["spans"]] == ["standby"]
    branches = app.get("/branches", startedAt=window, spanType="agent_run")["branches"]
    assert {row["entityId"] for row in branches} == {"support", "standby"}
