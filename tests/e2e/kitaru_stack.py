"""A throwaway Postgres, Kitaru server and workers. Needs `kitaru[server,worker]` in this interpreter."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
from processes import HOST, Processes, free_port


class PostgresMissing(RuntimeError):
    """The Postgres programs are not installed."""


@contextmanager
def kitaru_stack(workers=1):
    """Start a stack and yield the environment for its clients, in which KITARU_API_URL names the server."""
    programs, port = _postgres_programs(), free_port()
    url = f"http://{HOST}:{port}"
    with tempfile.TemporaryDirectory("-kitaru") as home, Processes(Path(home), _environment(home, url)) as processes:
        settings = _start_postgres(processes, programs) | {
            "HOST": HOST,
            "PORT": str(port),
            "ANALYTICS_OPT_IN": "false",
            "JWT_SIGNING_KEY": secrets.token_hex(32),
            "SECRET_ENCRYPTION_KEY": secrets.token_hex(32),
        }
        server_env = {f"KITARU_SERVER_{key}": value for key, value in settings.items()}
        processes.start("server", [sys.executable, "-m", "kitaru.server.api.main"], server_env)
        processes.wait_for("server", lambda: '"Healthy"' in _body(f"{url}/health"))
        for name in (f"worker-{number}" for number in range(workers)):
            processes.start(name, [sys.executable, "-m", "kitaru.worker"], {"KITARU_WORKER_NAME": name})
        processes.wait_for("server", lambda: _body(f"{url}/api/v1/workers").count('"name":"worker-') == workers)
        yield processes.env


def _environment(home, url):
    """Keep the developer's own Kitaru, Mastra and Postgres settings out, and telemetry off."""
    foreign = ("KITARU_", "MASTRA_", "OTEL_", "XDG_", "PG")
    env = {name: value for name, value in os.environ.items() if not name.upper().startswith(foreign)}
    return env | {
        "HOME": home,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "DO_NOT_TRACK": "1",
        "MASTRA_TELEMETRY_DISABLED": "1",
        "KITARU_API_URL": url,
        "KITARU_WORKER_POLL_INTERVAL": "0.2",
        "no_proxy": f"{HOST},{env.get('no_proxy', env.get('NO_PROXY', ''))}",
    }


def _postgres_programs():
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if shutil.which("pg_config"):
        folders.insert(0, Path(subprocess.getoutput("pg_config --bindir")))
    if initdb := shutil.which("initdb"):
        folders.insert(0, Path(initdb).resolve().parent)
    for folder in folders:
        if (folder / "initdb").exists() and (folder / "postgres").exists():
            return folder
    raise PostgresMissing("Postgres was not found: install it, or put its initdb on PATH.")


def _start_postgres(processes, programs):
    """Return the settings that lead Kitaru's server to the new database."""
    home, port, password = processes.folder, free_port(), secrets.token_hex(16)
    (home / "data").mkdir()
    (home / "password").write_text(password)
    user = {}
    if os.geteuid() == 0:  # Postgres refuses to run as root.
        user = {"user": "postgres", "group": "postgres", "extra_groups": []}
        for path in (home, home / "data", home / "password"):
            shutil.chown(path, "postgres")
    options = ["-Upostgres", "-EUTF8", "--no-locale", "--auth=scram-sha-256", "--pwfile=password", "--no-sync"]
    initdb = processes.start("initdb", [programs / "initdb", "-Ddata", *options], **user)
    processes.wait_for("initdb", lambda: initdb.poll() == 0)
    address = [f"-h{HOST}", f"-p{port}"]
    options = ["-cfsync=off", "-cunix_socket_directories="]
    processes.start("postgres", [programs / "postgres", "-Ddata", *address, *options], **user)
    probe = [programs / "pg_isready", "--quiet", *address]
    processes.wait_for("postgres", lambda: subprocess.call(probe, env=processes.env) == 0)
    return {"DB_HOST": HOST, "DB_PORT": str(port), "DB_PWD": password}


def _body(url):
    try:
        return httpx.get(url, trust_env=False).text
    except httpx.TransportError:
        return ""
