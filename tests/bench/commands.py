"""Whole commands, for which the published importer has no counterpart."""

import os
import shutil
import statistics
import subprocess
import sys
import time

import inputs

from mastra_stub import MastraStub

SCRIPT = inputs.ROOT / "importer.py"
LOADS = "import json, sys; json.loads(open(sys.argv[1], 'rb').read())"


def seconds(*arguments, rounds, before=lambda: None):
    times = []
    for _ in range(rounds):
        before()
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def file_commands(file, rounds):
    parts = file.with_name("parts")
    for name, options in {"show": [], "convert": [], "split": ["--out", parts]}.items():
        yield name, seconds(SCRIPT, name, file, *options, rounds=rounds, before=lambda: shutil.rmtree(parts, True))


def report_files(folder):
    small = inputs.write(folder / "small.json", inputs.copies(inputs.recorded(["traces"])[1:]), 0)
    bare = seconds("-c", "pass", rounds=15)
    print(f"Commands on {small.stat().st_size // 1000} kB, over a bare interpreter's {bare * 1000:.0f} ms")
    for name, taken in file_commands(small, rounds=15):
        print(f"  {name:10}+{(taken - bare) * 1000:.0f} ms", flush=True)
    large = inputs.write(folder / "large.json", inputs.copies(inputs.recorded()), 200)
    loads = seconds("-c", LOADS, large, rounds=3)
    print(f"Commands on 200 MB, against json.loads in {loads:.2f} s")
    for name, taken in file_commands(large, rounds=3):
        print(f"  {name:10}{taken:.2f} s = {taken / loads:.2f} of its time", flush=True)


def report_fetch():
    traces = [trace | {"traceId": f"t{number}"} for number, trace in enumerate(inputs.recorded() * 16)]
    traces = [trace | {"spans": [span | {"traceId": trace["traceId"]} for span in trace["spans"]]} for trace in traces]
    os.environ["no_proxy"] = "127.0.0.1"
    with MastraStub(traces, latency=0.02) as stub:
        command = SCRIPT, "fetch", "--url", stub.url, "--since", "2000-01-01", "--concurrency"
        one, four = (seconds(*command, concurrency, rounds=3) for concurrency in "14")
    print(f"fetch of {len(traces)} traces at 20 ms: {one:.2f} s at concurrency 1 / {four:.2f} s at 4", end=" ")
    print(f"= {one / four:.2f}x")
