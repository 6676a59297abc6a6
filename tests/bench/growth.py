"""Awkward inputs, each against a tenth of its size. Linear cost gives a ratio near 10."""

import json

import inputs
from parsing import OURS, compare, measure

from builders import REATTACH, model, span, trace

SHAPES = {  # The size, and the nth span.
    "100,000 spans": (100_000, lambda n: model(f"s{n}", "s0", "generation", 1)),
    "A chain 10,000 deep": (10_000, lambda n: span(f"s{n}", f"s{n - 1}")),
    "10,000 orphans": (10_000, lambda n: model(f"s{n}", "gone", "inference", 1)),
}
TEXTS = {  # The size in characters, and a text of about that size for the masks to search.
    "JSON quoted in JSON text": (4_000_000, lambda size: json.dumps(json.dumps({"apiKeys": ["s3"] * (size // 8)}))),
    "A long quoted signature": (10_000_000, lambda size: json.dumps({"signature": 'a1B2c3"' * (size // 8)})),
}


def write_text(path, text):
    path.write_text(json.dumps(trace("t", span("root", metadata={"body": text}))))
    return path


def write_spans(path, size, nth):
    with path.open("w") as file:
        file.write(json.dumps(trace("t", span("s0"))).removesuffix("]}"))
        file.writelines("," + json.dumps(nth(n)) for n in range(1, size))
        file.write("]}")
    return path


def report(folder):
    def grow(name, write, size):
        runs = [[measure(OURS, write(folder / "grow.json", each), REATTACH, 1)] for each in (size, size // 10)]
        print(f"  {name:30}{compare(*runs, 'seconds', 's')}   in {runs[0][0]['megabytes']:.0f} MB", flush=True)

    print("Growth: time on the whole / on a tenth")
    for name, (size, nth) in SHAPES.items():
        grow(name, lambda path, each, nth=nth: write_spans(path, each, nth), size)
    for name, (size, text) in TEXTS.items():
        grow(name, lambda path, each, text=text: write_text(path, text(each)), size)
    grow("A 200 MB export", lambda path, each: inputs.write(path, inputs.copies(inputs.recorded()), each), 200)
