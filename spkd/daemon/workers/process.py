"""The parent's side of one worker: its queue, and the process that currently serves it."""

import asyncio
import math
import os
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec

from spkd.daemon.sockets import MAX_DRAIN_MESSAGE_COUNT
from spkd.daemon.workers import messages
from spkd.protocol import DaemonStatus

MAX_UNCONFIRMED_SECONDS = 1.0
"""A worker with streams ticks at least four times a second. After this long, its accepts are withheld."""
MAX_QUEUED_ITEM_COUNT, MAX_QUEUED_BYTES = 2 * MAX_DRAIN_MESSAGE_COUNT, 256 << 20
"""Past either, the parent stops reading requests."""
MAX_STALLED_ITEM_COUNT = 500_000
"""For a frozen or starting worker, whose queue should not stop the others' input."""
MAX_BATCH_BYTES = 2 << 20
"""So that its copies stay in the processor's cache. The last message may exceed it."""

_decode_message = msgspec.msgpack.Decoder(messages.WorkerMessage).decode


class WorkerProcess:
    def __init__(self, index: int) -> None:
        self.index = index
        self.is_ready = False
        self.status: DaemonStatus | None = None
        """The latest that the current process or a predecessor has sent."""
        self.reserved_bytes = 0
        """An upper bound of its part of limits.queued_bytes."""
        self.missed_check_count = 0
        """The parent's checks since its latest message."""
        self._confirmed_time = -math.inf  # the start of its latest reported tick
        self._items: deque[tuple[messages.BatchItem, int]] = deque()  # each with its size
        self._queued_bytes = 0
        self._answers: deque[asyncio.Future[DaemonStatus | None]] = deque()
        self._backlog_time: float | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.StreamWriter

    @property
    def is_current(self) -> bool:
        return time.monotonic() - self._confirmed_time <= MAX_UNCONFIRMED_SECONDS

    @property
    def is_queue_full(self) -> bool:
        max_item_count = MAX_QUEUED_ITEM_COUNT if self.is_current else MAX_STALLED_ITEM_COUNT
        return len(self._items) > max_item_count or self._queued_bytes > MAX_QUEUED_BYTES

    async def run_process(self, setup: messages.Setup) -> AsyncGenerator[messages.WorkerMessage]:
        """Starts a process, and yields its messages until it exits."""
        parent_socket, worker_socket = socket.socketpair()
        parent_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_BATCH_BYTES)
        reader, self._writer = await asyncio.open_unix_connection(sock=parent_socket, limit=MAX_BATCH_BYTES)
        try:
            with worker_socket:
                self._process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", f"{__package__}.worker"),
                    *(str(worker_socket.fileno()), str(os.getpid())),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[worker_socket.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # a terminal's signals reach only the parent
                )
            self.missed_check_count = 0
            self._send_message(setup)
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    prefix = await reader.readexactly(messages.LENGTH_PREFIX.size)
                    data = await reader.readexactly(*messages.LENGTH_PREFIX.unpack(prefix))
                    self.missed_check_count = 0
                    yield _decode_message(data)
        finally:
            self.is_ready = False
            self._writer.transport.abort()

    async def wait_for_exit(self) -> int | None:
        return await self._process.wait() if self._process else None

    def send_signal(self, signal_number: int) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.send_signal(signal_number)

    def enqueue_item(self, item: messages.BatchItem, size: int = 0) -> None:
        if not self._items:
            if self.is_ready:
                self._send_message(messages.Wake())
            else:
                self._backlog_time = time.monotonic()
        self._items.append((item, size))
        self._queued_bytes += size

    def send_query(
        self, query: messages.StatusQuery | messages.RefreshQuery
    ) -> asyncio.Future[DaemonStatus | None]:
        """The result is None if the process exits first."""
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self.enqueue_item(query)
        return answer

    def send_batch(self, pull: messages.Pull, is_socket_empty: bool, other_workers_bytes: int) -> None:
        items, size = [], 0
        while self._items and size < MAX_BATCH_BYTES and not pull.has_unhandled_items:
            item, item_size = self._items.popleft()
            items.append(item)
            size += item_size
        self._queued_bytes -= size
        self.reserved_bytes += size
        self._send_message(
            messages.Batch(
                items=items,
                has_more_items=bool(self._items),
                is_socket_empty=is_socket_empty,
                other_workers_bytes=other_workers_bytes,
                backlog_time=self._backlog_time,
            )
        )
        self._backlog_time = None

    def record_tick(self, report: messages.TickReport) -> None:
        self._confirmed_time, self.reserved_bytes = report.start_time, report.reserved_bytes
        for status in report.answers:
            self.status = status or self.status
            self._answers.popleft().set_result(status)

    def discard_queue(self) -> None:
        self._items.clear()
        self._backlog_time = None
        self._queued_bytes = self.reserved_bytes = 0
        while self._answers:
            self._answers.popleft().set_result(None)

    def _send_message(self, message: messages.ParentMessage) -> None:
        if not self._writer.is_closing():
            data = msgspec.msgpack.encode(message)
            self._writer.writelines((messages.LENGTH_PREFIX.pack(len(data)), data))
