"""Benchmark inputs, built from the recorded fixtures and written piece by piece so that this process stays small."""

import itertools
import json
import random
import re
from datetime import datetime, timedelta
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Runs that the published importer accepts too, so that both do the same work.
SCENARIOS = ("traces", "cost", "subagent", "guardrail_hidden", "model_error", "redacted_argument", "tripwire_retried")
TIME = re.compile(r'(?:(?<="startedAt":")|(?<="endedAt":"))[^"]+')


def recorded(scenarios=SCENARIOS, versions=("1.51.0", "1.85.0")):
    traces = []
    for version, scenario in itertools.product(versions, scenarios):
        content = json.loads((ROOT / "fixtures" / version / f"{scenario}.json").read_bytes())
        traces += content if isinstance(content, list) else [content]
    return traces


def compact(trace):
    return json.dumps(trace, separators=(",", ":"), ensure_ascii=False)


def copies(traces, edit=str):
    """Yield JSON texts without end, each with a new id and a random place in time."""
    randomness = random.Random(0)
    for trace_id, text in itertools.cycle([(trace["traceId"], edit(compact(trace))) for trace in traces]):
        shift = timedelta(seconds=randomness.randrange(10**6))

        def shifted(match, shift=shift):
            return (datetime.fromisoformat(match[0]) - shift).isoformat(timespec="milliseconds")[:-6] + "Z"

        yield TIME.sub(shifted, text).replace(trace_id, f"{randomness.getrandbits(128):032x}")


def with_wide_text(text):
    return re.sub(r'(?<=[a-z])\."', '. 你好，世界 🌍 こんにちは"', text)


def with_long_prompts(text):
    return re.sub(r'(?<=[a-z])\."', lambda _: ". " + r"Say \"why\" {briefly},\nthen go on. " * 100 + '"', text)


def write(path, texts, megabytes):
    """Write an array, or JSON Lines if the path says so."""
    start, joint, end = ("", "\n", "\n") if path.suffix == ".jsonl" else ("[", ",", "]")
    with path.open("wb") as file:
        for separator, text in zip(itertools.chain([start], itertools.repeat(joint)), texts, strict=False):
            file.write((separator + text).encode())
            if file.tell() >= megabytes * 1e6:
                break
        file.write(end.encode())
    return path


def write_one_large_trace(path, spans):
    """Write a workflow whose children are recorded agent runs."""
    trace_id = "f" * 32
    root = next(span for span in recorded(["workflow_canceled"])[0]["spans"] if not span["parentSpanId"])
    root |= {"traceId": trace_id, "attributes": {"status": "success"}}
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"traceId":"{trace_id}","spans":[{compact(root)}')
        written = 1
        for number, trace in enumerate(itertools.cycle(recorded())):
            if written >= spans:
                break
            for span in trace["spans"]:
                parent = f"{number}-{span['parentSpanId']}" if span["parentSpanId"] else root["spanId"]
                ids = {"traceId": trace_id, "spanId": f"{number}-{span['spanId']}", "parentSpanId": parent}
                file.write("," + compact(span | ids))
            written += len(trace["spans"])
        file.write("]}")
    return path
