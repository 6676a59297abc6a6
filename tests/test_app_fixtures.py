"""Runs on the providers' real SDKs, against the mock provider's log and Mastra's own metrics."""

import json
from decimal import Decimal

import pytest
from recordings import selected

from builders import ROOT, run_import

VERSIONS = ("1.51.0", "1.85.0")
EXPECTED = {
    (version, name): expected
    for version in VERSIONS
    for name, expected in json.loads((ROOT / f"fixtures/app-{version}/expected.json").read_bytes()).items()
}
CUSTOMER_RUNS = [(version, name) for version, name in EXPECTED if name != "scorer"]

each_trace = pytest.mark.parametrize(("version", "name"), EXPECTED)
each_customer_run = pytest.mark.parametrize(("version", "name"), CUSTOMER_RUNS)
each_version = pytest.mark.parametrize("version", VERSIONS)


def payload(version, name):
    return (ROOT / f"fixtures/app-{version}/{name}.json").read_bytes()


def imported(version, name):
    (session,), failures = run_import(payload(version, name))
    assert failures == []
    return session


def nodes(session, node_type, status=None):
    found = [node for node in session.nodes if node.node_type == node_type and status in (None, node.status)]
    return sorted(found, key=lambda node: node.started_at)


@each_trace
def test_a_session_has_its_traces_id_and_ends_as_the_run_did(version, name):
    session, expected = imported(version, name), EXPECTED[version, name]
    assert (session.external_id, session.status) == (expected["trace_id"], expected["status"])


@each_trace
def test_each_billed_call_is_one_node_with_its_tokens_and_no_other_node_has_any(version, name):
    counters = ("input_tokens", "output_tokens", "cached_input_tokens")
    session = imported(version, name)
    counted = [node for node in session.nodes if node.tokens and node.tokens.input_tokens]
    answered = nodes(session, "llm_call", "completed")

    assert all(node in answered for node in counted)
    assert [[getattr(node.tokens, counter, None) for counter in counters] for node in answered] == [
        [call[counter] for counter in counters] for call in EXPECTED[version, name]["answered_calls"]
    ]


@each_trace
def test_each_answered_call_names_the_model_that_served_it(version, name):
    calls = nodes(imported(version, name), "llm_call", "completed")
    assert [call.model for call in calls] == [call["model"] for call in EXPECTED[version, name]["answered_calls"]]


@each_trace
def test_each_answered_call_has_an_input_and_an_output(version, name):
    calls = nodes(imported(version, name), "llm_call", "completed")
    assert all(call.outputs is not None for call in calls)
    if name == "approved":  # Mastra writes the first call again after the approval, with its tokens but no input.
        del calls[0]
    assert all(call.inputs is not None for call in calls)


@each_trace
def test_the_cost_is_mastras_own_total_or_missing_where_mastra_could_not_complete_it(version, name):
    costs = [node.cost for node in imported(version, name).nodes if node.cost is not None]
    expected = EXPECTED[version, name]["cost"]
    assert (sum(costs) if costs else None) == (expected and Decimal(expected))


@each_trace
def test_a_cost_is_complete_only_where_every_call_reported_its_usage(version, name):
    expected = EXPECTED[version, name]
    is_priced = expected["cost"] is not None or not expected["answered_calls"]
    is_complete = is_priced and not expected["unreported_calls"]
    assert imported(version, name).metadata["mastra"]["cost_complete"] == is_complete


@each_trace
def test_no_credential_is_kept(version, name):
    assert "FAKE-SECRET" not in imported(version, name).model_dump_json()


@each_customer_run
def test_the_tool_calls_are_those_that_the_model_asked_for_and_fail_where_they_did(version, name):
    session, expected = imported(version, name), EXPECTED[version, name]
    assert [node.tool_name for node in nodes(session, "tool_call")] == expected["tools"]
    assert [node.tool_name for node in nodes(session, "tool_call", "failed")] == expected["failed_tools"]


@each_customer_run
def test_a_session_says_whose_it_was(version, name):
    about, expected = imported(version, name).metadata["mastra"], EXPECTED[version, name]
    keys = ["user_id", "environment", "tags"]
    if name != "workflow":  # A workflow has no memory, so nothing tells Mastra its resource.
        keys.append("resource_id")
    assert {key: about[key] for key in keys} == {key: expected[key] for key in keys}


@each_version
@pytest.mark.parametrize("name", ["tool_run", "reasoning", "approved", "subagent", "fallback", "scored"])
def test_the_selectors_lead_to_the_question_and_the_answer(version, name):
    session, expected = imported(version, name), EXPECTED[version, name]
    assert selected(session.inputs, session.input_text_selector) == expected["question"]
    assert selected(session.outputs, session.output_text_selector) == expected["answer"]


@each_version
def test_scores_and_feedback_come_with_the_run_that_they_judge(version):
    about, expected = imported(version, "scored").metadata["mastra"], EXPECTED[version, "scored"]
    assert {row["scorer"]: row["score"] for row in about["scores"]} == expected["scores"]
    assert {row["type"]: row["value"] for row in about["feedback"]} == expected["feedback"]


@each_version
def test_a_refused_key_is_a_failed_call_and_a_headline_without_the_key(version):
    session = imported(version, "refused_key")
    assert b"sk-proj-FAKE-SECRET" in payload(version, "refused_key")
    assert [call.status for call in nodes(session, "llm_call")] == ["failed"]
    assert session.error.startswith("Incorrect API key provided: [REDACTED]")


@pytest.mark.parametrize(("version", "statuses"), [("1.51.0", ["failed", "completed"]), ("1.85.0", ["failed"])])
def test_a_stream_that_broke_off_is_a_failed_call_whether_or_not_mastra_asks_again(version, statuses):
    assert [call.status for call in nodes(imported(version, "broken_stream"), "llm_call")] == statuses


def test_the_call_that_a_fallback_replaced_is_a_failed_call_where_mastra_records_it():
    calls = nodes(imported("1.85.0", "fallback"), "llm_call")
    assert [(call.status, call.model_provider) for call in calls] == [("failed", "openai"), ("completed", "anthropic")]


@each_version
def test_a_sub_agent_is_one_node_that_names_it(version):
    assert [node.subagent_id for node in nodes(imported(version, "subagent"), "subagent_call")] == ["billing"]
