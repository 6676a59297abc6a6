"""The query, the connection, and the `fetch` command that writes to standard output."""

import json
import socket
import threading

import pytest

import importer
from builders import at, span, trace
from importer import InvalidImport
from loopback import Answer
from mastra_stub import BASE, MastraStub, refusal

SINCE = {"since": at(0)}
TOKEN = "made-up-token"


@pytest.mark.parametrize(
    ("query", "named"),
    [
        (SINCE | {"agentId": "a"}, "unknown query key 'agentId'"),
        (SINCE | {"url": "http://127.0.0.1:1"}, "unknown query key 'url'"),
        (SINCE | {"tags": "a"}, "give a list of tags"),
        (SINCE | {"user": " "}, "give an id"),
        (SINCE | {"concurrency": 0}, "give 1 to 64"),
        (SINCE | {"include_unfinished": "no"}, "give true or false"),
        (SINCE | {"settle": -1}, "settle cannot be -1"),
        (SINCE | {"settle": float("nan")}, "settle cannot be nan"),
        (SINCE | {"settle": True}, "settle cannot be True"),
        (SINCE | {"agent": "a", "workflow": "w"}, "not both"),
        (SINCE | {"until": "2026-01-01"}, "the window is empty"),
        ({"since": "1d", "until": "2d"}, "the window is empty"),
        ({"since": "2026-01-01T09:00"}, "a time with a zone"),
        ({"since": "2w"}, "such as 30m, 12h or 7d"),
        ({"trace_ids": "a"}, "a list of trace ids"),
        ({"trace_ids": ["a"], "thread": "x"}, "leave out thread"),
        ({}, "nothing is selected"),
    ],
)
def test_a_bad_query_is_refused_before_any_request(stub, query, named):
    with pytest.raises(InvalidImport, match=named):
        next(importer.fetch(query))
    assert stub.requests == []


def test_ids_are_encoded_and_fetched_once_with_no_listing(stub, pull):
    stub.hold([trace("a/b?c#é")])
    assert pull(trace_ids=["a/b?c#é"] * 2) == (["a/b?c#é"], [])
    assert (stub.fetched(), stub.asked("/traces")) == (["a/b?c#é"], [])


def test_an_unknown_id_fails_alone(stub, pull):
    stub.hold([trace("a")])
    imported, (error,) = pull(trace_ids=["typo", "a"], concurrency=1)
    assert imported == ["a"]
    assert error.startswith("trace 'typo'")
    assert "HTTP 404" in error


def test_the_connection_sets_the_prefix_and_the_headers(stub, pull, monkeypatch):
    monkeypatch.setenv("MASTRA_API_URL", f"{stub.url}/api/")
    monkeypatch.setenv("MASTRA_API_PREFIX", "/")
    monkeypatch.setenv("MASTRA_API_TOKEN", f"{TOKEN}\n")
    monkeypatch.setenv("MASTRA_PROJECT_ID", "project")
    stub.hold([trace("a")])
    assert pull() == (["a"], [])
    sent = {(request.headers["Authorization"], request.headers["X-Mastra-Project-Id"]) for request in stub.requests}
    assert sent == {(f"Bearer {TOKEN}", "project")}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MASTRA_API_URL", ""),
        ("MASTRA_API_URL", "127.0.0.1:{port}"),
        ("MASTRA_API_URL", "http://me:" + TOKEN + "@127.0.0.1:{port}"),
        ("MASTRA_API_PREFIX", f"/api?key={TOKEN}"),
        ("MASTRA_API_TOKEN", f"{TOKEN}\nX-Other: 1"),
    ],
)
def test_a_bad_connection_value_is_named_and_never_echoed(stub, pull, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(port=stub.server_port))
    with pytest.raises(InvalidImport, match=name) as refused:
        pull()
    assert TOKEN not in str(refused.value)


@pytest.mark.parametrize("query", [{}, {"trace_ids": ["a"]}])
@pytest.mark.parametrize(
    ("answer", "named"),
    [
        (refusal(401, f"Invalid token {TOKEN}"), "set MASTRA_API_TOKEN"),
        (Answer(403, b"Forbidden"), "set MASTRA_API_TOKEN"),
        (Answer(200, b"<!doctype html>"), "MASTRA_API_PREFIX"),
        (Answer(404, b"404 Not Found"), "MASTRA_API_PREFIX"),
        (refusal(500, "Observability storage domain is not available"), "storage that supports observability"),
        (refusal(501, "Not implemented"), "storage that supports observability"),
    ],
)
def test_a_fault_of_the_setup_gets_a_plain_message_at_once(stub, pull, monkeypatch, query, answer, named):
    monkeypatch.setenv("MASTRA_API_TOKEN", TOKEN)
    stub.go_down(1000, answer)
    with pytest.raises(InvalidImport, match=named) as refused:
        pull(**query)
    assert len(stub.requests) == 1
    assert TOKEN not in str(refused.value)


def test_a_key_that_the_server_echoes_is_not_repeated(stub, pull):
    stub.hold([trace("a")])
    stub.always("/traces/a", refusal(400, "cannot reach postgres://app:hunter2secret@db/mastra"))
    (error,) = pull().errors
    assert "cannot reach" in error
    assert "hunter2secret" not in error


def test_an_address_where_nothing_listens_is_refused_within_seconds(pull, clock, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTRA_API_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InvalidImport, match="no answer from"):
            pull()
    assert clock.waited < 10


def test_a_redirect_is_followed_only_within_the_origin(stub, pull, monkeypatch):
    monkeypatch.setenv("MASTRA_API_TOKEN", TOKEN)
    stub.hold([trace("a"), trace("b")])
    with MastraStub() as elsewhere:
        stub.script("/traces/a", Answer(307, headers={"Location": f"{BASE}/traces/a"}))
        stub.script("/traces/b", Answer(302, headers={"Location": f"{elsewhere.url}{BASE}/traces/b"}))
        imported, (error,) = pull()
    assert (imported, elsewhere.requests) == (["a"], [])
    assert "redirect" in error


def test_traces_are_fetched_side_by_side_and_delivered_in_order(stub, pull):
    stub.hold([trace(name, span("root", start=start)) for start, name in enumerate("abc")])
    all_three = threading.Barrier(3)
    for name in "abc":
        stub.when(f"/traces/{name}", lambda: all_three.wait(10))
    assert pull(concurrency=3) == (list("abc"), [])
    assert not all_three.broken


def test_fetching_stays_close_to_its_consumer(stub):
    stub.hold([trace(f"t{n}", span("root", start=n, end=n)) for n in range(500)])
    payloads = importer.fetch(SINCE | {"concurrency": 2})
    next(payloads)
    assert len(stub.fetched()) <= 4
    assert len(stub.asked("/traces")) <= 2
    payloads.close()


def test_a_consumer_that_leaves_ends_the_retries(stub, clock, monkeypatch):
    stub.hold([trace("a"), trace("b", span("root", start=1))])
    stub.always("/traces/b", refusal(429, retry_after=1))
    waiters, is_waiting, has_left = [], threading.Event(), threading.Event()

    def sleep_until_left(seconds):
        waiters.append(threading.current_thread())
        is_waiting.set()
        has_left.wait(10)
        clock.seconds += seconds

    monkeypatch.setattr(clock, "sleep", sleep_until_left)
    payloads = importer.fetch(SINCE | {"concurrency": 1})
    next(payloads)
    assert is_waiting.wait(10)
    payloads.close()
    has_left.set()
    waiters[0].join(10)
    assert stub.fetched() == ["a", "b"]


def test_the_command_writes_a_trace_on_each_line(cli, stub, monkeypatch):
    traces = [trace("a", span("root", input="two\nlines \u2028 é")), trace("b")]
    stub.hold(traces)
    monkeypatch.setenv("MASTRA_API_URL", "not this one")
    status, output, errors = cli("fetch", "--url", stub.url, "--project-id", "p", "--since", "2026-01-01")
    assert (status, [json.loads(line) for line in output.splitlines()], errors) == (0, traces, "")
    assert stub.requests[0].headers["X-Mastra-Project-Id"] == "p"


def test_the_commands_exit_status_tells_some_from_nothing(cli, stub):
    stub.hold([trace("a")])
    status, output, errors = cli("fetch", "--trace-id", "a", "--trace-id", "typo")
    assert (status, json.loads(output)) == (1, trace("a"))
    assert errors.startswith("error: trace 'typo'")
    assert cli("fetch", "--trace-id", "typo")[:2] == (2, "")
    status, _, errors = cli("fetch", "--since", "1d", "--prefix", "/wrong")
    assert status == 2
    assert "MASTRA_API_PREFIX" in errors


@pytest.mark.parametrize("flags", [[], ["--out", "parts"]])
def test_the_command_says_when_nothing_matches(cli, stub, flags):
    status, output, errors = cli("fetch", "--since", "1d", *flags)
    assert (status, output, errors.split(";")[0]) == (0, "", "no trace matches")


@pytest.mark.parametrize("flag", ["--max-traces", "--max-mib"])
def test_the_size_of_a_part_is_refused_without_a_folder(cli, stub, flag):
    status, output, errors = cli("fetch", "--since", "1d", flag, 50)
    assert (status, output, stub.requests) == (2, "", [])
    assert flag in errors
    assert "--out" in errors
