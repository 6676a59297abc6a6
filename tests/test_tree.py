import pytest

from builders import (
    HISTORY_ONLY,
    REATTACH,
    error_of,
    ids,
    model,
    nodes_of,
    resumption,
    run_import,
    session_of,
    span,
    trace,
)


def parents(*spans, params=None):
    return {name: node.parent_external_id for name, node in nodes_of(*spans, params=params).items()}


def test_nodes_are_depth_first_by_start_then_number_then_id():
    session = session_of(
        span("late", "root", start=2),
        model("ten", "root", "step", start=1, stepIndex=10),
        model("two", "root", "step", start=1, stepIndex=2),
        model("x", "two", "chunk", start=5, sequenceNumber=1),
        model("y", "two", "chunk", start=5, sequenceNumber=0),
        span("b", "ten", start=3),
        span("a", "ten", start=3),
        span("root"),
    )
    assert ids(session.nodes) == ["root", "two", "y", "x", "ten", "a", "b", "late"]


def test_a_run_under_an_outside_parent_is_the_root():
    (node,) = session_of(span("root", "outside")).nodes
    assert (node.parent_external_id, node.node_type) == (None, "span")
    assert node.metadata["mastra"]["parentSpanId"] == "outside"


def test_several_root_runs_are_one_session_each_and_the_earliest_keeps_the_trace_id():
    sessions, _ = run_import(trace("t", span("a", start=2), span("b", start=1), span("child", "a", start=3)))
    assert [(each.external_id, ids(each.nodes)) for each in sessions] == [("t", ["b"]), ("t:a", ["a", "child"])]


def test_a_parentless_span_that_is_no_run_is_the_root_alone_and_a_child_beside_a_run():
    assert parents(span("scorer", kind="scorer_run")) == {"scorer": None}
    assert parents(span("note", kind="generic", start=-1), span("root")) == {"root": None, "note": "root"}


def test_a_parentless_span_beside_two_roots_joins_its_own_run():
    spans = span("a", runId="1"), span("b", start=1, runId="2"), span("note", kind="generic", start=2, runId="1")
    sessions, _ = run_import(trace("t", *spans))
    assert [ids(session.nodes) for session in sessions] == [["a", "note"], ["b"]]


@pytest.mark.parametrize("params", [{}, REATTACH])
@pytest.mark.parametrize(
    ("spans", "named"),
    [
        ([span("step", "gone", "workflow_step")], "no root"),
        ([span("a", kind="generic"), span("b", kind="generic")], "no root"),
        ([span("a", "a")], "cycle"),
        ([span("root"), span("a", "b"), span("b", "a")], "cycle"),
    ],
)
def test_a_trace_without_a_sound_tree_fails(spans, named, params):
    assert named in error_of(*spans, params=params)


@pytest.mark.parametrize("kind", ["tool_call", "agent_run"])
def test_a_missing_parent_fails_and_names_the_parameter(kind):
    error = error_of(span("root"), span("child", "gone", kind))
    assert "span 'child', parentSpanId: 'gone' is absent" in error
    assert "missing_parents" in error


def test_an_orphan_goes_under_the_open_generation_of_its_own_run():
    spans = [
        span("root", runId="1"),
        model("outer", "root", "generation", start=1, end=50) | {"runId": "1"},
        span("sub", "gone", start=2, end=40, runId="2"),
        model("inner", "gone", "generation", start=2, end=40) | {"runId": "2"},
        model("outer call", "gone", "inference", start=2) | {"runId": "1"},
        model("inner call", "gone", "inference", start=2) | {"runId": "2"},
        span("save", "gone", "memory_operation", start=60, runId="1"),
    ]
    assert parents(*spans, params=REATTACH) == {
        "root": None,
        "outer": "root",
        "sub": "outer",
        "inner": "sub",
        "outer call": "outer",
        "inner call": "inner",
        "save": "root",
    }
    assert len(session_of(*spans, params=REATTACH).metadata["mastra"]["warnings"]) == 5


def test_stranded_sub_agents_that_overlap_stay_siblings():
    spans = span("root", runId="1"), span("a", "gone", start=1, runId="2"), span("b", "gone", start=2, runId="3")
    assert parents(*spans, params=REATTACH) == {"root": None, "a": "root", "b": "root"}


def test_an_orphan_never_goes_under_its_own_child():
    spans = (
        span("root"),
        span("step", "gone", "workflow_step", start=5),
        span("nested", "step", "workflow_run", start=4),
    )
    assert parents(*spans, params=REATTACH) == {"root": None, "step": "root", "nested": "step"}


@pytest.mark.parametrize("parent", ["gone", None, "first"])
def test_a_resumption_joins_its_run_and_gives_the_ending(parent):
    first = span("first", input="Ask", output={"status": "suspended"})
    session = session_of(first, resumption("second", parent, input={"approved": True}, output={"text": "Done"}))
    assert (session.status, session.inputs, session.outputs) == ("completed", "Ask", {"text": "Done"})
    assert session.ended_at == session.nodes[1].ended_at
    assert [(node.parent_external_id, node.node_type) for node in session.nodes] == [(None, "span"), ("first", "span")]


@pytest.mark.parametrize("given", [[], None])
def test_old_versions_resume_an_open_agent_with_no_mark_and_no_input(given):
    session = session_of(span("first", end=None, runId="1"), span("second", start=9, runId="1", input=given))
    assert (session.status, ids(session.nodes)) == ("completed", ["first", "second"])


@pytest.mark.parametrize("difference", [{"runId": "other"}, {"entityId": "other"}])
def test_a_resumption_of_some_other_run_is_its_own_session(difference):
    sessions, _ = run_import(trace("t", span("first"), resumption("second", None, **difference)))
    assert ids(sessions) == ["t", "t:second"]


def test_a_run_that_only_inherits_the_resumed_mark_is_a_new_sub_agent_call():
    nodes = nodes_of(
        span("flow", kind="workflow_run"),
        span("before", "flow"),
        resumption("resumed flow", "flow", "workflow_run"),
        resumption("step", "resumed flow", "workflow_step"),
        resumption("after", "step"),
    )
    assert nodes["before"].node_type == nodes["after"].node_type == "subagent_call"


def test_an_adopted_span_takes_its_place_in_time_among_its_siblings():
    spans = span("root"), span("late", "root", "generic", start=9), span("early", "gone", "generic", start=1)
    assert ids(session_of(*spans, params=REATTACH).nodes) == ["root", "early", "late"]


def test_an_orphaned_generation_goes_under_a_run_and_never_under_another_generation():
    spans = span("root"), model("g", "root", "generation"), model("title", "gone", "generation", start=1)
    assert parents(*spans, params=REATTACH)["title"] == "root"


def test_a_recovery_joins_its_run_and_a_run_that_inherits_its_mark_does_not():
    mark = {"metadata": {"recovered": True}}
    spans = span("first"), span("again", "first", start=1, output="Done", **mark)
    spans += span("tool", "again", "tool_call", start=2, **mark), span("sub", "tool", start=3, **mark)
    session = session_of(*spans)
    assert (session.outputs, [node.node_type for node in session.nodes]) == (
        "Done",
        ["span", "span", "tool_call", "subagent_call"],
    )


LOST_RUN = span("recall", "run", "processor_run"), model("g", "run", "generation", start=1, finishReason="error")


def test_a_trace_that_lost_its_run_fails_and_names_the_parameter():
    assert "missing_parents" in error_of(*LOST_RUN)


def test_with_reattach_the_generation_stands_in_for_a_lost_run():
    session = session_of(*LOST_RUN, params=REATTACH | HISTORY_ONLY)
    assert (ids(session.nodes), session.status) == (["g", "recall"], "failed")
    assert session.metadata["mastra_replay_state"] == "ineligible"
    assert "its run 'run' is absent" in session.metadata["mastra"]["warnings"][-1]


def agent(name, root_type, root_id):
    return span(name, "outside", entityType="agent", entityId=name, rootEntityType=root_type, rootEntityId=root_id)


@pytest.mark.parametrize("params", [{}, REATTACH])
def test_a_run_that_names_an_absent_root_is_a_fragment(params):
    assert "a fragment of 'trip'" in error_of(agent("support", "workflow_run", "trip"), params=params)


def test_a_run_that_names_a_present_root_is_its_orphan_and_no_second_session():
    spans = agent("support", "agent", "support"), agent("billing", "agent", "support")
    assert "missing_parents" in error_of(*spans)
    assert parents(*spans, params=REATTACH) == {"support": None, "billing": "support"}


@pytest.mark.parametrize("parent", [None, "root", "outside"])
def test_a_scorer_in_the_trace_that_it_judges_is_no_part_of_the_work(parent):
    scorer = span("scorer", parent, "scorer_run", start=1, metadata={"targetTraceId": "t"})
    judge = span("judge", "scorer", start=1, end=None), model("call", "judge", "inference", 50_000, 9, start=1)
    session = session_of(span("root"), scorer, *judge)
    assert {(node.node_type, node.tokens, node.cost) for node in session.nodes} == {("span", None, None)}
    assert not {"a span is unfinished", "a span was reattached"} & set(session.metadata["mastra"]["replay"]["reasons"])


def test_a_scorer_of_another_trace_keeps_its_calls():
    scorer = span("scorer", kind="scorer_run", metadata={"targetTraceId": "other"})
    call = nodes_of(scorer, model("call", "scorer", "inference", 7))["call"]
    assert (call.node_type, call.tokens.input_tokens) == ("llm_call", 7)


@pytest.mark.parametrize(
    ("first", "second"),
    [({"end": 5}, {}), ({}, {"input": "Again"}), ({"runId": None}, {"runId": None}), ({"kind": "workflow_run"},) * 2],
    ids=["the first has ended", "new input", "no run id", "workflows"],
)
def test_any_other_unmarked_run_is_a_session_of_its_own(first, second):
    spans = span("a", **{"end": None, "runId": "1"} | first), span("b", **{"start": 9, "runId": "1"} | second)
    assert ids(run_import(trace("t", *spans))[0]) == ["t", "t:b"]


def test_a_run_id_may_lie_in_the_metadata():
    spans = span("a", metadata={"runId": "1"}), span("b", start=1, metadata={"runId": "2"})
    note = span("note", kind="generic", start=2, metadata={"runId": "1"})
    assert [ids(session.nodes) for session in run_import(trace("t", *spans, note))[0]] == [["a", "note"], ["b"]]


def test_a_parentless_span_joins_the_root_of_its_run_and_never_a_generation():
    spans = span("a", runId="1"), span("b", start=1, runId="2"), model("g", "b", "generation", start=1) | {"runId": "2"}
    sessions, _ = run_import(trace("t", *spans, span("note", kind="generic", start=2, runId="2")))
    assert (sessions[1].nodes[-1].external_id, sessions[1].nodes[-1].parent_external_id) == ("note", "b")


def test_a_judge_is_no_root_beside_a_run_but_is_one_alone():
    judge = span("judge", start=-1, metadata={"targetTraceId": "t"})
    assert parents(judge, span("root", "outside")) == {"root": None, "judge": "root"}
    assert parents(judge) == {"judge": None}


def test_the_last_segment_is_the_latest_wherever_it_hangs():
    spans = span("first"), model("g", "first", "generation"), resumption("second", "first", output="2")
    assert session_of(*spans, resumption("third", "g", start=400, output="3")).outputs == "3"
