"""`fetch --out DIR`: a folder that asks only for what it lacks."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import importer
from builders import ROOT, at, resumption, span, trace
from fetch_builders import DAY, SUSPENDED, parts, run_at, scramble
from loopback import Answer
from mastra_stub import MastraStub, no_such_trace, refusal

FETCH = [sys.executable, "-I", "-S", ROOT / "importer.py", "fetch", "--out", "parts", "--since", at(0)]
LASTING_REFUSAL = [refusal(400)] * 2  # A single one may be a proxy's, and is tried again.


@contextmanager
def fetch_in_progress(stub, stuck_at, *flags):
    """Start a fetch in another process, hold it at its request for one trace, and kill it in the end."""
    is_stuck, is_over = threading.Event(), threading.Event()
    stub.when(f"/traces/{stuck_at}", lambda: (is_stuck.set(), is_over.wait(60)))
    with subprocess.Popen([*FETCH, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert is_stuck.wait(60)
            yield process
        finally:
            process.kill()
            is_over.set()


def test_a_folder_gets_parts_as_split_writes_them_and_their_names_are_printed(cli, fill, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abcde"))
    assert fill("--max-traces", 2) == (0, "".join(f"parts/part-000{number}.jsonl\n" for number in "123"), "")
    Path("file").write_text(cli("fetch", "--since", at(0))[1])
    for path in map(Path, cli("split", "file", "--out", "split", "--max-traces", 2)[1].split()):
        assert path.read_bytes() == Path("parts", path.name).read_bytes()
    assert parts() == [["a", "b"], ["c", "d"], ["e"]]


def test_a_part_keeps_within_its_size(fill, stub):
    stub.hold(run_at(name, 0, input="x" * 400_000) for name in "abc")
    fill("--max-mib", 1)
    assert parts() == [["a", "b"], ["c"]]


def test_a_trace_that_kitaru_could_not_take_is_named_and_not_written(fill, stub, monkeypatch):
    monkeypatch.setattr(importer, "_UPLOAD_LIMIT_BYTES", 2**20)
    stub.hold([run_at("huge", 0, input="x" * 2**20), run_at("b", 1)])
    status, _, errors = fill("--max-mib", 1)
    assert (status, parts()) == (1, [["b"]])
    assert errors.startswith("error: trace 'huge': it is larger than")


def test_a_later_run_fetches_only_what_the_folder_lacks_and_changes_no_part(fill, stub):
    stub.hold([run_at("a", 1), run_at("c", 3)])
    fill()
    first = Path("parts/part-0001.jsonl")
    before = first.read_bytes(), first.stat().st_mtime_ns
    assert (fill(), stub.fetched()) == ((0, "", ""), [])
    stub.put(run_at("stored late", 2), run_at("a", 1, output="changed"))
    assert (fill(), stub.fetched()) == ((0, "parts/part-0002.jsonl\n", ""), ["stored late"])
    assert (fill("--trace-id", "a"), stub.fetched()) == ((0, "", ""), [])
    assert (first.read_bytes(), first.stat().st_mtime_ns) == before


def test_a_run_does_not_decode_the_parts_that_it_has(fill, stub):
    stub.hold([trace("a")])
    fill()
    scramble("parts/part-0001.jsonl")
    assert (fill(), stub.fetched()) == ((0, "", ""), [])


def test_only_its_owner_can_read_the_folder(fill, stub):
    stub.hold([trace("a")])
    umask = os.umask(0)
    try:
        fill()
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in [Path("parts"), *Path("parts").rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_part_that_cannot_be_written_in_full_does_not_appear_and_is_fetched_again(fill, stub):
    stub.hold([run_at("a", 0), run_at("b", 1, input="x" * 100_000)])
    done = subprocess.run(["sh", "-c", 'ulimit -f 20 && exec "$@"', "sh", *FETCH], capture_output=True, check=False)
    assert (done.returncode, done.stdout, parts()) == (2, b"", [])
    assert done.stderr.startswith(b"error: cannot write")
    assert (fill()[0], parts()) == (0, [["a", "b"]])


def test_a_backfill_that_is_killed_goes_on_where_its_parts_end(fill, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abcdefg"))
    with fetch_in_progress(stub, "f", "--max-traces", "2", "--concurrency", "1") as process:
        assert [process.stdout.readline() for _ in "12"] == ["parts/part-0001.jsonl\n", "parts/part-0002.jsonl\n"]
    assert process.returncode == -signal.SIGKILL
    assert fill("--since", at(3)) == (0, "parts/part-0003.jsonl\n", "")
    assert sorted(stub.fetched()) == ["e", "f", "g"]
    assert parts() == [["a", "b"], ["c", "d"], ["e", "f", "g"]]


@pytest.mark.parametrize("written", [[], ["a"]], ids=["before any part", "after a part"])
def test_what_a_killed_run_left_out_is_fetched_or_named_by_a_run_with_a_later_window(fill, stub, written):
    waits = trace("waits", span("root", start=1, end=None))
    stub.hold([*(run_at(name, 0) for name in written), waits, run_at("stuck", 2)])
    with fetch_in_progress(stub, "stuck", "--max-traces", "1", "--concurrency", "1") as process:
        assert process.stderr.readline().startswith("waiting: trace 'waits'")
    errors = fill("--since", at(2))[2]
    assert "waiting: trace 'waits'" in errors or errors.split()[-1] in (at(0), at(1))


def test_a_tie_that_a_killed_run_could_not_list_is_named_by_that_run_or_the_next(fill, stub):
    stub.hold([*(run_at(f"s{n}", 1, kind="scorer_run") for n in range(110)), run_at("a", 2), run_at("stuck", 3)])
    stub.unlisted = {"s30"}
    with fetch_in_progress(stub, "stuck", "--max-traces", "1", "--concurrency", "1") as process:
        process.stdout.readline()
        process.kill()
        errors = process.stderr.read()
    assert at(1) in errors + fill("--since", at(2))[2]


def test_a_second_run_at_the_same_time_is_refused(fill, stub):
    stub.hold([trace("a")])
    with fetch_in_progress(stub, "a"):
        status, output, errors = fill()
        assert (status, output, stub.requests) == (2, "", [])
        assert "another fetch" in errors


def test_an_interrupt_ends_a_fetch_at_once_and_without_a_traceback(fill, stub):
    stub.hold([trace("a")])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A child would inherit an ignored signal.
    try:
        with fetch_in_progress(stub, "a") as process:
            process.send_signal(signal.SIGINT)
            assert (process.wait(20), process.stderr.read()) == (-signal.SIGINT, "")
    finally:
        signal.signal(signal.SIGINT, handler)


def test_an_early_end_keeps_what_has_arrived_and_the_next_run_goes_on(fill, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abc"))
    stub.script("/traces/b", refusal(401))
    assert fill("--concurrency", 1)[:2] == (1, "parts/part-0001.jsonl\n")
    assert (fill()[0], parts()) == (0, [["a"], ["b", "c"]])


def test_a_run_that_waits_for_approval_arrives_on_a_later_night_whatever_the_window(fill, stub, clock):
    stub.hold([trace("t", SUSPENDED)])
    for _ in range(2):
        status, output, errors = fill("--since", "1d")
        assert (status, output, errors.split(";")[0]) == (0, "", "waiting: trace 't' is suspended")
        clock.sleep(DAY - 3600)
    stub.hold([trace("t", SUSPENDED, resumption("approved", "root"))])
    assert fill("--since", "1d") == (0, "parts/part-0001.jsonl\n", "")
    assert "approved" in Path("parts/part-0001.jsonl").read_text()
    assert (fill("--since", "1d"), stub.fetched()) == ((0, "", ""), [])


def test_a_remembered_trace_that_is_also_in_the_window_is_asked_for_and_written_once(fill, stub):
    stub.hold([trace("t", SUSPENDED)])
    fill()
    stub.hold([trace("t")])
    assert (fill()[0], stub.fetched(), parts()) == (0, ["t"], [["t"]])


@pytest.mark.parametrize("answers", [LASTING_REFUSAL, [no_such_trace("a")]], ids=["400", "404"])
@pytest.mark.parametrize("selection", [["--since", "1m"], ["--trace-id", "b"]])
def test_a_failed_trace_is_tried_again_whatever_the_selection(fill, stub, answers, selection):
    stub.hold([trace("a"), trace("b")])
    stub.script("/traces/a", *answers)
    assert fill()[0] == 1
    assert (fill(*selection)[0], parts()) == (0, [["b"], ["a"]])


def test_a_remembered_trace_outlasts_a_night_on_which_it_fails(fill, stub):
    stub.hold([trace("t", SUSPENDED)])
    fill()
    stub.hold([trace("t")])
    for answers in (LASTING_REFUSAL, [refusal(401)]):
        stub.script("/traces/t", *answers)
        assert fill("--since", "5m")[0] != 0
    assert (fill("--since", "5m")[0], parts()) == (0, [["t"]])


def test_a_remembered_trace_that_mastra_no_longer_has_is_named_a_last_time(fill, stub):
    stub.hold([trace("t", SUSPENDED), trace("other")])
    fill()
    stub.delete("t")
    status, _, errors = fill()
    assert status == 1
    assert errors.startswith("error: trace 't': Mastra no longer has it")
    assert (fill(), stub.fetched()) == ((0, "", ""), [])


@pytest.mark.parametrize(
    "body", [{"error": "Not Found"}, {"code": 404, "message": "Not found"}, {"error": "No route for /traces/t"}]
)
def test_a_gateways_404_does_not_make_a_folder_forget_a_waiting_trace(fill, stub, body):
    stub.hold([trace("t", SUSPENDED)])
    fill()
    stub.hold([trace("t")])
    stub.always("/traces/t", Answer(404, body))
    assert fill("--since", "5m")[0] == 1
    stub.hooks.clear()
    assert (fill("--since", "5m")[0], parts()) == (0, [["t"]])


def test_a_reader_that_has_seen_enough_of_both_streams_does_not_end_a_fetch(fill, stub):
    stub.hold([trace("waits", SUSPENDED), run_at("a", 1), trace("too", SUSPENDED), run_at("b", 2), run_at("c", 3)])
    reader, writer = os.pipe()
    os.close(reader)
    status = subprocess.call([*FETCH, "--max-traces", "1"], stdout=writer, stderr=writer)
    os.close(writer)
    assert (status, parts()) == (0, [["a"], ["b"], ["c"]])


def test_a_trace_that_has_been_quiet_for_thirty_days_is_written_as_it_is(fill, stub, clock):
    stub.hold([trace("t", SUSPENDED)])
    clock.seconds = 100 + 30 * DAY - 1
    assert (fill()[0], parts()) == (0, [])
    clock.sleep(1)
    assert (fill("--since", "1d"), parts()) == ((0, "parts/part-0001.jsonl\n", ""), [["t"]])


def test_a_server_clock_that_jumps_ahead_does_not_make_a_waiting_trace_look_abandoned(fill, stub, clock):
    stub.hold([trace("t", SUSPENDED)])
    stub.now = lambda: clock.time() + 365 * DAY
    assert (fill()[0], parts()) == (0, [])


def test_a_failed_request_does_not_let_in_the_trace_of_another_agent(fill, stub):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root", entityId="support"), span("nested", "root", entityId="helper"))])
    stub.script("/traces/t", *LASTING_REFUSAL)
    fill("--agent", "helper")
    assert (fill("--agent", "helper")[0], parts()) == (0, [])
    assert (fill("--agent", "helper", "--since", "5m")[0], stub.fetched()) == (0, [])


def test_a_failed_request_for_a_nested_run_does_not_cost_the_root_that_started_with_it(fill, stub):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("nested", "root"), span("root", "tracer"))])
    stub.script("/traces/t", *LASTING_REFUSAL)
    fill("--concurrency", 1)
    fill("--since", "5m")
    assert parts() == [["t"]]


def test_a_run_that_turned_out_to_be_nested_is_not_asked_for_on_later_nights(fill, stub):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root", entityId="support"), span("nested", "root", entityId="helper"))])
    fill("--agent", "helper")
    assert (fill("--agent", "helper")[0], stub.fetched(), parts()) == (0, [], [])


def test_a_nested_run_that_is_stored_before_its_root_does_not_keep_the_root_out(fill, stub):
    stub.routes = {"branches"}
    early = span("nested", "root", start=1, entityId="helper", rootEntityType="agent", rootEntityId="support")
    stub.hold([trace("t", early)])
    assert (fill()[0], parts()) == (0, [])
    stub.hold([trace("t", early, span("root", entityType="agent", entityId="support"))])
    assert (fill()[0], parts()) == (0, [["t"]])


def test_remembered_traces_that_keep_failing_do_not_block_the_folder(fill, stub):
    stub.hold(trace(f"bad{number}", SUSPENDED) for number in range(22))
    fill()
    stub.put(trace("good"))
    stub.hooks.append(lambda request: refusal(500) if request.path.startswith("/traces/bad") else None)
    assert (fill()[0], parts()) == (1, [["good"]])


@pytest.mark.parametrize("first_answer", [refusal(400), (200, trace("t", span("root", "tracer", end=None)), {})])
def test_a_root_under_an_outside_parent_is_remembered_like_any_other(fill, stub, first_answer):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root", "tracer"), span("nested", "root", start=1))])
    stub.always("/traces/t", first_answer)
    fill()
    stub.hooks.clear()
    assert parts() == []
    assert (fill("--since", "5m")[0], parts()) == (0, [["t"]])


@pytest.mark.parametrize(
    "flags",
    [[], ["--agent", "b"], ["--workflow", "a"], ["--agent", "a", "--tag", "x"], ["--agent", "a", "--project-id", "p"]],
)
def test_a_folder_refuses_other_filters(fill, stub, flags):
    fill("--agent", "a")
    status, _, errors = fill(*flags)
    assert (status, stub.requests) == (2, [])
    assert "choose another folder" in errors


@pytest.mark.parametrize("selection", [[], ["--trace-id", "a"]])
def test_a_folder_refuses_another_server(fill, stub, selection):
    fill()
    with MastraStub([trace("a")]) as other:
        assert (fill("--url", other.url, *selection)[0], other.requests) == (2, [])


def test_the_same_server_and_filters_may_be_spelled_differently(fill, stub):
    fill("--tag", "x", "--tag", "y")
    assert fill("--tag", "y", "--tag", "x", "--url", f"{stub.url}/", "--concurrency", 2, "--settle", 1)[0] == 0


def test_trace_ids_fit_any_filters_and_leave_them_as_they_are(fill, stub):
    stub.hold([trace("a"), trace("b")])
    runs = [("--trace-id", "a"), ("--agent", "x"), ("--trace-id", "b"), ("--agent", "x"), ("--agent", "y")]
    assert [fill(*flags)[0] for flags in runs] == [0, 0, 0, 0, 2]


def test_a_mistyped_address_does_not_claim_the_folder(fill, stub):
    assert fill("--prefix", "/typo")[0] == 2
    with MastraStub() as other:
        assert fill("--url", other.url, "--trace-id", "a")[0] == 2
    assert fill()[0] == 0


def test_a_folder_refuses_unfinished_traces(fill, stub):
    status, _, errors = fill("--include-unfinished")
    assert (status, stub.requests) == (2, [])
    assert "--include-unfinished" in errors
