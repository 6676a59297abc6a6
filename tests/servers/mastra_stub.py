"""A loopback stand-in for Mastra's observability routes, with the habits of its real stores."""

import json
import random
import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

BASE = "/api/observability"
ROW_KINDS = ("metrics", "scores", "feedback")
FIELD_FILTERS = ("entityId", "spanType", "threadId", "userId", "resourceId", "environment")
# What the routes for rows send beside the fields that matter.
ROW_SECRET = "correct horse battery"
BESIDE_ROWS = {"metadata": {"dbPassword": ROW_SECRET}, "requestContext": {"login": ROW_SECRET}, "input": ROW_SECRET}


class Request(NamedTuple):
    path: str  # Without BASE.
    query: dict[str, str]
    headers: Message
    time: float  # By the stub's clock.


class Answer(NamedTuple):
    status: int | None  # None sends only the body, with no status line or headers, and hangs up.
    body: object = b""  # Bytes, a value to send as JSON, or an iterator of bytes to send one by one.
    headers: dict[str, str] | None = None


def refusal(status, text="scripted", retry_after=None):
    return Answer(status, {"error": text}, None if retry_after is None else {"Retry-After": str(retry_after)})


HANG_UP = Answer(None)


class MastraStub(ThreadingHTTPServer):
    """By default it is like LibSQL or Postgres on core 1.85, except that it lists a tie in one order."""

    request_queue_size = 128

    def __init__(self, traces=(), latency=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.now = time.time  # For the Date header.
        self.requests = []
        self.routes = set()  # Those of ROW_KINDS and "branches" that the store has.
        self.no_route = refusal(501, "This storage provider does not support listing these")
        self.counts_twice = False  # DuckDB pages over the starts and ends of spans, and then merges them.
        self.ties = "stable"  # Or "random", or "by page": each page has an order of its own, the same on every try.
        self.unlisted = set()  # Trace ids that are counted, but whose place in a page goes to another row.
        self.ignored = set()  # Query parameters that have no effect.
        self.hooks = []  # Each sees every request, and may return the answer to it.
        self._scripted = defaultdict(deque)
        self._random = random.Random(0)
        self._lock = threading.RLock()
        self.hold(traces)

    def be_duckdb(self):
        self.routes, self.counts_twice = {*ROW_KINDS, "branches"}, True

    def hold(self, traces):
        """Replace what is stored. A trace may bring its rows, under the names in ROW_KINDS."""
        with self._lock:
            self.traces = {each["traceId"]: each for each in traces}
            self._indexes = {}

    def put(self, *traces):
        self.hold([*self.traces.values(), *traces])

    def delete(self, *trace_ids):
        self.hold(each for trace_id, each in self.traces.items() if trace_id not in trace_ids)

    def script(self, path, *answers):
        """Queue answers to give, one for each request, before the usual one."""
        self._scripted[path] += answers

    def always(self, path, answer):
        self.hooks.append(lambda request: answer if request.path == path else None)

    def when(self, path, action, nth=1):
        """Act just before the nth request for a path is answered."""
        to_go = [nth]

        def hook(request):
            if request.path == path:
                to_go[0] -= 1
                if to_go[0] == 0:
                    action()

        self.hooks.append(hook)

    def go_down(self, seconds, answer=HANG_UP):
        end = self.now() + seconds
        self.hooks.append(lambda request: answer if request.time < end else None)

    def asked(self, path):
        return [request for request in self.requests if request.path == path]

    def fetched(self):
        """List the id in each request for a trace."""
        paths = [request.path.split("/")[1:] for request in self.requests]
        return [unquote(path[1]) for path in paths if len(path) == 2 and path[0] == "traces"]

    def answer(self, request):
        for hook in self.hooks:
            if answer := hook(request):
                return answer
        with self._lock:
            return self._scripted[request.path].popleft() if self._scripted.get(request.path) else self._route(request)

    def _route(self, request):
        query = {name: value for name, value in request.query.items() if name not in self.ignored}
        if not 1 <= int(query.get("perPage", 10)) <= 100:
            return refusal(400, "Invalid query parameters")
        match [unquote(piece) for piece in request.path.split("/")[1:]]:
            case ["traces"]:
                return self._list_spans("spans", query)
            case ["traces", trace_id] if trace_id in self.traces:
                return Answer(200, {"traceId": trace_id, "spans": self.traces[trace_id]["spans"]})
            case ["traces", trace_id]:
                return refusal(404, f"Trace with ID '{trace_id}' not found")
            case ["traces", trace_id, span_id, "scores"]:
                return self._list_rows("scores", query, trace_id, lambda row: row.get("spanId") == span_id)
            case ["metrics" | "scores" | "feedback" | "branches" as route] if route not in self.routes:
                return self.no_route
            case ["branches"]:
                return self._list_spans("branches", query)
            case ["metrics"] if "name" in query:
                names = json.loads(query["name"])
                return self._list_rows("metrics", query, query.get("traceId"), lambda row: row["name"] in names)
            case ["metrics" | "scores" | "feedback" as kind]:
                return self._list_rows(kind, query, query.get("traceId"), lambda row: True)
        return Answer(200, b"<!doctype html>")

    def _list_rows(self, kind, query, trace_id, is_wanted):
        earliest, latest = time_range(query, "timestamp")
        rows = [
            BESIDE_ROWS | {"traceId": each["traceId"]} | row
            for each in ([self.traces.get(trace_id, {})] if trace_id else self.traces.values())
            for row in each.get(kind, ())
            if is_wanted(row) and ("timestamp" not in row or earliest <= milliseconds(row["timestamp"]) <= latest)
        ]
        first, last = page_bounds(query)
        return page(kind, self._in_tie_order(rows, query)[first:last], query, len(rows))

    def _list_spans(self, key, query):
        starts, spans = self._index(key, query)
        earliest, latest = time_range(query, "startedAt")
        low, high = bisect_left(starts, earliest), bisect_right(starts, latest)
        total = high - low
        first, last = page_bounds(query)
        field, is_descending = query.get("field", "startedAt"), query.get("direction", "DESC") == "DESC"
        if field == "startedAt" and not is_descending and last < total:  # Only ties that reach the page need sorting.
            high = bisect_right(starts, starts[low + last])
        ordered = self._in_tie_order(spans[low:high], query)
        ordered.sort(key=lambda span: span.get(field) or "", reverse=is_descending)
        rows = ordered[first:last]
        rows = [ordered[0] if row["traceId"] in self.unlisted else row for row in rows]
        if self.counts_twice:
            rows = list({id(row): row for row in rows}.values())
        return page(key, [row for row in rows if row["traceId"] not in self.unlisted], query, total)

    def _index(self, key, query):
        """Return the spans that pass the filters, oldest first, and when each started."""
        fields = {name: query[name] for name in FIELD_FILTERS if name in query}
        tags = json.loads(query.get("tags", "[]"))
        name = json.dumps([key, fields, tags, self.counts_twice])
        if name not in self._indexes:
            spans = [
                span
                for each in self.traces.values()
                for span in each["spans"]
                if (key == "branches" or not span.get("parentSpanId"))
                and fields.items() <= span.items()
                and set(tags) <= set(span.get("tags") or ())
                for _ in range(2 if self.counts_twice and span.get("endedAt") else 1)
            ]
            spans.sort(key=lambda span: span["startedAt"])
            self._indexes[name] = [milliseconds(span["startedAt"]) for span in spans], spans
        return self._indexes[name]

    def _in_tie_order(self, rows, query):
        if self.ties != "stable":
            (self._random if self.ties == "random" else random.Random(json.dumps(query))).shuffle(rows)
        return rows


def milliseconds(text):
    instant = datetime.fromisoformat(text)
    return int(instant.replace(microsecond=0).timestamp()) * 1000 + instant.microsecond // 1000


def time_range(query, name):
    """Both ends are included."""
    given = {"start": "1000-01-01T00:00Z", "end": "9000-01-01T00:00Z"} | json.loads(query.get(name, "{}"))
    return milliseconds(given["start"]), milliseconds(given["end"])


def page_bounds(query):
    number, size = int(query.get("page", 0)), int(query.get("perPage", 10))
    return number * size, (number + 1) * size


def page(key, rows, query, total):
    return Answer(200, {key: rows, "pagination": {"total": total, "hasMore": page_bounds(query)[1] < total}})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stub, url = self.server, urlsplit(self.path)
        path = url.path.removeprefix(BASE) if url.path.startswith(f"{BASE}/") else f"/outside{url.path}"
        request = Request(path, dict(parse_qsl(url.query)), self.headers, stub.now())
        stub.requests.append(request)
        if stub.latency:
            time.sleep(stub.latency)
        status, body, headers = stub.answer(request)
        own_headers = {"Date": formatdate(int(stub.now()), usegmt=True)}
        if not isinstance(body, Iterator):
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            body, own_headers["Content-Length"] = [content], len(content)
        with suppress(ConnectionError):  # The client may have given up.
            if status:
                self.send_response_only(status)
                for name, value in (own_headers | (headers or {})).items():
                    self.send_header(name, value)
                self.end_headers()
            for piece in body:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@contextmanager
def serving(traces=(), latency=0):
    with MastraStub(traces, latency) as stub:
        threading.Thread(target=stub.serve_forever, args=[0.002], daemon=True).start()
        try:
            yield stub
        finally:
            stub.shutdown()
