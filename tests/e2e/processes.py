"""Start servers on loopback, wait for them, and end them again (POSIX)."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack

import httpx

HOST = "127.0.0.1"
START_SECONDS, STOP_SECONDS = 300, 15
# A connection that is kept alive may be closed by its server just as it is used again.
HTTP = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class Processes(ExitStack):
    """Processes that run and log in one folder, and end in reverse order when the context does."""

    def __init__(self, folder, env):
        super().__init__()
        self.folder, self.env, self.started = folder, env, {}

    def start(self, name, argv, env=None, **options):
        with (self.folder / f"{name}.log").open("wb") as log:
            process = self.started[name] = subprocess.Popen(
                argv,
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # A background shell would hand down an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **options,
            )
        self.callback(_stop, process)
        return process

    def wait_for(self, name, is_ready):
        """Return once `is_ready()`. If a process fails first or the time runs out, raise with its log."""
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            failed = next((each for each, process in self.started.items() if process.poll()), None)
            if failed or time.monotonic() > deadline:
                log = (self.folder / f"{failed or name}.log").read_text(errors="replace")
                raise RuntimeError(f"{failed or name} did not start:\n{log[-4000:]}")
            time.sleep(0.1)


def _stop(process):
    # SIGINT is Postgres's fast shutdown, and workers end their running tasks on it.
    process.send_signal(signal.SIGINT)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
