import pytest

from builders import model, nodes_of, resumption, session_of, span

TRIPPED = "A tripwire stopped the run: rude"
FILTERED = "The provider's content filter stopped the answer"
OPEN = span("root", end=None)
ANSWERED = span("root", output={"text": "Hi", "files": []})
DURABLE = span("root", output={"text": ""})


def processor(parent, **fields):
    return span("guard", parent, "processor_run", entityId="guard", **fields)


def throwing(name):
    return span("guard", "root", "processor_run", name=name, entityId="guard", error={"message": "bug"})


def verdict(start, **output):
    fields = {"name": "output step processor: guard", "entityType": "output_step_processor", "output": output}
    return span(f"verdict-{start}", "root", "processor_run", start, **fields)


def workflow(status, **fields):
    return span("root", kind="workflow_run", attributes={"status": status}, **fields)


FAILURES = {
    "error": ([span("root", error={"message": "boom", "stack": "Error\n at f"})], "boom\nError\n at f"),
    "error without a message": ([span("root", error={})], "Mastra recorded an error without a message"),
    "abort": ([span("root", output={"status": "aborted"})], "The run was aborted"),
    "outcome abort": ([span("root", outcome="abort")], "The run was aborted"),
    "outcome interrupted": ([span("root", outcome="interrupted")], "The run was aborted"),
    "outcome error": ([span("root", outcome="error")], "The run failed"),
    "outcome blocked": ([span("root", outcome="blocked")], "A tripwire stopped the run"),
    "interrupted and never recovered": ([span("root", output={"status": "interrupted"})], "The run was interrupted"),
    "content filter": ([ANSWERED, model("g", "root", "generation", finishReason="content-filter")], FILTERED),
    "content filter on LibSQL": (
        [span("root", outcome="blocked"), model("g", "root", "generation", finishReason="content-filter")],
        FILTERED,
    ),
    "content filter without generations": (
        [ANSWERED, model("s", "root", "step", finishReason="content-filter")],
        FILTERED,
    ),
    "model error that only the generation of an open run has": (
        [OPEN, span("g", "root", "model_generation", error="boom")],
        "boom",
    ),
    "durable model error without generations": ([DURABLE, span("s", "root", "model_step", error="boom")], "boom"),
    "step tripwire without generations": (
        [ANSWERED, model("s", "root", "step", finishReason="stop"), processor("s", output={"tripwire": "rude"})],
        TRIPPED,
    ),
    "step tripwire that the generation marks too": (
        [
            ANSWERED,
            model("g", "root", "generation", finishReason="tripwire"),
            processor("g", output={"tripwire": "rude"}),
        ],
        TRIPPED,
    ),
    "tripwire known by its error's name": (
        [ANSWERED, processor("root", error={"name": "TripWire", "message": "rude"})],
        TRIPPED,
    ),
    "tripwire in a processor that is a memory operation": (
        [ANSWERED, span("p", "root", "memory_operation", entityType="input_processor", output={"tripwire": "rude"})],
        TRIPPED,
    ),
    "failed workflow": ([workflow("failed")], "The workflow failed"),
    "model error in an open run": (
        [OPEN, model("g", "root", "generation", finishReason="error")],
        "The model call failed",
    ),
    "input tripwire": ([span("root", attributes={"tripwireAbort": {"reason": "rude"}})], TRIPPED),
    "output tripwire": ([span("root", output={"text": "Hi"}), processor("root", output={"tripwire": "rude"})], TRIPPED),
    "stream tripwire before a stray step": (
        [
            span("root"),
            model("g", "root", "generation"),
            model("step", "g", "step"),
            processor("step", attributes={"tripwireAbort": {"reason": "rude"}}),
            model("stray", "g", "step", start=1, end=None),
        ],
        TRIPPED,
    ),
    "throwing processor": ([OPEN, processor("root", error={"message": "bug"})], "The processor 'guard' failed: bug"),
    "throwing processor of the result": (
        [ANSWERED, throwing("output processor: guard")],
        "The processor 'guard' failed: bug",
    ),
    "throwing processor of a hidden result": (
        [span("root"), throwing("output processor: guard")],
        "The processor 'guard' failed: bug",
    ),
    "durable abort": ([DURABLE, model("g", "root", "generation", finishReason="abort")], "The run was aborted"),
    "durable model error": (
        [DURABLE, model("g", "root", "generation", finishReason="error"), span("s", "g", "model_step", error="boom")],
        "boom",
    ),
    "last retry's tripwire without steps": (
        [ANSWERED, verdict(1, tripwire="no"), verdict(2, tripwire="rude")],
        TRIPPED,
    ),
    "canceled workflow": ([workflow("canceled")], "The workflow was canceled"),
    "workflow tripwire": ([workflow("tripwire"), span("s", "root", "workflow_step", error="rude")], TRIPPED),
    "failed resumption": ([span("root"), resumption("again", "root", error={"message": "boom"})], "boom"),
}
SUCCESSES = {
    "words": [span("root", output={"text": "Error: aborted by a tripwire"})],
    "a workflow's own data": [workflow("success", output={"status": "aborted", "tripwire": "x"})],
    "a tool's own data": [span("root"), span("tool", "root", "tool_call", output={"tripwire": "x"})],
    "a failed tool": [span("root"), span("tool", "root", "tool_call", error={"message": "boom"})],
    "a sub-agent's tripwire": [span("root"), span("sub", "root"), processor("sub", output={"tripwire": "rude"})],
    "a stream processor's error": [ANSWERED, throwing("output stream processor: guard")],
    "a processor error that a durable agent outlived": [DURABLE, throwing("output processor: guard")],
    "a processor error under a good outcome": [span("root", outcome="success"), throwing("output processor: guard")],
    "a retried tripwire without steps": [ANSWERED, verdict(1, tripwire="vague"), verdict(2)],
    "a tripwire that a durable agent ignored": [
        DURABLE,
        model("g", "root", "generation", finishReason="stop"),
        processor("root", output={"tripwire": "rude"}),
    ],
    "a failed step in a workflow that went on": [workflow("success"), span("s", "root", "workflow_step", error="x")],
    "a retried tripwire in a generation that gives no finish reason": [
        ANSWERED,
        model("g", "root", "generation"),
        model("step", "g", "step", finishReason="retry"),
        processor("step", output={"tripwire": "vague"}),
    ],
    "a limit": [span("root", outcome="limit"), model("g", "root", "generation", finishReason="length")],
    "a recovered run": [
        span("root", outcome="interrupted", output={"status": "interrupted"}),
        span("again", "root", start=1, name="support (recovered)"),
    ],
    "a failed title": [
        span("root"),
        model("g", "root", "generation", finishReason="stop"),
        model("title", "root", "generation", start=50, finishReason="error"),
    ],
    "a retried tripwire": [
        span("root"),
        model("g", "root", "generation", finishReason="stop"),
        model("step", "g", "step", finishReason="retry"),
        processor("step", output={"tripwire": "vague"}),
    ],
}
UNFINISHED = {
    "open": [OPEN],
    "awaiting approval": [span("root", output={"status": "suspended"})],
    "awaiting approval with hidden output": [span("root"), model("g", "root", "generation", finishReason="suspended")],
    "suspended by its outcome alone": [span("root", outcome="suspend")],
    **{f"{state} workflow": [workflow(state)] for state in ("suspended", "paused", "waiting")},
    "suspended again": [span("root"), resumption("again", "root", output={"status": "suspended"})],
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_run_that_ended_badly_is_failed_with_its_reason(case):
    spans, reason = FAILURES[case]
    session = session_of(*spans)
    assert (session.status, session.error) == ("failed", reason)


@pytest.mark.parametrize("case", SUCCESSES)
def test_what_only_looks_like_a_bad_ending_is_completed(case):
    session = session_of(*SUCCESSES[case])
    assert (session.status, session.error) == ("completed", None)


@pytest.mark.parametrize("case", UNFINISHED)
def test_an_unfinished_run_is_in_progress(case):
    assert session_of(*UNFINISHED[case]).status == "in_progress"


def test_a_node_has_the_status_of_its_own_span():
    nodes = nodes_of(
        span("root", output={"status": "suspended"}),
        resumption("again", "root"),
        span("open", "root", "tool_call", end=None),
        span("rejected", "root", "tool_call", attributes={"success": False}),
        span("threw", "root", "tool_call", error={"message": "boom", "stack": "at f"}),
    )
    assert {name: (node.status, node.error) for name, node in nodes.items()} == {
        "root": ("completed", None),
        "again": ("completed", None),
        "open": ("in_progress", None),
        "rejected": ("failed", "The tool call failed"),
        "threw": ("failed", "boom"),
    }
    assert nodes["threw"].metadata["mastra"]["error"] == {"message": "boom", "stack": "at f"}


def test_a_call_that_only_its_finish_reason_marks_fails_with_the_runs_error():
    good = model("s0", "g", "step", finishReason="tool-calls"), model("good", "s0", "inference")
    bad = model("s1", "g", "step", finishReason="error"), model("bad", "s1", "inference", finishReason="error")
    generation = model("g", "root", "generation", finishReason="error")
    nodes = nodes_of(span("root", error={"message": "401"}), generation, *good, *bad)
    assert (nodes["good"].status, nodes["bad"].status, nodes["bad"].error) == ("completed", "failed", "401")


CUT_OFF = "The tool was cut off before it returned"
FAILED_STEP, ABORTED_RUN = {"error": {"message": "timeout"}}, {"output": {"status": "aborted"}}


@pytest.mark.parametrize(
    ("root", "step", "tool", "error"),
    [
        ({}, {}, {"attributes": {"success": False}, "output": {"message": "Bad input"}}, "Bad input"),
        ({}, {}, {"outcome": "interrupted"}, CUT_OFF),
        ({}, FAILED_STEP, {}, CUT_OFF),
        (ABORTED_RUN, {}, {}, CUT_OFF),
        (ABORTED_RUN, {"attributes": {"finishReason": "tool-calls"}}, {}, None),
        ({}, {}, {}, None),
        ({}, {}, {"error": "boom", "attributes": {"success": False}}, "boom"),
        (ABORTED_RUN, {"attributes": {"finishReason": "aborted"}}, {}, CUT_OFF),
        ({}, FAILED_STEP, {"output": 0}, None),
        ({}, FAILED_STEP, {"attributes": {"success": True}}, None),
        ({}, FAILED_STEP, {"spanType": "client_tool_call"}, None),
        ({}, {}, {"attributes": {"success": True}, "output": {"error": True, "success": False}}, None),
    ],
)
def test_a_tool_fails_if_it_was_rejected_or_cut_off(root, step, tool, error):
    spans = span("root") | root, model("g", "root", "generation"), model("step", "g", "step") | step
    node = nodes_of(*spans, span("tool", "step", "tool_call") | tool)["tool"]
    assert (node.status, node.error) == ("failed" if error else "completed", error)


def loop(*calls):
    """An agent whose steps each hold one inference with these attributes."""
    spans = [span("root"), model("g", "root", "generation", finishReason=calls[-1].get("finishReason"))]
    for number, attributes in enumerate(calls):
        spans.append(model(f"step{number}", "g", "step", start=number, **attributes))
        spans.append(model(f"call{number}", f"step{number}", "inference", start=number, **attributes))
    return spans


def failed(*spans):
    return {name for name, node in nodes_of(*spans).items() if node.status == "failed"}


@pytest.mark.parametrize("reason", ["interrupted", "other"])
def test_a_stream_that_broke_off_fails_its_call_and_a_run_that_it_ended(reason):
    broken, good = {"finishReason": reason, "usage": {}}, {"finishReason": "stop", "tokens": 5}
    assert failed(*loop(good, broken)) == {"root", "g", "step1", "call1"}
    assert failed(*loop(broken, good)) == {"step0", "call0"}
    assert failed(*loop({"finishReason": reason, "tokens": 5})) == set()


def test_a_retried_try_has_failed_only_if_the_model_never_answered():
    retried, good = {"finishReason": "retry"}, {"finishReason": "stop"}
    assert failed(*loop(retried, good)) == {"step0", "call0"}
    assert failed(*loop(retried | {"tokens": 5}, good)) == set()
    assert failed(*loop(retried, good), span("chunk", "call0", "model_chunk")) == set()
    assert failed(*loop(retried, good), span("chunk", "step0", "model_chunk", start=1)) == set()


@pytest.mark.parametrize(
    ("offers", "is_invented"),
    [
        ([["weather"]], True),
        ([["weather"], ["map"]], False),
        ([["weather", "[…9 more items]"]], False),
        ([None], False),
    ],
)
def test_a_client_tool_that_no_call_of_its_run_was_offered_is_invented(offers, is_invented):
    tool = span("tool", "root", "client_tool_call", entityId="map")
    assert failed(*loop(*({"availableTools": names} for names in offers)), tool) == ({"tool"} if is_invented else set())


def test_a_stream_that_closed_before_its_first_word_has_no_finish_reason_and_fails():
    assert failed(*loop({"usage": {}})) == {"root", "g", "step0", "call0"}
    assert failed(*loop({"usage": {}}), span("chunk", "call0", "model_chunk")) == set()
    assert failed(*loop({})) == set()


def test_a_durable_agents_zero_usage_does_not_hide_a_broken_stream():
    assert "root" in failed(*loop({"finishReason": "interrupted", "usage": {"inputTokens": 0, "outputTokens": 0}}))


@pytest.mark.parametrize(("attributes", "status"), [({}, "failed"), ({"success": True}, "completed")])
def test_a_rejected_call_has_failed_though_the_store_lost_its_mark(attributes, status):
    rejection = {"error": True, "message": "Not a number", "validationErrors": {}}
    assert (
        nodes_of(span("root"), span("t", "root", "tool_call", output=rejection, attributes=attributes))["t"].status
        == status
    )


def test_without_steps_and_calls_the_generation_shows_that_its_last_stream_broke_off():
    assert "root" in failed(
        span("root"), model("g", "root", "generation", 5, finishReason="interrupted", usageIncomplete=True)
    )
