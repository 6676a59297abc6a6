"""Traces for a stub to hold, and short ways to look at what a fetch gave."""

import json
from pathlib import Path

import importer
from builders import at, metric_rows, model, span, trace
from mastra_stub import ROW_KINDS

DAY = 86_400
SUSPENDED = span("root", output={"status": "suspended"})


def run_at(name, start, **fields):
    return trace(name, span("root", start=start, end=start, **fields))


def score(name, written):
    return {"scoreId": name, "spanId": "root", "scorerId": "tone", "score": 0.5, "timestamp": at(written)}


def thumb(name, written):
    return {"feedbackId": name, "feedbackType": "thumbs", "value": -1, "timestamp": at(written)}


def prices(name, span_id, written):
    """Like Mastra's, these rows have ids that no other trace's have."""
    rows = metric_rows(span_id, 0.25, 0.5, timestamp=at(written))
    return [row | {"metricId": f"{name} {row['metricId']}"} for row in rows]


def judged_at(name, start, seconds=2, **fields):
    """A run with a generation that only its metrics price, a score and a thumbs-down."""
    end = start + seconds
    spans = span("root", start=start, end=end, **fields), model("g", "root", "generation", 10, start=start, end=end)
    rows = {"metrics": prices(name, "g", end), "scores": [score(name, end + 1)], "feedback": [thumb(name, end + 9)]}
    return trace(name, *spans) | rows


def fetched(**query):
    """Return the payloads of a fetch, by default from `at(0)` on."""
    window = {} if "trace_ids" in query else {"since": at(0)}
    return [json.loads(payload) for payload in importer.fetch(window | query)]


def rows_of(traces):
    """Return each trace's rows by kind, in a form that leaves out their order but not their repeats."""
    return {
        each["traceId"]: {kind: sorted(sorted(row.items()) for row in each[kind]) for kind in ROW_KINDS if kind in each}
        for each in traces
    }


def parts():
    """List the trace ids in each part of the folder `parts`."""
    paths = sorted(Path("parts").glob("part-*.jsonl"))
    return [[json.loads(line)["traceId"] for line in path.read_bytes().splitlines()] for path in paths]


def scramble(name):
    """Leave nothing of a file but its size."""
    Path(name).write_bytes(b"x" * Path(name).stat().st_size)
