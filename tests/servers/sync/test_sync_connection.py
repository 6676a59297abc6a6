"""Addresses, keys and versions: a wrong one is one error, and each side sees only its own."""

import socket

import pytest

from builders import at
from kitaru_stub import refusal
from loopback import Answer
from sync_builders import chat, line, only_error, workflow
from write_faults import at_write, reject, writes

MASTRA_TOKEN, KITARU_KEY = "token-for-mastra", "KITKEY_key-for-kitaru"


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
