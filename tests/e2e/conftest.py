"""One Kitaru stack for the whole run, set up with the README's commands, and a fresh agent for each test."""

import itertools
import shutil

import pytest
import readme
from kitaru_client import KitaruClient
from kitaru_stack import PostgresMissing, kitaru_stack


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
