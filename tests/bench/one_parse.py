"""Parse a file with one importer as a Kitaru worker does, and print the time, the memory and the node count.

Usage: one_parse.py MODULE FILE PARAMS REPEATS
"""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

from kitaru.task.importer import ImportedSession


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def count_nodes(session):
    nodes = list(session.nodes)
    for node in nodes:
        nodes += node.children
    return len(nodes)


def main(module, file, params, repeats):
    parse = importlib.import_module(module).parse
    payload, params, nodes = Path(file).read_bytes(), json.loads(params), 0
    memory_before, start = peak_megabytes(), time.perf_counter()
    for _ in range(int(repeats)):
        for item in parse(payload, params):
            if not isinstance(item, ImportedSession):
                sys.exit(f"{module} did not import a trace: {item}")
            nodes += count_nodes(item)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "megabytes": peak_megabytes() - memory_before, "nodes": nodes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
