"""Sends each request to a worker, and each reply to its client."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from spkd.daemon.admission import Samples
from spkd.daemon.lru_dict import LruDict
from spkd.daemon.registry import MAX_ENDED_STREAM_RECORD_COUNT
from spkd.daemon.replies import Replier, ReplyAddress, ReplySink, Sender, parse_reply_address
from spkd.daemon.request_handler import MAX_CACHED_HEADER_BYTES, MAX_CACHED_HEADER_COUNT, MAX_HEADER_BYTES
from spkd.daemon.stream import StreamIdentity
from spkd.daemon.workers.messages import ClientMessage, RefusedMessage
from spkd.daemon.workers.process import WorkerProcess
from spkd.daemon.workers.stream_table import StreamTable
from spkd.errors import SpkdError
from spkd.protocol import (
    AbortRequest,
    Audio,
    ClockRequest,
    EndRequest,
    ForgetRequest,
    Request,
    StatusRequest,
    is_operator_request,
    parse_request,
)

STREAM_OPS = ("audio", "sync", "end", "abort")
READ_ONLY_OPS = ("speakers", "recordings", "recording_audio", "history", "history_audio", "history_groups")


class _AudioRoute(NamedTuple):
    stream: str
    worker: WorkerProcess
    is_enrollment: bool


class _ReplyOutcome(msgspec.Struct):
    error: str | None = None
    reason: str | None = None


def get_worker_index(stream: str, worker_count: int) -> int:
    """One worker sees everything about a name, so it alone decides ownership and the order of events."""
    return zlib.crc32(stream.encode()) % worker_count


class RequestRouter:
    def __init__(
        self,
        *,
        workers: Sequence[WorkerProcess],
        stream_table: StreamTable,
        reply_sink: ReplySink,
        submit_status_request: Callable[[ReplyAddress], None],
        call_after_refresh: Callable[[Callable[[], None]], None],
    ) -> None:
        """call_after_refresh: calls its argument when all workers know the store's current state."""
        self.replier = Replier(reply_sink)
        self._workers, self._stream_table, self._reply_sink = workers, stream_table, reply_sink
        self._submit_status_request, self._call_after_refresh = submit_status_request, call_after_refresh
        self._audio_routes = LruDict[bytes, _AudioRoute](MAX_CACHED_HEADER_COUNT)
        self._pending_requests = [Counter[ReplyAddress]() for _ in workers]
        self._enrollment_headers = LruDict[StreamIdentity, bytes](MAX_ENDED_STREAM_RECORD_COUNT)
        """Of the enrollments that their senders have not ended."""

    def route_message(self, sender: Sender, header: bytes, last_frame: Samples, frame_count: int) -> None:
        # A view of a ZeroMQ frame is encoded like bytes, without a copy before.
        message = ClientMessage(sender, header, memoryview(last_frame), frame_count)  # type: ignore[arg-type]
        if frame_count == 2 and (route := self._audio_routes.get(header)):
            self._route_audio(message, route)
            return
        match request := _parse_valid_request(header, frame_count):
            case Audio():
                route = _AudioRoute(request.stream, self._get_worker(request.stream), bool(request.enroll))
                if len(header) <= MAX_CACHED_HEADER_BYTES:
                    self._audio_routes.put(header, route)
                self._route_audio(message, route)
            case ClockRequest():
                for worker in self._workers:
                    _enqueue_message(worker, message)
            case StatusRequest():
                self._submit_status_request(ReplyAddress(sender, request.op, request_id=request.id))
            case _:
                self._route_answered_request(message, request)

    def send_replies(self, worker: WorkerProcess, replies: list[tuple[bytes, bytes]]) -> None:
        for routing_id, data in replies:
            self._send_reply(worker, routing_id, data)

    def fail_requests(self, worker: WorkerProcess, error: SpkdError) -> None:
        """For a worker that has exited, after its queue was discarded."""
        pending_requests = self._pending_requests[worker.index]
        for address in pending_requests.elements():
            self.replier.send_reply(address, error)
        pending_requests.clear()
        # The client's connection is intact, so only this keeps the replacement from storing the rest.
        for (name, sender), header in self._enrollment_headers.items():
            if sender and self._get_worker(name) is worker:
                worker.enqueue_item(RefusedMessage(sender, header, error.code, str(error)))

    def _get_worker(self, stream: str) -> WorkerProcess:
        return self._workers[get_worker_index(stream, len(self._workers))]

    def _route_audio(self, message: ClientMessage, route: _AudioRoute) -> None:
        stream, worker, is_enrollment = route
        if is_enrollment:
            self._enrollment_headers.put(StreamIdentity(stream, message.sender), message.header)
        if stream not in self._stream_table.rows:
            try:
                self._stream_table.reserve_stream(stream, worker.index, message.sender)
            except SpkdError as error:
                worker.enqueue_item(RefusedMessage(message.sender, message.header, error.code, str(error)))
                return
        _enqueue_message(worker, message)

    def _route_answered_request(self, message: ClientMessage, request: Request | None) -> None:
        """request: None if it is invalid, which the worker will say."""
        routing_id, _ = message.sender
        address = parse_reply_address((routing_id, None), message.header[:MAX_HEADER_BYTES])
        if isinstance(request, EndRequest | AbortRequest):
            self._enrollment_headers.pop(StreamIdentity(request.stream, message.sender), None)
        elif (
            request
            and is_operator_request(request)
            and not (isinstance(request, ForgetRequest) or self.replier.check_capacity(address))
        ):
            return
        # One worker takes all operators' requests, so their order and their limit hold for the daemon.
        is_about_stream = address.op in STREAM_OPS and address.stream is not None
        worker = self._get_worker(address.stream or "") if is_about_stream else self._workers[0]
        if address.op != "audio":
            self._pending_requests[worker.index][address] += 1
        _enqueue_message(worker, message)

    def _send_reply(self, worker: WorkerProcess, routing_id: bytes, data: bytes) -> None:
        address = parse_reply_address((routing_id, None), data)
        outcome = msgspec.json.decode(data, type=_ReplyOutcome)
        pending_requests = self._pending_requests[worker.index]
        if pending_requests[address] > 1:
            pending_requests[address] -= 1
        else:
            del pending_requests[address]
        if outcome.error:
            self.replier.error_counts[outcome.error] += 1
            if address.op == "audio" and address.stream is not None:
                self._stream_table.cancel_reservation(address.stream)
        elif address.op in ("sync", "speakers"):
            if not self.replier.check_capacity(address):
                return
        elif outcome.reason == "enrolled" or address.op not in STREAM_OPS + READ_ONLY_OPS:
            self._call_after_refresh(lambda: self._reply_sink.send_reply(routing_id, data))
            return
        self._reply_sink.send_reply(routing_id, data)


def _parse_valid_request(header: bytes, frame_count: int) -> Request | None:
    if len(header) > MAX_HEADER_BYTES:
        return None
    try:
        request = parse_request(header)
    except SpkdError:
        return None
    return request if frame_count == (2 if isinstance(request, Audio) else 1) else None


def _enqueue_message(worker: WorkerProcess, message: ClientMessage) -> None:
    worker.enqueue_item(message, len(message.header) + len(message.last_frame))
