"""Bad traces, rejected sessions, outages, and proxies that get in the way."""

import pytest

from builders import at
from kitaru_stub import INTERNAL_ERROR, refusal
from loopback import HANG_UP, Answer
from sync_builders import (
    DAY,
    NOW,
    broken,
    chat,
    expected,
    line,
    only_error,
    run,
    session,
    stored,
    thumb,
    worker_imports,
)
from write_faults import at_write, reject, writes

OLD = NOW - 7 * DAY - 10
OUTAGES = {
    "hang-up": HANG_UP,
    "no database": INTERNAL_ERROR,
    "503": refusal(503, "Database connection unavailable"),
    "proxy's 502": Answer(502, b"<html>"),
    "proxy's 404": Answer(404, b"404 page not found"),
    "429": refusal(429),
    "cut short": Answer(200, b'{"ite'),
}
REJECTIONS = {
    "422": (refusal(422, "Request contained a value the database cannot store"), "database cannot store"),
    "500": (INTERNAL_ERROR, "500"),
    "proxy's 413": (Answer(413, b"<html>"), "413"),
}


@pytest.mark.parametrize("source", [[], ["traces.json"]], ids=["Mastra", "a file"])
def test_bad_traces_fail_alone_with_the_reason_however_many_there_are(mastra, kitaru, sync, source):
    mastra.hold([*(broken(f"bad-{number}", start=number) for number in range(30)), run("good", start=50)])
    status, out, err = sync(*source, **{"traces.json": list(mastra.traces.values())})
    assert (status, out) == (1, line(new=1))
    assert ["'bad-" in each and "inputTokens" in each for each in err.splitlines()] == [True] * 30


def test_traces_that_mastra_cannot_serve_fail_alone_however_many_there_are(mastra, kitaru, sync):
    mastra.hold([*(run(f"bad-{number}", start=number) for number in range(25)), run("good", start=50)])
    mastra.hooks.append(lambda request: Answer(500, {"error": "corrupt"}) if "/bad-" in request.path else None)
    status, out, err = sync()
    assert (status, out, err.count("corrupt")) == (1, line(new=1), 25)


def test_a_night_with_nothing_new_but_a_bad_trace_is_a_partial_failure(mastra, sync):
    mastra.hold([run("good"), broken("bad")])
    sync()
    assert sync()[:2] == (1, line(held=1))
    assert mastra.fetched() == ["bad"]


@pytest.mark.parametrize("route", ["/sessions", "/nodes", "/evaluations"])
@pytest.mark.parametrize(("answer", "reason"), REJECTIONS.values(), ids=REJECTIONS)
def test_a_session_that_kitaru_rejects_fails_alone_with_the_reason(mastra, kitaru, sync, route, answer, reason):
    mastra.hold([run("a"), run("bad", start=1, input="poison"), run("c", start=2)])
    reject(kitaru, route, b"poison", answer)
    synced = sync()
    assert synced[:2] == (1, line(new=2))
    assert "'bad'" in only_error(synced) and reason in synced.err

    assert sync().status == 1
    kitaru.hooks.clear()
    assert sync().status == 0
    assert stored(kitaru) == expected(mastra.traces.values())


@pytest.mark.parametrize("answer", [answer for answer, _ in REJECTIONS.values()], ids=REJECTIONS)
def test_the_rest_arrive_however_many_sessions_kitaru_rejects(mastra, kitaru, sync, answer):
    mastra.hold([*(run(f"bad-{number}", start=number, input="poison") for number in range(25)), run("good", start=50)])
    reject(kitaru, "/sessions", b"poison", answer)
    status, out, err = sync()
    assert (status, out, len(err.splitlines())) == (1, line(new=1), 25)


def test_a_rejection_is_quoted_without_the_body_that_kitaru_echoes(mastra, kitaru, sync):
    mastra.hold([run("a", input="A private question.")])
    detail = [{"input": "A private question.", "loc": ["body", "status"], "msg": "Input should be 'completed'"}]
    reject(kitaru, "/sessions", b"private", refusal(422, detail))
    error = only_error(sync())
    assert "status" in error and "Input should be" in error and "private" not in error


def test_an_old_bad_trace_is_passed_over_so_that_it_sends_no_mail_for_ever(mastra, sync):
    mastra.hold([broken("bad", start=OLD), run("good")])
    status, out, err = sync()
    assert (status, err) == (0, "")
    (named,) = [each for each in out.splitlines() if each.startswith("passed over: trace 'bad'")]
    assert "inputTokens" in named and line(new=1) in out


def test_an_old_session_that_kitaru_rejects_is_passed_over_too(mastra, kitaru, sync):
    mastra.hold([run("bad", start=OLD, input="poison"), run("good")])
    reject(kitaru, "/sessions", b"poison", REJECTIONS["422"][0])
    status, out, err = sync()
    assert (status, err, "passed over: trace 'bad'" in out) == (0, "", True)


def test_an_old_session_that_a_proxy_keeps_without_its_nodes_needs_a_person(mastra, kitaru, sync):
    mastra.hold([run("a", start=OLD)])
    reject(kitaru, "/nodes", b"nodes", REJECTIONS["proxy's 413"][0])
    synced = sync()
    assert synced.status != 0 and "proxy" in only_error(synced)


def test_an_old_trace_that_a_passing_fault_keeps_out_is_not_passed_over_in_silence(mastra, kitaru, sync):
    mastra.hold([run("a", start=OLD), run("b", start=OLD + 1)])
    at_write(kitaru, 2, lambda request: kitaru.go_down(1000) or HANG_UP)
    synced = sync()
    assert synced.status != 0 and "passed over" not in synced.out


@pytest.mark.parametrize(
    ("start", "flags"),
    [(OLD + 20, []), (OLD, ["--since", "30d"]), (OLD, ["--trace-id", "bad", "--trace-id", "good"]), (OLD, ["t.json"])],
    ids=["under 7 days old", "a window", "an id", "a file"],
)
def test_any_other_bad_trace_is_an_error(mastra, sync, start, flags):
    mastra.hold([broken("bad", start=start), run("good")])
    synced = sync(*flags, **{"t.json": list(mastra.traces.values())})
    assert synced[:2] == (1, line(new=1))
    assert "'bad'" in only_error(synced)


@pytest.mark.parametrize("answer", OUTAGES.values(), ids=OUTAGES)
def test_an_outage_of_kitaru_of_less_than_two_minutes_is_waited_out(kitaru, sync, six, answer):
    at_write(kitaru, 6, lambda request: go_down(kitaru, 110, answer))
    assert sync("--concurrency", 1)[::2] == (0, "")
    assert stored(kitaru) == expected(six)
    assert len(kitaru.requests) < 200


def go_down(kitaru, seconds, answer):
    """Without its database, Kitaru still answers /info."""
    end = kitaru.now() + seconds
    is_up = lambda request: request.time >= end or (request.path == "/info" and answer is INTERNAL_ERROR)  # noqa: E731
    kitaru.hooks.append(lambda request: None if is_up(request) else answer)
    return answer


@pytest.mark.parametrize("path", ["/sessions", "/evaluations"])
def test_a_restart_costs_nothing_when_a_listing_meets_it(kitaru, sync, six, path):
    sync()
    kitaru.when(path, lambda: kitaru.go_down(20))
    assert sync() == (0, line(held=6), "")


@pytest.mark.parametrize("answer", OUTAGES.values(), ids=OUTAGES)
def test_a_longer_outage_ends_the_run_with_one_error_that_names_kitaru(kitaru, clock, sync, six, answer):
    at_write(kitaru, 8, lambda request: go_down(kitaru, 10_000, answer))
    synced = sync()
    assert synced.status in (1, 2)
    assert kitaru.url in only_error(synced)
    assert 120 <= clock.waited < 600  # Each thread's wait is counted.


def test_kitarus_retry_after_is_obeyed(kitaru, clock, sync, six):
    at_write(kitaru, 2, lambda request: Answer(429, {"detail": "slow down"}, {"Retry-After": "30"}))
    assert sync("--concurrency", 1) == (0, line(new=6), "")
    assert clock.waited >= 30


def test_a_write_that_is_redirected_is_not_taken_for_done(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    reject(kitaru, "/nodes", b"nodes", Answer(302, b"", {"Location": f"{kitaru.url}/api/v1/agents"}))
    assert sync().status != 0
    kitaru.hooks.clear()
    assert sync().status == 0
    assert stored(kitaru) == expected([chat("a")])


def test_a_proxys_page_is_not_taken_for_kitarus_answer_to_a_write(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    at_write(kitaru, 3, lambda request: Answer(200, b"<html>Back soon.</html>"))
    sync()
    assert sync().status == 0
    assert stored(kitaru) == expected([chat("a")])


def test_a_firewall_that_blocks_one_session_holds_up_no_other(mastra, kitaru, sync, six):
    mastra.put(run("c", start=2, input="DROP TABLE"))
    reject(kitaru, "/sessions", b"DROP TABLE", Answer(403, b"<html>Blocked</html>"))
    synced = sync()
    assert synced[:2] == (1, line(new=5))
    assert "'c'" in only_error(synced)


def test_old_traces_that_mastra_refuses_to_serve_need_a_person(mastra, sync):
    mastra.hold([run("a", start=OLD)])
    mastra.always("/traces/a", Answer(403, {"error": "no traces:read"}))
    synced = sync()
    assert synced.status != 0 and "no traces:read" in only_error(synced)


def test_a_route_that_keeps_failing_is_named_with_the_way_to_do_without_it(mastra, kitaru, sync, six):
    mastra.always("/feedback", Answer(500, {"error": "boom"}))
    synced = sync()
    assert (synced.status != 0, writes(kitaru)) == (True, [])
    assert "--skip feedback" in synced.err


def test_a_late_row_beside_a_bad_trace_is_a_partial_failure(mastra, sync):
    mastra.hold([run("a")])
    sync()
    mastra.hold([run("a") | {"feedback": [thumb(-1, written=5000)]}, broken("bad", start=4500)])
    assert sync("--since", at(4000))[:2] == (1, line(late=1))


def limit_requests(kitaru, size):
    kitaru.hooks.append(lambda request: REJECTIONS["proxy's 413"][0] if len(request.body) > size else None)


def test_nodes_go_in_smaller_batches_where_a_proxy_limits_a_requests_size(mastra, kitaru, sync):
    mastra.hold([run("a", steps=60)])
    limit_requests(kitaru, 10_000)
    assert sync() == (0, line(new=1), "")
    assert stored(kitaru) == expected([run("a", steps=60)])
    assert list(kitaru.nodes[session(kitaru, "a")["id"]]) == [each["spanId"] for each in run("a", steps=60)["spans"]]


@pytest.mark.parametrize("by_worker", [False, True], ids=["new", "left by a worker"])
def test_a_node_that_is_too_large_for_a_proxy_is_an_error_until_it_has_arrived(mastra, kitaru, sync, by_worker):
    large = run("a", steps=3)
    large["spans"][-1]["output"] = "x" * 20_000
    mastra.hold([large])
    if by_worker:
        worker_imports(kitaru, [large], nodes=0, evaluator=True)
    limit_requests(kitaru, 10_000)
    assert ["413" in sync().err for _ in range(2)] == [True, True]
    kitaru.hooks.clear()
    assert sync() == (0, line(repaired=1), "")
