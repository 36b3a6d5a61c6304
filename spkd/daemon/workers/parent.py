"""The parent process: owns the sockets, supervises the workers, and speaks for all of them."""

import asyncio
import itertools
import logging
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import aclosing

import msgspec
from msgspec.structs import replace

from spkd.daemon.loop import STOP_SIGNALS, wait_for_readable
from spkd.daemon.replies import ReplyAddress
from spkd.daemon.reply_socket import ReplySocket
from spkd.daemon.server import open_metrics_page, report_listening
from spkd.daemon.sockets import MAX_DRAIN_SECONDS, Sockets
from spkd.daemon.stream_finalizer import SHUTDOWN_ERROR
from spkd.daemon.systemd import START_STEP_TIMEOUT_SECONDS, notify_systemd
from spkd.daemon.workers import messages
from spkd.daemon.workers.process import WorkerProcess
from spkd.daemon.workers.router import RequestRouter, get_worker_index
from spkd.daemon.workers.stream_table import StreamTable
from spkd.errors import SpkdError
from spkd.protocol import HEARTBEAT_INTERVAL_SECONDS, DaemonStatus, Heartbeat, build_topic
from spkd.settings import Settings
from spkd.storage.speaker_store import SpeakerStore

log = logging.getLogger(__name__)

READ_INTERVAL_SECONDS = 0.02
"""Between the reads that wake idle workers. A busy worker's pull also reads the socket."""
CHECK_INTERVAL_SECONDS = HEARTBEAT_INTERVAL_SECONDS / 4
FREEZE_TIMEOUT_SECONDS = 5.0
STATUS_TIMEOUT_SECONDS = 1.4
"""A request can wait this long twice. That is under the 3 s for which `spkd status` waits."""
MAX_PENDING_STATUS_COUNT = 10_000
RESTART_INTERVAL_SECONDS = 1.0
WORKER_ERROR = SpkdError("the worker process failed, and is being replaced; start again", "failed")


def serve_with_workers(settings: Settings) -> None:
    """Runs until SIGINT or SIGTERM."""
    SpeakerStore().close()  # creates or upgrades it once, and not in N processes at a time
    with Sockets(settings) as sockets:
        asyncio.run(Parent(settings, sockets).run())


class Parent:
    def __init__(self, settings: Settings, sockets: Sockets) -> None:
        self._settings, self._sockets = settings, sockets
        self._instance, self._start_time = secrets.token_hex(8), time.monotonic()
        self._workers = [WorkerProcess(index) for index in range(settings.workers)]
        self._send_event, self._reply_socket = sockets.create_event_sender(), ReplySocket(sockets.requests)
        self._stream_table = StreamTable(settings.limits, self._send_event)
        self._router = RequestRouter(
            workers=self._workers,
            stream_table=self._stream_table,
            reply_sink=self._reply_socket,
            submit_status_request=self._submit_status_request,
            call_after_refresh=self._call_after_refresh,
        )
        self._task_group = asyncio.TaskGroup()
        self._ready_event, self._stop_event, self._read_event = (asyncio.Event() for _ in range(3))
        self._status_requests = asyncio.Queue[ReplyAddress](MAX_PENDING_STATUS_COUNT)
        self._start_error: SpkdError | None = None
        self._restart_count = self._retired_dropped_count = 0
        self._retired_audio_seconds = 0.0

    async def run(self) -> None:
        for signal_number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signal_number, self._stop_event.set)
        with open_metrics_page(self._settings, self._get_status):
            async with self._task_group as group:
                supervisors = [group.create_task(self._supervise_worker(worker)) for worker in self._workers]
                services = [
                    group.create_task(service())
                    for service in (
                        self._read_continuously,
                        self._check_workers,
                        self._publish_heartbeats,
                        self._answer_status_requests,
                    )
                ]
                await self._stop_event.wait()
                notify_systemd("STOPPING=1")
                for worker in self._workers:
                    worker.send_signal(signal.SIGTERM if worker.is_ready else signal.SIGKILL)
                await asyncio.wait(supervisors)
                for service in services:
                    service.cancel()
        if self._start_error:
            raise self._start_error

    async def _supervise_worker(self, worker: WorkerProcess) -> None:
        while not self._stop_event.is_set():
            start_time = time.monotonic()
            failure = await self._run_worker(worker)
            self._stream_table.end_streams(worker.index)
            worker.discard_queue()
            self._router.fail_requests(worker, SHUTDOWN_ERROR if self._stop_event.is_set() else WORKER_ERROR)
            self._read_event.set()  # a send can consume the socket's edge-triggered read signal
            exit_status = await worker.wait_for_exit()
            if self._stop_event.is_set():
                return
            # `busy` makes a crash at the first start one that systemd retries.
            failure = failure or SpkdError(f"it exited with status {exit_status}", "busy")
            if not self._ready_event.is_set():
                self._start_error = SpkdError(f"worker {worker.index} cannot start: {failure}", failure.code)
                self._stop_event.set()
                return
            log.error("replacing worker %d: %s", worker.index, failure)
            self._retire_counters(worker)
            await asyncio.sleep(start_time + RESTART_INTERVAL_SECONDS - time.monotonic())

    async def _run_worker(self, worker: WorkerProcess) -> SpkdError | None:
        """Returns when its process has closed the socket, with the reason if it gave one."""
        microphones = {
            name: microphone
            for name, microphone in self._settings.microphones.items()
            if get_worker_index(name, len(self._workers)) == worker.index
        }
        for name in microphones.keys() - self._stream_table.rows.keys():
            self._stream_table.add_row(name, worker.index, sender=None)
        setup = messages.Setup(replace(self._settings, microphones=microphones), self._sockets.operator_keys)
        async with aclosing(worker.run_process(setup)) as worker_messages:
            async for message in worker_messages:
                match message:
                    case messages.Pull():
                        is_socket_empty = self._read_requests()
                        total_bytes = sum(other.reserved_bytes for other in self._workers)
                        worker.send_batch(message, is_socket_empty, total_bytes - worker.reserved_bytes)
                    case messages.TickReport():
                        self._apply_report(worker, message)
                    case messages.Ready(status):
                        worker.is_ready, worker.status = True, status
                        if self._stop_event.is_set():
                            worker.send_signal(signal.SIGTERM)
                        elif all(other.status for other in self._workers):
                            self._ready_event.set()
                    case messages.Failure():
                        return SpkdError(message.error_message, message.error_code)
        return None

    def _apply_report(self, worker: WorkerProcess, report: messages.TickReport) -> None:
        worker.record_tick(report)
        self._stream_table.publish_events(worker.index, report.events, worker.is_current)
        if report.replies:
            self._router.send_replies(worker, report.replies)
            self._read_event.set()

    def _withhold_unconfirmed_accepts(self) -> None:
        for worker in self._workers:
            if not worker.is_current:
                self._stream_table.withhold_accepts(worker.index)

    def _retire_counters(self, worker: WorkerProcess) -> None:
        """So that the daemon's counters never decrease."""
        assert worker.status
        self._restart_count += 1
        self._retired_audio_seconds += worker.status.audio
        self._retired_dropped_count += worker.status.dropped
        worker.status = replace(worker.status, audio=0.0, dropped=0)

    def _read_requests(self) -> bool:
        """Returns whether the socket is empty."""
        if self._stop_event.is_set() or any(worker.is_queue_full for worker in self._workers):
            return False
        return self._sockets.read_requests(self._router.route_message, time.monotonic() + MAX_DRAIN_SECONDS)

    async def _read_continuously(self) -> None:
        while True:
            self._read_requests()
            await asyncio.sleep(READ_INTERVAL_SECONDS)
            self._read_event.clear()
            if not self._sockets.has_requests():
                await wait_for_readable(self._sockets.requests.fileno(), self._read_event, deadline=None)

    async def _check_workers(self) -> None:
        # It counts checks and not seconds, so that a suspension of the parent is no worker's fault.
        while True:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            self._read_event.set()
            self._withhold_unconfirmed_accepts()
            for worker in self._workers:
                worker.missed_check_count += 1
                timeout_seconds = FREEZE_TIMEOUT_SECONDS if worker.is_ready else START_STEP_TIMEOUT_SECONDS
                if worker.missed_check_count == round(timeout_seconds / CHECK_INTERVAL_SECONDS):
                    log.error("killing worker %d, which was silent for %g s", worker.index, timeout_seconds)
                    worker.send_signal(signal.SIGKILL)

    async def _publish_heartbeats(self) -> None:
        await self._ready_event.wait()
        report_listening(self._settings)
        for seq in itertools.count():
            now = time.monotonic()
            self._withhold_unconfirmed_accepts()
            heartbeat = Heartbeat(
                instance=self._instance,
                seq=seq,
                uptime=round(now - self._start_time, 3),
                streams=self._stream_table.count_open_streams(),
                overloaded=bool(self._stream_table.overloaded_workers),
                accepted=self._stream_table.accepted_speakers,
            )
            self._send_event(build_topic("heartbeat"), msgspec.json.encode(heartbeat))
            notify_systemd("WATCHDOG=1")
            self._reply_socket.release_sent_replies()
            await asyncio.sleep(now + HEARTBEAT_INTERVAL_SECONDS - time.monotonic())

    def _call_after_refresh(self, callback: Callable[[], None]) -> None:
        """A worker's answer follows its earlier events, so none of those is published after `callback`."""
        answers = [worker.send_query(messages.RefreshQuery()) for worker in self._workers if worker.is_ready]

        async def wait_and_call() -> None:
            await asyncio.gather(*answers)
            callback()
            self._read_event.set()

        self._task_group.create_task(wait_and_call())

    def _submit_status_request(self, address: ReplyAddress) -> None:
        try:
            self._status_requests.put_nowait(address)
        except asyncio.QueueFull:
            message = f"{MAX_PENDING_STATUS_COUNT} status requests are pending; await their replies"
            self._router.replier.send_reply(address, SpkdError(message, "queue_full"))

    async def _answer_status_requests(self) -> None:
        """One query answers all requests that precede it."""
        requests = self._status_requests
        while True:
            addresses = [await requests.get()]
            addresses += [requests.get_nowait() for _ in range(requests.qsize())]
            status = await self._get_status()
            for address in addresses:
                if self._router.replier.check_capacity(address):
                    self._router.replier.send_reply(address, status)
                await asyncio.sleep(0)  # a large status is slow to encode
            self._read_event.set()

    async def _get_status(self) -> DaemonStatus:
        await self._ready_event.wait()
        answers = [worker.send_query(messages.StatusQuery()) for worker in self._workers]
        await asyncio.wait(answers, timeout=STATUS_TIMEOUT_SECONDS)
        current_statuses = [status for answer in answers if answer.done() and (status := answer.result())]
        latest_statuses = [worker.status for worker in self._workers if worker.status]
        self._withhold_unconfirmed_accepts()
        streams = (stream for status in current_statuses for stream in status.streams)
        return replace(
            (current_statuses or latest_statuses)[0],
            instance=self._instance,
            uptime=round(time.monotonic() - self._start_time, 3),
            load=max((status.load for status in current_statuses), default=0.0),
            overloaded=any(status.overloaded for status in current_statuses),
            dropped=self._retired_dropped_count + sum(status.dropped for status in latest_statuses),
            streams=self._stream_table.merge_statuses(streams),
            deriving=max((status.deriving for status in current_statuses), default=0),
            audio=round(self._retired_audio_seconds + sum(status.audio for status in latest_statuses), 3),
            refused=dict(self._router.replier.error_counts),
            store_current=all(status.store_current for status in current_statuses),
            workers=len(current_statuses),
            worker_restarts=self._restart_count,
        )
