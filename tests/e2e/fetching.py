"""What a finished `fetch` command gave."""

import json
from pathlib import Path


class Fetch:
    def __init__(self, done):
        self.status, self.stdout, self.stderr = done.returncode, done.stdout, done.stderr

    @property
    def lines(self):
        """The traces on standard output, whether or not others failed."""
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def traces(self):
        """The traces of a fetch that left none out."""
        assert self.status == 0 and "waiting:" not in self.stderr, self.stderr
        return self.lines

    @property
    def ids(self):
        return [trace["traceId"] for trace in self.traces]


def held(folder):
    """Return the traces in a folder of parts."""
    parts = sorted(Path(folder).glob("part-*.jsonl"))
    return [json.loads(line) for part in parts for line in part.read_bytes().splitlines()]
