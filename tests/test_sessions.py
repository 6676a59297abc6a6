import gc
import json

import pytest

import importer
from builders import ids, model, run_import, session_of, span, trace


def test_a_session_has_the_stored_metadata_that_later_releases_must_keep():
    session = session_of(span("root", threadId="thread", attributes={"instructions": "Be brief."}))
    mastra = dict(session.metadata["mastra"])
    assert mastra.pop("replay")["eligible"] is False
    assert (session.external_id, session.framework, session.name) == ("t", "mastra", "root thread=thread")
    assert mastra == {
        "format": "getTrace",
        "verified_core_version": "1.51.0",
        "trace_id": "t",
        "source_namespace": None,
        "conversation_id": "thread",
        "invocation_started_at": "2026-01-01T00:00:00+00:00",
        "instructions": "Be brief.",
        "warnings": [],
        **dict.fromkeys(("entity_id", "user_id", "resource_id", "environment", "finish_reason", "cost_source")),
        **{"experiment_id": None, "node_count": 1, "question": None, "root_span_id": "root", "root_count": 1},
        **{"tags": [], "cost_complete": True, "scores": [], "feedback": []},
    }


def test_sessions_come_by_start_then_by_id_across_traces():
    sessions, _ = run_import(
        [
            trace("shared", span("late", start=9), span("early", start=1)),
            trace("tie-b", span("root", start=5)),
            trace("tie-a", span("root", start=5)),
            trace("skewed", span("root", start=7), span("child", "root", start=-9)),
            trace("zoned", span("root", startedAt="2026-01-01T05:00:03+05:00")),
            trace("data", span("root", start=8, output={"startedAt": "last week"})),
        ]
    )
    assert ids(sessions) == ["shared", "zoned", "tie-a", "tie-b", "skewed", "data", "shared:late"]


def test_copies_that_differ_only_in_order_or_wrapper_count_once():
    original = trace("t", span("root"), span("child", "root"))
    shuffled = {"spans": [dict(reversed(each.items())) for each in reversed(original["spans"])], "traceId": "t"}
    sessions, failures = run_import([original, shuffled, {"data": original}])
    assert (ids(sessions), failures) == (["t"], [])


@pytest.mark.parametrize("other", [2, True, 1.0])
def test_copies_that_differ_give_one_failure_and_no_session(other):
    copies = [trace("t", span("root", output=output)) for output in (1, other, 1)]
    sessions, (failure,) = run_import([*copies, trace("u")])
    assert ids(sessions) == ["u"]
    assert "items 1 and 2 are copies of this trace that differ" in failure.error


def test_no_session_id_is_yielded_twice():
    sessions, failures = run_import([trace("t", span("a"), span("b", start=1)), trace("t:b", span("root", start=2))])
    assert (ids(sessions), ids(failures)) == (["t:b"], ["t"])


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_as_the_caller_left_it_whenever_the_caller_runs(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        states = [gc.isenabled() for _ in importer.parse(json.dumps([trace("a"), trace("b")]).encode(), {})]
        with pytest.raises(importer.InvalidImport):
            run_import("")
        assert [*states, gc.isenabled()] == [enabled] * 3
    finally:
        gc.enable()


def test_two_traces_never_give_one_further_session_id():
    first = trace("t", span("a"), span("b:c", start=1))
    second = trace("t:b", span("a", start=2), span("c", start=3))
    sessions, (failure,) = run_import([first, second])
    assert (ids(sessions), failure.external_id) == (["t", "t:b:c"], "t:b")
    assert "another session has that id" in failure.error


@pytest.mark.parametrize("in_metadata", [False, True])
def test_a_session_says_whose_run_it_was(in_metadata):
    whose = {"userId": "bob", "resourceId": "shop", "environment": "staging"}
    root = span("root", entityId="support", tags=["web"], **({"metadata": whose} if in_metadata else whose))
    mastra = session_of(root).metadata["mastra"]
    keys = ("entity_id", "user_id", "resource_id", "environment", "tags")
    assert [mastra[key] for key in keys] == ["support", "bob", "shop", "staging", ["web"]]


def test_the_finish_reason_is_the_answers_and_not_the_titles():
    answer = model("g", "root", "generation", finishReason="length")
    title = model("title", "root", "generation", start=50, finishReason="stop")
    assert session_of(span("root"), answer, title).metadata["mastra"]["finish_reason"] == "length"


def test_a_workflow_has_the_finish_reason_of_its_last_agent():
    spans = [span("root", kind="workflow_run")]
    for name, end in (("length", 90), ("stop", 10)):
        spans += [span(name, "root", end=end), model(f"g-{name}", name, "generation", finishReason=name)]
    assert session_of(*spans).metadata["mastra"]["finish_reason"] == "length"


def test_a_worker_gets_nodes_by_their_start_but_never_before_their_parent(monkeypatch):
    spans = span("root"), span("a", "root", start=1), span("late", "a", start=9), span("b", "root", start=2)
    spans += (span("skewed", "b", start=-1),)
    assert ids(session_of(*spans).nodes) == ["root", "a", "late", "b", "skewed"]
    monkeypatch.setenv("KITARU_TASK_ID", "task")
    monkeypatch.setenv("MASTRA_IMPORT_SECONDS", "86400")
    assert ids(session_of(*spans).nodes) == ["root", "a", "b", "skewed", "late"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "root"),
        ({"userId": "kim", "resourceId": "shop", "threadId": "t1"}, "root user=kim thread=t1"),
        ({"metadata": {"resourceId": "shop"}}, "root user=shop"),
    ],
)
def test_a_sessions_name_says_whose_run_it_was(fields, name):
    assert session_of(span("root", **fields)).name == name


@pytest.mark.parametrize("parent", [None, "outside"])
def test_each_served_request_is_a_session(parent):
    requests = [span(name, parent, "mcp_server_request", start) for start, name in enumerate("ab")]
    sessions, failures = run_import(trace("t", *requests, span("run", "b")))
    assert (ids(sessions), ids(sessions[1].nodes), failures) == (["t", "t:b"], ["b", "run"], [])


@pytest.mark.parametrize(("returned", "warns"), [("Call [number]", True), ("Call 555", False)])
def test_a_warning_names_the_processor_that_changed_the_answer(returned, warns):
    def saying(text):
        return {"messages": [{"role": "assistant", "content": {"parts": [{"type": "text", "text": text}]}}]}

    processor = span("p", "root", "processor_run", name="output processor: hide", entityId="hide")
    processor |= {"input": saying("Call 555"), "output": saying(returned)}
    session = session_of(span("root", output={"text": "Let me look. Call 555"}), processor)
    assert ["span 'p'" in warning for warning in session.metadata["mastra"]["warnings"]] == [True] * warns
