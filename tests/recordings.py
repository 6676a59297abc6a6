"""The recorded fixtures, imported and paired with what the recorder expects of them."""

import json
from functools import cache

from builders import FIXTURES, HISTORY_ONLY, run_import


@cache
def scenarios_in(folder):
    return json.loads((folder / "expected.json").read_bytes())


def scenarios_stating(fact):
    return [path for path in FIXTURES if fact in scenarios_in(path.parent)[path.stem]["sessions"][0]]


def import_as_recorded(path, payload=None):
    """Pair each session with what the recorder expects of it."""
    expected = scenarios_in(path.parent)[path.stem]
    sessions, failures = run_import(payload or path.read_bytes(), expected.get("params", {}) | HISTORY_ONLY)
    assert failures == []
    return list(zip(sessions, expected["sessions"], strict=True))


def nodes_of_type(session, node_type):
    return [node for node in session.nodes if node.node_type == node_type]


def selected(value, pointer):
    for key in pointer.split("/")[1:]:
        value = value[int(key) if isinstance(value, list) else key]
    return value
