"""The unit tests' stand-in for Kitaru must answer as the real server does."""

import json
from urllib.parse import urlencode

from kitaru_client import authorization
from processes import HTTP
from syncing import fresh_name

from kitaru_stub import KitaruStub

NODE = {"node_type": "llm_call", "name": "n", "status": "completed", "inputs": 1, "outputs": 2, "attributes": {}}
NODE |= {"tokens": {"input_tokens": 3}, "cost": "0.25"}
SESSION = {"origin": "imported", "imported_from": "mastra", "status": "completed", "inputs": 1, "outputs": None}
SESSION |= {"started_at": "2026-01-01T00:00:00.12Z", "metadata": {"mastra": {"node_count": 2}}}
OWN_TO_A_SERVER = {"id", "agent_id", "session_id"}


def where(field, op, value=None):
    return {"field": field, "op": op, "value": value}


def conversation(url, headers, name):
    """Return the status of each request of a script, and the items that it answered with."""

    def ask(method, path, body=None, headers=headers):
        response = HTTP.request(method, f"{url}/api/v1{path}", json=body, headers=headers)
        said = response.json()
        items = [] if response.is_error else said if type(said) is list else said.get("items", [said])
        transcript.append((response.status_code, items))
        return said

    def listing(path, *conditions, **query):
        return ask("GET", f"{path}?{urlencode(query | {'filter': json.dumps({'and': conditions})})}")

    def nodes(*names):
        return {"nodes": [NODE | {"external_id": str(each)} for each in names]}

    transcript = []
    ask("GET", "/agents", headers={})
    ask("GET", "/nothing")
    agent_id, *_ = (ask("POST", "/agents", {"name": each}).get("id") for each in (name, name, "a b", "a_", "a" * 256))
    listing("/agents", where("name", "in", [name, "absent"]))

    session = SESSION | {"agent_id": agent_id, "external_id": "t"}
    changes = [{}, {"external_id": "u", "status": "in_progress"}, {}, {"nodes": []}, {"imported_from": "other"}]
    finished, unfinished, *_ = (ask("POST", "/sessions", session | each).get("id") for each in changes)
    for body in (
        nodes("a", "b"),
        nodes("b"),
        nodes(*range(501)),
        {"nodes": [NODE | {"external_id": "c", "children": []}]},
    ):
        ask("POST", f"/sessions/{finished}/nodes", body)
    ask("POST", f"/sessions/{agent_id}/nodes", nodes("a"))
    ask("GET", f"/sessions/{finished}/nodes?size=1000")

    first = [{"name": "whole", "score": 1}, {"name": "flag", "score": True}, {"name": "text", "value": ""}]
    bad = [[{"name": "new", "score": 1}, first[0]], [first[0]] * 2, [], [{"name": "a.", "score": 1}], [{"name": "b"}]]
    for evaluations in (first, *bad):
        ask("POST", f"/sessions/{finished}/evaluations", {"evaluations": evaluations})
    ask("POST", f"/sessions/{unfinished}/evaluations", {"evaluations": first})

    own = where("agent_id", "eq", agent_id)
    listing("/evaluations", own, where("evaluator_version_id", "is_null"), sort="created:asc")
    listing("/evaluations", where("session_id", "in", [finished]), where("name", "startswith", "fl"))
    listing("/sessions", own, size=2, cursor=listing("/sessions", own, size=2)["next_cursor"])
    listing("/sessions", own, size=1001)
    for condition in (
        where("has_evaluation", "eq", False),
        where("started_at", "ge", "2026-01-01T00:00:00.120Z"),
        where("started_at", "gte", "2026-01-01T00:00:00.120Z"),
        where("external_id", "in", ["u"] * 100),
        where("external_id", "in", ["u"] * 101),
        where("external_id", "in", []),
        where("metadata", "eq", 1),
        {"or": [where("external_id", "eq", "u"), {"not": where("imported_from", "eq", "mastra")}]},
    ):
        listing("/sessions", own, condition)
    return transcript


def test_the_stand_in_gives_the_statuses_and_fields_that_kitaru_does(locked):
    name = fresh_name()
    real = conversation(locked.url, authorization(locked.env), name)
    with KitaruStub() as stub:
        stub.key = locked.env["KITARU_API_KEY"]
        stubbed = conversation(stub.url, authorization(locked.env), name)

    assert [(status, len(items)) for status, items in stubbed] == [(status, len(items)) for status, items in real]
    for (_, items), (_, real_items) in zip(stubbed, real, strict=True):
        for item, real_item in zip(items, real_items, strict=True):
            fields = item.keys() - OWN_TO_A_SERVER
            assert {field: item[field] for field in fields} == {field: real_item[field] for field in fields}
