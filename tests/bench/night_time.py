"""Time one night of `sync` on a 14-day window, against fetching the window again for a worker to import."""

import inputs
from mastra_app import iso
from mastra_history import day_of, mastra_with, midnight
from routes import kitaru_with_importer, report_ratio, sync, timed, worker_import

WINDOW_DAYS, TRACES_A_DAY = 14, 300
SYNC = sync('--since "$SINCE"')
IMPORT_AGAIN = (
    'python3 importer.py fetch --since "$SINCE" --out parts && '
    f"for part in parts/*.jsonl; do {worker_import('$part')} || exit; done"
)


def night(label, command, days_ago, new_days=1):
    """Let Mastra gain the days up to this one, and time a command on the window that ends with it."""
    for day in range(days_ago, days_ago + new_days):
        mastra.put(*day_of(trace, day, TRACES_A_DAY))
    window = {"MASTRA_API_URL": mastra.url, "SINCE": iso(midnight(days_ago + WINDOW_DAYS - 1))}
    return timed(kitaru, label, command, "support", len(mastra.traces), **window)


(trace,) = inputs.recorded(["tool_run"], ["app-1.85.0"])
with kitaru_with_importer() as kitaru, mastra_with([]) as mastra:
    print(f"A window of {WINDOW_DAYS} days of {TRACES_A_DAY} traces, from a stub into Kitaru")
    night(f"sync of the first {WINDOW_DAYS - 1} days", SYNC, days_ago=4, new_days=WINDOW_DAYS - 1)
    by_sync = night("sync, one day new", SYNC, days_ago=3)
    night("sync, nothing new", SYNC, days_ago=3, new_days=0)
    report_ratio(night("fetch and a worker's import, one day new", IMPORT_AGAIN, days_ago=2), by_sync, goal=6)
