"""What a folder remembers between runs, and what it says when that has holes."""

import json
import shutil
from pathlib import Path

import pytest

from builders import at, span, trace
from fetch_builders import DAY, SUSPENDED, parts, run_at
from mastra_stub import refusal


def test_a_folder_that_split_wrote_is_taken_over(cli, fill, stub):
    cli("split", "file", "--out", "parts", "--max-traces", 1, file=[{"data": trace("a")}, trace("é")])
    stub.hold([trace("a"), trace("é"), trace("c")])
    assert (fill(), stub.fetched()) == ((0, "parts/part-0003.jsonl\n", ""), ["c"])
    Path("parts/part-0001.jsonl").write_text("decoded once, and never again")
    assert fill() == (0, "", "")


def test_a_folder_that_version_0_1_wrote_is_taken_over(fill, stub):
    """Its `split` kept no notes, wrote each copy of a trace with tabs for line breaks, and could be cut off."""
    lines = [json.dumps(trace(name), indent=1).replace("\n", "\t") for name in "aab"]
    Path("parts").mkdir()
    Path("parts/part-0001.jsonl").write_text("\n".join(lines)[:-20])
    stub.hold([trace("a"), trace("b")])
    assert (fill(), stub.fetched()) == ((0, "parts/part-0002.jsonl\n", ""), ["b"])


def test_a_folder_that_has_lost_its_notes_fetches_nothing_twice(fill, stub):
    stub.hold([trace("a")])
    fill()
    shutil.rmtree("parts/.fetch")
    assert (fill(), stub.fetched()) == ((0, "", ""), [])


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
