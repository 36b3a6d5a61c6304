"""The daemon's process: connects one core to the sockets, the metrics page and systemd."""

import asyncio
import logging
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from spkd.daemon.core import DaemonCore
from spkd.daemon.loop import CoreLoop, open_core, open_store_watcher, wait_for_readable
from spkd.daemon.reply_socket import ReplySocket
from spkd.daemon.request_handler import RequestHandler
from spkd.daemon.sockets import Sockets
from spkd.daemon.systemd import extend_start_timeout, extend_timeout_on_progress, notify_systemd
from spkd.models.embedding import get_neural_model_path
from spkd.protocol import DaemonStatus
from spkd.settings import Settings
from spkd.utils.descriptors import raise_descriptor_limit
from spkd.utils.progress import ProgressReporter

if TYPE_CHECKING:
    from spkd.daemon.metrics import GetStatus

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Runs until SIGINT or SIGTERM."""
    with open_store_watcher(settings) as store_watcher, Sockets(settings) as sockets:
        reply_socket = ReplySocket(sockets.requests)
        with open_core(settings, store_watcher, sockets.create_publisher(), reply_socket) as core:
            asyncio.run(Server(core, sockets, reply_socket).run())


def prepare_process(settings: Settings, report_progress: ProgressReporter) -> None:
    """Workers inherit the limit and the scheduling policy, and share the downloaded model."""
    raise_descriptor_limit()
    _set_batch_scheduling()
    if settings.neural:
        extend_start_timeout()
        get_neural_model_path(settings.neural, extend_timeout_on_progress(report_progress))


def _set_batch_scheduling() -> None:
    """On a shared core, ZeroMQ's thread would otherwise preempt a batch for every packet and event."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def open_metrics_page(settings: Settings, get_status: GetStatus) -> AbstractContextManager[None]:
    if not settings.metrics:
        return nullcontext()
    from spkd.daemon.metrics import serve_metrics  # loads an HTTP server

    return serve_metrics(settings.metrics, get_status)


def report_listening(settings: Settings) -> None:
    log.info("listening on %s, publishing on %s", settings.request_endpoint, settings.event_endpoint)
    notify_systemd("READY=1")


class Server(CoreLoop):
    def __init__(self, core: DaemonCore, sockets: Sockets, reply_socket: ReplySocket) -> None:
        super().__init__(core)
        self._sockets, self._reply_socket = sockets, reply_socket
        self._request_handler = RequestHandler(core, sockets.operator_keys)
        self._reported_heartbeat_count = 0

    async def run(self) -> None:
        with open_metrics_page(self._core.settings, self._get_status):
            await super().run()

    async def _get_status(self) -> DaemonStatus:
        return self._core.get_status()

    def _report_ready(self) -> None:
        report_listening(self._core.settings)

    def _read_requests(self, deadline: float) -> bool:
        return self._sockets.read_requests(self._request_handler.handle_message, deadline)

    def _report_tick(self, start_time: float) -> None:
        if self._core.heartbeat_count != self._reported_heartbeat_count:
            self._reported_heartbeat_count = self._core.heartbeat_count
            notify_systemd("WATCHDOG=1")
            self._reply_socket.release_sent_replies()

    async def _wait_for_input(self, deadline: float) -> None:
        if not self._sockets.has_requests():
            await wait_for_readable(self._sockets.requests.fileno(), self._wake_event, deadline)

    async def _close_streams(self) -> None:
        notify_systemd("STOPPING=1")
        await super()._close_streams()
