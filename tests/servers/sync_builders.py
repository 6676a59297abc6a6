"""Runs to sync, what Kitaru should hold of them, and what it does hold."""

from types import SimpleNamespace

import importer
from builders import at, dumps, metric_rows, model, run_import, span, trace

NOW, DAY = 10_000, 86_400  # As `at` counts them.
SUSPENDED = {"output": {"status": "suspended"}}
SESSION_FIELDS = "status name input_text_selector output_text_selector inputs outputs error started_at ended_at"


def root(span_id="root", agent="support", start=0, parent=None, **fields):
    return span(span_id, parent, start=start, end=start + 100, entityId=agent, entityType="agent") | fields


def run(trace_id, agent="support", start=0, steps=1, **fields):
    """A trace with a root and this many further spans."""
    children = (span(f"step-{number:03}", "root", "generic", start, start + 1) for number in range(steps))
    return trace(trace_id, root("root", agent, start, **fields), *children)


def workflow(trace_id, name="invoice", start=0):
    return run(trace_id, name, start, spanType="workflow_run", entityType="workflow_run")


def two_roots(trace_id, second_agent="support"):
    spans = root("first"), span("a", "first", "generic"), root("second", second_agent, start=200)
    return trace(trace_id, *spans, span("b", "second", "generic", 200, 201))


def broken(trace_id, start=0):
    """A trace that no wait or parameter would mend."""
    return trace(trace_id, root(start=start), model("g", "root", "generation", tokens=-1, start=start, end=start + 1))


def score(value, scorer="tone", reason=None, written=150, **fields):
    identity = {"scoreId": f"{scorer} {value} {reason} {written}", "timestamp": at(written)}
    return identity | {"spanId": "root", "scorerId": scorer, "score": value, "reason": reason} | fields


def thumb(value, comment=None, written=160, **fields):
    identity = {"feedbackId": f"{value} {comment} {written}", "timestamp": at(written)}
    return identity | {"feedbackType": "thumbs", "value": value, "comment": comment, "feedbackSource": "user"} | fields


def chat(trace_id):
    """A run with all that a session can have: a question, a user, a thread, cost, a score and feedback."""
    asked = root(input="Where is my order?", output={"text": "On its way."}, userId="alice", threadId="thread-1")
    rows = {"metrics": metric_rows("g", 0.25, 0.5, timestamp=at(100)), "scores": [score(0.5, reason="Curt.")]}
    return trace(trace_id, asked, model("g", "root", "generation", tokens=10)) | rows | {"feedback": [thumb(-1)]}


def line(agent="support", new=0, held=0, repaired=0, waiting=0, late=0):
    evaluations = f"{late} late evaluation{'' if late == 1 else 's'}"
    return f"{agent}: {new} new, {held} held, {repaired} repaired, {waiting} waiting, {evaluations}\n"


def evaluations_of(session):
    """What `evaluate` says of a session that `parse` yields."""
    if session.status == "in_progress":
        return []
    results = importer.evaluate(SimpleNamespace(session=session, nodes=session.nodes))
    return [{field: getattr(each, field) for field in ("name", "score", "value", "explanation")} for each in results]


def expected(traces, params=None):
    """The content that `parse` and `evaluate` give, to compare with `stored`."""
    sessions, _ = run_import(list(traces), params)
    return _content((dump, dump["nodes"], evaluations_of(each)) for each in sessions for dump in dumps([each]))


def stored(kitaru):
    return _content(
        (each, kitaru.nodes[each["id"]].values(), kitaru.evaluations.having("session_id", each["id"]))
        for each in kitaru.sessions.rows
    )


def _content(sessions):
    """Lists rather than dicts, so that anything doubled shows."""
    content = [
        {field: session[field] for field in ("external_id", *SESSION_FIELDS.split(), "metadata", "framework")}
        | {"nodes": {node["external_id"]: node | {"id": None, "children": None} for node in nodes}}
        | {"evaluations": sorted(map(_verdict, evaluations), key=repr)}
        for session, nodes, evaluations in sessions
    ]
    return sorted(content, key=lambda session: session["external_id"])


def _verdict(evaluation):
    number = evaluation["score"]
    value = evaluation["value"] if number is None else number if type(number) is bool else float(number)
    return evaluation["name"], value, evaluation["explanation"]


def session(kitaru, external_id):
    (found,) = kitaru.sessions.having("external_id", external_id)
    return found


def verdicts(kitaru, external_id):
    """A session's evaluations as (name, score or value, explanation), in the order in which they were added."""
    return list(map(_verdict, kitaru.evaluations.having("session_id", session(kitaru, external_id)["id"])))


def placement(kitaru):
    """The external ids that each Kitaru agent holds."""
    return {
        agent["name"]: sorted(each["external_id"] for each in kitaru.sessions.rows if each["agent_id"] == agent["id"])
        for agent in kitaru.agents.rows
    }


def worker_imports(kitaru, traces, agent="support", params=None, nodes=None, evaluator=False, edit=None):
    """Store what a worker does that is stopped after this many nodes of each session, or else finishes."""
    agent_id = (kitaru.agent(agent) or kitaru.add_agent(agent))["id"]
    for parsed in run_import(traces, params)[0]:
        (body,) = dumps([parsed])
        all_nodes = [{field: node[field] for field in node.keys() - {"children"}} for node in body.pop("nodes")]
        if edit:
            edit(body)
        added = kitaru.add_session(body | {"agent_id": agent_id, "origin": "imported", "imported_from": "mastra"})
        added |= dict.fromkeys(("task_id", "import_id", "agent_version_id"), agent_id)
        for node in all_nodes[:nodes]:
            kitaru.add_nodes(added["id"], [node])
        if evaluator:
            kitaru.add_evaluations(added["id"], evaluations_of(parsed), evaluator="mastra-scores")


def only_error(synced):
    (error,) = synced.err.splitlines()
    assert error.startswith("error: ")
    return error
