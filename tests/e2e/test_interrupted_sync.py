"""After each interruption, one clean run of `sync` leaves a real Kitaru with everything once and whole."""

import dataclasses
import itertools
import signal
import time

import pytest
import readme
from expectations import content, parsed_content
from kitaru_client import counts
from kitaru_stack import kitaru_workers
from mastra_app import now
from syncing import Proxy, Sync, fresh_name, output, two_roots

from kitaru_stub import refusal
from write_faults import LOSSES, at_each_write, at_write, lose_answer

WRITES = 14  # The agent; a session, its nodes and its evaluations, four times; and the long run's second batch.
BURST = 40


class Runs:
    """An app's runs from now on."""

    def __init__(self, kitaru, app):
        self._sync = Sync(kitaru, app, now(), agent="")

    def new_sync(self):
        return dataclasses.replace(self._sync, agent=fresh_name())

    def seal(self, fetch):
        """Note what a sync stores that nothing interrupts, having checked it against what `parse` yields."""
        sync = self.new_sync()
        sync.app.wait_for_clock()
        self.payload = fetch(sync.app, f"--since {sync.since}").stdout.encode()
        sync.run()
        assert content(sync.kitaru.full_sessions(sync.agent)) == parsed_content(self.payload)
        self.whole = sync.stored()
        assert all(session["evaluations"] for session in self.whole.values())
        return self

    def assert_mended(self, sync):
        sync.run()
        assert sync.stored() == self.whole


@pytest.fixture(scope="module")
def few(locked, apps, fetch):
    """A run with scores and feedback, one of over 500 spans, and a trace with two roots."""
    app = apps("1.85.0", "duckdb")
    runs = Runs(locked, app)
    app.control("thumbsDown", traceId=app.run("scored")["trace_id"])
    app.control("longRun", items=520)
    two_roots(app)
    return runs.seal(fetch)


@pytest.fixture(scope="module")
def many(locked, apps, fetch):
    """Enough runs to keep a sync busy while something happens to it."""
    app = apps("1.85.0", "vnext")
    runs = Runs(locked, app)
    app.control("agentBurst", count=BURST, judgeEvery=2)
    app.control("longRun", items=520)
    two_roots(app)
    return runs.seal(fetch)


@pytest.fixture
def proxy(locked):
    with Proxy(locked) as server:
        yield server


@pytest.mark.parametrize("number", range(1, WRITES + 1))
def test_a_kill_after_any_write(few, proxy, number):
    def kill(request):
        answer = lose_answer(proxy)(request)
        process.kill()
        return answer

    sync = few.new_sync()
    at_write(proxy, number, kill)
    with sync.started(KITARU_API_URL=proxy.url) as process:
        assert process.wait() == -signal.SIGKILL
    few.assert_mended(sync)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_every_write_lost_once(few, proxy, loss):
    sync, lost = few.new_sync(), []
    at_each_write(proxy, lambda request: lost.append(request) or loss(proxy)(request))
    sync.run(KITARU_API_URL=proxy.url)
    assert len(lost) == WRITES  # So the test above misses no write.
    assert sync.stored() == few.whole
    few.assert_mended(sync)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_restart_of_kitaru(many, locked, locked_server, ending):
    sync = many.new_sync()
    locked.request("POST", "/agents", json={"name": sync.agent})
    with sync.started() as process:
        while not locked.sessions(sync.agent) and process.poll() is None:
            time.sleep(0.01)
        getattr(locked_server, ending)()
        met_the_outage = process.poll() is None
        locked_server.start()
        output(process)
    assert met_the_outage
    assert sync.stored() == many.whole
    many.assert_mended(sync)


def test_two_runs_at_once(many):
    sync = many.new_sync()
    with sync.started() as first, sync.started() as second:
        output(first), output(second)
    assert sync.stored() == many.whole
    many.assert_mended(sync)


def test_a_worker_whose_nodes_did_not_all_arrive(few, locked, proxy):
    batches = itertools.count()
    proxy.hooks.append(
        lambda request: refusal(400) if request.path.endswith("/nodes") and next(batches) % 2 == 0 else None
    )
    sync = few.new_sync()
    locked.shell(readme.command("importer register mastra-export"))
    locked.shell(readme.command("agent register"), AGENT=sync.agent)
    (locked.folder / "few.jsonl").write_bytes(few.payload)
    with kitaru_workers(locked.env, 1, KITARU_API_URL=proxy.url):
        assert counts(locked.import_file("few.jsonl", sync.agent)) == {"created": 1, "failed": 3}
    missing = [len(few.whole[name]["nodes"]) - len(each["nodes"]) for name, each in sync.stored().items()]
    assert list(map(bool, missing)) == [True, True, False, True]

    assert sync.run().startswith(f"{sync.agent}: 0 new, 1 held, 3 repaired")
    assert sync.stored() == few.whole
