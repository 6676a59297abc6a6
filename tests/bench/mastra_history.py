"""A long history for the Mastra stub: copies of one recorded trace, spread over past days."""

from collections import deque
from datetime import UTC, datetime, timedelta

from mastra_app import iso

from mastra_stub import MastraStub

TIMES = ("startedAt", "endedAt", "timestamp")
ROW_IDS = ("metricId", "scoreId", "feedbackId")


def midnight(days_ago):
    return datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=days_ago)


def day_of(trace, days_ago, count):
    """Return this many copies of a trace with its rows, evenly over that day. They share their payloads."""
    first = min(datetime.fromisoformat(span["startedAt"]) for span in trace["spans"])
    day = midnight(days_ago)
    return [
        _copy(trace, f"{days_ago:04x}{number:028x}", day + timedelta(milliseconds=number * 86_400_000 // count) - first)
        for number in range(count)
    ]


def _copy(trace, trace_id, shift):
    def moved(record):
        times = {name: iso(datetime.fromisoformat(record[name]) + shift) for name in TIMES if record.get(name)}
        ids = {name: f"{trace_id}-{record[name]}" for name in ROW_IDS if name in record}
        return record | times | ids | {"traceId": trace_id}

    lists = {kind: list(map(moved, records)) for kind, records in trace.items() if type(records) is list}
    return {"traceId": trace_id} | lists


def mastra_with(traces):
    """Return a stub that has every route, as Postgres vNext does, and that keeps no log of requests."""
    stub = MastraStub(traces)
    stub.be_vnext()
    stub.requests = deque(maxlen=0)
    return stub
