"""A throwaway Postgres, Kitaru server and workers. Needs `kitaru[server,worker]` in this interpreter."""

import os
import secrets
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
from postgres import PostgresMissing, postgres
from processes import HOST, HTTP, Processes, free_port

__all__ = ["PostgresMissing", "clean_environment", "kitaru_stack", "kitaru_workers"]


@contextmanager
def kitaru_stack(workers=1):
    """Start a stack and yield the environment for its clients, in which KITARU_API_URL names the server."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory("-kitaru"))
        env = clean_environment(home)
        database = stack.enter_context(postgres(env))
        port = free_port()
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
        server_env = {f"KITARU_SERVER_{key}": value for key, value in settings.items()}
        processes = stack.enter_context(Processes(Path(home), env))
        processes.start("server", [sys.executable, "-m", "kitaru.server.api.main"], server_env)
        processes.wait_for("server", lambda: '"Healthy"' in _body(f"{url}/health"))
        stack.enter_context(kitaru_workers(env, workers))
        yield env


@contextmanager
def kitaru_workers(env, count, **variables):
    """Run further workers for the stack of this environment, with these further variables."""
    names = [f"worker-{secrets.token_hex(4)}" for _ in range(count)]
    listing = f"{env['KITARU_API_URL']}/api/v1/workers"
    with Processes(Path(env["HOME"]), env | variables | {"KITARU_WORKER_POLL_INTERVAL": "0.2"}) as processes:
        for name in names:
            processes.start(name, [sys.executable, "-m", "kitaru.worker"], {"KITARU_WORKER_NAME": name})
        for name in names:
            processes.wait_for(name, lambda name=name: name in _body(listing))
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


def _body(url):
    try:
        return HTTP.get(url).text
    except httpx.TransportError:
        return ""
