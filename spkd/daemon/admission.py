"""The conditions that a packet must meet before its audio joins a stream. A violation raises SpkdError."""

from collections.abc import Buffer, Iterable, Sized
from typing import Protocol

from spkd.audio.pcm import validate_samples
from spkd.daemon.enrollment_session import EnrollmentSession
from spkd.daemon.load_monitor import LoadMonitor
from spkd.daemon.registry import StreamRegistry
from spkd.daemon.replies import Sender
from spkd.daemon.stream import LiveStream
from spkd.enrollment_rules import MAX_ENROLLMENT_AUDIO_SECONDS
from spkd.errors import SpkdError
from spkd.protocol import Audio
from spkd.settings import LimitSettings

MAX_LIVE_QUEUE_BYTES = 1 << 16
"""A stream with no more than this buffered is exempt from limits.queued_bytes."""
MIN_BYTES_PER_SECOND = 8000


class Samples(Buffer, Sized, Protocol):
    """A packet's second frame."""


class AudioHeader:
    """A parsed header, with the values that every packet under it needs."""

    __slots__ = ("bytes_per_pcm_frame", "is_float", "request")

    def __init__(self, request: Audio) -> None:
        self.request = request
        self.bytes_per_pcm_frame = request.format.bytes_per_pcm_frame
        self.is_float = request.encoding == "f32le"


def check_stream_counts(limits: LimitSettings, stream_count: int, sender_count: int) -> None:
    """The counts exclude the stream that would be opened."""
    for key, count, limit in (
        ("streams", stream_count, limits.streams),
        ("streams_per_sender", sender_count, limits.streams_per_sender),
    ):
        if count >= limit:
            raise SpkdError(
                f"the stream count reached limits.{key} = {limit}; end a stream or raise the limit",
                "too_many_streams",
            )


class AdmissionControl:
    def __init__(self, limits: LimitSettings, registry: StreamRegistry, load_monitor: LoadMonitor) -> None:
        self._limits, self._registry, self._load_monitor = limits, registry, load_monitor
        self._reserved_bytes: dict[LiveStream, int] = {}  # of backlogs and enrollments
        self.total_reserved_bytes = 0
        self.other_workers_bytes = 0
        """The part of limits.queued_bytes that the daemon's other processes hold."""
        self._max_unlimited_bytes = min(  # no limit can refuse a queue of this size
            MAX_LIVE_QUEUE_BYTES, limits.message_bytes, int(limits.queued_seconds * MIN_BYTES_PER_SECOND)
        )

    def check_new_stream(self, sender: Sender, name: str) -> None:
        if self._load_monitor.is_overloaded:
            raise SpkdError(
                f"the daemon's load is {self._load_monitor.load:.0%}; try later, or use another daemon",
                "overloaded",
            )
        registry = self._registry
        predecessor = registry.streams_by_name.get(name)  # it is ending, and yields its count with its name
        stream_count = len(registry.streams) - (predecessor is not None)
        sender_count = registry.stream_counts[sender] - (
            predecessor is not None and predecessor.sender == sender
        )
        check_stream_counts(self._limits, stream_count, sender_count)

    def check_header_change(self, stream: LiveStream, request: Audio) -> None:
        """Only the claim, the tag and the watch list may change within a stream."""
        if request.format != stream.buffer.audio_format:
            raise SpkdError(
                f"the stream has {stream.buffer.audio_format}, not {request.format}; end it first",
                "format_changed",
            )
        expected = (
            (stream.speaker, stream.existing, stream.force, stream.tag)
            if isinstance(stream, EnrollmentSession)
            else None
        )
        if expected != (
            None if request.enroll is None else (request.enroll, request.existing, request.force, request.tag)
        ):
            raise SpkdError(
                f"enroll = {request.enroll!r}, existing = {request.existing!r}, force = {request.force} "
                f"and tag = {request.tag!r} differ from the first header of stream {stream.name!r}; "
                "end it first",
                "bad_request",
            )

    def check_samples(self, header: AudioHeader, samples: Samples, stream: LiveStream | None) -> bool:
        """stream: None if the packet would open it. Returns whether the audio needs `reserve_bytes`."""
        size = len(samples)
        needs_reservation = (
            stream is None
            or stream.buffer.input_byte_count + size > self._max_unlimited_bytes
            or stream in self._reserved_bytes
        )
        if needs_reservation:
            self._check_limits(header.request, size, stream)
        if size % header.bytes_per_pcm_frame:
            raise SpkdError(
                f"the packet has {size} bytes; send a multiple of {header.bytes_per_pcm_frame}", "bad_audio"
            )
        if header.is_float:
            validate_samples(memoryview(samples))
        return needs_reservation

    def reserve_bytes(self, stream: LiveStream) -> None:
        """Sets the stream's part of limits.queued_bytes to what it holds now."""
        self.total_reserved_bytes -= self._reserved_bytes.pop(stream, 0)
        size = stream.queued_bytes
        is_limited = size > self._max_unlimited_bytes or isinstance(stream, EnrollmentSession)
        if is_limited and stream in self._registry.streams:
            self._reserved_bytes[stream] = size
            self.total_reserved_bytes += size

    def update_reservations(self, backlogged_streams: Iterable[LiveStream]) -> None:
        for stream in {*self._reserved_bytes, *backlogged_streams}:
            self.reserve_bytes(stream)

    def _check_limits(self, request: Audio, size: int, stream: LiveStream | None) -> None:
        limits, bytes_per_second = self._limits, request.format.bytes_per_second
        if size > limits.message_bytes:
            raise SpkdError(
                f"the packet has {size} bytes, over limits.message_bytes = {limits.message_bytes}; "
                "send smaller packets",
                "too_large",
            )
        queued_seconds = size / bytes_per_second + (stream.buffer.buffered_seconds if stream else 0.0)
        total_bytes = self.total_reserved_bytes + self.other_workers_bytes + size
        is_exempt = request.enroll is None and queued_seconds * bytes_per_second <= MAX_LIVE_QUEUE_BYTES
        for key, is_exceeded in (
            ("queued_seconds", queued_seconds > limits.queued_seconds),
            ("queued_bytes", total_bytes > limits.queued_bytes and not is_exempt),
        ):
            if is_exceeded:
                raise SpkdError(
                    f"the queued audio would exceed limits.{key} = {getattr(limits, key)}; "
                    "wait on sync before sending more",
                    "queue_full",
                )
        enrollment_size = size + (len(stream.audio) if isinstance(stream, EnrollmentSession) else 0)
        if request.enroll is not None and enrollment_size > MAX_ENROLLMENT_AUDIO_SECONDS * bytes_per_second:
            raise SpkdError(
                f"an enrollment may have {MAX_ENROLLMENT_AUDIO_SECONDS} s of audio; send less", "too_large"
            )
