from decimal import Decimal, localcontext

import pytest

from builders import COUNTERS, REATTACH, at, error_of, model, nodes_of, resumption, session_of, span, total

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
        pytest.param(resumed(30, 20, 40), {"a": 10, "repeat": 20, "c": 40}, id="own"),
        pytest.param(resumed(30, 20, None), {"a": 10, "repeat": 20, "c": 40}, id="own, still open"),
    ],
)
def test_a_resumed_run_counts_each_call_once(spans, expected):
    assert tokens(*spans) == expected


def calls(*spans):
    return [name for name, node in nodes_of(ROOT, *spans).items() if node.node_type == "llm_call"]


@pytest.mark.parametrize("spans", [resumed(None, None, 70), resumed(30, 20, 40)], ids=["cumulative", "own"])
def test_of_an_approved_calls_two_records_the_one_with_the_answer_is_the_call(spans):
    assert calls(*spans) == ["a", "repeat", "c"]


def test_a_declined_call_has_no_second_record_and_stays_a_call():
    assert calls(*resumed(None, None, 70, repeat=None)) == ["a", "b", "c"]


def test_a_step_with_a_message_id_is_a_new_call_even_if_it_used_as_much_as_the_suspended_one():
    first = generation(20), *call("a", "g", 20, messageId="m")
    second = resumption("again", "root"), generation(20, name="h", parent="again"), *call("b", "h", 20, messageId="n")
    assert tokens(*first, *second) == {"a": 20, "b": 20}


def test_a_step_that_used_another_amount_is_no_repeat():
    assert tokens(*resumed(30, 20, 61, repeat=21)) == {"a": 10, "b": 20, "repeat": 21, "c": 40}


def test_a_repeat_is_found_past_a_segment_that_only_ran_a_tool():
    first = generation(20), *call("a", "g", 20, messageId="m")
    second = resumption("second", "root"), generation(name="h", parent="second")
    third = resumption("third", "root", start=300), generation(5, name="i", parent="third"), *call("repeat", "i", 20)
    assert tokens(*first, *second, *third) == {"repeat": 20, "i": 5}


def test_an_approved_call_is_one_call_where_the_provider_reports_no_usage():
    again = resumption("again", "root"), *call("repeat", "again", finishReason="tool-calls")
    assert calls(*call("a", "root", messageId="m"), *again) == ["repeat"]


@pytest.mark.parametrize(("tool_start", "expected"), [(200, ["b"]), (202, ["a", "b"])], ids=["approved", "declined"])
def test_without_steps_and_counts_a_repeat_is_known_by_the_tool_that_ran_before_it(tool_start, expected):
    again = resumption("again", "root"), span("tool", "again", "tool_call", tool_start, 300)
    assert (
        calls(model("a", "root", "inference"), *again, model("b", "again", "inference", 20, None, 201, 300)) == expected
    )


@pytest.mark.parametrize("start", [{"input": []}, {"name": "support (resumed)"}], ids=["core 1.10", "marked"])
@pytest.mark.parametrize(
    ("count", "expected", "cost"),
    [(70, {"repeat": 20, "c": 40}, None), (60, {"repeat": 20, "c": 40}, "1"), (40, {"c": 40}, "1")],
    ids=["cumulative", "nothing finished before", "own"],
)
def test_a_resumption_in_a_new_trace_counts_only_what_the_first_trace_does_not(start, count, expected, cost):
    spans = generation(count, 1), *call("repeat", "g", 20), *call("c", "g", 40, start=1, messageId="m")
    nodes = session_of(span("root") | start, *spans).nodes
    assert {node.external_id: node.tokens.input_tokens for node in nodes if node.tokens} == expected
    assert next((str(node.cost) for node in nodes if node.cost), None) == cost


def test_a_durable_agent_that_another_process_resumed_counts_its_own_steps():
    empty = span("root", input=[], end=None), model("g", "root", "generation", end=None)
    again = resumption("again", None), generation(70, name="h", parent="again"), *call("c", "h", 40, messageId="m")
    assert total(session_of(*empty, *again)) == 40


def test_a_total_is_kept_where_the_first_segment_is_here_but_its_open_step_was_never_stored():
    again = resumption("again", "gone"), generation(60, name="h", parent="again"), *call("c", "h", 40, messageId="m")
    assert total(session_of(span("root", input="Hi"), generation(), *again)) == 60


def cache(parent, hit, step=0):
    fields = {"input": {"stepNumber": step}, "output": {"shortCircuited": hit}}
    return span(f"cache {parent} {step}", parent, "processor_run", **fields)


def test_a_cache_hit_is_no_call_and_its_generation_loses_its_tokens_and_cost():
    spans = generation(30, 1), *call("hit", "g", 10), *call("miss", "g", 20, start=1)
    spans += cache("hit step", True), cache("miss step", False)
    assert (calls(*spans), tokens(*spans), costs(*spans)) == (["miss"], {"miss": 20}, {})


def test_without_steps_a_cache_hit_is_found_by_its_number():
    inferences = [model(f"call {number}", "g", "inference", 10 + number, stepIndex=number) for number in (0, 1)]
    assert tokens(generation(21), *inferences, cache("g", False), cache("g", True, step=1)) == {"call 0": 10}


def test_a_classifier_counts_on_its_own_and_an_embedding_does_not():
    usage = {"attributes": {"usage": {"inputTokens": 7}}}
    spans = span("classifier", "root", "classifier_evaluation", **usage), span("rag", "root", "rag_embedding", **usage)
    assert tokens(generation(10), *spans) == {"g": 10, "classifier": 7}


def test_a_repeated_step_counts_once_where_generations_were_excluded():
    spans = *call("a", "root", 20, messageId="m"), resumption("again", "root"), *call("repeat", "again", 20)
    assert tokens(*spans) == {"repeat": 20}


def test_a_repeated_call_counts_once_where_steps_were_excluded_too():
    calls = [model(name, parent, "inference", 20) for name, parent in (("a", "root"), ("repeat", "again"))]
    assert tokens(resumption("again", "root"), *calls) == {"repeat": 20}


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


@pytest.mark.parametrize(
    "free",
    [
        [model("h", "root", "generation", finishReason="error")],
        [generation(5, 1, "h"), *call("hit", "h", 5), cache("hit step", True)],
    ],
    ids=["failed", "cached"],
)
def test_a_generation_that_used_nothing_leaves_no_gap_in_the_sum(free):
    assert costs(*TWO_CALLS, *free) == {"root": "0.1"}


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


def test_a_cache_hit_without_a_processors_span_is_known_by_its_empty_request():
    step, hit = call("hit", "g", 10)
    assert tokens(generation(10), step, hit | {"input": {}}) == {}


def test_a_durable_agents_cache_hit_is_marked_beside_its_step():
    spans = generation(30), *call("a", "g", 10, stepIndex=0), *call("hit", "g", 20, start=1, stepIndex=1)
    assert tokens(*spans, cache("g", True, step=1)) == {"a": 10}


@pytest.mark.parametrize("spans", [resumed(None, None, 70), resumed(30, 20, 40)], ids=["cumulative", "own"])
def test_a_cache_hit_that_waited_for_approval_is_not_billed_through_its_repeat(spans):
    assert tokens(*spans, cache("b step", True)) == {"a": 10, "c": 40}


def test_without_steps_a_durable_agents_next_call_is_no_repeat_even_if_it_used_as_much():
    first, second = model("a", "root", "inference", 20), model("b", "again", "inference", 20, stepIndex=1)
    assert tokens(first, resumption("again", "root"), second) == {"a": 20, "b": 20}


def test_a_suspended_generation_with_a_cost_but_no_usage_is_not_carried_over():
    again = resumption("again", "root"), generation(cost=0.2, name="h", parent="again")
    assert costs(generation(cost=0.1), *again) == {"root": "0.3"}


@pytest.mark.parametrize(("reason", "expected"), [("aborted", {"a": 10, "b": 20}), ("stop", {"g": 10})])
def test_an_aborted_generations_total_leaves_out_the_call_whose_tool_was_cut_off(reason, expected):
    spans = model("g", "root", "generation", 10, finishReason=reason), *call("a", "g", 10), *call("b", "g", 20, start=1)
    assert tokens(*spans) == expected


@pytest.mark.parametrize(("number", "expected"), [(0, ["a"]), (1, ["a", "b"])])
def test_an_empty_open_step_under_the_last_ones_number_is_no_call(number, expected):
    stray = model("stray", "g", "step", start=1, end=None, stepIndex=number), model("b", "stray", "inference", start=1)
    assert calls(generation(), *call("a", "g", stepIndex=0), *stray) == expected


def test_a_judges_bare_step_after_the_generation_does_not_count():
    assert tokens(generation(10), model("judge", "root", "step", 99, start=100, end=110)) == {"g": 10}


@pytest.mark.parametrize("lost", ["root", "again"])
def test_a_resumed_run_that_lost_one_segments_span_keeps_its_ending_and_its_total(lost):
    run = {"runId": "1", "entityId": "support"}
    spans = [span("root", input="Hi", output={"status": "suspended"}), *resumed(None, None, 70)]
    for each in spans:
        each |= run | ({"parentSpanId": "root"} if each["spanId"] == "again" else {})
        if each["spanId"] == "g":
            each["attributes"]["finishReason"] = "suspended"
        if each["spanId"] == "h":
            each |= {"metadata": {"resumed": True}, "startedAt": at(200), "endedAt": at(300)}
    left = [each for each in spans if each["spanId"] != lost]
    session = session_of(*left, params=REATTACH)
    assert (session.status, total(session)) == ("completed", 70)
    assert "missing_parents" in error_of(*left)


def test_hidden_calls_add_to_the_tokens_of_the_model_span_that_holds_them():
    assert tokens(model("g", "root", "generation", 10, internalUsage={"inputTokens": 7})) == {"g": 17}


def test_a_generation_that_reported_nothing_may_have_cost_something():
    assert costs(*TWO_CALLS, generation(name="h"), *call("c", "h")) == {"g": "0.1"}


def test_with_hidden_inputs_a_resumption_on_core_1_10_is_known_by_the_tool_beside_its_steps():
    steps = model("repeat", "g", "step", 20), model("c", "g", "step", 40, start=1, messageId="m")
    assert tokens(generation(70), span("tool", "g", "tool_call"), *steps) == {"repeat": 20, "c": 40}
