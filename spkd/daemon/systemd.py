"""Tells systemd that the daemon is starting, ready, alive or stopping, and formats logs for its journal."""

import logging
import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress

from spkd.utils.progress import ProgressReporter

START_STEP_TIMEOUT_SECONDS = 120


def notify_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
            manager.setblocking(False)
            manager.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


def extend_start_timeout() -> None:
    notify_systemd(f"EXTEND_TIMEOUT_USEC={START_STEP_TIMEOUT_SECONDS * 10**6}")


def extend_timeout_on_progress(report_progress: ProgressReporter) -> ProgressReporter:
    """So that systemd waits for a slow download as long as it advances."""

    def report_and_extend[Item](items: Collection[Item], description: str, /) -> Iterator[Item]:
        for item in report_progress(items, description):
            extend_start_timeout()
            yield item

    return report_and_extend


def configure_logging() -> None:
    handler = logging.StreamHandler()
    if {"JOURNAL_STREAM", "NOTIFY_SOCKET"} <= os.environ.keys():
        handler.setFormatter(_JournalFormatter())
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[handler])


class _JournalFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """The journal reads a line's syslog priority from its start."""
        priority = {logging.INFO: 6, logging.WARNING: 4}.get(record.levelno, 3)
        return f"<{priority}>{super().format(record)}"
