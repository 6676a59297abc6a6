import gc
import json

import pytest

import importer
from builders import ids, run_import, session_of, span, trace


def test_a_session_has_the_stored_metadata_that_later_releases_must_keep():
    session = session_of(span("root", threadId="thread", attributes={"instructions": "Be brief."}))
    mastra = dict(session.metadata["mastra"])
    assert mastra.pop("replay")["eligible"] is False
    assert (session.external_id, session.framework, session.name) == ("t", "mastra", "root")
    assert mastra == {
        "format": "getTrace",
        "verified_core_version": "1.51.0",
        "trace_id": "t",
        "source_namespace": None,
        "conversation_id": "thread",
        "invocation_started_at": "2026-01-01T00:00:00+00:00",
        "instructions": "Be brief.",
        "warnings": [],
    }


def test_sessions_come_by_start_then_by_id_across_traces():
    sessions, _ = run_import(
        [
            trace("shared", span("late", start=9), span("early", start=1)),
            trace("tie-b", span("root", start=5)),
            trace("tie-a", span("root", start=5)),
            trace("skewed", span("root", start=7), span("child", "root", start=-9)),
            trace("zoned", span("root", startedAt="2026-01-01T05:00:03+05:00")),
            trace("data", span("root", start=8, output={"startedAt": "last week"})),
        ]
    )
    assert ids(sessions) == ["shared", "zoned", "tie-a", "tie-b", "skewed", "data", "shared:late"]


def test_copies_that_differ_only_in_order_or_wrapper_count_once():
    original = trace("t", span("root"), span("child", "root"))
    shuffled = {"spans": [dict(reversed(each.items())) for each in reversed(original["spans"])], "traceId": "t"}
    sessions, failures = run_import([original, shuffled, {"data": original}])
    assert (ids(sessions), failures) == (["t"], [])


@pytest.mark.parametrize("other", [2, True, 1.0])
def test_copies_that_differ_give_one_failure_and_no_session(other):
    copies = [trace("t", span("root", output=output)) for output in (1, other, 1)]
    sessions, (failure,) = run_import([*copies, trace("u")])
    assert ids(sessions) == ["u"]
    assert "items 1 and 2 are copies of this trace that differ" in failure.error


def test_no_session_id_is_yielded_twice():
    sessions, failures = run_import([trace("t", span("a"), span("b", start=1)), trace("t:b", span("root", start=2))])
    assert (ids(sessions), ids(failures)) == (["t:b"], ["t"])


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_as_the_caller_left_it_whenever_the_caller_runs(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        states = [gc.isenabled() for _ in importer.parse(json.dumps([trace("a"), trace("b")]).encode(), {})]
        with pytest.raises(importer.InvalidImport):
            run_import("")
        assert [*states, gc.isenabled()] == [enabled] * 3
    finally:
        gc.enable()
