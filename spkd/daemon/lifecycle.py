"""What happens to an open stream: audio, gaps, stalls, timeouts, forgotten speakers and its end."""

from spkd.audio.framing import BLOCK_SECONDS
from spkd.daemon.admission import Samples
from spkd.daemon.enrollment_session import EnrollmentSession
from spkd.daemon.history_recorder import HistoryRecorder
from spkd.daemon.liveness import END_TIMEOUT_SECONDS, StreamState, Transition
from spkd.daemon.lru_dict import LruDict
from spkd.daemon.registry import StreamRegistry
from spkd.daemon.replies import Sender
from spkd.daemon.scheduler import BatchScheduler
from spkd.daemon.scored_stream import ScoredStream
from spkd.daemon.store_watcher import SpeakerStoreWatcher
from spkd.daemon.stream import LiveStream, StreamEnd, StreamIdentity
from spkd.daemon.timing import ArrivalWindow, ClockReading, SenderClock
from spkd.engine import Engine
from spkd.errors import SpkdError
from spkd.storage.store_mirror import SpeakerChanges

MAX_SENDER_CLOCK_COUNT = 30_000


class StreamLifecycle:
    def __init__(
        self,
        engine: Engine,
        registry: StreamRegistry,
        scheduler: BatchScheduler,
        store_watcher: SpeakerStoreWatcher,
        arrival: ArrivalWindow,
        history: HistoryRecorder,
    ) -> None:
        self._engine, self._registry, self._scheduler = engine, registry, scheduler
        self._store_watcher, self._arrival, self._history = store_watcher, arrival, history
        self._clock_readings = LruDict[Sender | None, ClockReading](MAX_SENDER_CLOCK_COUNT)
        self.dropped_count = 0

    def record_clock(self, sender: Sender, sender_time: float, now: float) -> None:
        """Dates the audio that `sender` sends next."""
        reading = self._clock_readings.get(sender)
        clock = reading.clock if reading else SenderClock(now)
        self._clock_readings.put(sender, clock.update(sender_time, now))

    def append_audio(self, stream: LiveStream, samples: Samples) -> bool:
        """Returns whether the stream has a block to score."""
        if transition := stream.liveness.record_packet(self._arrival.now):
            self.apply_transition(stream, transition)
        buffer = stream.buffer
        if not buffer.append(samples):
            return False
        end_seconds = buffer.consumed_block_count * BLOCK_SECONDS + buffer.buffered_seconds
        stream.liveness.record_blocks(end_seconds, self._arrival, self._clock_readings.get(stream.sender))
        self._scheduler.ready_streams[stream] = None
        return True

    def record_gap(self, stream: ScoredStream, reason: str) -> None:
        """The lost audio may have held another voice, so the evidence restarts."""
        self.dropped_count += 1
        stream.record_lost_audio(reason, self._arrival.now)
        self._scheduler.restart_evidence(stream, "stalled", stream.claim, self._arrival.now)

    def fail_enrollment(self, identity: StreamIdentity, reason: str, cause: SpkdError) -> None:
        error = SpkdError(
            f"this enrollment failed ({cause}); send end or abort, then start again", cause.code
        )
        self._registry.enrollment_errors.put(identity, error)
        session = self._registry.streams_by_name.get(identity.name)
        if session and session.sender == identity.sender and not session.end:
            self.end_stream(session, StreamEnd(reason, error))

    def end_stream(self, stream: LiveStream, end: StreamEnd) -> None:
        """The stream closes when its audio has been scored, which an error makes unnecessary."""
        stream.end = end
        if end.error:
            stream.discard_audio()
        self._scheduler.schedule(stream)

    def apply_transition(self, stream: LiveStream, transition: Transition) -> None:
        if transition.event_state == "ended":
            self._end_idle_stream(stream, transition.reason)
            return
        if isinstance(stream, ScoredStream) and stream.liveness.state is StreamState.STALLED:
            self._scheduler.restart_evidence(stream, "stalled", stream.claim, self._arrival.now)
        stream.publish_state(transition.event_state, transition.reason)

    def check_timeouts(self, now: float) -> int:
        """Follows a batch, so that only backlogs are scheduled. Returns the number of live streams."""
        live_count, is_store_current = 0, self._store_watcher.poller.is_current
        for stream in self._registry.streams:
            liveness = stream.liveness
            if (now >= liveness.next_check_time or not is_store_current) and not stream.is_held:
                self._check_stream(stream, now)
            live_count += liveness.state is not StreamState.STALLED
        return live_count

    def poll_speakers(self) -> None:
        """`refresh_speakers`, but only if the store's file has changed or a poll is due."""
        if self._store_watcher.poller.is_poll_due(self._arrival.now):
            self.refresh_speakers(require_latest=False)

    def refresh_speakers(self, require_latest: bool = True) -> None:
        """Applies changes in the store to the streams."""
        was_current = self._store_watcher.poller.is_current
        if changes := self._store_watcher.read_changes(self._arrival.now, require_latest):
            self._apply_speaker_changes(changes)
        if self._store_watcher.poller.is_current and not was_current:
            for stream in self._registry.streams:
                if isinstance(stream, ScoredStream):
                    stream.release_alerts()

    def _apply_speaker_changes(self, changes: SpeakerChanges) -> None:
        self._engine.update_speakers(changes.changed_names)
        for stream in self._registry.streams:
            if isinstance(stream, ScoredStream):
                for speaker in changes.removed_names:
                    stream.remove_alerts(speaker)
                    stream.remove_speaker(speaker)
                for tag, speaker in changes.removed_tags:
                    if tag == stream.entry.pool.scope.tag:
                        stream.remove_speaker(speaker)
        self._history.report_store_change(has_removals=bool(changes.removed_names))

    def _check_stream(self, stream: LiveStream, now: float) -> None:
        liveness = stream.liveness
        # A repeated sync does not count, or polling would keep a stream open without any audio.
        is_work_pending = bool(
            stream in self._scheduler.ready_streams
            or stream in self._scheduler.loading_streams
            or stream.end
            or stream.restarts
            or (stream.pending_sync_count and stream.synced_seconds != stream.buffer.total_seconds)
            or (isinstance(stream, ScoredStream) and stream.trial.is_rescore_pending)
        )
        if transition := liveness.update(self._arrival, stream.scored_seconds, is_work_pending):
            self.apply_transition(stream, transition)
        if not isinstance(stream, ScoredStream):
            liveness.discard_history(stream.scored_seconds)
            return
        if not (stream.restarts or (stream.end and stream.end.error)):
            stream.update_decision(now, stream.decided_seconds)
            if stream.has_accept_lapsed and not stream.end:
                self._scheduler.restart_evidence(stream, "silence", stream.claim, now)
        decider = stream.trial.decider
        is_accepted = decider.decision == "accept"
        liveness.discard_history(decider.last_match_seconds if is_accepted else stream.decided_seconds)

    def _end_idle_stream(self, stream: LiveStream, reason: str) -> None:
        if isinstance(stream, EnrollmentSession):
            cause = SpkdError(
                f"stream {stream.name!r} had no audio for {END_TIMEOUT_SECONDS:g} s", "unknown_stream"
            )
            self.fail_enrollment(StreamIdentity(stream.name, stream.sender), reason, cause)
        else:
            self._registry.record_timeout(stream)
            self.end_stream(stream, StreamEnd(reason))
