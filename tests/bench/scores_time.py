"""Time sessions with their scores: by a worker with this file as its evaluator, and by `sync`."""

import inputs
import readme
from mastra_history import day_of
from routes import kitaru_with_importer, report_ratio, sync, timed, worker_import

TRACES, FILE = 100, "scored.jsonl"


def evaluations(kitaru, agent):
    (found,) = kitaru.find("/agents", "name", agent)
    return sorted(each["name"] for each in kitaru.find("/evaluations", "agent_id", found["id"]))


with kitaru_with_importer() as kitaru:
    (trace,) = inputs.recorded(["scored"], ["app-1.85.0"])
    inputs.write(kitaru.folder / FILE, map(inputs.compact, day_of(trace, 2, TRACES)), megabytes=100)
    kitaru.shell(readme.command("evaluator register"))
    print(f"{TRACES} traces into Kitaru, each with two scores and a thumbs-down")
    with_evaluator = worker_import(FILE, flags="--evaluator mastra-scores@latest")
    by_worker = timed(kitaru, "a worker with --evaluator", with_evaluator, "evaluated", TRACES)
    by_sync = timed(kitaru, "sync", sync(FILE), "synced", TRACES)
    if evaluations(kitaru, "synced") != evaluations(kitaru, "evaluated"):
        raise SystemExit("the two routes gave different evaluations")
    report_ratio(by_worker, by_sync, goal=15)
