"""Bad traces, outages, and connections that cannot work."""

import socket

import pytest

from builders import at
from kitaru_stub import INTERNAL_ERROR, refusal
from loopback import HANG_UP, Answer
from sync_builders import DAY, NOW, broken, chat, expected, line, run, stored, workflow
from write_faults import at_write, writes

MASTRA_TOKEN, KITARU_KEY = "token-for-mastra", "KITKEY_key-for-kitaru"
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


def only_error(synced):
    (error,) = synced.err.splitlines()
    assert error.startswith("error: ")
    return error


def reject(kitaru, route, word, answer):
    """Give this answer to each write to a route that holds this word."""
    kitaru.hooks.append(lambda request: answer if request.path.endswith(route) and word in request.body else None)


@pytest.fixture
def six(mastra):
    mastra.hold(run(name, start=start) for start, name in enumerate("abcdef"))
    return list(mastra.traces.values())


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


def test_a_key_that_is_revoked_in_mid_run_ends_it_with_one_error(kitaru, sync, six):
    at_write(kitaru, 8, lambda request: setattr(kitaru, "key", KITARU_KEY))
    synced = sync()
    assert synced.status != 0 and "KITARU_API_KEY" in only_error(synced)


def test_the_server_flag_wins_over_the_variable_and_may_end_in_a_slash(kitaru, sync, six, monkeypatch):
    monkeypatch.setenv("KITARU_API_URL", f"{kitaru.url}/elsewhere")
    assert sync("--server", f"{kitaru.url}/") == (0, line(new=6), "")


@pytest.fixture
def refused(mastra, kitaru, clock, sync, six):
    """Return the one error of a run that must end at once, before any trace is fetched."""

    def error(*flags):
        synced = sync(*flags)
        assert (synced.status, synced.out, mastra.fetched(), writes(kitaru)) == (2, "", [], [])
        assert clock.waited < 10
        return only_error(synced)

    return error


@pytest.mark.parametrize("address", ["", "localhost:8000", "ftp://127.0.0.1", "{}/elsewhere", "{}/api/v1/api/v1"])
def test_a_wrong_address_is_one_error(kitaru, refused, monkeypatch, address):
    monkeypatch.setenv("KITARU_API_URL", address.format(kitaru.url))
    assert "KITARU_API_URL" in refused()


def test_an_address_where_nobody_listens_is_one_error(refused):
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{nobody_listens.getsockname()[1]}"
        assert address in refused("--server", address)


def test_mastras_address_in_place_of_kitarus_is_one_error(mastra, refused):
    assert "KITARU_API_URL" in refused("--server", mastra.url)


def test_a_wrong_address_of_mastra_is_one_error(kitaru, refused):
    assert "MASTRA_API_URL" in refused("--url", f"{kitaru.url}/elsewhere")


@pytest.mark.parametrize("key", ["", "KITKEY_wrong", "two words"])
def test_a_missing_or_wrong_key_is_one_error_that_does_not_quote_it(kitaru, refused, monkeypatch, key):
    kitaru.key = KITARU_KEY
    monkeypatch.setenv("KITARU_API_KEY", key)
    error = refused()
    assert "KITARU_API_KEY" in error and (not key or key not in error)


@pytest.mark.parametrize("version", ["0.26.0", "0.9.12"])
def test_a_kitaru_that_is_too_old_is_one_error(kitaru, refused, version):
    kitaru.version = version
    error = refused()
    assert version in error and "0.27" in error


@pytest.mark.parametrize("version", ["0.27.0", "0.100.1", "1.0.0rc1"])
def test_a_later_kitaru_is_used(kitaru, sync, six, version):
    kitaru.version = version
    assert sync() == (0, line(new=6), "")


@pytest.mark.parametrize(("flag", "known"), [("--agent", "support"), ("--workflow", "invoice")])
def test_an_id_of_which_mastra_has_no_run_is_one_error_that_lists_ids_that_it_has(mastra, refused, flag, known):
    mastra.put(workflow("w"))
    error = refused(flag, "suport", "--since", at(3))
    assert "'suport'" in error and known in error


def test_neither_side_is_sent_the_others_token(mastra, kitaru, sync, monkeypatch):
    kitaru.key = KITARU_KEY
    for name, value in {
        "KITARU_API_KEY": KITARU_KEY,
        "MASTRA_API_TOKEN": MASTRA_TOKEN,
        "MASTRA_PROJECT_ID": "p",
    }.items():
        monkeypatch.setenv(name, value)
    mastra.hold([chat("a")])
    assert sync() == (0, line(new=1), "")
    to_mastra, to_kitaru = ("".join(f"{each.headers}{each}" for each in side.requests) for side in (mastra, kitaru))
    assert (MASTRA_TOKEN in to_mastra, KITARU_KEY in to_mastra) == (True, False)
    assert (MASTRA_TOKEN in to_kitaru, KITARU_KEY in to_kitaru, "Project-Id" in to_kitaru) == (False, True, False)


def test_the_key_does_not_follow_a_redirect_to_another_server(mastra, kitaru, refused, monkeypatch):
    monkeypatch.setenv("KITARU_API_KEY", KITARU_KEY)
    kitaru.go_down(1000, Answer(307, b"", {"Location": f"{mastra.url}/api/v1/agents"}))
    assert "redirect" in refused()
    assert [each for each in mastra.requests if each.headers["Authorization"]] == []


def test_a_key_that_kitaru_echoes_is_not_printed(kitaru, sync, six, monkeypatch):
    monkeypatch.setenv("KITARU_API_KEY", "plain-words")
    reject(kitaru, "/sessions", b'"a"', refusal(422, "bad request from plain-words"))
    error = only_error(sync())
    assert "bad request from" in error and "plain-words" not in error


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
