"""Run `sync` against real servers, and read back all that it stored."""

import secrets
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
from expectations import content
from kitaru_client import COMMAND_SECONDS, KitaruClient
from mastra_app import MastraApp
from processes import HTTP

from loopback import HANG_UP, Answer, Loopback

TOTALS = ("tokens", "cost", "llm_call_count", "tool_call_count", "origin", "imported_from")
VERDICT = ("name", "data_type", "score", "value", "explanation")


@dataclass
class Sync:
    """The command for an app's runs from a time on, all into one Kitaru agent."""

    kitaru: KitaruClient
    app: MastraApp
    since: str
    agent: str

    @contextmanager
    def started(self, **variables):
        """Python runs with -S, so it finds no package. The runs are stored already, so they need not settle."""
        flags = ["--since", self.since, "--into", self.agent, "--settle", "0"]
        with subprocess.Popen(
            [sys.executable, "-S", "importer.py", "sync", *flags],
            cwd=self.kitaru.folder,
            env=self.kitaru.env | self.app.connection | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, **variables):
        with self.started(**variables) as process:
            return output(process)

    def stored(self):
        return stored(self.kitaru, self.agent)


def output(process):
    """Return what a run printed, having checked that it went through and needs nobody."""
    out, err = process.communicate(timeout=COMMAND_SECONDS)
    assert (process.returncode, err) == (0, "")
    return out


def fresh_name():
    return f"synced-{secrets.token_hex(4)}"


def stored(kitaru, agent):
    """Return each session's content, totals, order of nodes and evaluations, by external id."""
    sessions = kitaru.full_sessions(agent)
    contents = content(sessions)
    return {
        session["external_id"]: contents[session["external_id"]]
        | {field: session[field] for field in TOTALS}
        | {"order": [node["external_id"] for node in session["nodes"]], "evaluations": verdicts(kitaru, session)}
        for session in sessions
    }


def verdicts(kitaru, session):
    found = ({field: each[field] for field in VERDICT} for each in kitaru.evaluations(session))
    return sorted(found, key=lambda each: each["name"])


def two_roots(app):
    """Run the app twice in one trace, and return the trace's id."""
    first = app.run("tool_run")
    return app.run("failed_tool", traceId=first["trace_id"])["trace_id"]


def fetched_traces(app):
    """Return the paths of the requests for a whole trace that the app has had since this was last called."""
    return [each["path"] for each in app.control("takeRequests") if "/traces/" in each["path"]]


class Proxy(Loopback):
    """Stands before a real Kitaru, so that a test can count its requests or lose them."""

    base = "/api/v1"

    def __init__(self, kitaru):
        super().__init__()
        self._target = kitaru.url + self.base

    def route(self, request):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        options = {"params": request.query, "content": request.body, "headers": headers}
        try:
            response = HTTP.request(request.method, self._target + request.path, **options)
        except httpx.TransportError:
            return HANG_UP
        return Answer(response.status_code, response.content, {"Content-Type": response.headers.get("Content-Type")})
