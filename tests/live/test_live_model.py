"""A conversation with a real model, from Mastra through a Kitaru worker and back to the model as a replay."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
from kitaru_client import counts, result

AGENT = Path(__file__).with_name("agent.mjs")
NAME = "Biscuit"
PROMPTS = [f"My dog's name is {NAME}.", "What is my dog's name?"]
RECORDED_INSTRUCTIONS = "You are a helpful assistant. Answer in one short sentence."
LIVE_INSTRUCTIONS = "You are a ship's captain. Keep your answers brief."

USAGE_PATHS = {  # Kitaru's name: where a chat completion keeps it under `usage`
    "input_tokens": ("prompt_tokens",),
    "output_tokens": ("completion_tokens",),
    "cached_input_tokens": ("prompt_tokens_details", "cached_tokens"),
    "reasoning_tokens": ("completion_tokens_details", "reasoning_tokens"),
}


@dataclass(frozen=True)
class Turn:
    answer: str  # What the agent returned
    messages: list  # What the provider was sent
    usage: dict | None  # What the provider reported
    session: dict  # What Kitaru stored


@pytest.fixture(scope="module", params=["1.51.0", "1.85.0"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def mastra(kitaru, relay, version):
    """Run a command of agent.mjs, and return its value and the calls that the provider answered meanwhile."""

    def run(command, **argument):
        first_call = len(relay.calls)
        argv = ["node", str(AGENT), version, relay.url, relay.provider.model, command, json.dumps(argument)]
        outcome = json.loads(kitaru.shell(shlex.join(argv)).stdout.rstrip().rpartition("\n")[2])
        if "error" in outcome:
            pytest.fail(f"Mastra {version} could not {command}: {outcome['error']}", pytrace=False)
        return outcome["value"], relay.calls[first_call:]

    return run


@pytest.fixture(scope="module")
def agent(kitaru, version):
    name = f"mastra-{version.replace('.', '-')}"
    kitaru.cli("agent", "register", name, "--command", "true")
    return name


@pytest.fixture(scope="module")
def turns(kitaru, mastra, agent):
    """Hold the conversation, and import its traces in history-only mode."""
    recording, calls = mastra("record", instructions=RECORDED_INSTRUCTIONS, prompts=PROMPTS)
    export = kitaru.folder / f"{agent}.json"
    export.write_text(json.dumps(recording["traces"]))
    stats = kitaru.import_file(export, agent, {"replay_context": "history-only"})
    assert counts(stats) == {"created": len(PROMPTS)}, stats

    return [
        Turn(answer, call.request["messages"], call.response.get("usage"), session)
        for answer, call, session in zip(recording["answers"], calls, kitaru.full_sessions(agent), strict=True)
    ]


@pytest.fixture(scope="module")
def replayed(kitaru, mastra, agent, turns):
    """Have the server accept a replay of the last turn, and run it. Returns the answer and the messages sent."""
    options = ["--agent", f"{agent}@latest", "--evaluator", "kitaru/cost@latest", "--baseline-evaluation-mode", "none"]
    replay = result(kitaru.cli("replay", "create", turns[-1].session["id"], *options))
    baseline = kitaru.request("GET", f"/sessions/{replay['baseline_session_id']}/full")["session"]
    answer, (call,) = mastra("replay", instructions=LIVE_INSTRUCTIONS, inputs=baseline["inputs"])
    return answer, call.request["messages"]


def reported_tokens(usage):
    """Return a provider's counts under Kitaru's names. The server shows an unknown count as 0."""
    tokens = {}
    for name, path in USAGE_PATHS.items():
        value = usage
        for key in path:
            value = (value or {}).get(key)
        tokens[name] = value or 0
    return tokens


def stored_tokens(item):
    return {name: (item["tokens"] or {}).get(name) or 0 for name in USAGE_PATHS}


def names_the_dog(answer):
    return NAME.lower() in answer.lower()


def test_the_agent_recalls_the_name_from_its_message_history(turns):
    told, asked = turns
    assert [message["content"] for message in asked.messages if message["role"] == "user"] == PROMPTS
    assert asked.messages[: len(told.messages)] == told.messages
    assert names_the_dog(asked.answer)


def test_kitaru_stores_the_tokens_that_the_provider_reported(turns):
    for turn in turns:
        reported = reported_tokens(turn.usage)
        assert reported["input_tokens"] and reported["output_tokens"], "the provider reported no usage to compare with"
        assert stored_tokens(turn.session) == reported
        model_calls = [node for node in turn.session["nodes"] if node["node_type"] == "llm_call"]
        assert [stored_tokens(node) for node in model_calls] == [reported]


def test_the_replay_sends_the_provider_the_messages_of_the_recorded_turn(turns, replayed):
    _, messages = replayed
    assert messages == turns[-1].messages
    assert messages[0] == {"role": "system", "content": RECORDED_INSTRUCTIONS}


def test_the_replay_recalls_the_name(replayed):
    answer, _ = replayed
    assert names_the_dog(answer)


def test_without_the_envelope_the_agent_follows_its_live_instructions_and_lacks_the_name(mastra, turns):
    question = turns[-1].session["inputs"]["supplied_messages"]
    answer, (call,) = mastra("ask", instructions=LIVE_INSTRUCTIONS, messages=question)
    assert [message["content"] for message in call.request["messages"]] == [LIVE_INSTRUCTIONS, PROMPTS[-1]]
    assert not names_the_dog(answer)
