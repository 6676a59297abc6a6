"""Time and memory of `fetch --out` with 10,000 and with 100,000 traces. Linear cost gives ratios of 10 or less."""

import tempfile
from pathlib import Path

import inputs
from costs import measure, report_growth
from mastra_app import iso
from mastra_history import day_of, mastra_with, midnight

SIZES, NEW_TRACES = (10_000, 100_000), 100


def fetch(mastra, folder):
    """Fetch all that Mastra has, and return the cost."""
    cost, _ = measure("fetch", "--url", mastra.url, "--since", iso(midnight(3)), "--out", folder)
    held = sum(part.read_bytes().count(b"\n") for part in folder.glob("part-*.jsonl"))
    if held != len(mastra.traces):
        raise SystemExit(f"the folder holds {held} of {len(mastra.traces)} traces")
    return cost


def backfill_and_night(size):
    (trace,) = inputs.recorded(["workflow_canceled"], ["1.85.0"])
    with tempfile.TemporaryDirectory() as name, mastra_with(day_of(trace, 3, size)) as mastra:
        backfill = fetch(mastra, Path(name, "parts"))
        mastra.put(*day_of(trace, 2, NEW_TRACES))
        return backfill, fetch(mastra, Path(name, "parts"))


def main():
    print(f"fetch --out with {SIZES[0]:,} and {SIZES[1]:,} traces in its window", flush=True)
    names = "the backfill", f"then {NEW_TRACES} more"
    for name, small, large in zip(names, *map(backfill_and_night, SIZES), strict=True):
        report_growth(name, small, large)


main()
