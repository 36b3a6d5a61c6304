"""A stream that reports its scores and decisions as the protocol's events."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from spkd.audio.buffer import AudioBuffer
from spkd.decision.trial import Trial
from spkd.engine import Stream
from spkd.protocol import AlertEvent, DecisionEvent, Event, ScoreEvent, build_topic
from spkd.results import Alert, Decision, Reason
from spkd.scoring.batch_result import BatchResult, BlockResult
from spkd.utils.arrays import FloatArray

type PublishEvent = Callable[[bytes, Event], None]
"""Receives a topic and its event."""


class LiveDecision(NamedTuple):
    decision: Decision
    speaker: str | None
    reason: Reason
    label: str | None = None


class EventStream(Stream):
    """For a stream that is opened with one claim, or with [None]."""

    _alert_event_count = 0

    def __init__(
        self, name: str, buffer: AudioBuffer, publish: PublishEvent, score_every_segment: bool = False
    ) -> None:
        super().__init__(buffer)
        self.name, self.publish, self.observes_batches = name, publish, score_every_segment
        self._score_topic = build_topic("score", name)
        self._score_event_count = self._decision_event_count = 0
        self._scored_frame_count = self._gated_frame_count = 0
        self._block_segments: deque[list[tuple[float, bool]]]  # each segment's LLR, and whether it was gated

    @property
    def trial(self) -> Trial:
        return self.trials[0]

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        row = stream_index * batch.trials_per_stream
        blocks = zip(batch.frame_llrs[row].tolist(), batch.is_dropped[row].tolist(), strict=True)
        self._block_segments = deque(list(zip(llrs, flags, strict=True)) for llrs, flags in blocks)

    def on_block(self, trial: Trial, block: BlockResult, end_seconds: float) -> None:
        if self.observes_batches:
            for segment_llr, is_gated in self._block_segments.popleft()[: block.scored_frame_count]:
                self._scored_frame_count += 1
                self._gated_frame_count += is_gated
                self.publish_score(trial, block, end_seconds, segment_llr)
        else:
            self._scored_frame_count += block.scored_frame_count
            self._gated_frame_count += block.gated_frame_count
            if block.speech_seconds:
                self.publish_score(trial, block, end_seconds, None)

    def on_decision(self, trial: Trial, audio_seconds: float) -> None:
        self.publish_decision(self.get_decided_state(), audio_seconds)

    def on_alert(self, alert: Alert) -> None:
        event = AlertEvent(
            stream=self.name, seq=self._alert_event_count, t=alert.t, speaker=alert.speaker, score=alert.score
        )
        self._alert_event_count += 1
        self.publish(build_topic("alert", self.name), event)

    def get_decided_state(self) -> LiveDecision:
        decider = self.trial.decider
        return LiveDecision(decider.decision, decider.speaker, decider.reason, decider.label)

    def publish_score(
        self, trial: Trial, block: BlockResult, end_seconds: float, segment_llr: float | None
    ) -> None:
        decider = trial.gmm_decider
        # This runs for every block, and floor division rounds in a third of the time that round() takes.
        event = ScoreEvent(
            stream=self.name,
            seq=self._score_event_count,
            t=end_seconds,
            speaker=block.top_speaker and decider.top_speaker,
            llr=(decider.mean_llr * 1e4 + 0.5) // 1 / 1e4,
            score=(decider.score * 1e3 + 0.5) // 1 / 1e3,
            speech=(decider.speech_seconds * 100 + 0.5) // 1 / 100,
            speech_needed=(decider.needed_speech_seconds * 100 + 0.5) // 1 / 100,
            scored=self._scored_frame_count,
            gated=self._gated_frame_count,
            level=block.peak_db // 1,
            segment_llr=segment_llr,
        )
        self._score_event_count += 1
        self.publish(self._score_topic, event)

    def publish_decision(self, live_decision: LiveDecision, audio_seconds: float) -> None:
        event = DecisionEvent(
            stream=self.name,
            seq=self._decision_event_count,
            t=audio_seconds,
            decision=live_decision.decision,
            speaker=live_decision.speaker,
            score=round(self.trial.decider.score, 3),
            reason=live_decision.reason,
            label=live_decision.label,
            model=self.trial.decider.model_kind,
        )
        self._decision_event_count += 1
        self.publish(build_topic("decision", self.name), event)
