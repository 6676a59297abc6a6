import hashlib

import pytest

from builders import ids, run_import, trace
from importer import InvalidImport


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"namespace": "a"}, "unknown parameter 'namespace'"),
        ({"join_on": "thread"}, "turns are never joined"),
        ({"replay_context": "full"}, "set it to 'history-only'"),
        ({"replay_context": ["history-only"]}, "set it to 'history-only'"),
        ({"missing_parents": True}, "set it to 'reattach'"),
        ({"source_namespace": " "}, "source_namespace"),
        ({"source_namespace": 7}, "source_namespace"),
        ({"source_namespace": "a\0"}, "source_namespace"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(params, named):
    with pytest.raises(InvalidImport, match=named):
        run_import(trace("t"), params)


def test_a_null_parameter_is_one_left_out():
    sessions, _ = run_import(trace("t"), dict.fromkeys(["source_namespace", "replay_context", "missing_parents"]))
    assert ids(sessions) == ["t"]


@pytest.mark.parametrize(("namespace", "hashed"), [("prod", b'["prod", "t"]'), (" é ", rb'[" \u00e9 ", "t"]')])
def test_a_namespace_is_hashed_as_given_with_the_trace_id(namespace, hashed):
    (session,), _ = run_import(trace("t"), {"source_namespace": namespace})
    assert session.external_id == hashlib.sha256(hashed).hexdigest()
    assert session.metadata["mastra"]["source_namespace"] == namespace
    assert session.metadata["mastra"]["trace_id"] == "t"
