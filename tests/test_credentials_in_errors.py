import json

import pytest

from builders import GENERATED, MASK, UUID, VENDOR_KEY, nodes_of, session_of, span


def question_and_error(quoted, layout):
    """Import a run that asks about a text, and fails with an error that quotes it."""
    session = session_of(span("root", input=f"Look up {quoted}", error={"message": layout.format(quoted)}))
    return session.inputs, session.error


@pytest.mark.parametrize(
    ("layout", "quoted"),
    [
        ("Could not reset password: {} is unknown", "kim@shop.test"),
        ("Could not read secret: '{}'", "prod/db/main"),
        ("Error reading secret: {}", "AccessDeniedException"),
        ("Could not refresh token: {}", "invalid_grant"),
        ('Validation failed: {{"password":["{}"]}}', "is too short"),
        ("Tool reset-password: {} is unknown", "kim@shop.test"),
        ('Error: resetPassword: "{}" is unknown', "kim@shop.test"),
        ("Failed authorization: {} has left", "kim@shop.test"),
        ("WWW-Authenticate: Bearer {}", "error=invalid_token"),
        ("No ring bearer {}", "SKU-4471-BLUE"),
        ("Unknown article {}", "sk-2210-RED-M-2027"),
        ("GET https://shop.test/orders?customer_id={} failed", GENERATED),
        ("GET https://shop.test/orders?pageToken={} failed", GENERATED),
        ("GET https://shop.test/search?q={} failed", "mountain-bike-2027"),
    ],
)
def test_an_ordinary_error_changes_nothing(layout, quoted):
    assert question_and_error(quoted, layout) == (f"Look up {quoted}", layout.format(quoted))


@pytest.mark.parametrize(
    ("layout", "quoted"),
    [
        ("Unknown token: {}", GENERATED),
        ('Duplicate entry {{ key: "{}" }}', GENERATED),
        ("GET https://weather.test/v2?q=Oslo&appid={} returned 401", GENERATED),
        ("GET https://maps.test/v1?ak={}.", GENERATED),
        *(("No answer for ?secret={}", text) for text in ("postgres", "prod/db/main", UUID)),
    ],
)
def test_what_is_not_proven_to_be_a_secret_is_masked_in_the_error_alone(layout, quoted):
    assert question_and_error(quoted, layout) == (f"Look up {quoted}", layout.format(MASK))


@pytest.mark.parametrize(
    ("layout", "quoted"),
    [
        ("Rejected {}", VENDOR_KEY),
        ("Invalid API key: {}", GENERATED),
        ("Sent Bearer {}.", "abc-12345"),
        ("Sent x-api-key: {}", "abc-12345"),
        ("No route to postgres://app:{}@db/x", "Winter2027!"),
        ("Login failed for user=sa;password={}", "Winter2027!"),
    ],
)
def test_a_proven_secret_is_masked_wherever_the_trace_repeats_it(layout, quoted):
    assert question_and_error(quoted, layout) == (f"Look up {MASK}", layout.format(MASK))


def test_an_errors_text_is_masked_where_the_trace_repeats_it_even_as_json():
    def repeats(secret):
        message = f'GET "https://weather.test/v2?appid={secret}" failed'
        return message, [f"Error: {message}", json.dumps({"result": message})]

    message, prompt = repeats(GENERATED)
    tool, step = span("tool", "root", "tool_call", error=message), span("step", "root", "model_step", input=prompt)
    nodes = nodes_of(span("root"), tool, step)
    assert (nodes["tool"].error, nodes["step"].inputs) == repeats(MASK)


def test_a_detail_that_only_may_be_a_credential_is_masked_in_the_error_alone():
    session = session_of(span("root", input=GENERATED, error={"message": "Taken", "details": {"key": GENERATED}}))
    assert (session.inputs, session.nodes[0].metadata["mastra"]["error"]["details"]) == (GENERATED, {"key": MASK})


def test_a_key_that_an_error_echoes_is_masked_wherever_the_trace_repeats_it():
    message = f"Incorrect API key provided: {VENDOR_KEY}."
    error = {"message": message, "details": {"body": json.dumps({"error": f"a\n{VENDOR_KEY}"})}}
    tool = span("tool", "root", "tool_call", input={"q": "hi"}, output=f"bad:{VENDOR_KEY}x", outputPreview=VENDOR_KEY)
    session = session_of(span("root", error=error, errorPreview=message), tool)
    assert session.error == f"Incorrect API key provided: {MASK}."
    assert "made-up" not in session.model_dump_json()
    assert session.nodes[1].attributes == {"outputs_bounded": True}


@pytest.mark.parametrize("kind", ["memory_operation", "processor_run", "workflow_loop"])
def test_an_error_that_an_earlier_turn_left_in_memory_is_masked_too(kind):
    def recalled(secret):
        return {"messages": [{"parts": [{"type": "error", "error": {"message": f"Bad key {secret}"}}]}]}

    nodes = nodes_of(span("root", output=VENDOR_KEY), span("recall", "root", kind, output=recalled(VENDOR_KEY)))
    assert (nodes["recall"].outputs, nodes["root"].outputs) == (recalled(MASK), MASK)


def test_a_key_that_a_tripwire_quotes_reaches_no_field():
    root = span("root", name=VENDOR_KEY, input=VENDOR_KEY, output={"tripwire": {"reason": f"Found {VENDOR_KEY}"}})
    assert "made-up" not in session_of(root).model_dump_json()


def test_a_key_that_a_rejected_call_quotes_reaches_no_field():
    output = {"error": True, "message": f"Not a number: {VENDOR_KEY}"}
    tool = span("tool", "root", "tool_call", input=VENDOR_KEY, output=output, attributes={"success": False})
    assert "made-up" not in session_of(span("root"), tool).model_dump_json()


def test_hundreds_of_echoed_keys_are_all_masked():
    tools = [span(f"t{n}", "root", "tool_call", input=f"{VENDOR_KEY}{n}", error=f"{VENDOR_KEY}{n}") for n in range(300)]
    assert "made-up" not in session_of(span("root"), *tools).model_dump_json()


def test_a_tools_error_is_masked_where_a_later_turn_recalls_it():
    def history(password):
        result = {"type": "tool-result", "output": {"type": "error-text", "value": f"postgres://app:{password}@db"}}
        return {"messages": [{"role": "tool", "content": [result]}]}

    generation = span("g", "root", "model_generation", input=history("Winter2027!"))
    assert nodes_of(span("root"), generation)["g"].inputs == history(MASK)


def test_hundreds_of_errors_change_nothing_that_they_do_not_hold():
    tools = [span(f"t{n}", "root", "tool_call", error=f"GET /x?cust={GENERATED}{n}") for n in range(300)]
    assert session_of(span("root", input="The docs say password=example"), *tools).inputs.endswith("=example")
