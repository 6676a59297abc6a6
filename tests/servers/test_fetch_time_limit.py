"""In a worker, an import stops by itself before Kitaru kills it."""

import json
import re
import threading
import time

import pytest

import importer
from builders import at, ids, run_import, span, trace
from importer import InvalidImport
from mastra_stub import refusal

LIMIT = "MASTRA_IMPORT_SECONDS"
TRACES = [trace(name, span("root", start=start)) for start, name in enumerate("abcdef")]


@pytest.fixture(autouse=True)
def in_worker(stub, monkeypatch):
    monkeypatch.setenv("KITARU_TASK_ID", "task")
    stub.hold(TRACES)


def store_slowly(items, clock, seconds):
    """Consume items as a worker that needs `seconds` for each. Return the sessions' ids and the errors."""
    imported, errors = [], []
    for item in items:
        clock.sleep(seconds)
        if hasattr(item, "nodes"):
            imported.append(item.external_id)
        else:
            errors.append(item.error)
    return imported, errors


def parsed_file(traces=TRACES):
    return importer.parse(json.dumps(traces).encode(), {})


def parsed_fetch(**query):
    for payload in importer.fetch({"since": at(0)} | query):
        yield from importer.parse(payload, {})


def first_time_in(error):
    return re.search(r"\d{4}-\S+Z", error)[0]


def test_a_file_stops_between_sessions_with_one_failure_that_says_to_split_it(clock):
    imported, (error,) = store_slowly(parsed_file(), clock, 200)
    assert imported == ["a", "b", "c"]
    assert [words for words in (LIMIT, "3 traces left", "importer.py split") if words not in error] == []


@pytest.mark.parametrize("items", [parsed_file, parsed_fetch])
@pytest.mark.parametrize(
    ("limit", "loaded_ago", "stored"), [("", 525, 1), ("", 540.5, 0), ("250.5", 0, 3), (" 1500 ", 800, 6)]
)
def test_the_limit_counts_from_the_loading_of_the_module(clock, monkeypatch, items, limit, loaded_ago, stored):
    monkeypatch.setenv(LIMIT, limit)
    clock.sleep(loaded_ago)
    imported, errors = store_slowly(items(), clock, 100)
    assert (len(imported), len(errors)) == (stored, int(stored < 6))


@pytest.mark.parametrize("items", [parsed_file, parsed_fetch])
def test_there_is_no_limit_outside_a_worker(clock, monkeypatch, items):
    monkeypatch.delenv("KITARU_TASK_ID")
    monkeypatch.setenv(LIMIT, "1")
    assert store_slowly(items(), clock, 1000) == (list("abcdef"), [])


@pytest.mark.parametrize("command", [["convert", "file"], ["fetch", "--since", at(0)]])
def test_the_command_line_has_no_limit(cli, clock, command):
    clock.sleep(1000)
    status, output, _ = cli(*command, file=TRACES)
    assert (status, len(output.splitlines())) == (0, 6)


@pytest.mark.parametrize("items", [parsed_file, parsed_fetch])
@pytest.mark.parametrize("limit", ["9m", "-1", "nan"])
def test_a_limit_that_is_no_number_of_seconds_is_refused(monkeypatch, items, limit):
    monkeypatch.setenv(LIMIT, limit)
    with pytest.raises(InvalidImport, match=LIMIT):
        next(items())


def test_parse_drops_no_session_of_a_trace_that_was_delivered(clock):
    (payload,) = importer.fetch({"trace_ids": ["a"]})
    clock.sleep(1000)
    assert ids(run_import(payload)[0]) == ["a"]
    assert store_slowly(parsed_file(trace("t", span("one"), span("two", start=1))), clock, 1) == (["t", "t:two"], [])


def test_a_fetch_stops_with_one_failure_whose_since_completes_the_import(clock, monkeypatch):
    imported, (error,) = store_slowly(parsed_fetch(), clock, 200)
    assert (imported, LIMIT in error, f"--since {at(3)}" in error) == (["a", "b", "c"], True, True)
    monkeypatch.setattr(importer, "_LOADED_AT", clock.monotonic())
    assert store_slowly(parsed_fetch(since=first_time_in(error)), clock, 1) == (["d", "e", "f"], [])


def test_a_fetch_that_finishes_its_last_trace_late_reports_nothing(clock):
    assert store_slowly(parsed_fetch(), clock, 100) == (list("abcdef"), [])


@pytest.mark.parametrize(
    "cause",
    [
        lambda stub, clock: stub.put(trace("c", span("root", start=2, end=clock.seconds))),
        lambda stub, clock: stub.when("/traces/c", lambda: stub.go_down(100)),
        lambda stub, clock: stub.script("/traces/c", refusal(429, retry_after=100)),
    ],
    ids=["settling", "outage", "rate limit"],
)
def test_a_fetch_cuts_its_waits_short(stub, pull, clock, monkeypatch, cause):
    monkeypatch.setenv(LIMIT, "30")
    cause(stub, clock)
    imported, (error,) = pull(concurrency=1)
    assert (imported[:2], "c" in imported, LIMIT in error, first_time_in(error)) == (["a", "b"], False, True, at(2))
    assert clock.waited <= 30


def test_a_request_that_hangs_is_given_up_at_the_limit(stub, pull, clock, monkeypatch):
    monkeypatch.setattr(importer, "time", time)
    monkeypatch.setattr(importer, "_LOADED_AT", time.monotonic())
    monkeypatch.setenv(LIMIT, "0.2")
    is_over, has_answered = threading.Event(), threading.Event()
    stub.when("/traces", lambda: (is_over.wait(10), has_answered.set()))
    (error,) = pull().errors
    assert (LIMIT in error, has_answered.is_set()) == (True, False)
    is_over.set()


def test_a_fetch_does_not_wait_past_the_limit_for_the_end_of_its_window(pull, clock, monkeypatch):
    monkeypatch.setenv(LIMIT, "30")
    now = clock.seconds
    imported, (error,) = pull(until=at(now))
    assert (imported, first_time_in(error)) == (list("abcdef"), at(now - 60))
    assert clock.waited <= 30


def test_a_slow_listing_stops_at_the_limit_though_it_has_found_nothing(stub, pull, clock):
    stub.hold(trace(f"t{n}", span("root", kind="scorer_run", start=n, end=n)) for n in range(1500))
    stub.hooks.append(lambda request: clock.sleep(50) if request.path == "/traces" else None)
    (error,) = pull().errors
    assert LIMIT in error
    assert at(0) < first_time_in(error) < at(1499)
    assert clock.waited < 600
