"""A worker process. Its arguments are the descriptor of its socket, and its parent's process id."""

import asyncio
import ctypes
import logging
import os
import signal
import socket
import sys
import time
from collections import Counter, deque
from contextlib import suppress

import msgspec

from spkd.daemon.core import DaemonCore
from spkd.daemon.loop import CoreLoop, open_core, open_store_watcher, wait_for_readable
from spkd.daemon.reply_socket import MAX_UNREAD_BYTES_PER_PEER
from spkd.daemon.request_handler import RequestHandler
from spkd.daemon.systemd import configure_logging
from spkd.daemon.workers import messages
from spkd.errors import SpkdError
from spkd.protocol import DaemonStatus, Event
from spkd.storage.database import StoreUnavailableError
from spkd.utils.malloc import retain_freed_memory

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


class ParentChannel:
    """Blocking. As the core's publisher and reply sink, it holds their output until `report_tick`."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.answers: list[DaemonStatus | None] = []
        self._events: list[tuple[bytes, bytes]] = []
        self._replies: list[tuple[bytes, bytes]] = []
        self._reply_bytes: Counter[bytes] = Counter()
        self._decode = msgspec.msgpack.Decoder(messages.ParentMessage).decode
        self._encode_event = msgspec.json.Encoder().encode

    def send_message(self, message: messages.WorkerMessage) -> None:
        data = msgspec.msgpack.encode(message)
        self.connection.sendall(messages.LENGTH_PREFIX.pack(len(data)) + data)

    def receive_message[Message](self, message_type: type[Message]) -> Message:
        """Skips each `Wake` before it."""
        while True:
            (size,) = messages.LENGTH_PREFIX.unpack(self._receive_bytes(messages.LENGTH_PREFIX.size))
            if isinstance(message := self._decode(self._receive_bytes(size)), message_type):
                return message

    def publish_event(self, topic: bytes, event: Event) -> None:
        self._events.append((topic, self._encode_event(event)))

    def send_reply(self, routing_id: bytes, data: bytes) -> None:
        self._replies.append((routing_id, data))
        self._reply_bytes[routing_id] += len(data)

    def is_full(self, routing_id: bytes) -> bool:
        """Within this tick. The parent bounds the replies that clients have not read."""
        return self._reply_bytes[routing_id] > MAX_UNREAD_BYTES_PER_PEER

    def report_tick(self, start_time: float, reserved_bytes: int) -> None:
        self.send_message(
            messages.TickReport(
                start_time=start_time,
                reserved_bytes=reserved_bytes,
                events=self._events,
                replies=self._replies,
                answers=self.answers,
            )
        )
        for output in (self._events, self._replies, self._reply_bytes, self.answers):
            output.clear()

    def _receive_bytes(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # a signal can end the wait early
            if not (part := self.connection.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the parent process has closed the socket")
            data += part
        return data


class WorkerLoop(CoreLoop):
    def __init__(self, core: DaemonCore, channel: ParentChannel, operator_keys: set[str]) -> None:
        super().__init__(core)
        self._channel, self._request_handler = channel, RequestHandler(core, operator_keys)
        self._items: deque[messages.BatchItem] = deque()

    def _report_ready(self) -> None:
        self._channel.send_message(messages.Ready(self._core.get_status()))

    def _read_requests(self, deadline: float) -> bool:
        items, handle_message = self._items, self._request_handler.handle_message
        while True:
            batch = self._pull_batch()
            while items:
                item = items.popleft()
                if type(item) is messages.ClientMessage:
                    handle_message(item.sender, item.header, item.last_frame, item.frame_count)
                else:
                    self._handle_parent_item(item)
                if time.monotonic() > deadline:
                    return batch.is_socket_empty and not (items or batch.has_more_items)
            if not batch.has_more_items:
                return batch.is_socket_empty

    def _pull_batch(self) -> messages.Batch:
        core = self._core
        self._channel.send_message(messages.Pull(has_unhandled_items=bool(self._items)))
        batch = self._channel.receive_message(messages.Batch)
        self._items += batch.items
        core.admission.other_workers_bytes = batch.other_workers_bytes
        if batch.backlog_time is not None:
            core.arrival.backdate(batch.backlog_time)
            core.start_tick()
        return batch

    def _handle_parent_item(self, item: messages.BatchItem) -> None:
        match item:
            case messages.RefusedMessage():
                error = SpkdError(item.error_message, item.error_code)
                self._request_handler.refuse_message(item.sender, item.header, error)
            case messages.StatusQuery():
                self._channel.answers.append(self._core.get_status())
            case messages.RefreshQuery():
                self._core.lifecycle.refresh_speakers()
                self._channel.answers.append(None)

    def _report_tick(self, start_time: float) -> None:
        unhandled_bytes = sum(
            len(item.last_frame) for item in self._items if isinstance(item, messages.ClientMessage)
        )
        self._channel.report_tick(start_time, self._core.admission.total_reserved_bytes + unhandled_bytes)

    async def _wait_for_input(self, deadline: float) -> None:
        await wait_for_readable(self._channel.connection.fileno(), self._wake_event, deadline)


def run_worker(channel: ParentChannel) -> None:
    setup = channel.receive_message(messages.Setup)
    with (
        open_store_watcher(setup.settings) as store_watcher,
        open_core(setup.settings, store_watcher, channel.publish_event, channel) as core,
    ):
        asyncio.run(WorkerLoop(core, channel, setup.operator_keys).run())


def main(descriptor: int, parent_pid: int) -> None:
    # A running worker ends when the socket closes. This also ends one that is frozen or still starting.
    with suppress(AttributeError):  # only Linux has prctl
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        return
    retain_freed_memory()
    configure_logging()
    channel = ParentChannel(socket.socket(fileno=descriptor))
    try:
        run_worker(channel)
    except SpkdError as error:
        # Both are temporary, which decides the daemon's exit status.
        error_code = "busy" if isinstance(error, StoreUnavailableError) else error.code
        channel.send_message(messages.Failure(error_code, str(error)))
    except Exception:
        log.exception("a worker failed")
        sys.exit(os.EX_SOFTWARE)


if __name__ == "__main__":
    main(descriptor=int(sys.argv[1]), parent_pid=int(sys.argv[2]))
