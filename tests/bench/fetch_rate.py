"""Traces a second from real Mastra servers, for spans alone and with their metrics, scores and feedback."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import inputs
from kitaru_stack import clean_environment
from mastra_app import mastra_app, now, wait_for_rows

BURSTS, BURST_RUNS, JUDGE_EVERY, ROUNDS = 3, 100, 5, 3
TRACES = BURSTS * BURST_RUNS
JUDGED = TRACES // JUDGE_EVERY
ROWS = {"metrics": TRACES, "scores": JUDGED, "feedback": JUDGED}  # How many traces have some.
STORES = {"duckdb": "DuckDB", "vnext": "Postgres vNext"}


class Figures(NamedTuple):
    rate: float
    requests_a_trace: float


def measure(app, since, env, skipped):
    command = [sys.executable, inputs.ROOT / "importer.py", "fetch", "--since", since, "--settle", "0"]
    app.control("takeRequests")
    start = time.perf_counter()
    output = subprocess.check_output([*command, *(f"--skip={kind}" for kind in skipped)], env=env | app.connection)
    seconds = time.perf_counter() - start
    traces = list(map(json.loads, output.splitlines()))
    arrived = {kind: sum(kind in trace for trace in traces) for kind in ("spans", *ROWS)}
    if arrived != {"spans": TRACES} | ROWS | dict.fromkeys(skipped, 0):
        raise SystemExit(f"of {TRACES} traces, these many arrived with each part: {arrived}")
    return Figures(TRACES / seconds, len(app.control("takeRequests")) / TRACES)


def compare(version, store, env):
    """Return the median figures for spans alone and with rows. They take turns, as a server speeds up with use."""
    with mastra_app(version, store, env) as app:
        since = now()
        for _ in range(BURSTS):
            app.control("agentBurst", count=BURST_RUNS, judgeEvery=JUDGE_EVERY)
        wait_for_rows(now())
        rounds = [[measure(app, since, env, skipped) for skipped in (ROWS, ())] for _ in range(ROUNDS)]
    return map(statistics.median_low, zip(*rounds, strict=True))


def main(env):
    print(f"fetch of {TRACES} priced runs, {JUDGED} with a score and feedback (median of {ROUNDS})", flush=True)
    for version in ("1.51.0", "1.85.0"):
        for store, name in STORES.items():
            alone, whole = compare(version, store, env)
            rates = f"{whole.rate:.0f} traces a second / {alone.rate:.0f} for spans alone"
            requests = f"{whole.requests_a_trace:.2f} requests a trace"
            print(f"  {version} {name:16}{rates} = {whole.rate / alone.rate:.0%}; {requests}", flush=True)


with tempfile.TemporaryDirectory() as home:
    main(clean_environment(home))
