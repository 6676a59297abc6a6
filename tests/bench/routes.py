"""A real Kitaru with two workers, on which to time the ways of bringing traces in."""

import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import inputs
import readme
from kitaru_client import KitaruClient
from kitaru_stack import kitaru_stack


@contextmanager
def kitaru_with_importer():
    with tempfile.TemporaryDirectory() as folder, kitaru_stack(workers=2) as env:
        shutil.copy(inputs.ROOT / "importer.py", folder)
        kitaru = KitaruClient(env, Path(folder))
        kitaru.shell(readme.command("importer register mastra-export"))
        yield kitaru


def timed(kitaru, label, command, agent, sessions, **variables):
    """Run a command with AGENT set, check that this agent then has so many sessions, and return the seconds."""
    if not kitaru.find("/agents", "name", agent):
        kitaru.shell(readme.command("agent register"), AGENT=agent)
    start = time.perf_counter()
    kitaru.shell(command, AGENT=agent, **variables)
    seconds = time.perf_counter() - start
    if (count := len(kitaru.sessions(agent))) != sessions:
        raise SystemExit(f"{label}: {count} of {sessions} sessions are in Kitaru")
    print(f"  {label:44}{seconds:6.1f} s", flush=True)
    return seconds


def worker_import(file, importer="mastra-export", flags=""):
    choices = f'--importer {importer}@latest --agent "$AGENT@latest" {flags}'
    return f"kitaru session import {file} {choices} --wait --interval 0.2 --timeout 3600"


def sync(flags):
    return f'python3 importer.py sync {flags} --into "$AGENT"'


def report_ratio(other_seconds, sync_seconds, goal):
    print(f"  sync is {other_seconds / sync_seconds:.2f}x as fast (goal {goal}x)", flush=True)
