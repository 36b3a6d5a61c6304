"""Completes what waits for a stream's audio to be scored: restarts, `sync` requests and its end."""

from collections.abc import Iterable, Sequence
from functools import partial

from spkd.daemon.enrollment_session import EnrollmentSession
from spkd.daemon.history_recorder import HistoryRecorder
from spkd.daemon.registry import StreamRegistry
from spkd.daemon.replies import Replier, ReplyAddress
from spkd.daemon.scheduler import BatchScheduler
from spkd.daemon.scored_stream import ScoredStream
from spkd.daemon.store_watcher import SpeakerStoreWatcher
from spkd.daemon.stream import LiveStream, PendingVerdict
from spkd.decision.trial import Trial
from spkd.engine import Engine
from spkd.errors import SpkdError
from spkd.results import Alert, Verdict

SHUTDOWN_ERROR = SpkdError("the daemon is stopping; send the audio again after it restarts", "shutdown")


class StreamFinalizer:
    def __init__(
        self,
        engine: Engine,
        registry: StreamRegistry,
        scheduler: BatchScheduler,
        store_watcher: SpeakerStoreWatcher,
        replier: Replier,
        history: HistoryRecorder,
    ) -> None:
        self._engine, self._registry, self._scheduler = engine, registry, scheduler
        self._store_watcher, self._replier, self._history = store_watcher, replier, history
        self.waiting_streams: dict[ScoredStream, None] = {}
        """Those that wait for rescoring, or for the store to be readable. They are polled in every tick."""

    def watch_rescoring(self, streams: Iterable[LiveStream]) -> None:
        for stream in streams:
            if isinstance(stream, ScoredStream) and stream.trial.is_rescore_pending:
                self.waiting_streams[stream] = None

    def poll_waiting_streams(self, now: float) -> None:
        streams, self.waiting_streams = self.waiting_streams, {}
        for stream in streams:
            if rescorer := stream.trial.rescorer:
                for audio_seconds in rescorer.process_pending():
                    stream.on_decision(stream.trial, audio_seconds)
            self._answer_pending_verdicts(stream, now)
            if stream.trial.is_rescore_pending or stream.pending_verdicts:
                self.waiting_streams[stream] = None
                stream.liveness.request_check()
            elif stream.sync_addresses or stream.end:
                self._scheduler.schedule(stream)
            if stream.restarts:
                self._scheduler.apply_restart(stream)
                self.waiting_streams[stream] = None

    def finalize_streams(self, streams: list[LiveStream], now: float) -> None:
        """streams: those scored up to their next restart, or else up to their last complete block."""
        streams = self._scheduler.defer_loading_streams(streams)
        self._engine.run_searches(_select_finishing(streams))
        streams = self._scheduler.defer_loading_streams(streams)  # a search may have started a load
        self._engine.finish_streams(_select_finishing(streams))
        syncing_streams = []
        for stream in streams:
            if isinstance(stream, EnrollmentSession):
                self._finalize_enrollment(stream)
            elif isinstance(stream, ScoredStream):
                if stream.restarts:
                    self._scheduler.apply_restart(stream)
                    self.waiting_streams[stream] = None
                elif stream.trial.is_rescore_pending or stream.pending_verdicts:
                    self.waiting_streams[stream] = None
                elif stream.end:
                    self._finalize_scored_stream(stream, now)
                else:
                    syncing_streams.append(stream)
        snapshots = self._engine.compute_partial_results(syncing_streams)
        for stream, snapshot in zip(syncing_streams, snapshots, strict=True):
            stream.pending_verdicts.append(
                PendingVerdict(snapshot.trials[0], stream.sync_addresses, list(snapshot.alerts))
            )
            stream.sync_addresses = []
            self._answer_pending_verdicts(stream, now)
            if stream.pending_verdicts:
                self.waiting_streams[stream] = None

    def _answer_pending_verdicts(self, stream: ScoredStream, now: float) -> None:
        while stream.pending_verdicts:
            snapshot, addresses, alerts = stream.pending_verdicts[0]
            if snapshot.rescorer:
                list(snapshot.rescorer.process_pending())
            if (
                snapshot.is_rescore_pending
                or (verdict := self._build_verdict(stream, snapshot, now, alerts)) is None
            ):
                return
            del stream.pending_verdicts[0]
            self._answer_syncs(stream, addresses, verdict)

    def _build_verdict(
        self, stream: ScoredStream, trial: Trial, now: float, later_alerts: Sequence[Alert] = ()
    ) -> Verdict | None:
        """Returns None while it is worth waiting to learn whether a speaker has been forgotten."""
        if self._store_watcher.poller.is_current:
            return stream.attach_alerts(trial.decider.build_verdict(), later_alerts)
        if not self._store_watcher.poller.is_overdue(now):
            return None
        return Verdict(
            decision="undecided",
            speaker=trial.claim,
            score=0.0,
            llr=0.0,
            speech=round(trial.decider.speech_seconds, 2),
            reason="checking",
            model=trial.decider.model_kind,
            warnings=["the speaker store may have changed, and cannot be read"],
        )

    def _finalize_scored_stream(self, stream: ScoredStream, now: float) -> None:
        assert stream.end
        if (result := stream.end.error or self._build_verdict(stream, stream.trial, now)) is None:
            self.waiting_streams[stream] = None
            return
        self._answer_syncs(
            stream, stream.sync_addresses, SHUTDOWN_ERROR if stream.end.reason == "shutdown" else result
        )
        stream.interrupt("ended")
        self._history.close_stream(stream, result if isinstance(result, Verdict) else None)
        self._report_end(stream, result)
        self._close_stream(stream)

    def _finalize_enrollment(self, session: EnrollmentSession) -> None:
        error = session.end.error if session.end else None
        self._answer_syncs(session, session.sync_addresses, error or session.build_progress_verdict())
        session.sync_addresses = []
        if session.end is None:
            return
        if error:
            self._report_end(session, error)
        else:
            self._store_watcher.submit_write(
                partial(
                    session.store_enrollment, self._engine.context.bundle, self._store_watcher.administrator
                ),
                partial(self._report_end, session),
            )
        self._close_stream(session)

    def _close_stream(self, stream: LiveStream) -> None:
        self.waiting_streams.pop(stream, None)  # type: ignore[call-overload]
        self._scheduler.remove_stream(stream)
        self._registry.close_stream(stream)
        if stream.successor:
            stream.successor.release()
            self._scheduler.schedule(stream.successor)

    def _answer_syncs(
        self, stream: LiveStream, addresses: list[ReplyAddress], result: Verdict | SpkdError
    ) -> None:
        if addresses:
            stream.pending_sync_count -= len(addresses)
            stream.synced_seconds = stream.buffer.total_seconds
        for address in addresses:
            if isinstance(result, SpkdError):
                self._replier.send_reply(address, result)
            else:
                self._replier.answer_query(address, lambda: result)

    def _report_end(self, stream: LiveStream, result: Verdict | SpkdError) -> None:
        assert stream.end
        if isinstance(result, SpkdError):
            stream.publish_state("ended", stream.end.reason if stream.end.error else result.code)
        else:
            stream.publish_state("ended", stream.end.reason, result)
        for address in stream.end_addresses:
            self._replier.send_reply(address, None if address.op == "abort" else result)


def _select_finishing(streams: list[LiveStream]) -> list[LiveStream]:
    return [stream for stream in streams if stream.end and not (stream.end.error or stream.restarts)]
