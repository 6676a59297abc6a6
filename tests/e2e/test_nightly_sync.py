"""`sync` night after night, by the README's cron line too, on a Kitaru that needs a key."""

import dataclasses
import shlex
import socket

import pytest
import readme
from expectations import billed, summary
from mastra_app import mastra_app, now
from processes import HOST
from syncing import Sync, fetched_traces, fresh_name, verdicts

from sync_builders import line


def scores(kitaru, session):
    return {each["name"]: each["score"] for each in verdicts(kitaru, session) if each["score"] is not None}


@pytest.fixture(scope="module")
def app(locked):
    """A Mastra of this file's own, as the README's command takes all that it holds."""
    with mastra_app("1.85.0", "duckdb", locked.env) as own:
        yield own


@pytest.fixture
def night(locked, app):
    """Run a `sync` command with further flags. The runs are stored already, so they need not settle."""

    def run(*flags, command="python3 importer.py sync", **variables):
        app.wait_for_clock()
        command = command.replace("importer.py sync", shlex.join(["importer.py", "sync", "--settle", "0", *flags]))
        done = locked.shell(command, check=False, **app.connection | variables)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def cron_command(locked, app):
    """The README's line as cron runs it: in `sh`, with no variable but a PATH and those of its own file."""
    variables = app.connection | {name: locked.env[name] for name in ("KITARU_API_URL", "KITARU_API_KEY")}
    (locked.folder / "mastra.env").write_text("".join(f"export {name}={value}\n" for name, value in variables.items()))
    return 'env -i PATH="$PATH" sh -c ' + shlex.quote(readme.cron_line().replace("/srv/traces", str(locked.folder)))


def test_the_cron_line_brings_every_agent_and_workflow_over_and_sends_no_mail(locked, app, night, cron_command):
    runs = {"support": app.run("tool_run"), "sales": app.run("scored"), "invoice": app.run("workflow")}
    waiting = app.run("approved")
    missing = "invoice: 0 held, 1 missing\nsales: 0 held, 1 missing\nsupport: 0 held, 2 missing\n"
    assert night(command=readme.command("importer.py sync", "--dry-run")) == (0, missing, "")

    assert night(command=cron_command) == (0, "", "")
    assert {name: list(map(summary, locked.sessions(name))) for name in runs} == {
        name: [billed(run)] for name, run in runs.items()
    }
    assert night() == (0, line("invoice", held=1) + line("sales", held=1) + line("support", held=1, waiting=1), "")

    approved = app.approve(waiting)
    assert night(command=cron_command) == (0, "", "")
    assert list(map(summary, locked.sessions("support"))) == [billed(runs["support"]), billed(approved)]


@pytest.mark.parametrize(("version", "store"), [("1.51.0", "duckdb"), ("1.85.0", "duckdb"), ("1.85.0", "vnext")])
def test_an_approval_and_a_thumbs_down_that_come_a_night_later_both_arrive(locked, apps, version, store):
    app, first_day = apps(version, store), now()
    scored, evening = app.run("scored"), now()
    waiting = app.run("approved")
    app.wait_for_clock()
    sync = Sync(locked, app, first_day, fresh_name())
    assert sync.run() == line(sync.agent, new=1, waiting=1)

    approved = app.approve(waiting)
    app.control("thumbsDown", traceId=scored["trace_id"])
    app.wait_for_clock()
    # This window has moved past the run that got the thumbs-down.
    assert dataclasses.replace(sync, since=evening).run() == line(sync.agent, new=1, late=1)
    sessions = locked.sessions(sync.agent)
    assert list(map(summary, sessions)) == [billed(scored), billed(approved)]
    assert scores(locked, sessions[0]) == scored["scores"] | {"feedback.thumbs": -1}

    fetched_traces(app)
    assert (sync.run(), fetched_traces(app)) == (line(sync.agent, held=2), [])


@pytest.mark.parametrize("version", ["1.51.0", "1.85.0"])
def test_on_a_store_without_lists_of_rows_scores_and_a_later_approval_arrive(locked, apps, version):
    app, since = apps(version, "postgres"), now()
    scored, waiting = app.run("scored"), app.run("approved")
    app.wait_for_clock()
    sync = Sync(locked, app, since, fresh_name())
    assert sync.run() == line(sync.agent, new=1, waiting=1)

    approved = app.approve(waiting)
    assert sync.run() == line(sync.agent, new=1, held=1)
    sessions = locked.sessions(sync.agent)
    assert list(map(summary, sessions)) == [billed(scored), billed(approved)]
    assert scores(locked, sessions[0]) == scored["scores"]


@pytest.fixture
def refused(app, night):
    """Return the one error of a run that must end before it fetches a trace."""
    app.run("tool_run")

    def error(*flags, **variables):
        fetched_traces(app)
        status, out, err = night(*flags, **variables)
        assert (status, out, fetched_traces(app)) == (2, "", [])
        assert err.startswith("error: ") and err.count("\n") == 1
        return err

    return error


def test_a_missing_or_wrong_key_gets_one_error_that_names_the_variable(locked, refused):
    wrong = locked.env["KITARU_API_KEY"][:-8]
    errors = [refused(KITARU_API_KEY=key) for key in ("", wrong)]
    assert ["KITARU_API_KEY" in error and wrong not in error for error in errors] == [True, True]


def test_a_wrong_token_for_mastra_gets_one_error_that_names_the_variable(refused):
    assert "MASTRA_API_TOKEN" in refused(MASTRA_API_TOKEN="not-the-token")


def test_a_wrong_address_gets_one_error_that_names_it(locked, app, refused):
    with socket.socket() as nobody_listens:
        nobody_listens.bind((HOST, 0))
        addresses = [f"http://{HOST}:{nobody_listens.getsockname()[1]}", f"{locked.url}/dashboard", app.url]
        assert [address in refused(KITARU_API_URL=address) for address in addresses] == [True] * 3


def test_a_mistyped_agent_gets_one_error_that_lists_mastras_agents(refused):
    error = refused("--agent", "suport")
    assert "'suport'" in error and "support" in error
