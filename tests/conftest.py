import os

import pytest

from mastra_stub import serving


@pytest.fixture
def stub(monkeypatch):
    """A stand-in for Mastra, which the environment's connection points at."""
    for name in [name for name in os.environ if name.startswith("MASTRA_")]:
        monkeypatch.delenv(name)
    with serving() as server:
        monkeypatch.setenv("MASTRA_API_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
