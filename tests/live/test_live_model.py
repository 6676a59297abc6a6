"""A conversation with a real model, from Mastra into Kitaru, and back to the model through fixtures/replay.mjs."""

from dataclasses import dataclass

import pytest
from user_project import DEPLOYED, RECORDED, TRIED, UserProject

NAME = "Biscuit"
PROMPTS = [f"My dog's name is {NAME}.", "What is my dog's name?"]

USAGE_PATHS = {  # Kitaru's name: where a chat completion keeps it under `usage`
    "input_tokens": ("prompt_tokens",),
    "output_tokens": ("completion_tokens",),
    "cached_input_tokens": ("prompt_tokens_details", "cached_tokens"),
    "reasoning_tokens": ("completion_tokens_details", "reasoning_tokens"),
}


@dataclass(frozen=True)
class Turn:
    answer: str  # What the session gives as the agent's answer
    messages: list  # What the provider was sent
    usage: dict | None  # What the provider reported
    session: dict  # What Kitaru stored


@pytest.fixture(scope="module", params=["1.51.0", "1.85.0"])
def project(request, kitaru, relay, tmp_path_factory):
    model = {"providerId": "live", "modelId": relay.provider.model, "url": relay.url}
    return UserProject(kitaru, tmp_path_factory.mktemp("support"), request.param, model, has_tools=False)


@pytest.fixture(scope="module")
def turns(kitaru, relay, project):
    """Hold the conversation, sync it in history-only mode, and register the example as the agent's command."""
    thread = {"memory": {"thread": "dog", "resource": "alice"}}
    errors, calls = relay.watch(project.play_and_sync, [[prompt, thread] for prompt in PROMPTS])
    if errors:
        pytest.fail(f"The agent could not answer: {errors[0]}", pytrace=False)
    project.register()
    sessions = kitaru.full_sessions(project.agent)
    return [turn_of(session, call) for session, call in zip(sessions, calls, strict=True)]


@pytest.fixture(scope="module")
def replay(relay, project, turns):
    """Replay a session, and return the new turn."""

    def run(session):
        replay, calls = relay.watch(project.replay, session)
        assert replay["status"] == "completed", replay["error"]
        return turn_of(project.result_of(replay), *calls)

    return run


@pytest.fixture(scope="module")
def replayed(replay, turns):
    return replay(turns[-1].session)


def turn_of(session, call):
    return Turn(session["outputs"]["text"], call.request["messages"], call.response.get("usage"), session)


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


def test_kitaru_stores_the_tokens_that_the_provider_reported(turns, replayed):
    for turn in [*turns, replayed]:
        reported = reported_tokens(turn.usage)
        assert reported["input_tokens"] and reported["output_tokens"], "the provider reported no usage to compare with"
        assert stored_tokens(turn.session) == reported
        model_calls = [node for node in turn.session["nodes"] if node["node_type"] == "llm_call"]
        assert [stored_tokens(node) for node in model_calls] == [reported]


def test_the_replay_sends_the_provider_the_messages_of_the_recorded_turn(turns, replayed):
    assert replayed.messages == turns[-1].messages
    assert replayed.messages[0] == {"role": "system", "content": RECORDED}


def test_the_replay_recalls_the_name(replayed):
    assert names_the_dog(replayed.answer)


def test_without_the_envelope_the_agent_follows_its_deployed_instructions_and_lacks_the_name(project, turns, replay):
    turn = replay(project.new_session(turns[-1].session["inputs"]["supplied_messages"]))
    assert [message["content"] for message in turn.messages] == [DEPLOYED, PROMPTS[-1]]
    assert not names_the_dog(turn.answer)


def test_the_readmes_experiment_tries_its_prompt_on_both_turns(relay, project, turns):
    (replays, comparison), calls = relay.watch(project.experiment)
    results = {replay["baseline_session_id"]: project.result_of(replay) for replay in replays}

    sent = sorted((call.request["messages"] for call in calls), key=len)
    assert sent == [[{"role": "system", "content": TRIED}, *turn.messages[1:]] for turn in turns]
    assert names_the_dog(results[turns[-1].session["id"]]["outputs"]["text"])
    assert comparison["failed_calls"] == (0, 0)
