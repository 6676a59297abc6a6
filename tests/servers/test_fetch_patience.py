"""Outages, rate limits and answers that never end."""

import itertools
import json
import re
import socket
import threading
import time

import pytest

import importer
from builders import at, nested, span, trace
from importer import InvalidImport
from loopback import HANG_UP, Answer
from mastra_stub import refusal

OUTAGES = {
    "hang-up": HANG_UP,
    "500": refusal(500),
    "proxy's 502": Answer(502, b"<html>"),
    "Cloudflare's 521": Answer(521, b"<html>"),
    "Cloudflare's 524": Answer(524, b"<html>"),
    "proxy's 404": Answer(404, b"404 page not found"),
    "gateway's 404": Answer(404, {"message": "no Route matched with those values"}),
    "gateway's 404 with an error": refusal(404, "Not Found"),
    "429": refusal(429),
    "cut short": Answer(200, b'{"tra'),
    "not HTTP": Answer(None, b"garbage\r\n"),
}


@pytest.fixture
def names(stub):
    """Six traces, of which "a" starts at(0), "b" at(1), and so on."""
    stub.hold(trace(name, span("root", start=start)) for start, name in enumerate("abcdef"))
    return list(stub.traces)


def since_in(error):
    return re.search(r"--since (\S+Z)", error)[1]


@pytest.mark.parametrize("answer", OUTAGES.values(), ids=OUTAGES)
def test_an_outage_of_less_than_two_minutes_is_waited_out(stub, pull, names, answer):
    stub.when("/traces/c", lambda: stub.go_down(115, answer))
    assert pull(concurrency=1) == (names, [])
    assert len(stub.requests) < 150


@pytest.mark.parametrize(("path", "nth"), [("/traces", 2), ("/branches", 1), ("/scores", 1), ("/traces/c", 1)])
def test_a_restart_costs_nothing_whichever_request_meets_it(stub, pull, names, path, nth):
    stub.when(path, lambda: stub.go_down(20), nth)
    assert pull() == (names, [])


def test_each_outage_gets_its_own_two_minutes(stub, pull, names):
    for name in "bde":
        stub.when(f"/traces/{name}", lambda: stub.go_down(70))
    assert pull(concurrency=1) == (names, [])


def test_an_answer_to_one_request_makes_those_under_way_patient_too(stub, pull, names):
    b_is_asked, a_is_answered = threading.Event(), threading.Event()
    stub.when("/traces/a", lambda: b_is_asked.wait(10))
    stub.when("/scores", lambda: (stub.go_down(20), a_is_answered.set()))
    stub.when("/traces/b", lambda: (b_is_asked.set(), a_is_answered.wait(10)))
    assert pull(trace_ids=["a", "b"], concurrency=2) == (["a", "b"], [])


@pytest.mark.parametrize("answer", OUTAGES.values(), ids=OUTAGES)
def test_a_longer_outage_ends_the_fetch_with_one_message_that_says_where_to_go_on(stub, pull, clock, names, answer):
    stub.when("/traces/c", lambda: stub.go_down(1000, answer))
    imported, (error,) = pull(concurrency=1)
    assert (imported, since_in(error)) == (["a", "b"], at(2))
    assert 120 <= clock.waited < 130


def test_following_the_message_of_an_early_end_delivers_the_rest(stub, pull, clock, names):
    stub.when("/traces/d", lambda: stub.go_down(1000))
    imported, (error,) = pull()
    clock.sleep(1000)
    assert imported + pull(since=since_in(error)).ids == names


@pytest.mark.parametrize(
    "left_out",
    [span("root", start=1, end=None), span("root", start=1, end=9990), span("root", start=1, input=nested(300))],
    ids=["waiting", "not settled", "failed"],
)
def test_an_early_end_names_a_time_no_later_than_anything_undelivered(stub, pull, names, left_out):
    stub.put(trace("b", left_out))
    stub.always("/traces/e", refusal(401))
    imported, errors = pull(concurrency=1)
    assert (imported, since_in(errors[0])) == (["a", "c", "d"], at(1))


def test_an_early_end_names_the_ids_that_are_left(stub, pull, names):
    stub.always("/traces/e", refusal(401))
    imported, (error,) = pull(trace_ids=names, concurrency=1)
    assert imported == names[:4]
    assert "2 traces left (first 'e', 'f')" in error


def test_an_early_end_and_waiting_traces_are_among_the_twenty_failures_that_kitaru_lists(stub, pull):
    stub.hold(trace(f"t{start}", span("root", start=start)) for start in range(25))
    stub.put(trace("waits", span("root", start=30, end=None)), trace("last", span("root", start=31)))
    stub.hooks.append(lambda request: refusal(400) if re.fullmatch(r"/traces/t\d+", request.path) else None)
    stub.always("/traces/last", refusal(401))
    early_end, waiting, *failed = pull(concurrency=1).errors
    assert ("ended early" in early_end, "1 waiting trace" in waiting, len(failed)) == (True, True, 25)


def test_the_command_keeps_what_it_fetched_before_an_early_end(cli, stub, names):
    stub.always("/traces/c", refusal(401))
    status, output, errors = cli("fetch", "--since", at(0), "--concurrency", 1)
    assert (status, [json.loads(line)["traceId"] for line in output.splitlines()]) == (1, ["a", "b"])
    assert (errors.count("\n"), since_in(errors)) == (1, at(2))


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("retry_after", [90, "Thu, 01 Jan 2026 02:48:10 GMT"])
def test_retry_after_is_honoured_in_seconds_and_as_a_date(stub, pull, clock, names, status, retry_after):
    stub.script("/traces/c", refusal(status, retry_after=retry_after))
    assert pull(concurrency=1) == (names, [])
    assert 90 <= clock.waited < 91


def test_a_retry_after_of_just_two_minutes_is_waited_out(stub, pull, clock, names):
    stub.when("/traces/c", lambda: clock.sleep(0.5))
    stub.script("/traces/c", refusal(429, retry_after=120))
    assert pull(concurrency=1) == (names, [])


@pytest.mark.parametrize("retry_after", ["soon", "-5", "1.5e9", "Thu, 01 Jan 1970 00:00:00 GMT"])
def test_a_retry_after_that_makes_no_sense_gives_a_short_pause(stub, pull, clock, names, retry_after):
    stub.script("/traces/c", refusal(429, retry_after=retry_after))
    assert pull(concurrency=1) == (names, [])
    assert 0 < clock.waited < 5


def test_a_rate_limit_pauses_the_other_requests_too(stub, pull, clock, names, monkeypatch):
    """The answer for "b" is held until the pause that "a" caused has begun, which lasts until "b" pauses as well."""
    b_is_asked, pause_has_begun, both_pause = threading.Event(), threading.Event(), threading.Barrier(2)
    sleep = clock.sleep

    def sleep_together(seconds):
        pause_has_begun.set()
        both_pause.wait(10)
        sleep(seconds / 2)
        both_pause.wait(10)

    monkeypatch.setattr(clock, "sleep", sleep_together)
    stub.when("/traces/a", lambda: b_is_asked.wait(10))
    stub.script("/traces/a", refusal(429, retry_after=30))
    stub.when("/traces/b", lambda: (b_is_asked.set(), pause_has_begun.wait(10)))
    began = clock.time()
    assert pull(until=at(2), concurrency=2) == (["a", "b"], [])
    assert stub.asked("/scores")[0].time == began + 30


@pytest.mark.parametrize("retry_after", [121, "9" * 400])
def test_a_longer_retry_after_ends_the_fetch_at_once(stub, pull, clock, names, retry_after):
    stub.when("/traces/b", lambda: stub.go_down(300, refusal(429, retry_after=retry_after)))
    imported, (error,) = pull(concurrency=1)
    assert (imported, since_in(error), clock.waited, stub.fetched()) == (["a"], at(1), 0, ["a", "b"])


def test_a_rate_limit_that_is_renewed_again_and_again_ends_the_fetch(stub, pull, clock, names):
    stub.when("/traces/b", lambda: stub.go_down(1000, refusal(429, retry_after=50)))
    imported, (error,) = pull(concurrency=1)
    assert (imported, since_in(error)) == (["a"], at(1))
    assert clock.waited <= 120


def test_a_brief_fault_of_one_trace_is_tried_again(stub, pull, names):
    stub.script("/traces/b", refusal(500), HANG_UP, refusal(504))
    assert pull() == (names, [])


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (refusal(403), "HTTP 403"),
        (refusal(500), "try again later"),
        (HANG_UP, "no answer from"),
        (Answer(200, b'{"tra'), "cut short"),
        (Answer(200, b"<html>"), "not Mastra's API"),
        (Answer(200, trace("c")), "something other than this full trace"),
        (Answer(200, {"traceId": "b", "spans": [{"spanId": "light"}]}), "something other than this full trace"),
        (Answer(200, {"traceId": "b", "spans": []}), "no root span"),
        (Answer(200, trace("b", span("root", input=nested(300)))), "nested"),
    ],
)
def test_a_trace_that_keeps_failing_while_others_arrive_fails_alone(stub, pull, clock, names, answer, named):
    stub.always("/traces/b", answer)
    imported, (error,) = pull()
    assert (imported, error[:9]) == (list("acdef"), "trace 'b'")
    assert named in error
    assert clock.waited < 10


def test_a_trace_that_fails_after_it_has_settled_fails_alone(stub, pull, clock):
    stub.hold([trace(name, span("root", end=clock.seconds)) for name in "ab"])
    stub.when("/traces/b", lambda: stub.always("/traces/b", refusal(500)), nth=2)
    imported, (error,) = pull(concurrency=1)
    assert (imported, error[:9]) == (["a"], "trace 'b'")


def test_the_first_of_several_ids_may_fail_alone(stub, pull, names):
    stub.always("/traces/a", refusal(500))
    imported, (error,) = pull(trace_ids=names, concurrency=1)
    assert (imported, error[:9]) == (names[1:], "trace 'a'")


@pytest.mark.parametrize("failing", ["/traces/t", "/scores"])
def test_a_server_that_lists_but_delivers_nothing_ends_the_fetch(stub, pull, clock, failing):
    stub.hold(trace(f"t{start}", span("root", start=start)) for start in range(60))
    stub.hooks.append(lambda request: refusal(500) if request.path.startswith(failing) else None)
    assert since_in(pull(concurrency=1).errors[0]) == at(0)
    assert clock.waited < 240


def test_failures_with_arrivals_between_them_never_end_the_fetch(stub, pull):
    stub.hold(trace(f"{'bad' if start % 12 else 'good'}{start}", span("root", start=start)) for start in range(25))
    stub.hooks.append(lambda request: refusal(500) if request.path.startswith("/traces/bad") else None)
    imported, errors = pull()
    assert (imported, len(errors)) == (["good0", "good12", "good24"], 22)


def test_an_answer_that_is_too_large_to_import_fails_alone(stub, pull, names, monkeypatch):
    monkeypatch.setattr(importer, "_MAX_PAYLOAD_BYTES", 2**20)
    stub.script("/traces/b", Answer(200, itertools.repeat(b" " * 2**16, 64)))
    imported, (error,) = pull()
    assert imported == list("acdef")
    assert "too large" in error


def test_a_silent_server_times_out(pull, clock, monkeypatch):
    monkeypatch.setattr(importer, "_SILENCE_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MASTRA_API_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(InvalidImport, match="timed out"):
            pull()


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nX: "], ids=["body", "headers"])
def test_an_answer_that_drips_is_cut_off_at_its_deadline(stub, pull, monkeypatch, start):
    monkeypatch.setattr(importer, "time", time)
    monkeypatch.setattr(importer, "_REQUEST_SECONDS", 0.1)
    monkeypatch.setattr(importer, "_FIRST_PATIENCE_SECONDS", 0)
    dripped_to_the_end = threading.Event()

    def drip():
        yield start
        for _ in range(300):
            time.sleep(0.01)
            yield b" "
        dripped_to_the_end.set()

    stub.hooks.append(lambda request: Answer(None, drip()))
    with pytest.raises(InvalidImport, match="timed out"):
        pull()
    assert not dripped_to_the_end.is_set()
