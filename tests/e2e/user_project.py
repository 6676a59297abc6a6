"""A user's Mastra project, configured as the README says, and the README's way from its runs to a replay."""

import json
import shutil
import time
from dataclasses import replace
from pathlib import Path

import readme
from kitaru_client import result
from processes import HOST, Processes, free_port

SOURCES = Path(__file__).with_suffix("")
# The agent's instructions when its runs were recorded, when they are replayed, and in the README's experiment.
RECORDED = "You are a helpful assistant. Answer in one short sentence."
DEPLOYED = "You are a ship's captain. Keep your answers brief."
TRIED = "Answer in one sentence."


class UserProject:
    """A project in `folder`, whose name is also that of its Kitaru agent. `kitaru` runs in a checkout."""

    def __init__(self, kitaru, folder, version, model, *, has_tools):
        self.folder, self.agent = folder, folder.name
        self.kitaru = replace(kitaru, env=kitaru.env | {"APP": str(folder), "AGENT": self.agent})
        self._settings = {"id": self.agent, "model": model, "hasTools": has_tools}
        shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
        (folder / "node_modules").symlink_to(readme.ROOT / "fixtures" / "recorder" / version / "node_modules")
        (folder / "index.mjs").write_text("import { support } from './agent.mjs';\n" + readme.block("js", "new Mastra"))

    def play_and_sync(self, turns):
        """Play these turns, each the arguments of `generate`, and sync them with history. Returns their errors."""
        self._instruct(RECORDED)
        (self.folder / "turns.json").write_text(json.dumps(turns))
        port = free_port()
        with Processes(self.folder, self.kitaru.env) as processes:
            processes.start("mastra", ["node", "serve.mjs"], {"MASTRA_HOST": HOST, "PORT": str(port)})
            processes.wait_for("mastra", (self.folder / "errors.json").exists)
            time.sleep(1)  # A window ends at the server's `Date`, which has whole seconds.
            sync = readme.with_option(readme.command("importer.py sync", "history-only"), "--settle", "0")
            self.kitaru.shell(sync, MASTRA_API_URL=f"http://{HOST}:{port}")
        return json.loads((self.folder / "errors.json").read_bytes())

    def register(self):
        """Give the agent other instructions than the recorded ones, and make the example its command."""
        self._instruct(DEPLOYED)
        self.kitaru.shell(readme.command("cp importer.py"))
        register = readme.command("agent version register")
        self.kitaru.shell(readme.with_option(register, "--command", "node replay.mjs agent.mjs support"))

    def experiment(self):
        """Run the README's experiment, and return its replays and its comparison, as {measure: (before, after)}."""
        steps = readme.block("sh", "experiment create")
        run = self.kitaru.shell(f'set -e\n{steps}echo "$RUN"').stdout.split()[-1]
        lines = self.kitaru.shell(readme.command("evaluation-aggregates"), RUN=run).stdout.splitlines()
        comparison = {name: tuple(map(float, means)) for name, *means in (line.split("\t") for line in lines)}
        return self.kitaru.find("/replays", "experiment_run_id", run), comparison

    def replay(self, session, **options):
        """Replay one session with these JSON options, such as `override`, and return the replay once it has ended."""
        flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", json.dumps(value))]
        flags += ["--agent", f"{self.agent}@latest", "--evaluator", "kitaru/cost@latest"]
        replay = result(
            self.kitaru.cli("replay", "create", session["id"], *flags, "--baseline-evaluation-mode", "none")
        )
        self.kitaru.cli("job", "watch", replay["job_id"], "--interval", "0.2", check=False)
        return self.kitaru.request("GET", f"/replays/{replay['id']}")

    def new_session(self, inputs):
        """Return a session with these inputs, and none of the metadata by which the server could refuse its replay."""
        (agent,) = self.kitaru.find("/agents", "name", self.agent)
        session = {"agent_id": agent["id"], "origin": "recorded", "status": "completed"}
        return self.kitaru.request("POST", "/sessions", json=session | {"inputs": inputs, "outputs": None})

    def result_of(self, replay):
        full = self.kitaru.request("GET", f"/sessions/{replay['result_session_id']}/full")
        return full["session"] | {"nodes": full["nodes"]}

    def live_runs(self):
        """Return the names of the tools and scorers that have really run."""
        return (self.folder / "live.log").read_text().split()

    def _instruct(self, instructions):
        (self.folder / "settings.json").write_text(json.dumps(self._settings | {"instructions": instructions}))
