"""Metrics, scores and feedback, from a trace's rows to Kitaru's evaluations."""

import json
import re
from types import SimpleNamespace

import pytest

import importer
from builders import at, metric_rows, model, nested, resumption, run_import, session_of, span, trace

ONE_CALL = span("root"), model("g", "root", "generation", 10), model("call", "g", "inference", 10)
SCORE = {"scoreId": "1", "scorerId": "polite", "score": 0.8, "reason": "Kind.", "spanId": "root"}
THUMBS = {"feedbackId": "1", "feedbackType": "thumbs", "value": -1, "comment": "Wrong", "feedbackSource": "user"}


def imported(spans=ONE_CALL, **rows):
    (session,), failures = run_import(trace("t", *spans) | rows)
    assert failures == []
    return session


def costs(session):
    mastra = session.metadata["mastra"]
    placed = {node.external_id: str(node.cost) for node in session.nodes if node.cost is not None}
    return placed, mastra["cost_source"], mastra["cost_complete"]


def test_a_generations_two_rows_are_its_cost_without_the_noise_of_floats():
    assert costs(imported(metrics=metric_rows("g", 0.005436600000000001, 0.1))) == (
        {"call": "0.1054366"},
        "metrics",
        True,
    )


def test_a_repeated_row_and_a_detail_row_add_nothing():
    detail = metric_rows("g", 5, 5, metricId="detail", name="mastra_model_input_text_tokens")
    assert costs(imported(metrics=metric_rows("g", 1, 2) * 2 + detail))[0] == {"call": "3"}


def test_a_spans_own_cost_wins_and_both_sources_add_up_on_the_root():
    own = model("h", "root", "generation", 5, 0.5)
    metrics = metric_rows("g", 1, 2) + metric_rows("h", 7, None)
    session = imported([*ONE_CALL, own], metrics=metrics)
    assert (costs(session), session.metadata["mastra"]["warnings"]) == (({"root": "3.5"}, "mixed", True), [])


@pytest.mark.parametrize(
    ("metrics", "named"),
    [
        (metric_rows("g", 1, 2)[:1], "only its input or only its output"),
        (metric_rows("g", 1, 2, costUnit="EUR"), "not in USD"),
        (metric_rows("g", 1, 2, costMetadata={"error": "partial_cost"}), "partial_cost"),
        (metric_rows("g", 1, None), "holds no cost"),
        (metric_rows("g", 1, -2), "holds no cost"),
        (metric_rows("gone", 1, 2), "its span 'gone' is not in the trace"),
        (metric_rows("g", 1, 2, traceId="other"), "belongs to another trace"),
    ],
)
def test_a_figure_that_is_not_whole_stays_missing_with_a_warning(metrics, named):
    session = imported(metrics=metrics)
    (warning,) = session.metadata["mastra"]["warnings"]
    assert costs(session) == ({}, None, False)
    assert named in warning


@pytest.mark.parametrize(("kind", "field"), [("processor_run", "internalUsage"), ("classifier_evaluation", "usage")])
def test_hidden_calls_are_priced_on_their_own_span_and_leave_the_cost_incomplete_otherwise(kind, field):
    spans = *ONE_CALL, span("guard", "root", kind, attributes={field: {"inputTokens": 7}})
    own, guards = metric_rows("g", 1, 2), metric_rows("guard", 4, 4)
    assert costs(imported(spans, metrics=own + guards)) == ({"call": "3", "guard": "8"}, "metrics", True)
    assert costs(imported(spans, metrics=own)) == ({"call": "3"}, "metrics", False)


def test_a_carried_over_total_prices_the_suspended_segment_too():
    first = span("root"), model("g", "root", "generation"), model("a", "g", "step", 10, messageId="m")
    second = resumption("again", "root"), model("h", "again", "generation", 30)
    assert costs(imported([*first, *second], metrics=metric_rows("h", 1, 2))) == ({"root": "3"}, "metrics", True)


def test_a_judges_rows_cost_the_run_nothing():
    scorer = span("scorer", "root", "scorer_run", metadata={"targetTraceId": "t"})
    spans = *ONE_CALL, scorer, model("judge", "scorer", "generation", 50)
    metrics = metric_rows("g", 1, 2) + metric_rows("judge", 9, 9)
    assert costs(imported(spans, metrics=metrics)) == ({"call": "3"}, "metrics", True)


def test_scores_and_feedback_keep_only_their_verdicts():
    beside = {"requestContext": {"apiKey": "secret"}, "metadata": nested(300)}
    mastra = imported(scores=[SCORE | beside], feedback=[THUMBS | beside]).metadata["mastra"]
    assert mastra["scores"] == [{"scorer": "polite", "score": 0.8, "reason": "Kind.", "span_id": "root"}]
    assert mastra["feedback"] == [{"type": "thumbs", "value": -1, "comment": "Wrong", "source": "user"}]


def test_a_rows_text_is_repaired_and_masked():
    mastra = imported(scores=[SCORE | {"reason": "\0 sk-made-up-0123456789"}]).metadata["mastra"]
    assert (mastra["scores"][0]["reason"], len(mastra["warnings"])) == ("\ufffd [REDACTED]", 1)


@pytest.mark.parametrize(
    "row", [None, {}, *(SCORE | {"score": score} for score in (None, "1", True, float("nan"), 10**400, [1]))], ids=repr
)
def test_a_row_that_cannot_be_used_is_dropped_with_a_warning(row):
    mastra = imported(scores=[row, SCORE | {"scoreId": "2"}]).metadata["mastra"]
    assert ([each["score"] for each in mastra["scores"]], len(mastra["warnings"])) == ([0.8], 1)


def test_rows_that_are_no_list_never_fail_the_trace():
    assert len(imported(metrics="none", scores={"a": 1}, feedback=None).metadata["mastra"]["warnings"]) == 2


def test_copies_merge_their_rows_and_keep_each_once():
    bare, other = trace("t", *ONE_CALL), SCORE | {"scoreId": "2", "scorerId": "brief"}
    (session,), _ = run_import([bare, bare | {"scores": [SCORE]}, bare | {"scores": [SCORE, other]}])
    assert [row["scorer"] for row in session.metadata["mastra"]["scores"]] == ["polite", "brief"]


def test_a_row_goes_to_the_session_that_holds_its_span_or_else_to_the_first():
    rows = {"scores": [SCORE | {"spanId": "child"}], "feedback": [THUMBS]}
    sessions, _ = run_import(trace("t", span("a"), span("b", start=1), span("child", "b", start=1)) | rows)
    counts = [(len(each.metadata["mastra"]["scores"]), len(each.metadata["mastra"]["feedback"])) for each in sessions]
    assert counts == [(0, 1), (1, 0)]


def evaluations(session):
    results = importer.evaluate(SimpleNamespace(session=session, nodes=[]))
    return [(each.name, each.score, each.value, each.explanation) for each in results]


def test_scores_and_feedback_become_evaluations():
    label = {"feedbackType": "label", "value": "spam"}
    assert evaluations(imported(scores=[SCORE], feedback=[THUMBS, label])) == [
        ("polite", 0.8, None, "Kind."),
        ("feedback.thumbs", -1, None, "Wrong"),
        ("feedback.label", None, "spam", None),
    ]


def test_evaluation_names_are_valid_and_unique():
    wanted = ["a", "a", "a.2", "a", " Très poli! ", "你好", "", "x" * 300, "x" * 301, "-_"]
    scores = [SCORE | {"scoreId": str(number), "scorerId": name} for number, name in enumerate(wanted)]
    names = [name for name, *_ in evaluations(imported(scores=scores))]
    assert (len(set(names)), names[:2]) == (len(wanted), ["a", "a.2"])
    assert all(re.fullmatch(r"(?a)[^\W_]([\w.-]{0,253}[^\W_])?", name) for name in names)


@pytest.mark.parametrize("metadata", ['{"mastra": {"scores": [], "feedback": []}}', '{"mastra": {}}', "{}"])
def test_a_session_without_any_says_so(metadata):
    ((name, score, value, _),) = evaluations(SimpleNamespace(metadata=json.loads(metadata)))
    assert (name, score, value) == ("mastra_scores", None, "none")


@pytest.mark.parametrize("holder", ["g", "step"])
def test_rows_for_hidden_calls_under_a_model_span_count_once(holder):
    spans = [span("root"), model("g", "root", "generation", 10), model("step", "g", "step", 10)]
    next(each for each in spans if each["spanId"] == holder)["attributes"]["internalUsage"] = {"inputTokens": 7}
    hidden = [row | {"metricId": f"hidden {row['name']}"} for row in metric_rows(holder, 4, 4)]
    assert costs(imported(spans, metrics=metric_rows("g", 1, 2) + hidden)) == ({"root": "11"}, "metrics", True)


def test_rows_for_a_span_without_usage_still_count():
    assert costs(imported([span("root")], metrics=metric_rows("root", 1, 2)))[0] == {"root": "3"}


@pytest.mark.parametrize(("key", "kept"), [("scoreId", 1), ("id", 1), ("noId", 2)])
def test_a_row_is_known_by_its_id_or_else_by_its_content(key, kept):
    rows = [{key: "1", "scorerId": "polite", "score": score} for score in (0, 1, 1)]
    assert len(imported(scores=rows).metadata["mastra"]["scores"]) == kept


def test_a_cost_context_without_a_figure_leaves_the_cost_to_the_metrics():
    spans = span("root"), model("g", "root", "generation", 10, costContext={"provider": "acme"})
    assert costs(imported(spans, metrics=metric_rows("g", 1, 2)))[0] == {"root": "3"}


def test_the_question_user_and_thread_become_columns():
    session = session_of(span("root", input="Why? " * 50, resourceId="kim", threadId="t1"))
    columns = [("mastra.question", "Why? " * 40), ("mastra.user", "kim"), ("mastra.thread", "t1")]
    assert [(name, value) for name, _, value, _ in evaluations(session)] == columns
    del session.metadata["mastra"]["question"]  # As in a session that version 0.2 imported.
    assert [(name, value) for name, _, value, _ in evaluations(session)] == columns


@pytest.mark.parametrize("step", [1, -1])
def test_repeated_names_are_numbered_in_order_of_time(step):
    scores = [SCORE | {"scoreId": str(number), "score": number, "timestamp": at(number)} for number in (1, 2)]
    assert [each[:2] for each in evaluations(imported(scores=scores[::step]))] == [("polite", 1), ("polite.2", 2)]
