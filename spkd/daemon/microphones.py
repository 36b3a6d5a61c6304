"""Feeds one microphone's stream, and reopens the device after a fault."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack

from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.microphone import MicrophoneError, MicrophoneSource, listen
from spkd.daemon.core import DaemonCore
from spkd.results import normalize_speaker_name
from spkd.settings import MicrophoneSettings

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (0.5, 1.0, 2.0, 2.0, 2.0, 5.0)
MUTE_TIMEOUT_SECONDS = 1.3
LEAD_IN_SECONDS = 0.01
"""A packet is as long as a block, which also reads a few milliseconds of the next. With this much audio
before the first packet, each packet completes a block, and no audio waits for the packet after it."""


class MicrophoneCapture:
    def __init__(
        self, name: str, settings: MicrophoneSettings, core: DaemonCore, wake_loop: Callable[[], None]
    ) -> None:
        self._device, self._core, self._wake_loop = settings.device, core, wake_loop
        claim = settings.claim and normalize_speaker_name(settings.claim)
        self._stream = core.registry.open_microphone_stream(name, AudioFormat(WIDEBAND_SAMPLE_RATE), claim)
        self._failure_count = 0

    async def run(self) -> None:
        while True:
            # The fault is reported before the child is reaped, which a stuck driver can delay.
            async with AsyncExitStack() as child:
                try:
                    await self._capture_audio(await child.enter_async_context(listen(self._device)))
                except MicrophoneError as error:
                    if error.fault == self._stream.liveness.stall_reason:  # repeated, for new subscribers
                        self._stream.publish_state("stalled", error.fault)
                    self._report_fault(error.fault, str(error))
            await asyncio.sleep(RETRY_DELAYS_SECONDS[min(self._failure_count, len(RETRY_DELAYS_SECONDS) - 1)])
            self._failure_count += 1

    async def _capture_audio(self, source: MicrophoneSource) -> None:
        device, audio_format, packets = source
        core, stream, frame_size = self._core, self._stream, audio_format.bytes_per_pcm_frame
        self._start_device(device, audio_format)
        last_sound_time = core.get_time()
        async for samples, has_overflowed in packets:
            core.arrival.advance(now := core.get_time())
            self._failure_count = 0
            if has_overflowed:
                core.lifecycle.record_gap(stream, "overflow")
            # A muted input holds one value, which need not be zero.
            if samples[frame_size:] != samples[:-frame_size]:
                last_sound_time = now
            elif now - last_sound_time > MUTE_TIMEOUT_SECONDS:
                self._report_fault(
                    "muted", f"{device!r} gives digital silence; is it muted, or the wrong device?"
                )
                continue
            if not stream.buffer.buffered_seconds:
                samples = samples[:frame_size] * round(LEAD_IN_SECONDS * audio_format.rate) + samples
            if core.lifecycle.append_audio(stream, samples):
                self._wake_loop()

    def _start_device(self, device: str, audio_format: AudioFormat) -> None:
        stream = self._stream
        log.info("microphone %r is %r at %d Hz", stream.name, device, audio_format.rate)
        if audio_format != stream.buffer.audio_format:
            stream.replace_buffer(audio_format)
        stream.device = device
        if transition := stream.liveness.start():
            self._core.lifecycle.apply_transition(stream, transition)

    def _report_fault(self, fault: str, message: str) -> None:
        stream = self._stream
        if fault != stream.liveness.stall_reason:
            log.warning("microphone %r: %s", stream.name, message)
            self._core.lifecycle.apply_transition(stream, stream.liveness.stall(fault))
