import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import importer
from builders import DEMO, HISTORY_ONLY, ROOT, dumps, run_import, span, trace

SCRIPT = [sys.executable, "-I", "-S", str(ROOT / "importer.py")]


def readme_block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]


def test_the_readmes_first_command_prints_what_the_readme_shows():
    arguments = readme_block("sh").split()[2:]
    output = subprocess.check_output([*SCRIPT, *arguments], cwd=ROOT, text=True, env=os.environ | {"COLUMNS": "120"})
    times = re.compile(
        r"\d{4}-\d\d-\d\d \d\d:\d\d  \w{32}"
    )  # With the ids, which change when the fixtures are recorded.
    assert times.sub("", output) == times.sub("", readme_block("text"))


def test_the_readmes_python_example_runs():
    output = subprocess.check_output([sys.executable, "-c", readme_block("python")], cwd=ROOT, text=True)
    assert [line.split()[1] for line in output.splitlines()] == ["completed", "completed"]


def test_the_file_runs_alone_with_nothing_installed_and_reads_standard_input(tmp_path):
    shutil.copy(ROOT / "importer.py", tmp_path)
    command = [*SCRIPT[:-1], "importer.py", "convert", "--replay-context", "history-only", "-"]
    output = subprocess.check_output(command, cwd=tmp_path, input=DEMO.read_bytes())
    assert [json.loads(line) for line in output.splitlines()] == dumps(run_import(DEMO.read_bytes(), HISTORY_ONLY)[0])


@pytest.mark.parametrize("command", ["show", "convert"])
def test_the_exit_status_tells_all_from_some_from_nothing(cli, command):
    files = {"good": trace("a"), "bad": trace("b", span("root", "root")), "wrong": {"resourceSpans": []}}
    assert cli(command, "good", **files)[::2] == (0, "")
    status, _, errors = cli(command, "absent", "bad", "wrong", "good")
    assert status == 1
    assert [line.split(": ")[1] for line in errors.splitlines()] == ["absent", "bad", "wrong"]
    assert cli(command, "bad")[:2] == cli(command, "good", "--source-namespace", " ")[:2] == (2, "")


@pytest.mark.parametrize("command", [["show", "--tree"], ["convert"]])
def test_trace_text_never_acts_on_the_terminal(cli, command):
    text = "a\x1b[2J\r\x9b\u202e\0"
    traces = [trace(text, span(text, error={"message": text})), trace(f"bad{text}", span(text, text))]
    _, output, errors = cli(*command, "file", file=traces)
    assert "[2J" in output
    assert "[2J" in errors
    assert (output + errors).replace("\n", "").isprintable()


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*SCRIPT, "convert", DEMO], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(("closed", "status"), [(">&-", 2), ("2>&-", 0)])
def test_a_closed_stream_gives_no_traceback(closed, status):
    command = ["sh", "-c", f'"$@" {closed}', "sh", *SCRIPT, "show", DEMO]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.startswith("error: standard output is closed")) == (status, bool(status))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(cli, monkeypatch, terminal):
    monkeypatch.setattr(importer, "_PROGRESS_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert ("2 done" in cli("show", DEMO)[2]) == terminal


def split_ids(paths):
    return [[json.loads(line)["traceId"] for line in Path(path).read_bytes().splitlines()] for path in paths.split()]


def test_split_keeps_all_copies_of_a_trace_in_one_part(cli):
    traces = [trace("a"), trace("b"), None, trace("c"), trace("a", span("differs"))]
    status, output, errors = cli("split", "file", "--out", "parts", "--max-traces", 2, file=traces)
    assert (status, split_ids(output)) == (1, [["a", "a", "b"], ["c"]])
    assert "item 3" in errors


def test_split_bounds_the_bytes_of_a_part(cli):
    traces = [
        trace(name, span("root", input="x" * size)) for name, size in zip("abcd", [400_000] * 3 + [2**21], strict=True)
    ]
    assert split_ids(cli("split", "file", "--out", "parts", "--max-mib", 1, file=traces)[1]) == [
        ["a", "b"],
        ["c"],
        ["d"],
    ]


def test_split_names_a_trace_that_kitaru_cannot_take_and_keeps_the_rest(cli, monkeypatch):
    monkeypatch.setattr(importer, "_UPLOAD_LIMIT_BYTES", 2**20)
    traces = [trace("a"), trace("huge", span("root", input="x" * 2**20)), trace("c")]
    status, output, errors = cli("split", "file", "--out", "parts", "--max-mib", 1, file=traces)
    assert (status, split_ids(output)) == (1, [["a", "c"]])
    assert "trace 'huge': it is larger than" in errors


def test_convert_takes_a_folder_of_parts_and_passes_over_what_lies_beside_them(cli, tmp_path):
    cli("split", DEMO, "--out", "parts", "--max-traces", 1)
    (tmp_path / "parts" / "part-0001.jsonl.done").write_text("{}")
    assert cli("convert", "parts") == cli("convert", DEMO)
    assert "holds no part" in cli("convert", ".")[2]


def test_split_changes_no_session_and_overwrites_nothing(cli, tmp_path):
    assert cli("split", DEMO, "--out", "parts")[0] == 0
    part = (tmp_path / "parts" / "part-0001.jsonl").read_bytes()
    assert dumps(run_import(part)[0]) == dumps(run_import(DEMO.read_bytes())[0])
    status, _, errors = cli("split", "other", "--out", "parts", other=trace("a"))
    assert (status, (tmp_path / "parts" / "part-0001.jsonl").read_bytes()) == (2, part)
    assert "already holds parts" in errors


def test_an_older_python_gets_one_sentence():
    ast.parse((ROOT / "importer.py").read_bytes(), feature_version=(3, 9))
    pretend = "import runpy, sys; sys.version_info = (3, 10, 13); runpy.run_path('importer.py', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", pretend], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Python 3.11 or later" in done.stderr
