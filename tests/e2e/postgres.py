"""A throwaway Postgres on loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from processes import HOST, Processes, free_port


class PostgresMissing(RuntimeError):
    """The Postgres programs are not installed."""


@dataclass
class Postgres:
    port: int
    password: str = field(repr=False)

    @property
    def url(self):
        return f"postgresql://postgres:{self.password}@{HOST}:{self.port}/postgres"


@contextmanager
def postgres(env):
    programs, server = _programs(), Postgres(free_port(), secrets.token_hex(16))
    with tempfile.TemporaryDirectory("-postgres") as name, Processes(Path(name), env) as processes:
        home = processes.folder
        (home / "data").mkdir()
        (home / "password").write_text(server.password)
        user = {}
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            user = {"user": "postgres", "group": "postgres", "extra_groups": []}
            for path in (home, home / "data", home / "password"):
                shutil.chown(path, "postgres")
        options = ["-Upostgres", "-EUTF8", "--no-locale", "--auth=scram-sha-256", "--pwfile=password", "--no-sync"]
        initdb = processes.start("initdb", [programs / "initdb", "-Ddata", *options], **user)
        processes.wait_for("initdb", lambda: initdb.poll() == 0)
        address = [f"-h{HOST}", f"-p{server.port}"]
        options = ["-cfsync=off", "-cunix_socket_directories="]
        processes.start("postgres", [programs / "postgres", "-Ddata", *address, *options], **user)
        probe = [programs / "pg_isready", "--quiet", *address]
        processes.wait_for("postgres", lambda: subprocess.call(probe, env=env) == 0)
        yield server


def _programs():
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if shutil.which("pg_config"):
        folders.insert(0, Path(subprocess.getoutput("pg_config --bindir")))
    if initdb := shutil.which("initdb"):
        folders.insert(0, Path(initdb).resolve().parent)
    for folder in folders:
        if (folder / "initdb").exists() and (folder / "postgres").exists():
            return folder
    raise PostgresMissing("Postgres was not found: install it, or put its initdb on PATH.")
