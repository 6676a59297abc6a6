"""History-only sessions against the server's replay gate, its tool lookup, and a real Mastra agent."""

import hashlib
import json
import shlex
from pathlib import Path

import pytest
from expectations import recorded
from kitaru_client import result

PROBE = Path(__file__).with_name("replay_probe.mjs")


@pytest.fixture
def replay(kitaru, agent):
    """Import a fixture in history-only mode, and ask the server to replay its last session."""

    def create(fixture, check=True):
        kitaru.import_file(f"fixtures/{fixture}.json", agent, {"replay_context": "history-only"})
        policy = json.dumps({"default": {"type": "history", "scope": "baseline", "on_miss": "fail"}})
        options = ["--agent", f"{agent}@latest", "--tool-policy", policy]
        options += ["--evaluator", "kitaru/cost@latest", "--baseline-evaluation-mode", "none"]
        return kitaru.cli("replay", "create", kitaru.sessions(agent)[-1]["id"], *options, check=check)

    return create


def without_stamps(prompts):
    """Drop what each run makes anew: the time at which Mastra added a message, and the model's id for a tool call."""
    stamps = {"createdAt", "toolCallId"}
    return json.loads(json.dumps(prompts), object_hook=lambda part: {key: part[key] for key in part.keys() - stamps})


def test_the_server_refuses_to_replay_an_incomplete_session_and_names_the_reason(replay):
    refusal = json.loads(replay("1.51.0/working_memory", check=False).stderr)["error"]["details"]
    assert (refusal["status_code"], refusal["reason"]) == (409, "mastra_replay_working_memory")


@pytest.mark.parametrize("version", ["1.51.0", "1.85.0"])
def test_the_server_accepts_a_replay_of_a_complete_session(kitaru, agent, replay, version):
    assert result(replay(f"{version}/traces"))["baseline_session_id"] == kitaru.sessions(agent)[-1]["id"]


def test_the_lookup_withholds_a_tool_call_whose_argument_was_redacted(kitaru, replay):
    replay_id = result(replay("1.51.0/redacted_argument"))["id"]
    call = {"tool_name": "setting", "cache_key": hashlib.sha256(b'setting\0{"key":"[REDACTED]"}').hexdigest()}

    answer = kitaru.request("POST", f"/replays/{replay_id}/tool-lookup", json=call)
    assert answer == {"match": None, "rejected_candidate": True}


def test_a_real_agent_gets_the_recorded_prompt_and_tool_result_while_its_live_tool_never_runs(kitaru, replay):
    replay_id = result(replay("1.51.0/traces"))["id"]
    seen = json.loads(kitaru.shell(shlex.join(["node", str(PROBE), replay_id])).stdout)

    original = recorded("1.51.0")["traces"]["sessions"][-1]
    assert without_stamps(seen["prompts"]) == without_stamps(original["prompts"])
    assert seen["lookups"] == [{"value": "3"}]
    assert seen["liveToolRuns"] == []
