import pytest

from builders import HISTORY_ONLY, REATTACH, model, resumption, session_of, span

SYSTEM = {"role": "system", "content": "Be brief."}
JOINED = {"role": "system", "content": "Be brief.\n\nBe brief."}
KEY = "sk-made-up-0123456789"
MESSAGES = [SYSTEM, {"role": "user", "content": [{"type": "text", "text": "See [a] "}, {"type": "file"}]}]
FLATTENED = [SYSTEM, {"role": "user", "content": "See [a] [file]"}]


def turn(*more, root=None, messages=MESSAGES, step=None, params=HISTORY_ONLY | REATTACH):
    """A turn that can be replayed, with whatever a test adds or changes."""
    return session_of(
        span("root", input="Hi", output={"text": "Hello"}, threadId="thread") | (root or {}),
        span("g", "root", "model_generation", input={"messages": messages}),
        span("step", "g", "model_step", input=FLATTENED) | (step or {}),
        *more,
        params=params,
    )


def processor(entity, kind="processor_run", **fields):
    return span("p", "step", kind, entityType="input_processor", entityId=entity, **fields)


def later_step(text):
    return span("later", "g", "model_step", start=1, input=[*FLATTENED, {"role": "user", "content": text}])


def saying(text):
    message = {"role": "user", "content": text}
    return {"messages": [message], "step": {"input": [message]}}


def test_by_default_inputs_stay_raw_and_nothing_is_gated():
    session = turn(params={})
    assert session.inputs == "Hi"
    assert list(session.metadata) == ["mastra"]
    assert session.metadata["mastra"]["replay"] == {
        "eligible": False,
        "history_only_declared": False,
        "reasons": ["history-only memory is not declared"],
        "context_span_id": "g",
        "context_input_pointer": "/messages",
    }


def test_a_declared_turn_gets_a_complete_envelope_and_no_gate():
    session = turn()
    context = {"version": 1, "source": "recalled", "complete": True, "messages": MESSAGES}
    assert session.inputs == {"mastra_conversation_context": context, "supplied_messages": "Hi"}
    assert session.input_text_selector == "/supplied_messages"
    assert list(session.metadata) == ["mastra"]


@pytest.mark.parametrize(
    ("code", "more", "changes"),
    [
        ("not_an_agent_run", [], {"root": {"spanType": "workflow_run"}}),
        ("not_completed", [], {"root": {"output": {"status": "suspended"}}}),
        ("resumed", [resumption("again", "root", output={})], {}),
        ("resumed", [], {"root": {"metadata": {"resumed": True}}}),
        ("no_input", [], {"root": {"input": None}}),
        ("no_thread", [], {"root": {"threadId": None}}),
        ("outputs_hidden", [], {"root": {"output": None}}),
        ("outputs_hidden", [], {"root": {"output": None, "error": "Overloaded"}}),
        ("no_single_context", [], {"messages": []}),
        ("no_single_context", [model("title", "root", "generation")], {}),
        ("malformed_message", [], {"messages": [{"role": "user", "content": {"format": 2}}]}),
        ("malformed_message", [], {"messages": [SYSTEM, "[…3 more items]"]}),
        ("context_altered", [], saying("long…[truncated]")),
        ("context_altered", [], saying("a\0b")),
        ("context_altered", [], saying('{"password":"[REDACTED]"}')),
        ("prompt_rewritten", [], {"step": {"input": [SYSTEM, *FLATTENED]}}),
        ("prompt_rewritten", [], {"step": {"input": [SYSTEM, {"role": "user", "content": "SEE [a] [file]"}]}}),
        ("prompt_rewritten", [processor("provider-history-compat", output={"prompt": []})], {}),
        ("prompt_rewritten", [processor("trailing-assistant-guard", output={"messages": [SYSTEM]})], {}),
        ("prompt_rewritten", [], {"step": {"input": [JOINED, FLATTENED[1]]}}),
        ("message_joined", [later_step("No, from Oslo")], {}),
        ("custom_processor", [span("p", "step", "generic", entityType="tool_result_processor", entityId="x")], {}),
        ("context_altered", [span("failed", "root", "generic", error=f"Bad key {KEY}")], saying(f"Use {KEY}")),
        ("prompt_rewritten", [], {"step": {"input": [*FLATTENED, SYSTEM]}}),
        ("prompt_rewritten", [], {"step": {"input": [SYSTEM | {"role": "user"}, FLATTENED[1]]}}),
        ("prompt_rewritten", [processor("prefill-error-handler", output={"retry": True})], {}),
        ("prompt_rewritten", [processor("trailing-assistant-guard", attributes={"messageListMutations": [{}]})], {}),
        ("malformed_message", [], {"messages": [{"role": "robot", "content": "Hi"}]}),
        ("unfinished_span", [span("open", "root", "generic", end=None)], {}),
        ("reattached_span", [span("orphan", "gone", "generic")], {}),
        ("working_memory", [processor("working-memory")], {}),
        ("working_memory", [], {"root": {"attributes": {"availableTools": ["updateWorkingMemory"]}}}),
        ("semantic_recall", [processor("semantic-recall")], {}),
        ("observational_memory", [processor("observational-memory", "memory_operation")], {}),
        ("prepare_step", [processor("prepare-step")], {}),
        ("custom_processor", [processor("skills", "skill_resolution")], {}),
        ("client_or_provider_tool", [span("tool", "root", "provider_tool_call")], {}),
        ("client_or_provider_tool", [], {"step": {"output": {"toolCalls": [{"toolName": "showMap"}]}}}),
        ("client_or_provider_tool", [span("ran", "step", "tool_call")], {"step": {"output": {"toolCalls": [{}, {}]}}}),
        (
            "client_or_provider_tool",
            [model("last", "g", "step", start=1)],
            {"step": {"output": {"toolCalls": [{"providerExecuted": True}]}}},
        ),
    ],
)
def test_each_reason_makes_the_envelope_incomplete_and_closes_the_gate(code, more, changes):
    session = turn(*more, **changes)
    replay, context = session.metadata["mastra"]["replay"], session.inputs["mastra_conversation_context"]
    assert (session.metadata["mastra_replay_state"], session.metadata["mastra_replay_reason"]) == ("ineligible", code)
    assert (replay["eligible"], context["complete"], context["reason"]) == (False, False, "; ".join(replay["reasons"]))


def test_all_reasons_are_listed():
    replay = turn(processor("prepare-step"), root={"threadId": None}).metadata["mastra"]["replay"]
    assert replay["reasons"] == ["the run has no thread", "the run used prepareStep"]


@pytest.mark.parametrize(
    ("more", "changes"),
    [
        ([], saying("Why does my log say [REDACTED]?")),
        ([], {"step": {"input": {}}}),
        ([], {"root": {"error": "Overloaded", "output": None}, "step": {"output": {"text": ""}}}),
        ([], {"root": {"output": {"status": "aborted"}}, "step": {"output": {"toolCalls": [{}]}}}),
        ([model("title", "root", "generation", start=100, end=110)], {}),
        ([], {"messages": [SYSTEM, *MESSAGES], "step": {"input": [JOINED, FLATTENED[1]]}}),
        ([processor("provider-history-compat", input={"prompt": [SYSTEM, SYSTEM]}, output={"prompt": [JOINED]})], {}),
        (
            [
                model("call", "step", "inference", availableTools=[]),
                span("x", "root", "client_tool_call", entityId="x"),
            ],
            {"step": {"output": {"toolCalls": [{"toolName": "x"}]}}},
        ),
        ([], {"root": {"threadId": None, "metadata": {"threadId": "thread"}}}),
        ([processor("trailing-assistant-guard", input={"messages": [SYSTEM]}, output={"messages": [SYSTEM]})], {}),
        ([span("ran", "step", "tool_call")], {"step": {"output": {"toolCalls": [{}]}}}),
        ([model("last", "g", "step", start=1)], {"step": {"output": {"toolCalls": [{}]}}}),
        ([later_step("<system-reminder>Go on.</system-reminder>")], {}),
        ([], {"root": {"threadId": None, "attributes": {"conversationId": "thread"}}}),
        ([processor("message-history", output={"messages": [SYSTEM]})], {}),
        ([processor("provider-history-compat", output={"shortCircuited": False})], {}),
        ([span("event", "step", "model_chunk", end=None, isEvent=True)], {}),
        ([span("tool", "step", "tool_call"), model("inner", "tool", "generation")], {}),
    ],
)
def test_what_leaves_the_context_whole_does_not_block_replay(more, changes):
    assert turn(*more, **changes).metadata["mastra"]["replay"]["reasons"] == []


@pytest.mark.parametrize(("shown", "reasons"), [(1, []), (2, ["the prompt was rewritten before the model saw it"])])
def test_a_system_message_that_only_the_history_processor_shows_blocks_replay(shown, reasons):
    recall = processor("message-history", output={"messageList": {"systemMessages": [SYSTEM] * shown}})
    session = turn(recall | {"parentSpanId": "root"})
    assert session.metadata["mastra"]["replay"]["reasons"] == reasons
