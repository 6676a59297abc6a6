"""Every built-in Kitaru evaluator that needs no model, and ours, against what is known of the runs."""

import json
from datetime import datetime

import pytest
from expectations import FIXTURES, billed, recorded

VERSIONS = ["1.51.0", "1.85.0"]
SCENARIOS = ["tool_run", "approved", "failed_tool"]  # Each is a model call, one tool call, and a call that answers.
EVALUATORS = {
    "cost": None,
    "latency": None,
    "llm-call-signals": None,
    "model-policy": {"allowed_providers": ["openai"], "allowed_models": ["gpt-4o-mini-2025-08-07"]},
    "output-contract": {"required_paths": ["/text"], "type_requirements": {"/text": "string"}},
    "resource-budget": {"max_total_tokens": 3000, "max_cost": 0.001, "max_llm_calls": 2, "max_tool_calls": 1},
    "session-diagnostics": None,
    "timing-profile": None,
    "tool-call-patterns": None,
    "tool-health": None,
    "tool-policy": {"required_tools": ["lookupOrder"], "forbidden_tools": ["issueRefund"]},
    "trajectory-signals": None,
    "workflow-conformance": {"expected_tools": ["lookupOrder"]},
}


class Judged:
    """A recorded run, and what the evaluators said of its session."""

    def __init__(self, kitaru, sessions, version, scenario):
        self.scenario, self.run = scenario, recorded(f"app-{version}")[scenario]
        self.spans = json.loads((FIXTURES / f"app-{version}" / f"{scenario}.json").read_bytes())["spans"]
        self.evaluations = kitaru.evaluations(sessions[self.run["trace_id"]])

    def scores(self, evaluator):
        return self._results(evaluator, "score")

    def verdicts(self, evaluator):
        return self._results(evaluator, "passed")

    def value(self, evaluator, name):
        return self._results(evaluator, "value")[name]

    def _results(self, evaluator, field):
        own = (each for each in self.evaluations if each["evaluator_name"] == f"kitaru/{evaluator}")
        return {each["name"]: each[field] for each in own if each[field] is not None}


@pytest.fixture(scope="module")
def sessions(kitaru, new_agent, scores_evaluator):
    """The six sessions by trace id, evaluated."""
    agent, path = new_agent(), kitaru.folder / "judged.jsonl"
    files = [FIXTURES / f"app-{version}" / f"{scenario}.json" for version in VERSIONS for scenario in SCENARIOS]
    path.write_bytes(b"".join(file.read_bytes() for file in files))
    kitaru.import_file(path, agent)
    flags = ["--evaluator", scores_evaluator]
    for name, params in EVALUATORS.items():
        flags += ["--evaluator", f"kitaru/{name}@latest"]
        if params:
            flags += ["--evaluator-params", f"kitaru/{name}@latest={json.dumps(params)}"]
    kitaru.cli("session", "evaluate", "--agent", agent, *flags, "--wait", "--interval", "0.5", "--timeout", "800")
    return {session["external_id"]: session for session in kitaru.sessions(agent)}


@pytest.fixture(
    scope="module", params=[(version, scenario) for version in VERSIONS for scenario in SCENARIOS], ids="-".join
)
def judged(request, kitaru, sessions):
    return Judged(kitaru, sessions, *request.param)


def test_no_built_in_evaluator_is_left_out(kitaru):
    names = {each["name"] for each in kitaru.request("GET", "/evaluators", params={"size": 1000})["items"]}
    assert {name for name in names if name.startswith("kitaru/")} == {f"kitaru/{name}" for name in EVALUATORS}


def test_the_cost_is_mastras_own_total(judged):
    assert judged.scores("cost") == {"cost": float(judged.run["cost"])}


def test_the_latency_runs_from_the_question_to_the_last_answer(judged):
    runs = [span for span in judged.spans if span["spanType"] == "agent_run"]
    start = min(datetime.fromisoformat(run["startedAt"]) for run in runs)
    end = max(datetime.fromisoformat(run["endedAt"]) for run in runs)

    assert judged.scores("latency") == {"latency_seconds": (end - start).total_seconds()}
    assert float(judged.value("timing-profile", "wall_clock_duration_seconds")) == (end - start).total_seconds()
    assert judged.scores("timing-profile")["invalid_intervals"] == 0


def test_both_model_calls_answered_and_neither_is_empty_or_a_repeat(judged):
    scores = judged.scores("llm-call-signals")
    del scores["requested_model_mismatches"]  # The next test is about that.
    assert scores == {"failed_calls": 0, "empty_results": 0, "adjacent_identical_inputs": 0, "metadata_coverage": 8}


def test_the_calls_show_that_the_provider_served_a_dated_model_for_the_alias(judged):
    assert judged.scores("llm-call-signals")["requested_model_mismatches"] == 2


def test_the_model_policy_passes_exactly_the_runs_on_the_allowed_model(judged):
    on_openai = judged.scenario != "approved"
    assert judged.verdicts("model-policy") == {"allowed_providers": on_openai, "allowed_models": on_openai}


def test_the_answer_meets_an_output_contract(judged):
    assert judged.verdicts("output-contract") == {"required_paths": True, "type_requirements": True}


def test_the_budget_counts_what_was_billed_and_decides_all_that_mastra_records(judged):
    bill = billed(judged.run)
    assert judged.scores("resource-budget") == {
        "total_tokens_budget": bill["input_tokens"] + bill["output_tokens"],
        "llm_call_count_budget": bill["calls"],
        "tool_call_count_budget": bill["tools"],
        "cost_budget": float(judged.run["cost"]),
    }
    # Mastra prices a generation, not its calls, so Kitaru can fail a cost budget but never pass one.
    too_dear = {"cost_budget": False} if judged.scenario == "approved" else {}
    within = dict.fromkeys(["total_tokens_budget", "llm_call_count_budget", "tool_call_count_budget"], True)
    assert judged.verdicts("resource-budget") == within | too_dear


def test_the_diagnostics_find_a_finished_and_consistent_session(judged):
    healthy = {"terminality": 1, "parent_linkage": 0, "chronology_findings": 0, "resource_integrity": 0}
    healthy["token_coverage"] = 3  # The session and both calls.
    scores = judged.scores("session-diagnostics")
    assert {name: scores[name] for name in healthy} == healthy


def test_the_diagnostics_find_the_nodes_in_order(judged):
    assert judged.scores("session-diagnostics")["node_order"] == 1


def test_the_tool_is_healthy_unless_it_threw(judged):
    threw = int(judged.scenario == "failed_tool")
    assert judged.scores("tool-health") == {
        "failed_calls": threw,
        "null_results": threw,
        "empty_results": 0,
        "error_status_inconsistencies": 0,
        "adjacent_repeated_failures": 0,
    }


def test_the_one_tool_call_is_no_repeat_or_cycle(judged):
    assert judged.scores("tool-call-patterns") == {"tool_call_pattern": 0}
    assert judged.scores("trajectory-signals") == {
        "tool_identity_coverage": 1,
        "adjacent_identical_calls": 0,
        "failed_identical_retries": 0,
        "short_cycles": 0,
    }


def test_rules_on_tools_pass_a_lookup_and_fail_a_refund(judged):
    looked_up = judged.scenario != "approved"
    assert judged.verdicts("tool-policy") == {"required_tools": looked_up, "forbidden_tools": looked_up}
    assert judged.verdicts("workflow-conformance") == {"workflow_match": looked_up}


def test_this_file_as_an_evaluator_gives_the_question_user_and_thread_and_no_score_that_mastra_lacks(judged):
    own = {each["name"]: each["value"] for each in judged.evaluations if each["evaluator_name"] == "mastra-scores"}
    (thread,) = {span["threadId"] for span in judged.spans if span["spanType"] == "agent_run"}
    run = judged.run
    assert own == {"mastra.question": run["question"], "mastra.user": run["user_id"], "mastra.thread": thread}
