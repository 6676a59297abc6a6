"""Rows are asked for many traces at once, and are as complete as if each trace had asked for its own."""

import random

import pytest

from builders import at, dumps, model, resumption, run_import, span, trace
from fetch_builders import DAY, fetched, judged_at, parts, prices, rows_of, score, thumb
from mastra_stub import ROW_KINDS, refusal

NOW = 400 * DAY
MOST_REQUESTS_A_TRACE = 1.3


@pytest.fixture(autouse=True, params=["1.51", "1.85"])
def store(request, stub, clock):
    clock.seconds = NOW
    stub.be_vnext(request.param)


def series(count, step=1, start=0, name="t", **fields):
    return [judged_at(f"{name}{number:04}", start + number * step, **fields) for number in range(count)]


def add_row(stub, trace_id, kind, row):
    held = stub.traces[trace_id]
    stub.put(held | {kind: [*held.get(kind, ()), row]})


@pytest.mark.parametrize("step", [0.01, 60, DAY], ids=["a burst", "one a minute", "one a day"])
@pytest.mark.parametrize("is_duckdb", [True, False], ids=["DuckDB", "vNext"])
def test_a_window_costs_little_more_than_one_request_a_trace(stub, step, is_duckdb):
    traces = series(200, step)
    if is_duckdb:
        stub.counts_twice, stub.ties = True, "by page"
    stub.hold(traces)
    assert rows_of(fetched()) == rows_of(traces)
    assert len(stub.requests) <= MOST_REQUESTS_A_TRACE * len(traces)


def test_so_does_an_old_window_with_many_rows_after_it(stub):
    traces = series(200, 60)
    stub.hold(traces + series(600, 60, start=DAY, name="later"))
    assert rows_of(fetched(until=at(DAY))) == rows_of(traces)
    assert len(stub.requests) <= MOST_REQUESTS_A_TRACE * len(traces)


def test_so_do_the_last_minutes_of_a_busy_store(stub):
    traces = series(4000, start=NOW - 4100)
    for number, each in enumerate(traces):
        if number % 10:
            del each["scores"], each["feedback"]
    stub.hold(traces)
    assert rows_of(fetched(since=at(NOW - 300))) == rows_of(traces[-200:])
    assert len(stub.requests) <= MOST_REQUESTS_A_TRACE * 200


def test_so_does_one_of_two_agents(stub):
    traces = series(200, entityId="support")
    stub.hold(traces + series(200, name="other", entityId="sales"))
    assert rows_of(fetched(agent="support")) == rows_of(traces)
    assert len(stub.requests) <= MOST_REQUESTS_A_TRACE * len(traces)


def test_so_do_many_ids_in_any_order(stub):
    traces = series(200, 60)
    stub.hold(traces)
    assert rows_of(fetched(trace_ids=random.Random(0).sample(list(stub.traces), 200))) == rows_of(traces)
    assert len(stub.requests) <= MOST_REQUESTS_A_TRACE * len(traces)


def test_so_does_a_night_in_a_folder_that_holds_the_rest_of_its_window(fill, stub):
    stub.hold(series(100, 60))
    fill()
    stub.put(*series(200, 60, start=DAY, name="new"))
    assert (fill()[::2], list(map(len, parts()))) == ((0, ""), [100, 200])
    assert len(stub.requests) <= MOST_REQUESTS_A_TRACE * 200


@pytest.mark.parametrize(
    "query",
    [
        {"trace_ids": ["few0000"]},
        {"trace_ids": ["few0009", "few0000", "few0005"]},
        {"thread": "rare"},
        {"since": at(1000), "until": at(1010)},
    ],
    ids=["an id", "ids far apart", "a thread", "a short window"],
)
def test_a_small_selection_from_a_large_store_does_not_list_all_its_rows(stub, query):
    traces = series(3000) + series(10, 300, start=0.5, name="few", threadId="rare")
    stub.hold(traces)
    rows = rows_of(fetched(**query))
    assert rows and rows.items() <= rows_of(traces).items()
    assert max(stub.rows_served.values()) <= 400
    assert len(stub.requests) <= 4 * len(rows) + 12


def test_a_trace_that_was_resumed_weeks_later_does_not_list_all_the_metrics_between(stub):
    resumed, later = judged_at("resumed", 0), 20 * DAY
    generation = model("g2", "again", "generation", 10, start=later, end=later + 5)
    resumed["spans"] += trace("resumed", resumption("again", "root", start=later), generation)["spans"]
    resumed["metrics"] += prices("resumed", "g2", later + 5)
    traces = [resumed, *series(50)]
    stub.hold(traces + series(2000, 600, start=DAY, name="between"))
    assert rows_of(fetched(until=at(100))) == rows_of(traces)
    assert stub.rows_served["metrics"] <= 600


@pytest.mark.parametrize("position", [0, 59], ids=["first", "last"])
@pytest.mark.parametrize(
    ("kind", "row_for"),
    [
        pytest.param("feedback", lambda start: thumb("x", 90 * DAY), id="feedback months later"),
        pytest.param("scores", lambda start: score("x", NOW), id="a score just now"),
        pytest.param("feedback", lambda start: thumb("x", NOW + 3600), id="from a clock that is ahead"),
        pytest.param("feedback", lambda start: thumb("x", NOW + 365 * DAY), id="from a clock that is a year ahead"),
        pytest.param("feedback", lambda start: thumb("x", start - 600), id="from a clock that is behind"),
        pytest.param("metrics", lambda start: prices("x", "g", start + 7)[0], id="a metric after the end"),
        pytest.param("metrics", lambda start: prices("x", "root", start)[0], id="a hidden call's metric at the start"),
    ],
)
def test_a_row_comes_along_whenever_it_was_written(stub, position, kind, row_for):
    stub.hold(series(60, start=DAY))
    add_row(stub, f"t{position:04}", kind, row_for(DAY + position))
    assert rows_of(fetched(until=at(DAY + 60))) == rows_of(stub.traces.values())


@pytest.mark.parametrize("written", [0, -5], ids=["at that moment", "just before, in a batch"])
def test_feedback_that_is_stored_during_a_long_fetch_reaches_a_trace_that_is_asked_for_later(stub, clock, written):
    def an_hour_passes():
        clock.sleep(3600)
        add_row(stub, "t0000", "feedback", thumb("newest", clock.seconds))

    stub.hold(series(500))
    stub.when("/traces/t0100", an_hour_passes)
    stub.when("/traces/t0498", lambda: add_row(stub, "t0499", "feedback", thumb("late", clock.seconds + written)))
    assert rows_of(fetched(concurrency=1))["t0499"] == rows_of(stub.traces.values())["t0499"]


def test_rows_that_are_stored_while_new_traces_settle_come_along(stub):
    new = series(30, 0.1, start=NOW - 20, name="new")
    stub.hold(series(60) + [{key: each[key] for key in ("traceId", "spans")} for each in new])
    stub.put(judged_at("marker", NOW - 200) | {"scores": [score("newest", NOW)]})
    stub.when("/traces/new0000", lambda: stub.put(*new), nth=2)
    assert rows_of(fetched()) == rows_of(stub.traces.values())


@pytest.mark.parametrize("ties", ["random", "by page"])
@pytest.mark.parametrize("count", [90, 150], ids=["across two pages", "longer than a page"])
def test_no_row_is_lost_to_the_order_of_a_tie(stub, ties, count):
    traces = series(30) + series(count, 0, start=100, name="tied")
    stub.ties = ties
    stub.hold(traces)
    assert rows_of(fetched(trace_ids=list(stub.traces))) == rows_of(traces)


def test_retention_during_a_listing_of_rows_costs_no_living_row(stub):
    traces, old = series(150, start=100), series(80, name="old")
    stub.hold(old + traces)
    for kind, first in zip(ROW_KINDS, (0, 30, 60), strict=True):
        gone = [each["traceId"] for each in old[first : first + 30]]
        stub.when(f"/{kind}", lambda gone=gone: stub.delete(*gone), nth=2)
    assert rows_of(fetched(since=at(100))) == rows_of(traces)


def with_two_roots(seconds_apart):
    twice = judged_at("twice", 0, parent="tracer")
    twice["spans"] += trace("twice", span("second", "tracer", start=seconds_apart, end=seconds_apart))["spans"]
    return twice


def test_a_trace_that_is_wanted_for_each_of_two_roots_keeps_its_rows(stub):
    stub.hold([with_two_roots(3), *series(10)])
    assert rows_of(fetched()) == rows_of(stub.traces.values())


def test_a_trace_that_fails_for_its_first_root_is_not_delivered_for_its_second_with_fewer_rows(stub):
    stub.hold([with_two_roots(100), *series(60, start=1)])
    stub.when("/feedback", lambda: stub.script("/feedback", refusal(413), refusal(413)), nth=2)
    delivered = rows_of(each for each in fetched(concurrency=1) if "spans" in each)
    assert len(delivered) >= 60
    assert delivered.items() <= rows_of(stub.traces.values()).items()


def test_an_old_date_from_a_cache_costs_no_late_row(stub):
    stale = {"Date": "Sat, 03 Jan 2026 00:00:00 GMT"}
    stub.hold(series(10))
    add_row(stub, "t0003", "feedback", thumb("late", 9 * DAY))
    stub.hooks.append(lambda asked: stub.route(asked)._replace(headers=stale) if asked.path == "/scores" else None)
    assert rows_of(fetched()) == rows_of(stub.traces.values())


def test_a_trace_gives_the_same_session_alone_and_among_others_however_a_tie_is_listed(stub):
    stub.ties = "random"
    stub.hold(series(10))
    stub.put(stub.traces["t0000"] | {"scores": [score(f"s{value}", 5) | {"score": value} for value in range(8)]})
    alone, among_others = fetched(trace_ids=["t0000"]), fetched()[:1]
    assert dumps(run_import(alone)[0]) == dumps(run_import(among_others)[0])


def test_a_row_of_no_trace_joins_none(stub):
    traces = series(60)
    stub.hold([*traces, judged_at("loose", -5) | {"scores": [score("loose", 30) | {"traceId": None}]}])
    assert rows_of(fetched()) == rows_of(traces)


def test_long_ids_do_not_make_a_request_too_long(stub):
    traces = series(100, name="é" * 120)
    stub.hold(traces)
    assert rows_of(fetched()) == rows_of(traces)


@pytest.mark.parametrize("ignored", [{"timestamp"}, {"direction"}, {"timestamp", "direction"}, {"name"}])
def test_a_server_that_ignores_part_of_a_query_for_rows_costs_no_row(stub, ignored):
    traces = series(130)
    stub.hold(traces)
    stub.ignored = ignored
    assert rows_of(fetched(trace_ids=list(stub.traces))) == rows_of(traces)


def random_trace(chance, name):
    start = 1000 + chance.choice([chance.randrange(30), chance.randrange(3600), chance.randrange(30 * DAY)])
    seconds = chance.choice([0, 2, 2, 2, 600, DAY])
    made = judged_at(name, start, seconds, threadId=chance.choice("aaab"))
    for kind, row in (("scores", score), ("feedback", thumb)):
        times = [chance.choice([start + seconds, start + 40 * DAY, 80 * DAY]) for _ in range(chance.randrange(1, 4))]
        made[kind] = [row(f"{name} {number}", written) for number, written in enumerate(times)]
    return made


@pytest.mark.parametrize("seed", range(6))
def test_any_selection_from_any_store_has_exactly_its_own_rows(stub, seed):
    chance = random.Random(seed)
    traces = [random_trace(chance, f"t{number}") for number in range(chance.choice([20, 120, 250]))]
    stub.ties = chance.choice(["random", "by page"])
    stub.hold(traces)
    thread, concurrency = chance.choice([None, "a", "b"]), chance.choice([1, 4, 16])
    selected = [each for each in traces if thread in (None, each["spans"][0]["threadId"])]
    assert rows_of(fetched(thread=thread, concurrency=concurrency)) == rows_of(selected)
