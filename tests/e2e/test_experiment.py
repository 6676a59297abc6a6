"""The README's path from a Mastra app's runs to an experiment's result, with fixtures/replay.mjs in a real worker."""

import json
from dataclasses import dataclass
from statistics import mean

import pytest
import readme
from relay import Relay, relaying
from user_project import DEPLOYED, RECORDED, TRIED, UserProject

GUESS = "Guess the arguments."
NOTE = "The customer has a gold card."
# JavaScript writes or orders each of these otherwise than Kitaru's key does.
AWKWARD = {"z": {"é": "Zoë 🎉\x7f", "b": [0.00001, 1e-7, 1e21, 2.5], "9": 1, "10": 2}, "🎉": None, "Ａ": True}

TELL, ASK = "My lucky number is 3.", "What is my lucky number doubled?"
TICKETS, ORDER = "Give me two tickets.", "Where is order A-17?"
CALLS = {  # A question: the tools that the model calls for it, one in each step
    TELL: [],
    ASK: [("double", {"value": "3"})],  # The tool's schema would coerce this, and add a default.
    TICKETS: [("ticket", AWKWARD), ("ticket", AWKWARD), ("double", {"value": "many"})],
    ORDER: [("archive", {"order": "A-17"})],
}
THREADS = {TELL: "luck", ASK: "luck", TICKETS: "tickets", ORDER: "order"}
RECALLED = [("system", NOTE), ("user", TELL), ("assistant", "Done."), ("user", ASK)]


def history(on_miss="fail", scope="baseline"):
    return {"default": {"type": "history", "scope": scope, "on_miss": on_miss}}


class ScriptedProvider:
    """Makes a question's calls and then answers. While it is overloaded, it refuses to answer ORDER."""

    is_overloaded = True

    def complete(self, request):
        messages = request["messages"]
        question = question_of(request)
        step = sum(each["role"] == "tool" for each in messages)
        message = {"role": "assistant", "content": "Done."}
        if step < len(CALLS[question]):
            name, arguments = CALLS[question][step]
            arguments = {"value": 4} if GUESS in messages[0]["content"] else arguments
            function = {"name": name, "arguments": json.dumps(arguments)}
            message = {
                "role": "assistant",
                "tool_calls": [{"id": f"c{step}", "type": "function", "function": function}],
            }
        elif question == ORDER and self.is_overloaded:
            return 503, "Overloaded"
        choice = {"index": 0, "message": message, "finish_reason": "stop" if "content" in message else "tool_calls"}
        usage = {"prompt_tokens": len(messages[0]["content"]) + 100 * len(messages), "completion_tokens": 10}
        return 200, json.dumps({"id": "answer", "model": request["model"], "choices": [choice], "usage": usage})


def question_of(request):
    return [each["content"] for each in request["messages"] if each["role"] == "user"][-1]


def tool_calls(session):
    calls = (node for node in session["nodes"] if node["node_type"] == "tool_call")
    return [(call["tool_name"], call["status"], call["inputs"], call["outputs"]) for call in calls]


@dataclass
class Production:
    project: UserProject
    relay: Relay
    sessions: dict  # By question.
    calls: list
    live_runs: list

    def replay(self, question, **options):
        return self.relay.watch(self.project.replay, self.sessions[question], **options)


@dataclass
class Experiment:
    results: dict  # The new sessions, by question.
    comparison: dict
    calls: list


def prompts(calls, question):
    return [call.request["messages"] for call in calls if question_of(call.request) == question]


def transcript(messages):
    """Return the texts of a prompt. Core 1.85 joins system messages with a blank line."""
    return [(each["role"], text) for each in messages for text in each["content"].split("\n\n")]


@pytest.fixture(scope="module", params=["1.51.0", "1.85.0"])
def production(request, kitaru, tmp_path_factory):
    with relaying(ScriptedProvider()) as relay:
        model = {"providerId": "openai", "modelId": "gpt-4o-mini", "url": relay.url}
        project = UserProject(kitaru, tmp_path_factory.mktemp("support"), request.param, model, has_tools=True)
        project.play_and_sync(
            [
                [text, {"memory": {"thread": thread, "resource": "alice"}, "system": NOTE}]
                for text, thread in THREADS.items()
            ]
        )
        project.register()
        relay.provider.is_overloaded = False
        sessions = dict(zip(THREADS, kitaru.full_sessions(project.agent), strict=True))
        yield Production(project, relay, sessions, list(relay.calls), project.live_runs())


one_version = pytest.mark.parametrize("production", ["1.51.0"], indirect=True)  # Each replay takes seconds.


@pytest.fixture(scope="module")
def experiment(production):
    (replays, comparison), calls = production.relay.watch(production.project.experiment)
    results = {replay["baseline_session_id"]: production.project.result_of(replay) for replay in replays}
    return Experiment({text: results[each["id"]] for text, each in production.sessions.items()}, comparison, calls)


def test_the_readmes_filter_finds_the_users_sessions(production):
    found = json.loads(production.project.kitaru.shell(readme.command("user=alice")).stdout)["items"]
    assert {each["id"] for each in found} == {each["id"] for each in production.sessions.values()}


def test_the_model_gets_the_new_prompt_with_the_other_system_messages_and_the_recalled_history(experiment):
    assert transcript(prompts(experiment.calls, ASK)[0]) == [("system", TRIED), *RECALLED]


@pytest.mark.parametrize("question", [ASK, TICKETS])
def test_the_model_gets_each_recorded_tool_result_in_order(production, experiment, question):
    before, after = (prompts(calls, question) for calls in (production.calls, experiment.calls))
    assert len(after) == len(CALLS[question]) + 1
    assert [messages[1:] for messages in after] == [messages[1:] for messages in before]


def test_no_live_tool_or_scorer_runs_in_the_experiment(production, experiment):
    assert set(production.live_runs) == {"double", "next-ticket", "archive", "polite"}
    assert production.project.live_runs() == production.live_runs


def test_a_run_that_failed_in_production_completes_and_meets_its_tools_error_again(production, experiment):
    assert (production.sessions[ORDER]["status"], experiment.results[ORDER]["status"]) == ("failed", "completed")
    assert "the archive is down" in prompts(experiment.calls, ORDER)[-1][-1]["content"]


@pytest.mark.parametrize("question", CALLS)
def test_a_new_run_is_recorded_with_its_tool_calls_and_the_providers_tokens(production, experiment, question):
    session = experiment.results[question]
    usages = [call.response["usage"] for call in experiment.calls if question_of(call.request) == question]
    assert tool_calls(session) == tool_calls(production.sessions[question])
    assert (session["tool_call_count"], session["llm_call_count"]) == (len(CALLS[question]), len(usages))
    assert session["tokens"]["input_tokens"] == sum(usage["prompt_tokens"] for usage in usages)


def test_the_comparison_gives_the_cost_of_both_sides(production, experiment):
    before, after = experiment.comparison["cost"]
    assert before > 0
    assert after == pytest.approx(mean(float(session["cost"]) for session in experiment.results.values()))


def test_with_another_model_the_provider_gets_the_recorded_prompts_and_not_the_deployed_instructions(production):
    override = {"model": "deepseek/deepseek-v4-pro"}
    replay, calls = production.replay(ASK, override=override, tool_policy=history(scope="agent"))

    assert replay["status"] == "completed", replay["error"]
    assert [call.request["model"] for call in calls] == ["deepseek-v4-pro"] * 2
    assert transcript(prompts(calls, ASK)[0]) == [("system", RECORDED), *RECALLED]


def test_a_miss_fails_the_replay_and_runs_no_tool_even_if_the_policy_allows_it(production):
    replay, calls = production.replay(ASK, override={"system_prompt": GUESS}, tool_policy=history("passthrough"))

    assert (replay["status"], len(calls)) == ("failed", 1)
    assert "No recorded result for double" in replay["error"]
    assert tool_calls(production.project.result_of(replay)) == [("double", "failed", {"value": 4}, None)]
    assert production.project.live_runs() == production.live_runs


@one_version
def test_kitarus_default_policy_fails_the_replay_and_runs_no_tool(production):
    replay, _ = production.replay(ASK)

    assert replay["status"] == "failed"
    assert "is not configured for history" in replay["error"]
    assert production.project.live_runs() == production.live_runs


@one_version
def test_a_policy_can_tell_the_model_of_a_miss_instead(production):
    replay, calls = production.replay(ASK, override={"system_prompt": GUESS}, tool_policy=history("error_result"))

    assert replay["status"] == "completed", replay["error"]
    assert "No recorded result for double" in prompts(calls, ASK)[-1][-1]["content"]
    assert production.project.live_runs() == production.live_runs


@one_version
def test_an_input_without_an_envelope_meets_the_deployed_instructions(production):
    replay, calls = production.relay.watch(production.project.replay, production.project.new_session(TELL))

    assert replay["status"] == "completed", replay["error"]
    assert transcript(prompts(calls, TELL)[0]) == [("system", DEPLOYED), ("user", TELL)]


@one_version
def test_an_incomplete_envelope_is_refused_before_any_model_call(production):
    envelope = production.sessions[TELL]["inputs"]["mastra_conversation_context"] | {"complete": False, "reason": "cut"}
    session = production.project.new_session({"mastra_conversation_context": envelope})
    replay, calls = production.relay.watch(production.project.replay, session)

    assert (replay["status"], calls) == ("failed", [])
    assert "The recorded messages are incomplete: cut" in replay["error"]


@one_version
def test_an_override_that_the_example_cannot_apply_is_refused_before_any_model_call(production):
    replay, calls = production.replay(TELL, override={"prompt": "Hello."})

    assert (replay["status"], calls) == ("failed", [])
    assert "An override may hold only" in replay["error"]
