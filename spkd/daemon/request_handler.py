"""Parses each request, authorizes it, and acts on it."""

from collections.abc import Collection
from functools import partial

from spkd.daemon.admission import AudioHeader, Samples
from spkd.daemon.core import DaemonCore
from spkd.daemon.enrollment_session import EnrollmentSession
from spkd.daemon.lru_dict import LruDict
from spkd.daemon.replies import ReplyAddress, Sender, parse_reply_address
from spkd.daemon.scored_stream import ScoredStream
from spkd.daemon.stream import LiveStream, StreamEnd, StreamIdentity
from spkd.errors import SpkdError
from spkd.protocol import (
    AbortRequest,
    Audio,
    ClockRequest,
    ControlRequest,
    EndRequest,
    ForgetRequest,
    StatusRequest,
    StreamEvent,
    SyncRequest,
    build_topic,
    parse_request,
)
from spkd.scoring.context import SearchScope
from spkd.storage.speaker_store import (
    build_unknown_speaker_error,
    build_unknown_tag_error,
    check_name_available,
)

MAX_HEADER_BYTES, MAX_CACHED_HEADER_BYTES = 4096, 512
MAX_CACHED_HEADER_COUNT = 30_000
MAX_PENDING_SYNC_COUNT = 10_000
"""For one stream."""


class RequestHandler:
    def __init__(self, core: DaemonCore, operator_keys: Collection[str] = ()) -> None:
        """operator_keys: the CURVE public keys that may enroll, and send any `OperatorRequest`."""
        self._core, self._operator_keys = core, operator_keys
        self._registry, self._lifecycle, self._admission = core.registry, core.lifecycle, core.admission
        self._replier, self._store_watcher = core.replier, core.store_watcher
        # A header's meaning depends only on its bytes, so entries never need invalidation.
        self._audio_headers = LruDict[bytes, AudioHeader](MAX_CACHED_HEADER_COUNT)
        self._get_audio_header = self._audio_headers.get  # CPython cannot cache this lookup on a subclass

    def handle_message(self, sender: Sender, header: bytes, last_frame: Samples, frame_count: int) -> None:
        try:
            request = self._get_audio_header(header) or self._parse_header(header)
            if isinstance(request, AudioHeader) and frame_count == 2:
                self._handle_audio(sender, request, last_frame)
            elif isinstance(request, AudioHeader) or frame_count != 1:
                message = f"the message has {frame_count} frames; audio takes 2, and any other request 1"
                raise SpkdError(message, "bad_request")
            elif isinstance(request, ClockRequest):
                # Not the tick's time: an early one would lower the clock's offset for good.
                self._lifecycle.record_clock(sender, request.time, self._core.get_time())
            else:
                self._handle_answered_request(sender, request)
        except SpkdError as error:
            self.refuse_message(sender, header, error)

    def refuse_message(self, sender: Sender, header: bytes, error: SpkdError) -> None:
        address = parse_reply_address(sender, header[:MAX_HEADER_BYTES])
        self._replier.send_reply(address, error)
        if address.op == "audio" and address.stream is not None:
            self._record_refused_audio(StreamIdentity(address.stream, sender), header, error)

    def _parse_header(self, header: bytes) -> AudioHeader | ClockRequest | ControlRequest:
        if len(header) > MAX_HEADER_BYTES:
            raise SpkdError(
                f"the header has {len(header)} bytes; the limit is {MAX_HEADER_BYTES}", "too_large"
            )
        if not isinstance(request := parse_request(header), Audio):
            return request
        audio_header = AudioHeader(request)
        if len(header) <= MAX_CACHED_HEADER_BYTES:
            self._audio_headers.put(header, audio_header)
        return audio_header

    def _handle_audio(self, sender: Sender, header: AudioHeader, samples: Samples) -> None:
        request = header.request
        stream = self._registry.streams_by_name.get(request.stream)
        is_new_header = (
            stream is None or stream.request is not request or stream.sender != sender or stream.end
        )
        if is_new_header:
            stream = self._check_header(sender, request)
        needs_reservation = self._admission.check_samples(header, samples, stream)
        if stream is None:
            stream = self._registry.open_stream(sender, request)
        if is_new_header:
            stream.request = request
            if isinstance(stream, ScoredStream) and not _has_same_trials(stream, request):
                scope = SearchScope(request.tag, request.watchlist)
                self._core.scheduler.restart_evidence(
                    stream, "claim_changed", request.claim, self._core.arrival.now, scope
                )
        if len(samples):
            self._lifecycle.append_audio(stream, samples)
        if needs_reservation:
            if isinstance(stream, EnrollmentSession):
                stream.audio += samples
            self._admission.reserve_bytes(stream)

    def _check_header(self, sender: Sender, request: Audio) -> LiveStream | None:
        """Returns the stream that the audio continues, or None if it may open one."""
        if request.enroll is not None:
            self._check_operator(sender, "enroll")
        if request.stream in self._core.settings.microphones:
            raise SpkdError(f"stream {request.stream!r} is a microphone; choose another name", "stream_taken")
        if error := self._registry.enrollment_errors.get(StreamIdentity(request.stream, sender)):
            raise SpkdError(str(error), error.code)
        if stream := self._get_open_stream(sender, request.stream):
            self._admission.check_header_change(stream, request)
        else:
            self._admission.check_new_stream(sender, request.stream)
        if request.enroll is not None:
            if stream is None:
                self._lifecycle.refresh_speakers()
                is_enrolled = request.enroll in self._store_watcher.index.get_names()
                check_name_available(request.enroll, is_enrolled, request.existing)
        elif not (isinstance(stream, ScoredStream) and _has_same_trials(stream, request)):
            self._lifecycle.poll_speakers()
            if self._find_unknown_name(request):  # it may have been enrolled just now
                self._lifecycle.refresh_speakers()
                if error := self._find_unknown_name(request):
                    raise error
        return stream

    def _find_unknown_name(self, request: Audio) -> SpkdError | None:
        index = self._store_watcher.index
        if request.claim is not None and request.claim not in index.get_names():
            return build_unknown_speaker_error(request.claim)
        unknown_tags = [tag for tag in (request.tag, request.watchlist) if tag and not index.get_names(tag)]
        return build_unknown_tag_error(unknown_tags[0]) if unknown_tags else None

    def _record_refused_audio(self, identity: StreamIdentity, header: bytes, error: SpkdError) -> None:
        stream = self._registry.streams_by_name.get(identity.name)
        if stream and (stream.sender != identity.sender or stream.end):
            stream = None
        if isinstance(stream, ScoredStream):
            self._lifecycle.record_gap(stream, error.code)
        elif stream or (
            self._is_enrollment_start(header, error) and identity not in self._registry.enrollment_errors
        ):
            self._lifecycle.fail_enrollment(identity, error.code, error)

    def _is_enrollment_start(self, header: bytes, error: SpkdError) -> bool:
        """Whether the packets after this refused one could open an enrollment that lacks its start."""
        if error.code in ("exists", "forbidden"):
            return False
        try:
            request = self._parse_header(header)
        except SpkdError:
            return False
        return isinstance(request, AudioHeader) and request.request.enroll is not None

    def _handle_answered_request(self, sender: Sender, request: ControlRequest) -> None:
        address = ReplyAddress(sender, request.op, getattr(request, "stream", None), request.id)
        match request:
            case SyncRequest(stream=name):
                self._handle_sync(address, StreamIdentity(name, sender))
            case EndRequest(stream=name):
                self._handle_end(address, StreamIdentity(name, sender))
            case AbortRequest(stream=name):
                self._handle_abort(address, StreamIdentity(name, sender))
            case StatusRequest():
                self._replier.answer_query(address, self._core.get_status)
            case _:
                self._check_operator(sender, f"send {request.op}")
                if isinstance(request, ForgetRequest) or self._replier.check_capacity(address):
                    self._store_watcher.submit_request(
                        request, sender[1], partial(self._replier.send_reply, address)
                    )

    def _handle_sync(self, address: ReplyAddress, identity: StreamIdentity) -> None:
        if error := self._registry.enrollment_errors.get(identity):
            self._replier.send_reply(address, error)
            return
        stream = self._require_open_stream(address.sender, identity.name)
        if stream.pending_sync_count >= MAX_PENDING_SYNC_COUNT:
            raise SpkdError(
                f"{MAX_PENDING_SYNC_COUNT} sync requests are pending; await their replies", "queue_full"
            )
        stream.pending_sync_count += 1
        stream.sync_addresses.append(address)
        self._core.scheduler.schedule(stream)

    def _handle_end(self, address: ReplyAddress, identity: StreamIdentity) -> None:
        if error := self._registry.enrollment_errors.pop(identity, None):
            self._replier.send_reply(address, error)
            return
        stream = self._require_open_stream(address.sender, identity.name)
        stream.end_addresses.append(address)
        self._lifecycle.end_stream(stream, StreamEnd("end"))

    def _handle_abort(self, address: ReplyAddress, identity: StreamIdentity) -> None:
        self._registry.enrollment_errors.pop(identity, None)
        self._get_open_stream(address.sender, identity.name)  # refuses another sender's
        stream = self._registry.streams_by_name.get(identity.name)
        if stream is None:  # subscribers learn that the sender's attempt is over, even if it was refused
            event = StreamEvent(stream=identity.name, seq=0, t=0.0, state="ended", reason="abort")
            self._core.publish(build_topic("stream", identity.name), event)
        if stream is None or stream.sender != address.sender or (stream.end and stream.end.error):
            self._replier.send_reply(address, None)
            return
        stream.end_addresses.append(address)
        error = SpkdError(f"stream {identity.name!r} was aborted", "unknown_stream")
        self._lifecycle.end_stream(stream, StreamEnd("abort", error))

    def _get_open_stream(self, sender: Sender, name: str) -> LiveStream | None:
        stream = self._registry.streams_by_name.get(name)
        if stream is None or stream.end:
            return None
        if stream.sender != sender:
            raise SpkdError(f"stream {name!r} belongs to another sender; choose another name", "stream_taken")
        return stream

    def _require_open_stream(self, sender: Sender, name: str) -> LiveStream:
        if (stream := self._get_open_stream(sender, name)) is None:
            raise SpkdError(f"stream {name!r} is not open; its first audio opens it", "unknown_stream")
        return stream

    def _check_operator(self, sender: Sender, action: str) -> None:
        _, key = sender
        if key is not None and key not in self._operator_keys:
            raise SpkdError(f"key {key} may not {action}; add it to access.operators", "forbidden")


def _has_same_trials(stream: ScoredStream, request: Audio) -> bool:
    return (stream.claim, *stream.scope) == (request.claim, request.tag, request.watchlist)
