"""Attributes voice commands to speakers, through the daemon."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import NamedTuple

from spkd.bridges.attribution import generate_check_stream_name, get_first_speaker
from spkd.bridges.wyoming.command import Attribution, VoiceCommand
from spkd.client import Audio, SpkdError, Verdict
from spkd.client.aio import AsyncClient
from spkd.protocol import SyncRequest

log = logging.getLogger(__name__)

VERDICT_TIMEOUT_SECONDS = 5.0
MAX_COMMAND_AGE_SECONDS = 3.0
"""From the end of a command's audio, as if it had arrived in real time, to its verification."""
MQTT_PROPAGATION_SECONDS = 0.15
"""The minimum time from a verdict to its transcript, for the MQTT bridge to deliver the name first."""
MAX_HOLD_SECONDS = 5.0
"""How long a verdict remains the stream's latest while its transcript is pending."""


class _EdgeCheck(NamedTuple):
    """A command's first or last words are scored by themselves."""

    seconds: float
    min_score: float  # nats


# Tuned on read speech. benchmarks/wyoming_block.py measures the pass rates, which depend on the model.
OPENING_CHECKS = (_EdgeCheck(seconds=0.72, min_score=-0.25), _EdgeCheck(seconds=1.5, min_score=-1.5))
CLOSING_CHECK = _EdgeCheck(seconds=1.2, min_score=-0.5)


class CommandVerifier:
    """verify_edges: a turn's score is an average, which hides another voice at its start or end."""

    def __init__(
        self,
        client: AsyncClient,
        stream: str,
        claim: str | None,
        verify_edges: bool,
        timeout: float = VERDICT_TIMEOUT_SECONDS,
    ) -> None:
        self._client, self._stream, self._claim, self._verify_edges = client, stream, claim, verify_edges
        self._timeout = timeout
        self._stream_lock = asyncio.Lock()

    async def verify_command(self, command: VoiceCommand) -> None:
        """Sets `command.attribution`. Each command holds the shared stream until its transcript is sent."""
        await command.audio_stopped.wait()
        async with self._stream_lock:
            try:
                attribution = await self.attribute_command(command)
            except SpkdError as error:
                log.warning("a command is not verified: %s", error)
                attribution = Attribution()
            await asyncio.sleep(MQTT_PROPAGATION_SECONDS)
            command.attribution.set_result(attribution)
            with suppress(TimeoutError):
                await asyncio.wait_for(command.transcript_sent.wait(), MAX_HOLD_SECONDS)

    async def attribute_command(self, command: VoiceCommand) -> Attribution:
        # An abort is published, so it also clears the previous command's speaker in MQTT.
        with self._client.abort_on_failure(self._stream):
            age_seconds = time.monotonic() - command.start_time - command.duration_seconds
            if age_seconds > MAX_COMMAND_AGE_SECONDS:
                raise SpkdError(f"its audio is {age_seconds:.1f} s old, over {MAX_COMMAND_AGE_SECONDS:g} s")
        header = _build_header(self._stream, self._claim, command)
        verdict = await self._client.judge(header, command.slice_samples(), self._timeout)
        speaker = get_first_speaker(verdict)
        if speaker is None or not self._verify_edges:
            return Attribution(speaker=speaker)
        return await self._verify_command_edges(command, verdict, speaker)

    async def _verify_command_edges(
        self, command: VoiceCommand, verdict: Verdict, speaker: str
    ) -> Attribution:
        async def is_match(check: _EdgeCheck, start_seconds: float, end_seconds: float | None) -> bool:
            samples = command.slice_samples(start_seconds, end_seconds)
            edge = await self._score_excerpt(speaker, command, samples)
            return bool(edge.turns) and edge.score > check.min_score

        first_turn, last_turn = verdict.turns[0], verdict.turns[-1]
        for check in OPENING_CHECKS:
            if not await is_match(check, 0.0, first_turn.start + check.seconds):
                return Attribution()
        is_single_speaker = verdict.accepted_speaker and all(
            turn.decision == "accept" for turn in verdict.turns
        )
        if is_single_speaker and not command.is_truncated:
            is_verified = await is_match(CLOSING_CHECK, last_turn.end - CLOSING_CHECK.seconds, None)
            return Attribution(speaker=speaker if is_verified else None)
        # Change detection lags, so the first turn may end with the next speaker's words.
        for end_seconds in (first_turn.end, first_turn.end - CLOSING_CHECK.seconds):
            if await is_match(CLOSING_CHECK, end_seconds - CLOSING_CHECK.seconds, end_seconds):
                return Attribution(speaker=speaker, end_seconds=end_seconds)
        return Attribution()

    async def _score_excerpt(self, claim: str, command: VoiceCommand, samples: bytes) -> Verdict:
        """The stream is aborted, not ended, so that the history does not list it as another command."""
        header = _build_header(generate_check_stream_name(), claim, command)
        with self._client.abort_on_failure(header.stream):
            await self._client.send_recording(header, samples)
            verdict = await self._client.send_request(SyncRequest(header.stream), Verdict, self._timeout)
        await self._client.abort(header.stream)
        return verdict


def _build_header(stream: str, claim: str | None, command: VoiceCommand) -> Audio:
    audio_format = command.audio_format
    return Audio(stream=stream, rate=audio_format.rate, channels=audio_format.channels, claim=claim)
