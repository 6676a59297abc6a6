"""Traces with several roots, where no one session says how Kitaru stands with the others."""

import pytest

from builders import at, resumption, span, trace
from sync_builders import (
    SUSPENDED,
    expected,
    line,
    placement,
    root,
    run,
    session,
    stored,
    thumb,
    two_roots,
    verdicts,
    worker_imports,
)
from write_faults import cut_off_after, writes

ONE_SESSION = 4  # Writes: the agent, the session, its nodes and its evaluations.
THUMBS_DOWN = ("feedback.thumbs", -1, None)


def side_by_side(second_start):
    """Two runs at once in a request of an outside tracer, as core 1.51 stores them."""
    return trace("t", root("first", parent="outside"), root("second", start=second_start, parent="outside"))


def with_waiting_run(held):
    return held | trace("t", *held["spans"], root("second", start=200, **SUSPENDED))


@pytest.mark.parametrize("agent", ["support", "billing"])
def test_a_later_run_that_joins_a_held_trace_gets_its_session(mastra, kitaru, sync, agent):
    joined = two_roots("t", agent)
    alone = joined | {"spans": joined["spans"][:2]}
    mastra.hold([alone])
    sync()
    mastra.hold([joined])
    assert sync().status == 0
    assert stored(kitaru) == [*expected([alone]), expected([joined])[1]]
    assert "t:second" in placement(kitaru)[agent]


def test_an_earlier_run_that_is_stored_late_gets_a_session_and_the_held_one_is_not_doubled(mastra, kitaru, sync):
    joined = two_roots("t")
    mastra.hold([joined | {"spans": joined["spans"][2:]}])  # As a store shows it that keeps only ended spans.
    sync()
    mastra.hold([joined])
    assert sync().status == 0
    assert sorted(sorted(nodes) for nodes in kitaru.nodes.values()) == [["a", "first"], ["b", "second"]]
    sync()
    assert writes(kitaru) == []


def test_each_root_of_a_trace_goes_to_its_own_agent(mastra, kitaru, sync):
    mastra.hold([two_roots("t", "billing")])
    assert sync() == (0, line("billing", new=1) + line("support", new=1), "")
    assert placement(kitaru) == {"support": ["t"], "billing": ["t:second"]}
    assert sync() == (0, line("billing", held=1) + line("support", held=1), "")
    assert mastra.fetched() == []


def test_a_deleted_later_session_of_a_trace_comes_back(mastra, kitaru, sync):
    mastra.hold([two_roots("t")])
    sync()
    kitaru.delete_session(session(kitaru, "t:second"))
    assert sync() == (0, line(new=1, held=1), "")
    assert stored(kitaru) == expected(mastra.traces.values())


@pytest.mark.parametrize("second_start", [0, 5])
def test_a_kill_between_runs_that_overlap_under_an_outside_parent_is_mended(mastra, kitaru, sync, second_start):
    mastra.hold([side_by_side(second_start)])
    cut_off_after(kitaru, ONE_SESSION)
    sync()
    kitaru.hooks.clear()
    assert sync() == (0, line(new=1, held=1), "")
    assert stored(kitaru) == expected(mastra.traces.values())
    assert (sync(), mastra.fetched()) == ((0, line(held=2), ""), [])


def test_a_worker_that_stopped_between_runs_that_overlap_under_an_outside_parent_is_made_up_for(mastra, kitaru, sync):
    mastra.hold([side_by_side(5)])
    worker_imports(kitaru, [side_by_side(5)], evaluator=True)
    kitaru.delete_session(session(kitaru, "t:second"))
    assert sync() == (0, line(new=1, held=1), "")


def test_a_kill_between_two_roots_is_mended_where_only_the_last_is_listed(stub, kitaru, sync):
    stub.be_vnext()
    stub.hold([two_roots("t")])
    cut_off_after(kitaru, ONE_SESSION)
    sync("--skip", "branches")
    kitaru.hooks.clear()
    assert sync("--skip", "branches").status == 0
    assert stored(kitaru) == expected(stub.traces.values())


@pytest.mark.parametrize("sooner", ["first", "second"])
def test_of_two_runs_that_began_at_one_instant_neither_is_doubled_whichever_is_stored_sooner(
    mastra, kitaru, sync, sooner
):
    mastra.hold([trace("t", root(sooner))])
    sync()
    mastra.hold([trace("t", root("first"), root("second"))])
    assert sync() == (0, line(new=1, held=1), "")
    assert sorted(map(list, kitaru.nodes.values())) == [["first"], ["second"]]
    assert (sync(), writes(kitaru)) == ((0, line(held=2), ""), [])


def test_a_parentless_span_after_the_run_does_not_have_its_trace_fetched_again(mastra, sync):
    mastra.hold([trace("t", root(), span("title", None, "generic", 150, 151))])
    sync()
    assert (sync(), mastra.fetched()) == ((0, line(held=1), ""), [])


def test_a_judge_that_runs_after_its_root_under_an_outside_parent_does_not_have_its_trace_fetched_again(mastra, sync):
    judging = {"metadata": {"targetTraceId": "t"}}
    scorer, judge = span("scorer", "root", "scorer_run", 101, 105, **judging), root("judge", "judge", 102, "scorer")
    mastra.hold([trace("t", root(parent="outside"), scorer, judge | judging)])
    sync()
    assert (sync(), mastra.fetched()) == ((0, line(held=1), ""), [])


@pytest.mark.parametrize(("parent", "flags"), [("outside", []), (None, ["--agent", "helper"])])
def test_a_trace_is_not_fetched_for_each_of_its_runs_that_might_be_a_root(mastra, sync, parent, flags):
    helpers = (root(f"helper-{number}", "helper", 1 + number / 100, "root") for number in range(150))
    mastra.hold([trace("t", root(parent=parent), *helpers)])
    assert sync(*flags, "--concurrency", 2).status == 0
    assert 1 <= len(mastra.fetched()) <= 2  # Those that were under way when the first came back.


def test_neither_run_is_doubled_where_two_agents_each_hold_one_under_the_traces_id(mastra, kitaru, sync):
    both = trace("t", root("first"), root("second", "billing", start=20))
    worker_imports(kitaru, [both | {"spans": both["spans"][1:]}], "billing")
    worker_imports(kitaru, [both], "support")
    mastra.hold([both])
    before = placement(kitaru)
    assert (sync().status, placement(kitaru)) == (0, before)


@pytest.mark.parametrize(("agent", "flags"), [("support", []), ("billing", ["--agent", "billing"])])
@pytest.mark.parametrize("has_joined", [False, True], ids=["synced together", "joined later"])
def test_a_late_row_reaches_a_second_session_from_before_the_window_whatever_the_first_is_like(
    mastra, kitaru, sync, agent, flags, has_joined
):
    rated = two_roots("t", agent) | {"feedback": [thumb(-1, spanId="first")]}
    if has_joined:
        mastra.hold([rated | {"spans": rated["spans"][:2]}])
        sync()
    mastra.hold([rated])
    sync(*flags)
    mastra.hold([rated | {"feedback": [*rated["feedback"], thumb(-1, written=5000, spanId="second")]}])
    assert sync("--since", at(4000), *flags)[::2] == (0, "")
    assert THUMBS_DOWN in verdicts(kitaru, "t:second")


def test_a_late_row_reaches_a_held_session_while_another_run_of_its_trace_waits(mastra, kitaru, sync):
    mastra.hold([run("t")])
    sync()
    mastra.hold([with_waiting_run(run("t")) | {"feedback": [thumb(-1, spanId="root")]}])
    assert sync() == (0, line(waiting=1, late=1), "")
    assert THUMBS_DOWN in verdicts(kitaru, "t")


def test_a_half_session_is_repaired_once_the_run_that_joined_its_trace_has_finished(mastra, kitaru, sync):
    worker_imports(kitaru, [run("t")], nodes=0)
    waiting = with_waiting_run(run("t"))
    mastra.hold([waiting])
    assert sync() == (0, line(waiting=1), "")
    mastra.hold([trace("t", *waiting["spans"], resumption("again", "second", start=400, entityId="support"))])
    assert sync() == (0, line(new=1, repaired=1), "")
    assert stored(kitaru)[:1] == expected([run("t")])
