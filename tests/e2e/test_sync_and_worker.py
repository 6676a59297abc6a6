"""`sync` and a worker's import of the same runs, from a real Mastra into a real Kitaru."""

from types import SimpleNamespace

import pytest
from kitaru_client import counts
from mastra_app import now
from syncing import Proxy, Sync, fetched_traces, stored, two_roots

from sync_builders import line
from write_faults import writes

SCENARIOS = ["subagent", "refused_key", "workflow", "scored", "approved"]
SESSIONS = len(SCENARIOS) + 3  # A long run, and two that share a trace.


@pytest.fixture(scope="module", params=["1.51.0", "1.85.0"])
def both(request, kitaru, apps, pull, new_agent, scores_evaluator):
    """The same runs in two agents: one by `sync`, the other by a worker with this file as its evaluator."""
    app, since = apps(request.param, "duckdb"), now()
    runs = {scenario: app.run(scenario) for scenario in SCENARIOS}
    app.approve(runs["approved"])
    app.control("thumbsDown", traceId=runs["scored"]["trace_id"])
    app.control("longRun", items=520)
    two_roots(app)
    app.wait_for_clock()

    by_sync, by_worker = (Sync(kitaru, app, since, new_agent()) for _ in range(2))
    assert by_sync.run() == line(by_sync.agent, new=SESSIONS)
    assert counts(pull(app, by_worker.agent, since, "--evaluator", scores_evaluator)) == {"created": SESSIONS}
    return SimpleNamespace(app=app, since=since, sync=by_sync, worker=by_worker)


def test_the_sessions_nodes_and_evaluations_are_the_same(kitaru, both):
    synced = both.sync.stored()
    assert synced == stored(kitaru, both.worker.agent)
    assert max(len(session["nodes"]) for session in synced.values()) > 500
    assert {each["name"] for session in synced.values() for each in session["evaluations"]} >= {
        *("helpfulness", "polite", "feedback.thumbs"),
        *("mastra.question", "mastra.user", "mastra.thread"),
    }


def test_a_worker_skips_what_sync_brought(pull, both):
    assert counts(pull(both.app, both.sync.agent, both.since)) == {"skipped": SESSIONS}


@pytest.mark.parametrize("route", ["sync", "worker"])
def test_sync_writes_nothing_and_fetches_no_trace_after_either_route(kitaru, both, route):
    again = getattr(both, route)
    fetched_traces(both.app)
    with Proxy(kitaru) as proxy:
        assert again.run(KITARU_API_URL=proxy.url) == line(again.agent, held=SESSIONS)
    assert (writes(proxy), fetched_traces(both.app)) == ([], [])


def test_sync_gives_a_workers_bare_sessions_their_evaluations(kitaru, pull, agent, both):
    pull(both.app, agent, both.since)
    after_worker = Sync(kitaru, both.app, both.since, agent)
    assert after_worker.run().startswith(f"{agent}: 0 new, {SESSIONS} held, 0 repaired")
    assert after_worker.stored() == both.sync.stored()
