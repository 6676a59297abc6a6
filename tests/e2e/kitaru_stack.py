"""A throwaway Postgres, Kitaru server and workers. Needs `kitaru[server,worker]` in this interpreter."""

import os
import secrets
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from kitaru_client import authorization
from postgres import PostgresMissing, postgres
from processes import HOST, HTTP, Processes, free_port

__all__ = ["PostgresMissing", "clean_environment", "kitaru_server", "kitaru_stack", "kitaru_workers"]


class KitaruServer:
    """A server that can be stopped and started again, at one address and on one database."""

    def __init__(self, env, settings):
        self.env = env  # For its clients.
        self._settings = {f"KITARU_SERVER_{key}": value for key, value in settings.items()}
        self._processes = None

    def start(self):
        self._processes = Processes(Path(self.env["HOME"]), self.env | self._settings)
        self._processes.start("server", [sys.executable, "-m", "kitaru.server.api.main"])
        self._processes.wait_for("server", lambda: '"Healthy"' in _body(f"{self.env['KITARU_API_URL']}/health"))

    def stop(self):
        self._processes.close()

    def kill(self):
        """End the server in the middle of its requests."""
        self._processes.started["server"].kill()
        self.stop()


@contextmanager
def kitaru_server(*, needs_key=False):
    """Start a server. In its `env`, KITARU_API_URL names it, and KITARU_API_KEY is set if it needs a key."""
    with ExitStack() as stack:
        env = clean_environment(stack.enter_context(tempfile.TemporaryDirectory("-kitaru")))
        database = stack.enter_context(postgres(env))
        port, password = free_port(), secrets.token_hex(16)
        env["KITARU_API_URL"] = url = f"http://{HOST}:{port}"
        settings = {
            "HOST": HOST,
            "PORT": str(port),
            "DB_HOST": HOST,
            "DB_PORT": str(database.port),
            "DB_PWD": database.password,
            "ANALYTICS_OPT_IN": "false",
            "JWT_SIGNING_KEY": secrets.token_hex(32),
            "SECRET_ENCRYPTION_KEY": secrets.token_hex(32),
        }
        if needs_key:
            settings |= {"AUTH_SCHEME": "local", "DEFAULT_ACCOUNT_PASSWORD": password}
        server = KitaruServer(env, settings)
        stack.callback(server.stop)
        server.start()
        if needs_key:
            env["KITARU_API_KEY"] = _new_api_key(url, password)
        yield server


@contextmanager
def kitaru_stack(workers=1):
    """Start a server with workers, and yield the environment for its clients."""
    with kitaru_server() as server, kitaru_workers(server.env, workers):
        yield server.env


@contextmanager
def kitaru_workers(env, count, **variables):
    """Run further workers for the stack of this environment, with these further variables."""
    names = [f"worker-{secrets.token_hex(4)}" for _ in range(count)]
    listing = f"{env['KITARU_API_URL']}/api/v1/workers"
    with Processes(Path(env["HOME"]), env | variables | {"KITARU_WORKER_POLL_INTERVAL": "0.2"}) as processes:
        for name in names:
            processes.start(name, [sys.executable, "-m", "kitaru.worker"], {"KITARU_WORKER_NAME": name})
        for name in names:
            processes.wait_for(name, lambda name=name: name in _body(listing, authorization(env)))
        yield


def clean_environment(home):
    """Keep the developer's own Kitaru, Mastra and Postgres settings out, and telemetry off."""
    foreign = ("KITARU_", "MASTRA_", "OTEL_", "XDG_", "PG")
    env = {name: value for name, value in os.environ.items() if not name.upper().startswith(foreign)}
    return env | {
        "HOME": home,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "DO_NOT_TRACK": "1",
        "MASTRA_TELEMETRY_DISABLED": "1",
        "no_proxy": f"{HOST},{env.get('no_proxy', env.get('NO_PROXY', ''))}",
    }


def _new_api_key(url, password):
    login = HTTP.post(f"{url}/api/v1/login", data={"username": "default", "password": password})
    headers = {"Authorization": f"Bearer {login.raise_for_status().json()['access_token']}"}
    return HTTP.post(f"{url}/api/v1/api-keys", json={"name": "tests"}, headers=headers).raise_for_status().json()["key"]


def _body(url, headers=None):
    try:
        return HTTP.get(url, headers=headers).text
    except httpx.TransportError:
        return ""
