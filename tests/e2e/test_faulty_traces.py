"""One file has every fault between good traces. A fault must cost its own trace at most."""

import json

import pytest
from expectations import content, parsed_content
from faults import AT_THE_LIMIT, REFUSED, REPAIRED, trace_line
from kitaru_client import counts
from syncing import fresh_name

from sync_builders import line

LINES = {"good at the start": trace_line("good at the start")}
for name, edit in (REPAIRED | REFUSED | AT_THE_LIMIT).items():
    LINES[name] = trace_line(name, edit)
    LINES[f"good after {name}"] = trace_line(f"good after {name}")
GOOD = [name for name in LINES if name.startswith("good")]
KEPT = [name for name in LINES if name not in REFUSED]
LISTED_FAILURES = 20  # Kitaru counts them all, but lists no more.


@pytest.fixture(scope="module")
def imported(kitaru, new_agent):
    agent, path = new_agent(), kitaru.folder / "faulty.jsonl"
    path.write_bytes(b"".join(LINES.values()))
    return kitaru.import_file(path, agent), content(kitaru.full_sessions(agent))


@pytest.fixture
def stats(imported):
    return imported[0]


@pytest.fixture
def stored(imported):
    return imported[1]


def session_id(name):
    return json.loads(LINES[name])["traceId"].replace("\0", "\ufffd")


def whole_session(stored, name):
    """Return a trace's session, having checked that it has every span, and all that the trace alone would give."""
    session = stored[session_id(name)]
    assert set(session["nodes"]) == {span["spanId"] for span in json.loads(LINES[name])["spans"]}
    assert session == parsed_content(LINES[name])[session_id(name)]
    return session


def test_the_job_completes_and_accounts_for_every_trace(stats):
    assert counts(stats) == {"created": len(KEPT), "failed": len(REFUSED)}


def test_every_good_trace_is_whole_and_has_no_warning(stored):
    assert [name for name in GOOD if whole_session(stored, name)["metadata"]["mastra"]["warnings"]] == []


@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_trace_is_whole_and_has_a_warning(stored, name):
    assert whole_session(stored, name)["metadata"]["mastra"]["warnings"]


@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_a_trace_at_a_limit_is_whole_and_needs_no_repair(stored, name):
    assert whole_session(stored, name)["metadata"]["mastra"]["warnings"] == []


def test_a_refused_trace_leaves_no_half_session(stored):
    assert set(stored) == set(map(session_id, KEPT))


def test_the_listed_failures_point_at_the_lines_of_refused_traces(stats):
    listed = {list(LINES)[failure["line"] - 1] for failure in stats["failures"]}
    assert len(listed) == LISTED_FAILURES
    assert listed <= set(REFUSED)


def test_sync_stores_the_same_sessions_and_names_every_refused_trace(kitaru, stored):
    agent = fresh_name()
    command = f"python3 importer.py sync faulty.jsonl --into {agent}"
    first, second = (kitaru.shell(command, check=False) for _ in range(2))

    assert (first.stdout, second.stdout) == (line(agent, new=len(KEPT)), line(agent, held=len(KEPT)))
    assert (first.returncode, len(first.stderr.splitlines())) == (1, len(REFUSED))
    assert content(kitaru.full_sessions(agent)) == stored
