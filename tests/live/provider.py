"""The user's model provider, behind a relay on loopback that notes what it is sent and what it answers.

Only the relay knows the provider's address and key, so neither can reach Mastra, a trace or Kitaru.
"""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from processes import HOST

ANSWER_SECONDS = 240
USAGE = (
    "Set LIVE_URL to an OpenAI-compatible address (the part before /chat/completions) and LIVE_MODEL to a model "
    "that it serves. If it needs a key, set LIVE_API_KEY too."
)


class BadSettings(ValueError):
    """The environment does not name a provider. The message never quotes a value, as any could hold a secret."""


@dataclass(frozen=True)
class Provider:
    model: str
    url: httpx.URL = field(repr=False)  # Keeps these two out of test reports.
    key: str = field(repr=False)

    def complete(self, request):
        """Return the status and text of the answer to a chat completion request, without the key."""
        url = self.url.copy_with(path=f"{self.url.path.rstrip('/')}/chat/completions")
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        use_proxy = url.host not in (HOST, "localhost", "::1")
        try:
            response = httpx.post(url, json=request, headers=headers, timeout=ANSWER_SECONDS, trust_env=use_proxy)
        except httpx.HTTPError as error:
            return 502, f"LIVE_URL gave no answer ({type(error).__name__})"
        if response.is_success:
            return response.status_code, response.text
        # A refusal of the key may quote a part of it, which no replacement would find.
        if response.status_code in (401, 403):
            return response.status_code, f"LIVE_URL answered {response.status_code}: check LIVE_API_KEY"
        text = response.text.replace(self.key, "[LIVE_API_KEY]") if self.key else response.text
        status = response.status_code if response.is_error else 502  # A redirect is not followed.
        return status, f"LIVE_URL answered {response.status_code}: {text[:500]}"


def take_provider(environment):
    """Return the provider that the environment names, and remove its address and key, so that no child gets them."""
    address = environment.pop("LIVE_URL", "").strip()
    key = environment.pop("LIVE_API_KEY", "").strip()
    model = environment.get("LIVE_MODEL", "").strip()
    if not address or not model:
        raise BadSettings(USAGE)
    if not re.fullmatch(r"[!-~]*", key):
        raise BadSettings("LIVE_API_KEY may hold only printable ASCII, without spaces.")
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadSettings("LIVE_URL must be an address that starts with http:// or https://.")
    return Provider(model, url, key)


@dataclass(frozen=True)
class Call:
    """One chat completion, as it crossed the wire."""

    request: dict
    response: dict


class Relay(ThreadingHTTPServer):
    """Serves as the provider's address, and appends each answered request to `calls`."""

    def __init__(self, provider):
        super().__init__((HOST, 0), _Handler)
        self.provider, self.calls = provider, []
        self.url = f"http://{HOST}:{self.server_port}"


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
            self._send(502, {"error": {"message": "LIVE_URL did not answer with a chat completion"}})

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
