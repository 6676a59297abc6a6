"""What every stand-in shares: a server on loopback that logs its requests, and whose answers a test can script."""

import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit


class Request(NamedTuple):
    path: str  # Without the server's base.
    query: dict[str, str]
    headers: Message
    time: float  # By the server's clock.
    method: str
    body: bytes


class Answer(NamedTuple):
    status: int | None  # None sends only the body, with no status line or headers, and hangs up.
    body: object = b""  # Bytes, a value to send as JSON, or an iterator of bytes to send one by one.
    headers: dict[str, str] | None = None


HANG_UP = Answer(None)


class Loopback(ThreadingHTTPServer):
    """Serves while it is entered as a context. A subclass gives `base` and `route`."""

    base = ""
    request_queue_size = 128

    def __init__(self, latency=0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.now = time.time  # For the Date header.
        self.requests = []
        self.hooks = []  # Each sees every request, and may return the answer to it.
        self.lock = threading.RLock()
        self._scripted = defaultdict(deque)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def route(self, request):
        """Return the usual answer."""
        raise NotImplementedError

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

    def answer(self, request):
        for hook in self.hooks:
            if answer := hook(request):
                return answer
        with self.lock:
            return self._scripted[request.path].popleft() if self._scripted.get(request.path) else self.route(request)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path = url.path.removeprefix(server.base) if url.path.startswith(f"{server.base}/") else f"/outside{url.path}"
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The client was killed.
            return
        request = Request(path, dict(parse_qsl(url.query)), self.headers, server.now(), self.command, body)
        server.requests.append(request)
        if server.latency:
            time.sleep(server.latency)
        self._send(*server.answer(request))

    do_POST = do_PATCH = do_PUT = do_DELETE = do_GET

    def _send(self, status, body, headers):
        own_headers = {"Date": formatdate(int(self.server.now()), usegmt=True)}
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
