"""What sync writes, into which agent, and what it leaves alone."""

import os

import pytest

from builders import FIXTURES, HISTORY_ONLY, REATTACH, ROOT, recorded, resumption, span, trace
from sync_builders import (
    DAY,
    SUSPENDED,
    chat,
    expected,
    line,
    placement,
    root,
    run,
    session,
    stored,
    two_roots,
    worker_imports,
    workflow,
)
from write_faults import writes

APP_FIXTURES = sorted(path for path in ROOT.glob("fixtures/app-*/*.json") if path.name != "expected.json")


def test_every_run_arrives_with_its_nodes_cost_and_evaluations_under_its_own_agent(mastra, kitaru, sync):
    traces = [chat("a"), run("b"), run("c", "billing"), workflow("d")]
    mastra.hold(traces)
    assert sync() == (0, line("billing", new=1) + line("invoice", new=1) + line("support", new=2), "")
    assert placement(kitaru) == {"support": ["a", "b"], "billing": ["c"], "invoice": ["d"]}
    assert stored(kitaru) == expected(traces)
    assert session(kitaru, "a")["cost"] == "0.75"


def test_every_recorded_run_arrives_as_parse_and_evaluate_give_it(kitaru, clock, stub, sync):
    by_id = {each["traceId"]: each for path in FIXTURES + APP_FIXTURES for each in recorded(path)}
    traces = list(by_id.values())  # Where an outside tracer gave the id, two versions share it.
    clock.sleep(36_500 * DAY)  # So that none is still waited for.
    assert sync("all.json", "--missing-parents", "reattach", **{"all.json": traces}).err == ""
    assert stored(kitaru) == expected(traces, REATTACH)


def test_a_session_is_imported_from_mastra_and_has_no_agent_version(mastra, kitaru, sync):
    mastra.hold([run("a")])
    sync()
    held = session(kitaru, "a")
    assert (held["origin"], held["imported_from"], held["agent_version_id"]) == ("imported", "mastra", None)


def test_nodes_are_sent_in_order_of_start_and_never_before_their_parent(mastra, kitaru, sync):
    starts = {"a": ("root", 1), "b": ("root", 2), "late in a": ("a", 3), "before its parent": ("b", 0)}
    mastra.hold(
        [trace("t", root(), *(span(name, parent, "generic", start) for name, (parent, start) in starts.items()))]
    )
    sync()
    assert list(kitaru.nodes[session(kitaru, "t")["id"]]) == ["root", "a", "b", "before its parent", "late in a"]


@pytest.mark.parametrize("nodes", [500, 501, 1001])
def test_a_session_arrives_whole_however_many_requests_its_nodes_need(mastra, kitaru, sync, nodes):
    mastra.hold([run("a", steps=nodes - 1)])
    assert sync() == (0, line(new=1), "")
    assert len(kitaru.nodes[session(kitaru, "a")["id"]]) == nodes


@pytest.mark.parametrize("store", ["with rows", "without rows"])
def test_a_second_run_writes_nothing_fetches_no_trace_and_needs_nobody(stub, kitaru, sync, store):
    if store == "with rows":
        stub.be_duckdb()
    with_sub_agent = trace("c", root(), root("inner", "billing", start=1, parent="root"))
    resumed = trace("d", root(**SUSPENDED), resumption("again", "root", entityId="support"))
    abandoned = run("e", start=-31 * DAY, endedAt=None)
    stub.hold([chat("a"), two_roots("b"), with_sub_agent, resumed, abandoned])
    assert sync() == (0, line(new=6), "")
    assert sync() == (0, line(held=6), "")
    assert (writes(kitaru), stub.fetched()) == ([], [])


def test_more_sessions_than_a_page_of_kitarus_holds_are_all_seen_to_be_held(mastra, kitaru, sync):
    mastra.hold(run(f"t{number}", start=number, steps=0) for number in range(1010))
    worker_imports(kitaru, list(mastra.traces.values()), evaluator=True)
    assert sync() == (0, line(held=1010), "")
    assert (writes(kitaru), mastra.fetched()) == ([], [])


def test_only_new_traces_are_fetched(mastra, sync):
    mastra.hold([run("a")])
    sync()
    mastra.put(run("b", start=5))
    assert sync() == (0, line(new=1, held=1), "")
    assert mastra.fetched() == ["b"]


def test_sync_keeps_no_state_so_a_deleted_session_comes_back(mastra, kitaru, sync, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mastra.hold([chat("a"), run("b")])
    sync()
    kitaru.delete_session(session(kitaru, "a"))
    assert sync() == (0, line(new=1, held=1), "")
    assert stored(kitaru) == expected(mastra.traces.values())
    assert os.listdir(tmp_path) == []


def test_a_session_stays_when_mastra_drops_its_trace(mastra, kitaru, sync):
    mastra.hold([run("a"), run("b")])
    sync()
    mastra.delete("a")
    assert sync() == (0, line(held=1), "")
    assert (writes(kitaru), placement(kitaru)) == ([], {"support": ["a", "b"]})


@pytest.mark.parametrize(
    ("entity", "name"),
    [
        ("Support_2-b", "Support_2-b"),
        ("weather agent (v2.1)", "weather-agent-v2-1"),
        ("__team/support__", "team-support"),
        ("caf\u00e9 bot", "caf-bot"),
        ("\u5ba2\u670d", "mastra"),
        (None, "mastra"),
        ("a" * 254 + " b", "a" * 254),
    ],
)
def test_an_agent_is_named_after_the_root_in_the_characters_that_kitaru_takes(mastra, kitaru, sync, entity, name):
    mastra.hold([run("a", entity)])
    assert sync() == (0, line(name, new=1), "")
    assert placement(kitaru) == {name: ["a"]}
    assert sync() == (0, line(name, held=1), "")


def test_ids_that_come_to_one_name_share_an_agent(mastra, kitaru, sync):
    mastra.hold([run("a", "my agent"), run("b", "my.agent")])
    assert sync() == (0, line("my-agent", new=2), "")


def test_an_agent_that_exists_is_used_and_no_other_is_made(mastra, kitaru, sync):
    for name in ["support", *(f"other-{number}" for number in range(1000))]:
        kitaru.add_agent(name)
    mastra.hold([run("a")])
    assert sync() == (0, line(new=1), "")
    assert [each.path for each in writes(kitaru) if each.path == "/agents"] == []


def test_sessions_that_a_deleted_agent_left_behind_are_not_held(mastra, kitaru, sync):
    mastra.hold([run("a")])
    sync()
    kitaru.agents.remove(kitaru.agent("support"))
    assert sync() == (0, line(new=1), "")
    assert placement(kitaru) == {"support": ["a"]}


def test_into_names_one_agent_for_all(mastra, kitaru, sync):
    mastra.hold([run("a"), run("b", "billing"), workflow("c")])
    assert sync("--into", "shop") == (0, line("shop", new=3), "")
    assert placement(kitaru) == {"shop": ["a", "b", "c"]}
    assert sync("--into", "shop") == (0, line("shop", held=3), "")


def test_into_refuses_a_name_that_kitaru_would(mastra, kitaru, sync):
    mastra.hold([run("a")])
    status, _, err = sync("--into", "my shop")
    assert (status, placement(kitaru), mastra.fetched()) == (2, {}, [])
    assert "--into" in err


def test_a_session_in_another_agent_is_not_held(mastra, kitaru, sync):
    mastra.hold([run("a")])
    worker_imports(kitaru, [run("a")], "earlier")
    assert sync() == (0, line(new=1), "")
    assert placement(kitaru) == {"earlier": ["a"], "support": ["a"]}


def test_a_session_of_another_provider_is_not_held(mastra, kitaru, sync):
    mastra.hold([run("a")])
    worker_imports(kitaru, [run("a")])
    session(kitaru, "a")["imported_from"] = "langfuse"
    assert sync() == (0, line(new=1), "")


def test_a_whole_session_of_a_worker_keeps_its_values_and_only_gains_evaluations(mastra, kitaru, sync):
    older = chat("a")
    older["spans"][0] |= {"output": {"text": "As an older importer read it."}}
    worker_imports(kitaru, [older])
    mastra.hold([chat("a")])
    status, out, err = sync()
    assert (status, err) == (0, "")
    assert out.startswith("support: 0 new, 1 held, 0 repaired")
    assert [each.path.rsplit("/", 1)[1] for each in writes(kitaru)] == ["evaluations"]
    assert stored(kitaru) == expected([older])


@pytest.mark.parametrize(
    ("flags", "params"),
    [
        (["--source-namespace", "eu"], {"source_namespace": "eu"}),
        (["--replay-context", "history-only"], HISTORY_ONLY),
        (["--missing-parents", "reattach"], REATTACH),
    ],
)
def test_the_parameters_are_converts(mastra, kitaru, sync, flags, params):
    orphaned = [trace("c", root(), span("orphan", "gone", "generic"))] if params == REATTACH else []
    mastra.hold([chat("a"), two_roots("b"), *orphaned])
    assert sync(*flags).status == 0
    assert stored(kitaru) == expected(mastra.traces.values(), params)
    assert sync(*flags) == (0, line(held=3 + len(orphaned)), "")
    assert (writes(kitaru), mastra.fetched()) == ([], [])


@pytest.mark.parametrize("modes", [([], ["--replay-context", "history-only"])[::step] for step in (1, -1)])
def test_the_line_says_how_many_are_held_in_another_replay_mode(mastra, kitaru, sync, modes):
    mastra.hold([chat("a"), run("b")])
    sync(*modes[0])
    mastra.put(run("c", start=5))
    assert sync(*modes[1]) == (0, line(new=1, held=2).replace("\n", "; 2 held in another replay mode\n"), "")


def test_no_credential_in_a_trace_reaches_kitaru(mastra, kitaru, sync):
    mastra.hold([run("a", requestContext={"dbPassword": "correct horse", "plan": "gold"})])
    sync()
    sent = b"".join(each.body for each in writes(kitaru))
    assert b"gold" in sent and b"correct horse" not in sent


def test_a_trace_id_that_needs_repair_or_quoting_is_held_after_its_first_run(mastra, kitaru, sync):
    mastra.hold([run('a "b" & c/d%'), run("caf\u00e9 \U0001f30d", start=1)])
    assert sync() == (0, line(new=2), "")
    assert sync() == (0, line(held=2), "")
