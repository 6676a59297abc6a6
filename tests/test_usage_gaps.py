"""What Mastra's totals leave out."""

from decimal import Decimal

import pytest

from builders import model, nodes_of, session_of, span, total


def is_complete(session):
    return session.metadata["mastra"]["cost_complete"]


def tries(parent, *tokens):
    return [model(f"try{n}", parent, "inference", used, start=n, stepIndex=0) for n, used in enumerate(tokens)]


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize(("counted", "complete"), [(4, False), (7, True)])
def test_billed_tries_count_once_whether_or_not_the_generation_holds_them(has_steps, counted, complete):
    calls = [model("step", "g", "step"), *tries("step", 1, None, 2, 4)] if has_steps else tries("g", 1, None, 2, 4)
    session = session_of(span("root"), model("g", "root", "generation", counted, cost=1), *calls)
    on_calls = [node.tokens and node.tokens.input_tokens for node in session.nodes if node.node_type == "llm_call"]
    assert (on_calls, total(session), is_complete(session)) == ([1, None, 2, 4], 7, complete)
    assert sum(node.cost or 0 for node in session.nodes) == 1


@pytest.mark.parametrize(("generations_input", "reasoning"), [(3, 41), (4, 21)])
def test_the_calls_reasoning_wins_where_they_add_up_to_the_generation(generations_input, reasoning):
    def used(tokens, thinking):
        return {"inputTokens": tokens, "outputDetails": {"reasoning": thinking}}

    calls = [model("a", "g", "inference", usage=used(1, 20)), model("b", "g", "inference", usage=used(2, 21))]
    session = session_of(span("root"), model("g", "root", "generation", usage=used(generations_input, 21)), *calls)
    assert total(session, "reasoning_tokens") == reasoning


@pytest.mark.parametrize(
    ("more", "complete"),
    [
        ([model("b", "g", "inference", finishReason="stop", usage={})], False),
        ([model("b", "g", "inference", finishReason="error"), span("chunk", "b", "model_chunk")], False),
        ([model("b", "g", "inference", usage={})], False),
        ([model("b", "g", "inference", finishReason="error")], True),
        ([model("b", "g", "inference", finishReason="retry")], True),
    ],
)
def test_cost_is_incomplete_where_a_model_answered_without_usage(more, complete):
    generation = model("g", "root", "generation", 5, cost=1, usageIncomplete=True)
    assert is_complete(session_of(span("root"), generation, model("a", "g", "inference", 5), *more)) is complete


@pytest.mark.parametrize("flag", [True, False])
def test_without_calls_the_generation_says_whether_its_usage_is_whole(flag):
    generation = model("g", "root", "generation", 5, cost=1, usageIncomplete=flag)
    assert is_complete(session_of(span("root"), generation)) is not flag


def test_a_run_without_messages_keeps_the_figures_that_only_its_generation_has():
    session = session_of(span("root", input=[]), model("g", "root", "generation", 5, cost=1), model("s", "g", "step"))
    assert (total(session), sum(node.cost or 0 for node in session.nodes)) == (5, 1)


def test_a_generation_whose_cost_stands_elsewhere_keeps_its_own_figure():
    outer = [model("g", "root", "generation", 3, cost=0.25), *(model(n, "g", "inference", 1) for n in "abc")]
    inner = [span("sub", "root"), model("h", "sub", "generation", 1, cost=1e-7), model("d", "h", "inference", 1)]
    nodes = nodes_of(span("root"), *outer, *inner)
    assert nodes["root"].cost == Decimal("0.2500001")
    assert [nodes[name].metadata["mastra"]["cost"] for name in "gh"] == ["0.25", "0.0000001"]


def test_failed_tries_count_where_each_has_a_step_of_its_own_and_no_total_holds_them():
    spans = [span("root"), model("g", "root", "generation", 1)]
    for tokens, reason in ((1, "tool-calls"), (2, "error"), (4, "error")):
        spans += [
            model(f"s{tokens}", "g", "step"),
            model(f"c{tokens}", f"s{tokens}", "inference", tokens, finishReason=reason),
        ]
    assert total(session_of(*spans)) == 7


def test_a_generations_zero_does_not_make_up_for_a_call_without_usage():
    call = model("call", "g", "inference", finishReason="stop")
    assert not is_complete(session_of(span("root"), model("g", "root", "generation", 0), call))
