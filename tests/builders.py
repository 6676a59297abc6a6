"""Small traces, so that a test shows only the field it is about."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import importer

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = sorted(path for path in (ROOT / "fixtures").glob("1.*/*.json") if path.name != "expected.json")
DEMO = ROOT / "fixtures" / "1.51.0" / "traces.json"
COUNTERS = ("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_tokens")
HISTORY_ONLY = {"replay_context": "history-only"}
REATTACH = {"missing_parents": "reattach"}
GENERATED = "q7Lm3Vt8Rw1Zy6Bn4C9fK2x"
UUID = "6e0b1c7a-52d4-4f3e-8a19-b7c2d05e9f41"
VENDOR_KEY = "sk-proj-made-up-0123456789"
MASK = "[REDACTED]"


def at(seconds):
    instant = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    return instant.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def span(span_id, parent=None, kind="agent_run", start=0, end=100, **fields):
    times = {"startedAt": at(start), "endedAt": None if end is None else at(end)}
    identity = {"spanId": span_id, "parentSpanId": parent, "spanType": kind, "name": span_id}
    return identity | times | {"attributes": {}} | fields


def model(span_id, parent, kind, tokens=None, cost=None, start=0, end=100, **attributes):
    """A generation, step or inference that used `tokens` input tokens and cost `cost` dollars."""
    if tokens is not None:
        attributes["usage"] = {"inputTokens": tokens}
    if cost is not None:
        attributes["costContext"] = {"estimatedCost": cost, "costUnit": "USD"}
    return span(span_id, parent, f"model_{kind}", start, end, attributes=attributes)


def resumption(span_id, parent, kind="agent_run", start=200, **fields):
    return span(span_id, parent, kind, start, start + 100, metadata={"resumed": True}, **fields)


def trace(trace_id, *spans):
    return {"traceId": trace_id, "spans": [{"traceId": trace_id} | each for each in spans or [span("root")]]}


def metric_rows(span_id, input_cost, output_cost, **fields):
    """The two rows in which Mastra prices a span."""
    rows = []
    for side, cost in (("input", input_cost), ("output", output_cost)):
        identity = {"metricId": f"{span_id} {side}", "spanId": span_id, "name": f"mastra_model_total_{side}_tokens"}
        rows.append(identity | {"estimatedCost": cost, "costUnit": "USD"} | fields)
    return rows


def recorded(path):
    content = json.loads(path.read_bytes())
    return content if isinstance(content, list) else [content]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def run_import(payload, params=None):
    """Return the sessions and the failures of bytes, text, or a value to write as JSON."""
    if not isinstance(payload, bytes):
        payload = (payload if isinstance(payload, str) else json.dumps(payload)).encode()
    items = list(importer.parse(payload, params or {}))
    return [item for item in items if hasattr(item, "nodes")], [item for item in items if not hasattr(item, "nodes")]


def session_of(*spans, params=None):
    sessions, failures = run_import(trace("t", *spans), params)
    assert failures == []
    (session,) = sessions
    return session


def nodes_of(*spans, params=None):
    return {node.external_id: node for node in session_of(*spans, params=params).nodes}


def error_of(*spans, params=None):
    """Import a bad trace between two good ones, check that it alone fails, and return why."""
    sessions, (failure,) = run_import([trace("a"), trace("bad", *spans), trace("c")], params)
    assert ids(sessions) == ["a", "c"]
    assert (failure.line, failure.external_id) == (2, "bad")
    return failure.error


def ids(items):
    return [item.external_id for item in items]


def dumps(items):
    return [json.loads(item.model_dump_json()) for item in items]


def total(session, counter="input_tokens"):
    counts = [getattr(node.tokens, counter) for node in session.nodes if node.tokens]
    counts = [count for count in counts if count is not None]
    return sum(counts) if counts else None
