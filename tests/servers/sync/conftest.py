"""A stand-in for Kitaru beside the one for Mastra, and the `sync` command between them."""

from typing import NamedTuple

import pytest

from kitaru_stub import KitaruStub
from sync_builders import run


@pytest.fixture
def kitaru(monkeypatch, clock):
    """A stand-in for Kitaru, which goes by `clock` and which the environment points at."""
    monkeypatch.delenv("KITARU_API_KEY", raising=False)
    with KitaruStub() as server:
        server.now = clock.time
        monkeypatch.setenv("KITARU_API_URL", server.url)
        yield server


@pytest.fixture
def mastra(stub):
    """A store that has metrics, scores, feedback and branches."""
    stub.be_duckdb()
    return stub


class Synced(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def sync(cli, stub, kitaru):
    """Run the command as `cli` does. Both servers' logs then hold this run's requests alone."""

    def run(*flags, **files):
        stub.requests.clear()
        kitaru.requests.clear()
        return Synced(*cli("sync", *flags, **files))

    return run


@pytest.fixture
def six(mastra):
    mastra.hold(run(name, start=start) for start, name in enumerate("abcdef"))
    return list(mastra.traces.values())
