"""Time and memory of `sync` between stubs, at two sizes that are ten times apart. Linear cost gives ratios of 10."""

import gc
from collections import deque

import inputs
from costs import measure, report_growth
from mastra_history import day_of, mastra_with

from kitaru_stub import PAYLOADS, KitaruStub
from sync_builders import line

HELD, BACKFILLED = (10_000, 100_000), (300, 3_000)


class LeanKitaru(KitaruStub):
    """Keeps no log of requests and no node's payloads."""

    def __init__(self):
        super().__init__()
        self.requests = deque(maxlen=0)

    def add_nodes(self, session_id, nodes):
        return super().add_nodes(session_id, [node | dict.fromkeys(PAYLOADS) | {"metadata": {}} for node in nodes])


def sync(mastra, kitaru, **counts):
    gc.freeze()  # Or the stubs would spend the time on scanning what they hold.
    cost, lines = measure("sync", "--url", mastra.url, "--server", kitaru.url)
    gc.unfreeze()
    if lines != line("sales", **counts).splitlines():
        raise SystemExit(f"sync said {lines}, not {counts}")
    return cost


def backfill(trace, size):
    with mastra_with(day_of(trace, 2, size)) as mastra, LeanKitaru() as kitaru:
        return sync(mastra, kitaru, new=size)


def nothing_new(trace, size):
    """Sync one trace, and give Kitaru a like session for each of the others."""
    root_only = trace | {"spans": [span for span in trace["spans"] if not span["parentSpanId"]], "metrics": []}
    first, *others = day_of(root_only, 2, size)
    with mastra_with([first]) as mastra, LeanKitaru() as kitaru:
        sync(mastra, kitaru, new=1)
        (session,), evaluations = kitaru.sessions.rows, list(kitaru.evaluations.rows)
        for other in others:
            trace_id, session_id = other["traceId"], kitaru.new_id()
            own = {"id": session_id, "external_id": trace_id, "started_at": other["spans"][0]["startedAt"]}
            metadata = {"mastra": session["metadata"]["mastra"] | {"trace_id": trace_id}}
            kitaru.sessions.add(session | own | {"metadata": metadata})
            kitaru.nodes[session_id] = kitaru.nodes[session["id"]]
            for evaluation in evaluations:
                kitaru.evaluations.add(evaluation | {"id": kitaru.new_id(), "session_id": session_id})
        mastra.put(*others)
        return sync(mastra, kitaru, held=size)


def main():
    (trace,) = inputs.recorded(["scored"], ["app-1.85.0"])
    print(f"sync of {BACKFILLED[0]:,} and {BACKFILLED[1]:,} new traces of {len(inputs.compact(trace)) // 1000} kB")
    report_growth("the backfill", *(backfill(trace, size) for size in BACKFILLED))
    print(f"sync with {HELD[0]:,} and {HELD[1]:,} held sessions, each with two scores and a thumbs-down", flush=True)
    report_growth("nothing new", *(nothing_new(trace, size) for size in HELD))


main()
