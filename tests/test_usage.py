from decimal import Decimal, localcontext

import pytest

from builders import COUNTERS, error_of, model, nodes_of, resumption, session_of, span, total

ROOT = span("root")


def tokens(*spans):
    return {name: node.tokens.input_tokens for name, node in nodes_of(ROOT, *spans).items() if node.tokens}


def costs(*spans):
    return {name: str(node.cost) for name, node in nodes_of(ROOT, *spans).items() if node.cost is not None}


def call(name, parent, count=None, cost=None, start=0, **attributes):
    """A step and its inference, which repeat the same count."""
    step = model(f"{name} step", parent, "step", count, start=start, **attributes)
    return step, model(name, f"{name} step", "inference", count, cost, start=start)


def generation(count=None, cost=None, name="g", parent="root"):
    return model(name, parent, "generation", count, cost)


def test_tokens_on_three_levels_stand_on_the_calls_alone():
    assert tokens(generation(30), *call("a", "g", 10), *call("b", "g", 20)) == {"a": 10, "b": 20}


def test_what_the_calls_do_not_cover_stays_above_them():
    spans = generation(35), *call("a", "g", 10), model("step", "g", "step", 20), model("b", "step", "inference")
    assert tokens(*spans) == {"g": 5, "a": 10, "step": 20}


def test_a_total_that_its_parts_exceed_wins():
    assert tokens(generation(25), *call("a", "g", 10), *call("b", "g", 20)) == {"g": 25}


def test_each_counter_falls_back_on_its_own():
    details = {"inputDetails": {"cacheRead": 4, "cacheWrite": 9}, "outputDetails": {"reasoning": 0}}
    step = model("step", "g", "step", usage={"outputTokens": 3})
    session = session_of(ROOT, generation(10), step, model("a", "step", "inference", usage=details))
    assert [total(session, counter) for counter in COUNTERS] == [10, 3, 4, 0]


def test_a_generation_inside_a_tool_and_hidden_usage_count_on_their_own():
    guard = span("guard", "root", "processor_run", attributes={"internalUsage": {"inputTokens": 7}})
    inner = span("tool", "a step", "tool_call"), generation(500, name="inner", parent="tool")
    assert tokens(guard, generation(10), *call("a", "g", 10), *inner) == {"guard": 7, "a": 10, "inner": 500}


def test_another_runs_call_under_a_generation_is_no_part_of_it():
    foreign = model("foreign", "g", "inference", 4) | {"runId": "2"}
    assert tokens(generation(10) | {"runId": "1"}, foreign) == {"g": 10, "foreign": 4}


@pytest.mark.parametrize("usage", [{}, "[REDACTED]", {"inputTokens": "[REDACTED]"}, {"inputTokens": "***"}])
def test_missing_or_redacted_usage_stays_missing(usage):
    assert tokens(model("g", "root", "generation", usage=usage)) == {}


@pytest.mark.parametrize("count", [-1, 1.5, True, "7", [7]])
def test_a_malformed_count_fails(count):
    assert "span 'g', attributes.usage.inputTokens" in error_of(ROOT, generation(count))


def test_a_session_holds_no_more_tokens_than_kitaru_can_store():
    assert tokens(generation(2**63 - 1)) == {"g": 2**63 - 1}
    assert "more tokens than Kitaru can store" in error_of(ROOT, generation(2**62), generation(2**62, name="h"))


def resumed(first_total, suspended_call, second_total, repeat=20):
    """A run whose calls use 10, 20 and 40 tokens, suspended in the second."""
    spans = [generation(first_total), *call("a", "g", 10, messageId="m")]
    spans += call("b", "g", suspended_call, start=1, messageId="m")
    spans += [resumption("again", "gone"), generation(second_total, name="h", parent="again")]
    spans += call("repeat", "h", repeat) if repeat else ()
    return [*spans, *call("c", "h", 40, start=1, messageId="m")]


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param(resumed(None, None, 70), {"a": 10, "repeat": 20, "c": 40}, id="cumulative"),
        pytest.param(resumed(None, None, 70, repeat=None), {"a": 10, "h": 20, "c": 40}, id="cumulative, declined"),
        pytest.param(resumed(None, None, None), {"a": 10, "repeat": 20, "c": 40}, id="cumulative, aborted"),
        pytest.param(resumed(30, 20, 40), {"a": 10, "b": 20, "c": 40}, id="own"),
        pytest.param(resumed(30, 20, None), {"a": 10, "b": 20, "c": 40}, id="own, still open"),
    ],
)
def test_a_resumed_run_counts_each_call_once(spans, expected):
    assert tokens(*spans) == expected


def test_a_repeated_step_counts_once_where_generations_were_excluded():
    spans = *call("a", "root", 20, messageId="m"), resumption("again", "root"), *call("repeat", "again", 20)
    assert tokens(*spans) == {"a": 20}


def test_a_repeated_call_counts_once_where_steps_were_excluded_too():
    calls = [model(name, parent, "inference", 20) for name, parent in (("a", "root"), ("repeat", "again"))]
    assert tokens(resumption("again", "root"), *calls) == {"a": 20}


@pytest.mark.parametrize(
    ("count", "error", "remainder"),
    [(50, "a processor threw", {}), (51, "a processor threw", {"g": 21}), (50, None, {"g": 20})],
)
def test_a_failed_generation_does_not_count_its_last_call_twice(count, error, remainder):
    spans = generation(count) | {"error": error}, *call("a", "g", 10), *call("b", "g", 20, start=1)
    assert tokens(*spans) == {"a": 10, "b": 20} | remainder


def test_a_cumulative_cost_covers_the_suspended_segment():
    spans = generation(), *call("a", "g"), resumption("again", "g"), generation(9, 0.3, "h", "again"), *call("b", "h")
    assert costs(*spans) == {"root": "0.3"}


def test_cost_stands_on_the_calls_where_that_is_exact():
    assert costs(generation(cost=1.23e-7), *call("a", "g", cost=9)) == {"a": "1.23E-7"}
    assert costs(generation(cost=0.3), *call("a", "g", cost=0.1), *call("b", "g", cost=0.2)) == {"a": "0.1", "b": "0.2"}


TWO_CALLS = generation(cost=0.1), *call("a", "g"), *call("b", "g")


def test_otherwise_the_sum_stands_on_the_root():
    assert costs(*TWO_CALLS, generation(cost=0.2, name="h"), *call("c", "h")) == {"root": "0.3"}


@pytest.mark.parametrize("gap", [generation(5, name="h"), span("p", "root", attributes={"internalUsage": {}})])
def test_a_partial_cost_stays_where_it_is(gap):
    assert costs(*TWO_CALLS, gap) == {"g": "0.1"}


def test_a_sum_is_exact_whatever_the_callers_decimal_context():
    with localcontext(prec=2):
        (root, *_) = session_of(ROOT, generation(cost=1e20), generation(cost=1e-20, name="h")).nodes
    assert root.cost == Decimal("100000000000000000000.00000000000000000001")


@pytest.mark.parametrize(("amount", "unit"), [(1, "EUR"), (1, None), ("[REDACTED]", "USD"), (None, "USD")])
def test_a_cost_that_is_redacted_or_not_in_dollars_is_missing(amount, unit):
    assert costs(model("g", "root", "generation", costContext={"estimatedCost": amount, "costUnit": unit})) == {}


@pytest.mark.parametrize("cost", [-0.1, "free", True, {}, "NaN", "Infinity", "1e131072", "1e-16384"])
def test_a_malformed_cost_fails(cost):
    assert "span 'g', attributes.costContext.estimatedCost" in error_of(ROOT, generation(cost=cost))
