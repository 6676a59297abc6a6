"""Our parser beside the published one, in alternating fresh processes."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import inputs

OURS, PUBLISHED = "importer", "kitaru_mastra_importer.importer"
ROUNDS, SPEED_GOAL = 5, 2


def shapes(folder):
    """Yield each input's name, goal for memory, file, parameters and repeats."""

    def bulk(name, megabytes, edit=str):
        return inputs.write(folder / name, inputs.copies(inputs.recorded(), edit), megabytes)

    threads = inputs.write(folder / "threads.json", inputs.copies(inputs.recorded(["traces"])), 25)
    small = folder / "small.json"
    small.write_text(inputs.compact(inputs.recorded(["traces"])[1]), encoding="utf-8")
    yield "Bulk export, 25 MB", 0.1, bulk("bulk.json", 25), {}, 1
    yield "The same as JSON Lines", 0.1, bulk("bulk.jsonl", 25), {}, 1
    yield "Bulk export, 60 MB", 0.1, bulk("bulk.json", 60), {}, 1
    yield "Emoji and CJK, 25 MB", 0.1, bulk("bulk.json", 25, inputs.with_wide_text), {}, 1
    yield "Emoji and CJK, 60 MB", 0.1, bulk("bulk.json", 60, inputs.with_wide_text), {}, 1
    yield "Long prompts, 25 MB", 0.1, bulk("bulk.json", 25, inputs.with_long_prompts), {}, 1
    yield "History-only, 25 MB", 0.1, threads, {"replay_context": "history-only"}, 1
    yield "One trace of 10,000 spans", 1, inputs.write_one_large_trace(folder / "large.json", 10_000), {}, 1
    yield "One small trace, 2,000 times", None, small, {}, 2000


def measure(module, file, params, repeats):
    command = [sys.executable, Path(__file__).with_name("one_parse.py"), module, file, json.dumps(params), str(repeats)]
    return json.loads(subprocess.check_output(command))


def compare(above, below, figure, unit):
    top, bottom = (statistics.median(run[figure] for run in runs) for runs in (above, below))
    return f"{top:6.2f} {unit} /{bottom:7.2f} {unit} = {top / bottom:4.2f}"


def report(folder):
    print(f"Parser (median of {ROUNDS}): published / our time, and our / published peak memory above the payload")
    for name, memory_goal, *job in shapes(folder):
        file, *rest = job
        # The published importer reads no JSON Lines, so it gets the same traces as an array.
        pairs = [(measure(OURS, *job), measure(PUBLISHED, file.with_suffix(".json"), *rest)) for _ in range(ROUNDS)]
        ours, published = zip(*pairs, strict=True)
        if len({run["nodes"] for run in ours + published}) != 1:
            sys.exit(f"{name}: the importers disagree on the number of nodes")
        line = f"  {name:30}{compare(published, ours, 'seconds', 's')}x (goal {SPEED_GOAL}x)"
        if memory_goal:
            line += f"   {compare(ours, published, 'megabytes', 'MB')} (goal {memory_goal})"
        print(line, flush=True)
