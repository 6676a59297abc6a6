"""Scores, feedback and columns: each once, however late it is written."""

import pytest

from builders import at
from sync_builders import (
    DAY,
    NOW,
    chat,
    expected,
    line,
    run,
    score,
    session,
    stored,
    thumb,
    two_roots,
    verdicts,
    worker_imports,
)
from write_faults import LOSSES, at_write, writes

NEXT_NIGHT = NOW + DAY


@pytest.fixture
def add_rows(mastra):
    def add(trace_id, **rows):
        held = mastra.traces[trace_id]
        mastra.put(held | {kind: [*held.get(kind, ()), *more] for kind, more in rows.items()})

    return add


@pytest.fixture
def first_night(mastra, kitaru, clock, sync):
    """Sync these traces and let a day pass. Return a function that lists what a session has gained since."""

    def night(*traces):
        mastra.hold(traces)
        sync()
        clock.sleep(DAY + 1000)
        before = {each["external_id"]: len(verdicts(kitaru, each["external_id"])) for each in kitaru.sessions.rows}
        return lambda external_id: verdicts(kitaru, external_id)[before[external_id] :]

    return night


def test_a_session_has_its_scores_and_feedback_and_its_question_user_and_thread_as_columns(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    sync()
    assert {name: value for name, value, _ in verdicts(kitaru, "a")} == {
        "tone": 0.5,
        "feedback.thumbs": -1,
        "mastra.question": "Where is my order?",
        "mastra.user": "alice",
        "mastra.thread": "thread-1",
    }


def test_a_session_with_nothing_to_show_says_so(mastra, kitaru, sync):
    mastra.hold([run("a")])
    sync()
    assert [each[:2] for each in verdicts(kitaru, "a")] == [("mastra_scores", "none")]


def test_a_store_without_lists_of_scores_gives_those_of_the_root_run(stub, kitaru, sync):
    stub.hold([run("a") | {"scores": [score(0.5)]}])
    sync()
    assert verdicts(kitaru, "a") == [("tone", 0.5, None)]


def test_late_scores_and_feedback_arrive_once_without_a_fetch_of_the_trace(mastra, kitaru, sync, first_night, add_rows):
    gained = first_night(run("a"), run("b"))
    add_rows("a", scores=[score(0.25, reason="Rude.", written=NEXT_NIGHT)], feedback=[thumb(-1, "No.", NEXT_NIGHT)])
    assert sync() == (0, line(held=2, late=2), "")
    assert (sorted(gained("a")), gained("b")) == ([("feedback.thumbs", -1, "No."), ("tone", 0.25, "Rude.")], [])
    assert mastra.fetched() == []
    assert (sync(), writes(kitaru)) == ((0, line(held=2), ""), [])


def test_a_row_that_was_written_in_the_window_reaches_a_session_from_before_it(sync, first_night, add_rows):
    gained = first_night(run("a", start=-400 * DAY))
    add_rows("a", feedback=[thumb(1, written=NOW), thumb(-1, written=NEXT_NIGHT)])
    assert sync("--since", "12h") == (0, line(late=1), "")
    assert gained("a") == [("feedback.thumbs", -1, None)]


def test_a_late_row_takes_the_next_free_number_in_order_of_time(kitaru, sync, first_night, add_rows):
    gained = first_night(run("a") | {"feedback": [thumb(1), thumb(2, written=170)]})
    add_rows("a", feedback=[thumb(4, written=NEXT_NIGHT + 1), thumb(3, written=NEXT_NIGHT)])
    assert sync() == (0, line(held=1, late=2), "")
    assert gained("a") == [("feedback.thumbs.3", 3, None), ("feedback.thumbs.4", 4, None)]
    assert (sync().status, writes(kitaru)) == (0, [])


@pytest.mark.parametrize(
    ("late", "is_new"),
    [
        (thumb(1, "Good.", NEXT_NIGHT), False),
        (thumb(1.0, "Good.", NEXT_NIGHT), False),
        (thumb(-1, "Good.", NEXT_NIGHT), True),
        (thumb(1, "Fine.", NEXT_NIGHT), True),
        (thumb(1, None, NEXT_NIGHT), True),
        (thumb("1", "Good.", NEXT_NIGHT), True),
        (thumb(1, "Good.", NEXT_NIGHT, feedbackType="stars"), True),
    ],
)
def test_a_row_is_new_if_no_evaluation_has_its_name_value_and_explanation(sync, first_night, add_rows, late, is_new):
    first_night(run("a") | {"feedback": [thumb(1, "Good.")]})
    add_rows("a", feedback=[late])
    assert sync() == (0, line(held=1, late=int(is_new)), "")


ODD_ROWS = {
    "a flag": {"feedback": [thumb(True)]},
    "empty texts": {"feedback": [thumb("", "")]},
    "an integer that a float rounds": {"scores": [score(2**63 + 1)]},
    "NUL and a surrogate": {"feedback": [thumb("a\0b", "c\ud800d")]},
    "a credential": {"feedback": [thumb(-1, "It printed sk-proj-made-up-0123456789abcdef.")]},
    "a reason that is no text": {"scores": [score(1, reason={"why": 1})]},
    "a name that Kitaru refuses": {"scores": [score(1, "tone of voice (v2)"), score(2, "\u8a9e\u6c17")]},
    "long names that end alike": {"scores": [score(1, "s" * 300), score(2, "s" * 300)]},
    "a name that ends like a number": {"scores": [score(1, "judge.2"), score(2, "judge"), score(3, "judge")]},
    "a column's name": {"scores": [score(1, "mastra.question")]},
    "two equal rows": {"feedback": [thumb(1), thumb(1, written=170)]},
}


@pytest.mark.parametrize("rows", ODD_ROWS.values(), ids=ODD_ROWS)
@pytest.mark.parametrize("is_late", [False, True], ids=["at once", "late"])
def test_an_odd_row_arrives_and_is_not_taken_for_new_again(mastra, kitaru, sync, add_rows, rows, is_late):
    mastra.hold([run("a", input="Hello?")])
    if is_late:
        sync()
    add_rows("a", **rows)
    assert sync().err == ""
    (whole,) = expected(mastra.traces.values())
    assert {each[1:] for each in verdicts(kitaru, "a")} == {each[1:] for each in whole["evaluations"]}
    assert (sync(), writes(kitaru)) == ((0, line(held=1), ""), [])


def test_a_late_row_that_cannot_be_used_holds_up_no_other(sync, first_night, add_rows):
    gained = first_night(run("a"))
    add_rows(
        "a", scores=[score(None, written=NEXT_NIGHT), score(10**400, written=NEXT_NIGHT), score(1, written=NEXT_NIGHT)]
    )
    assert sync() == (0, line(held=1, late=1), "")
    assert gained("a") == [("tone", 1, None)]


@pytest.mark.parametrize("second_agent", ["support", "billing"])
@pytest.mark.parametrize("flags", [[], ["--since", "12h"]], ids=["listed", "before the window"])
def test_a_late_row_goes_to_the_session_that_holds_its_span_or_else_to_the_first(
    kitaru, sync, first_night, add_rows, second_agent, flags
):
    gained = first_night(two_roots("t", second_agent))
    rows = [thumb(1, spanId="second"), thumb(2, spanId="b"), thumb(3, spanId="a"), thumb(4), thumb(5, spanId="gone")]
    add_rows("t", feedback=[row | {"timestamp": at(NEXT_NIGHT + row["value"])} for row in rows])
    assert sync(*flags).err == ""
    assert [[each[1] for each in gained(name)] for name in ("t", "t:second")] == [[3, 4, 5], [1, 2]]
    assert (sync(*flags).status, writes(kitaru)) == (0, [])


def test_a_row_of_a_later_session_is_not_given_to_the_first_on_the_next_night(kitaru, sync, first_night):
    first_night(two_roots("t") | {"scores": [score(1, spanId="second"), score(2, spanId="b")]})
    assert (sync(), writes(kitaru)) == ((0, line(held=2), ""), [])


def test_a_late_row_finds_its_session_under_a_namespace_and_in_the_agent_of_into(mastra, kitaru, sync, add_rows):
    flags = "--source-namespace", "eu", "--into", "shop"
    mastra.hold([run("a")])
    sync()
    sync(*flags)
    add_rows("a", feedback=[thumb(-1, written=5000)])
    assert sync(*flags, "--since", at(4000)) == (0, line("shop", late=1), "")
    assert len(verdicts(kitaru, "a")) == 1


def test_a_late_row_of_a_trace_that_kitaru_lacks_or_that_is_unfinished_is_passed_by(mastra, kitaru, sync, add_rows):
    mastra.hold([run("unfinished", start=-31 * DAY, endedAt=None)])
    sync()
    mastra.put(run("never synced"))
    for trace_id in mastra.traces.copy():
        add_rows(trace_id, feedback=[thumb(-1, written=5000)])
    status, _, err = sync("--since", at(4000))
    assert (status, err, writes(kitaru)) == (0, "", [])


def test_a_late_row_of_an_agent_that_is_not_selected_is_passed_by(kitaru, sync, first_night, add_rows):
    first_night(run("a"), run("b", "billing"))
    add_rows("b", feedback=[thumb(-1, written=NEXT_NIGHT)])
    assert (sync("--agent", "support"), writes(kitaru)) == ((0, line(held=1), ""), [])


def test_a_late_row_does_not_go_to_a_copy_of_its_session_in_another_agent(mastra, kitaru, sync):
    worker_imports(kitaru, [run("a")], "earlier")
    mastra.hold([run("a") | {"feedback": [thumb(-1, written=5000)]}])
    assert (sync("--since", at(4000)).status, writes(kitaru)) == (0, [])


def test_a_late_row_of_a_run_that_joined_a_held_trace_does_not_go_to_the_first(mastra, kitaru, sync, first_night):
    joined = two_roots("t")
    gained = first_night(joined | {"spans": joined["spans"][:2]})
    mastra.hold([joined])
    sync()
    mastra.hold([joined | {"feedback": [thumb(-1, written=NEXT_NIGHT, spanId="b")]}])
    assert sync("--since", "12h").status == 0
    assert (gained("t"), verdicts(kitaru, "t:second")[-1]) == ([], ("feedback.thumbs", -1, None))


def test_more_late_rows_than_a_page_holds_all_arrive(kitaru, sync, first_night, add_rows):
    gained = first_night(run("a"))
    add_rows("a", feedback=[thumb(number, written=NEXT_NIGHT + number // 7) for number in range(1100)])
    assert sync() == (0, line(held=1, late=1100), "")
    assert sorted(each[1] for each in gained("a")) == list(range(1100))
    assert (sync().status, writes(kitaru)) == (0, [])


@pytest.mark.parametrize("source", [["a.json"], ["--trace-id", "a"]], ids=["a file", "an id"])
def test_a_newer_copy_of_a_trace_brings_its_late_rows(mastra, sync, first_night, add_rows, source):
    gained = first_night(chat("a"))
    add_rows("a", feedback=[thumb(1, written=NEXT_NIGHT)])
    assert sync(*source, **{"a.json": mastra.traces["a"]}) == (0, line(held=1, late=1), "")
    assert gained("a") == [("feedback.thumbs.2", 1, None)]


def test_a_dry_run_adds_no_late_row(kitaru, sync, first_night, add_rows):
    first_night(run("a"))
    add_rows("a", feedback=[thumb(-1, written=NEXT_NIGHT)])
    assert (sync("--dry-run").status, writes(kitaru)) == (0, [])


def test_nothing_is_added_that_a_session_has_from_an_evaluator(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    worker_imports(kitaru, [chat("a")], evaluator=True)
    assert (sync(), writes(kitaru), mastra.fetched()) == ((0, line(held=1), ""), [], [])


def test_a_late_row_is_numbered_after_an_evaluators(mastra, kitaru, sync, add_rows):
    mastra.hold([chat("a")])
    worker_imports(kitaru, [chat("a")], evaluator=True)
    add_rows("a", feedback=[thumb(1, written=5000)])
    assert sync() == (0, line(held=1, late=1), "")
    assert verdicts(kitaru, "a")[-1] == ("feedback.thumbs.2", 1, None)


def test_a_session_that_only_another_evaluator_has_seen_gains_all_of_ours(mastra, kitaru, sync):
    mastra.hold([chat("a")])
    worker_imports(kitaru, [chat("a")])
    kitaru.add_evaluations(session(kitaru, "a")["id"], [{"name": "cost", "score": 0.75}], evaluator="kitaru/cost")
    assert sync().status == 0
    assert sorted(verdicts(kitaru, "a")[1:], key=repr) == expected([chat("a")])[0]["evaluations"]


def test_a_name_that_a_person_took_is_left_to_them(kitaru, sync, first_night, add_rows):
    gained = first_night(run("a"))
    kitaru.add_evaluations(session(kitaru, "a")["id"], [{"name": "tone", "value": "fine by me"}])
    add_rows("a", scores=[score(0.25, written=NEXT_NIGHT)])
    assert sync() == (0, line(held=1, late=1), "")
    assert gained("a") == [("tone", "fine by me", None), ("tone.2", 0.25, None)]


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_late_row_arrives_once_though_its_write_is_lost(kitaru, sync, first_night, add_rows, loss):
    gained = first_night(chat("a"))
    add_rows("a", feedback=[thumb(1, written=NEXT_NIGHT)])
    at_write(kitaru, 1, loss(kitaru))
    assert sync()[::2] == (0, "")
    assert gained("a") == [("feedback.thumbs.2", 1, None)]


def test_a_late_row_whose_number_another_run_has_just_taken_gets_the_next(kitaru, sync, first_night, add_rows):
    gained = first_night(run("a"))
    add_rows("a", feedback=[thumb(1, written=NEXT_NIGHT)])

    def take_the_name(request):
        kitaru.add_evaluations(session(kitaru, "a")["id"], [{"name": "feedback.thumbs", "score": -1}])

    at_write(kitaru, 1, take_the_name)
    assert [sync()[::2] for _ in range(2)] == [(0, "")] * 2
    assert gained("a") == [("feedback.thumbs", -1, None), ("feedback.thumbs.2", 1, None)]


def test_a_row_that_is_written_while_its_trace_is_synced_arrives_once(mastra, kitaru, sync, add_rows):
    mastra.hold([chat("a")])
    kitaru.when("/agents", lambda: add_rows("a", feedback=[thumb(1, written=NOW - 1)]))
    sync()
    sync()
    assert stored(kitaru) == expected(mastra.traces.values())


def test_a_late_row_reaches_a_session_of_another_importer_from_before_the_window(mastra, kitaru, sync, add_rows):
    worker_imports(kitaru, [run("a")], edit=lambda body: body.update(metadata={"mastra": {"trace_id": "a"}}))
    mastra.hold([run("a")])
    add_rows("a", feedback=[thumb(-1, written=5000)])
    assert sync("--since", at(4000)) == (0, line(late=1), "")


def test_a_tie_that_cannot_be_listed_in_full_is_named_and_holds_up_no_later_row(mastra, sync, first_night, add_rows):
    def hide_one(request):
        if request.path == "/feedback":
            answer = mastra.route(request)
            answer.body["feedback"] = [row for row in answer.body["feedback"] if row["value"] != 7]
            return answer

    gained = first_night(run("a"), run("b"))
    add_rows("a", feedback=[thumb(number, written=200) for number in range(101)])
    add_rows("b", feedback=[thumb(-1, written=NEXT_NIGHT)])
    mastra.hooks.append(hide_one)
    status, _, err = sync()
    assert (status, gained("b")) == (1, [("feedback.thumbs", -1, None)])
    assert "late feedback may be missing" in err
