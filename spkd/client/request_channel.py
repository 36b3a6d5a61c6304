"""The client's side of the request socket. Nothing here blocks, so both kinds of client share it."""

import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

import msgspec
import zmq
from msgspec.structs import replace

from spkd.address import Address, build_no_daemon_error
from spkd.errors import ErrorCode, SpkdError
from spkd.protocol import (
    CLOCK_INTERVAL_SECONDS,
    AbortRequest,
    Audio,
    ClockRequest,
    ControlRequest,
    EndRequest,
    RequestId,
)

type ReplyOrError = bytes | SpkdError
type ReplyCallback = Callable[[ReplyOrError], None]

# Plain ints, because pyzmq's enums cost more than the calls that take them.
_NOBLOCK, _SNDMORE, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)


class ReplyEnvelope(msgspec.Struct):
    ok: bool
    op: str | None = None
    stream: str | None = None
    id: RequestId | None = None
    error: str = "failed"
    message: str = ""


class _PendingRequest(NamedTuple):
    request: ControlRequest
    callback: ReplyCallback


def decode_reply[Reply](reply: ReplyOrError, reply_type: type[Reply]) -> Reply:
    if isinstance(reply, SpkdError):
        raise reply
    return msgspec.json.decode(reply, type=reply_type)


class RequestChannel:
    """Call `dispatch_replies` whenever one of `sockets` may be readable.

    The `try_send` methods return False while the daemon is unreachable or the send queue is full.
    """

    def __init__(self, address: Address) -> None:
        self._endpoint = address.request_endpoint
        with ExitStack() as stack:
            socket: zmq.Socket[bytes] = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
            # The daemon identifies a stream's sender by this, across reconnections too.
            socket.routing_id = os.urandom(16).hex().encode()
            # Audio queued for an absent daemon would later be scored as live speech.
            socket.immediate = True
            self._monitor = stack.enter_context(socket.get_monitor_socket(zmq.EVENT_DISCONNECTED))
            self._monitor.rcvhwm = 0  # a full monitor would block ZeroMQ's I/O thread
            stack.callback(socket.disable_monitor)
            address.connect_socket(socket, self._endpoint)
            self.close = stack.pop_all().close
        self.socket, self.sockets = socket, (socket, self._monitor)
        self.audio_errors: dict[str | None, SpkdError] = {}
        """By stream. Each replaces the reply to that stream's next request."""
        self.enrollment_streams: set[str] = set()
        self._unsent_aborts: set[str] = set()
        self._pending_requests: dict[RequestId | None, _PendingRequest] = {}
        self._request_ids = itertools.count()
        self._initial_suspended_seconds = _get_suspended_seconds()
        self._clock_time = -math.inf  # in the latest `clock` request on this connection

    def build_timeout_error(self) -> SpkdError:
        return build_no_daemon_error(self._endpoint)

    def try_send_audio(self, header: Audio, samples: bytes, capture_time: float) -> bool:
        """capture_time: of the last sample, on `time.monotonic`."""
        is_clock_due = not 0 <= capture_time - self._clock_time < CLOCK_INTERVAL_SECONDS
        is_sent = (
            self._try_send_aborts()
            and (not is_clock_due or self._try_send_clock(capture_time))
            and self._try_send(header, samples)
        )
        if is_sent and header.enroll is not None:
            self.enrollment_streams.add(header.stream)
        self.dispatch_replies()  # a send can consume the socket's edge-triggered read signal
        return is_sent

    def try_send_request(self, request: ControlRequest, callback: ReplyCallback) -> bool:
        self.dispatch_replies()  # an earlier disconnection must not fail this request
        is_sent = self._try_send_aborts() and self._try_send_with_id(request, callback)
        self.dispatch_replies()
        return is_sent

    @contextmanager
    def abort_on_failure(self, stream: str) -> Iterator[None]:
        """Keeps a failed stream's audio out of the next stream of that name, without waiting."""
        try:
            yield
        except BaseException:
            self.enrollment_streams.discard(stream)
            self._unsent_aborts.add(stream)
            self._try_send_aborts()
            self.dispatch_replies()
            raise

    def dispatch_replies(self) -> None:
        while int(self.socket.get(_EVENTS)) & _POLLIN:
            self._dispatch_reply(self.socket.recv())
        while int(self._monitor.get(_EVENTS)) & _POLLIN:
            self._monitor.recv_multipart()
            self._handle_disconnection()

    def _try_send(self, request: msgspec.Struct, samples: bytes | None = None) -> bool:
        try:
            self.socket.send(
                msgspec.json.encode(request), _NOBLOCK if samples is None else _NOBLOCK | _SNDMORE
            )
            if samples is not None:
                self.socket.send(samples, _NOBLOCK)
        except zmq.Again:
            return False
        return True

    def _try_send_clock(self, capture_time: float) -> bool:
        # Delay is measured against the least delayed `clock`, so a connection starts with an exact one.
        clock_times = (time.monotonic(), capture_time) if self._clock_time == -math.inf else (capture_time,)
        suspended_seconds = round(_get_suspended_seconds() - self._initial_suspended_seconds, 1)
        for clock_time in clock_times:
            if not self._try_send(ClockRequest(clock_time + suspended_seconds)):
                return False
            self._clock_time = clock_time
        return True

    def _try_send_aborts(self) -> bool:
        for stream in tuple(self._unsent_aborts):
            if not self._try_send_with_id(AbortRequest(stream), lambda _reply: None):
                return False
            self._unsent_aborts.remove(stream)
        return True

    def _try_send_with_id(self, request: ControlRequest, callback: ReplyCallback) -> bool:
        request = replace(request, id=next(self._request_ids))
        if not self._try_send(request):
            return False
        self._pending_requests[request.id] = _PendingRequest(request, callback)
        if isinstance(request, EndRequest | AbortRequest):
            self.enrollment_streams.discard(request.stream)
        return True

    def _dispatch_reply(self, reply: bytes) -> None:
        envelope = msgspec.json.decode(reply, type=ReplyEnvelope)
        result = reply if envelope.ok else SpkdError(envelope.message, cast("ErrorCode", envelope.error))
        if isinstance(result, SpkdError) and envelope.op == "audio":
            self.audio_errors.setdefault(envelope.stream, result)
        elif pending := self._pending_requests.pop(envelope.id, None):
            audio_error = self.audio_errors.pop(envelope.stream, None)
            pending.callback(result if isinstance(pending.request, AbortRequest) else audio_error or result)

    def _handle_disconnection(self) -> None:
        self._clock_time = -math.inf
        # These may have lost audio, and must not be stored in part.
        for stream in self.enrollment_streams:
            self.audio_errors.setdefault(stream, self.build_timeout_error())
        while self._pending_requests:
            request, callback = self._pending_requests.popitem()[1]
            if isinstance(request, AbortRequest):
                self._unsent_aborts.add(request.stream)
            callback(self.build_timeout_error())


def _get_suspended_seconds() -> float:
    """Linux stops `time.monotonic` in a suspend, which the daemon would take for a permanent delay."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() if sys.platform == "linux" else 0.0
