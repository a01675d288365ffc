"""A PostgreSQL server of the tests' own."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psycopg

from tests.support.processes import free_port, wait_until

USER, PASSWORD = "tesferry", "test-password"
# PostgreSQL refuses to run as root.
UNPRIVILEGED = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    """Debian keeps the server's programs off PATH."""
    return max(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"), default=name)


@dataclass
class PostgresServer:
    directory: Path
    host: str
    settings: list
    port: int = field(default_factory=free_port)
    process: subprocess.Popen | None = None

    def url(self, database):
        return f"postgresql://{USER}:{PASSWORD}@{self.host}:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = [f"listen_addresses={self.host}", f"port={self.port}", *self.settings]
        command = [program("postgres"), "-D", "data", "-k", "", *(f"--{s}" for s in settings)]
        self.process = subprocess.Popen(
            command, cwd=self.directory, stderr=subprocess.DEVNULL, **UNPRIVILEGED
        )
        wait_until(self.is_ready)

    def stop(self):
        """Breaks every connection, as a restart does."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait(120)

    def is_ready(self):
        assert self.process.poll() is None, "PostgreSQL did not start"
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def postgres_server(*, host="127.0.0.1", settings=("fsync=off",)):
    """Pass no `settings` for a server with its defaults."""
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as name:
        directory = Path(name)
        (directory / "password").write_text(PASSWORD)
        if UNPRIVILEGED:
            shutil.chown(directory, UNPRIVILEGED["user"])
        options = ["--no-sync", "--no-locale", "--encoding=UTF8", "--auth=scram-sha-256"]
        subprocess.run(
            [program("initdb"), *options, f"--username={USER}", "--pwfile=password", "data"],
            cwd=directory,
            stdout=subprocess.DEVNULL,
            check=True,
            **UNPRIVILEGED,
        )
        with (directory / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet scram-sha-256\n")
        server = PostgresServer(directory, host, list(settings))
        try:
            server.start()
            yield server
        finally:
            server.stop()
