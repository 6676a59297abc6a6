"""The file as a Kitaru worker loads it. Skipped where Kitaru is absent; `make e2e` runs it."""

import json
import shutil
import subprocess
import sys

import pytest

from builders import FIXTURES, HISTORY_ONLY, REATTACH, ROOT, dumps, model, span, trace

host = pytest.importorskip("kitaru.task.importer")
plugins = pytest.importorskip("kitaru.task.plugins")

WITHOUT_KITARU = f"""
import sys, importer
for item in importer.parse(sys.stdin.buffer.read(), {HISTORY_ONLY | REATTACH}):
    print(item.model_dump_json())
"""
ODD = [trace("tiny", span("root", start=0.001, output="é\0"), model("g", "root", "generation", 0, 1e-7)), None]
PAYLOAD = b"\n".join([*(path.read_bytes() for path in FIXTURES), json.dumps(ODD).encode()])


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    path = shutil.copy(ROOT / "importer.py", tmp_path_factory.mktemp("worker") / "content-hash")
    return plugins.load_plugin_entrypoint(path, "importer", "Importer")


def test_the_entrypoint_can_fetch_and_yields_kitarus_own_classes(plugin):
    assert isinstance(plugin, host.FetchingImporter)
    assert {type(item) for item in plugin.parse(PAYLOAD, {})} == {host.ImportedSession, host.ImportFailure}


def test_both_kinds_of_record_hold_the_same_content(plugin):
    output = subprocess.check_output([sys.executable, "-S", "-E", "-c", WITHOUT_KITARU], input=PAYLOAD, cwd=ROOT)
    ours = [json.loads(line) for line in output.splitlines()]
    assert len(ours) > len(FIXTURES)
    assert ours == dumps(plugin.parse(PAYLOAD, HISTORY_ONLY | REATTACH))
