"""A model provider's address on loopback, which notes what it is sent and what it answers."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from processes import HOST


@dataclass(frozen=True)
class Call:
    """One chat completion, as it crossed the wire."""

    request: dict
    response: dict


class Relay(ThreadingHTTPServer):
    """Passes each request to `provider.complete`, and appends the answered ones to `calls`."""

    def __init__(self, provider):
        super().__init__((HOST, 0), _Handler)
        self.provider, self.calls = provider, []
        self.url = f"http://{HOST}:{self.server_port}"

    def watch(self, action, *arguments, **options):
        """Return the action's result, and the calls that the provider answered meanwhile."""
        first = len(self.calls)
        return action(*arguments, **options), self.calls[first:]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, text = self.server.provider.complete(request)
        if status >= 400:
            self._send(status, {"error": {"message": text}})
        elif response := _completion(text):
            self.server.calls.append(Call(request, response))
            self._send(status, response)
        else:
            self._send(502, {"error": {"message": "The provider did not answer with a chat completion"}})

    def _send(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _completion(text):
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) and value.get("choices") else None


@contextmanager
def relaying(provider):
    with Relay(provider) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
