"""Reads the store's change feed off the loop, and knows whether the daemon has seen every change."""

import logging
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spkd.daemon.store_connection import StoreConnection
from spkd.errors import SpkdError
from spkd.storage.change_feed import StoreChanges, read_changes
from spkd.storage.change_log import ChangeCursor

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.2
BUSY_TIMEOUT_SECONDS = 0.05
MAX_WAIT_SECONDS = 0.25
"""The loop waits this long for a poll that it needs at once, and otherwise collects it in a later tick."""
MAX_CONFIRMATION_AGE_SECONDS = 0.5
"""A database server has no files to watch, so a poll confirms its speakers only for this long."""
MAX_UNREADABLE_SECONDS = 0.5
"""An ordinary commit locks the store for less than this, and must not withdraw accepts."""

type _FileSignature = list[tuple[int, int, int]]


class _Poll(NamedTuple):
    future: Future[StoreChanges]
    start_time: float
    file_signature: _FileSignature
    is_urgent: bool


class StorePoller:
    def __init__(self, model_id: str, path: Path | None, cursor: ChangeCursor) -> None:
        """path: the store's file, or None for a server. cursor: that of the changes already applied."""
        self.is_current = True
        """False while the store may have changed and cannot be read, so that anyone may be forgotten."""
        self.is_store_lost = False
        """`is_overdue` as of the latest call, for other threads."""
        self._model_id, self._cursor = model_id, cursor
        self._files = [path, Path(f"{path}-wal")] if path else []
        self._executor, self._connection = (
            ThreadPoolExecutor(1, "poll"),
            StoreConnection(BUSY_TIMEOUT_SECONDS),
        )
        self._polls: deque[_Poll] = deque()
        self._confirmed_signature: _FileSignature | None = None
        self._confirmed_time = self._next_poll_time = self._unreadable_time = -math.inf
        self._error_message: str | None = None  # of the latest poll

    def close(self) -> None:
        self._executor.submit(self._connection.close)
        self._executor.shutdown()

    def is_overdue(self, now: float) -> bool:
        return not self.is_current and now - self._unreadable_time > MAX_UNREADABLE_SECONDS

    def is_poll_due(self, now: float) -> bool:
        """Much cheaper than `poll_changes`."""
        has_result = bool(self._polls) and self._polls[0].future.done()
        return has_result or now >= self._next_poll_time or not self._is_confirmed(now)

    def poll_changes(self, now: float, require_latest: bool) -> list[StoreChanges]:
        """require_latest: either the result covers every commit so far, or `is_current` becomes False."""
        changes = self._collect_polls()
        is_urgent = self._is_poll_urgent(now, require_latest)
        if is_urgent or now >= self._next_poll_time:
            self._next_poll_time = now + POLL_INTERVAL_SECONDS
            # A poll that is under way may have begun before the latest commit, so a second may follow it.
            max_poll_count = 2 if is_urgent and self.is_current else 1
            if len(self._polls) < max_poll_count:
                self._run_poll(now, is_urgent)
                changes += self._collect_polls()
        if self.is_current:
            self._unreadable_time = now
        has_required_poll = any(is_urgent or poll.is_urgent for poll in self._polls)
        self.is_current = self._is_confirmed(now) and not has_required_poll
        self.is_store_lost = self.is_overdue(now)
        return changes

    def _is_poll_urgent(self, now: float, require_latest: bool) -> bool:
        """A commit in progress is worth waiting for at every call. A lock or an outage that lasts is not."""
        is_confirmed = self._is_confirmed(now)
        is_lasting_failure = self._error_message is not None and (is_confirmed or self.is_overdue(now))
        return (require_latest or not is_confirmed) and not is_lasting_failure

    def _run_poll(self, now: float, is_urgent: bool) -> None:
        signature = _get_file_signature(self._files)
        future = self._executor.submit(self._read_changes)
        self._polls.append(_Poll(future, now, signature, is_urgent))
        # A file is read in microseconds, and a thread that shared the GIL with a batch would take longer.
        if is_urgent or self._files:
            wait([future], MAX_WAIT_SECONDS)

    def _is_confirmed(self, now: float) -> bool:
        if self._files:
            return _get_file_signature(self._files) == self._confirmed_signature
        return now - self._confirmed_time <= MAX_CONFIRMATION_AGE_SECONDS and self._error_message is None

    def _read_changes(self) -> StoreChanges:
        changes = read_changes(self._connection.get_store(), self._model_id, self._cursor)
        self._cursor = changes.cursor
        return changes

    def _collect_polls(self) -> list[StoreChanges]:
        changes = []
        while self._polls and self._polls[0].future.done():
            poll = self._polls.popleft()
            try:
                changes.append(poll.future.result())
            except (SpkdError, OSError) as error:
                is_busy = isinstance(error, SpkdError) and error.code == "busy"
                if not is_busy and str(error) != self._error_message:
                    log.error("%s", error)
                self._error_message = str(error)
            else:
                self._confirmed_time, self._confirmed_signature = poll.start_time, poll.file_signature
                self._error_message = None
        return changes


def _get_file_signature(files: list[Path]) -> _FileSignature:
    """Changes with every commit, and needs no lock. Opening the file would release this process's locks."""
    signature = []
    for file in files:
        with suppress(OSError):
            status = file.stat()
            signature.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return signature
