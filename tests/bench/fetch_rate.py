"""Traces a second from a real Mastra on DuckDB, with and without the requests for metrics, scores and feedback."""

import statistics
import subprocess
import sys
import tempfile
import time

import inputs
from kitaru_stack import clean_environment
from mastra_app import mastra_app, now

TRACES, ROUNDS = 300, 3


def rate(app, since, env, *, with_rows):
    """Without rows, the app answers as a store that lacks those routes, which is then not asked again."""
    app.control("hinder", lacksRows=not with_rows)
    command = [sys.executable, inputs.ROOT / "importer.py", "fetch", "--since", since, "--settle", "0"]
    start = time.perf_counter()
    lines = subprocess.check_output(command, env=env | app.connection).splitlines()
    seconds = time.perf_counter() - start
    with_metrics = sum(b'"metrics":' in line for line in lines)
    if (len(lines), with_metrics) != (TRACES, TRACES if with_rows else 0):
        raise SystemExit(f"{len(lines)} of {TRACES} traces arrived, {with_metrics} of them with metrics")
    return TRACES / seconds


def main(env):
    print(f"fetch of {TRACES} tool runs from Mastra 1.85 on DuckDB (median of {ROUNDS})", flush=True)
    with mastra_app("1.85.0", "duckdb", env) as app:
        since = now()
        for _ in range(TRACES):
            app.run("tool_run")
        app.wait_for_clock()
        rounds = [[rate(app, since, env, with_rows=each) for each in (False, True)] for _ in range(ROUNDS)]
    without, with_rows = map(statistics.median, zip(*rounds, strict=True))
    print(f"  {without:.0f} traces a second for spans alone, {with_rows:.0f} with metrics, scores and feedback")


with tempfile.TemporaryDirectory() as home:
    main(clean_environment(home))
