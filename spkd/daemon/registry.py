"""The open streams, and what must be remembered of those that ended abnormally."""

from collections import Counter

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.daemon.enrollment_session import EnrollmentSession
from spkd.daemon.history_recorder import HistoryRecorder
from spkd.daemon.liveness import StreamLiveness
from spkd.daemon.lru_dict import LruDict
from spkd.daemon.replies import Sender
from spkd.daemon.scored_stream import ScoredStream, StreamEnvironment
from spkd.daemon.stream import LiveStream, StreamIdentity
from spkd.daemon.timing import ArrivalWindow, CaptureTimeline
from spkd.engine import Engine
from spkd.errors import SpkdError
from spkd.protocol import Audio
from spkd.scoring.context import NO_TAGS, SearchScope

MAX_ENDED_STREAM_RECORD_COUNT = 50_000


class StreamRegistry:
    def __init__(
        self, engine: Engine, environment: StreamEnvironment, arrival: ArrivalWindow, history: HistoryRecorder
    ) -> None:
        self._history = history
        self._engine, self._environment, self._arrival = engine, environment, arrival
        self.streams: dict[LiveStream, None] = {}
        """In the order opened. It includes those that are ending, whose names may have been reused."""
        self.streams_by_name: dict[str, LiveStream] = {}
        self.stream_counts: Counter[Sender | None] = Counter()
        self.enrollment_errors = LruDict[StreamIdentity, SpkdError](MAX_ENDED_STREAM_RECORD_COUNT)
        """Failed enrollments, until their senders end them: the rest of their audio must not be stored."""
        self._continuations = LruDict[StreamIdentity, CaptureTimeline](MAX_ENDED_STREAM_RECORD_COUNT)

    def open_stream(self, sender: Sender, request: Audio) -> LiveStream:
        identity, buffer = StreamIdentity(request.stream, sender), AudioBuffer(request.format)
        liveness = self._create_liveness(identity)
        stream: LiveStream
        if request.enroll is None:
            stream = ScoredStream(identity, buffer, liveness, self._environment, request.claim)
            self._add_stream(stream, [request.claim], SearchScope(request.tag, request.watchlist))
        else:
            stream = EnrollmentSession(
                identity,
                buffer,
                liveness,
                self._environment.publish,
                request.enroll,
                request.existing,
                request.force,
                request.tag,
            )
            self._add_stream(stream, [])
        stream.publish_state("started", "audio")
        return stream

    def open_microphone_stream(self, name: str, audio_format: AudioFormat, claim: str | None) -> ScoredStream:
        identity = StreamIdentity(name, sender=None)
        liveness = self._create_liveness(identity)
        stream = ScoredStream(identity, AudioBuffer(audio_format), liveness, self._environment, claim)
        self._add_stream(stream, [claim])
        return stream

    def record_timeout(self, stream: LiveStream) -> None:
        """If the sender's link had only stalled, its backlog will open a stream with the same name."""
        identity = StreamIdentity(stream.name, stream.sender)
        self._continuations.put(identity, stream.liveness.timeline.create_continuation())

    def close_stream(self, stream: LiveStream) -> None:
        self._engine.close_stream(stream)
        del self.streams[stream]
        if stream.successor is None:
            del self.streams_by_name[stream.name]
        self.stream_counts[stream.sender] -= 1
        if not self.stream_counts[stream.sender]:
            del self.stream_counts[stream.sender]

    def _create_liveness(self, identity: StreamIdentity) -> StreamLiveness:
        return StreamLiveness(
            self._arrival.now,
            self._continuations.pop(identity, CaptureTimeline(self._arrival.earliest_time)),
            self._engine.context.config.lapse_seconds,
            is_microphone=identity.sender is None,
        )

    def _add_stream(self, stream: LiveStream, claims: list[str | None], scope: SearchScope = NO_TAGS) -> None:
        if predecessor := self.streams_by_name.get(stream.name):
            predecessor.successor = stream
            stream.hold()
        self._engine.open_stream(stream, claims, scope)
        if isinstance(stream, ScoredStream):
            self._history.open_stream(stream, self._arrival.now)
        self.streams[stream], self.streams_by_name[stream.name] = None, stream
        self.stream_counts[stream.sender] += 1
