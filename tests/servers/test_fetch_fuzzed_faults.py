"""Whatever goes wrong on the way, each trace arrives once with all its rows, or the fetch says how to get it."""

import random
import re

import pytest

from builders import run_import, span, trace
from fetch_builders import DAY, fetched, judged_at, rows_of
from loopback import HANG_UP, Answer
from mastra_stub import refusal

FAULTS = [
    *(refusal(status) for status in (400, 403, 404, 413, 429, 500, 501, 521)),
    *(Answer(200, body) for body in (b"<html>", b'{"sco', b"{}")),
    HANG_UP,
]


def random_trace(chance, name, now):
    start = chance.choice([chance.randrange(20), chance.randrange(DAY), now - 20 - chance.randrange(60)])
    parent = chance.choice([None, None, "tracer"]) if start < DAY else None
    made = judged_at(name, start, parent=parent)
    if start < DAY and chance.random() < 0.3:
        later = start + chance.choice([0, 5, DAY])
        made["spans"] += trace(name, span("second", parent, start=later, end=later))["spans"]
    return made


def random_faults(chance, share):
    """Never twice in a row for one path, as a route that stays away counts as absent."""
    just_failed = set()

    def hook(request):
        if request.path in just_failed or chance.random() > share:
            return just_failed.discard(request.path)
        just_failed.add(request.path)
        return chance.choice(FAULTS)

    return hook


@pytest.mark.parametrize("seed", range(8))
def test_a_trace_arrives_whole_or_is_accounted_for(stub, clock, seed):
    chance, clock.seconds = random.Random(seed), 3 * DAY
    chance.choice([stub.be_duckdb, stub.be_vnext])(chance.choice(["1.51", "1.85"]))
    stub.ties = "by page"
    stub.hold(random_trace(chance, f"t{number}", clock.seconds) for number in range(80))
    stub.when("/branches", lambda: stub.hooks.append(random_faults(chance, chance.choice([0.03, 0.3]))))

    payloads = fetched(concurrency=1)
    delivered = [each for each in payloads if "spans" in each]
    assert len(rows_of(delivered)) == len(delivered)
    assert rows_of(delivered).items() <= rows_of(stub.traces.values()).items()

    failures = [run_import(each)[1][0] for each in payloads if "spans" not in each]
    since = min(re.findall(r"--since (\S+Z)", " ".join(each.error for each in failures)), default="never")
    told = {each.external_id for each in failures} | rows_of(delivered).keys()
    assert {name for name, each in stub.traces.items() if each["spans"][0]["startedAt"] < since} <= told
