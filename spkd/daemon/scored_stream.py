"""A stream that verifies or identifies. It publishes a decision only while that describes the present."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from spkd.audio.buffer import AudioBuffer
from spkd.daemon.liveness import StreamLiveness, StreamState
from spkd.daemon.store_poller import StorePoller
from spkd.daemon.stream import LiveStream, StreamIdentity
from spkd.decision.trial import Trial
from spkd.event_stream import EventStream, LiveDecision, PublishEvent
from spkd.protocol import StreamStatus
from spkd.results import Alert, Reason, merge_alerts
from spkd.scoring.batch_result import BlockResult
from spkd.scoring.context import SearchScope


class StreamEnvironment(NamedTuple):
    """What all scored streams share."""

    publish: PublishEvent
    get_time: Callable[[], float]
    store_poller: StorePoller
    score_every_segment: bool


class ScoredStream(LiveStream, EventStream):
    _withheld_alerts: Sequence[Alert] = ()
    """Those raised while the store was not current, which might name a forgotten speaker."""

    def __init__(
        self,
        identity: StreamIdentity,
        buffer: AudioBuffer,
        liveness: StreamLiveness,
        environment: StreamEnvironment,
        claim: str | None,
    ) -> None:
        LiveStream.__init__(self, identity, buffer, liveness, environment.publish)
        EventStream.__init__(
            self, identity.name, buffer, environment.publish, environment.score_every_segment
        )
        self.live_decision = LiveDecision("undecided", claim, "too_little_speech")
        """As subscribers know it."""
        self._get_time, self._store_poller = environment.get_time, environment.store_poller

    @property
    def claim(self) -> str | None:
        """That of the latest audio, which may not have been scored yet."""
        return self.restarts[-1].claim if self.restarts else self.trial.claim

    @property
    def scope(self) -> SearchScope:
        """Likewise."""
        return self.restarts[-1].scope if self.restarts else self.entry.pool.scope

    @property
    def decided_seconds(self) -> float:
        """How far the decider has come. Under the neural check, that can trail `scored_seconds`."""
        queued_seconds = self.trial.oldest_queued_seconds
        return self.scored_seconds if queued_seconds is None else queued_seconds

    @property
    def has_accept_lapsed(self) -> bool:
        """On the clock, though not yet in audio time."""
        return self.live_decision.reason == "silence" and self.trial.decider.decision == "accept"

    def publish_score(
        self, trial: Trial, block: BlockResult, end_seconds: float, segment_llr: float | None
    ) -> None:
        if self._store_poller.is_current:  # otherwise the event might name a forgotten speaker
            EventStream.publish_score(self, trial, block, end_seconds, segment_llr)

    def add_alert(self, alert: Alert) -> None:
        if self._store_poller.is_current:
            super().add_alert(alert)
        else:
            self._withheld_alerts = merge_alerts(*self._withheld_alerts, alert)

    def release_alerts(self) -> None:
        """Call this when the store is current again."""
        if self._withheld_alerts:
            for alert in self._withheld_alerts:
                self.add_alert(alert)
            self._withheld_alerts = ()

    def remove_alerts(self, speaker: str) -> None:
        super().remove_alerts(speaker)
        if self._withheld_alerts:
            self._withheld_alerts = [alert for alert in self._withheld_alerts if alert.speaker != speaker]
        for _, _, alerts in self.pending_verdicts:
            alerts[:] = [alert for alert in alerts if alert.speaker != speaker]

    def on_decision(self, trial: Trial, audio_seconds: float) -> None:
        self.update_decision(self._get_time(), audio_seconds)

    def update_decision(self, now: float, decided_seconds: float) -> None:
        """Publishes the live decision if it has changed."""
        if withholding_reason := self._get_withholding_reason(now, decided_seconds):
            live_decision = LiveDecision("undecided", self.claim, withholding_reason)
            self.liveness.request_check()
        else:
            live_decision = self.get_decided_state()
        if live_decision != self.live_decision:
            self.live_decision = live_decision
            self.publish_decision(live_decision, decided_seconds)

    def interrupt(self, reason: Reason) -> None:
        """Ends the turn. Only an accept or a reject needs an event to withdraw it."""
        self.trial.interrupt(reason)
        was_decided = self.live_decision.decision != "undecided"
        self.live_decision = LiveDecision("undecided", self.claim, reason)
        if was_decided:
            self.publish_decision(self.live_decision, self.scored_seconds)

    def remove_speaker(self, speaker: str) -> None:
        """Removes a forgotten or untagged speaker from the live decision, and from the verdicts to come."""
        for snapshot, _, _ in self.pending_verdicts:
            snapshot.remove_speaker(speaker)
        if self.trial.remove_speaker(speaker):
            self.on_decision(self.trial, self.decided_seconds)

    def discard_audio(self) -> None:
        super().discard_audio()
        self.interrupt("ended")

    def get_status(self, now: float) -> StreamStatus:
        self.update_decision(now, self.decided_seconds)
        decider = self.trial.decider
        status = self._build_status(self.claim, self.live_decision, decider.score, decider.speech_seconds)
        reject_threshold, threshold = decider.thresholds
        return replace(
            status,
            threshold=round(threshold, 3),
            reject_threshold=round(reject_threshold, 3),
            alerts=list(self.alerts) if self._store_poller.is_current else [],
        )

    def _get_withholding_reason(self, now: float, decided_seconds: float) -> Reason | None:
        decider, liveness = self.trial.decider, self.liveness
        if self.restarts:
            return self.restarts[-1].reason
        if self.trial.is_rescore_pending and liveness.is_audio_stale(decided_seconds, now):
            return "checking"
        if liveness.state is StreamState.LAGGING:
            return "stalled"
        if decider.decision != "accept":
            return None
        is_published = self.live_decision[:2] == ("accept", decider.speaker)
        if not self._store_poller.is_current and (not is_published or self._store_poller.is_overdue(now)):
            return "checking"
        return liveness.check_accept(now, decided_seconds, decider.last_match_seconds, is_published)
