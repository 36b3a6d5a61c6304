"""The life cycle of a telephone call: its request, its stream, and the result that is retained afterwards."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Literal, Protocol

from msgspec import Struct
from msgspec.structs import replace

from spkd.bridges.network import ProtocolError
from spkd.bridges.telephony.audio_buffer import CallAudioBuffer
from spkd.client import AlertEvent, DecisionEvent, Online, Silent, StreamEvent
from spkd.client.aio import AsyncClient, AsyncSubscriber
from spkd.enrollment_rules import (
    MAX_ENROLLMENT_AUDIO_SECONDS,
    RECOMMENDED_ENROLLMENT_SPEECH_SECONDS,
    ExistingPolicy,
)
from spkd.errors import SpkdError
from spkd.protocol import Audio
from spkd.results import Alert, Decision, Verdict

log = logging.getLogger(__name__)

RETENTION_SECONDS = 300.0
"""How long a request waits for its call, and a result for its reader."""
SEND_INTERVAL_SECONDS = 0.1
ENROLLMENT_SYNC_INTERVAL_SECONDS = 1.0
VERDICT_TIMEOUT_SECONDS, ENROLLMENT_TIMEOUT_SECONDS = 5.0, 30.0
"""For the daemon's reply to `end`."""
PASSIVE_ENROLL_TIMEOUT_SECONDS = 0.9 * MAX_ENROLLMENT_AUDIO_SECONDS
_TRANSIENT_ERRORS = frozenset(
    {"no_daemon", "shutdown", "overloaded", "too_many_streams", "queue_full", "stream_taken"}
)
"""A passive call outlasts these. The stream of a bridge that crashed keeps its name for a few seconds."""

type CallState = Literal["waiting", "live", "ended"]


class CallConnection(Protocol):
    """What a transport provides for one call."""

    audio: CallAudioBuffer
    is_finished: bool  # no more audio will arrive
    has_failed: bool  # it finished with an error

    def send_hangup(self) -> None:
        """Returns the call to the PBX."""


@dataclass(frozen=True, kw_only=True)
class CallConfig:
    identify: bool  # whether calls without a request are identified
    passive: bool  # the default: whether a call is followed until it ends, and never returned to the PBX
    watchlist: str | None  # the default
    timeout_seconds: float
    enroll_timeout_seconds: float


@dataclass(frozen=True, kw_only=True)
class CallRequest:
    """The speaker to verify or to enroll on a call."""

    claim: str | None = None
    enroll: str | None = None
    existing: ExistingPolicy = "refuse"
    force: bool = False


class CallResult(Struct, frozen=True, kw_only=True):
    """The field names are public: they are JSON keys and routes of the control API."""

    state: CallState
    claim: str | None
    reason: str  # the daemon's reason or error code, or one of the bridge's
    decision: Decision = "undecided"
    speaker: str | None = None  # the same as `accepted_speaker`
    accepted_speaker: str | None = None
    score: float = 0.0
    speech: float = 0.0  # seconds
    overall_decision: Decision = "undecided"  # on all of the speech so far; it does not expire
    watchlist: str | None = None
    alerts: list[Alert] = []  # each listed speaker's first, over all requests on the call


@dataclass(kw_only=True)
class _Call:
    request: CallRequest | None = None
    connection: CallConnection | None = None
    passive: bool | None = None  # None until a request or the connection decides
    watchlist: str | None = None  # what a request or the connection gave; later requests inherit it
    alerts: dict[str, Alert] = field(default_factory=dict)  # by speaker; shared with its successors
    has_stream: bool = False  # whether any audio was sent to the daemon
    is_decided: bool = False  # whether the daemon has published an accept or a reject
    is_ending: bool = False
    is_released: bool = False  # whether the bridge has stopped reading the connection
    successor: _Call | None = None  # serves a later request on the same passive connection
    latest_decision: DecisionEvent | None = None
    latest_error: SpkdError | None = None  # of its audio, or of a sync that consumed that error
    enrollment_progress: Verdict | None = None  # the reply to the latest sync
    result: asyncio.Future[CallResult] = field(default_factory=asyncio.Future)
    expiry_timer: asyncio.TimerHandle | None = None

    @property
    def is_enrollment(self) -> bool:
        return self.request is not None and self.request.enroll is not None

    @property
    def is_connected(self) -> bool:
        return self.connection is not None and not self.is_released

    def is_fatal(self, error: SpkdError) -> bool:
        """Verification resumes if the daemon recovers in time. An enrollment must not have gaps."""
        is_transient = error.code in _TRANSIENT_ERRORS if self.passive else error.code == "no_daemon"
        return not is_transient or self.is_ending or self.is_enrollment

    def build_result(self, state: CallState, verdict_or_reason: Verdict | str) -> CallResult:
        claim = self.request.claim if self.request else None
        if isinstance(verdict := verdict_or_reason, str):
            return CallResult(state=state, claim=claim, reason=verdict)
        return CallResult(
            state=state,
            claim=claim,
            reason=verdict.reason,
            decision=verdict.decision,
            speaker=verdict.accepted_speaker,
            accepted_speaker=verdict.accepted_speaker,
            score=verdict.score,
            speech=verdict.speech,
            overall_decision=verdict.decision,
        )

    def build_live_result(self, verdict: Verdict, live_speaker: str | None) -> CallResult:
        """A verdict covers the whole stream, so it outlasts an accept that has expired or been withdrawn."""
        result, event = self.build_result("live", verdict), self.latest_decision
        withdrawn_result = replace(result, decision="undecided", speaker=None, accepted_speaker=None)
        if event and event.decision == "reject":
            return replace(withdrawn_result, decision="reject", reason=event.reason, score=event.score)
        if verdict.accepted_speaker in (None, live_speaker):
            return result
        return replace(
            withdrawn_result, reason=event.reason if event and event.decision == "undecided" else "checking"
        )


async def _wait_for_send_time() -> None:
    """All calls send together, so that they share each wake-up of the loop and of ZeroMQ's thread."""
    await asyncio.sleep(SEND_INTERVAL_SECONDS - time.monotonic() % SEND_INTERVAL_SECONDS)


def _record_alerts(call_id: str, call: _Call, alerts: list[Alert]) -> None:
    """Events can be missed, and a verdict covers only its own stream, so both are sources."""
    for alert in alerts:
        if alert.speaker not in call.alerts:
            call.alerts[alert.speaker] = alert
            log.warning("call %s matches a speaker on a watch list, with score %.1f", call_id, alert.score)


class CallRegistry:
    """Calls by their id, which is also their stream's name. `run` must be running for calls to be served."""

    def __init__(self, client: AsyncClient, subscriber: AsyncSubscriber, config: CallConfig) -> None:
        self._client, self._subscriber, self._config = client, subscriber, config
        self._calls: dict[str, _Call] = {}
        self._new_calls = asyncio.Queue[tuple[str, _Call, CallConnection]]()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._process_events())
            while True:
                call_id, call, connection = await self._new_calls.get()
                tasks.create_task(self._serve_connection(call_id, call, connection))

    def register_request(
        self, call_id: str, request: CallRequest, passive: bool | None = None, watchlist: str | None = None
    ) -> None:
        call = self._calls.get(call_id)
        watchlist = watchlist or (call.watchlist if call else None)
        if call is None or not call.is_connected:
            self._schedule_expiry(
                call_id,
                self._replace_call(call_id, _Call(request=request, passive=passive, watchlist=watchlist)),
            )
        elif call.passive:
            # A repeated request must not discard the evidence.
            if (request, watchlist) != (call.request, call.watchlist) or passive is False or call.is_ending:
                successor = _Call(
                    request=request,
                    connection=call.connection,
                    passive=passive is not False,
                    watchlist=watchlist,
                )
                call.successor = self._replace_call(call_id, successor)
        elif call.has_stream or call.is_ending:
            raise SpkdError(
                f"call {call_id} is already being scored; send the request before its audio", "conflict"
            )
        else:
            call.request, call.passive, call.watchlist = request, bool(passive), watchlist

    def register_connection(
        self,
        call_id: str,
        connection: CallConnection,
        claim: str | None = None,
        passive: bool | None = None,
        watchlist: str | None = None,
    ) -> None:
        """claim, passive, watchlist: what the transport itself carries, if anything."""
        previous = self._calls.get(call_id, _Call())
        if previous.is_connected:
            raise ProtocolError(f"call {call_id} is still connected")
        # A retry keeps its claim, or it might be identified among all speakers. It does not enroll again.
        request = None if previous.connection and previous.is_enrollment else previous.request
        registered_passive = previous.passive if claim is None or not previous.connection else None
        if claim is not None:
            if request and request.claim != claim and not previous.connection:
                raise ProtocolError(f"claim {claim!r} conflicts with the request registered for {call_id}")
            request = CallRequest(claim=claim)
        if watchlist and previous.watchlist not in (None, watchlist) and not previous.connection:
            raise ProtocolError(
                f"watchlist {watchlist!r} conflicts with the request registered for {call_id}"
            )
        passive = next(
            value for value in (passive, registered_passive, self._config.passive) if value is not None
        )
        call = self._replace_call(
            call_id,
            _Call(
                request=request,
                connection=connection,
                passive=passive,
                watchlist=watchlist or previous.watchlist,
            ),
        )
        self._new_calls.put_nowait((call_id, call, connection))

    async def get_result(self, call_id: str) -> CallResult:
        if (call := self._calls.get(call_id)) is None:
            raise SpkdError(
                f"there is no call {call_id}, or it ended over {RETENTION_SECONDS:g} s ago", "unknown_call"
            )
        result = await self._get_request_result(call_id, call)
        return replace(result, watchlist=self._get_watchlist(call), alerts=list(call.alerts.values()))

    async def _get_request_result(self, call_id: str, call: _Call) -> CallResult:
        if call.connection is None:
            return call.build_result("waiting", "no_audio")
        if call.connection.is_finished or call.is_ending:
            return await asyncio.shield(call.result)
        verdict = await self._get_live_verdict(call_id, call)
        if isinstance(verdict, str):
            return call.build_result("live", verdict)
        _record_alerts(call_id, call, verdict.alerts)
        return call.build_live_result(verdict, self._subscriber.accepted().get(call_id))

    async def _get_live_verdict(self, call_id: str, call: _Call) -> Verdict | str:
        if not call.has_stream:
            return self._get_unscored_reason(call)
        if call.is_enrollment:
            # A second sync could consume an audio error, which must abort the enrollment.
            return "enrolling" if call.enrollment_progress is None else call.enrollment_progress
        try:
            return await self._client.sync(call_id)
        except SpkdError as error:
            if error.code != "unknown_stream":
                call.latest_error = error
            return (call.latest_error or error).code

    async def _process_events(self) -> None:
        async for event in self._subscriber:
            match event:
                case DecisionEvent() if (call := self._calls.get(event.stream)) and call.has_stream:
                    call.is_decided |= event.decision != "undecided"
                    call.latest_decision = event
                case AlertEvent() if call := self._calls.get(event.stream):
                    _record_alerts(
                        event.stream, call, [Alert(speaker=event.speaker, score=event.score, t=event.t)]
                    )
                case StreamEvent(state="started") if call := self._calls.get(event.stream):
                    call.is_decided, call.latest_decision = False, None
                case Online():
                    log.info("the daemon is up")
                case Silent():
                    log.warning("the daemon is silent, so calls stay undecided")

    def _replace_call(self, call_id: str, call: _Call) -> _Call:
        if previous := self._calls.get(call_id):
            call.alerts = previous.alerts  # a caller must not clear an alert by claiming another account
            if previous.expiry_timer:
                previous.expiry_timer.cancel()
        self._calls[call_id] = call
        return call

    def _schedule_expiry(self, call_id: str, call: _Call) -> None:
        call.expiry_timer = asyncio.get_running_loop().call_later(RETENTION_SECONDS, self._calls.pop, call_id)

    def _should_score(self, call: _Call) -> bool:
        """Without a claim the daemon would accept any enrolled speaker, so the audio is not sent."""
        return call.request is not None or self._config.identify

    def _get_watchlist(self, call: _Call) -> str | None:
        return None if call.is_enrollment else call.watchlist or self._config.watchlist

    def _get_unscored_reason(self, call: _Call) -> str:
        return "no_audio" if self._should_score(call) else "no_claim"

    async def _serve_connection(self, call_id: str, call: _Call, connection: CallConnection) -> None:
        while True:
            call.result.set_result(await self._serve_request(call_id, call, connection))
            while call.passive and not (connection.is_finished or call.successor):
                connection.audio.read(time.monotonic())  # discarded, until another request arrives
                await _wait_for_send_time()
            if call.successor is None:
                break
            call = call.successor
        call.is_released = True
        self._schedule_expiry(call_id, call)
        connection.send_hangup()

    async def _serve_request(self, call_id: str, call: _Call, connection: CallConnection) -> CallResult:
        try:
            with self._client.abort_on_failure(call_id):
                await self._forward_audio(call_id, call, connection)
                return call.build_result("ended", await self._end_stream(call_id, call, connection))
        except SpkdError as error:
            log.warning("call %s has no verdict: %s", call_id, error)
            call.is_ending = True
            return call.build_result("ended", error.code)

    async def _forward_audio(self, call_id: str, call: _Call, connection: CallConnection) -> None:
        """Returns when the caller hangs up, or the request is complete or superseded."""
        start_time = sync_time = time.monotonic()
        header = None
        while not call.is_ending:
            await _wait_for_send_time()
            if call.successor:
                return
            if call.latest_error and call.is_fatal(call.latest_error):
                raise call.latest_error
            now = time.monotonic()
            call.is_ending = connection.is_finished or self._is_complete(call, now - start_time)
            samples = connection.audio.read(now, keep_stale=call.is_enrollment)
            audio_format = connection.audio.audio_format
            if not (samples and audio_format and self._should_score(call)):
                continue
            if header is None:
                request = call.request or CallRequest()
                header = Audio(
                    stream=call_id,
                    rate=audio_format.rate,
                    encoding=audio_format.encoding,
                    channels=audio_format.channels,
                    claim=request.claim,
                    enroll=request.enroll,
                    existing=request.existing,
                    force=request.force,
                    watchlist=self._get_watchlist(call),
                )
            call.has_stream = True
            try:
                await self._client.send(header, samples)
                if call.is_enrollment and now - sync_time > ENROLLMENT_SYNC_INTERVAL_SECONDS:
                    sync_time, call.enrollment_progress = now, await self._client.sync(call_id)
            except SpkdError as error:
                if call.is_fatal(error):
                    raise
                call.latest_error = error

    async def _end_stream(self, call_id: str, call: _Call, connection: CallConnection) -> Verdict | str:
        if not call.has_stream:
            return self._get_unscored_reason(call)
        if call.is_enrollment and connection.has_failed:
            raise SpkdError("the connection failed during the enrollment", "bad_audio")
        if call.is_enrollment and not call.is_ending:
            raise SpkdError("another request replaced the enrollment", "conflict")
        timeout = ENROLLMENT_TIMEOUT_SECONDS if call.is_enrollment else VERDICT_TIMEOUT_SECONDS
        verdict = await self._client.end(call_id, timeout)
        _record_alerts(call_id, call, verdict.alerts)
        return verdict

    def _is_complete(self, call: _Call, elapsed_seconds: float) -> bool:
        config = self._config
        if call.is_enrollment:
            speech_seconds = 0.0 if call.enrollment_progress is None else call.enrollment_progress.speech
            timeout_seconds = (
                PASSIVE_ENROLL_TIMEOUT_SECONDS if call.passive else config.enroll_timeout_seconds
            )
            return (
                speech_seconds >= RECOMMENDED_ENROLLMENT_SPEECH_SECONDS or elapsed_seconds > timeout_seconds
            )
        if call.passive or (call.request is None and config.identify):
            return False
        return call.is_decided or elapsed_seconds > config.timeout_seconds
