"""Which traces sync takes, from Mastra or from files, and what it says of them."""

import json
import subprocess
import sys

import pytest

from builders import ROOT, at, resumption, trace
from sync_builders import (
    DAY,
    NOW,
    SUSPENDED,
    chat,
    expected,
    line,
    placement,
    root,
    run,
    score,
    session,
    stored,
    thumb,
    two_roots,
    verdicts,
    worker_imports,
    workflow,
)
from write_faults import writes

LABELS = {"threadId": "t", "userId": "u", "resourceId": "r", "environment": "e", "tags": ["x", "y"]}


@pytest.fixture(params=["Mastra", "a file"])
def sync_these(request, mastra, sync):
    """Sync these traces from each kind of source."""

    def run_on(traces, *flags):
        if request.param == "a file":
            return sync("traces.json", *flags, **{"traces.json": traces})
        mastra.hold(traces)
        return sync(*flags)

    return run_on


def ids_in(kitaru):
    return sorted(each["external_id"] for each in kitaru.sessions.rows)


def test_by_default_everything_that_mastra_holds_is_taken(mastra, kitaru, sync):
    mastra.hold([run("old", start=-3000 * DAY), run("new")])
    assert sync() == (0, line(new=2), "")


@pytest.mark.parametrize(
    ("flags", "taken"),
    [
        (["--since", at(10)], ["flow", "labelled"]),
        (["--until", at(10)], ["billed", "plain"]),
        (["--since", "1d", "--until", at(5)], ["plain"]),
        (["--agent", "billing"], ["billed"]),
        (["--workflow", "invoice"], ["flow"]),
        (["--thread", "t"], ["labelled"]),
        (["--user", "u"], ["labelled"]),
        (["--resource", "r"], ["labelled"]),
        (["--environment", "e"], ["labelled"]),
        (["--tag", "x", "--tag", "y"], ["labelled"]),
        (["--trace-id", "plain", "--trace-id", "flow"], ["flow", "plain"]),
    ],
)
def test_the_selection_is_fetchs(mastra, kitaru, sync, flags, taken):
    mastra.hold(
        [run("plain"), run("billed", "billing", 5), run("labelled", start=10, **LABELS), workflow("flow", start=20)]
    )
    assert sync(*flags).status == 0
    assert ids_in(kitaru) == taken
    assert (sync(*flags).status, writes(kitaru)) == (0, [])


@pytest.mark.parametrize(
    "flags", [["--out", "parts"], ["--max-traces", "1"], ["--max-mib", "1"], ["--include-unfinished"]]
)
def test_the_flags_of_a_folder_and_for_unfinished_runs_are_refused(kitaru, sync, flags):
    with pytest.raises(SystemExit) as refusal:
        sync(*flags)
    assert (refusal.value.code, kitaru.requests) == (2, [])


def test_mastras_side_work_is_left_out(mastra, kitaru, sync):
    mastra.hold([run("a"), run("judge", "tone", spanType="scorer_run"), run("trial", experimentId="e")])
    assert sync() == (0, line(new=1), "")


def test_a_skipped_route_is_never_asked(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    assert sync("--skip", "feedback") == (0, line(new=1), "")
    assert mastra.asked("/feedback") == []
    assert sync("--skip", "feedback") == (0, line(held=1), "")
    assert mastra.asked("/feedback") == []


def test_a_root_that_only_branches_show_arrives_and_is_not_fetched_again(mastra, kitaru, sync):
    mastra.hold([trace("a", root(parent="of an outside tracer"), root("inner", "billing", 1, parent="root"))])
    assert sync() == (0, line(new=1), "")
    assert sync() == (0, line(held=1), "")
    assert mastra.fetched() == []


def test_a_sub_agent_gets_no_session_or_agent_of_its_own(mastra, kitaru, sync):
    mastra.hold([trace("a", root(), root("inner", "billing", 1, parent="root")), run("b", "billing", 5)])
    assert sync("--agent", "billing") == (0, line("billing", new=1), "")
    assert placement(kitaru) == {"billing": ["b"]}


def test_a_fresh_trace_is_taken_once_it_has_settled(mastra, clock, sync):
    mastra.hold([run("a", start=NOW - 115)])
    assert sync() == (0, line(new=1), "")
    assert 45 <= clock.waited < 46


def test_a_selection_without_a_trace_is_no_fault(mastra, kitaru, sync):
    mastra.hold([run("a")])
    status, out, err = sync("--agent", "support", "--since", at(5))
    assert (status, err, writes(kitaru)) == (0, "", [])
    assert out.startswith("no trace matches")


@pytest.mark.parametrize("unfinished", [{"endedAt": None}, SUSPENDED], ids=["running", "suspended"])
def test_a_waiting_trace_is_counted_and_left_out_and_needs_nobody(kitaru, sync_these, unfinished):
    assert sync_these([run("a"), run("b", **unfinished)]) == (0, line(new=1, waiting=1), "")
    assert ids_in(kitaru) == ["a"]


def test_a_waiting_trace_is_counted_under_its_own_agent(sync_these):
    traces = [run("a"), run("b", "billing", **SUSPENDED)]
    assert sync_these(traces) == (0, line("billing", waiting=1) + line(new=1), "")


def test_a_waiting_trace_arrives_once_it_has_finished(kitaru, sync_these):
    sync_these([trace("a", root(**SUSPENDED))])
    approved = trace("a", root(**SUSPENDED), resumption("again", "root", entityId="support"))
    assert sync_these([approved]) == (0, line(new=1), "")
    assert stored(kitaru) == expected([approved])


@pytest.mark.parametrize(("days", "counts"), [(29, {"waiting": 1}), (31, {"new": 1})])
def test_a_waiting_trace_is_taken_as_it_is_once_it_has_been_quiet_for_30_days(sync_these, days, counts):
    assert sync_these([run("a", start=NOW - days * DAY, **SUSPENDED)]) == (0, line(**counts), "")


def test_an_unfinished_session_has_no_evaluations_and_is_never_updated(kitaru, sync_these):
    abandoned = trace("a", root(start=-31 * DAY, input="Refund me.", **SUSPENDED))
    sync_these([abandoned])
    finished = chat("a") | {
        "spans": [*abandoned["spans"], resumption("again", "root", entityId="support", traceId="a")]
    }
    assert sync_these([finished]) == (0, line(held=1), "")
    assert (writes(kitaru), session(kitaru, "a")["status"], verdicts(kitaru, "a")) == ([], "in_progress", [])


def test_files_and_folders_need_no_mastra(stub, kitaru, cli, sync, monkeypatch):
    monkeypatch.delenv("MASTRA_API_URL")
    in_parts, alone = [chat("a"), run("b", "billing")], [two_roots("c")]
    cli("split", "backlog.json", "--out", "parts", "--max-traces", 1, **{"backlog.json": in_parts})
    assert sync("parts", "c.json", **{"c.json": alone}) == (0, line("billing", new=1) + line(new=3), "")
    assert stored(kitaru) == expected(in_parts + alone)
    assert sync("parts", "c.json") == (0, line("billing", held=1) + line(held=3), "")
    assert writes(kitaru) == []


def test_a_file_and_mastra_each_skip_what_the_other_brought(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    sync("a.json", **{"a.json": chat("a")})
    assert (sync(), writes(kitaru), mastra.requests != []) == ((0, line(held=1), ""), [], True)
    mastra.put(chat("b"))
    sync()
    assert (sync("b.json", **{"b.json": chat("b")}), writes(kitaru)) == ((0, line(held=1), ""), [])


def test_a_trace_that_is_in_two_files_arrives_once(kitaru, sync):
    status, out, err = sync("one.json", "two.json", **dict.fromkeys(["one.json", "two.json"], chat("a")))
    assert (status, err) == (0, "")
    assert out.startswith("support: 1 new")
    assert stored(kitaru) == expected([chat("a")])


@pytest.mark.parametrize("order", [1, -1])
def test_of_copies_in_two_files_the_newer_one_is_taken(kitaru, sync, order):
    abandoned = run("a", start=-40 * DAY, **SUSPENDED)
    approved = trace("a", *abandoned["spans"], resumption("again", "root", start=-39 * DAY, entityId="support"))
    files = {"old.json": abandoned, "new.json": approved}
    assert sync(*list(files)[::order], **files) == (0, line(new=1), "")
    assert stored(kitaru) == expected([approved])


@pytest.mark.parametrize("order", [1, -1])
def test_of_copies_in_two_files_the_one_with_a_cost_is_taken(kitaru, sync, order):
    priced = chat("a") | {"scores": [], "feedback": []}
    files = {"saved by hand.json": priced | {"metrics": []}, "fetched.json": priced}
    sync(*list(files)[::order], **files)
    assert stored(kitaru) == expected([priced])


def test_a_row_that_only_one_of_two_files_has_arrives(kitaru, sync):
    files = {"one.json": run("a") | {"scores": [score(0.5)]}, "two.json": run("a") | {"feedback": [thumb(-1)]}}
    sync(*files, **files)
    sync(*files)
    assert sorted(verdicts(kitaru, "a")) == [("feedback.thumbs", -1, None), ("tone", 0.5, None)]


def test_standard_input_is_a_file(stub, kitaru):
    traces = [chat("a"), run("b")]
    command = [sys.executable, ROOT / "importer.py", "sync", "-"]
    assert subprocess.check_output(command, input=json.dumps(traces), text=True) == line(new=2)
    assert stored(kitaru) == expected(traces)


def test_a_file_that_cannot_be_read_fails_alone(kitaru, sync):
    status, out, err = sync(
        "absent.json", "wrong.json", "a.json", **{"wrong.json": {"error": "no"}, "a.json": run("a")}
    )
    assert (status, out) == (1, line(new=1))
    assert [each.split(":")[1].strip() for each in err.splitlines()] == ["absent.json", "wrong.json"]


@pytest.mark.parametrize("flags", [["--since", "7d"], ["--agent", "billing"], ["--trace-id", "b"]])
def test_a_selection_is_refused_beside_files_rather_than_ignored(kitaru, sync, flags):
    status, _, err = sync("a.json", *flags, **{"a.json": run("a")})
    assert (status, writes(kitaru)) == (2, [])
    assert flags[0] in err


def test_a_dry_run_counts_held_and_missing_traces_and_writes_and_fetches_nothing(mastra, kitaru, sync_these):
    worker_imports(kitaru, [chat("a")])
    traces = [chat("a"), run("b"), run("c"), workflow("d")]
    assert sync_these(traces, "--dry-run") == (0, "invoice: 0 held, 1 missing\nsupport: 1 held, 2 missing\n", "")
    assert (writes(kitaru), mastra.fetched()) == ([], [])


def test_a_dry_run_counts_no_sub_agent_as_missing(mastra, sync):
    mastra.hold([trace("a", root(), root("inner", "billing", 1, parent="root"))])
    assert sync("--dry-run") == (0, "support: 0 held, 1 missing\n", "")
    sync()
    assert sync("--dry-run") == (0, "support: 1 held, 0 missing\n", "")


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_shows_progress_and_why_sync_pauses(mastra, kitaru, clock, sync, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    mastra.hold([run("a"), run("b", start=1), run("fresh", start=NOW - 100)])
    kitaru.when("/sessions", lambda: kitaru.go_down(10), nth=2)
    status, out, err = sync("--concurrency", 1)
    assert (status, out) == (0, line(new=3))
    assert [word in err for word in ("done", "settle", kitaru.url)] == [terminal] * 3
    assert bool(err) == terminal
