import json

import pytest

from builders import at, error_of, ids, nodes_of, run_import, session_of, span, trace


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("startedAt", "2026-01-01T00:00:00"),
        ("startedAt", "yesterday"),
        ("startedAt", None),
        ("startedAt", 1767225600000),
        ("startedAt", "0001-01-01T00:00:00+01:00"),
        ("endedAt", "9999-12-31T23:59:59.999999Z"),
        ("endedAt", at(-1)),
        ("traceId", "another"),
        ("spanType", None),
        ("name", 7),
        ("parentSpanId", ["root"]),
        ("attributes", []),
        ("metadata", "text"),
        ("isEvent", "false"),
    ],
)
def test_a_malformed_field_fails_its_trace_and_is_named(field, value):
    error = error_of(span("root"), span("child", "root", "generic") | {field: value})
    assert error.startswith(f"trace 'bad', span 'child', {field}: ")


@pytest.mark.parametrize("span_id", ["", None, 7, ["x"]])
def test_a_span_needs_an_id(span_id):
    assert "spanId" in error_of(span("root") | {"spanId": span_id})


def test_a_repeated_span_id_fails():
    assert "two spans have this id" in error_of(span("root"), span("root"))


@pytest.mark.parametrize("spans", [[], None, "none", [7]])
def test_a_trace_without_spans_is_a_failure_even_alone(spans):
    sessions, failures = run_import({"traceId": "t", "spans": spans})
    assert (sessions, ids(failures)) == ([], ["t"])


def test_unknown_types_and_fields_and_numeric_flags_are_no_fault():
    event = span("event", "root", "from_the_future", end=None, isEvent=1, attributes=None, novelty=0, empty=None)
    node = nodes_of(span("root", isEvent=0), event)["event"]
    assert (node.node_type, node.status, node.attributes) == ("span", "completed", {})
    assert node.metadata["mastra"]["novelty"] == 0
    assert "empty" not in node.metadata["mastra"]


def test_a_time_in_another_zone_is_the_same_instant():
    session = session_of(span("root", startedAt="2026-01-01T02:00:00+02:00"))
    assert json.loads(session.model_dump_json())["started_at"] == "2026-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("literal", "repaired"),
    [
        (r'"a\u0000b"', "a\ufffdb"),
        (r'"\ud83d"', "\ufffd"),
        (r'"\uDE00\uD83D"', "\ufffd\ufffd"),
        (r'"\\ud83d\ude00"', "\\ud83d\ufffd"),
        (r'"\ud83d\ud83d\ude00"', "\ufffd😀"),
        ("[NaN, -Infinity, 1e999, 1.5]", [None, None, None, 1.5]),
        (r'{"k\u0000": 1, "k\ud800": 2, "k\ufffd": 3}', {"k\ufffd#1": 1, "k\ufffd#2": 2, "k\ufffd": 3}),
    ],
)
def test_what_kitaru_would_reject_is_repaired_with_a_warning(literal, repaired):
    (session,), _ = run_import(json.dumps(trace("t", span("root", output="HERE"))).replace('"HERE"', literal))
    assert session.outputs == repaired
    (warning,) = session.metadata["mastra"]["warnings"]
    assert warning.startswith("span 'root', 'output': ")


@pytest.mark.parametrize("text", ["😀", "\\u0000", "\\😀", "NaN"])
def test_text_that_only_looks_unstorable_is_left_alone(text):
    session = session_of(span("root", output=text))
    assert (session.outputs, session.metadata["mastra"]["warnings"]) == (text, [])


def test_ids_are_repaired_so_that_links_still_hold():
    (session,), _ = run_import(trace("t\0", span("r\0"), span("child", "r\0")))
    assert session.external_id == "t\ufffd"
    assert [node.parent_external_id for node in session.nodes] == [None, "r\ufffd"]


def test_a_repaired_trace_id_is_warned_of():
    (session,), _ = run_import({"traceId": "t\0", "spans": [span("root")]})
    assert session.metadata["mastra"]["warnings"] == [
        "traceId: NUL or a lone surrogate in the trace's id became U+FFFD"
    ]
