"""The Live page's data. Decisions come from `status`, so a missed event cannot leave an accept on display."""

import asyncio
import math
import time
from typing import NamedTuple

from msgspec import Struct

from spkd.bridges.attribution import CHECK_STREAM_PATTERN
from spkd.client import Address, ScoreEvent, StreamEvent
from spkd.client.aio import AsyncClient, AsyncSubscriber
from spkd.enrollment_rules import (
    MIN_ADDED_SPEECH_SECONDS,
    MIN_ENROLLMENT_SPEECH_SECONDS,
    RECOMMENDED_ENROLLMENT_SPEECH_SECONDS,
)
from spkd.protocol import DaemonStatus, StreamStatus
from spkd.results import Alert, Decision, Reason, Verdict

CONSOLE_STREAM_PREFIX = "console-"
MAX_LIVE_STREAM_COUNT, MAX_ENDED_STREAM_COUNT = 48, 6
LEVEL_HOLD_SECONDS, ENDED_HOLD_SECONDS = 0.6, 120.0
MIN_STATUS_INTERVAL_SECONDS, STATUS_INTERVAL_SECONDS_PER_STREAM = 0.1, 0.001
"""The cost of `status` grows with the streams, and must not grow with the browsers."""
IDLE_TIMEOUT_SECONDS = 5.0
"""Without a browser for this long, score events are no longer received."""


class StreamView(Struct, frozen=True, kw_only=True):
    stream: str
    state: str  # as in `status`, or "ended"
    claim: str | None = None
    decision: Decision
    speaker: str | None
    reason: Reason
    score: float
    speech: float  # seconds
    threshold: float | None
    reject_threshold: float | None = None
    level: float | None = None  # dBFS; None without recent speech
    trouble: str | None = None
    alerts: list[Alert]


class SpeechLimits(Struct, frozen=True):
    """Of an enrollment, in seconds."""

    min_new: float = MIN_ENROLLMENT_SPEECH_SECONDS
    min_added: float = MIN_ADDED_SPEECH_SECONDS
    recommended: float = RECOMMENDED_ENROLLMENT_SPEECH_SECONDS


class LiveSnapshot(Struct, frozen=True):
    streams: list[StreamView]
    stream_count: int  # open ones, including those that are not listed
    speaker_count: int
    speech_limits: SpeechLimits = SpeechLimits()


class _Timed[Value](NamedTuple):
    value: Value
    expiry_time: float


class LiveMonitor:
    def __init__(self, address: Address, client: AsyncClient) -> None:
        self._address, self._client = address, client
        self._levels: dict[str, _Timed[float]] = {}
        self._ended_streams: dict[str, _Timed[Verdict]] = {}
        self._status_task: asyncio.Task[DaemonStatus] | None = None
        self._status_expiry_time = self._last_request_time = -math.inf
        self._request_event = asyncio.Event()
        self._speaker_count = 0

    async def receive_events(self) -> None:
        while True:
            await self._request_event.wait()
            with AsyncSubscriber(self._address) as subscriber:
                async for event in subscriber:
                    if (now := time.monotonic()) > self._last_request_time + IDLE_TIMEOUT_SECONDS:
                        break
                    if isinstance(event, ScoreEvent):
                        self._levels[event.stream] = _Timed(event.level, now + LEVEL_HOLD_SECONDS)
                    elif isinstance(event, StreamEvent) and event.state == "ended":
                        self._record_end(event, now)
            self._request_event.clear()

    async def get_snapshot(self) -> LiveSnapshot:
        self._last_request_time = time.monotonic()
        self._request_event.set()
        task = self._status_task
        if task is None or (task.done() and self._last_request_time > self._status_expiry_time):
            task = self._status_task = asyncio.create_task(self._fetch_status())
        status, now = await asyncio.shield(task), time.monotonic()
        streams = [stream for stream in status.streams if not CHECK_STREAM_PATTERN.fullmatch(stream.stream)]
        streams.sort(key=lambda stream: not stream.alerts)
        open_names = {stream.stream for stream in streams}
        views = [self._build_live_view(stream) for stream in streams[:MAX_LIVE_STREAM_COUNT]]
        views += (
            _build_ended_view(name, verdict)
            for name, (verdict, expiry_time) in self._ended_streams.items()
            if name not in open_names and now < expiry_time
        )
        views.sort(key=lambda view: (not view.alerts, view.stream))
        return LiveSnapshot(streams=views, stream_count=len(streams), speaker_count=status.speakers)

    async def _fetch_status(self) -> DaemonStatus:
        status, now = await self._client.status(), time.monotonic()
        interval_seconds = max(
            MIN_STATUS_INTERVAL_SECONDS, len(status.streams) * STATUS_INTERVAL_SECONDS_PER_STREAM
        )
        self._status_expiry_time = now + min(1.0, interval_seconds)
        self._levels = {name: level for name, level in self._levels.items() if now < level.expiry_time}
        if status.speakers < self._speaker_count:
            self._ended_streams.clear()  # they may name the forgotten speaker
        self._speaker_count = status.speakers
        return status

    def _record_end(self, event: StreamEvent, now: float) -> None:
        self._ended_streams.pop(event.stream, None)
        verdict = event.verdict
        if verdict is None or verdict.reason == "enrolled" or event.stream.startswith(CONSOLE_STREAM_PREFIX):
            return
        self._ended_streams[event.stream] = _Timed(verdict, now + ENDED_HOLD_SECONDS)
        if len(self._ended_streams) > MAX_ENDED_STREAM_COUNT:
            del self._ended_streams[next(iter(self._ended_streams))]

    def _build_live_view(self, stream: StreamStatus) -> StreamView:
        level = self._levels.get(stream.stream)
        return StreamView(
            stream=stream.stream,
            state=stream.state,
            claim=stream.claim,
            decision=stream.decision,
            speaker=stream.speaker,
            reason=stream.reason,
            score=stream.score,
            speech=stream.speech,
            threshold=stream.threshold,
            reject_threshold=stream.reject_threshold,
            level=level.value if level else None,
            trouble=stream.trouble,
            alerts=stream.alerts,
        )


def _build_ended_view(name: str, verdict: Verdict) -> StreamView:
    return StreamView(
        stream=name,
        state="ended",
        decision=verdict.decision,
        speaker=verdict.speaker,
        reason=verdict.reason,
        score=verdict.score,
        speech=verdict.speech,
        threshold=verdict.threshold,
        alerts=verdict.alerts,
    )
