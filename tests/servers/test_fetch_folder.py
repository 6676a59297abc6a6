"""`fetch --out DIR`: a folder that asks only for what it lacks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import importer
from builders import ROOT, at, resumption, span, trace
from mastra_stub import MastraStub, refusal

DAY = 86_400
SUSPENDED = span("root", output={"status": "suspended"})


def run_at(name, start, **fields):
    return trace(name, span("root", start=start, end=start, **fields))


@pytest.fixture
def sync(cli, stub):
    """Fetch into the folder `parts`, by default from `at(0)` on. `stub.requests` then holds that run's alone."""

    def run(*flags):
        stub.requests.clear()
        selection = [] if {"--since", "--trace-id"} & set(flags) else ["--since", at(0)]
        return cli("fetch", "--out", "parts", *selection, *flags)

    return run


def parts():
    """List the trace ids in each part."""
    paths = sorted(Path("parts").glob("part-*.jsonl"))
    return [[json.loads(line)["traceId"] for line in path.read_bytes().splitlines()] for path in paths]


@contextmanager
def fetch_in_progress(stub, stuck_at, *flags):
    """Start a fetch in another process, hold it at its request for one trace, and kill it in the end."""
    is_stuck, is_over = threading.Event(), threading.Event()
    stub.when(f"/traces/{stuck_at}", lambda: (is_stuck.set(), is_over.wait(60)))
    command = [sys.executable, "-I", "-S", ROOT / "importer.py", "fetch", "--out", "parts", "--since", at(0), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert is_stuck.wait(60)
            yield process
        finally:
            process.kill()
            is_over.set()


def test_a_folder_gets_parts_as_split_writes_them_and_their_names_are_printed(cli, sync, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abcde"))
    assert sync("--max-traces", 2) == (0, "".join(f"parts/part-000{number}.jsonl\n" for number in "123"), "")
    Path("file").write_text(cli("fetch", "--since", at(0))[1])
    for path in map(Path, cli("split", "file", "--out", "split", "--max-traces", 2)[1].split()):
        assert path.read_bytes() == Path("parts", path.name).read_bytes()
    assert parts() == [["a", "b"], ["c", "d"], ["e"]]


def test_a_part_keeps_within_its_size(sync, stub):
    stub.hold(run_at(name, 0, input="x" * 400_000) for name in "abc")
    sync("--max-mib", 1)
    assert parts() == [["a", "b"], ["c"]]


def test_a_trace_that_kitaru_could_not_take_is_named_and_not_written(sync, stub, monkeypatch):
    monkeypatch.setattr(importer, "_UPLOAD_LIMIT_BYTES", 2**20)
    stub.hold([run_at("huge", 0, input="x" * 2**20), run_at("b", 1)])
    status, _, errors = sync("--max-mib", 1)
    assert (status, parts()) == (1, [["b"]])
    assert errors.startswith("error: trace 'huge': it is larger than")


def test_a_later_run_fetches_only_what_the_folder_lacks_and_changes_no_part(sync, stub):
    stub.hold([run_at("a", 1), run_at("c", 3)])
    sync()
    first = Path("parts/part-0001.jsonl")
    before = first.read_bytes(), first.stat().st_mtime_ns
    assert (sync(), stub.fetched()) == ((0, "", ""), [])
    stub.put(run_at("stored late", 2), run_at("a", 1, output="changed"))
    assert (sync(), stub.fetched()) == ((0, "parts/part-0002.jsonl\n", ""), ["stored late"])
    assert (sync("--trace-id", "a"), stub.fetched()) == ((0, "", ""), [])
    assert (first.read_bytes(), first.stat().st_mtime_ns) == before


def test_a_run_does_not_decode_the_parts_that_it_has(sync, stub):
    stub.hold([trace("a")])
    sync()
    Path("parts/part-0001.jsonl").write_text("not JSON")
    assert (sync(), stub.fetched()) == ((0, "", ""), [])


def test_only_its_owner_can_read_the_folder(sync, stub):
    stub.hold([trace("a")])
    umask = os.umask(0)
    try:
        sync()
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in [Path("parts"), *Path("parts").rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_part_that_cannot_be_written_in_full_does_not_appear_and_is_fetched_again(sync, stub):
    stub.hold([run_at("a", 0), run_at("b", 1, input="x" * 100_000)])
    command = [sys.executable, "-I", "-S", ROOT / "importer.py", "fetch", "--out", "parts", "--since", at(0)]
    done = subprocess.run(["sh", "-c", 'ulimit -f 20 && exec "$@"', "sh", *command], capture_output=True, check=False)
    assert (done.returncode, done.stdout, parts()) == (2, b"", [])
    assert done.stderr.startswith(b"error: cannot write")
    assert (sync()[0], parts()) == (0, [["a", "b"]])


def test_a_backfill_that_is_killed_goes_on_where_its_parts_end(sync, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abcdefg"))
    with fetch_in_progress(stub, "f", "--max-traces", "2", "--concurrency", "1") as process:
        assert [process.stdout.readline() for _ in "12"] == ["parts/part-0001.jsonl\n", "parts/part-0002.jsonl\n"]
    assert process.returncode == -signal.SIGKILL
    assert sync("--since", at(3)) == (0, "parts/part-0003.jsonl\n", "")
    assert sorted(stub.fetched()) == ["e", "f", "g"]
    assert parts() == [["a", "b"], ["c", "d"], ["e", "f", "g"]]


@pytest.mark.parametrize("written", [[], ["a"]], ids=["before any part", "after a part"])
def test_what_a_killed_run_left_out_is_fetched_or_named_by_a_run_with_a_later_window(sync, stub, written):
    waits = trace("waits", span("root", start=1, end=None))
    stub.hold([*(run_at(name, 0) for name in written), waits, run_at("stuck", 2)])
    with fetch_in_progress(stub, "stuck", "--max-traces", "1", "--concurrency", "1") as process:
        assert process.stderr.readline().startswith("waiting: trace 'waits'")
    errors = sync("--since", at(2))[2]
    assert "waiting: trace 'waits'" in errors or errors.split()[-1] in (at(0), at(1))


def test_a_tie_that_a_killed_run_could_not_list_is_named_by_that_run_or_the_next(sync, stub):
    stub.hold([*(run_at(f"s{n}", 1, kind="scorer_run") for n in range(110)), run_at("a", 2), run_at("stuck", 3)])
    stub.unlisted = {"s30"}
    with fetch_in_progress(stub, "stuck", "--max-traces", "1", "--concurrency", "1") as process:
        process.stdout.readline()
        process.kill()
        errors = process.stderr.read()
    assert at(1) in errors + sync("--since", at(2))[2]


def test_a_second_run_at_the_same_time_is_refused(sync, stub):
    stub.hold([trace("a")])
    with fetch_in_progress(stub, "a"):
        status, output, errors = sync()
        assert (status, output, stub.requests) == (2, "", [])
        assert "another fetch" in errors


def test_an_interrupt_ends_a_fetch_at_once_and_without_a_traceback(sync, stub):
    stub.hold([trace("a")])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A child would inherit an ignored signal.
    try:
        with fetch_in_progress(stub, "a") as process:
            process.send_signal(signal.SIGINT)
            assert (process.wait(20), process.stderr.read()) == (-signal.SIGINT, "")
    finally:
        signal.signal(signal.SIGINT, handler)


def test_an_early_end_keeps_what_has_arrived_and_the_next_run_goes_on(sync, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abc"))
    stub.script("/traces/b", refusal(401))
    assert sync("--concurrency", 1)[:2] == (1, "parts/part-0001.jsonl\n")
    assert (sync()[0], parts()) == (0, [["a"], ["b", "c"]])


def test_a_run_that_waits_for_approval_arrives_on_a_later_night_whatever_the_window(sync, stub, clock):
    stub.hold([trace("t", SUSPENDED)])
    for _ in range(2):
        status, output, errors = sync("--since", "1d")
        assert (status, output, errors.split(";")[0]) == (0, "", "waiting: trace 't' is suspended")
        clock.sleep(DAY - 3600)
    stub.hold([trace("t", SUSPENDED, resumption("approved", "root"))])
    assert sync("--since", "1d") == (0, "parts/part-0001.jsonl\n", "")
    assert "approved" in Path("parts/part-0001.jsonl").read_text()
    assert (sync("--since", "1d"), stub.fetched()) == ((0, "", ""), [])


def test_a_remembered_trace_that_is_also_in_the_window_is_asked_for_and_written_once(sync, stub):
    stub.hold([trace("t", SUSPENDED)])
    sync()
    stub.hold([trace("t")])
    assert (sync()[0], stub.fetched(), parts()) == (0, ["t"], [["t"]])


@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("selection", [["--since", "1m"], ["--trace-id", "b"]])
def test_a_failed_trace_is_tried_again_whatever_the_selection(sync, stub, status, selection):
    stub.hold([trace("a"), trace("b")])
    stub.script("/traces/a", refusal(status))
    assert sync()[0] == 1
    assert (sync(*selection)[0], parts()) == (0, [["b"], ["a"]])


def test_a_remembered_trace_outlasts_a_night_on_which_it_fails(sync, stub):
    stub.hold([trace("t", SUSPENDED)])
    sync()
    stub.hold([trace("t")])
    for answer in (refusal(400), refusal(401)):
        stub.script("/traces/t", answer)
        assert sync("--since", "5m")[0] != 0
    assert (sync("--since", "5m")[0], parts()) == (0, [["t"]])


def test_a_remembered_trace_that_mastra_no_longer_has_is_named_a_last_time(sync, stub):
    stub.hold([trace("t", SUSPENDED), trace("other")])
    sync()
    stub.delete("t")
    status, _, errors = sync()
    assert status == 1
    assert errors.startswith("error: trace 't': Mastra no longer has it")
    assert (sync(), stub.fetched()) == ((0, "", ""), [])


def test_a_trace_that_has_been_quiet_for_thirty_days_is_written_as_it_is(sync, stub, clock):
    stub.hold([trace("t", SUSPENDED)])
    clock.seconds = 100 + 30 * DAY - 1
    assert (sync()[0], parts()) == (0, [])
    clock.sleep(1)
    assert (sync("--since", "1d"), parts()) == ((0, "parts/part-0001.jsonl\n", ""), [["t"]])


def test_a_failed_request_does_not_let_in_the_trace_of_another_agent(sync, stub):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root", entityId="support"), span("nested", "root", entityId="helper"))])
    stub.script("/traces/t", refusal(400))
    sync("--agent", "helper")
    assert (sync("--agent", "helper")[0], parts()) == (0, [])
    assert (sync("--agent", "helper", "--since", "5m")[0], stub.fetched()) == (0, [])


def test_a_failed_request_for_a_nested_run_does_not_cost_the_root_that_started_with_it(sync, stub):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("nested", "root"), span("root", "tracer"))])
    stub.script("/traces/t", refusal(400))
    sync("--concurrency", 1)
    sync("--since", "5m")
    assert parts() == [["t"]]


def test_a_run_that_turned_out_to_be_nested_is_not_asked_for_on_later_nights(sync, stub):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root", entityId="support"), span("nested", "root", entityId="helper"))])
    sync("--agent", "helper")
    assert (sync("--agent", "helper")[0], stub.fetched(), parts()) == (0, [], [])


def test_a_nested_run_that_is_stored_before_its_root_does_not_keep_the_root_out(sync, stub):
    stub.routes = {"branches"}
    early = span("nested", "root", start=1, entityId="helper", rootEntityType="agent", rootEntityId="support")
    stub.hold([trace("t", early)])
    assert (sync()[0], parts()) == (0, [])
    stub.hold([trace("t", early, span("root", entityType="agent", entityId="support"))])
    assert (sync()[0], parts()) == (0, [["t"]])


def test_remembered_traces_that_keep_failing_do_not_block_the_folder(sync, stub):
    stub.hold(trace(f"bad{number}", SUSPENDED) for number in range(22))
    sync()
    stub.put(trace("good"))
    stub.hooks.append(lambda request: refusal(500) if request.path.startswith("/traces/bad") else None)
    assert (sync()[0], parts()) == (1, [["good"]])


@pytest.mark.parametrize("first_answer", [refusal(400), (200, trace("t", span("root", "tracer", end=None)), {})])
def test_a_root_under_an_outside_parent_is_remembered_like_any_other(sync, stub, first_answer):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root", "tracer"), span("nested", "root", start=1))])
    stub.script("/traces/t", first_answer, first_answer)
    sync()
    assert parts() == []
    assert (sync("--since", "5m")[0], parts()) == (0, [["t"]])


@pytest.mark.parametrize(
    "flags",
    [[], ["--agent", "b"], ["--workflow", "a"], ["--agent", "a", "--tag", "x"], ["--agent", "a", "--project-id", "p"]],
)
def test_a_folder_refuses_other_filters(sync, stub, flags):
    sync("--agent", "a")
    status, _, errors = sync(*flags)
    assert (status, stub.requests) == (2, [])
    assert "choose another folder" in errors


@pytest.mark.parametrize("selection", [[], ["--trace-id", "a"]])
def test_a_folder_refuses_another_server(sync, stub, selection):
    sync()
    with MastraStub([trace("a")]) as other:
        assert (sync("--url", other.url, *selection)[0], other.requests) == (2, [])


def test_the_same_server_and_filters_may_be_spelled_differently(sync, stub):
    sync("--tag", "x", "--tag", "y")
    assert sync("--tag", "y", "--tag", "x", "--url", f"{stub.url}/", "--concurrency", 2, "--settle", 1)[0] == 0


def test_trace_ids_fit_any_filters_and_leave_them_as_they_are(sync, stub):
    stub.hold([trace("a"), trace("b")])
    runs = [("--trace-id", "a"), ("--agent", "x"), ("--trace-id", "b"), ("--agent", "x"), ("--agent", "y")]
    assert [sync(*flags)[0] for flags in runs] == [0, 0, 0, 0, 2]


def test_a_mistyped_address_does_not_claim_the_folder(sync, stub):
    assert sync("--prefix", "/typo")[0] == 2
    with MastraStub() as other:
        assert sync("--url", other.url, "--trace-id", "a")[0] == 2
    assert sync()[0] == 0


def test_a_folder_refuses_unfinished_traces(sync, stub):
    status, _, errors = sync("--include-unfinished")
    assert (status, stub.requests) == (2, [])
    assert "--include-unfinished" in errors


def test_a_folder_that_split_wrote_is_taken_over(cli, sync, stub):
    cli("split", "file", "--out", "parts", "--max-traces", 1, file=[{"data": trace("a")}, trace("é")])
    stub.hold([trace("a"), trace("é"), trace("c")])
    assert (sync(), stub.fetched()) == ((0, "parts/part-0003.jsonl\n", ""), ["c"])
    Path("parts/part-0001.jsonl").write_text("decoded once, and never again")
    assert sync() == (0, "", "")


def test_a_folder_that_version_0_1_wrote_is_taken_over(sync, stub):
    """Its `split` kept no notes, wrote each copy of a trace with tabs for line breaks, and could be cut off."""
    lines = [json.dumps(trace(name), indent=1).replace("\n", "\t") for name in "aab"]
    Path("parts").mkdir()
    Path("parts/part-0001.jsonl").write_text("\n".join(lines)[:-20])
    stub.hold([trace("a"), trace("b")])
    assert (sync(), stub.fetched()) == ((0, "parts/part-0002.jsonl\n", ""), ["b"])


def test_a_folder_that_has_lost_its_notes_fetches_nothing_twice(sync, stub):
    stub.hold([trace("a")])
    sync()
    shutil.rmtree("parts/.fetch")
    assert (sync(), stub.fetched()) == ((0, "", ""), [])


def test_a_removed_part_is_fetched_again_under_a_new_number(sync, stub):
    stub.hold([trace("a")])
    sync()
    Path("parts/part-0001.jsonl").unlink()
    assert sync()[1] == "parts/part-0002.jsonl\n"


def test_a_new_part_never_takes_the_number_of_an_old_mark(sync, stub):
    Path("parts").mkdir()
    Path("parts/part-9999.jsonl.done").touch()
    stub.hold([trace("a")])
    assert sync()[1] == "parts/part-10000.jsonl\n"
    assert sync()[1] == ""


@pytest.mark.parametrize("content", ["", "[]", '{"pending": 1}'])
def test_damaged_notes_are_refused_rather_than_forgotten(sync, stub, content):
    sync()
    Path("parts/.fetch/state.json").write_text(content)
    status, _, errors = sync()
    assert status == 2
    assert "state.json is damaged" in errors


def test_the_notes_do_not_grow_with_what_no_longer_matters(sync, stub):
    stub.routes = {"branches"}
    elsewhere = trace("elsewhere", span("root"), span("nested", "root", entityId="a"))
    stub.hold([elsewhere, trace("approved", SUSPENDED | {"entityId": "a"})])
    sync("--agent", "a")
    stub.put(run_at("approved", 0, entityId="a"))
    sync("--agent", "a", "--since", at(1))
    notes = Path("parts/.fetch/state.json").read_text()
    assert (parts(), "elsewhere" in notes, "approved" in notes) == ([["approved"]], False, False)


def test_a_tie_that_has_been_named_leaves_no_gap(sync, stub):
    stub.hold([*(run_at(f"s{n}", 1, kind="scorer_run") for n in range(110)), run_at("a", 2)])
    stub.unlisted = {"s30"}
    assert sync()[0] == 1
    assert sync("--since", at(2)) == (0, "", "")


def test_a_gap_between_windows_is_named_until_a_run_covers_it(sync, stub):
    stub.hold([run_at("a", 0), run_at("in the gap", 150)])
    sync("--until", at(100))
    for _ in range(2):
        status, _, errors = sync("--since", at(200))
        assert (status, errors[:8]) == (0, "warning:")
        assert errors.endswith(f"--since {at(100)}\n")
    assert sync("--since", at(100)) == (0, "parts/part-0002.jsonl\n", "")
    assert sync("--since", at(200)) == (0, "", "")


def test_an_older_window_or_a_trace_id_opens_no_gap(sync, stub):
    stub.hold([trace("a"), trace("b")])
    runs = [("--until", at(500)), ("--until", at(100)), ("--trace-id", "b"), ("--since", at(500))]
    assert [sync(*flags)[2] for flags in runs] == [""] * 4


def test_a_run_that_ended_early_has_covered_only_what_it_delivered(sync, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abc"))
    stub.script("/traces/b", refusal(401))
    sync("--concurrency", 1)
    assert sync("--since", at(2))[2].endswith(f"--since {at(1)}\n")


def test_windows_that_merely_touch_leave_a_gap_as_the_last_runs_were_not_stored_yet(sync, stub, clock):
    stub.hold([trace("a")])
    sync("--since", "1d")
    clock.sleep(DAY)
    assert sync("--since", "1d")[2].startswith("warning:")
