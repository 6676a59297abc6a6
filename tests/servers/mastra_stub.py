"""A loopback stand-in for Mastra's observability routes, with the habits of its real stores."""

import json
import random
from bisect import bisect_left, bisect_right
from collections import Counter
from datetime import datetime
from operator import itemgetter
from urllib.parse import unquote, urlencode

from loopback import Answer, Loopback

BASE = "/api/observability"
ROW_KINDS = ("metrics", "scores", "feedback")
FIELD_FILTERS = ("entityId", "spanType", "threadId", "userId", "resourceId", "environment")
ROW_FILTERS = ("spanId", "entityName", "rootEntityName", "threadId", "userId", "environment")
LONGEST_QUERY = 16_000  # Node's limit on a request's head.
# What the routes for rows send beside the fields that matter.
ROW_SECRET = "correct horse battery"
BESIDE_ROWS = {"metadata": {"dbPassword": ROW_SECRET}, "requestContext": {"login": ROW_SECRET}, "input": ROW_SECRET}


def refusal(status, text="scripted", retry_after=None):
    return Answer(status, {"error": text}, None if retry_after is None else {"Retry-After": str(retry_after)})


def no_such_trace(trace_id):
    return refusal(404, f"Trace with ID '{trace_id}' not found")


class MastraStub(Loopback):
    """By default it is like LibSQL or Postgres on core 1.85, except that it lists a tie in one order."""

    base = BASE

    def __init__(self, traces=(), latency=0):
        super().__init__(latency)
        self.rows_served = Counter()  # By kind.
        self.core = "1.85"  # Or "1.51", which ignores `traceIds`.
        self.routes = set()  # Those of ROW_KINDS and "branches" that the store has.
        self.no_route = refusal(501, "This storage provider does not support listing these")
        self.counts_twice = False  # DuckDB pages over the starts and ends of spans, and then merges them.
        self.lists_last_root = False  # Postgres vNext shows a trace's other roots only among its branches.
        self.ties = "stable"  # Or "random", or "by page": each page has an order of its own, the same on every try.
        self.unlisted = set()  # Trace ids that are counted, but whose place in a page goes to another row.
        self.ignored = set()  # Query parameters that have no effect.
        self._random = random.Random(0)
        self.hold(traces)

    def be_duckdb(self, core="1.85"):
        self.core, self.routes, self.counts_twice = core, {*ROW_KINDS, "branches"}, True

    def be_vnext(self, core="1.85"):
        self.core, self.routes, self.lists_last_root = core, {*ROW_KINDS, "branches"}, core == "1.85"

    def hold(self, traces):
        """Replace what is stored. A trace may bring its rows, under the names in ROW_KINDS.

        A row without a `timestamp` was written when the last span of its trace ended.
        """
        with self.lock:
            self.traces = {each["traceId"]: each for each in traces}
            self._indexes = {}

    def put(self, *traces):
        self.hold([*self.traces.values(), *traces])

    def delete(self, *trace_ids):
        self.hold(each for trace_id, each in self.traces.items() if trace_id not in trace_ids)

    def fetched(self):
        """List the id in each request for a trace."""
        paths = [request.path.split("/")[1:] for request in self.requests]
        return [unquote(path[1]) for path in paths if len(path) == 2 and path[0] == "traces"]

    def route(self, request):
        query = {name: value for name, value in request.query.items() if name not in self.ignored}
        if not 1 <= int(query.get("perPage", 10)) <= 100:
            return refusal(400, "Invalid query parameters")
        if len(urlencode(request.query)) > LONGEST_QUERY:
            return Answer(431)
        match [unquote(piece) for piece in request.path.split("/")[1:]]:
            case ["traces"]:
                return self._list_spans("spans", query)
            case ["traces", trace_id] if trace_id in self.traces:
                return Answer(200, {"traceId": trace_id, "spans": self.traces[trace_id]["spans"]})
            case ["traces", trace_id]:
                return no_such_trace(trace_id)
            case ["traces", trace_id, span_id, "scores"]:
                rows = [row for row in self.traces.get(trace_id, {}).get("scores", ()) if row.get("spanId") == span_id]
                return self._send_rows("scores", rows[slice(*page_bounds(query))], query, len(rows))
            case ["metrics" | "scores" | "feedback" | "branches" as route] if route not in self.routes:
                return self.no_route
            case ["branches"]:
                return self._list_spans("branches", query)
            case ["metrics" | "scores" | "feedback" as kind]:
                return self._list_rows(kind, query)
            case ["outside", *_]:
                return Answer(200, b"<!doctype html>")
        return Answer(404, b"404 Not Found")

    def _list_rows(self, kind, query):
        if query.get("field", "timestamp") != "timestamp":
            return refusal(400, "Invalid query parameters")
        allowed = {name: [query[name]] for name in ROW_FILTERS if name in query}
        if kind == "metrics" and "name" in query:
            allowed["name"] = json.loads(query["name"])
        if "traceId" in query:
            index = row_index(self._held([query["traceId"]]), kind, allowed)
        elif "traceIds" in query and kind == "metrics" and self.core != "1.51":
            index = row_index(self._held(json.loads(query["traceIds"])), kind, allowed)
        else:
            name = json.dumps([kind, allowed])
            index = self._indexes[name] = self._indexes.get(name) or row_index(self.traces.values(), kind, allowed)
        ordered, total = self._in_order(index, "timestamp", query)
        return self._send_rows(kind, ordered[slice(*page_bounds(query))], query, total)

    def _held(self, trace_ids):
        return [self.traces[trace_id] for trace_id in dict.fromkeys(trace_ids) if trace_id in self.traces]

    def _send_rows(self, kind, rows, query, total):
        self.rows_served[kind] += len(rows)
        return page(kind, [BESIDE_ROWS | row for row in rows], query, total)

    def _list_spans(self, key, query):
        ordered, total = self._in_order(self._span_index(key, query), "startedAt", query)
        rows = ordered[slice(*page_bounds(query))]
        rows = [ordered[0] if row["traceId"] in self.unlisted else row for row in rows]
        if self.counts_twice:
            rows = list({id(row): row for row in rows}.values())
        return page(key, [row for row in rows if row["traceId"] not in self.unlisted], query, total)

    def _span_index(self, key, query):
        """Return the spans that pass the filters, oldest first, and when each started."""
        fields = {name: query[name] for name in FIELD_FILTERS if name in query}
        tags = json.loads(query.get("tags", "[]"))
        name = json.dumps([key, fields, tags, self.counts_twice, self.lists_last_root])
        if name not in self._indexes:
            spans = [
                span
                for each in self.traces.values()
                for span in (each["spans"] if key == "branches" else self._listed_roots(each))
                if fields.items() <= span.items() and set(tags) <= set(span.get("tags") or ())
                for _ in range(2 if self.counts_twice and span.get("endedAt") else 1)
            ]
            spans.sort(key=lambda span: span["startedAt"])
            self._indexes[name] = [milliseconds(span["startedAt"]) for span in spans], spans
        return self._indexes[name]

    def _listed_roots(self, trace):
        roots = [span for span in trace["spans"] if not span.get("parentSpanId")]
        return sorted(roots, key=itemgetter("startedAt"))[-1:] if self.lists_last_root else roots

    def _in_order(self, index, time_field, query):
        """Return the rows in the query's range of time, at least up to the end of its page, and the number of all."""
        times, rows = index
        earliest, latest = time_range(query, time_field)
        low, high = bisect_left(times, earliest), bisect_right(times, latest)
        total, (_, needed) = max(high - low, 0), page_bounds(query)
        field, is_descending = query.get("field", time_field), query.get("direction", "DESC") == "DESC"
        if field == time_field and needed < total:  # Only ties that reach the page need sorting.
            if is_descending:
                low = bisect_left(times, times[high - needed])
            else:
                high = bisect_right(times, times[low + needed])
        rows = rows[low:high]
        if self.ties != "stable":
            (self._random if self.ties == "random" else random.Random(json.dumps(query))).shuffle(rows)
        return sorted(rows, key=lambda row: row.get(field) or "", reverse=is_descending), total


def row_index(traces, kind, allowed):
    """Return the rows whose fields have allowed values, oldest first, and when each was written."""
    rows = [
        {"traceId": each["traceId"], "timestamp": row.get("timestamp") or last_time(each)} | row
        for each in traces
        for row in each.get(kind, ())
        if all(row.get(name) in values for name, values in allowed.items())
    ]
    rows.sort(key=itemgetter("timestamp"))
    return [milliseconds(row["timestamp"]) for row in rows], rows


def last_time(trace):
    return max(span.get("endedAt") or span["startedAt"] for span in trace["spans"])


def milliseconds(text):
    instant = datetime.fromisoformat(text)
    return int(instant.replace(microsecond=0).timestamp()) * 1000 + instant.microsecond // 1000


def time_range(query, name):
    """Both ends are included."""
    given = {"start": "1000-01-01T00:00Z", "end": "9999-12-31T23:59:59.999Z"} | json.loads(query.get(name, "{}"))
    return milliseconds(given["start"]), milliseconds(given["end"])


def page_bounds(query):
    number, size = int(query.get("page", 0)), int(query.get("perPage", 10))
    return number * size, (number + 1) * size


def page(key, rows, query, total):
    return Answer(200, {key: rows, "pagination": {"total": total, "hasMore": page_bounds(query)[1] < total}})
