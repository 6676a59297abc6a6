"""The recorder's app as a real Mastra server, and a way to make things happen in it."""

import json
import secrets
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

from postgres import postgres
from processes import HTTP, Processes
from readme import ROOT

SERVE = ROOT / "fixtures" / "recorder" / "app" / "serve.mjs"


def iso(instant):
    return instant.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def wait_for_rows(written):
    """Fetch lists the rows of the last ten seconds again and again. Wait until those `written` by then are older."""
    time.sleep(max((datetime.fromisoformat(written) - datetime.now(UTC)).total_seconds() + 11, 0))


def now():
    """Return a time after every run so far and before every later one. Tests that share an app keep apart by it."""
    time.sleep(0.002)
    return iso(datetime.now(UTC))


@dataclass
class MastraApp:
    url: str
    control_url: str
    token: str = field(repr=False)

    @property
    def connection(self):
        return {"MASTRA_API_URL": self.url, "MASTRA_API_TOKEN": self.token}

    def control(self, method, **options):
        """Call a method of the app's control.mjs."""
        response = HTTP.post(f"{self.control_url}/{method}", json=options)
        if response.is_error:
            raise RuntimeError(f"{method}: {response.json()}")
        return response.json()

    def run(self, scenario, **labels):
        """Return what an import of this run must give, by the provider's log."""
        return self.control("run", scenario=scenario, labels=labels)

    def approve(self, run):
        return self.control("approve", traceId=run["trace_id"])

    def copies(self, trace_id, starts):
        return self.control("copy", traceId=trace_id, starts=[iso(start) for start in starts])

    def get(self, path, **query):
        headers = {"Authorization": f"Bearer {self.token}"}
        return HTTP.get(f"{self.url}/api/observability{path}", params=query, headers=headers).raise_for_status().json()

    def wait_for_clock(self):
        """A window ends at the server's `Date`, which has whole seconds. Wait until that has passed all runs."""
        start = datetime.now(UTC)
        while parsedate_to_datetime(HTTP.get(f"{self.url}/health").headers["Date"]) <= start:
            time.sleep(0.05)


@contextmanager
def mastra_app(version, store, env):
    """Serve a version of Mastra on `duckdb`, `libsql`, `postgres` or Postgres `vnext`, with no trace yet."""
    token = secrets.token_hex(16)
    variables = {"MASTRA_API_TOKEN": token}
    with ExitStack() as stack:
        if store in ("postgres", "vnext"):
            variables["POSTGRES_URL"] = stack.enter_context(postgres(env)).url
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("-mastra")))
        processes = stack.enter_context(Processes(folder, env))
        processes.start("mastra", ["node", SERVE, version, store], variables)
        processes.wait_for("mastra", (folder / "ready.json").exists)
        ready = json.loads((folder / "ready.json").read_bytes())
        yield MastraApp(ready["url"], ready["controlUrl"], token)
