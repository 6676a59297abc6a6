"""What is written for a trace: its metrics, scores and feedback, and none of its credentials."""

import json

import pytest

import importer
from builders import (
    FIXTURES,
    HISTORY_ONLY,
    at,
    dumps,
    metric_rows,
    model,
    recorded,
    resumption,
    run_import,
    span,
    trace,
)
from fetch_builders import DAY, fetched
from loopback import Answer
from mastra_stub import ROW_KINDS, ROW_SECRET, refusal

KEY = "sk-proj-made-up-0123456789"
WRITTEN = {"timestamp": at(100)}
SCORE = {"scoreId": "s", "spanId": "root", "scorerId": "tone", "score": 0.5, "reason": "Curt."} | WRITTEN
THUMB = {"feedbackId": "f", "feedbackType": "thumbs", "value": -1, "comment": "No", "feedbackSource": "user"} | WRITTEN
METRICS = metric_rows("g", 0.25, 0.5, **WRITTEN)


def judged(name, **rows):
    spans = span("root"), model("g", "root", "generation", tokens=10)
    return trace(name, *spans) | {"metrics": METRICS, "scores": [SCORE], "feedback": [THUMB]} | rows


def test_each_trace_brings_its_own_rows_cut_down_to_the_fields_that_are_read(stub):
    stub.be_duckdb()
    unpriced = metric_rows("g", 0.25, 0, costMetadata={"error": "partial_cost"}, **WRITTEN)
    traces = [judged("a"), judged("b", metrics=unpriced, scores=[SCORE | {"score": 1}]), trace("c")]
    stub.hold(traces)
    assert fetched() == traces


def test_metrics_that_repeat_the_same_money_stay_behind(stub):
    stub.be_duckdb()
    stub.hold([judged("a", metrics=[*METRICS, METRICS[0] | {"name": "mastra_model_input_text_tokens"}])])
    assert fetched() == [judged("a")]


def test_rows_of_other_traces_are_dropped_where_the_store_does_not_filter(stub):
    stub.routes, stub.ignored = set(ROW_KINDS), {"traceId"}
    stub.hold([judged("a"), trace("b")])
    assert [any(each.get(kind) for kind in ROW_KINDS) for each in fetched()] == [True, False]


@pytest.mark.parametrize(
    ("spans", "is_asked"),
    [
        ([], False),
        ([model("g", "root", "generation", tokens=10, cost=0.5)], False),
        ([span("c", "root", "classifier_evaluation")], True),
        ([span("p", "root", "processor_run", attributes={"internalUsage": {"inputTokens": 1}})], True),
    ],
)
def test_metrics_are_asked_for_only_where_they_could_give_a_cost(stub, pull, spans, is_asked):
    stub.be_duckdb()
    stub.hold([trace("a", span("root"), *spans)])
    assert pull() == (["a"], [])
    assert bool(stub.asked("/metrics")) == is_asked


@pytest.mark.parametrize("ties", ["stable", "random", "by page"])
def test_rows_beyond_one_page_all_arrive_once(stub, ties):
    stub.routes, stub.ties = set(ROW_KINDS), ties
    scores = [SCORE | {"scoreId": f"s{number:03}"} for number in range(130)]
    stub.hold([judged("a", scores=scores)])
    (written,) = fetched()
    assert sorted(written["scores"], key=lambda row: row["scoreId"]) == scores


def test_rows_that_cannot_all_be_listed_fail_their_trace(stub, pull):
    stub.routes = set(ROW_KINDS)
    stub.hold([judged("a")])

    def repeat_one_row(request):
        if request.path == "/scores":
            pagination = {"total": 101, "hasMore": request.query["page"] == "0"}
            return Answer(200, {"scores": [SCORE] * int(request.query["perPage"]), "pagination": pagination})

    stub.hooks.append(repeat_one_row)
    imported, (error,) = pull()
    assert imported == []
    assert "scores could not be listed" in error


@pytest.mark.parametrize(
    ("no_route", "tries"),
    [
        (refusal(501, "This storage provider does not support listing metrics"), 1),
        (refusal(500, "This storage provider does not support listing metrics"), 1),
        (Answer(404, b"404 Not Found"), 2),
        (refusal(404, "Not found"), 2),
        (Answer(200, b"<!doctype html>"), 2),
    ],
)
def test_a_route_that_a_store_lacks_is_not_asked_again_and_scores_come_from_the_run(stub, clock, no_route, tries):
    stub.no_route = no_route
    stub.hold([judged(name) for name in "abcdef"])
    assert [{kind: each[kind] for kind in ROW_KINDS if kind in each} for each in fetched()] == [{"scores": [SCORE]}] * 6
    assert [len(stub.asked(f"/{route}")) for route in (*ROW_KINDS, "branches")] == [tries] * 4
    assert clock.waited == 0


def test_without_the_scores_route_each_segment_of_each_root_is_asked(stub):
    spans = span("root"), span("second", start=1, entityId="other"), resumption("again", "root")
    scores = [SCORE | {"scoreId": each["spanId"], "spanId": each["spanId"]} for each in spans]
    stub.hold([trace("a", *spans) | {"scores": scores}])
    assert sorted(row["spanId"] for row in fetched()[0]["scores"]) == ["again", "root", "second"]


def test_a_server_with_no_route_for_scores_at_all_still_delivers(stub, pull):
    stub.hold([trace("a"), trace("b")])
    stub.hooks.append(lambda request: refusal(404, "Not found") if request.path.endswith("/scores") else None)
    assert pull() == (["a", "b"], [])


def test_with_the_scores_route_the_run_is_not_asked(stub, pull):
    stub.be_duckdb()
    stub.hold([trace("a")])
    assert (pull(), stub.asked("/traces/a/root/scores")) == ((["a"], []), [])


@pytest.mark.parametrize("kind", ROW_KINDS)
@pytest.mark.parametrize("answer", [refusal(500, "out of memory"), refusal(400), refusal(403), Answer(200, {})])
def test_any_other_fault_of_a_route_fails_that_trace_alone(stub, kind, answer):
    stub.be_duckdb()
    stub.hold([judged("a"), judged("b")])
    stub.hooks.append(lambda asked: answer if (asked.path, asked.query.get("traceId")) == (f"/{kind}", "a") else None)
    delivered, failure = fetched(concurrency=1)
    assert delivered == judged("b")
    assert run_import(failure)[1][0].error.startswith("trace 'a'")


def test_a_fault_of_the_runs_own_scores_fails_that_trace(stub, pull):
    stub.hold([judged("a"), judged("b")])
    stub.always("/traces/a/root/scores", refusal(500, "out of memory"))
    imported, (error,) = pull()
    assert (imported, error.split(":")[0]) == (["b"], "trace 'a'")


@pytest.mark.parametrize("answer", [Answer(404, b"404 page not found"), Answer(200, b"<h1>Back soon</h1>")])
def test_a_proxys_page_during_a_restart_is_not_taken_for_a_missing_route(stub, answer):
    stub.be_duckdb()
    stub.hold([judged("a")])
    stub.when("/metrics", lambda: stub.go_down(6, answer))
    assert fetched() == [judged("a")]


@pytest.mark.parametrize("routes", [ROW_KINDS, ()])
@pytest.mark.parametrize("flags", [[], ["--out", "parts"]])
def test_no_credential_is_written(cli, stub, tmp_path, monkeypatch, routes, flags):
    monkeypatch.setenv("MASTRA_API_TOKEN", "made-up-token")
    root = span("root", requestContext={"password": "hunter2", "plan": "gold"}, error={"message": f"Bad key {KEY}"})
    generation = model("g", "root", "generation", parameters={"headers": {"x-own": "in-a-header"}}) | {"output": KEY}
    rows = {"scores": [SCORE | {"reason": f"It said {KEY}"}], "feedback": [THUMB | {"comment": f"Use {KEY}"}]}
    stub.routes = set(routes)
    stub.hold([trace("a", root, generation) | rows | {"metrics": METRICS}])
    _, output, errors = cli("fetch", "--since", at(0), *flags)
    written = output + errors + "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "gold" in written
    assert "It said" in written
    assert [
        secret for secret in ("hunter2", KEY, "in-a-header", ROW_SECRET, "made-up-token") if secret in written
    ] == []


def sessions_of(traces):
    sessions, failures = run_import(traces, HISTORY_ONLY | {"missing_parents": "reattach"})
    return dumps(sessions), sorted(failure.error for failure in failures)


@pytest.mark.parametrize("version", sorted({path.parent for path in FIXTURES}), ids=lambda path: path.name)
def test_a_fetched_trace_gives_the_same_sessions_as_the_recorded_one(stub, clock, version):
    clock.seconds = 100 * 365 * DAY  # Later than any recording.
    traces = [each for path in FIXTURES if path.parent == version for each in recorded(path)]
    stub.be_duckdb()
    stub.hold(traces)
    query = {"trace_ids": list(stub.traces), "include_unfinished": True, "settle": 0}
    assert sessions_of(fetched(**query)) == sessions_of(list(stub.traces.values()))


def test_what_fetch_has_masked_still_bounds_a_tool_and_blocks_a_replay(stub):
    tool = span("tool", "root", "tool_call", input={"q": KEY}, output=KEY, error={"message": f"Bad key {KEY}"})
    context = {"messages": [{"role": "user", "content": f"Try {KEY}"}]}
    raw = trace(
        "a", span("root", input="Hi", threadId="t"), model("g", "root", "generation") | {"input": context}, tool
    )
    stub.hold([raw])
    assert sessions_of(fetched()) == sessions_of([raw])


@pytest.mark.parametrize(
    "value", [b"NaN", b"1e999", b'"\\ud800 \\u0000"', b"[" * 150 + b"]" * 150, b"12345678901234567890"]
)
def test_odd_values_reach_parse_as_they_were_served(stub, value):
    served = json.dumps(trace("a", span("root", input="HERE"))).encode().replace(b'"HERE"', value)
    stub.script("/traces/a", Answer(200, served))
    (payload,) = importer.fetch({"trace_ids": ["a"]})
    assert sessions_of(payload) == sessions_of(served)
