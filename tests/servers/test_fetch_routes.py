"""Routes that a store lacks, that a token may not read, or that a proxy only seems to lack."""

import json

import pytest

from builders import at, span, trace
from fetch_builders import fetched, judged_at, parts, rows_of
from importer import InvalidImport
from loopback import Answer
from mastra_stub import ROW_KINDS, refusal

ROUTES = (*ROW_KINDS, "branches")
NOT_MASTRAS_WORD = {
    "plain 404": Answer(404, b"404 Not Found"),
    "404 with an error": refusal(404, "Not Found"),
    "404 with a message": Answer(404, {"message": "no Route matched with those values"}),
    "404 with a code": Answer(404, {"code": 404, "message": "The current request is not defined by this API."}),
    "a page": Answer(200, b"<h1>Back soon</h1>"),
}

each_route = pytest.mark.parametrize("route", ROUTES)
each_proxy_answer = pytest.mark.parametrize("answer", NOT_MASTRAS_WORD.values(), ids=NOT_MASTRAS_WORD)


@pytest.fixture
def traces(stub):
    """Thirty traces with rows of every kind. Only `/branches` shows the last."""
    traces = [judged_at(f"t{number:02}", number) for number in range(29)]
    traces.append(judged_at("outside", 29, parent="tracer"))
    stub.be_duckdb()
    stub.hold(traces)
    return traces


def without(route, traces):
    if route == "branches":
        return traces[:-1]
    return [{key: value for key, value in each.items() if key != route} for each in traces]


@each_route
@each_proxy_answer
def test_a_proxys_passing_answer_to_the_first_request_for_a_route_costs_nothing(stub, traces, route, answer):
    stub.script(f"/{route}", answer)
    assert rows_of(fetched()) == rows_of(traces)


@each_route
@pytest.mark.parametrize("body", [b"<h1>Not Implemented</h1>", {"error": "Not Implemented"}], ids=["page", "JSON"])
def test_a_proxys_passing_501_is_not_taken_for_a_missing_route(stub, traces, route, body):
    stub.script(f"/{route}", Answer(501, body))
    assert rows_of(fetched()) == rows_of(traces)


@each_proxy_answer
def test_a_proxys_passing_answer_does_not_cost_the_scores_of_a_store_without_their_route(stub, answer):
    stub.hold([judged_at("a", 0), judged_at("b", 1)])
    stub.script("/traces/a/root/scores", answer)
    assert [len(each.get("scores", ())) for each in fetched(concurrency=1)] == [1, 1]


@each_proxy_answer
def test_a_proxys_passing_answer_does_not_cost_a_trace(stub, traces, answer):
    stub.script("/traces/t07", answer)
    assert rows_of(fetched()) == rows_of(traces)


@pytest.mark.parametrize("kind", ROW_KINDS)
def test_a_route_that_has_answered_is_never_taken_for_missing(stub, kind):
    traces = [judged_at(f"t{number:03}", number) for number in range(250)]
    stub.be_duckdb()
    stub.hold(traces)
    stub.when("/traces/t200", lambda: stub.always(f"/{kind}", NOT_MASTRAS_WORD["plain 404"]))
    payloads = fetched()
    delivered = rows_of(each for each in payloads if "spans" in each)
    assert delivered.items() <= rows_of(traces).items()
    assert len(delivered) == len(traces) or "spans" not in payloads[-1]


@pytest.mark.parametrize("route", ["metrics", "feedback", "branches"])
@each_proxy_answer
def test_a_route_that_stays_away_while_the_server_answers_is_absent(stub, clock, traces, route, answer):
    stub.always(f"/{route}", answer)
    assert rows_of(fetched()) == rows_of(without(route, traces))
    assert len(stub.asked(f"/{route}")) <= 3
    assert clock.waited < 10


@each_route
@pytest.mark.parametrize("status", [400, 403])
def test_a_route_that_keeps_refusing_ends_the_fetch_with_one_error_that_names_it(stub, pull, traces, route, status):
    stub.always(f"/{route}", refusal(status, "Missing required permission"))
    imported, (error,) = pull()
    assert imported == []
    assert [words for words in (f"/{route}", f"--skip {route}", f"--since {at(0)}") if words not in error] == []


@each_route
@pytest.mark.parametrize("status", [400, 403])
def test_a_route_that_refuses_once_costs_nothing(stub, traces, route, status):
    stub.script(f"/{route}", refusal(status))
    assert rows_of(fetched()) == rows_of(traces)


@pytest.mark.parametrize(("route", "parameter"), [("metrics", "name"), ("branches", "spanType")])
def test_a_route_that_refuses_a_parameter_of_every_request_is_named_too(stub, pull, traces, route, parameter):
    stub.hooks.append(lambda asked: refusal(400) if asked.path == f"/{route}" and parameter in asked.query else None)
    (error,) = pull().errors
    assert f"--skip {route}" in error


def test_a_refusal_of_the_runs_own_scores_ends_the_fetch_with_the_same_remedy(stub, pull, traces):
    stub.routes = set()
    stub.hooks.append(lambda request: refusal(403) if request.path.endswith("/root/scores") else None)
    (error,) = pull().errors
    assert "--skip scores" in error


def test_a_refused_route_ends_a_fetch_by_id_too(cli, stub, traces):
    stub.always("/feedback", refusal(403))
    status, output, errors = cli("fetch", "--trace-id", "t00", "--trace-id", "t01")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert "--skip feedback" in errors


def test_a_folder_takes_nothing_while_a_route_is_refused_and_everything_once_it_is_skipped(fill, stub, traces):
    stub.always("/feedback", refusal(403))
    assert (fill()[0], parts()) == (2, [])
    assert (fill("--skip", "feedback")[::2], parts()) == ((0, ""), [list(stub.traces)])


@each_route
def test_a_skipped_route_is_not_asked_and_all_else_arrives(stub, traces, route):
    assert rows_of(fetched(skip=[route])) == rows_of(without(route, traces))
    assert [request.path for request in stub.requests if request.path.endswith(f"/{route}")] == []


def test_the_command_skips_several_routes(cli, stub, traces):
    status, output, _ = cli("fetch", "--trace-id", "t00", "--skip", "metrics", "--skip", "scores")
    assert (status, list(json.loads(output))) == (0, ["traceId", "spans", "feedback"])


@pytest.mark.parametrize("skip", ["metrics", ["traces"], [["metrics"]], {"metrics": True}])
def test_only_a_list_of_those_routes_can_be_skipped(stub, pull, skip):
    with pytest.raises(InvalidImport, match="skip cannot be"):
        pull(skip=skip)
    assert stub.requests == []


@pytest.mark.parametrize("path", ["/metrics", "/scores", "/feedback", "/traces/a/root/scores"])
@pytest.mark.parametrize("total", [None, 101, 10**9])
def test_rows_whose_pages_never_end_fail_their_trace(stub, pull, path, total):
    stub.routes = set() if path.startswith("/traces") else set(ROW_KINDS)
    stub.hold([judged_at("a", 0)])

    def new_row_on_every_page(request):
        if request.path == path and len(stub.requests) < 5000:
            row = {"traceId": "a", "id": str(len(stub.requests)), "timestamp": at(2)}
            return Answer(200, {path.split("/")[-1]: [row], "pagination": {"total": total, "hasMore": True}})

    stub.hooks.append(new_row_on_every_page)
    imported, (error,) = pull()
    assert (imported, error[:9]) == ([], "trace 'a'")
    assert len(stub.requests) < 5000


@pytest.mark.parametrize("kind", ROW_KINDS)
def test_a_listing_of_rows_that_never_ends_is_given_up_and_each_trace_asks_for_its_own(stub, traces, kind):
    def later_row_on_every_page(request):
        if request.path == f"/{kind}" and "traceId" not in request.query and len(stub.requests) < 3000:
            row = {"traceId": "t00", "id": str(len(stub.requests)), "timestamp": at(len(stub.requests) / 1000)}
            return Answer(200, {kind: [row], "pagination": {"hasMore": True}})

    stub.hooks.append(later_row_on_every_page)
    payloads = fetched()
    assert len(stub.requests) < 3000
    assert rows_of(payloads) == rows_of(traces)


def test_a_list_of_traces_whose_pages_never_end_ends_the_fetch(stub, pull):
    def new_row_on_every_page(request):
        if len(stub.requests) < 5000:
            (row,) = trace(f"t{len(stub.requests)}", span("root", kind="scorer_run"))["spans"]
            return Answer(200, {"spans": [row], "pagination": {"hasMore": True}})

    stub.hooks.append(new_row_on_every_page)
    assert at(0) in pull().errors[0]
    assert len(stub.requests) < 5000
