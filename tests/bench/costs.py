"""The time and peak memory of one of importer.py's commands, and how they grow."""

import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import inputs
from kitaru_stack import clean_environment

# A child's peak starts at its parent's size, so a small process stands between.
PRINT_USAGE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN); "
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3))"
)
UNITS = "s", "s of its own CPU", "MB"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(*arguments):
    """Return the cost of a command, and the lines that it printed."""
    command = [sys.executable, "-c", PRINT_USAGE, sys.executable, inputs.ROOT / "importer.py", *arguments]
    with tempfile.TemporaryDirectory() as home:
        start = time.perf_counter()
        *lines, usage = subprocess.check_output(command, env=clean_environment(home), text=True).splitlines()
        return Cost(time.perf_counter() - start, *map(float, usage.split())), lines


def report_growth(name, small, large):
    figures = (f"{a:.1f} and {b:.1f} {unit} = {b / a:.1f}x" for a, b, unit in zip(small, large, UNITS, strict=True))
    print(f"  {name:16}{'; '.join(figures)}", flush=True)
