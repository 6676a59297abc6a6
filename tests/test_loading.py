import json

import pytest

from builders import DEMO, dumps, ids, recorded, run_import, span, trace
from importer import InvalidImport

FIRST, SECOND = recorded(DEMO)
A, B, C = (json.dumps(trace(name)) for name in "abc")
BOTH = json.dumps([FIRST, SECOND], indent=2)


def joined(joint, wrap=lambda each: each, **layout):
    return joint.join(json.dumps(wrap(each), **layout) for each in (SECOND, FIRST))


SAVED_FORMS = {
    **{encoding: BOTH.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "crlf": BOTH.replace("\n", "\r\n"),
    "no indent": json.dumps([FIRST, SECOND], indent=0),
    "sorted keys": json.dumps([FIRST, SECOND], sort_keys=True),
    "json lines": joined("\r\n\r\n") + "\r\n",
    "cat": joined(""),
    "cat of indented files with boms": "\ufeff" + joined("\n\ufeff", indent=2),
    "cat of arrays": joined("\n[]\n", lambda each: [each]),
    "cli wrapper": joined("\n", lambda each: {"data": each}),
    "trace wrapper": joined("\n", lambda each: {"trace": each}),
    "extra keys": joined("\n", lambda each: {"saved": "today"} | each),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(form):
    sessions, failures = run_import(SAVED_FORMS[form])
    assert failures == []
    assert dumps(sessions) == dumps(run_import(DEMO.read_bytes())[0])


LIGHT = {"traceId": "t", "spans": [{"spanId": "s", "spanType": "agent_run", "threadId": "x"}]}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (LIGHT, "a light trace"),
        ({"data": LIGHT}, "a light trace"),
        ({"spans": FIRST["spans"][:1], "pagination": {}}, "a trace list"),
        ({"data": FIRST["spans"][:1], "page": {}}, "a trace list"),
        ({"traces": [{"traceId": "t"}]}, "a trace list"),
        ({"pagination": {}, "logs": []}, "a list of logs"),
        ({"resourceSpans": []}, "OpenTelemetry"),
        ([{"type": "span_ended", "exportedSpan": {}}], "exporter event"),
        ({"spans": [{"id": "s"}], "events": []}, "TestExporter"),
        (FIRST["spans"], "a single span"),
        ({"error": "Invalid token"}, "an error from Mastra's API or CLI .'Invalid token'"),
        ({"error": {"code": "HTTP_ERROR", "message": "404"}}, "an error from"),
        ({"name": "app"}, "not a trace but an object with the keys"),
        ("\n <!doctype html>\n<p>", "an HTML page"),
        (b"\x1f\x8b\x08\x00", "a gzip archive"),
        ("", "holds no trace"),
        ("[]", "holds no trace"),
    ],
)
def test_a_wrong_file_is_named_with_how_to_get_the_right_one(content, named):
    with pytest.raises(InvalidImport, match=named) as refusal:
        run_import(content)
    assert "mastra api trace get ID --verbose" in str(refusal.value)


def test_a_trace_with_hidden_inputs_is_not_taken_for_a_light_one():
    assert ids(run_import(trace("t", span("root")))[0]) == ["t"]


@pytest.mark.parametrize("item", ["null", "7", '"text"', "[[1, 2]]", '{"error": "gone"}', json.dumps(LIGHT)])
@pytest.mark.parametrize("layout", ["[{},{},{}]", "{}\n{}\n{}\n"])
def test_an_item_that_is_no_trace_fails_alone(item, layout):
    sessions, (failure,) = run_import(layout.format(A, item, C))
    assert (ids(sessions), failure.line) == (["a", "c"], 2)


def test_an_error_page_that_takes_the_rest_of_its_line_says_so():
    sessions, (failure,) = run_import(f"{A}<html>502</html>{C}")
    assert (ids(sessions), failure.external_id) == (["a"], None)
    assert "HTML page, not a JSON trace, and the traces after it, up to line 1" in failure.error


def test_an_array_cut_anywhere_keeps_the_traces_before_the_cut_and_says_where():
    whole = f"[\n{A},\n{B}]"
    for length in range(len(A) + 2, len(whole)):
        sessions, (failure,) = run_import(whole[:length])
        assert ids(sessions) == (["a", "b"] if length == len(whole) - 1 else ["a"])
        assert "the JSON breaks off at line" in failure.error
    assert "line 3, column 51" in run_import(f"[\n{A},\n{B[:50]}")[1][0].error


def test_a_lost_brace_in_a_one_line_array_says_that_later_traces_are_lost():
    sessions, (failure,) = run_import(f"[{A},{B[:-1]},{C}]")
    assert ids(sessions) == ["a"]
    assert "the traces after it, up to line 1" in failure.error
    assert "are lost too (first 'c')" in failure.error


def test_a_cut_line_that_runs_into_a_whole_trace_says_that_it_is_lost_too():
    for length in range(1, len(B)):
        sessions, (failure,) = run_import(f"{A}\n{B[:length]}{C}\n")
        assert ids(sessions) == ["a"]
        assert "are lost too (first 'c')" in failure.error


def test_a_typo_in_a_trace_that_holds_another_costs_no_neighbour_on_its_line():
    outer = json.dumps(trace("b", span("root", output=trace("inner")))).replace("null", "nul", 1)
    sessions, failures = run_import(f"[{A},{outer},{C}]")
    assert (ids(sessions), ids(failures)) == (["a", "c"], ["b"])


def test_full_traces_under_a_key_are_not_called_a_list_of_root_spans():
    with pytest.raises(InvalidImport, match='full traces under a key "traces"; save that array alone'):
        run_import({"traces": [FIRST]})


@pytest.mark.parametrize("copies", [1, 2])
def test_text_beyond_ascii_is_read_as_utf_8(copies):
    line = json.dumps(trace("é", span("root", input="你好")), ensure_ascii=False)
    (session,), _ = run_import("\n".join([line] * copies))
    assert (session.external_id, session.inputs) == ("é", "你好")


def test_traces_of_very_different_sizes_follow_each_other():
    sizes = [1, 3_000_000, 1, 200_000, 1]
    sessions, _ = run_import([trace(f"t{n}", span("root", input="x" * size)) for n, size in enumerate(sizes)])
    assert [len(session.inputs) for session in sessions] == sizes


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_line_cut_anywhere_fails_alone(newline):
    for length in range(1, len(B)):
        sessions, (failure,) = run_import(newline.join([A, B[:length], C, ""]))
        assert (ids(sessions), failure.line) == (["a", "c"], 2)
        assert f"line 2, column {length + 1}" in failure.error


def test_a_utf_16_file_cut_inside_a_character_keeps_its_whole_traces():
    sessions, failures = run_import(f"{A}\n{B}".encode("utf-16")[:-11])
    assert (ids(sessions), ids(failures)) == (["a"], ["b"])


def test_a_cut_trace_does_not_spoil_a_whole_copy_of_it():
    sessions, failures = run_import(f"{A[:-9]}\n{A}")
    assert (ids(sessions), ids(failures)) == (["a"], ["a"])


@pytest.mark.parametrize("text", [A[:-9], A[:15], '{"saved": 1, ' + A[1:-9]])
def test_a_lone_broken_trace_is_a_failure_and_does_not_raise(text):
    sessions, (failure,) = run_import(text)
    assert (sessions, failure.line) == ([], 1)


@pytest.mark.parametrize("line", ["2026-01-01 [INFO] hi", "[INFO] hi", "```", B[:40]])
@pytest.mark.parametrize("indent", ["", "  "])
def test_a_stray_line_is_one_failure(line, indent):
    sessions, (failure,) = run_import(f"{A}\n{line}\n{indent}{C}")
    assert (ids(sessions), failure.line) == (["a", "c"], 2)


def test_a_fault_is_placed_rightly_far_into_a_long_file():
    text = "\n" * 70_000 + f"[{A}," + " " * 140_000 + B[:50]
    assert f"line 70001, column {len(text) - 70_000 + 1}" in run_import(text)[1][0].error


@pytest.mark.parametrize(("damage", "named"), [(b"nul", "is not valid"), (b'"caf\xe9"', "save it as UTF-8")])
def test_damage_inside_one_trace_of_an_array_costs_that_trace_alone(damage, named):
    sessions, (failure,) = run_import(b"[%s,\n%s,%s]" % (A.encode(), B.encode().replace(b"null", damage), C.encode()))
    assert (ids(sessions), failure.external_id) == (["a", "c"], "b")
    assert named in failure.error
    assert "line 2, column" in failure.error


@pytest.mark.parametrize("decoy", ["}", "}}", "}}}", '"}}', '\\"}}\\', "{{"])
def test_a_trace_inside_a_tool_result_is_data_and_never_a_session(decoy):
    output = [{"note": decoy}, trace("inner", span("root", start=-5)), {"note": "{{"}]
    outer = trace("outer", span("root", output=output))
    sessions, failures = run_import([outer, trace("z")])
    assert (ids(sessions), failures) == (["outer", "z"], [])
    assert sessions[0].outputs == output


def test_escaped_quotes_do_not_hide_the_end_of_a_line():
    lines = [json.dumps(trace(name, span("root", input='say "hi"'))) for name in "ab"]
    sessions, failures = run_import("\n".join(lines))
    assert ([session.inputs for session in sessions], failures) == (['say "hi"'] * 2, [])


def test_a_light_trace_among_full_ones_is_named_by_its_id():
    assert ids(run_import([trace("a"), LIGHT, FIRST["spans"][0]])[1]) == ["t", None]


def test_a_cut_line_alone_does_not_speak_of_lost_traces():
    assert "lost" not in run_import(f"{A}\n{B[:-9]}\n{C}")[1][0].error


def test_a_short_stray_line_is_not_said_to_break_off():
    assert "is not valid" in run_import(f"{A}\n```")[1][0].error


def test_a_lost_trace_is_told_of_whatever_the_order_of_its_keys():
    lines = [json.dumps(trace(name), sort_keys=True) for name in "bc"]
    assert "are lost too" in run_import(f"{A}\n{lines[0][:50]}{lines[1]}")[1][0].error


def test_an_id_beyond_ascii_is_read_as_utf_8_anywhere_in_the_file():
    assert ids(run_import(json.dumps([trace("a"), trace("é")], ensure_ascii=False))[0]) == ["a", "é"]


def test_an_escaped_quote_before_a_typo_does_not_hide_the_end_of_its_trace():
    broken = json.dumps(trace("b", span("root", input='say "}', output=7))).replace(": 7", ": seven")
    assert ids(run_import(f"[{A},{broken},{C}]")[0]) == ["a", "c"]


def test_after_a_lost_bracket_in_an_indented_array_the_next_trace_is_read():
    before, after = json.dumps([trace(name) for name in "abc"], indent=2).split('"b",\n    "spans": [')
    sessions, failures = run_import(f'{before}"b",\n    "spans": {after}')
    assert (ids(sessions), ids(failures)) == (["a", "c"], ["b"])


def test_traces_without_any_indent_are_still_read_after_a_cut_line():
    sessions, failures = run_import("\n".join([A[:40], *(json.dumps(trace(name), indent=0) for name in "bc")]))
    assert (ids(sessions), ids(failures)) == (["b", "c"], ["a"])
