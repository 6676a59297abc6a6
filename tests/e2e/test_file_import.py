"""The README's commands for files, from a first look to a backlog in parts."""

import json

import readme
from expectations import FIXTURES, content, parsed_content
from kitaru_client import counts, result

DEMO = FIXTURES / "1.51.0" / "traces.json"


def import_demo(kitaru, agent):
    return counts(result(kitaru.shell(readme.command("session import fixtures/"), AGENT=agent))["stats"])


def test_the_demo_comes_back_as_parse_yields_it_with_a_node_for_every_span(kitaru, agent):
    assert import_demo(kitaru, agent) == {"created": 2}

    stored = content(kitaru.full_sessions(agent))
    assert stored == parsed_content(DEMO.read_bytes())
    assert {trace_id: set(session["nodes"]) for trace_id, session in stored.items()} == {
        trace["traceId"]: {span["spanId"] for span in trace["spans"]} for trace in json.loads(DEMO.read_bytes())
    }


def test_a_second_import_skips_both_sessions_and_changes_nothing(kitaru, agent):
    import_demo(kitaru, agent)
    before = kitaru.full_sessions(agent)

    assert import_demo(kitaru, agent) == {"skipped": 2}
    assert kitaru.full_sessions(agent) == before


def test_parts_imported_side_by_side_give_every_session_once(kitaru, agent):
    trace = json.loads((FIXTURES / "1.51.0" / "workflow_canceled.json").read_bytes())
    trace_ids = [f"trace-{number:02}" for number in range(40)]
    lines = [json.dumps(trace).replace(trace["traceId"], trace_id) + "\n" for trace_id in trace_ids]
    (kitaru.folder / "backlog.jsonl").write_text("".join(lines + lines[:5]))

    parts = kitaru.shell(readme.command("importer.py split") + " --max-traces 10").stdout.split()
    printed = kitaru.shell(readme.command("xargs", "session import"), AGENT=agent).stdout

    reports = [result(kitaru.shell(f"cat {part}.report")) for part in parts]
    assert printed == ""
    assert [counts(report["stats"]) for report in reports] == [{"created": 10}] * 4
    assert sorted(session["external_id"] for session in kitaru.sessions(agent)) == trace_ids
