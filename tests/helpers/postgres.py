"""A real PostgreSQL server, on a Unix socket in a private directory and on no TCP port."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import psycopg

from helpers.processes import wait_until

_INITDB_PATH = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
POSTGRES_BIN_DIRECTORY = _INITDB_PATH and Path(_INITDB_PATH).resolve().parent
PASSWORD = "distinctive-password"


class PostgresServer:
    def __enter__(self):
        self.directory = Path(mkdtemp(prefix="spkd-postgres-"))
        self.url = f"postgresql://spkd:{PASSWORD}@/postgres?host={self.directory}"
        self._process_options = {"cwd": self.directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.directory, "nobody")
            self._process_options["user"] = "nobody"
        (self.directory / "password").write_text(PASSWORD)
        (self.directory / "password").chmod(0o644)
        options = "-D data -U spkd --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [POSTGRES_BIN_DIRECTORY / "initdb", *options.split()], check=True, **self._process_options
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.directory)

    def start(self):
        options = [
            "-D",
            "data",
            "-k",
            self.directory,
            "-h",
            "",
            "-c",
            "fsync=off",
            "-c",
            "shared_buffers=16MB",
        ]
        self._process = subprocess.Popen(
            [POSTGRES_BIN_DIRECTORY / "postgres", *options],
            stderr=subprocess.DEVNULL,
            **self._process_options,
        )
        wait_until(self._is_ready, timeout=60)

    def kill(self):
        """Without a checkpoint, so that `start` runs crash recovery. SIGKILL would leak shared memory."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)

    @contextmanager
    def stop_temporarily(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def freeze(self):
        """Suspends the server and its backends, whose sockets stay open."""
        pid = self._process.pid
        os.kill(pid, signal.SIGSTOP)
        child_pids = [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        _send_signal(child_pids, signal.SIGSTOP)
        try:
            yield
        finally:
            _send_signal([*child_pids, pid], signal.SIGCONT)

    def reset_store(self):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute("DROP SCHEMA IF EXISTS spkd CASCADE")

    def run_tool(self, name, *arguments):
        subprocess.run([POSTGRES_BIN_DIRECTORY / name, "--dbname", self.url, *arguments], check=True)

    def _is_ready(self):
        assert self._process.poll() is None, "PostgreSQL exited during start-up"
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True


def _send_signal(pids, signal_number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
