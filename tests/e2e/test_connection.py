"""From a real Mastra server through a Kitaru connection: sessions, cost, scores and feedback."""

from collections import Counter

import pytest
from expectations import billed, summary, trace_ids
from kitaru_client import counts
from mastra_app import now

COSTED = ["tool_run", "subagent", "approved"]
MISSING_ON_POSTGRES = ["metrics", "scores", "feedback", "branches"]


@pytest.fixture(scope="module", params=["1.51.0", "1.85.0"])
def imported(request, kitaru, apps, pull, new_agent, scores_evaluator):
    """An app on DuckDB, its runs by scenario, and their sessions, imported with two evaluators."""
    app, agent, since = apps(request.param, "duckdb"), new_agent(), now()
    runs = {scenario: app.run(scenario) for scenario in [*COSTED, "scored"]}
    runs["approved"] = app.approve(runs["approved"])
    app.control("thumbsDown", traceId=runs["scored"]["trace_id"])
    app.wait_for_clock()

    stats = pull(app, agent, since, "--evaluator", "kitaru/cost@latest", "--evaluator", scores_evaluator)
    assert (counts(stats), stats["failures"]) == ({"created": len(runs)}, [])
    return app, runs, dict(zip(runs, kitaru.sessions(agent), strict=True))


def by_name(evaluations):
    return {each["name"]: each for each in evaluations}


def test_each_run_is_a_session_with_the_calls_and_tokens_that_the_provider_billed(imported):
    _, runs, sessions = imported
    assert list(map(summary, sessions.values())) == list(map(billed, runs.values()))


@pytest.mark.parametrize("scenario", COSTED)
def test_the_cost_evaluator_gives_mastras_own_total(kitaru, imported, scenario):
    app, runs, sessions = imported
    mastras_total = app.control("cost", traceId=runs[scenario]["trace_id"])
    assert by_name(kitaru.evaluations(sessions[scenario]))["cost"]["score"] == float(mastras_total)


def test_scores_and_a_thumbs_down_become_evaluations(kitaru, imported):
    _, _, sessions = imported
    evaluations = by_name(kitaru.evaluations(sessions["scored"]))
    evaluations = {name: each for name, each in evaluations.items() if name != "cost" and each["value"] is None}

    assert {name: (each["score"], each["explanation"]) for name, each in evaluations.items()} == {
        "helpfulness": (0.8, "Polite and correct."),
        "polite": (1, None),
        "feedback.thumbs": (-1, "Wrong parcel."),
    }


@pytest.mark.parametrize("version", ["1.51.0", "1.85.0"])
def test_on_postgres_scores_arrive_and_no_missing_route_is_asked_again(kitaru, apps, pull, agent, version):
    app, since = apps(version, "postgres"), now()
    runs = [app.run("scored") for _ in range(3)]
    app.wait_for_clock()
    app.control("takeRequests")

    assert counts(pull(app, agent, since, query={"concurrency": 1})) == {"created": len(runs)}
    for run, session in zip(runs, kitaru.full_sessions(agent), strict=True):
        assert {row["scorer"]: row["score"] for row in session["metadata"]["mastra"]["scores"]} == run["scores"]
        assert "FAKE-SECRET" not in str(session)
    refused = Counter(each["path"] for each in app.control("takeRequests") if each["status"] != 200)
    assert refused == {f"/api/observability/{route}": 1 for route in MISSING_ON_POSTGRES}


def test_a_query_narrows_an_import_and_a_wider_one_then_skips_what_is_there(kitaru, apps, pull, agent):
    app, since = apps("1.85.0", "libsql"), now()
    runs = [app.run("tool_run", tags=["vip"]), app.run("tool_run"), app.run("workflow", tags=["vip"])]
    app.wait_for_clock()

    pull(app, agent, since, query={"agent": "support", "tags": ["vip"]})
    assert [each["external_id"] for each in kitaru.sessions(agent)] == trace_ids(runs[:1])
    assert counts(pull(app, agent, since)) == {"created": 2, "skipped": 1}


def test_runs_that_wait_for_approval_are_left_out_with_one_failure_for_all(kitaru, apps, pull, agent):
    app, since = apps("1.85.0", "libsql"), now()
    _, finished, _ = app.run("approved"), app.run("tool_run"), app.run("approved")
    app.wait_for_clock()

    stats = pull(app, agent, since)
    assert counts(stats) == {"created": 1, "failed": 1}
    assert "2 waiting traces" in stats["failures"][0]["error"]
    assert list(map(summary, kitaru.sessions(agent))) == [billed(finished)]
