"""Sync must not count a trace twice because it is given another namespace."""

import pytest

from builders import at
from sync_builders import line, run
from write_faults import writes

NAMESPACES = {"none": [], "eu": ["--source-namespace", "eu"], "us": ["--source-namespace", "us"]}


@pytest.mark.parametrize("source", [[], ["traces.json"]], ids=["Mastra", "a file"])
@pytest.mark.parametrize(("first", "second"), [("none", "eu"), ("eu", "none"), ("eu", "us")])
def test_sync_stops_rather_than_double_a_trace_under_another_namespace(mastra, kitaru, sync, first, second, source):
    mastra.hold([run("a")])
    sync(*NAMESPACES[first])
    status, _, err = sync(*source, *NAMESPACES[second], **{"traces.json": [run("a")]})
    assert (status, writes(kitaru)) == (2, [])
    assert "--source-namespace" in err and "--into" in err and err.count("error:") == 1


def test_a_wrong_namespace_stops_sync_before_it_writes_a_new_trace_that_began_earlier(mastra, kitaru, sync):
    mastra.hold([run("held", start=50)])
    sync()
    mastra.put(run("new"))
    assert (sync(*NAMESPACES["eu"]).status, writes(kitaru)) == (2, [])


def test_deployments_whose_trace_ids_collide_share_an_agent_under_their_namespaces(mastra, kitaru, sync):
    mastra.hold([run("a")])
    sync(*NAMESPACES["eu"])
    mastra.hold([run("a", start=1)])
    assert sync(*NAMESPACES["us"]) == (0, line(new=1), "")


def test_another_namespace_may_go_into_another_agent(mastra, sync):
    mastra.hold([run("a")])
    sync()
    assert sync(*NAMESPACES["eu"], "--into", "again") == (0, line("again", new=1), "")


def test_a_dry_run_tells_of_a_wrong_namespace(mastra, sync):
    mastra.hold([run("a")])
    sync()
    status, _, err = sync("--dry-run", "--source-namespace", "eu")
    assert status == 2 and "--source-namespace" in err


@pytest.mark.parametrize("source", [["new.json", "held.json"], ["--trace-id", "new", "--trace-id", "held"]])
def test_all_files_and_ids_are_compared_before_any_is_written(mastra, kitaru, sync, source):
    mastra.hold([run("new"), run("held", start=500)])
    sync("--trace-id", "held", *NAMESPACES["eu"])
    files = {f"{trace_id}.json": trace for trace_id, trace in mastra.traces.items()}
    assert (sync(*source, **files).status, writes(kitaru)) == (2, [])
    assert sync(*source, *NAMESPACES["eu"]) == (0, line(new=1, held=1), "")


@pytest.mark.parametrize("namespace", ["none", "eu"])
def test_an_agent_that_holds_selected_traces_under_both_namespaces_leaves_the_others_alone(mastra, sync, namespace):
    mastra.hold([run("a"), run("b", start=500)])
    sync("--until", at(400), *NAMESPACES["eu"])
    sync("--since", at(400))
    mastra.put(run("c", start=900))
    assert sync(*NAMESPACES[namespace]) == (0, line(new=1, held=1), "")
    assert mastra.fetched() == ["c"]
