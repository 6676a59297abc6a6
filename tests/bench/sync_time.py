"""Time a night of the README's recipe, with 14 days in Kitaru and one new day, against the whole window again."""

import dataclasses
import shutil
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import inputs
import readme
from kitaru_client import KitaruClient
from kitaru_stack import kitaru_stack
from mastra_app import iso
from mastra_history import midnight, serving, spread_over_day

WINDOW_DAYS, TRACES_A_DAY = 14, 300
AGENT = "support"


def night(kitaru, history, last_day):
    """Let Mastra gain a day, run the recipe on the window that ends with it, and return the seconds that it took."""
    history.starts += spread_over_day(last_day, TRACES_A_DAY)
    since = iso(last_day - timedelta(days=WINDOW_DAYS - 1))
    start = time.perf_counter()
    kitaru.shell(f"sh sync.sh {AGENT} --since {since}", MASTRA_API_URL=history.url)
    seconds = time.perf_counter() - start
    if (count := len(kitaru.sessions(AGENT))) != len(history.starts):
        raise SystemExit(f"{count} of {len(history.starts)} traces are in Kitaru")
    return seconds


def checkout(kitaru, folder):
    """Return a client in a new folder, where the recipe holds no trace yet."""
    folder.mkdir()
    shutil.copy(inputs.ROOT / "importer.py", folder)
    (folder / "sync.sh").write_text(readme.nightly_recipe())
    return dataclasses.replace(kitaru, folder=folder)


def main(folder):
    (trace,) = inputs.recorded(["tool_run"], ["app-1.85.0"])
    days = (midnight(days_ago) for days_ago in range(WINDOW_DAYS + 3, 1, -1))
    starts = [start for _ in range(WINDOW_DAYS - 1) for start in spread_over_day(next(days), TRACES_A_DAY)]
    with kitaru_stack(workers=2) as env, serving(trace, starts) as history:
        nightly = checkout(KitaruClient(env, folder), folder / "nightly")
        nightly.shell(readme.command("importer register mastra-export"))
        nightly.shell(readme.command("agent register"), AGENT=AGENT)
        print(f"A sync of {WINDOW_DAYS} days of {TRACES_A_DAY} traces, one day of them new")
        print(f"  {'the first night':26}{night(nightly, history, next(days)):6.1f} s", flush=True)
        kept = night(nightly, history, next(days))
        print(f"  {'the recipe':26}{kept:6.1f} s", flush=True)
        whole = night(checkout(nightly, folder / "forgetful"), history, next(days))
        print(f"  {'the whole window again':26}{whole:6.1f} s = {whole / kept:.1f}x (goal 6x)")


with tempfile.TemporaryDirectory() as name:
    main(Path(name))
