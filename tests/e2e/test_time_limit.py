"""A worker that runs out of time stops between sessions, and its message says how to complete the import."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
import readme
from expectations import FIXTURES
from kitaru_client import KitaruClient, counts
from kitaru_stack import kitaru_stack, kitaru_workers
from mastra_app import iso

ISO_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|\+00:00)")


def spans_by_session(kitaru, agent):
    return {session["external_id"]: len(session["nodes"]) for session in kitaru.full_sessions(agent)}


def only_failure(stats):
    (failure,) = stats["failures"]
    assert stats["failed"] == 1
    assert "MASTRA_IMPORT_SECONDS" in failure["error"]
    return failure["error"]


@pytest.fixture
def workerless(kitaru):
    """A stack of its own, since a file's import goes to whichever worker is there."""
    with kitaru_stack(workers=0) as env:
        client = KitaruClient(env, kitaru.folder)
        client.shell(readme.command("importer register mastra-export"))
        client.shell(readme.command("agent register"), AGENT="limited")
        yield client


def test_a_file_that_takes_too_long_leaves_whole_sessions_and_its_parts_bring_the_rest(workerless):
    kitaru, trace = workerless, json.loads((FIXTURES / "app-1.85.0" / "tool_run.json").read_bytes())
    trace_ids = [f"trace-{number:03}" for number in range(250)]
    lines = [json.dumps(trace).replace(trace["traceId"], trace_id) + "\n" for trace_id in trace_ids]
    (kitaru.folder / "long.jsonl").write_text("".join(lines))

    with kitaru_workers(kitaru.env, 1, MASTRA_IMPORT_SECONDS="2"):
        stats = kitaru.import_file("long.jsonl", "limited")
    assert "importer.py split" in only_failure(stats)
    assert 0 < stats["created"] < len(trace_ids)
    assert spans_by_session(kitaru, "limited") == dict.fromkeys(trace_ids[: stats["created"]], len(trace["spans"]))

    with kitaru_workers(kitaru.env, 1):
        parts = kitaru.shell("python3 importer.py split long.jsonl --out long --max-traces 125").stdout.split()
        assert [kitaru.import_file(part, "limited")["failed"] for part in parts] == [0, 0]
    assert spans_by_session(kitaru, "limited") == dict.fromkeys(trace_ids, len(trace["spans"]))


def test_a_fetch_that_takes_too_long_leaves_whole_sessions_and_its_since_brings_the_rest(kitaru, apps, pull, agent):
    app, start = apps("1.85.0", "duckdb"), datetime.now(UTC) - timedelta(days=50)
    original = app.run("tool_run")["trace_id"]
    spans = len(app.get(f"/traces/{original}")["spans"])
    trace_ids = app.copies(original, [start + timedelta(seconds=number) for number in range(120)])
    until = ("--until", iso(start + timedelta(hours=1)))

    app.control("hinder", latencyMs=100)  # So the traces alone take 12 s, on any machine.
    try:
        stats = pull(app, agent, iso(start), *until, query={"concurrency": 1}, MASTRA_IMPORT_SECONDS="8")
    finally:
        app.control("hinder")
    created = stats["created"]
    assert 0 < created < len(trace_ids)
    assert spans_by_session(kitaru, agent) == dict.fromkeys(trace_ids[:created], spans)

    since = ISO_TIME.search(only_failure(stats))[0]
    rest = counts(pull(app, agent, since, *until))
    assert rest.pop("skipped", 0) <= 1  # It goes on where it stopped.
    assert rest == {"created": len(trace_ids) - created}
    assert spans_by_session(kitaru, agent) == dict.fromkeys(trace_ids, spans)
