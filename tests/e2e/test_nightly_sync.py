"""The README's nightly recipe, between a real Mastra and a real Kitaru."""

import dataclasses
import re
import shutil
import socket
import time
from datetime import datetime

import pytest
import readme
from expectations import billed, summary, trace_ids
from fetching import held
from mastra_app import now
from processes import HOST

AGENT = "support"
KITARU_TASK_SECONDS = 600


@pytest.fixture(scope="module")
def support_sessions(kitaru):
    """Return the sessions of the recipe's agent that began after a time, since these tests share that agent."""
    kitaru.shell(readme.command("agent register"), AGENT=AGENT)

    def since(instant):
        start = datetime.fromisoformat(instant)
        return [each for each in kitaru.sessions(AGENT) if datetime.fromisoformat(each["started_at"]) >= start]

    return since


@pytest.fixture
def sync(kitaru, tmp_path):
    """Run the recipe in a folder of this test's own."""
    shutil.copy(readme.ROOT / "importer.py", tmp_path)
    (tmp_path / "sync.sh").write_text(readme.nightly_recipe())
    client = dataclasses.replace(kitaru, folder=tmp_path)

    def run(app, since, settle=0, **variables):
        app.wait_for_clock()
        command = f"sh sync.sh {AGENT} --since {since} --settle {settle}"
        return client.shell(command, check=False, **app.connection | variables)

    return run


def imports_so_far(kitaru):
    (agent,) = kitaru.find("/agents", "name", AGENT)
    return len(kitaru.find("/imports", "agent_id", agent["id"]))


@pytest.mark.parametrize(("version", "store"), [("1.85.0", "postgres"), ("1.85.0", "duckdb"), ("1.51.0", "duckdb")])
def test_two_nights_with_an_approval_between_leave_each_run_in_kitaru_once_and_finished(
    kitaru, apps, sync, support_sessions, tmp_path, version, store
):
    app, first_day = apps(version, store), now()
    early, waiting, _of_another_agent = app.run("tool_run"), app.run("approved"), app.run("scored")
    evening = now()
    time.sleep(1)  # The first night covers the time up to one `settle` before it, and the second must leave no gap.

    first_night = sync(app, first_day, settle=1)
    assert first_night.returncode == 0, first_night.stderr
    assert f"waiting: trace '{waiting['trace_id']}'" in first_night.stderr
    assert list(map(summary, support_sessions(first_day))) == [billed(early)]

    imports = imports_so_far(kitaru)
    approved, late = app.approve(waiting), app.run("subagent")

    # This window has moved past the start of the approved run, so only the folder's own notes can bring it in.
    second_night = sync(app, evening)
    assert (second_night.returncode, second_night.stderr) == (0, "")
    assert list(map(summary, support_sessions(first_day))) == list(map(billed, [early, approved, late]))
    assert approved["status"] == "completed"
    assert imports_so_far(kitaru) == imports + 1

    app.control("takeRequests")
    third_night = sync(app, first_day)
    assert (third_night.returncode, third_night.stderr) == (0, "")
    assert [each["path"] for each in app.control("takeRequests") if "/traces/" in each["path"]] == []
    assert imports_so_far(kitaru) == imports + 1
    kept = [trace["traceId"] for trace in held(tmp_path / "mastra" / AGENT)]
    assert sorted(kept) == sorted(trace_ids([early, approved, late]))


def test_a_night_when_kitaru_is_down_fails_and_the_next_one_makes_up_for_it(apps, sync, support_sessions):
    app, since = apps("1.85.0", "libsql"), now()
    run = app.run("tool_run")
    with socket.socket() as nobody_listens:
        nobody_listens.bind((HOST, 0))
        down = sync(app, since, KITARU_API_URL=f"http://{HOST}:{nobody_listens.getsockname()[1]}")
    assert down.returncode == 1
    assert "part-0001.jsonl" in down.stderr

    assert sync(app, now()).returncode == 0
    assert list(map(summary, support_sessions(since))) == [billed(run)]


def test_a_part_with_a_bad_trace_fails_every_night_and_holds_up_no_other_trace(apps, sync, support_sessions):
    app, since = apps("1.85.0", "libsql"), now()
    good = app.run("tool_run")
    app.control("copy", traceId=good["trace_id"], starts=[now()], withoutSpanType="model_step")  # Leaves orphans.

    first_night = sync(app, since)
    later = app.run("tool_run")
    second_night = sync(app, since)

    assert (first_night.returncode, second_night.returncode) == (1, 1)
    assert "part-0001.jsonl" in first_night.stderr
    assert "part-0001.jsonl" in second_night.stderr
    assert "part-0002.jsonl" not in second_night.stderr
    assert list(map(summary, support_sessions(since))) == [billed(good), billed(later)]


def test_a_night_when_mastra_refuses_the_token_fails(apps, sync):
    assert sync(apps("1.85.0", "libsql"), now(), MASTRA_API_TOKEN="not-the-token").returncode != 0


def test_the_recipe_waits_for_an_import_longer_than_kitaru_lets_it_run():
    timeout = re.search(r"--timeout (\d+)", readme.nightly_recipe())
    assert timeout, "without --timeout, `kitaru session import --wait` gives up after 300 s"
    assert int(timeout[1]) > KITARU_TASK_SECONDS
