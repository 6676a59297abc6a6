"""Traces that Kitaru would reject, or that would abort its import, if an importer passed them on unchecked."""

import json
import random
import re

from expectations import FIXTURES

from builders import nested

SECOND_TURN = json.loads((FIXTURES / "1.51.0" / "traces.json").read_bytes())[1]
NUL, SURROGATE = "a\0b", "a\ud800b"
BATCH = 200  # The worker sends this many nodes at a time, so a later fault would leave half a session.


def literal(text):
    """Stand for a JSON number that Python cannot write."""
    return f"<literal {text}>"


def noise(length):
    """Return an id that Postgres cannot compress."""
    return random.Random(length).randbytes(length // 2).hex()


def change(span_type, **fields):
    return lambda trace: next(span for span in trace["spans"] if span["spanType"] == span_type).update(fields)


def generation(**attributes):
    return change("model_generation", attributes=attributes)


def cost(amount):
    return generation(costContext={"estimatedCost": amount, "costUnit": "USD"})


def add(*extras):
    """Add a child of the root for each dict of fields."""

    def edit(trace):
        root = trace["spans"][0]
        for number, fields in enumerate(extras):
            defaults = {"spanId": f"extra-{number:03}", "parentSpanId": root["spanId"], "spanType": "generic"}
            trace["spans"].append(root | defaults | fields)

    return edit


def rename(trace_id, then=None):
    def edit(trace):
        for holder in (trace, *trace["spans"]):
            holder["traceId"] = trace_id
        if then:
            then(trace)

    return edit


REPAIRED = {
    "NUL in a name": change("agent_run", name=NUL),
    "NUL in a value": change("tool_call", output=NUL),
    "NUL in a key": change("tool_call", metadata={NUL: 1}),
    "NUL in an error": change("agent_run", error={"message": NUL}),
    "NUL in the trace id": rename(NUL),
    "NUL after the first batch": add(*[{}] * BATCH, {"output": NUL}),
    "surrogate in a name": change("tool_call", name=SURROGATE),
    "surrogate in a value": change("agent_run", input=SURROGATE),
    "surrogate in a key": change("tool_call", input={SURROGATE: 1}),
    "NaN in metadata": change("tool_call", metadata={"score": float("nan")}),
    "Infinity in model parameters": generation(parameters={"temperature": float("inf")}),
    "overflowing number in an output": change("tool_call", output=literal("1e999")),
    "sub-agent id of 256 characters": add({"spanType": "agent_run", "entityId": "a" * 256, "runId": "other"}),
    "NaN as a cost": cost(float("nan")),
}
REFUSED = {
    "NUL in a failure": rename(f"bad-{NUL}", then=change("tool_call", spanId=NUL, startedAt=NUL)),
    "surrogate in a failure": rename(f"worse-{SURROGATE}", then=change("tool_call", startedAt=SURROGATE)),
    "2 MB in a failure": change("tool_call", startedAt="x" * 2_000_000),
    "integer of 4301 digits": change("tool_call", output=literal("9" * 4301)),
    "value nested 255 deep": change("tool_call", output=nested(255)),
    "repeated span id": add({"spanId": "twin"}, {"spanId": "twin"}),
    "empty span id": add({"spanId": ""}),
    "span that is its own parent": add({"spanId": "loop", "parentSpanId": "loop"}),
    "parent cycle": add({"spanId": "a", "parentSpanId": "b"}, {"spanId": "b", "parentSpanId": "a"}),
    "missing parent": change("tool_call", parentSpanId="gone"),
    "empty trace id": rename(""),
    "trace id of 2700 bytes": rename(noise(2700)),
    "span id of 2700 bytes after the first batch": add(*[{}] * BATCH, {"spanId": "z" + noise(2700)}),
    "token count of 2^63": generation(usage={"inputTokens": 2**63}),
    "token sum of 2^63": add(*[{"spanType": "model_generation", "attributes": {"usage": {"inputTokens": 2**62}}}] * 2),
    "fractional token count": generation(usage={"inputTokens": 1.5}),
    "negative token count": generation(usage={"inputTokens": -1}),
    "boolean token count": generation(usage={"inputTokens": True}),
    "negative cost": cost(-1),
    "cost of 16384 decimals": cost("1e-16384"),
    "cost of 1e131072": cost("1e131072"),
    "cost of 1e1000000": cost("1e1000000"),
    "end before start": change("tool_call", endedAt="2000-01-01T00:00:00.000Z"),
    "time before the year 1": change("tool_call", startedAt="0001-01-01T00:00:00+01:00"),
    "time after the year 9999": change("tool_call", endedAt="9999-12-31T23:59:59-01:00"),
    "very first instant": change("agent_run", startedAt="0001-01-01T00:00:00Z"),
}
AT_THE_LIMIT = {
    "value nested 200 deep": change("agent_run", input=nested(200), metadata={"deep": nested(199)}),
    "integer of 4300 digits": change("tool_call", output=literal("9" * 4300)),
    "ids of 2600 bytes": rename(noise(2600), then=add({"spanId": noise(2600)})),
    "token count of 2^63-1": generation(usage={"inputTokens": 2**63 - 1}),
    "cost of 16383 decimals": cost("1e-16383"),
}


def trace_line(trace_id, edit=None):
    """Return a copy of a real trace as one line of JSON, under this id unless `edit` changes that too."""
    trace = json.loads(json.dumps(SECOND_TURN))
    rename(trace_id, then=edit)(trace)
    return re.sub(r'"<literal (.*?)>"', r"\1", json.dumps(trace)).encode() + b"\n"
