"""The daemon without sockets or an event loop. Its clock and its outputs are parameters.

A tick is `start_tick`, any number of `RequestHandler.handle_message` calls, and `finish_tick`.
"""

import secrets
from collections.abc import Callable

from spkd import __version__
from spkd.daemon.admission import AdmissionControl
from spkd.daemon.enrollment_session import EnrollmentSession
from spkd.daemon.history_recorder import HistoryRecorder
from spkd.daemon.history_writer import HistoryWriter
from spkd.daemon.lifecycle import StreamLifecycle
from spkd.daemon.liveness import CHECK_INTERVAL_SECONDS, STALL_TIMEOUT_SECONDS
from spkd.daemon.load_monitor import LoadMonitor
from spkd.daemon.registry import StreamRegistry
from spkd.daemon.replies import Replier, ReplySink
from spkd.daemon.scheduler import BatchScheduler
from spkd.daemon.scored_stream import ScoredStream, StreamEnvironment
from spkd.daemon.store_watcher import SpeakerStoreWatcher
from spkd.daemon.stream import StreamEnd
from spkd.daemon.stream_finalizer import SHUTDOWN_ERROR, StreamFinalizer
from spkd.daemon.timing import ArrivalWindow
from spkd.engine import Engine
from spkd.event_stream import PublishEvent
from spkd.models.calibration import Calibration
from spkd.protocol import HEARTBEAT_INTERVAL_SECONDS, DaemonStatus, Heartbeat, build_topic
from spkd.scoring.context import ScoringContext
from spkd.settings import Settings

EARLY_CHECK_SECONDS = 0.04
"""A tick this close to the next check runs it, which saves a lone live stream a wake-up for each block."""


class DaemonCore:
    def __init__(
        self,
        *,
        settings: Settings,
        calibration: Calibration,
        store_watcher: SpeakerStoreWatcher,
        history_writer: HistoryWriter,
        publish: PublishEvent,
        reply_sink: ReplySink,
        get_time: Callable[[], float],
    ) -> None:
        self.settings, self.store_watcher, self.publish, self.get_time = (
            settings,
            store_watcher,
            publish,
            get_time,
        )
        now = self._start_time = self._next_check_time = self._next_heartbeat_time = get_time()
        context = ScoringContext(
            bundle=store_watcher.bundle,
            calibration=calibration,
            gallery=store_watcher.cache.gallery,
            cache=store_watcher.cache,
            config=settings,
            embedding_scorer=store_watcher.embedding_scorer,
        )
        engine = Engine(context)
        environment = StreamEnvironment(
            publish=publish,
            get_time=get_time,
            store_poller=store_watcher.poller,
            score_every_segment=settings.score_every_segment,
        )
        self.arrival = ArrivalWindow(now)
        self.replier = Replier(reply_sink)
        self._history = HistoryRecorder(history_writer, engine)
        self.registry = StreamRegistry(engine, environment, self.arrival, self._history)
        self.scheduler = BatchScheduler(engine)
        self.lifecycle = StreamLifecycle(
            engine, self.registry, self.scheduler, store_watcher, self.arrival, self._history
        )
        self._load_monitor = LoadMonitor(now)
        self.admission = AdmissionControl(settings.limits, self.registry, self._load_monitor)
        self._finalizer = StreamFinalizer(
            engine, self.registry, self.scheduler, store_watcher, self.replier, self._history
        )
        self._instance = secrets.token_hex(8)
        self.heartbeat_count = 0

    @property
    def has_backlog(self) -> bool:
        return bool(self.scheduler.ready_streams)

    @property
    def is_polling(self) -> bool:
        """Whether ticks must continue without input, to collect the results of other threads."""
        return bool(
            self._finalizer.waiting_streams
            or self.scheduler.loading_streams
            or self.store_watcher.has_pending_writes
            or self.arrival.is_recovering
        )

    @property
    def next_timer_time(self) -> float:
        if self.registry.streams:
            return min(self._next_check_time, self._next_heartbeat_time)
        return self._next_heartbeat_time

    def start_tick(self) -> None:
        self.arrival.advance(self.get_time())

    def finish_tick(self, is_socket_empty: bool) -> None:
        now, finalizer = self.arrival.now, self._finalizer
        if is_socket_empty:
            self.arrival.record_empty_socket()
        # Before any scoring, so that no event or reply names a speaker who was forgotten before this tick.
        self.store_watcher.collect_writes(self.lifecycle.refresh_speakers)
        self.lifecycle.poll_speakers()
        finalizer.poll_waiting_streams(now)
        scored_streams, caught_up_streams = self.scheduler.score_batch()
        if self.store_watcher.embedding_scorer:
            finalizer.watch_rescoring(scored_streams)
        if caught_up_streams:  # in WAL mode, a commit becomes visible after its last write to a file
            self.lifecycle.refresh_speakers()
        finalizer.finalize_streams(caught_up_streams, now)
        if now >= self._next_check_time - EARLY_CHECK_SECONDS:
            self._check_streams(now)
        if now >= self._next_heartbeat_time:
            self._next_heartbeat_time = max(now, self._next_heartbeat_time + HEARTBEAT_INTERVAL_SECONDS)
            self._publish_heartbeat()
        self._load_monitor.busy_seconds += self.get_time() - now

    def end_open_streams(self) -> None:
        """Starts a shutdown. Streams that their senders have ended still get their verdicts."""
        for stream in self.registry.streams:
            if stream.end:
                continue
            if isinstance(stream, EnrollmentSession):
                self.lifecycle.end_stream(stream, StreamEnd("shutdown", SHUTDOWN_ERROR))
                continue
            if self.store_watcher.embedding_scorer or stream.buffer.buffered_seconds > STALL_TIMEOUT_SECONDS:
                stream.discard_audio()
            self.lifecycle.end_stream(stream, StreamEnd("shutdown"))

    def discard_streams(self) -> None:
        """Gives up on the verdicts that a shutdown is waiting for."""
        for stream in self.registry.streams:
            self.lifecycle.end_stream(stream, StreamEnd("shutdown", SHUTDOWN_ERROR))

    def get_status(self) -> DaemonStatus:
        self.lifecycle.refresh_speakers()
        now, store_watcher, scorer = self.get_time(), self.store_watcher, self.store_watcher.embedding_scorer
        return DaemonStatus(
            version=__version__,
            instance=self._instance,
            uptime=round(now - self._start_time, 3),
            model=store_watcher.bundle.model_id,
            neural=scorer.extractor.model_id if scorer else None,
            false_accept_rate=self.settings.false_accept_rate,
            speakers=len(store_watcher.index.get_names()),
            load=round(self._load_monitor.load, 3),
            overloaded=self._load_monitor.is_overloaded,
            dropped=self.lifecycle.dropped_count,
            streams=[stream.get_status(now) for stream in self.registry.streams_by_name.values()],
            deriving=store_watcher.count_unready_speakers(),
            audio=round(self.scheduler.scored_seconds, 3),
            store_current=not store_watcher.poller.is_overdue(now),
            refused=dict(self.replier.error_counts),
        )

    def _check_streams(self, now: float) -> None:
        self._next_check_time = now + CHECK_INTERVAL_SECONDS
        self.admission.update_reservations(self.scheduler.ready_streams)
        live_count = self.lifecycle.check_timeouts(now)
        self._history.check_streams(now)
        if now - self.arrival.earliest_time > CHECK_INTERVAL_SECONDS:
            live_count = len(self.registry.streams)  # a stalled stream's audio may be in the socket
        self._load_monitor.update(now, self.scheduler.scored_seconds, live_count)

    def _publish_heartbeat(self) -> None:
        now = self.get_time()  # not the tick's: the process may have been suspended since it began
        accepted_speakers = {}
        for stream in self.registry.streams:
            if isinstance(stream, ScoredStream) and stream.live_decision.decision == "accept":
                if now >= stream.liveness.next_check_time:
                    stream.update_decision(now, stream.decided_seconds)
                decision, speaker, *_ = stream.live_decision
                if decision == "accept" and speaker is not None:
                    accepted_speakers[stream.name] = speaker
        heartbeat = Heartbeat(
            instance=self._instance,
            seq=self.heartbeat_count,
            uptime=round(now - self._start_time, 3),
            streams=len(self.registry.streams_by_name),
            overloaded=self._load_monitor.is_overloaded,
            accepted=accepted_speakers,
        )
        self.heartbeat_count += 1
        self.publish(build_topic("heartbeat"), heartbeat)
