"""Seeded traces whose texts are made of the pieces that the masks look for."""

import json
import random

import pytest

from builders import GENERATED, MASK, UUID, VENDOR_KEY, session_of, span

NAMES = ["password", "token", "apiKey", "key", "signature", "x-api-key", "appid", "user_id", "note", "value", "name"]
HOLDERS = ["requestContext", "providerOptions", "modelSettings", "headers", "error", "message", "traceId", "metadata"]
PIECES = [*NAMES, *': = & ? ; , " \' \\ \\" [ ] { } @ / .'.split(), " ", "\n", "https://", "Bearer ", "API key "]
PIECES += ["monkey", "1234", "kim@shop.test", "é", GENERATED, UUID]
KINDS = ["processor_run", "workflow_step", "scorer_run", "tool_call", "mcp_server_request"]

each_seed = pytest.mark.parametrize("seed", range(20))


def text(dice):
    return "".join(dice.choices(PIECES, k=dice.randrange(12)))


def value(dice, depth=3):
    shape = dice.randrange(4) if depth else 0
    if shape == 0:
        return dice.choice([text(dice), text(dice), dice.choice(NAMES), 1234, None])
    if shape == 1:
        return [value(dice, depth - 1) for _ in range(dice.randrange(4))]
    return {dice.choice(NAMES + HOLDERS): value(dice, depth - 1) for _ in range(dice.randrange(4))}


def spans(dice):
    children = [
        span(f"s{n}", "root", dice.choice(KINDS), input=value(dice), output=value(dice), error={"message": text(dice)})
        for n in range(3)
    ]
    return [span("root", requestContext={"app": value(dice)}), *children]


def shape(value):
    if isinstance(value, dict):
        return {key: None if key == "headers" else shape(member) for key, member in value.items()}
    return [shape(member) for member in value] if isinstance(value, list) else None


@each_seed
def test_masking_keeps_the_shape_of_the_data_and_goes_by_no_order_of_spans(seed):
    dice = random.Random(seed)
    for _ in range(20):
        given = spans(dice)
        session = session_of(*given)
        assert [shape(node.outputs) for node in session.nodes] == [shape(each.get("output")) for each in given]
        assert session_of(*reversed(given)).model_dump_json() == session.model_dump_json()


@each_seed
def test_a_vendors_key_in_an_error_reaches_no_field_whatever_surrounds_it(seed):
    dice = random.Random(seed)
    for _ in range(20):
        error = f"{text(dice)} {VENDOR_KEY} {text(dice)}"
        tool = span("tool", "root", "tool_call", input=text(dice) + VENDOR_KEY, output=json.dumps(error), error=error)
        assert "made-up" not in session_of(*spans(dice), tool).model_dump_json()


@each_seed
def test_masking_only_ever_puts_the_mask_in_place_of_some_of_a_text(seed):
    dice = random.Random(seed)
    for _ in range(50):
        given = rest = text(dice)
        for piece in (
            session_of(span("root", metadata={"note": given}))
            .nodes[0]
            .metadata["mastra"]["metadata"]["note"]
            .split(MASK)
        ):
            assert piece in rest, given
            rest = rest[rest.index(piece) + len(piece) :]
