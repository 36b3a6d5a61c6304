"""`spkd enroll --mic`: records until there is enough speech."""

import asyncio
import signal
import sys

import click

from spkd.audio.microphone import MicrophoneError, listen
from spkd.commands import output
from spkd.enrollment_rules import (
    MAX_ENROLLMENT_AUDIO_SECONDS,
    MIN_ENROLLMENT_SPEECH_SECONDS,
    RECOMMENDED_ENROLLMENT_SPEECH_SECONDS,
)
from spkd.errors import SpkdError
from spkd.models.loading import load_bundle
from spkd.storage.enrollment_recorder import EnrollmentProgress, EnrollmentRecorder
from spkd.utils.arrays import FloatArray

NO_SPEECH_TIMEOUT_SECONDS = 12
LOG_INTERVAL_SPEECH_SECONDS = 4


def record_speech(device: str | None, channel: int | None) -> FloatArray:
    """Returns (samples,) at 16 kHz, once there is enough speech, a long silence, or Ctrl-C."""
    return asyncio.run(_record_speech(device, channel))


async def _record_speech(device: str | None, channel: int | None) -> FloatArray:
    interrupted, bundle = asyncio.Event(), load_bundle()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupted.set)
    async with listen(device) as (device_name, audio_format, packets):
        click.echo(f"Listening to {device_name}. Talk as you usually do; Ctrl-C stops early.", err=True)
        recorder = EnrollmentRecorder(bundle, audio_format.select_channel(channel))
        progress, warnings = recorder.progress, []
        try:
            async for data, _ in packets:
                recorder.append_audio(data)
                _print_progress(progress, progress := recorder.progress)
                if interrupted.is_set() or _is_recording_complete(progress):
                    break
        except MicrophoneError as error:
            if progress.speech < MIN_ENROLLMENT_SPEECH_SECONDS:
                raise
            warnings.append(f"{error}; enrolling the audio so far")
        finally:
            if sys.stderr.isatty():
                click.echo(err=True)  # ends the progress bar's line
    output.print_warnings(warnings)
    if not progress.speech:
        raise SpkdError(f"no speech from {device_name!r}; unmute it, or choose another from `spkd devices`")
    return recorder.get_waveform()


def _is_recording_complete(progress: EnrollmentProgress) -> bool:
    return (
        not progress.speech_needed
        or progress.silence > NO_SPEECH_TIMEOUT_SECONDS
        or progress.audio > MAX_ENROLLMENT_AUDIO_SECONDS - 1
    )


def _print_progress(previous: EnrollmentProgress, progress: EnrollmentProgress) -> None:
    line = f"{progress.speech:4.1f} s of speech recorded, {progress.speech_needed:4.1f} s still needed"
    if sys.stderr.isatty():
        bar = ("#" * int(progress.speech)).ljust(int(RECOMMENDED_ENROLLMENT_SPEECH_SECONDS), "-")
        click.echo(f"\r[{bar}] {line}", nl=False, err=True)
    elif progress.speech // LOG_INTERVAL_SPEECH_SECONDS > previous.speech // LOG_INTERVAL_SPEECH_SECONDS:
        click.echo(line, err=True)
