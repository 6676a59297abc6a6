"""Time a real import of 1,000 traces with each importer, and with ours in parts side by side."""

import itertools
import tempfile
import time
from pathlib import Path

import inputs
import readme
from kitaru_client import KitaruClient
from kitaru_stack import kitaru_stack

TRACES, PARTS = 1000, 4


def timed(kitaru, agent, action):
    kitaru.shell(readme.command("agent register"), AGENT=agent)
    start = time.perf_counter()
    action(agent)
    seconds = time.perf_counter() - start
    if (count := len(kitaru.sessions(agent))) != TRACES:
        raise SystemExit(f"{agent}: {count} of {TRACES} traces were imported")
    print(f"  {agent:16}{seconds:6.1f} s", flush=True)


def main(folder):
    (folder / "importer.py").symlink_to(inputs.ROOT / "importer.py")
    (folder / "published.py").write_text(
        "from kitaru_mastra_importer.importer import parse as theirs\nparse = theirs\n"
    )
    for name in ("backlog.json", "backlog.jsonl"):
        inputs.write(folder / name, itertools.islice(inputs.copies(inputs.recorded()), TRACES), megabytes=100)
    with kitaru_stack(workers=2) as env:
        kitaru = KitaruClient(env, folder)
        kitaru.shell(readme.command("importer register mastra-export"))
        kitaru.cli(*"importer register published --provider mastra --script published.py --entrypoint parse".split())
        split = f"{readme.command('importer.py split')} --max-traces {TRACES // PARTS}"
        in_parts = f"{split} && {readme.command('xargs', 'session import')}"
        print(f"Import of {TRACES} traces into Kitaru, with two workers")
        timed(kitaru, "published", lambda agent: kitaru.import_file("backlog.json", agent, importer="published"))
        timed(kitaru, "ours", lambda agent: kitaru.import_file("backlog.json", agent))
        timed(kitaru, f"ours-in-{PARTS}-parts", lambda agent: kitaru.shell(in_parts, AGENT=agent))


with tempfile.TemporaryDirectory() as name:
    main(Path(name))
