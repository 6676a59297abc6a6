"""A loopback stand-in for the part of Kitaru's REST API that holds agents, sessions, nodes and evaluations.

`tests/e2e/test_kitaru_stub.py` checks its answers against a real server's.
"""

import itertools
import json
import operator
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from loopback import Answer, Loopback

SESSION_FIELDS = (
    {"agent_id", "origin", "inputs", "outputs"},
    set(
        "agent_version_id status name input_text_selector output_text_selector error started_at ended_at external_id "
        "metadata imported_from framework".split()
    ),
)
NODE_FIELDS = (
    {"external_id", "node_type", "name", "status", "inputs", "outputs", "attributes"},
    set(
        "parent_external_id links trace_id error started_at ended_at input_text_selector output_text_selector "
        "system_prompt_selector reasoning_selectors requested_model model model_provider tokens cost model_params "
        "tool_name subagent_id metadata".split()
    ),
)
EVALUATION_FIELDS = {"name"}, {"score", "value", "explanation"}
DEFAULTS = {"metadata": {}, "links": [], "reasoning_selectors": []}
PAYLOADS = {"inputs", "outputs", "attributes"}
UNLISTED = {*PAYLOADS, "input_text_selector", "output_text_selector", "has_evaluation"}  # Of a session.
COUNTERS = ("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_tokens")
MOST_NODES, MOST_ITEMS, MOST_VALUES = 500, 1000, 100
OPERATORS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "contains")} | {
    "in": lambda held, values: held in values,
    "startswith": str.startswith,
    "endswith": str.endswith,
}
# What a server without its database says, on every route but /info. It says the same of a value that is too long.
INTERNAL_ERROR = Answer(500, b"Internal Server Error")


class Refusal(Exception):
    """Its arguments are a status and the error's detail."""


def refusal(status, detail="scripted"):
    return Answer(status, {"detail": detail})


class Table:
    """Rows in order of their ids, with an index on some fields so that a large table answers as fast as Kitaru's."""

    def __init__(self, filterable, indexed=()):
        self.rows = []
        self._filterable = {"id", *filterable, *indexed}
        self._indexes = {field: defaultdict(list) for field in ("id", *indexed)}

    def add(self, row):
        self.rows.append(row)
        for field, index in self._indexes.items():
            index[row[field]].append(row)
        return row

    def remove(self, row):
        for rows in (self.rows, *(index[row[field]] for field, index in self._indexes.items())):
            rows.remove(row)

    def having(self, field, value):
        return list(self._indexes[field].get(value, ()))

    def page(self, query, hidden=()):
        size, cursor = int(query.get("size", 20)), query.get("cursor")
        sort = query.get("sort", "created:desc")
        is_known = query.keys() <= {"size", "cursor", "sort", "filter"} and sort in ("created:asc", "created:desc")
        require(is_known and 1 <= size <= MOST_ITEMS, "Invalid query")
        expression = json.loads(query["filter"]) if "filter" in query else {"and": []}
        passes, rows, by_id = self._compile(expression), self._candidates(expression), operator.itemgetter("id")
        if sort == "created:asc":
            places = range(bisect_right(rows, cursor or "", key=by_id), len(rows))
        else:
            places = reversed(range(bisect_left(rows, cursor or "z", key=by_id)))
        found = list(itertools.islice(filter(passes, map(rows.__getitem__, places)), size + 1))
        next_cursor = found[size - 1]["id"] if len(found) > size else None
        return Answer(200, {"items": [without(row, hidden) for row in found[:size]], "next_cursor": next_cursor})

    def _compile(self, expression):
        match expression:
            case {"not": operand}:
                passes = self._compile(operand)
                return lambda row: not passes(row)
            case {"and": operands} | {"or": operands}:
                tests, combine = list(map(self._compile, operands)), all if "and" in expression else any
                return lambda row: combine(passes(row) for passes in tests)
        field, op, value = expression["field"], expression["op"], expression.get("value")
        require(field in self._filterable, f"Field '{field}' is not filterable")
        if op == "is_null":
            return lambda row: row[field] is None
        require(op in OPERATORS, f"Unknown operator '{op}'")
        require(op != "in" or 1 <= len(value) <= MOST_VALUES, "'in' must have between 1 and 100 items")
        read = datetime.fromisoformat if field.endswith("_at") else lambda plain: plain
        wanted = set(map(read, value)) if op == "in" else read(value)
        return lambda row: row[field] is not None and OPERATORS[op](read(row[field]), wanted)

    def _candidates(self, expression):
        match expression:
            case {"and": operands}:
                return min(map(self._candidates, operands), key=len, default=self.rows)
            case {"field": field, "op": "eq" | "in" as op, "value": value} if field in self._indexes:
                groups = [self.having(field, each) for each in (value if op == "in" else [value])]
            case {"or": operands}:
                groups = list(map(self._candidates, operands))
            case _:
                return self.rows
        return [row for _, row in sorted({row["id"]: row for group in groups for row in group}.items())]


class KitaruStub(Loopback):
    base = "/api/v1"

    def __init__(self):
        super().__init__()
        self.version = "0.27.2"
        self.key = None  # If set, every route but /info needs it.
        self._numbers = itertools.count(1)
        self.clear()

    def new_id(self):
        """Like Kitaru's, ids sort by age."""
        return str(UUID(int=next(self._numbers)))

    def clear(self):
        self.agents = Table(["name"])
        fields = "agent_id agent_version_id import_id origin status imported_from name has_evaluation started_at"
        self.sessions = Table(fields.split(), indexed=["external_id"])
        self.evaluations = Table(["agent_id", "evaluator_version_id", "name"], indexed=["session_id"])
        self.nodes = defaultdict(dict)  # By session id, then by external id.

    def route(self, request):
        try:
            if self.key and request.path != "/info":
                require(request.headers["Authorization"] == f"Bearer {self.key}", "Invalid API key.", 401)
            return self._read(request) if request.method == "GET" else self._write(request)
        except Refusal as error:
            return refusal(*error.args)

    def _read(self, request):
        match request.path.split("/")[1:]:
            case ["info"]:
                return Answer(200, {"version": self.version, "auth_scheme": "local" if self.key else "none"})
            case ["agents"]:
                return self.agents.page(request.query)
            case ["sessions"]:
                return self.sessions.page(request.query, hidden=UNLISTED)
            case ["evaluations"]:
                return self.evaluations.page(request.query, hidden={"agent_id"})
            case ["sessions", session_id, "nodes"]:
                nodes = Table(["node_type"])
                for node in self.nodes[session_id].values():
                    nodes.add(node | dict.fromkeys(PAYLOADS))
                return nodes.page(request.query | {"sort": "created:asc"})
            case ["outside", *_] if not request.path.startswith("/outside/api/"):
                return Answer(200, b"<!doctype html>")
        return refusal(404, "Not Found")

    def _write(self, request):
        require(request.method == "POST", "This stand-in changes and deletes nothing", 405)
        require(request.headers["Content-Type"] == "application/json", "Input should be a valid dictionary")
        body = json.loads(request.body)
        match request.path.split("/")[1:]:
            case ["agents"]:
                return Answer(201, self.add_agent(**body))
            case ["sessions"]:
                return Answer(201, without(self.add_session(body), UNLISTED))
            case ["sessions", session_id, "nodes"]:
                return Answer(200, [node | dict.fromkeys(PAYLOADS) for node in self.add_nodes(session_id, **body)])
            case ["sessions", session_id, "evaluations"]:
                return Answer(200, [without(each, {"agent_id"}) for each in self.add_evaluations(session_id, **body)])
        return refusal(404, "Not Found")

    def add_agent(self, name):
        require(is_name(name, "_-"), f"Name '{name}' must contain only letters, digits, and - _")
        require(self.agent(name) is None, f"Agent name '{name}' is already registered", 409)
        return self.agents.add({"id": self.new_id(), "name": name, "latest_version": 0})

    def add_session(self, body):
        session = checked(body, *SESSION_FIELDS)
        require(self.agents.having("id", session["agent_id"]), f"Agent {session['agent_id']} was not found", 404)
        key = operator.itemgetter("agent_id", "imported_from")
        is_new = key(session) not in map(key, self.sessions.having("external_id", session["external_id"]))
        require(is_new, f"Session with external_id '{session['external_id']}' is already registered", 409)
        times = {name: stored_time(session[name]) for name in ("started_at", "ended_at") if session[name]}
        added = {"id": self.new_id(), "task_id": None, "import_id": None, "has_evaluation": False}
        return self.sessions.add(session | times | added | totals([]))

    def add_nodes(self, session_id, nodes):
        """A node whose id exists is replaced."""
        require(len(nodes) <= MOST_NODES, f"List should have at most {MOST_NODES} items")
        batch = [checked(node, *NODE_FIELDS) for node in nodes]
        session, held = self._session(session_id), self.nodes[session_id]
        for node in batch:
            node["tokens"] = node["tokens"] and dict.fromkeys(COUNTERS) | node["tokens"]
            node["id"] = held.get(node["external_id"], {}).get("id") or self.new_id()
            held[node["external_id"]] = node
        session |= totals(held.values())
        return batch

    def add_evaluations(self, session_id, evaluations, evaluator=None):
        """Only names that were posted, as opposed to an evaluator's, are unique in a session."""
        batch = [checked(each, *EVALUATION_FIELDS) for each in evaluations]
        names = {each["name"] for each in batch}
        require(0 < len(names) == len(batch), "Evaluations must be at least one, and each name must appear once")
        require(all(is_name(name, "_.-") for name in names), "Name must contain only letters, digits, '_', '.', '-'")
        require(all((each["score"], each["value"]) != (None, None) for each in batch), "Set a score or a value")
        session = self._session(session_id)
        require(session["status"] != "in_progress", f"Session {session_id} does not accept evaluations", 409)
        held = self.evaluations.having("session_id", session_id)
        is_free = evaluator or names.isdisjoint(each["name"] for each in held if not each["evaluator_version_id"])
        require(is_free, f"Evaluation {batch[0]['name']} already exists for session {session_id}", 409)
        session["has_evaluation"] = True
        origin = {"session_id": session_id, "agent_id": session["agent_id"], "evaluator_name": evaluator}
        origin |= dict.fromkeys(("evaluator_version_id", "task_id"), evaluator and self.new_id())
        return [self.evaluations.add(each | typed(each["score"]) | origin | {"id": self.new_id()}) for each in batch]

    def agent(self, name):
        return next((agent for agent in self.agents.rows if agent["name"] == name), None)

    def delete_session(self, session):
        self.sessions.remove(session)
        self.nodes.pop(session["id"], None)
        for evaluation in self.evaluations.having("session_id", session["id"]):
            self.evaluations.remove(evaluation)

    def _session(self, session_id):
        found = self.sessions.having("id", session_id)
        require(found, f"Session {session_id} was not found", 404)
        return found[0]


def require(condition, detail, status=422):
    if not condition:
        raise Refusal(status, detail)


def checked(body, required, optional):
    """Return the body with every field. Kitaru's complaint about a field quotes the whole body."""
    for field in sorted(required - body.keys() | body.keys() - required - optional):
        raise Refusal(422, [{"loc": ["body", field], "msg": "Field required or not permitted", "input": body}])
    return {field: DEFAULTS.get(field) for field in optional} | body


def is_name(text, separators):
    return len(text) <= 255 and re.fullmatch(f"[A-Za-z0-9]([A-Za-z0-9{separators}]*[A-Za-z0-9])?", text)


def without(row, fields):
    return {field: value for field, value in row.items() if field not in fields}


def stored_time(text):
    return datetime.fromisoformat(text).astimezone(UTC).isoformat().replace("+00:00", "Z")


def typed(score):
    if score is None:
        return {"data_type": "str"}
    return {"data_type": "bool"} if type(score) is bool else {"data_type": "float", "score": float(score)}


def totals(nodes):
    """Tokens and cost are null until a session has a node."""
    kinds = [node["node_type"] for node in nodes]
    tokens = {name: sum((node["tokens"] or {}).get(name) or 0 for node in nodes) for name in COUNTERS}
    cost = str(sum(Decimal(str(node["cost"] or 0)) for node in nodes))
    calls = {"llm_call_count": kinds.count("llm_call"), "tool_call_count": kinds.count("tool_call")}
    return calls | {"tokens": tokens if nodes else None, "cost": cost if nodes else None}
