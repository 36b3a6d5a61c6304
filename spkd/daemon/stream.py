"""What the daemon's two kinds of stream share: a sender, liveness, pending requests and state events."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.audio.framing import get_block_end_seconds
from spkd.daemon.liveness import StreamLiveness, StreamState
from spkd.daemon.replies import ReplyAddress, Sender
from spkd.decision.trial import Trial
from spkd.engine import Stream
from spkd.errors import SpkdError
from spkd.event_stream import LiveDecision, PublishEvent
from spkd.protocol import Audio, Event, StreamEvent, StreamEventState, StreamStatus, build_topic
from spkd.results import Alert, Reason, Verdict
from spkd.scoring.context import SearchScope

LOST_AUDIO_EVENT_INTERVAL_SECONDS = 1.0


class StreamIdentity(NamedTuple):
    name: str
    sender: Sender | None  # None for a microphone


class StreamEnd(NamedTuple):
    reason: str  # of the `ended` event
    error: SpkdError | None = None  # the reply to pending requests, if the stream has no verdict


@dataclass(kw_only=True)
class Restart:
    """A position in the buffered audio where the evidence restarts, after a gap or for another claim."""

    block_count: int
    reason: Reason
    claim: str | None  # of the audio that follows
    scope: SearchScope  # likewise
    is_new_trial: bool
    sync_addresses: list[ReplyAddress]  # the requests that preceded it


class PendingVerdict(NamedTuple):
    """A trial's snapshot, whose verdict answers `sync` requests once its rescoring is complete."""

    trial: Trial
    addresses: list[ReplyAddress]
    alerts: list[Alert]  # those that only the snapshot has raised


class LiveStream(Stream, ABC):
    # With over 30 attributes in its dictionary, CPython would use a slower layout for every stream.
    __slots__ = (
        "_held_events",
        "_lost_audio_event_time",
        "_publish_directly",
        "_state_event_count",
        "device",
        "dropped_count",
        "end_addresses",
        "pending_sync_count",
        "pending_verdicts",
        "successor",
        "synced_seconds",
    )

    def __init__(
        self, identity: StreamIdentity, buffer: AudioBuffer, liveness: StreamLiveness, publish: PublishEvent
    ) -> None:
        self.buffer, self.liveness, self.publish = buffer, liveness, publish
        self.name, self.sender = identity
        self.request: Audio | None = None
        """The latest header that was admitted."""
        self.device: str | None = None
        self.dropped_count = 0
        self.sync_addresses: list[ReplyAddress] = []
        """The `sync` requests that wait for all buffered audio to be scored."""
        self.restarts: list[Restart] = []
        self.pending_verdicts: list[PendingVerdict] = []
        self.pending_sync_count = 0
        """In all three of those lists."""
        self.synced_seconds = 0.0
        """The audio received when the latest `sync` was answered."""
        self.end_addresses: list[ReplyAddress] = []
        self.end: StreamEnd | None = None
        self.successor: LiveStream | None = None
        """The stream that took over the name while this one was ending."""
        self.is_held = False
        """Whether this is such a successor. Its audio and events wait, so that events stay in order."""
        self._held_events: list[tuple[bytes, Event]] = []
        self._publish_directly = publish
        self._state_event_count = 0
        self._lost_audio_event_time = -math.inf

    @property
    def client_key(self) -> str | None:
        return self.sender[1] if self.sender else None

    @property
    def is_loading(self) -> bool:
        """Whether it must wait for a speaker model. A stream that ends without a verdict need not."""
        return not self.entry.block_limit and not (self.end and self.end.error)

    @property
    def scored_seconds(self) -> float:
        if self.is_finished:
            return self.buffer.total_seconds
        block_count = self.buffer.consumed_block_count
        return get_block_end_seconds(block_count) if block_count else 0.0

    @property
    def queued_bytes(self) -> int:
        """The audio that counts towards limits.queued_bytes, in the sender's format."""
        return round(self.buffer.buffered_seconds * self.buffer.audio_format.bytes_per_second)

    @abstractmethod
    def get_status(self, now: float) -> StreamStatus: ...

    def hold(self) -> None:
        self.is_held, self.publish = True, lambda topic, event: self._held_events.append((topic, event))

    def release(self) -> None:
        self.is_held, self.publish = False, self._publish_directly
        for topic, event in self._held_events:
            self.publish(topic, event)
        self._held_events.clear()

    def replace_buffer(self, audio_format: AudioFormat) -> None:
        """Drops the unscored audio. The audio time continues."""
        old_buffer, self.buffer = self.buffer, AudioBuffer(audio_format)
        self.buffer.consumed_block_count = old_buffer.consumed_block_count
        self.buffer.on_consume = old_buffer.on_consume

    def discard_audio(self) -> None:
        """Drops whatever could delay the stream's end."""
        self.replace_buffer(self.buffer.audio_format)
        self.sync_addresses[:0] = [
            *(address for pending in self.pending_verdicts for address in pending.addresses),
            *(address for restart in self.restarts for address in restart.sync_addresses),
        ]
        self.pending_verdicts.clear()
        self.restarts.clear()

    def record_lost_audio(self, reason: str, now: float) -> None:
        self.dropped_count += 1
        if now - self._lost_audio_event_time > LOST_AUDIO_EVENT_INTERVAL_SECONDS:
            self._lost_audio_event_time = now
            self.publish_state("lost_audio", reason)

    def publish_state(self, state: StreamEventState, reason: str, verdict: Verdict | None = None) -> None:
        event = StreamEvent(
            stream=self.name,
            seq=self._state_event_count,
            t=self.scored_seconds,
            state=state,
            reason=reason,
            verdict=verdict,
        )
        self._state_event_count += 1
        self.publish(build_topic("stream", self.name), event)

    def _build_status(
        self, claim: str | None, live_decision: LiveDecision, score: float, speech_seconds: float
    ) -> StreamStatus:
        state = self.liveness.state
        return StreamStatus(
            stream=self.name,
            state="stalled" if state is StreamState.LAGGING else state.name.lower(),
            claim=claim,
            decision=live_decision.decision,
            speaker=live_decision.speaker,
            reason=live_decision.reason,
            score=round(score, 3),
            speech=round(speech_seconds, 2),
            t=self.scored_seconds,
            lag=round(self.buffer.buffered_seconds, 3),
            dropped=self.dropped_count,
            device=self.device,
            trouble=self.liveness.stall_reason,
        )
