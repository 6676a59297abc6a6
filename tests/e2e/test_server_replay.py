"""History-only sessions against the server's replay gate and its tool lookup."""

import hashlib
import json

import pytest
from kitaru_client import result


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
