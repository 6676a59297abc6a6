"""Use a Kitaru server as its users do: write through the command line, and read through the REST API."""

import json
import shlex
import subprocess
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from processes import HTTP

COMMAND_SECONDS = 900  # Longer than Kitaru lets a task run.


@dataclass
class KitaruClient:
    """Runs commands in `folder`, with the environment `env` that `kitaru_stack` yields."""

    env: dict[str, str] = field(repr=False)  # Keeps it out of test reports.
    folder: Path

    def shell(self, command, *, check=True, **variables):
        """Run a bash command with these further variables. With `check`, raise unless it succeeds."""
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self.folder,
            env=self.env | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=COMMAND_SECONDS,
        )
        if check and done.returncode:
            raise RuntimeError(f"{command}\nexited with {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        return done

    def cli(self, *arguments, check=True):
        return self.shell(shlex.join(["kitaru", *map(str, arguments), "--server", self.url]), check=check)

    def import_file(self, path, agent, params=None, importer="mastra-export"):
        """Import a file for the agent of this name, wait for the job, and return its stats."""
        choices = [
            "--importer",
            f"{importer}@latest",
            "--agent",
            f"{agent}@latest",
            "--params",
            json.dumps(params or {}),
        ]
        return result(self.cli("session", "import", path, *choices, "--wait", "--interval", "0.2"))["stats"]

    @property
    def url(self):
        return self.env["KITARU_API_URL"]

    def request(self, method, path, **options):
        url, headers = f"{self.url}/api/v1{path}", authorization(self.env)
        return HTTP.request(method, url, headers=headers, **options).raise_for_status().json()

    def find(self, path, name, value):
        """Return every item of a listing whose field of this name has this value."""
        query = {"size": 1000, "filter": json.dumps({"field": name, "op": "eq", "value": value})}
        page = self.request("GET", path, params=query)
        items = page["items"]
        while page["next_cursor"]:
            page = self.request("GET", path, params=query | {"cursor": page["next_cursor"]})
            items += page["items"]
        return items

    def sessions(self, agent):
        """Return the imported sessions of the agent of this name, oldest first and without their payloads."""
        (found,) = self.find("/agents", "name", agent)
        imported = (each for each in self.find("/sessions", "agent_id", found["id"]) if each["origin"] == "imported")
        return sorted(imported, key=lambda session: (datetime.fromisoformat(session["started_at"]), session["number"]))

    def evaluations(self, session):
        return self.find("/evaluations", "session_id", session["id"])

    def full_sessions(self, agent):
        """Like `sessions`, with payloads and `nodes`."""
        answers = (self.request("GET", f"/sessions/{session['id']}/full") for session in self.sessions(agent))
        return [answer["session"] | {"nodes": answer["nodes"]} for answer in answers]


def authorization(env):
    return {"Authorization": f"Bearer {env['KITARU_API_KEY']}"} if "KITARU_API_KEY" in env else {}


def result(done):
    """Return what a finished `kitaru` command reports on its last line."""
    return json.loads(done.stdout.splitlines()[-1])["item"]


def counts(stats):
    """Return an import's counts that are not zero, such as {"created": 2}."""
    return {name: stats[name] for name in ("created", "skipped", "failed") if stats[name]}
