"""Builds a core and paces its ticks, in a single-process daemon or in a worker."""

import asyncio
import gc
import logging
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spkd.daemon.background_scorer import BackgroundEmbeddingScorer
from spkd.daemon.core import DaemonCore
from spkd.daemon.history_writer import HistoryWriter
from spkd.daemon.microphones import MicrophoneCapture
from spkd.daemon.replies import ReplySink
from spkd.daemon.sockets import MAX_DRAIN_SECONDS
from spkd.daemon.store_watcher import SpeakerStoreWatcher
from spkd.event_stream import PublishEvent
from spkd.models.loading import load_bundle, load_calibration
from spkd.settings import Settings
from spkd.storage.model_cache import create_embedding_scorer
from spkd.utils.progress import report_no_progress

log = logging.getLogger(__name__)

TICK_SECONDS = 0.03
"""Between batches. A batch has a fixed cost, so longer ticks use less CPU and add latency."""
HIGH_LOAD_STREAM_COUNT, HIGH_LOAD_LATENCY_SECONDS = 30, 0.071
"""With more streams than this, ticks lengthen until waiting and scoring take that long together."""
SHUTDOWN_TIMEOUT_SECONDS = 5.0
"""For the verdicts of streams that their senders have ended."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def open_store_watcher(settings: Settings) -> SpeakerStoreWatcher:
    bundle = load_bundle()
    scorer = create_embedding_scorer(settings.neural, bundle, None, report_no_progress)
    return SpeakerStoreWatcher(
        bundle, BackgroundEmbeddingScorer(scorer, settings.neural_threads) if scorer else None
    )


@contextmanager
def open_core(
    settings: Settings, store_watcher: SpeakerStoreWatcher, publish: PublishEvent, reply_sink: ReplySink
) -> Iterator[DaemonCore]:
    with HistoryWriter(settings.history) as history_writer:
        core = DaemonCore(
            settings=settings,
            calibration=load_calibration(store_watcher.bundle.model_id),
            store_watcher=store_watcher,
            history_writer=history_writer,
            publish=publish,
            reply_sink=reply_sink,
            get_time=time.monotonic,
        )
        gc.freeze()
        yield core


async def wait_for_readable(descriptor: int, wake_event: asyncio.Event, deadline: float | None) -> None:
    """Also returns when `wake_event` is set, or at `deadline`."""
    loop = asyncio.get_running_loop()
    loop.add_reader(descriptor, wake_event.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await wake_event.wait()
    finally:
        loop.remove_reader(descriptor)


class CoreLoop(ABC):
    def __init__(self, core: DaemonCore) -> None:
        self._core = core
        self._wake_event = asyncio.Event()
        self._is_stopping = False

    async def run(self) -> None:
        """Runs until SIGINT or SIGTERM."""
        core = self._core
        for signal_number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signal_number, self._request_stop)
        captures = []
        for name, microphone in core.settings.microphones.items():
            if microphone.claim is not None and microphone.claim not in core.store_watcher.index.get_names():
                log.warning("microphone %r claims %r, who is not enrolled yet", name, microphone.claim)
            captures.append(MicrophoneCapture(name, microphone, core, self._wake_event.set))
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(capture.run()) for capture in captures]
                self._report_ready()
                await self._run_ticks()
                for task in tasks:
                    task.cancel()
        finally:
            await self._close_streams()

    @abstractmethod
    def _report_ready(self) -> None: ...

    @abstractmethod
    def _read_requests(self, deadline: float) -> bool:
        """Returns whether no request is left to read."""

    @abstractmethod
    def _report_tick(self, start_time: float) -> None: ...

    @abstractmethod
    async def _wait_for_input(self, deadline: float) -> None: ...

    def _request_stop(self) -> None:
        self._is_stopping = True
        self._wake_event.set()

    async def _run_ticks(self) -> None:
        core, mean_batch_seconds, had_backlog = self._core, 0.0, False
        while not self._is_stopping:
            start_time = time.monotonic()
            self._wake_event.clear()
            core.start_tick()
            is_socket_empty = self._read_requests(deadline=start_time + MAX_DRAIN_SECONDS)
            batch_start_time = time.monotonic()
            core.finish_tick(is_socket_empty)
            self._report_tick(start_time)
            if core.has_backlog or not is_socket_empty:
                had_backlog = core.has_backlog
                await asyncio.sleep(0)
                continue
            mean_batch_seconds += (time.monotonic() - batch_start_time - mean_batch_seconds) / 4
            tick_seconds = TICK_SECONDS
            if had_backlog:  # its sender has waited for a reply, and will send more at once
                tick_seconds, had_backlog = 0.0, False
            elif len(core.registry.streams) > HIGH_LOAD_STREAM_COUNT:
                tick_seconds = max(TICK_SECONDS, HIGH_LOAD_LATENCY_SECONDS - mean_batch_seconds)
            # In this order an idle loop wakes once for each tick, and not twice.
            if not (core.is_polling or self._wake_event.is_set()):
                await self._wait_for_input(deadline=core.next_timer_time)
            await asyncio.sleep(start_time + tick_seconds - time.monotonic())

    async def _close_streams(self) -> None:
        core, deadline = self._core, time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        core.end_open_streams()
        while core.registry.streams or core.store_watcher.has_pending_writes:
            if (start_time := time.monotonic()) > deadline:
                core.discard_streams()
            core.start_tick()
            core.finish_tick(is_socket_empty=True)
            self._report_tick(start_time)
            await asyncio.sleep(0 if core.has_backlog or not core.is_polling else TICK_SECONDS)
