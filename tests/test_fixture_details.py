"""What the scenario of a recorded run states beyond its counts: what people see, and what replay may use."""

import pytest
from recordings import import_as_recorded, nodes_of_type, scenarios_stating, selected

from builders import ROOT, recorded


def each_stating(fact):
    """Run a test on every fixture whose scenario states `fact`."""
    paths = scenarios_stating(fact)
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


@each_stating("question")
def test_a_session_shows_the_question_or_none_where_mastra_lost_it(path):
    for session, expected in import_as_recorded(path):
        pointer = session.input_text_selector
        assert (None if pointer is None else selected(session.inputs, pointer)) == expected["question"]


@each_stating("failed_calls")
def test_a_try_that_mastra_retried_is_a_failed_call_of_a_completed_run(path):
    ((session, expected),) = import_as_recorded(path)
    calls = nodes_of_type(session, "llm_call")
    assert [position for position, call in enumerate(calls) if call.status == "failed"] == expected["failed_calls"]
    assert session.status == "completed"


@each_stating("answer_changed")
def test_a_warning_names_the_processor_only_where_it_changed_the_answer(path):
    for export, (session, expected) in zip(recorded(path), import_as_recorded(path), strict=True):
        (processor,) = [span["spanId"] for span in export["spans"] if span["entityId"] == "no-phones"]
        warnings = session.metadata["mastra"]["warnings"]
        assert [processor in warning for warning in warnings] == ([True] if expected["answer_changed"] else [])


@each_stating("kept")
def test_business_data_stays_in_every_input_output_and_error_that_had_it(path):
    ((session, expected),) = import_as_recorded(path)
    spans = {span["spanId"]: span for span in recorded(path)[0]["spans"]}
    for text in expected["kept"]:
        assert text in path.read_text()
        for node in session.nodes:
            span = spans[node.external_id]
            sides = [(span["input"], node.inputs), (span["output"], node.outputs), (span["error"], node.error)]
            assert all(text in str(imported) for exported, imported in sides if text in str(exported))


@each_stating("mocked_tools")
def test_an_experiments_run_names_it_and_replay_will_not_serve_its_mocked_results(path):
    ((session, expected),) = import_as_recorded(path)
    bounded = [node.tool_name for node in nodes_of_type(session, "tool_call") if node.attributes.get("outputs_bounded")]
    assert bounded == expected["mocked_tools"]
    assert session.metadata["mastra"]["experiment_id"] == expected["experiment_id"]


@each_stating("prompts")
def test_the_envelope_holds_the_prompt_that_the_model_received(path):
    def sent(messages):  # Mastra may join the system messages on their way to the provider.
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        return system, [message for message in messages if message["role"] != "system"]

    for session, expected in import_as_recorded(path):
        assert sent(session.inputs["mastra_conversation_context"]["messages"]) == sent(expected["prompts"][0])


def test_two_served_requests_under_one_outside_span_are_two_sessions_without_the_providers_cookie():
    path = ROOT / "fixtures" / "1.85.0" / "served_requests.json"
    (export,) = recorded(path)
    (tool, _), (agent, _) = import_as_recorded(path)
    assert [tool.inputs["supplied_messages"]["name"], agent.inputs["supplied_messages"]["name"]] == [
        "track",
        "ask_support",
    ]
    assert [tool.external_id, agent.external_id] == [
        export["traceId"],
        f"{export['traceId']}:{agent.nodes[0].external_id}",
    ]
    assert "FAKE-SECRET-cookie" in path.read_text()
    assert agent.outputs["output"]["response"]["headers"] == {"set-cookie": "[REDACTED]", "x-request-id": "req-1"}
