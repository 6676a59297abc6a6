import unicodedata

import pytest

from builders import DEMO, metric_rows, model, span, trace

ID = "0123456789abcdef" * 2


@pytest.fixture
def show(cli, monkeypatch):
    """Return the lines of the table and those under it."""

    def run(*traces, flags=(), width=200):
        monkeypatch.setenv("COLUMNS", str(width))
        table, _, below = cli("show", *flags, "file", file=traces)[1].partition("\n\n")
        return table.splitlines(), below.splitlines()

    return run


def answered(trace_id, **root):
    messages = {"messages": [{"role": "user", "content": "Hi"}]}
    root = span("root", input="Hi", output={"text": "Hello"}) | root
    return trace(trace_id, root, span("g", "root", "model_generation", input=messages))


def test_a_row_has_its_trace_id_and_its_question_or_else_its_error(show):
    asked = answered("a", entityId="support", input=[{"role": "user", "content": "Where is\nmy order?"}])
    failed = answered("b", error={"message": "No key", "stack": "at f"})
    (_, first, second), _ = show(asked, failed)
    assert " ".join(first.split()) == "2026-01-01 00:00 a support completed -/- - yes Where is my order?"
    assert second.split()[-5:] == ["-/-", "-", "yes", "No", "key"]


def test_an_input_without_text_is_shown_as_json(show):
    assert show(trace("t", span("root", kind="workflow_run", input={"order": 7})))[0][1].endswith('{"order": 7}')


@pytest.mark.parametrize("width", [60, 80, 100, 120])
def test_every_line_fits_the_terminal_and_keeps_the_id_and_the_question(show, width):
    long = answered(ID, input="你好 Where is my order? " * 50, name="n" * 300, threadId="thread")
    table, below = show(long, flags=["--tree"], width=width)
    columns = [sum(1 + (unicodedata.east_asian_width(char) == "W") for char in line) for line in table + below]
    assert max(columns) <= width
    assert ID in table[1]
    assert "你好 Where" in table[1]


def test_totals_count_a_session_in_two_files_once(cli):
    first = trace("a", span("root"), model("call", "root", "inference", 10, 0.25), span("tool", "root", "tool_call"))
    second = trace("b", span("root", start=1), model("call", "root", "inference", 5, 10))
    output = cli("show", "one", "two", one=[first, second], two=first)[1]
    assert "2 sessions: 2 model calls, 1 tool call, 15/- tokens in/out, $10.25\n" in output
    assert "warning: trace 'a' is in several files" in output


def test_replay_reasons_are_summed_up_under_the_table(show):
    _, below = show(answered("a", endedAt=None), answered("b", endedAt=None), answered("c", threadId="thread"))
    assert below[1:] == [
        "No replay for 2: the run has not ended",
        "Replay needs history for 1: import with replay_context set to history-only",
    ]


@pytest.mark.parametrize(
    ("thread", "flags", "verdict"),
    [
        (None, [], "yes"),
        ("thread", [], "history"),
        (None, ["--replay-context", "history-only"], "no"),
        ("thread", ["--replay-context", "history-only"], "yes"),
    ],
)
def test_only_history_only_mode_needs_a_thread(show, thread, flags, verdict):
    assert show(answered("t", threadId=thread), flags=flags)[0][1].split()[-2] == verdict


def test_missing_cost_is_summed_up_with_its_reason(show):
    spans = span("root"), model("g", "root", "generation", 10)
    unpriced = trace("b", *spans) | {"metrics": metric_rows("g", 1, 2, costMetadata={"error": "partial_cost"})}
    priced = trace("c", *spans) | {"metrics": metric_rows("g", 1, 2)}
    reasons = [line for line in show(trace("a", *spans), unpriced, priced)[1] if "ost" in line]
    assert [line.split(": ")[0] for line in reasons] == ["Cost is missing for 1"] * 2
    assert "the file has no metrics" in reasons[0]
    assert "Mastra could not price all its tokens ('partial_cost')" in reasons[1]


def test_a_timeline_goes_under_its_row(show):
    spans = (
        span("root", end=2),
        span("late", "root", start=1, end=2, error="boom"),
        span("waits", "late", start=2, end=None),
    )
    assert show(trace("t", *spans), flags=["--tree"])[0][2:] == [
        "  |========================|   2000 ms  root",
        "  |            ============|   1000 ms    late (failed: boom)",
        "  |                       =|      open      waits",
    ]


def test_a_folder_of_parts_is_shown_like_the_file(cli):
    cli("split", DEMO, "--out", "parts", "--max-traces", 1)
    assert cli("show", "parts") == cli("show", DEMO)


def test_a_cost_in_another_unit_is_not_blamed_on_missing_metrics(show):
    euros = model("g", "root", "generation", 10, costContext={"estimatedCost": 1, "costUnit": "EUR"})
    assert "not in USD" in show(trace("t", span("root"), euros))[1][1]


def test_a_tiny_cost_is_not_shown_as_none(show):
    assert "$0.0000004 " in show(trace("t", span("root"), model("g", "root", "generation", 1, 4e-7)))[0][1]


def test_what_spoils_only_the_envelope_does_not_stop_a_run_without_a_thread(show):
    guard = span("guard", "root", "processor_run", entityId="guard")
    assert show(trace("t", span("root", input="Hi"), guard))[0][1].split()[-2] == "yes"


@pytest.mark.parametrize("question", ["می\u200cخواهم", "👩\u200d💻 help"], ids=["Persian", "emoji"])
def test_joiners_are_shown_as_they_are(show, question):
    assert show(answered("t", input=question))[0][1].endswith(question)
