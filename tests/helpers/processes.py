"""Runs the command line and other programs, and waits for their effects."""

import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

CLI_COMMAND = (sys.executable, "-m", "spkd")


def run_cli(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 120} | options
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], **options)


def wait_until(condition, timeout=10.0):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout} s"
        time.sleep(0.02)
    return result


def list_child_pids(pid):
    """In the order in which they were started."""
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class CapturedProcess:
    """A process whose stdout and stderr are collected in `lines`."""

    def __init__(self, *command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = subprocess.Popen(list(map(str, command)), **pipes | options)
        self.lines = []
        self._reader = threading.Thread(target=self._read_lines, daemon=True)
        self._reader.start()

    def _read_lines(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.append(line.rstrip("\n"))

    def wait_for(self, text, count=1):
        try:
            wait_until(lambda: sum(text in line for line in self.lines) >= count, 30)
        except AssertionError:
            raise AssertionError(f"no {text!r} in {self.lines}") from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.finish()

    def finish(self):
        self._reader.join(20)
        return self.process.wait(20)
