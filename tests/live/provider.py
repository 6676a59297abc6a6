"""The user's model provider. Mastra reaches it through a relay, so its address and key get into no trace."""

import re
from dataclasses import dataclass, field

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
