"""A loopback stand-in for a Mastra with a long history: copies of one recorded trace, made as they are asked for."""

import bisect
import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import inputs
from mastra_app import iso


class History(ThreadingHTTPServer):
    """Trace number n starts at `starts[n]`, which must be in order. Appending to `starts` adds traces."""

    request_queue_size = 128

    def __init__(self, trace, starts):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.starts = starts
        self._id = trace["traceId"]
        self._root = next(span for span in trace["spans"] if not span["parentSpanId"])
        self._text = inputs.compact({"traceId": self._id, "spans": trace["spans"]})
        self._rows = {kind: trace.get(kind, []) for kind in ("metrics", "scores", "feedback")}

    def answer(self, route, query):
        if route == "traces":
            return self._listing(query)
        if route.startswith("traces/"):
            return self._copy(self._text, int(route.removeprefix("traces/"), 16))
        rows = self._rows.get(route, [])
        page = json.dumps({route: rows, "pagination": {"total": len(rows), "hasMore": False}})
        return page.replace(self._id, query.get("traceId", ""))

    def _listing(self, query):
        window, size = json.loads(query["startedAt"]), int(query["perPage"])
        first = bisect.bisect_left(self.starts, datetime.fromisoformat(window["start"]))
        end = bisect.bisect_right(self.starts, datetime.fromisoformat(window["end"]))
        rest = range(first, end)[int(query["page"]) * size :]
        root = inputs.compact(self._root)
        rows = ",".join(self._copy(root, number) for number in rest[:size])
        pagination = json.dumps({"total": end - first, "hasMore": len(rest) > size})
        return f'{{"spans":[{rows}],"pagination":{pagination}}}'

    def _copy(self, text, number):
        shift = self.starts[number] - datetime.fromisoformat(self._root["startedAt"])
        moved = inputs.TIME.sub(lambda time: iso(datetime.fromisoformat(time[0]) + shift), text)
        return moved.replace(self._id, f"{number:032x}")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = self.server.answer(url.path.removeprefix("/api/observability/"), dict(parse_qsl(url.query))).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def midnight(days_ago):
    return datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=days_ago)


def spread_over_day(day, count):
    """Return this many start times, in whole milliseconds."""
    return [day + timedelta(milliseconds=number * 86_400_000 // count) for number in range(count)]


@contextmanager
def serving(trace, starts):
    with History(trace, starts) as history:
        threading.Thread(target=history.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield history
        finally:
            history.shutdown()
