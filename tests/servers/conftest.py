"""Stand-ins for the servers, and a clock on which waiting for them takes no time."""

import os
import threading
import time
from datetime import datetime
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import importer
from builders import at, ids, run_import
from mastra_stub import MastraStub


class Clock:
    """Time that passes only when the importer waits or a test says so, however busy the machine is."""

    EPOCH = datetime.fromisoformat(at(0)).timestamp()

    def __init__(self):
        self.seconds = 10_000  # As `at` counts them.
        self.waited = 0
        self._lock = threading.Lock()

    def time(self):
        return self.EPOCH + self.seconds

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        with self._lock:
            self.seconds += seconds
            self.waited += seconds


@pytest.fixture
def clock(monkeypatch):
    """The importer's clock, on which it was loaded just now and its waits take no real time."""
    clock = Clock()

    class Event(threading.Event):
        def wait(self, timeout=None):
            if timeout is None:
                return super().wait()
            if timeout > 0 and not self.is_set():
                clock.sleep(max(timeout, 1e-6))  # Less could be lost in rounding.
            return self.is_set()

    readings = {"time": clock.time, "monotonic": clock.monotonic, "sleep": clock.sleep}
    monkeypatch.setattr(importer, "time", SimpleNamespace(**vars(time) | readings))
    monkeypatch.setattr(importer, "threading", SimpleNamespace(**vars(threading) | {"Event": Event}))
    monkeypatch.setattr(importer, "_LOADED_AT", clock.monotonic())
    monkeypatch.setattr(importer, "_REQUEST_SECONDS", 86_400)  # Or one thread's wait would end another's request.
    return clock


@pytest.fixture
def stub(monkeypatch, clock):
    """A stand-in for Mastra, which goes by `clock` and which the environment's connection points at."""
    for name in [name for name in os.environ if name.startswith(("MASTRA_", "KITARU_TASK_"))]:
        monkeypatch.delenv(name)
    with MastraStub() as server:
        server.now = clock.time
        monkeypatch.setenv("MASTRA_API_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


class Pulled(NamedTuple):
    ids: list[str]
    errors: list[str]


@pytest.fixture
def pull(stub):
    """Fetch and parse as a worker does, by default from `at(0)` on. Return the sessions' ids and the errors."""

    def run(**query):
        unset = {"trace_ids": None, "since": None if "trace_ids" in query else at(0), "until": None}
        pulled = Pulled([], [])
        for payload in importer.importer.fetch(unset | query):
            sessions, failures = run_import(payload)
            pulled.ids.extend(ids(sessions))
            pulled.errors.extend(failure.error for failure in failures)
        return pulled

    return run


@pytest.fixture
def fill(cli, stub):
    """Fetch into the folder `parts`, by default from `at(0)` on. `stub.requests` then holds that run's alone."""

    def run(*flags):
        stub.requests.clear()
        selection = [] if {"--since", "--trace-id"} & set(flags) else ["--since", at(0)]
        return cli("fetch", "--out", "parts", *selection, *flags)

    return run
