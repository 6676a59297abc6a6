"""A loopback stand-in for Mastra's observability routes."""

import json
import threading
import time
from collections import defaultdict, deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TRACES = "/api/observability/traces"


class MastraStub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, traces=(), latency=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.requests = []  # Path, query and headers.
        self.scripted = defaultdict(deque)  # By path: answers to give before the usual one.
        self.gate = None  # A barrier at which requests for traces wait for each other.
        self.hold(traces)

    def hold(self, traces):
        self.bodies = {each["traceId"]: json.dumps(each).encode() for each in traces}
        self.rows = [{"traceId": each["traceId"], "startedAt": each["spans"][0]["startedAt"]} for each in traces]

    def script(self, path, status, body=None, headers=None, times=1):
        """Queue an answer for a path under the traces route. A status of None hangs up instead."""
        self.scripted[TRACES + path] += [
            (status, {"error": "scripted"} if body is None else body, headers or {})
        ] * times

    def answer(self, path, query):
        if self.scripted[path]:
            return self.scripted[path].popleft()
        if path == TRACES:
            first, size = int(query["page"]) * int(query["perPage"]), int(query["perPage"])
            has_more = first + size < len(self.rows)
            return 200, {"spans": self.rows[first : first + size], "pagination": {"hasMore": has_more}}, {}
        if not path.startswith(f"{TRACES}/"):
            return 200, b"<!doctype html>", {}
        if self.gate:
            self.gate.wait(10)
        body = self.bodies.get(unquote(path.removeprefix(f"{TRACES}/")))
        return (200, body, {}) if body else (404, {"error": "Trace not found"}, {})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        self.server.requests.append((url.path, query, self.headers))
        if self.server.latency:
            time.sleep(self.server.latency)
        status, body, headers = self.server.answer(url.path, query)
        if status is None:
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(traces=(), latency=0):
    with MastraStub(traces, latency) as stub:
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield stub
        finally:
            stub.shutdown()
