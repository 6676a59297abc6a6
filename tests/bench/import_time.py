"""Time a real import of one file: by a worker with each importer, and by `sync`, which also writes the columns."""

import itertools

import inputs
from routes import kitaru_with_importer, report_ratio, sync, timed, worker_import

TRACES, FILE = 600, "backlog.json"
PUBLISHED = "from kitaru_mastra_importer.importer import parse as theirs\nparse = theirs\n"

with kitaru_with_importer() as kitaru:
    inputs.write(kitaru.folder / FILE, itertools.islice(inputs.copies(inputs.recorded()), TRACES), megabytes=100)
    (kitaru.folder / "published.py").write_text(PUBLISHED)
    kitaru.cli(*"importer register published --provider mastra --script published.py --entrypoint parse".split())
    print(f"A file of {TRACES} traces into Kitaru")
    timed(kitaru, "this importer in a worker", worker_import(FILE), "ours", TRACES)
    theirs = timed(kitaru, "the published importer in a worker", worker_import(FILE, "published"), "theirs", TRACES)
    report_ratio(theirs, timed(kitaru, "sync, with its columns", sync(FILE), "synced", TRACES), goal=1.3)
