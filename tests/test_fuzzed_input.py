"""Seeded damage to the recorded fixtures. Set FUZZ_SEEDS=FIRST:LAST for a longer run."""

import json
import os
import random
import re

import pytest

from builders import FIXTURES, HISTORY_ONLY, REATTACH, ROOT, dumps, ids, nested, recorded, run_import
from importer import InvalidImport, parse

each_seed = pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FUZZ_SEEDS", "0:20").split(":"))))
ROUNDS = 25
WITH_ROWS = sorted(path for path in ROOT.glob("fixtures/app-*/*.json") if path.name != "expected.json")
TRACES = [json.dumps(each) for path in FIXTURES + WITH_ROWS for each in recorded(path)]
PARAMS = HISTORY_ONLY | REATTACH
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 2**70, float("nan"), float("inf"), "", " ", "x" * 3000, "\0", "\ud800", "[REDACTED]"),
    *([], [None], [[]], [{}], {}, {"\0": {"\udc00": 1}}, {"text": 1, "message": []}, nested(260)),
    *("agent_run", "workflow_run", "model_generation", "model_step", "model_inference", "tool_call", "processor_run"),
    *("suspended", "retry", "error", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59-23:00"),
]


def places(value):
    """List every container in a value with each of its keys."""
    found, containers = [], [value]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            found.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    return found


def damage_fields(text, randomness):
    trace = json.loads(text)
    spots = places(trace)
    for container, key in randomness.sample(spots, randomness.choice([1, 1, 3, 20])):
        peers = [other[name] for other, name in spots if name == key and isinstance(other, dict) and name in other]
        if isinstance(container, dict) and randomness.random() < 0.2:
            container.pop(key)
        else:  # A peer's value makes cycles, repeated ids and odd hierarchies.
            container[key] = json.loads(json.dumps(randomness.choice(randomness.choice([ODD_VALUES, peers or [0]]))))
    return json.dumps(trace)


def damage_bytes(payload, randomness):
    structure = [match.start() for match in re.finditer(rb'[][{}",:\\\n]', payload)]
    offset = randomness.choice([randomness.randrange(len(payload)), randomness.choice(structure)])
    byte = randomness.choice([bytes([randomness.randrange(256)]), bytes([randomness.choice(b'[]{}",\\\n')]), b""])
    return payload[:offset] + randomness.choice([b"", byte + payload[offset + 1 :], byte + payload[offset:]])


def assert_storable(item):
    content = json.loads(item.model_dump_json(), parse_constant=pytest.fail)
    text = json.dumps(content, ensure_ascii=False).encode()  # Raises for a lone surrogate.
    assert not re.search(rb"(?<!\\)(\\\\)*\\u0000", text)
    assert b"[" * 255 not in text
    if "nodes" not in content:
        assert len(content["error"]) < 2000
        return
    assert (content["status"] == "failed") == bool(content["error"])
    seen = {None}
    for node in content["nodes"]:
        assert node["parent_external_id"] in seen
        assert node["external_id"] not in seen
        assert 0 < len(node["external_id"].encode()) <= 2600
        assert len(node["subagent_id"] or "") <= 255
        assert all(0 <= (count or 0) < 2**63 for count in (node["tokens"] or {}).values())
        seen.add(node["external_id"])


def storable_sessions(payload):
    items = []
    try:
        for item in parse(payload, PARAMS):
            assert_storable(item)
            items.append(item)
    except InvalidImport:
        assert items == []
    sessions = [item for item in items if hasattr(item, "nodes")]
    assert len(set(ids(sessions))) == len(sessions)
    return dumps(sessions)


def assert_unchanged(sessions, untouched):
    for session in dumps(run_import("\n".join(untouched), PARAMS)[0]):
        assert session in sessions


def three_traces(randomness):
    while True:
        texts = randomness.sample(TRACES, 3)
        if len({json.loads(text)["traceId"] for text in texts}) == 3:
            return texts


@each_seed
def test_a_damaged_field_costs_at_most_its_own_trace(seed):
    randomness = random.Random(seed)
    for _ in range(ROUNDS):
        before, victim, after = three_traces(randomness)
        payload = f"[{before},{damage_fields(victim, randomness)},{after}]"
        assert_unchanged(storable_sessions(payload.encode()), [before, after])


@each_seed
def test_a_damaged_byte_costs_at_most_its_own_line_or_the_rest_of_its_array(seed):
    randomness = random.Random(seed)
    for _ in range(ROUNDS):
        before, victim, after = three_traces(randomness)
        damaged = damage_bytes(victim.encode(), randomness)
        assert_unchanged(storable_sessions(b"\n".join([before.encode(), damaged, after.encode()])), [before, after])
        assert_unchanged(storable_sessions(b"[%s,%s,%s]" % (before.encode(), damaged, after.encode())), [before])
        storable_sessions(damaged)
