"""A trace is taken only when nothing more will be added to it."""

import json
import sys

import pytest

import importer
from builders import at, resumption, run_import, span, trace
from fetch_builders import fetched

NOW = 10_000
YEAR_9999 = "9999-12-31T23:59:59.000Z"
SUSPENDED = {"output": {"status": "suspended"}}
UNFINISHED = {
    "running": [span("root", start=5, end=None)],
    "suspended": [span("root", start=5, **SUSPENDED)],
    "resumed and running": [span("root", start=5, **SUSPENDED), resumption("again", "root") | {"endedAt": None}],
    "suspended again": [span("root", start=5, **SUSPENDED), resumption("again", "root", **SUSPENDED)],
    "first of two roots running": [span("root", start=5, end=None), span("second", start=6)],
    "second of two roots running": [span("root", start=5), span("second", start=6, end=None)],
    "open span": [span("root", start=5, end=NOW - 599), span("tool", "root", "tool_call", start=6, end=None)],
    "absent parent": [span("root", start=5, end=NOW - 599), span("child", "not stored yet", "generic", start=6)],
}


def ended(seconds_ago, *more, name="t"):
    return trace(name, span("root", end=NOW - seconds_ago), *more)


def title(seconds_ago):
    return span("title", "root", "model_generation", start=NOW - 100, end=NOW - seconds_ago)


@pytest.mark.parametrize(("quiet_for", "query", "wait"), [(60, {}, 0), (15, {}, 45), (15, {"settle": 20.5}, 5.5)])
def test_fetch_waits_until_a_trace_has_been_quiet_for_settle_seconds(stub, pull, clock, quiet_for, query, wait):
    stub.hold([ended(quiet_for)])
    assert pull(**query) == (["t"], [])
    assert wait <= clock.waited < wait + 0.1


def test_a_settle_of_zero_takes_a_trace_that_has_just_ended(stub, pull, clock):
    stub.hold([ended(0)])
    assert (pull(settle=0), clock.waited) == ((["t"], []), 0)


@pytest.mark.parametrize("skew", [-3600, 3600])
@pytest.mark.parametrize("query", [{}, {"trace_ids": ["t"]}])
def test_settling_goes_by_the_servers_clock(stub, pull, clock, skew, query):
    stub.now = lambda: clock.time() + skew
    stub.hold([ended(15 - skew)])
    assert pull(**query) == (["t"], [])
    assert 45 <= clock.waited < 48


def test_a_slow_answer_does_not_make_a_trace_look_settled(stub, clock):
    def answer_late(request):
        if len(stub.fetched()) == 1 and request.path == "/traces/t":
            stub.hold([ended(50, title(45))])
            clock.seconds += 20
            return 200, ended(50), {}

    stub.hold([ended(50)])
    stub.hooks.append(answer_late)
    assert fetched() == [ended(50, title(45))]


def test_a_span_and_a_score_that_arrive_after_the_root_has_ended_come_along(stub, clock):
    whole = ended(10, title(-5)) | {"scores": [{"spanId": "root", "scorerId": "tone", "score": 1}]}
    stub.hold([ended(10)])
    stub.when("/traces/t", lambda: stub.hold([whole]), nth=2)
    assert fetched() == [whole]
    assert 65 <= clock.waited < 66


def test_one_wait_serves_all_new_traces_and_holds_back_no_old_one(stub, clock):
    stub.hold([ended(10, name="a"), ended(5, name="b"), ended(20, name="c"), ended(100, name="old")])
    arrivals = {json.loads(payload)["traceId"]: round(clock.waited) for payload in importer.fetch({"since": at(0)})}
    assert arrivals == {"old": 0, "a": 55, "b": 55, "c": 55}


def test_a_trace_that_stays_active_is_left_waiting(cli, stub, clock):
    stub.hooks.append(lambda request: stub.hold([ended(NOW - clock.seconds)]))
    status, output, errors = cli("fetch", "--since", at(0))
    assert (status, output, errors.split(";")[0]) == (0, "", "waiting: trace 't' is still active")
    assert clock.waited < 200


def test_a_span_that_is_hours_ahead_makes_its_trace_wait_but_not_the_fetch(stub, pull, clock):
    stub.hold([ended(-23 * 3600)])
    assert "1 waiting trace" in pull().errors[0]
    assert clock.waited < 200


@pytest.mark.parametrize("query", [{}, {"trace_ids": ["t", "sound"]}])
@pytest.mark.parametrize(
    "times",
    [{"endedAt": at(NOW + 25 * 3600)}, {"endedAt": YEAR_9999}, {"startedAt": YEAR_9999, "endedAt": None}],
    ids=["25 hours", "year 9999", "open"],
)
def test_a_time_more_than_a_day_ahead_fails_its_trace_at_once_and_is_named(stub, pull, clock, query, times):
    stub.hold([ended(100, span("tool", "root", "tool_call") | times), ended(100, name="sound")])
    imported, (error,) = pull(**query)
    assert (imported, error[:9], clock.waited) == (["sound"], "trace 't'", 0)
    assert (times["endedAt"] or times["startedAt"])[:19] in error


def test_a_running_trace_from_the_future_fails_too(cli, stub):
    stub.hold([trace("t", span("root", end=None) | {"startedAt": YEAR_9999})])
    status, _, errors = cli("fetch", "--trace-id", "t")
    assert (status, errors[:16]) == (2, "error: trace 't'")


@pytest.mark.parametrize("flags", [[], ["--out", "parts"]])
def test_if_nothing_matches_a_root_in_the_future_is_named(cli, stub, flags):
    stub.hold([trace("lost", span("root") | {"startedAt": YEAR_9999, "endedAt": YEAR_9999})])
    errors = cli("fetch", "--since", "1d", *flags)[2]
    assert "'lost'" in errors
    assert "9999-12-31" in errors


def test_a_worker_names_a_root_in_the_future_too(stub, pull):
    stub.hold([trace("lost", span("root") | {"startedAt": YEAR_9999, "endedAt": YEAR_9999})])
    (error,) = pull().errors
    assert "9999-12-31" in error


def test_a_run_that_began_after_the_window_is_not_taken_for_one_in_the_future(stub, pull):
    stub.hold([trace("new", span("root", start=NOW + 5, end=NOW + 6))])
    assert pull() == ([], [])


def test_an_old_date_from_a_cache_causes_no_long_wait(stub, pull, clock):
    stub.hold([ended(10, name="new"), ended(100, name="old")])
    stub.script("/feedback", stub.no_route._replace(headers={"Date": "Thu, 01 Jan 2026 00:00:00 GMT"}))
    assert pull(concurrency=1) == (["old", "new"], [])
    assert clock.waited < 200


def test_a_window_with_an_end_waits_for_runs_that_are_not_stored_yet(stub, pull, clock):
    late = trace("late", span("root", start=NOW - 11, end=NOW - 11))
    stub.hold([trace("old")])
    stub.hooks.append(lambda request: stub.put(late) if clock.seconds >= NOW + 50 else None)
    assert pull(until=at(NOW - 10)) == (["old", "late"], [])
    assert clock.waited < 51


@pytest.mark.parametrize("until", [None, at(NOW - 60)])
def test_a_window_with_no_end_or_an_old_one_causes_no_wait(stub, pull, clock, until):
    stub.hold([trace("old")])
    assert (pull(until=until), clock.waited) == ((["old"], []), 0)


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("flags", [[], ["--out", "parts"]])
def test_a_wait_is_announced_on_a_terminal_only(cli, stub, monkeypatch, terminal, flags):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    stub.hold([ended(15)])
    assert ("waiting 15 s" in cli("fetch", "--since", at(0), "--settle", 30, *flags)[2]) == terminal


@pytest.mark.parametrize("spans", UNFINISHED.values(), ids=UNFINISHED)
def test_a_waiting_trace_is_named_and_left_out_with_no_wait_and_no_error(cli, stub, clock, spans):
    stub.hold([trace("done"), trace("t", *spans)])
    status, output, errors = cli("fetch", "--since", at(0))
    assert (status, json.loads(output), clock.waited) == (0, trace("done"), 0)
    assert [line.split(" is ")[0] for line in errors.splitlines()] == ["waiting: trace 't'"]


@pytest.mark.parametrize("spans", UNFINISHED.values(), ids=UNFINISHED)
def test_include_unfinished_takes_a_waiting_trace_as_it_is(cli, stub, spans):
    stub.hold([trace("t", *spans)])
    status, output, errors = cli("fetch", "--since", at(0), "--include-unfinished")
    assert (status, json.loads(output), errors) == (0, trace("t", *spans), "")


@pytest.mark.parametrize(
    "top",
    [
        span("step", "not stored yet", "model_step"),
        span("helper", "not stored yet", entityId="helper", rootEntityType="agent", rootEntityId="support"),
        span("generation", "not stored yet", "model_generation", end=NOW - 599),
    ],
    ids=["step", "sub-agent", "generation"],
)
def test_a_fragment_waits_for_its_root(cli, stub, top):
    stub.hold([trace("t", top)])
    status, output, errors = cli("fetch", "--trace-id", "t")
    assert (status, output, errors.split(" is ")[0]) == (0, "", "waiting: trace 't'")


@pytest.mark.parametrize(
    "spans",
    [
        [span("root", **SUSPENDED), resumption("again", "root")],
        [span("root", end=NOW - 600), span("tool", "root", "tool_call", end=None)],
        [span("root", end=NOW - 60), span("event", "root", "generic", end=None, isEvent=True)],
        [span("root", end=None), span("g", "root", "model_generation", attributes={"finishReason": "error"})],
    ],
    ids=["approved", "span open for ten settles", "event", "failed with no end"],
)
def test_a_trace_that_will_not_change_is_taken(stub, pull, spans):
    stub.hold([trace("t", *spans)])
    assert pull() == (["t"], [])


def test_a_run_that_only_branches_show_waits_ten_settles_as_its_parent_may_still_be_running(stub, pull, clock):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("helper", "absent", end=NOW - 599))])
    assert "1 waiting trace" in pull().errors[0]
    clock.sleep(1)
    assert pull() == (["t"], [])


def test_a_broken_trace_is_delivered_for_parse_to_report(stub):
    stub.hold([trace("t", span("root"), span("loop", "loop", "generic"))])
    (failure,) = run_import(fetched())[1]
    assert "cycle" in failure.error


def test_only_a_folder_gives_up_waiting_after_thirty_days(stub, pull, clock):
    clock.seconds += 31 * 86_400
    stub.hold([trace("t", span("root", end=None))])
    assert pull().ids == []


def test_a_worker_reports_all_waiting_traces_in_one_failure_with_their_number_and_a_since(stub, pull):
    stub.hold([trace("done"), *(trace(f"t{start}", span("root", start=start, end=None)) for start in range(7, 32))])
    imported, (error,) = pull()
    assert imported == ["done"]
    assert error.startswith("25 waiting traces")
    assert f"--since {at(7)}" in error


def test_a_waiting_trace_that_was_asked_for_by_id_has_a_since_too(stub, pull):
    stub.hold([trace("t", span("root", start=7, end=None), span("child", "root", "generic", start=9))])
    assert f"--since {at(7)}" in pull(trace_ids=["t"]).errors[0]
