"""After any interruption, the next run leaves every session in Kitaru once, with all its nodes and evaluations."""

import random

import pytest

import importer
from builders import resumption, trace
from sync_builders import (
    DAY,
    SUSPENDED,
    chat,
    expected,
    line,
    root,
    run,
    score,
    session,
    stored,
    thumb,
    two_roots,
    worker_imports,
)
from write_faults import LOSSES, at_each_write, at_write, cut_off_after, lose_answer, writes

TRACES = {
    "a run with evaluations": chat("t"),
    "over 500 spans": run("t", steps=500),
    "two roots": two_roots("t") | {"scores": [score(1, spanId="second")]},
    "roots of two agents": two_roots("t", "billing"),
    "an unfinished run of over 500 spans": run("t", start=-31 * DAY, steps=500, endedAt=None),
}
each_trace = pytest.mark.parametrize("trace", TRACES.values(), ids=TRACES)


def without_node_count(body):
    del body["metadata"]["mastra"]["node_count"]


@pytest.fixture
def each_write(mastra, kitaru, sync):
    """Count the writes that a trace needs, and then yield each one's number, with Kitaru empty again."""

    def numbers(trace):
        mastra.hold([trace])
        sync()
        count = len(writes(kitaru))
        assert count >= 4  # The agent, the session, its nodes, and more nodes or its evaluations.
        for number in range(1, count + 1):
            kitaru.hooks.clear()
            kitaru.clear()
            yield number

    return numbers


@pytest.fixture
def assert_mended(mastra, kitaru, sync):
    """One clean run must leave everything there once and whole, and the run after it must have nothing to write."""

    def check(*flags, **files):
        kitaru.hooks.clear()
        assert sync(*flags, **files)[::2] == (0, "")
        assert stored(kitaru) == expected(mastra.traces.values())
        assert (sync(*flags).status, writes(kitaru)) == (0, [])

    return check


@each_trace
@pytest.mark.parametrize("source", [[], ["t.json"]], ids=["from Mastra", "from a file"])
def test_a_kill_before_any_write_is_mended(kitaru, sync, each_write, assert_mended, trace, source):
    for number in each_write(trace):
        cut_off_after(kitaru, number - 1)
        assert sync(*source, **dict.fromkeys(source, trace)).status != 0
        assert_mended(*source)


@each_trace
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_write_that_is_lost_costs_nothing(kitaru, sync, each_write, trace, loss):
    for number in each_write(trace):
        at_write(kitaru, number, loss(kitaru))
        assert sync()[::2] == (0, "")
        assert stored(kitaru) == expected([trace])


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_loss_of_every_write_once_costs_nothing(mastra, kitaru, sync, loss):
    mastra.hold([chat("a"), two_roots("b", "billing")])
    at_each_write(kitaru, loss(kitaru))
    assert sync()[::2] == (0, "")
    assert stored(kitaru) == expected(mastra.traces.values())


@each_trace
def test_another_run_that_overtakes_this_one_at_any_write_is_harmless(kitaru, sync, each_write, trace):
    for number in each_write(trace):
        statuses = []
        at_write(kitaru, number, lambda request, statuses=statuses: statuses.append(importer.main(["sync"])))
        assert (sync()[::2], statuses) == ((0, ""), [0])
        assert stored(kitaru) == expected([trace])


@each_trace
def test_a_write_of_a_killed_run_that_lands_during_the_next_is_harmless(kitaru, sync, each_write, trace):
    for number in each_write(trace):
        at_write(kitaru, number, lambda request: lose_answer(kitaru)(request) and None)
        assert sync()[::2] == (0, "")
        assert stored(kitaru) == expected([trace])


@pytest.mark.parametrize("seed", range(5))
def test_a_series_of_kills_with_feedback_between_them_is_mended(mastra, kitaru, sync, seed):
    randomness = random.Random(seed)
    mastra.hold([chat("a"), two_roots("b"), two_roots("c", "billing"), run("d", input="Hello?")])
    for night in range(4):
        cut_off_after(kitaru, randomness.randrange(7))
        sync()
        kitaru.hooks.clear()
        judged = mastra.traces[randomness.choice("ad")]
        mastra.put(judged | {"feedback": [*judged.get("feedback", ()), thumb(night, written=1000 + night)]})
    assert sync()[::2] == (0, "")
    whole = expected(mastra.traces.values())
    assert [each | {"metadata": None} for each in stored(kitaru)] == [each | {"metadata": None} for each in whole]


def test_a_late_row_does_not_pass_for_proof_that_a_half_session_is_whole(mastra, kitaru, sync, assert_mended):
    mastra.hold([chat("a") | {"feedback": [thumb(-1, written=5000)]}])
    worker_imports(kitaru, list(mastra.traces.values()), nodes=1)
    sync("--since", "90m")  # The row is in this window, and the trace is not.
    assert_mended()


@pytest.mark.parametrize("evaluator", [False, True], ids=["bare", "evaluated"])
@pytest.mark.parametrize(("steps", "nodes"), [(1, 0), (450, 200), (450, 400), (1100, 1000)])
def test_a_session_that_a_worker_left_without_all_its_nodes_is_repaired(mastra, kitaru, sync, steps, nodes, evaluator):
    mastra.hold([run("a", steps=steps, input="Hello?")])
    worker_imports(kitaru, list(mastra.traces.values()), nodes=nodes, evaluator=evaluator)
    status, out, err = sync()
    assert (status, err) == (0, "")
    assert out.startswith("support: 0 new, 0 held, 1 repaired")
    assert stored(kitaru) == expected(mastra.traces.values())
    assert (sync(), writes(kitaru), mastra.fetched()) == ((0, line(held=1), ""), [], [])


def test_a_worker_that_was_stopped_between_the_sessions_of_a_trace_is_made_up_for(mastra, kitaru, assert_mended):
    mastra.hold([two_roots("t")])
    worker_imports(kitaru, [two_roots("t")])
    kitaru.delete_session(session(kitaru, "t:second"))
    assert_mended()


def test_a_later_session_of_a_trace_is_repaired_though_the_first_is_whole(mastra, kitaru, assert_mended):
    mastra.hold([two_roots("t")])
    worker_imports(kitaru, [two_roots("t")])
    kitaru.nodes.pop(session(kitaru, "t:second")["id"])
    session(kitaru, "t:second").update(tokens=None, cost=None)
    assert_mended()


def test_an_evaluation_that_a_person_posted_is_no_proof_that_a_session_is_whole(mastra, kitaru, sync):
    mastra.hold([run("a", steps=300)])
    worker_imports(kitaru, list(mastra.traces.values()), nodes=200, evaluator=True)
    kitaru.add_evaluations(session(kitaru, "a")["id"], [{"name": "reviewed", "score": True}])
    assert sync().status == 0
    assert len(kitaru.nodes[session(kitaru, "a")["id"]]) == 301


def test_a_repair_writes_all_nodes_again_so_that_no_token_stands_on_two(mastra, kitaru, assert_mended):
    mastra.hold([chat("a")])
    worker_imports(kitaru, [chat("a")], nodes=1)
    held = session(kitaru, "a")["id"]
    (first,) = kitaru.nodes[held].values()
    kitaru.add_nodes(held, [{name: first[name] for name in first.keys() - {"id"}} | {"tokens": {"input_tokens": 10}}])
    assert_mended()
    assert session(kitaru, "a")["tokens"]["input_tokens"] == 10


@pytest.mark.parametrize("edit", [None, without_node_count])
@pytest.mark.parametrize("evaluator", [False, True], ids=["bare", "evaluated"])
def test_a_repair_that_is_itself_cut_short_is_mended(mastra, kitaru, sync, edit, evaluator):
    mastra.hold([run("a", steps=700, input="Hello?")])
    worker_imports(kitaru, list(mastra.traces.values()), nodes=200, edit=edit, evaluator=evaluator)
    cut_off_after(kitaru, 1)
    assert sync().status != 0
    kitaru.hooks.clear()
    assert sync() == (0, line(repaired=1), "")
    assert len(kitaru.nodes[session(kitaru, "a")["id"]]) == 701


@pytest.mark.parametrize(("nodes", "counts"), [(None, "1 held, 0 repaired"), (200, "0 held, 1 repaired")])
@pytest.mark.parametrize("edit", [without_node_count, lambda body: body.update(metadata={})], ids=["ours", "another's"])
def test_where_node_count_is_absent_one_fetch_tells(mastra, kitaru, sync, nodes, counts, edit):
    mastra.hold([run("a", steps=300)])
    worker_imports(kitaru, list(mastra.traces.values()), nodes=nodes, edit=edit)
    assert sync().out.startswith(f"support: 0 new, {counts}")
    assert (mastra.fetched(), len(kitaru.nodes[session(kitaru, "a")["id"]])) == (["a"], 301)
    assert any(each.path.endswith("/nodes") for each in writes(kitaru)) == bool(nodes)
    assert (sync(), writes(kitaru), mastra.fetched()) == ((0, line(held=1), ""), [], [])


def test_an_unfinished_session_without_node_count_gains_no_node_when_its_run_is_resumed(mastra, kitaru, sync):
    worker_imports(kitaru, [trace("a", root(**SUSPENDED))], edit=without_node_count)
    mastra.hold([trace("a", root(**SUSPENDED), resumption("again", "root", entityId="support"))])
    assert (sync(), writes(kitaru)) == ((0, line(held=1), ""), [])


def test_a_session_without_node_count_that_has_an_evaluators_columns_is_fetched_only_once(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    worker_imports(kitaru, [chat("a")], edit=without_node_count, evaluator=True)
    sync()
    assert (sync(), mastra.fetched()) == ((0, line(held=1), ""), [])


def test_a_whole_session_gains_no_node_when_its_trace_has_grown(mastra, kitaru, sync):
    worker_imports(kitaru, [run("a", steps=1)])
    mastra.hold([run("a", steps=2)])
    assert sync().status == 0
    assert stored(kitaru) == expected([run("a", steps=1)])


def test_a_session_that_is_deleted_while_it_is_written_comes_back(mastra, kitaru, sync, assert_mended):
    mastra.hold([chat("a")])
    at_write(kitaru, 3, lambda request: kitaru.delete_session(session(kitaru, "a")))
    sync()
    assert_mended()


def test_an_outage_of_mastra_in_mid_run_is_mended(mastra, kitaru, clock, sync, assert_mended):
    mastra.hold(run(name, start=start) for start, name in enumerate("abcdef"))
    mastra.when("/traces/d", lambda: mastra.go_down(1000))
    assert sync("--concurrency", 1).status != 0
    clock.sleep(1000)
    assert_mended()
