import pytest

from builders import error_of, model, nodes_of, session_of, span


def node_of(kind, **fields):
    return nodes_of(span("root"), span("it", "root", kind, **fields))["it"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("model_inference", ("llm_call", None, None)),
        *((f"{prefix}tool_call", ("tool_call", "id", None)) for prefix in ("", "mcp_", "client_", "provider_")),
        ("agent_run", ("subagent_call", None, "id")),
        *((kind, ("span", None, None)) for kind in ("model_generation", "model_step", "workflow_run")),
    ],
)
def test_the_span_type_decides_the_node_type(kind, expected):
    node = node_of(kind, entityId="id")
    assert (node.node_type, node.tool_name, node.subagent_id) == expected


@pytest.mark.parametrize("output", [0, False, None, "", [3, 1, 2]])
def test_values_stay_as_exported(output):
    node = node_of("tool_call", input={"value": "3"}, output=output, attributes={"success": True})
    assert (node.inputs, repr(node.outputs), node.attributes) == ({"value": "3"}, repr(output), {"success": True})


def test_a_long_sub_agent_id_is_cut_with_a_warning():
    session = session_of(span("root"), span("sub", "root", entityId="x" * 256))
    assert session.nodes[1].subagent_id == "x" * 255
    assert "subagent_id" in session.metadata["mastra"]["warnings"][0]


@pytest.mark.parametrize(("response", "expected"), [("gpt-2026", "gpt-2026"), ("", "gpt"), (None, "gpt")])
def test_the_model_is_the_one_that_responded_or_else_the_one_requested(response, expected):
    attributes = {"model": "gpt", "responseModel": response, "provider": "openai.chat", "parameters": {"topP": 1}}
    node = node_of("model_inference", attributes=attributes)
    assert (node.requested_model, node.model, node.model_provider) == ("gpt", expected, "openai")
    assert node.model_params == {"topP": 1}


def test_after_a_fallback_the_model_is_the_one_that_answered():
    step = span("step", "root", "model_step", metadata={"modelMetadata": {"modelId": "spare", "modelProvider": "b"}})
    node = nodes_of(span("root"), step, model("call", "step", "inference", model="main", provider="a"))["call"]
    assert (node.requested_model, node.model, node.model_provider) == ("main", "spare", "b")


def test_without_inference_spans_the_generation_and_its_step_name_the_model_that_answered():
    step = span("step", "g", "model_step", metadata={"modelMetadata": {"modelId": "spare"}})
    nodes = nodes_of(span("root"), model("g", "root", "generation", model="main"), step)
    assert (nodes["g"].requested_model, nodes["g"].model, nodes["step"].model) == ("main", "spare", "spare")


@pytest.mark.parametrize(("last_model", "expected"), [("gpt", "gpt-2026"), ("claude", "gpt")])
def test_a_call_takes_the_served_name_from_a_generation_that_names_its_model(last_model, expected):
    generation = model("g", "root", "generation", model=last_model, responseModel=f"{last_model}-2026")
    nodes = nodes_of(
        span("root"), generation, model("step", "g", "step"), model("call", "step", "inference", model="gpt")
    )
    assert (nodes["call"].requested_model, nodes["call"].model) == ("gpt", expected)


ASKED, ANSWER = [{"role": "user", "content": "Hi"}], {"text": "Hello"}
STEP = span("step", "root", "model_step", input=ASKED, output=ANSWER)


@pytest.mark.parametrize(("own", "taken"), [({"input": ASKED}, "output"), ({"output": ANSWER}, "input")])
def test_a_call_takes_its_missing_side_from_its_step_and_says_so(own, taken):
    node = nodes_of(span("root"), STEP, span("call", "step", "model_inference", **own))["call"]
    assert (node.inputs, node.outputs, node.metadata["mastra"]["takenFromStep"]) == (ASKED, ANSWER, [taken])
    assert (node.input_text_selector, node.output_text_selector) == ("/0/content", "/text")


@pytest.mark.parametrize("mark", [{"error": "401"}, {"attributes": {"finishReason": "error"}}])
def test_a_failed_call_does_not_take_its_steps_answer(mark):
    assert nodes_of(span("root"), STEP, span("call", "step", "model_inference", **mark))["call"].outputs is None


def test_only_a_steps_last_try_takes_its_answer():
    nodes = nodes_of(span("root"), STEP, *(model(f"try {n}", "step", "inference", start=n) for n in (1, 2)))
    assert (nodes["try 1"].outputs, nodes["try 2"].outputs) == (None, ANSWER)


def test_a_model_name_that_is_no_text_fails():
    assert "span 'g', model: 7 is not text" in error_of(span("root"), model("g", "root", "generation", model=7))


PARTS = [{"type": "file"}, {"type": "text", "text": "Hi"}]


@pytest.mark.parametrize(
    ("given", "selector"),
    [
        ("Hi", ""),
        (["Hello", "Hi"], "/1"),
        ({"role": "user", "content": "Hi"}, "/content"),
        (
            [{"role": "user", "content": "Old"}, {"role": "user", "content": PARTS}, {"role": "tool"}],
            "/1/content/1/text",
        ),
        ([{"role": "user", "parts": PARTS}], "/0/parts/1/text"),
        ([{"role": "user", "content": {"format": 2, "parts": PARTS}}], "/0/content/parts/1/text"),
        ([{"role": "user", "content": PARTS[:1]}], None),
        ({"contents": "Hi", "type": "user"}, "/contents"),
        ({"approved": True}, None),
    ],
)
def test_the_input_selector_points_at_the_newest_user_text(given, selector):
    assert session_of(span("root", input=given)).input_text_selector == selector


def test_a_generation_shows_its_prompt_answer_and_reasoning():
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    output = {"text": "Hello", "reasoning": [{"payload": {"text": "Hm"}}, {"payload": {}}, {"text": "Ah"}]}
    node = node_of("model_generation", input={"messages": messages}, output=output)
    assert (node.system_prompt_selector, node.input_text_selector) == ("/messages/0/content", "/messages/1/content")
    assert node.output_text_selector == "/text"
    assert node.reasoning_selectors == ["/reasoning/0/payload/text", "/reasoning/2/text"]


LOSSES = [
    "long…[truncated]",
    [1, "[…12 more items]"],
    {"__truncated": "10 more keys omitted"},
    {"a": "[MaxDepth]"},
    {"a": "[Circular]"},
    {"a": "[Uint8Array byteLength=13]"},
    {"a": "[REDACTED]"},
    {"pin": "fak…ord"},
    {"a": "[PASSWORD_1]"},
    {"email": "***"},
    {"email": "[hidden]"},
    {"api_key": "SECRET"},
    {"text": '{"token":"[REDACTED]"}'},
    "repaired \0",
]


@pytest.mark.parametrize("value", LOSSES, ids=repr)
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_tool_value_that_lost_something_is_bounded(side, value):
    assert node_of("tool_call", **{side: value}).attributes == {f"{side}s_bounded": True}


@pytest.mark.parametrize(
    "value", ["It says [REDACTED] here", "[1, 2]", "[link]", {"key": "show_hidden"}, {"key": "x"}, {"text": "Hmm…yes"}]
)
def test_a_value_that_only_resembles_a_marker_is_not(value):
    assert node_of("tool_call", input=value, output=value).attributes == {}


@pytest.mark.parametrize(
    ("step", "attributes"),
    [({}, {"outputs_bounded": True}), ({"output": {"toolCalls": []}}, {}), ({"end": None}, {})],
    ids=["hidden", "shown", "no step has finished"],
)
def test_a_null_result_is_bounded_only_where_outputs_were_hidden(step, attributes):
    nodes = nodes_of(span("root"), span("step", "root", "model_step", **step), span("tool", "step", "tool_call"))
    assert nodes["tool"].attributes == attributes


@pytest.mark.parametrize(
    ("chunk", "selectors"), [("text", ("/text", [])), ("reasoning", (None, ["/text"])), ("x", (None, []))]
)
def test_a_chunk_shows_its_text_as_answer_or_as_reasoning(chunk, selectors):
    node = node_of("model_chunk", attributes={"chunkType": chunk}, output={"text": "Hm"})
    assert (node.output_text_selector, node.reasoning_selectors) == selectors


def test_any_span_shows_plain_text():
    node = node_of("generic", input="Hi", output="Hello")
    assert (node.input_text_selector, node.output_text_selector) == ("", "")


def test_a_user_message_is_never_shown_as_the_system_prompt():
    assert node_of("model_step", input=ASKED).system_prompt_selector is None


def test_a_failed_call_keeps_the_name_of_the_model_that_failed():
    step = span("step", "root", "model_step", metadata={"modelMetadata": {"modelId": "spare"}})
    call = model("call", "step", "inference", model="main") | {"error": "401"}
    assert nodes_of(span("root"), step, call)["call"].model == "main"


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize(
    ("messages", "selector"),
    [
        ([user("Why?"), user([{"type": "image"}])], "/0/content"),
        ([user("Why?"), user("[file][image]"), user(" ")], "/0/content"),
        ([user([{"type": "text", "text": "[MaxDepth]"}, {"type": "text", "text": "Why?"}])], "/0/content/1/text"),
        ([user("Hi"), user("[file] is broken")], "/1/content"),
        ([user("Earlier"), {"role": "assistant", "content": "Yes"}, user("[file]")], None),
        ([user("Earlier"), "[…3 more items]"], None),
    ],
)
def test_the_question_is_the_newest_real_text_of_the_last_user_messages(messages, selector):
    assert session_of(span("root", input=messages)).input_text_selector == selector


def test_a_mocked_result_is_never_served_as_real():
    tool = span("tool", "root", "tool_call", input={}, output=1, attributes={"mocked": True})
    assert nodes_of(span("root"), tool)["tool"].attributes == {"mocked": True, "outputs_bounded": True}
