"""Time and memory of `fetch --out` with 10,000 and with 100,000 traces. Linear cost gives ratios of 10 or less."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import inputs
from kitaru_stack import clean_environment
from mastra_app import iso
from mastra_history import midnight, serving, spread_over_day

SIZES, NEW_TRACES = (10_000, 100_000), 100
# A child's peak starts at its parent's size, so a small process stands between.
PRINT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3))"
)


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def fetch(history, folder):
    """Fetch all that Mastra has, and return the time and the peak memory."""
    flags = ["--url", history.url, "--since", iso(history.starts[0]), "--out", folder / "parts"]
    command = [sys.executable, "-c", PRINT_PEAK, sys.executable, inputs.ROOT / "importer.py", "fetch", *flags]
    start = time.perf_counter()
    megabytes = float(subprocess.check_output(command, env=clean_environment(str(folder))))
    seconds = time.perf_counter() - start
    held = sum(part.read_bytes().count(b"\n") for part in folder.glob("parts/part-*.jsonl"))
    if held != len(history.starts):
        raise SystemExit(f"the folder holds {held} of {len(history.starts)} traces")
    return Cost(seconds, megabytes)


def backfill_and_night(size):
    (trace,) = inputs.recorded(["workflow_canceled"], ["1.85.0"])
    with tempfile.TemporaryDirectory() as name, serving(trace, spread_over_day(midnight(3), size)) as history:
        backfill = fetch(history, Path(name))
        history.starts += spread_over_day(midnight(2), NEW_TRACES)
        return backfill, fetch(history, Path(name))


def growth(small, large, unit):
    return f"{small:.1f} and {large:.1f} {unit} = {large / small:.1f}x"


def main():
    print(f"fetch --out with {SIZES[0]:,} and {SIZES[1]:,} traces in its window", flush=True)
    names = "the backfill", f"then {NEW_TRACES} more"
    for name, small, large in zip(names, *map(backfill_and_night, SIZES), strict=True):
        print(f"  {name:16}{growth(small.seconds, large.seconds, 's')}", end="; ")
        print(growth(small.megabytes, large.megabytes, "MB"))


main()
