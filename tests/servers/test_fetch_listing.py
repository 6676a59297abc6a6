"""Which traces a window holds, and that each of them is found."""

import json

import pytest

import importer
from builders import at, resumption, span, trace
from fetch_builders import run_at
from loopback import Answer
from mastra_stub import refusal


def runs(starts, **fields):
    return [run_at(f"t{number:03}", start, **fields) for number, start in enumerate(starts)]


def names(traces):
    return [each["traceId"] for each in traces]


def printed(output):
    return names(map(json.loads, output.splitlines()))


def test_a_window_holds_its_start_and_not_its_end(stub, pull):
    stub.hold([run_at("before", 3.999), run_at("first", 4), run_at("last", 4.999), run_at("after", 5)])
    assert pull(since=at(4), until="2026-01-01T02:00:05+02:00") == (["first", "last"], [])


def test_windows_that_meet_within_a_millisecond_share_no_trace(stub, pull):
    stub.hold([run_at("a", 4), run_at("b", 4.001)])
    border = "2026-01-01T00:00:04.000500Z"
    assert (pull(until=border).ids, pull(since=border).ids) == (["a"], ["b"])


@pytest.mark.parametrize("until", [None, "2030-01-01"])
def test_a_window_ends_at_the_start_of_the_fetch_at_the_latest(stub, pull, clock, until):
    stub.hold([run_at("old", 0), run_at("later", clock.seconds + 1)])
    assert pull(until=until) == (["old"], [])
    assert clock.waited < 61


@pytest.mark.parametrize(("ago", "seconds"), [("30m", 1800), ("12h", 43_200), ("7d", 604_800)])
@pytest.mark.parametrize("skew", [-3600, 0, 3600])
def test_a_time_ago_goes_by_the_servers_clock(cli, stub, clock, ago, seconds, skew):
    stub.now = lambda: clock.time() + skew
    now = clock.seconds + skew
    stub.hold([run_at("before", now - seconds - 1), run_at("first", now - seconds), run_at("last", now - 61)])
    status, output, errors = cli("fetch", "--since", ago)
    assert (status, printed(output), errors, clock.waited) == (0, ["first", "last"], "", 0)


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (["--agent", "é&x"], {"entityId": "é&x"}),
        (["--workflow", "é&x"], {"entityId": "é&x", "kind": "workflow_run"}),
        (["--thread", "x"], {"threadId": "x"}),
        (["--user", "x"], {"userId": "x"}),
        (["--resource", "x"], {"resourceId": "x"}),
        (["--environment", "x"], {"environment": "x"}),
        (["--tag", "x", "--tag", "y"], {"tags": ["y", "z", "x"]}),
    ],
)
def test_a_filter_speaks_of_the_root(cli, stub, flags, fields):
    stub.routes = {"branches"}
    inside = trace("inside", span("root"), span("tool", "root", "tool_call"), span("nested", "tool", **fields))
    other_kind = "agent_run" if "kind" in fields else "workflow_run"
    near_miss = run_at("other", 0, entityId="é&x", kind=other_kind, tags=["x"])
    near_miss_outside = run_at("outside", 0, parent="tracer", entityId="é&x", kind=other_kind, tags=["x"])
    stub.hold([inside, near_miss, near_miss_outside, run_at("match", 0, **fields)])
    status, output, errors = cli("fetch", "--since", at(0), *flags)
    assert (status, printed(output), errors) == (0, ["match"], "")


def test_a_long_window_arrives_oldest_first_and_each_trace_is_asked_for_once(stub, pull):
    traces = runs(range(205))
    stub.hold(reversed(traces))
    assert pull() == (names(traces), [])
    assert sorted(stub.fetched()) == names(traces)


def test_a_trace_with_two_roots_is_fetched_once(stub, pull):
    stub.hold([trace("t", span("one"), span("two", start=50))])
    assert (pull(), stub.fetched()) == ((["t", "t:two"], []), ["t"])


@pytest.mark.parametrize("ties", ["random", "by page"])
@pytest.mark.parametrize(
    ("counts_twice", "starts"),
    [
        pytest.param(False, [0] * 70 + [1] * 70, id="tie across two pages"),
        pytest.param(False, [0] + [1] * 120 + [1.001], id="tie longer than a page"),
        pytest.param(True, [0] * 30 + [1] * 30 + [2] * 30, id="DuckDB, tie across two pages"),
        pytest.param(True, [0] + [1] * 50 + [1.001], id="DuckDB, tie of just one page"),
        pytest.param(True, [0] + [1] * 70 + [1.001], id="DuckDB, tie longer than a page"),
    ],
)
def test_no_trace_is_lost_to_the_order_of_a_tie(stub, pull, ties, counts_twice, starts):
    stub.ties, stub.counts_twice = ties, counts_twice
    stub.hold(runs(starts))
    imported, errors = pull()
    assert (sorted(imported), errors) == (names(runs(starts)), [])


@pytest.mark.parametrize(("counts_twice", "size"), [(False, 110), (True, 60)])
def test_a_tie_that_cannot_be_listed_in_full_is_a_failure_that_names_its_instant(stub, pull, counts_twice, size):
    traces = runs([5] * size + [6])
    stub.hold(traces)
    stub.counts_twice, stub.unlisted = counts_twice, {"t030"}
    imported, (error,) = pull()
    assert sorted([*imported, "t030"]) == names(traces)
    assert at(5) in error


def test_running_traces_in_a_tie_do_not_hide_that_duckdb_has_not_listed_it_in_full(stub, pull):
    stub.hold([*runs([5] * 60, kind="scorer_run"), *(trace(n, span("root", start=5, end=None)) for n in "ab")])
    stub.counts_twice, stub.unlisted = True, {"t030"}
    assert f"more traces started at {at(5)}" in pull().errors[0]


def test_a_window_that_starts_just_after_a_long_tie_passes_it(stub, pull):
    stub.hold([*runs([4] * 110), run_at("b", 4.001)])
    assert pull(since="2026-01-01T00:00:04.000500Z") == (["b"], [])


def test_an_early_end_names_a_time_no_later_than_a_tie_that_was_not_listed(stub, pull):
    stub.hold([*runs([5] * 110, kind="scorer_run"), run_at("a", 6), run_at("b", 7)])
    stub.unlisted = {"t030"}
    stub.always("/traces/b", refusal(401))
    assert f"--since {at(5)}" in pull(concurrency=1).errors[0]


def test_retention_during_a_listing_costs_no_living_trace(stub, pull):
    traces = runs(range(150))
    stub.hold(traces)
    stub.when("/traces/t050", lambda: stub.delete(*names(traces[:40])))
    assert pull() == (names(traces), [])


def test_a_listed_trace_that_retention_takes_first_is_named(stub, pull):
    stub.hold(runs(range(3)))
    stub.when("/traces/t001", lambda: stub.delete("t001"))
    imported, (error,) = pull()
    assert imported == ["t000", "t002"]
    assert error.startswith("trace 't001'")


@pytest.mark.parametrize("ignored", [{"direction"}, {"startedAt"}, {"startedAt", "page"}, {"direction", "startedAt"}])
def test_a_server_that_ignores_the_query_ends_the_fetch_and_loses_nothing_unseen(stub, pull, ignored):
    stub.hold(runs(range(250), kind="scorer_run"))
    stub.put(run_at("in the middle", 120))
    stub.ignored = ignored
    imported, errors = pull(until=at(200))
    assert imported == ["in the middle"] or "does not page" in errors[0] or "than Mastra lists reliably" in errors[0]


@pytest.mark.parametrize(
    "listing",
    [
        {"spans": [], "pagination": {"hasMore": True}},
        {"spans": [{"traceId": "a", "startedAt": at(0)}], "pagination": {"hasMore": True}},
        {"spans": [{"traceId": "a"}], "pagination": {"hasMore": False}},
        {"spans": [{"startedAt": at(0)}], "pagination": {"hasMore": False}},
        {"spans": []},
    ],
)
def test_a_list_that_is_not_like_mastras_ends_the_fetch(cli, stub, listing):
    stub.hold([trace("a")])
    stub.always("/traces", Answer(200, listing))
    status, _, errors = cli("fetch", "--since", at(0))
    assert status != 0
    assert "does not page" in errors


def test_traces_that_were_listed_before_a_failing_page_still_arrive(stub, pull):
    traces = runs(range(110))
    stub.hold(traces)
    stub.when("/traces/t000", lambda: stub.always("/traces", refusal(400)))
    imported, (error,) = pull()
    assert imported == names(traces[:100])
    assert error.endswith(f"--since {at(99)}")


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "scorer_run"},
        {"kind": "processor_run"},
        {"kind": "workflow_run", "entityType": "input_processor"},
        {"experimentId": "e"},
        {"kind": "workflow_run", "experimentId": "e"},
    ],
)
@pytest.mark.parametrize("routes", [set(), {"branches"}])
def test_side_work_is_in_no_window_but_its_id_fetches_it(stub, pull, fields, routes):
    stub.routes = routes
    stub.hold([run_at("side", 0, **fields), run_at("a", 1)])
    assert (pull(), stub.fetched()) == ((["a"], []), ["a"])
    assert pull(trace_ids=["side"]) == (["side"], [])


def test_a_scorer_that_writes_into_the_trace_it_judges_does_not_hide_it(stub, pull):
    stub.routes = {"branches"}
    judge = span("judge", kind="scorer_run", start=50, metadata={"targetTraceId": "t"})
    stub.hold([trace("t", span("root", "outside"), judge)])
    assert pull() == (["t"], [])


def test_a_scorers_own_agent_is_not_fetched_through_branches(stub, pull):
    stub.routes = {"branches"}
    stub.hold([trace("side", span("root", kind="scorer_run"), span("judge", "root", start=1))])
    assert (pull(), stub.fetched()) == (([], []), [])


@pytest.mark.parametrize("kind", ["agent_run", "workflow_run"])
def test_branches_find_a_root_under_an_outside_parent(stub, pull, kind):
    stub.be_duckdb()
    outside = trace("outside", span("root", "tracer", kind, start=1), span("nested", "root", start=2))
    stub.hold([run_at("a", 0), outside, run_at("c", 3)])
    assert pull() == (["a", "outside", "c"], [])


def test_a_trace_with_two_roots_under_outside_parents_is_delivered_once(stub, pull):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("one", "tracer"), span("two", "tracer", start=50))])
    assert pull() == (["t", "t:two"], [])


def test_a_broken_trace_under_an_outside_parent_is_reported_like_any_other(stub, pull):
    stub.routes = {"branches"}
    stub.hold([trace("broken", span("root", "tracer"), span("child", "root", "generic", start=5, end=4))])
    (error,) = pull().errors
    assert error.startswith("trace 'broken'")


@pytest.mark.parametrize("later", [span("nested", "root", start=50), resumption("again", "lost", start=50)])
def test_a_run_inside_the_window_does_not_bring_in_a_root_before_it(stub, pull, later):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root"), later)])
    assert pull(since=at(10)) == ([], [])


def test_a_listed_trace_is_not_fetched_again_for_its_nested_runs(stub, pull):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root"), span("nested", "root"), span("flow", "root", "workflow_run", start=1))])
    assert (pull(), stub.fetched()) == ((["t"], []), ["t"])


def test_a_run_that_names_its_parents_entity_costs_no_request(stub, pull):
    stub.routes = {"branches"}
    stub.hold([trace("t", span("root"), span("nested", "root", start=50, parentEntityType="tool"))])
    assert (pull(since=at(10)), stub.fetched()) == (([], []), [])


def test_a_fault_of_branches_is_not_taken_for_their_absence(stub, pull):
    stub.routes = {"branches"}
    stub.always("/branches", refusal(500, "out of memory"))
    (error,) = pull().errors
    assert error.endswith(f"--since {at(0)}")


def test_a_listing_costs_about_one_request_for_a_hundred_traces(stub):
    listed = span("root", kind="scorer_run")
    stub.hold({"traceId": n, "spans": [listed | {"traceId": f"t{n}", "startedAt": at(n / 20)}]} for n in range(2000))
    assert list(importer.fetch({"since": at(0)})) == []
    assert 20 <= len(stub.requests) <= 24


@pytest.mark.parametrize("parent", [None, "tracer"])
@pytest.mark.parametrize("query", [{}, {"agent": "helper"}])
def test_no_run_inside_an_experiment_brings_it_into_a_window(stub, pull, parent, query):
    stub.be_duckdb()
    nested = span("nested", "root", start=1, entityId="helper")
    stub.hold([trace("tried", span("root", parent, experimentId="e"), nested)])
    assert pull(**query) == ([], [])


def test_an_empty_experiment_id_is_no_experiment(stub, pull):
    stub.hold([run_at("a", 0, experimentId="")])
    assert pull() == (["a"], [])


def continued(name="t"):
    return trace(name, span("one", entityId="support"), span("two", start=500, end=600, entityId="sales"))


@pytest.mark.parametrize(
    "query", [{}, {"agent": "support"}, {"agent": "sales"}, {"until": at(100)}, {"since": at(100)}], ids=str
)
def test_either_root_selects_a_trace_of_which_vnext_lists_only_the_last(stub, pull, query):
    stub.be_vnext()
    stub.hold([continued()])
    assert (pull(**query), stub.fetched()) == ((["t", "t:two"], []), ["t"])


def test_a_first_root_that_only_branches_show_waits_no_longer_than_any_root(stub, pull, clock):
    stub.be_vnext()
    stub.hold([continued()])
    clock.seconds = 600 + 60
    assert pull(agent="support") == (["t", "t:two"], [])


@pytest.mark.parametrize("side_root", [{"kind": "scorer_run"}, {"experimentId": "e"}], ids=["scorer", "experiment"])
@pytest.mark.parametrize("side_start", [0, 50], ids=["before", "after"])
def test_side_work_that_shares_a_trace_does_not_hide_its_run_on_vnext(stub, pull, side_root, side_start):
    stub.be_vnext()
    stub.hold([trace("t", span("root", start=10), span("side", start=side_start, **side_root))])
    assert (pull().errors, stub.fetched()) == ([], ["t"])


@pytest.mark.parametrize(("query", "selected"), [({}, ["agent", "flow"]), ({"workflow": "x"}, ["flow"])])
def test_a_store_that_fails_to_filter_by_type_is_listed_without_that_filter(stub, pull, query, selected):
    stub.be_duckdb()
    stub.hold([run_at("agent", 0, entityId="x"), run_at("flow", 1, parent="tracer", kind="workflow_run", entityId="x")])
    stub.hooks.append(lambda asked: refusal(500) if asked.query.get("spanType") == "workflow_run" else None)
    assert pull(**query) == (selected, [])
