"""What a folder remembers between runs, and what it says when that has holes."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from builders import ROOT, at, resumption, span, trace
from fetch_builders import DAY, SUSPENDED, parts, run_at, scramble
from mastra_stub import refusal

RELEASED = ROOT / "fixtures" / "folder-0.2.0"


def test_a_folder_that_split_wrote_is_taken_over(cli, fill, stub):
    cli("split", "file", "--out", "parts", "--max-traces", 1, file=[{"data": trace("a")}, trace("é")])
    stub.hold([trace("a"), trace("é"), trace("c")])
    assert (fill()[:2], stub.fetched()) == ((0, "parts/part-0003.jsonl\n"), ["c"])
    scramble("parts/part-0001.jsonl")
    assert fill() == (0, "", "")


def test_a_folder_that_version_0_1_wrote_is_taken_over(fill, stub):
    """Its `split` kept no notes, wrote each copy of a trace with tabs for line breaks, and could be cut off."""
    lines = [json.dumps(trace(name), indent=1).replace("\n", "\t") for name in "aab"]
    Path("parts").mkdir()
    Path("parts/part-0001.jsonl").write_text("\n".join(lines)[:-20])
    stub.hold([trace("a"), trace("b")])
    assert (fill()[:2], stub.fetched()) == ((0, "parts/part-0002.jsonl\n"), ["b"])
    assert fill() == (0, "", "")


@pytest.fixture
def released(fill, stub, clock):
    """Return a way to go on with the folder that version 0.2.0 wrote of these traces.

    It holds "a", "b" and "c" in two parts. Its notes say that "waits" waits, that "failed" failed, that the run in
    "nested" is no root, and that its one window went from `at(0)` to `at(9940)`.
    """
    ours = {"entityId": "support"}
    stub.routes = {"branches"}
    stub.hold(run_at(name, start, **ours) for start, name in enumerate(["a", "b", "failed", "c"]))
    stub.put(trace("waits", SUSPENDED | ours), trace("nested", span("root"), span("inner", "root", **ours)))
    shutil.copytree(RELEASED, "parts")
    state = Path("parts/.fetch/state.json")
    state.write_text(state.read_text().replace("http://127.0.0.1:4111", stub.url))
    return lambda *flags: fill("--agent", "support", *flags)


def test_a_folder_that_version_0_2_wrote_goes_on_where_it_was(released, stub):
    status, output, errors = released()
    assert (status, output, errors.count("\n")) == (0, "parts/part-0003.jsonl\n", 1)
    assert errors.startswith("waiting: trace 'waits'")
    assert sorted(stub.fetched()) == ["failed", "waits"]

    stub.put(trace("waits", SUSPENDED, resumption("approved", "root")))
    assert released("--since", at(9000)) == (0, "parts/part-0004.jsonl\n", "")
    assert parts() == [["a", "b"], ["c"], ["failed"], ["waits"]]
    for part in RELEASED.glob("part-*"):
        assert Path("parts", part.name).read_bytes() == part.read_bytes()


def test_a_folder_that_version_0_2_wrote_still_knows_its_filters_and_where_its_window_ended(released, fill, clock):
    assert fill("--agent", "sales")[0] == 2
    clock.sleep(DAY)
    assert released("--since", "1h")[2].endswith(f"--since {at(9940)}\n")


def test_a_folder_that_version_0_2_wrote_notices_an_emptied_part(released):
    Path("parts/part-0002.jsonl").write_text("")
    assert "part-0002.jsonl" in released()[2]
    assert sorted(parts()[-1]) == ["c", "failed"]


@pytest.mark.parametrize("lose", [lambda: shutil.rmtree("parts/.fetch"), Path("parts/.fetch/state.json").unlink])
def test_a_folder_that_has_lost_its_notes_says_so_once_and_fetches_nothing_twice(fill, stub, lose):
    stub.hold([trace("a")])
    fill()
    lose()
    status, output, errors = fill()
    assert (status, output, errors[:8], stub.fetched()) == (0, "", "warning:", [])
    assert "notes" in errors
    assert fill() == (0, "", "")


@pytest.mark.parametrize("kept", [0, 200], ids=["emptied", "cut off"])
def test_a_part_whose_size_has_changed_is_named_once_and_its_traces_are_fetched_again(fill, stub, kept):
    stub.hold(run_at(name, start) for start, name in enumerate("abc"))
    fill("--max-traces", 2)
    os.truncate("parts/part-0001.jsonl", kept)
    _, output, errors = fill("--since", "5m")
    assert (output, errors.count("part-0001.jsonl"), sorted(stub.fetched())) == (
        "parts/part-0003.jsonl\n",
        1,
        ["a", "b"],
    )
    assert (fill(), stub.fetched()) == ((0, "", ""), [])


def test_the_traces_of_a_changed_part_outlast_a_run_that_cannot_reach_mastra(fill, stub):
    stub.hold([trace("a")])
    fill()
    Path("parts/part-0001.jsonl").write_text("")
    stub.script("/traces", refusal(401))
    assert fill("--since", "5m")[0] == 2
    assert (fill("--since", "5m")[1], parts()) == ("parts/part-0002.jsonl\n", [[], ["a"]])


def test_a_part_that_is_older_than_the_window_may_be_deleted(fill, stub):
    stub.hold([trace("a")])
    fill()
    Path("parts/part-0001.jsonl").unlink()
    assert (fill("--since", "5m")[:2], stub.fetched()) == ((0, ""), [])


def test_a_removed_part_is_fetched_again_under_a_new_number(fill, stub):
    stub.hold([trace("a")])
    fill()
    Path("parts/part-0001.jsonl").unlink()
    assert fill()[1] == "parts/part-0002.jsonl\n"


def test_a_new_part_never_takes_the_number_of_an_old_mark(fill, stub):
    Path("parts").mkdir()
    Path("parts/part-9999.jsonl.done").touch()
    stub.hold([trace("a")])
    assert fill()[1] == "parts/part-10000.jsonl\n"
    assert fill()[1] == ""


@pytest.mark.parametrize("content", ["", "[]", '{"pending": 1}'])
def test_damaged_notes_are_refused_rather_than_forgotten(fill, stub, content):
    fill()
    Path("parts/.fetch/state.json").write_text(content)
    status, _, errors = fill()
    assert status == 2
    assert "state.json is damaged" in errors


def with_one_value_changed(value, other):
    """Yield a copy for each value at any depth, with `other` in its place."""
    yield other
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for changed in with_one_value_changed(value[key], other):
            copy = value.copy()
            copy[key] = changed
            yield copy


@pytest.mark.parametrize("other", [None, 7, "text", [[]], {"a": {}}], ids=str)
@pytest.mark.parametrize("name", ["state.json", "part-0001.json"])
def test_no_wrong_type_in_the_notes_gives_a_traceback_or_a_trace_twice(released, name, other):
    released()
    shutil.move("parts", "sound")
    for notes in with_one_value_changed(json.loads(Path("sound/.fetch", name).read_bytes()), other):
        shutil.copytree("sound", "parts")
        Path("parts/.fetch", name).write_text(json.dumps(notes))
        status, _, errors = released()
        assert status == 0 or "error: " in errors, notes
        assert len(parts()) == 3 or other == "text" or "part-0001" in errors, notes
        shutil.rmtree("parts")


def test_the_notes_do_not_grow_with_what_no_longer_matters(fill, stub):
    stub.routes = {"branches"}
    elsewhere = trace("elsewhere", span("root"), span("nested", "root", entityId="a"))
    stub.hold([elsewhere, trace("approved", SUSPENDED | {"entityId": "a"})])
    fill("--agent", "a")
    stub.put(run_at("approved", 0, entityId="a"))
    fill("--agent", "a", "--since", at(1))
    notes = Path("parts/.fetch/state.json").read_text()
    assert (parts(), "elsewhere" in notes, "approved" in notes) == ([["approved"]], False, False)


def test_a_tie_that_has_been_named_leaves_no_gap(fill, stub):
    stub.hold([*(run_at(f"s{n}", 1, kind="scorer_run") for n in range(110)), run_at("a", 2)])
    stub.unlisted = {"s30"}
    assert fill()[0] == 1
    assert fill("--since", at(2)) == (0, "", "")


def test_a_gap_between_windows_is_named_until_a_run_covers_it(fill, stub):
    stub.hold([run_at("a", 0), run_at("in the gap", 150)])
    fill("--until", at(100))
    for _ in range(2):
        status, _, errors = fill("--since", at(200))
        assert (status, errors[:8]) == (0, "warning:")
        assert errors.endswith(f"--since {at(100)}\n")
    assert fill("--since", at(100)) == (0, "parts/part-0002.jsonl\n", "")
    assert fill("--since", at(200)) == (0, "", "")


def test_an_older_window_or_a_trace_id_opens_no_gap(fill, stub):
    stub.hold([trace("a"), trace("b")])
    runs = [("--until", at(500)), ("--until", at(100)), ("--trace-id", "b"), ("--since", at(500))]
    assert [fill(*flags)[2] for flags in runs] == [""] * 4


def test_a_run_that_ended_early_has_covered_only_what_it_delivered(fill, stub):
    stub.hold(run_at(name, start) for start, name in enumerate("abc"))
    stub.script("/traces/b", refusal(401))
    fill("--concurrency", 1)
    assert fill("--since", at(2))[2].endswith(f"--since {at(1)}\n")


def test_windows_that_merely_touch_leave_a_gap_as_the_last_runs_were_not_stored_yet(fill, stub, clock):
    stub.hold([trace("a")])
    fill("--since", "1d")
    clock.sleep(DAY)
    assert fill("--since", "1d")[2].startswith("warning:")


def gaps(errors):
    """Return the times that each warning names first."""
    return [tuple(re.findall(r"\d{4}-\S+\dZ", line)[:2]) for line in errors.splitlines() if line[:8] == "warning:"]


@pytest.mark.parametrize("order", list(itertools.permutations([0, 200, 400])), ids=str)
def test_every_gap_is_named_whatever_the_order_of_the_windows(fill, stub, order):
    stub.hold([run_at("a", order[0])])
    *_, last = [fill("--since", at(start), "--until", at(start + 100))[2] for start in order]
    assert gaps(last) == [(at(100), at(200)), (at(300), at(400))]
    assert gaps(fill("--since", at(300), "--until", at(400))[2]) == [(at(100), at(200))]
    assert fill("--since", at(100), "--until", at(200))[2] == ""


def test_a_gap_before_the_first_window_is_named(fill, clock):
    clock.seconds = 30 * DAY
    fill("--since", "5d")
    assert gaps(fill("--since", "20d", "--until", "15d")[2]) == [(at(15 * DAY), at(25 * DAY))]


@pytest.mark.parametrize("since", [at(0), "1d"])
@pytest.mark.parametrize("sound_runs", [0, 1])
def test_one_run_with_a_wrong_server_clock_hides_no_later_gap(fill, stub, clock, since, sound_runs):
    stub.hold([trace("a")])
    fill()
    stub.now = lambda: clock.time() + 365 * DAY
    fill("--since", since)
    stub.now = clock.time
    for _ in range(sound_runs):
        fill()
    clock.sleep(3 * DAY)
    ((start, end),) = gaps(fill("--since", "1d")[2])
    assert (start <= at(10_000), end) == (True, at(10_000 + 2 * DAY))
    assert fill("--since", start) == (0, "", "")
