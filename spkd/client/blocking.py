"""The blocking clients."""

import time
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Self

import zmq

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


class Client:
    """Sends any number of streams. A call that waits `timeout` seconds for the daemon raises `no_daemon`."""

    def __init__(self, address: Address = DEFAULT_ADDRESS, timeout: float = 5.0) -> None:
        self._channel, self._timeout = RequestChannel(address), timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Discards audio that is still queued, so call `end` or `sync` first."""
        self._channel.close()

    def judge(
        self, header: Audio, audio: Buffer | Iterable[Buffer], end_timeout: float | None = None
    ) -> Verdict:
        """Sends a whole stream of any length, in one piece or in chunks, and ends it. A failure aborts it."""
        with self.abort_on_failure(header.stream):
            for message in iter_messages(header, audio):
                if isinstance(message, SyncRequest):
                    self.sync(message.stream)
                else:
                    self.send(header, message)
            return self.end(header.stream, end_timeout)

    def send(self, header: Audio, samples: Buffer, capture_time: float | None = None) -> None:
        """Raises the error for this stream's earlier audio, as `sync` and `end` do.

        capture_time: when the last sample was captured, on `time.monotonic`. The default is now.
        """
        packet = convert_to_bytes(samples, header.format)
        packet_time = time.monotonic() if capture_time is None else capture_time
        self._retry_until_sent(lambda: self._channel.try_send_audio(header, packet, packet_time))
        if header.stream in self._channel.audio_errors:
            self.sync(header.stream)  # raises the first error, after the others in flight have arrived

    def sync(self, stream: str) -> Verdict:
        """The verdict on all of the stream's audio so far."""
        return self.send_request(SyncRequest(stream), Verdict)

    def end(self, stream: str, timeout: float | None = None) -> Verdict:
        """The final verdict. An enrollment is stored, unless some of its audio was refused."""
        if stream in self._channel.enrollment_streams:
            with self.abort_on_failure(stream):
                self.send_request(SyncRequest(stream), Verdict, timeout)
        return self.send_request(protocol.EndRequest(stream), Verdict, timeout)

    def abort(self, stream: str) -> None:
        """Discards the stream, with no verdict and nothing stored."""
        with self.abort_on_failure(stream):
            self.send_request(protocol.AbortRequest(stream), ReplyEnvelope)

    def abort_on_failure(self, stream: str) -> AbstractContextManager[None]:
        """Aborts the stream if the block raises, without waiting for the daemon."""
        return self._channel.abort_on_failure(stream)

    def status(self) -> protocol.DaemonStatus:
        return self.send_request(protocol.StatusRequest(), protocol.DaemonStatus)

    def speakers(self, tag: str | None = None) -> list[Speaker]:
        return self.send_request(protocol.SpeakersRequest(tag), protocol.SpeakerList).speakers

    def forget(self, speaker: str) -> None:
        self.send_request(protocol.ForgetRequest(speaker), ReplyEnvelope)

    def send_request[Reply](
        self, request: ControlRequest, reply_type: type[Reply], timeout: float | None = None
    ) -> Reply:
        """Sends any request of `spkd.protocol` that has a reply, and decodes that as `reply_type`."""
        replies: list[ReplyOrError] = []
        self._retry_until_sent(lambda: self._channel.try_send_request(request, replies.append))
        deadline = time.monotonic() + (timeout or self._timeout)
        while not replies:
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise self._channel.build_timeout_error()
            zmq.select(list(self._channel.sockets), [], [], remaining_seconds)
            self._channel.dispatch_replies()
        return decode_reply(replies[0], reply_type)

    def _retry_until_sent(self, try_send: Callable[[], bool]) -> None:
        while not try_send():
            if not self._channel.socket.poll(round(self._timeout * 1000), zmq.POLLOUT):
                raise self._channel.build_timeout_error()


class Subscriber(EventChannel):
    """Iteration yields the daemon's events and the subscriber's own notices, and never ends."""

    def __iter__(self) -> Iterator[Event | Notice]:
        while True:
            yield from self.waiting()
            zmq.select([self._socket], [], [], POLL_INTERVAL_SECONDS)

    def receive(self, timeout: float) -> Event | None:
        """The daemon's next event, or None after `timeout` seconds. Notices are skipped."""
        deadline = time.monotonic() + timeout
        while True:
            for message in self.waiting():
                if not isinstance(message, Notice):
                    return message
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                return None
            zmq.select([self._socket], [], [], min(POLL_INTERVAL_SECONDS, remaining_seconds))
