"""One WebSocket connection, which carries one call. Subclasses parse the messages of a dialect."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from aiohttp import WebSocketError, WSCloseCode, WSMsgType, web

from spkd.bridges.network import ProtocolError
from spkd.bridges.telephony.audio_buffer import CallAudioBuffer
from spkd.bridges.telephony.calls import CallRegistry
from spkd.bridges.websocket.read_throttle import ReadThrottle
from spkd.errors import SpkdError
from spkd.results import validate_name

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES, MAX_CLOSE_REASON_BYTES = 1 << 20, 123
START_TIMEOUT_SECONDS, CLOSE_TIMEOUT_SECONDS = 10.0, 2.0
PING_INTERVAL_SECONDS = 30.0
"""Only an idle connection is pinged. Otherwise a passive call would outlive a peer that lost power."""


class CallParameters(msgspec.Struct, kw_only=True):
    """What the user may attach to a call in every dialect. Senders add their own keys, which are ignored."""

    claim: str | None = None
    passive: bool | None = None
    watchlist: str | None = None
    enroll: Any = None

    def __post_init__(self) -> None:
        if self.watchlist is not None:
            self.watchlist = validate_name(self.watchlist, "tag")
        if self.enroll is not None:
            raise ProtocolError("enroll is not a call parameter; use POST /calls/ID/enroll")
        if self.claim is not None:
            self.claim = validate_name(self.claim, "speaker")


class WebSocketConnection(ABC):
    """A CallConnection. It sends no data messages, which a peer could play to the caller."""

    def __init__(
        self, calls: CallRegistry, request: web.Request, start_time: float, read_throttle: ReadThrottle
    ) -> None:
        self.audio = CallAudioBuffer(start_time)
        self.is_finished = self.has_failed = False
        self._calls, self._request, self._read_throttle = calls, request, read_throttle
        self._call_id: str | None = None
        self._deadline: asyncio.Timeout | None = None  # while messages are being read
        offered_protocols = request.headers.get("Sec-WebSocket-Protocol", "").split(",")
        self._socket = web.WebSocketResponse(
            protocols=[protocol.strip() for protocol in offered_protocols],
            timeout=CLOSE_TIMEOUT_SECONDS,
            heartbeat=PING_INTERVAL_SECONDS,
            compress=False,
            max_msg_size=MAX_MESSAGE_BYTES,
            decode_text=False,
        )

    async def serve(self) -> web.StreamResponse:
        await self._socket.prepare(self._request)
        close_code, close_reason = WSCloseCode.OK, ""
        try:
            await self._read_messages()
        except (ProtocolError, SpkdError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.has_failed = True
            close_code, close_reason = WSCloseCode.POLICY_VIOLATION, ascii(str(error)[:300])[1:-1]
            log.warning("closing %s: %s", self._call_id or self._request.remote, close_reason)
        finally:
            self.is_finished, self._deadline = True, None
        await self._socket.close(code=close_code, message=close_reason.encode()[:MAX_CLOSE_REASON_BYTES])
        return self._socket

    def send_hangup(self) -> None:
        if self._deadline and not self.is_finished:
            self._deadline.reschedule(0)
        self.is_finished = True

    @abstractmethod
    def _handle_text(self, data: bytes) -> None: ...

    @abstractmethod
    def _handle_binary(self, data: bytes) -> None: ...

    def _start_call(self, call_id: str, parameters: CallParameters) -> None:
        assert self._deadline
        self._calls.register_connection(
            validate_name(call_id, "stream"),
            self,
            claim=parameters.claim,
            passive=parameters.passive,
            watchlist=parameters.watchlist,
        )
        self._call_id = call_id
        self._deadline.reschedule(None)

    async def _read_messages(self) -> None:
        transport, pause_reading = self._request.transport, self._read_throttle.pause_reading
        try:
            async with asyncio.timeout(START_TIMEOUT_SECONDS) as self._deadline:
                while not self.is_finished:
                    message = await self._socket.receive()
                    if transport:
                        pause_reading(transport)
                    if message.type is WSMsgType.BINARY:
                        self._handle_binary(message.data)
                    elif message.type is WSMsgType.TEXT:
                        self._handle_text(message.data)
                    elif message.type is WSMsgType.CLOSE:
                        return
                    elif isinstance(message.data, WebSocketError):
                        raise ProtocolError(str(message.data))
                    else:
                        raise ProtocolError("the connection was lost without a close frame")
        except TimeoutError:
            if self._call_id is None:
                raise ProtocolError(f"no call started within {START_TIMEOUT_SECONDS:g} s") from None
