"""One Kitaru stack for the whole run, set up with the README's commands, and Mastra servers as tests ask for them."""

import itertools
import json
import shlex
import shutil
from contextlib import ExitStack
from functools import cache

import pytest
import readme
from fetching import Fetch
from kitaru_client import KitaruClient, result
from kitaru_stack import PostgresMissing, kitaru_server, kitaru_stack
from mastra_app import mastra_app


@pytest.fixture(scope="session")
def kitaru(tmp_path_factory):
    """A client in a scratch folder that holds importer.py and the fixtures, with `mastra-export` registered."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copy(readme.ROOT / "importer.py", folder)
    shutil.copytree(readme.ROOT / "fixtures", folder / "fixtures", ignore=shutil.ignore_patterns("recorder"))
    try:
        with kitaru_stack(workers=2) as env:
            client = KitaruClient(env, folder)
            client.shell(readme.command("importer register mastra-export"))
            yield client
    except PostgresMissing as error:
        pytest.exit(str(error), returncode=1)


@pytest.fixture(scope="session")
def locked_server(kitaru):
    """A second Kitaru, which needs an API key and has no worker. A test may restart it."""
    with kitaru_server(needs_key=True) as server:
        yield server


@pytest.fixture(scope="session")
def locked(kitaru, locked_server):
    """A client of that server, in the same folder."""
    return KitaruClient(locked_server.env, kitaru.folder)


@pytest.fixture(scope="session")
def scores_evaluator(kitaru):
    kitaru.shell(readme.command("evaluator register"))
    return "mastra-scores@latest"


@pytest.fixture(scope="session")
def new_agent(kitaru):
    """Kitaru deduplicates within one agent, so a new one starts with a clean slate."""
    names = (f"agent-{number}" for number in itertools.count(1))

    def register():
        name = next(names)
        kitaru.shell(readme.command("agent register"), AGENT=name)
        return name

    return register


@pytest.fixture
def agent(new_agent):
    return new_agent()


@pytest.fixture(scope="session")
def apps(kitaru):
    """Return the Mastra server of a version and a store. Each starts once, and tests share it."""
    with ExitStack() as stack:
        yield cache(lambda version, store: stack.enter_context(mastra_app(version, store, kitaru.env)))


@pytest.fixture(scope="session")
def fetch(kitaru):
    """Run the `fetch` command against an app. Its traces are stored already, so by default it does not settle."""

    def run(app, flags, **variables):
        command = f"python3 importer.py fetch --settle 0 {flags}"
        return Fetch(kitaru.shell(command, check=False, **app.connection | variables))

    return run


@pytest.fixture(scope="session")
def pull(kitaru):
    """Import from an app through a new connection with these further values, and return the stats."""
    (kitaru.folder / "schema.json").write_text(readme.connection_schema())
    kitaru.shell(readme.command("importer register mastra-api"))
    names = (f"connection-{number}" for number in itertools.count(1))

    @cache
    def connect(**values):
        name, command = next(names), readme.command("connection create")
        further = [f"--set={key}={value}" for key, value in values.items() if key not in command]
        kitaru.shell(f"{command.replace('my-mastra', name)} {shlex.join(further)}", **values)
        return name

    def run(app, agent, since, *flags, query=None, **values):
        command = readme.command("session import", "--connection my-mastra")
        command = readme.with_option(command, "--connection", connect(**app.connection | values))
        command = readme.with_option(command, "--since", since)
        command = readme.with_option(command, "--query", json.dumps({"settle": 0} | (query or {})))
        command = readme.with_option(command, "--interval", "0.2")
        return result(kitaru.shell(f"{command} {shlex.join(flags)}", AGENT=agent))["stats"]

    return run
