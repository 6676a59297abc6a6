import json
import socket
import threading
import time
from email.utils import formatdate

import pytest

import importer
from builders import at, ids, run_import, span, trace
from importer import InvalidImport
from mastra_stub import TRACES, serving

SINCE = {"since": "2026-01-01T00:00:00Z"}
TOKEN = "made-up-token"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses between tries, recorded instead of slept."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def pull(**query):
    """Fetch and parse as a worker does. Return the session ids, and the errors by trace id."""
    imported, errors = [], {}
    for payload in importer.importer.fetch({"trace_ids": None, "until": None, "concurrency": 4} | query):
        sessions, failures = run_import(payload)
        imported += ids(sessions)
        errors |= {failure.external_id: failure.error for failure in failures}
    return imported, errors


def test_it_pages_to_the_end_and_drops_repeated_ids(stub):
    names = [f"t{n}" for n in range(130)]
    stub.hold([trace(name) for name in names for _ in range(2)])
    assert pull(**SINCE) == (names, {})
    assert [query["page"] for path, query, _ in stub.requests if path == TRACES] == ["0", "1", "2"]


@pytest.mark.parametrize("entity", ["agent", "workflow"])
def test_a_selection_becomes_mastras_own_filters(stub, entity):
    pull(since="2026-01-01", until="2026-01-02T02:00:00+02:00", thread="a&b", tags=["x", "y"], **{entity: "é"})
    ((_, query, _),) = stub.requests
    assert json.loads(query.pop("startedAt")) == {
        "start": "2026-01-01T00:00:00+00:00",
        "end": "2026-01-02T00:00:00+00:00",
    }
    assert query == {
        **{"field": "startedAt", "direction": "ASC", "perPage": "100", "page": "0"},
        **{"entityId": "é", "spanType": f"{entity}_run", "threadId": "a&b", "tags": '["x", "y"]'},
    }


def test_the_window_leaves_out_its_end(stub):
    stub.hold([trace("in", span("root", start=4)), trace("out", span("root", start=5))])
    assert pull(**SINCE, until=at(5)) == (["in"], {})


@pytest.mark.parametrize(
    ("query", "named"),
    [
        (SINCE | {"agentId": "a"}, "unknown query key 'agentId'"),
        (SINCE | {"url": "http://127.0.0.1:1"}, "unknown query key 'url'"),
        (SINCE | {"tags": "a"}, "give a list of tags"),
        (SINCE | {"concurrency": 0}, "give 1 to 64"),
        (SINCE | {"include_unfinished": "no"}, "give true or false"),
        (SINCE | {"agent": "a", "workflow": "w"}, "not both"),
        (SINCE | {"until": "2026-01-01"}, "the window is empty"),
        ({"since": "2026-01-01T09:00"}, "a time with a zone"),
        ({"trace_ids": ["a"], "thread": "x"}, "leave out thread"),
        ({}, "nothing is selected"),
    ],
)
def test_a_bad_query_is_refused_before_any_request(stub, query, named):
    with pytest.raises(InvalidImport, match=named):
        pull(**query)
    assert stub.requests == []


def test_ids_are_encoded_and_fetched_once(stub):
    stub.hold([trace("a/b?c#é")])
    assert pull(trace_ids=["a/b?c#é"] * 2) == (["a/b?c#é"], {})
    assert [path for path, _, _ in stub.requests] == [f"{TRACES}/a%2Fb%3Fc%23%C3%A9"]


def test_the_connection_sets_the_prefix_and_the_headers(stub, monkeypatch):
    monkeypatch.setenv("MASTRA_API_URL", f"{stub.url}/api/")
    monkeypatch.setenv("MASTRA_API_PREFIX", "/")
    monkeypatch.setenv("MASTRA_API_TOKEN", f"{TOKEN}\n")
    monkeypatch.setenv("MASTRA_PROJECT_ID", "project")
    pull(**SINCE)
    ((path, _, headers),) = stub.requests
    assert (path, headers["Authorization"], headers["X-Mastra-Project-Id"]) == (TRACES, f"Bearer {TOKEN}", "project")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MASTRA_API_URL", ""),
        ("MASTRA_API_URL", "127.0.0.1:1"),
        ("MASTRA_API_URL", f"http://me:{TOKEN}@127.0.0.1:1"),
        ("MASTRA_API_PREFIX", f"/api?key={TOKEN}"),
        ("MASTRA_API_TOKEN", f"{TOKEN}\nX-Other: 1"),
    ],
)
def test_a_bad_connection_value_is_named_and_never_echoed(stub, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InvalidImport, match=name) as refusal:
        pull(**SINCE)
    assert TOKEN not in str(refusal.value)


@pytest.mark.parametrize(("path", "query"), [("", SINCE), ("/a", {"trace_ids": ["a"]})])
@pytest.mark.parametrize(
    ("status", "body", "named"),
    [
        (401, {"error": f"Invalid token {TOKEN}"}, "set MASTRA_API_TOKEN"),
        (403, b"Forbidden", "set MASTRA_API_TOKEN"),
        (200, b"<!doctype html>", "MASTRA_API_PREFIX"),
        (404, b"404 Not Found", "MASTRA_API_PREFIX"),
        (500, {"error": "Observability storage domain is not available"}, "storage that supports observability"),
        (501, {"error": "Not implemented"}, "storage that supports observability"),
    ],
)
def test_a_fault_of_the_setup_gets_a_plain_message_at_once(stub, monkeypatch, path, query, status, body, named):
    monkeypatch.setenv("MASTRA_API_TOKEN", TOKEN)
    stub.script(path, status, body)
    with pytest.raises(InvalidImport, match=named) as refusal:
        pull(**query)
    assert len(stub.requests) == 1
    assert TOKEN not in str(refusal.value)


def test_a_server_that_is_down_ends_the_fetch(stub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTRA_API_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InvalidImport, match="no answer from"):
            pull(trace_ids=["a"])


def test_a_silent_server_times_out(stub, monkeypatch):
    monkeypatch.setattr(importer, "_TIMEOUT_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MASTRA_API_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(InvalidImport, match="timed out"):
            pull(**SINCE)


@pytest.mark.parametrize(
    ("status", "body"), [(429, None), (500, None), (503, b"<html>"), (None, None), (200, b'{"tra')]
)
def test_a_passing_fault_is_tried_again(stub, waits, status, body):
    stub.hold([trace("a")])
    stub.script("", status, body)
    stub.script("/a", status, body, times=2)
    assert pull(**SINCE) == (["a"], {})
    assert waits == [0.25, 0.25, 0.5]


def test_retry_after_is_honoured_in_seconds_and_as_a_date(stub, waits, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    for retry_after in ("7", formatdate(1030, usegmt=True), "soon"):
        stub.script("", 429, headers={"Retry-After": retry_after})
    pull(**SINCE)
    assert waits == [7, 30, 1]


@pytest.mark.parametrize(
    ("status", "body", "headers", "named"),
    [
        (404, None, None, "HTTP 404"),
        (403, None, None, "HTTP 403"),
        (503, None, None, "try again later"),
        (429, None, {"Retry-After": "86400"}, "try again later"),
        (None, None, None, "no answer from"),
        (200, b"<html>", None, "not Mastra's API"),
        (200, trace("c"), None, "something other than this full trace"),
        (200, {"traceId": "b", "spans": [{"spanId": "light"}]}, None, "something other than this full trace"),
        (200, trace("b", span("root", "root")), None, "cycle"),
    ],
)
def test_one_trace_that_cannot_be_fetched_is_a_failure_and_the_rest_go_on(stub, status, body, headers, named):
    stub.hold([trace(name) for name in "abc"])
    stub.script("/b", status, body, headers, times=5)
    imported, errors = pull(**SINCE)
    assert (imported, list(errors)) == (["a", "c"], ["b"])
    assert named in errors["b"]


def test_traces_listed_before_a_failing_page_still_arrive(stub):
    stub.hold([trace("a"), trace("b")])
    stub.script("", 200, {"spans": stub.rows, "pagination": {"hasMore": True}})
    stub.script("", 400)
    payloads = importer.fetch(SINCE)
    assert [json.loads(next(payloads))["traceId"] for _ in "ab"] == ["a", "b"]
    with pytest.raises(InvalidImport, match="page 2"):
        next(payloads)


def test_a_list_that_never_moves_on_is_refused(stub):
    stub.script("", 200, {"spans": [], "pagination": {"hasMore": True}}, times=3)
    with pytest.raises(InvalidImport, match="does not page"):
        pull(**SINCE)


def test_unfinished_traces_are_left_out_and_reported_unless_asked_for(stub):
    dead = trace(
        "dead", span("root", end=None), span("g", "root", "model_generation", attributes={"finishReason": "error"})
    )
    stub.hold(
        [trace("open", span("root", end=None)), trace("waits", span("root", output={"status": "suspended"})), dead]
    )
    imported, errors = pull(**SINCE)
    assert (imported, list(errors)) == (["dead"], ["open", "waits"])
    assert "include_unfinished" in errors["waits"]
    assert pull(**SINCE, include_unfinished=True) == (["open", "waits", "dead"], {})


def test_a_redirect_is_followed_only_within_the_origin(stub, monkeypatch):
    monkeypatch.setenv("MASTRA_API_TOKEN", TOKEN)
    stub.hold([trace("a"), trace("b")])
    with serving() as elsewhere:
        stub.script("/a", 307, headers={"Location": f"{TRACES}/a"})
        stub.script("/b", 302, headers={"Location": f"{elsewhere.url}{TRACES}/b"})
        imported, errors = pull(**SINCE)
    assert (imported, elsewhere.requests) == (["a"], [])
    assert "redirect" in errors["b"]


def test_traces_are_fetched_side_by_side(stub):
    stub.hold([trace(name) for name in "abcdef"])
    stub.gate = threading.Barrier(3)
    assert pull(**SINCE, concurrency=3) == (list("abcdef"), {})


def test_fetching_stays_close_to_its_consumer(stub):
    stub.hold([trace(f"t{n}") for n in range(300)])
    payloads = importer.fetch(SINCE | {"concurrency": 2})
    next(payloads)
    assert len(stub.requests) <= 1 + 4
    payloads.close()
