"""The provider that the user names, and one Kitaru stack."""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests" / "e2e"))

from kitaru_client import KitaruClient  # noqa: E402
from kitaru_stack import PostgresMissing, kitaru_stack  # noqa: E402
from provider import BadSettings, take_provider  # noqa: E402
from relay import relaying  # noqa: E402

PROVIDER = pytest.StashKey()


def pytest_configure(config):
    try:
        config.stash[PROVIDER] = take_provider(os.environ)
    except BadSettings as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture(scope="session")
def relay(pytestconfig):
    with relaying(pytestconfig.stash[PROVIDER]) as server:
        yield server


@pytest.fixture(scope="session")
def kitaru(tmp_path_factory):
    """A client in a scratch folder with the files that the README's commands name."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("importer.py", "fixtures"):
        (folder / name).symlink_to(ROOT / name)
    try:
        with kitaru_stack() as env:
            yield KitaruClient(env, folder)
    except PostgresMissing as error:
        pytest.exit(str(error), returncode=1)
