import json
import tracemalloc

import pytest

import importer
from builders import (
    DEMO,
    REATTACH,
    error_of,
    ids,
    model,
    nested,
    recorded,
    resumption,
    run_import,
    session_of,
    span,
    total,
    trace,
)


def test_an_oversized_payload_is_refused_with_a_way_to_split_it():
    with pytest.raises(importer.InvalidImport, match=r"over 512 MiB.*split"):
        run_import(bytes(512 * 2**20 + 1))


@pytest.mark.parametrize("unit", [b"[", b"]", b"[]", b"{", b'{"a":', b"1,", b'"'])
def test_a_flood_is_refused(unit):
    with pytest.raises(importer.InvalidImport):
        run_import(unit * 2_000_000)


def test_a_file_may_hold_10000_unreadable_items_and_no_more():
    lines = [json.dumps(trace("t")), *["{broken"] * 10_000]
    sessions, failures = run_import("\n".join(lines))
    assert (ids(sessions), len(failures)) == (["t"], 10_000)
    with pytest.raises(importer.InvalidImport, match="over 10000 items are unreadable"):
        run_import("\n".join([*lines, "{broken"]))


def test_a_value_may_be_nested_200_deep_and_no_deeper():
    assert session_of(span("root", output=nested(200))).outputs == nested(200)
    assert "span 'root', 'output': Kitaru cannot store" in error_of(span("root", output=nested(201)))


@pytest.mark.parametrize(
    ("literal", "named"),
    [
        ("9" * 5000, "4300 digits"),
        ("[" * 50_000 + "]" * 50_000, "nested"),
        ('{"a":' * 50_000 + "1" + "}" * 50_000, "nested"),
    ],
    ids=["digits", "arrays", "objects"],
)
@pytest.mark.parametrize("output", ["HERE", {"spans": "HERE", "note": "]}"}])
def test_a_value_that_python_cannot_decode_costs_its_trace_alone(literal, named, output):
    text = json.dumps([trace("a"), trace("b", span("root", output=output)), trace("c")])
    sessions, (failure,) = run_import(text.replace('"HERE"', literal))
    assert (ids(sessions), failure.external_id) == (["a", "c"], "b")
    assert named in failure.error


def test_ids_are_limited_by_their_bytes():
    assert ids(session_of(span("é" * 1300)).nodes) == ["é" * 1300]
    assert "more than 2600 bytes" in error_of(span("é" * 1301))
    _, (failure,) = run_import(trace("t" * 2601))
    assert failure.external_id is None
    assert "more than 2600 bytes" in failure.error


def test_a_failure_stays_short_however_long_its_cause():
    assert len(error_of(span("s" * 2000, startedAt="\0" * 10**6))) < 500


def test_a_chain_10000_spans_deep_imports():
    chain = [span(f"s{n}", f"s{n - 1}" if n else None, "generic") for n in range(10_000)]
    assert ids(session_of(*reversed(chain)).nodes) == [f"s{n}" for n in range(10_000)]


def test_10000_orphans_are_reattached():
    orphans = [model(f"s{n}", "gone", "inference", 1) for n in range(10_000)]
    assert total(session_of(span("root"), *orphans, params=REATTACH)) == 10_000


def test_a_run_resumed_3000_times_is_one_session():
    spans = [span("r0")]
    for n in range(1, 3001):
        spans += [resumption(f"r{n}", "gone", start=n), model(f"g{n}", f"r{n}", "generation", 7 if n == 3000 else None)]
    assert total(session_of(*spans)) == 7


def test_a_bulk_export_is_never_held_decoded_as_a_whole():
    # The old time inside each trace must not make its session wait in memory.
    text = json.dumps(recorded(DEMO)[1]).replace('"files": []', '"startedAt": "2001-01-01T00:00:00Z"')
    payload = "\n".join(text.replace(recorded(DEMO)[1]["traceId"], f"t{n}") for n in range(200)).encode()
    run_import(text)
    tracemalloc.start()
    try:
        assert sum(1 for _ in importer.parse(payload, {})) == 200
        assert tracemalloc.get_traced_memory()[1] < len(payload) / 4
    finally:
        tracemalloc.stop()
