"""The README's commands for files, from a first look to a backlog in parts."""

import json

import pytest
import readme
from expectations import FIXTURES, content, parsed_content, recorded
from kitaru_client import counts, result

DEMO = FIXTURES / "1.51.0" / "traces.json"


def import_demo(kitaru, agent):
    return counts(result(kitaru.shell(readme.command("session import fixtures/"), AGENT=agent))["stats"])


def test_the_demo_comes_back_as_parse_yields_it_with_a_node_for_every_span(kitaru, agent):
    assert import_demo(kitaru, agent) == {"created": 2}

    stored = content(kitaru.full_sessions(agent))
    assert stored == parsed_content(DEMO.read_bytes(), {"replay_context": "history-only"})
    assert {trace_id: set(session["nodes"]) for trace_id, session in stored.items()} == {
        trace["traceId"]: {span["spanId"] for span in trace["spans"]} for trace in json.loads(DEMO.read_bytes())
    }


def test_the_analyzer_finds_the_failed_runs_and_tools_of_an_app(kitaru, agent):
    runs = [path for path in (FIXTURES / "app-1.85.0").glob("*.json") if path.stem in recorded("app-1.85.0")]
    (kitaru.folder / "app.jsonl").write_bytes(b"".join(path.read_bytes() for path in runs))
    command = readme.command("session import fixtures/")
    kitaru.shell(command.replace("fixtures/1.51.0/traces.json", "app.jsonl"), AGENT=agent)

    insights = json.loads(kitaru.cli("insight", "list", "--agent", agent).stdout)["items"]
    assert {"session-outcomes", "tool-error-mix"} <= {insight["name"] for insight in insights}


def test_a_second_import_skips_both_sessions_and_changes_nothing(kitaru, agent):
    import_demo(kitaru, agent)
    before = kitaru.full_sessions(agent)

    assert import_demo(kitaru, agent) == {"skipped": 2}
    assert kitaru.full_sessions(agent) == before


def test_the_parts_of_a_backlog_give_every_session_once(kitaru, agent):
    trace = json.loads((FIXTURES / "1.51.0" / "workflow_canceled.json").read_bytes())
    trace_ids = [f"trace-{number:02}" for number in range(40)]
    lines = [json.dumps(trace).replace(trace["traceId"], trace_id) + "\n" for trace_id in trace_ids]
    (kitaru.folder / "backlog.jsonl").write_text("".join(lines + lines[:5]))

    kitaru.shell(readme.command("importer.py split") + " --max-traces 20")
    printed = kitaru.shell(readme.command("for part in"), AGENT=agent).stdout

    items = [json.loads(line)["item"] for line in printed.splitlines()]
    assert [counts(item["stats"]) for item in items if item.get("stats")] == [{"created": 20}] * 2
    assert sorted(session["external_id"] for session in kitaru.sessions(agent)) == trace_ids


@pytest.mark.usefixtures("pull", "scores_evaluator")
@pytest.mark.parametrize("name", ["mastra-export", "mastra-api", "mastra-scores"])
def test_the_upgrade_registers_a_further_version(kitaru, name):
    assert result(kitaru.shell(readme.command(f"version register {name}")))["version"]["version"] > 1
