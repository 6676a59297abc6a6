"""A folder of parts between a real Mastra and a Kitaru that cannot reach it."""

import time

import pytest
from expectations import billed, summary, trace_ids
from fetching import held
from mastra_app import now
from syncing import fetched_traces, fresh_name

from sync_builders import line


@pytest.mark.parametrize(("version", "store"), [("1.85.0", "postgres"), ("1.85.0", "duckdb"), ("1.51.0", "duckdb")])
def test_two_nights_with_an_approval_between_leave_each_run_in_the_folder_once_and_finished(
    kitaru, apps, fetch, tmp_path, version, store
):
    def night(since, settle=0):
        app.wait_for_clock()
        return fetch(app, f"--agent support --since {since} --settle {settle} --out {tmp_path}")

    app, first_day = apps(version, store), now()
    early, waiting, _of_another_agent = app.run("tool_run"), app.run("approved"), app.run("scored")
    evening = now()
    time.sleep(1)  # The first night covers the time up to one `settle` before it, and the second must leave no gap.

    first_night = night(first_day, settle=1)
    assert first_night.status == 0, first_night.stderr
    assert f"waiting: trace '{waiting['trace_id']}'" in first_night.stderr
    approved, late = app.approve(waiting), app.run("subagent")

    # This window has moved past the start of the approved run, so only the folder's own notes can bring it in.
    second_night = night(evening)
    assert (second_night.status, second_night.stderr) == (0, "")

    fetched_traces(app)
    third_night = night(first_day)
    assert (third_night.status, third_night.stdout, third_night.stderr, fetched_traces(app)) == (0, "", "", [])
    assert sorted(trace["traceId"] for trace in held(tmp_path)) == sorted(trace_ids([early, approved, late]))

    agent = fresh_name()
    assert kitaru.shell(f"python3 importer.py sync {tmp_path} --into {agent}").stdout == line(agent, new=3)
    assert list(map(summary, kitaru.sessions(agent))) == list(map(billed, [early, approved, late]))
