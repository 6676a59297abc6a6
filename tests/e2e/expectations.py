"""What the server should hold: by the recorder's own counters, and by what `parse` yields."""

import json

from kitaru.task.importer import ImportedNode, ImportedSession
from readme import ROOT

from importer import parse

FIXTURES = ROOT / "fixtures"


def recorded(version):
    """Return the scenarios of a Mastra version by name, each with its `sessions` and any `params`."""
    return json.loads((FIXTURES / version / "expected.json").read_bytes())


def trace_ids(runs):
    return [run["trace_id"] for run in runs]


def billed(run):
    """Return a run of the app as its provider saw it, to compare with `summary`."""
    calls = run["answered_calls"]
    tokens = {counter: sum(call[counter] for call in calls) for counter in ("input_tokens", "output_tokens")}
    return {"id": run["trace_id"], "status": run["status"], "calls": len(calls), "tools": len(run["tools"])} | tokens


def summary(session):
    """Return what Kitaru's server says of a session."""
    tokens = {counter: session["tokens"][counter] for counter in ("input_tokens", "output_tokens")}
    calls = {"calls": session["llm_call_count"], "tools": session["tool_call_count"]}
    return {"id": session["external_id"], "status": session["status"]} | calls | tokens


def parsed_content(payload, params=None):
    """Return the content of each session that `parse` yields, by external id."""
    sessions = (item for item in parse(payload, params) if isinstance(item, ImportedSession))
    return content(json.loads(session.model_dump_json()) for session in sessions)


def content(sessions):
    """Keep the fields that an importer sets. Nodes go by id, as the server has an order of its own."""
    node_fields = ImportedNode.model_fields.keys() - {"children"}
    return {
        session["external_id"]: {field: session[field] for field in ImportedSession.model_fields}
        | {"nodes": {node["external_id"]: {field: node[field] for field in node_fields} for node in session["nodes"]}}
        for session in sessions
    }
