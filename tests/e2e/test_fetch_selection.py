"""Which traces the `fetch` command takes from a real Mastra, which silently ignores filters that it does not know."""

import json
from functools import cache

import pytest
import readme
from expectations import trace_ids
from mastra_app import now

STORES = [("1.85.0", "duckdb"), ("1.85.0", "postgres"), ("1.85.0", "libsql"), ("1.51.0", "duckdb")]
RUNS = {  # Each differs from the first in what its name says.
    "usual": ("tool_run", {}),
    "agent": ("fallback", {}),
    "workflow": ("workflow", {}),
    "thread": ("tool_run", {"thread": "thread-1"}),
    "one tag": ("tool_run", {"tags": ["vip"]}),
    "two tags": ("tool_run", {"tags": ["web", "vip"]}),
    "user": ("tool_run", {"user": "bob"}),
    "resource": ("tool_run", {"resource": "globex"}),
    "environment": ("tool_run", {"environment": "staging"}),
}


@pytest.fixture(scope="module")
def filled(apps):
    """Return an app, a window that holds just the runs above and one of another workflow, and their ids by name."""

    @cache
    def fill(version, store):
        app, since = apps(version, store), now()
        ids = {name: app.run(scenario, **labels)["trace_id"] for name, (scenario, labels) in RUNS.items()}
        (ids["other workflow"],) = app.control("burst", count=1)
        until = now()
        app.wait_for_clock()
        return app, f"--since {since} --until {until}", ids

    return fill


@pytest.mark.parametrize(("version", "store"), STORES)
def test_a_window_gives_every_trace_oldest_first(filled, fetch, version, store):
    app, window, ids = filled(version, store)
    assert fetch(app, window).ids == list(ids.values())


@pytest.mark.parametrize(("version", "store"), STORES)
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--agent standby", ["agent"]),
        ("--workflow invoice", ["workflow"]),
        ("--thread thread-1", ["thread"]),
        ("--tag vip", ["one tag", "two tags"]),
        ("--tag web --tag vip", ["two tags"]),
        ("--user bob", ["user"]),
        ("--resource globex", ["resource"]),
        ("--environment staging", ["environment"]),
        ("--user bob --environment staging", []),
        ("--agent invoice", []),  # That is a workflow's id.
        ("--agent billing", []),  # It ran, but inside the workflow.
    ],
)
def test_a_filter_selects_exactly_its_traces(filled, fetch, version, store, flags, wanted):
    app, window, ids = filled(version, store)
    assert fetch(app, f"{window} {flags}").ids == [ids[name] for name in wanted]


@pytest.mark.parametrize(("version", "store"), STORES)
def test_a_window_includes_its_start_and_leaves_out_its_end(filled, fetch, version, store):
    app, _, ids = filled(version, store)
    ordered = list(ids.values())
    since, until = (min(span["startedAt"] for span in app.get(f"/traces/{ordered[at]}")["spans"]) for at in (2, 5))
    assert fetch(app, f"--since {since} --until {until}").ids == ordered[2:5]


def test_trace_ids_select_those_traces_and_an_unknown_one_fails_alone(filled, fetch):
    app, _, ids = filled("1.85.0", "duckdb")
    done = fetch(app, f"--trace-id {ids['user']} --trace-id no-such-trace --trace-id {ids['usual']}")

    assert [trace["traceId"] for trace in done.lines] == [ids["user"], ids["usual"]]
    assert done.status == 1
    assert "no-such-trace" in done.stderr


def test_the_readmes_command_saves_the_traces_without_their_credentials(kitaru, apps):
    app, since = apps("1.85.0", "libsql"), now()
    runs = [app.run("tool_run"), app.run("refused_key")]
    app.wait_for_clock()
    command = readme.command("importer.py fetch", "> backlog.jsonl")
    kitaru.shell(f"{readme.with_option(command, '--since', since)} --settle 0", **app.connection)

    saved = (kitaru.folder / "backlog.jsonl").read_text()
    assert [json.loads(line)["traceId"] for line in saved.splitlines()] == trace_ids(runs)
    assert all("FAKE-SECRET" in json.dumps(app.get(f"/traces/{trace_id}")) for trace_id in trace_ids(runs))
    assert "FAKE-SECRET" not in saved


def test_a_wrong_token_gets_a_message_that_names_the_variable_but_not_its_value(apps, fetch):
    done = fetch(apps("1.85.0", "libsql"), "--since 1h", MASTRA_API_TOKEN="not-the-token")

    assert (done.status, done.stdout) == (2, "")
    assert "set MASTRA_API_TOKEN" in done.stderr
    assert "not-the-token" not in done.stderr


@pytest.mark.parametrize("prefix", ["/wrong", "/api/api"])
def test_a_wrong_prefix_gets_a_message_that_names_the_variable(apps, fetch, prefix):
    done = fetch(apps("1.85.0", "libsql"), f"--since 1h --prefix {prefix}")

    assert (done.status, done.stdout) == (2, "")
    assert "set MASTRA_API_PREFIX" in done.stderr
