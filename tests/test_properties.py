"""Seeded random span trees, whose true totals are known because they are built from the calls upwards."""

import itertools
import random
from decimal import Decimal

import pytest

from builders import REATTACH, dumps, ids, model, run_import, session_of, span, total, trace

each_seed = pytest.mark.parametrize("seed", range(100))


class RandomRun:
    def __init__(self, seed):
        self.random, self.clock = random.Random(seed), itertools.count()
        self.spans, self.tokens, self.cents = [], 0, 0
        self.agent(None, depth=3)

    def add(self, made, run_id):
        start = next(self.clock) // 2  # Many spans start together.
        self.spans.append(made | {"startedAt": span("", start=start / 100)["startedAt"], "runId": run_id})
        return self.spans[-1]

    def new_id(self):
        return f"{self.random.getrandbits(64):016x}"

    def perhaps(self, count):
        return count if self.random.random() < 0.7 else None

    def agent(self, parent, depth):
        run_id = self.new_id()
        self.add(span(run_id, parent), run_id)
        generation = self.add(model(self.new_id(), run_id, "generation"), run_id)
        used = sum(self.step(generation["spanId"], run_id, depth) for _ in range(self.random.randint(1, 3)))
        cents = self.random.randrange(100)
        generation["attributes"] = model("", "", "generation", self.perhaps(used), cents / 100)["attributes"]
        self.tokens, self.cents = self.tokens + used, self.cents + cents

    def step(self, generation, run_id, depth):
        used, step, tool = self.random.randrange(1000), self.new_id(), self.new_id()
        self.add(model(step, generation, "step", self.perhaps(used)), run_id)
        self.add(model(self.new_id(), step, "inference", used), run_id)
        if depth and self.random.random() < 0.5:
            self.add(span(tool, step, "tool_call"), run_id)
            self.agent(tool, depth - 1)
        return used


@each_seed
def test_each_token_and_each_cent_counts_once(seed):
    run = RandomRun(seed)
    session = session_of(*run.spans)
    assert total(session) == run.tokens
    assert sum(node.cost or 0 for node in session.nodes) == Decimal(run.cents) / 100


@each_seed
def test_totals_survive_a_span_filter(seed):
    run = RandomRun(seed)
    dropped = run.random.choice(["model_step", "model_generation", "tool_call"])
    assert (
        total(session_of(*(each for each in run.spans if each["spanType"] != dropped), params=REATTACH)) == run.tokens
    )


@each_seed
def test_every_span_is_one_node_after_its_parent_whichever_spans_are_lost(seed):
    run = RandomRun(seed)
    spans = [run.spans[0], *(each for each in run.spans[1:] if run.random.random() < 0.8)]
    nodes = session_of(*spans, params=REATTACH).nodes
    assert sorted(ids(nodes)) == sorted(each["spanId"] for each in spans)
    assert all(node.parent_external_id in ids(nodes[:index]) for index, node in enumerate(nodes) if index)


@each_seed
def test_the_order_of_spans_in_the_file_changes_nothing(seed):
    run = RandomRun(seed)
    spans = [each for each in run.spans if each["spanType"] != "model_step" or seed % 2]
    shuffled = run.random.sample(spans, len(spans))
    assert dumps(run_import(trace("t", *shuffled), REATTACH)[0]) == dumps([session_of(*spans, params=REATTACH)])
