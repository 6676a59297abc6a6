"""Real Mastra runs against what the recorder counted while it made them."""

from decimal import Decimal

import pytest
from recordings import import_as_recorded, nodes_of_type

from builders import COUNTERS, DEMO, FIXTURES, dumps, recorded, total

each_fixture = pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")


@each_fixture
def test_a_recorded_run_imports_as_it_really_went(path):
    for session, expected in import_as_recorded(path):
        costs = [node.cost for node in session.nodes if node.cost is not None]
        assert session.status == expected["status"]
        assert [total(session, counter) for counter in COUNTERS] == [expected[counter] for counter in COUNTERS]
        assert (sum(costs) if costs else None) == (expected["cost"] and Decimal(expected["cost"]))
        assert session.metadata["mastra"]["replay"]["eligible"] == expected["replayable"]
        assert "FAKE-SECRET" not in session.model_dump_json()


@each_fixture
def test_a_recorded_run_has_the_calls_that_it_really_made(path):
    for session, expected in import_as_recorded(path):
        tools = [node for node in nodes_of_type(session, "tool_call") if not node.tool_name.startswith("agent-")]
        not_run = expected.get("client_tools", []) + expected.get("mocked_tools", [])
        assert [node.tool_name for node in tools] == expected["tools"] + not_run
        assert [node.tool_name for node in tools if node.status == "failed"] == expected["failed_tools"]
        assert len(nodes_of_type(session, "subagent_call")) == expected["subagent_calls"]
        # Core 1.10 writes no span for a model call.
        assert len(nodes_of_type(session, "llm_call")) == expected.get("model_calls", 0)


@each_fixture
def test_a_store_that_leaves_out_the_outcome_changes_no_result(path):
    def results(payload):
        sessions = dumps(session for session, _ in import_as_recorded(path, payload))
        return [(each["status"], [result_of(node) for node in each["nodes"]]) for each in sessions]

    def result_of(node):
        tool_status = node["status"] if node["node_type"] == "tool_call" else None
        return node["node_type"], node["tokens"], node["cost"], tool_status

    traces = recorded(path)
    bare = [each | {"spans": [span | {"outcome": None} for span in each["spans"]]} for each in traces]
    assert results(bare) == results(traces)


@pytest.mark.parametrize("version", ["1.51.0", "1.85.0"])
def test_every_model_call_of_a_clean_run_has_an_input_and_an_output(version):
    ((session, _),) = import_as_recorded(DEMO.parents[1] / version / "cost.json")
    sides = [(bool(node.inputs), bool(node.outputs)) for node in nodes_of_type(session, "llm_call")]
    assert sides == [(True, True)] * 3


@pytest.mark.parametrize("version", ["1.10.0", "1.51.0", "1.85.0"])
def test_the_envelope_of_a_second_turn_holds_the_first(version):
    session, _ = import_as_recorded(DEMO.parents[1] / version / DEMO.name)[1]
    messages = session.inputs["mastra_conversation_context"]["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]


def test_a_tool_node_keeps_the_arguments_that_the_model_sent():
    session, expected = import_as_recorded(DEMO)[1]
    assert [node.inputs for node in session.nodes if node.node_type == "tool_call"] == [{"value": "3"}]
    assert expected["tool_arguments"] == [{"value": 3, "label": "defaulted"}]
