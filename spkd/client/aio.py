"""The clients for asyncio. They have the blocking clients' contracts, and need a running event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Buffer, Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Self

from spkd import protocol
from spkd.address import DEFAULT_ADDRESS, Address
from spkd.client.event_channel import POLL_INTERVAL_SECONDS, EventChannel
from spkd.client.notices import Notice
from spkd.client.packets import convert_to_bytes, iter_messages
from spkd.client.request_channel import (
    ReplyEnvelope,
    ReplyOrError,
    RequestChannel,
    decode_reply,
)
from spkd.protocol import Audio, ControlRequest, Event, SyncRequest
from spkd.results import Speaker, Verdict

SEND_RETRY_INTERVAL_SECONDS = 0.05


class AsyncClient:
    """Any number of tasks may share one, each with its own streams."""

    def __init__(self, address: Address = DEFAULT_ADDRESS, timeout: float = 5.0) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel, self._timeout = RequestChannel(address), timeout
        # Plain sockets, because awaiting zmq.asyncio's costs ten times as much per message.
        for socket in self._channel.sockets:
            self._loop.add_reader(socket.fileno(), self._channel.dispatch_replies)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for socket in self._channel.sockets:
            self._loop.remove_reader(socket.fileno())
        self._channel.close()

    async def judge(
        self, header: Audio, audio: Buffer | Iterable[Buffer], end_timeout: float | None = None
    ) -> Verdict:
        with self.abort_on_failure(header.stream):
            await self.send_recording(header, audio)
            return await self.end(header.stream, end_timeout)

    async def send_recording(self, header: Audio, audio: Buffer | Iterable[Buffer]) -> None:
        """Sends audio of any length, as fast as the daemon scores it. The stream stays open."""
        for message in iter_messages(header, audio):
            if isinstance(message, SyncRequest):
                await self.sync(message.stream)
            else:
                await self.send(header, message)

    async def send(self, header: Audio, samples: Buffer, capture_time: float | None = None) -> None:
        packet = convert_to_bytes(samples, header.format)
        packet_time = time.monotonic() if capture_time is None else capture_time
        await self._retry_until_sent(lambda: self._channel.try_send_audio(header, packet, packet_time))
        if header.stream in self._channel.audio_errors:
            await self.sync(header.stream)

    async def sync(self, stream: str) -> Verdict:
        return await self.send_request(SyncRequest(stream), Verdict)

    async def end(self, stream: str, timeout: float | None = None) -> Verdict:
        if stream in self._channel.enrollment_streams:
            with self.abort_on_failure(stream):
                await self.send_request(SyncRequest(stream), Verdict, timeout)
        return await self.send_request(protocol.EndRequest(stream), Verdict, timeout)

    async def abort(self, stream: str) -> None:
        with self.abort_on_failure(stream):
            await self.send_request(protocol.AbortRequest(stream), ReplyEnvelope)

    def abort_on_failure(self, stream: str) -> AbstractContextManager[None]:
        return self._channel.abort_on_failure(stream)

    async def status(self) -> protocol.DaemonStatus:
        return await self.send_request(protocol.StatusRequest(), protocol.DaemonStatus)

    async def speakers(self, tag: str | None = None) -> list[Speaker]:
        return (await self.send_request(protocol.SpeakersRequest(tag), protocol.SpeakerList)).speakers

    async def forget(self, speaker: str) -> None:
        await self.send_request(protocol.ForgetRequest(speaker), ReplyEnvelope)

    async def send_request[Reply](
        self, request: ControlRequest, reply_type: type[Reply], timeout: float | None = None
    ) -> Reply:
        """Sends any request of `spkd.protocol` that has a reply, and decodes that as `reply_type`."""
        reply = asyncio.Future[ReplyOrError]()
        await self._retry_until_sent(lambda: self._channel.try_send_request(request, reply.set_result))
        # Unlike wait_for, this never cancels the future, which a late reply will still set.
        await asyncio.wait([reply], timeout=timeout or self._timeout)
        if not reply.done():
            raise self._channel.build_timeout_error()
        return decode_reply(reply.result(), reply_type)

    async def _retry_until_sent(self, try_send: Callable[[], bool]) -> None:
        deadline = self._loop.time() + self._timeout
        while not try_send():
            if self._loop.time() > deadline:
                raise self._channel.build_timeout_error()
            await asyncio.sleep(SEND_RETRY_INTERVAL_SECONDS)


class AsyncSubscriber(EventChannel):
    """Open it with a plain `with`. `async for` yields events and notices, and never ends."""

    async def __aiter__(self) -> AsyncIterator[Event | Notice]:
        descriptor = self._socket.fileno()
        while True:
            for message in self.waiting():
                yield message
            # The descriptor is edge-triggered, so the socket itself is polled first.
            if self._socket.poll(0):
                await asyncio.sleep(0)
            else:
                await wait_until_readable(descriptor, POLL_INTERVAL_SECONDS)


async def wait_until_readable(descriptor: int, timeout: float) -> None:
    """Returns, without an error, after `timeout` seconds at the latest."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(readable.wait(), timeout)
    finally:
        loop.remove_reader(descriptor)
