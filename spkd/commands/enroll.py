import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from spkd.address import Address
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.inputs import AudioInput, iter_sources
from spkd.commands import options, output
from spkd.commands.operator_requests import execute_request
from spkd.enrollment.channels import check_channel_speakers
from spkd.enrollment.quality import remove_duplicates
from spkd.enrollment_rules import ExistingPolicy
from spkd.errors import SpkdError
from spkd.library import Voices
from spkd.models.loading import load_bundle
from spkd.protocol import Audio, CorrectRequest, RecordingsRequest, TagRequest
from spkd.results import Verdict, validate_name, validate_tags
from spkd.storage.enroll import analyze_recording, decode_enrollment_audio, describe_duplicates
from spkd.storage.second_voice import check_between_recordings
from spkd.storage.speaker_store import check_name_available
from spkd.storage.voice_comparison import load_comparison_calibration

REMOTE_ENROLLMENT_TIMEOUT_SECONDS = 120


@click.command()
@click.argument("name", required=False)
@click.argument("paths", metavar="[AUDIO]...", nargs=-1, type=options.FILE)
@click.option(
    "--from",
    "directory",
    type=options.DIRECTORY,
    metavar="DIR",
    help="Enroll every DIR/NAME.* and DIR/NAME/.",
)
@options.microphone
@options.channel
@click.option(
    "--from-history", is_flag=True, help="AUDIO is ids from `spkd history`, whose kept audio is enrolled."
)
@click.option("--add", is_flag=True, help="Add this audio to an enrolled speaker's.")
@click.option("--replace", is_flag=True, help="Replace an enrolled speaker's audio.")
@click.option("--force", is_flag=True, help="Store the audio even if it seems to hold a second voice.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Give the speaker this tag. Repeatable.")
@options.address
def enroll(
    name: str | None,
    paths: tuple[Path, ...],
    directory: Path | None,
    mic: str | None,
    channel: int | None,
    from_history: bool,
    add: bool,
    replace: bool,
    force: bool,
    tags: Sequence[str],
    address: Address,
) -> None:
    """Enroll NAME from AUDIO files or a microphone: locally or, with --requests, at that daemon.

    About 20 seconds of one person's speech is best. It helps to --add audio from other days and devices.
    """
    if add and replace:
        raise click.UsageError("Give --add or --replace, not both.")
    existing: ExistingPolicy = "add" if add else "replace" if replace else "refuse"
    tags = validate_tags(tags)
    if directory:
        if name is not None or mic is not None or from_history:
            raise click.UsageError("--from takes no NAME, AUDIO, --mic or --from-history.")
        if address.requests:
            raise options.build_local_only_error("--from", address.requests)
        from spkd.commands.enroll_directory import (  # loads multiprocessing
            EnrollmentOptions,
            enroll_directory,
        )

        sys.exit(
            enroll_directory(
                directory, EnrollmentOptions(existing=existing, channel=channel, force=force, tags=tags)
            )
        )
    if name is None:
        raise click.UsageError("Give NAME, or --from DIR.")
    if bool(paths) == (mic is not None):
        raise click.UsageError("Give either audio files or --mic.")
    name = validate_name(name, "speaker")

    if from_history:
        if channel:
            raise click.UsageError("--channel does not apply to --from-history, whose audio is mono.")
        _enroll_from_history(address, name, [str(path) for path in paths], existing, force)
        _add_tags(address, name, tags)
        return

    # First, so that nobody records in vain: it also fails if the store or the daemon is unreachable.
    check_name_available(name, _is_enrolled(address, name), existing)
    inputs: Sequence[AudioInput] = paths
    if not paths:
        from spkd.commands.enroll_microphone import record_speech  # loads asyncio

        inputs = [record_speech(mic, channel)]
    file_channel = channel if paths else None  # a microphone's is selected while recording
    if address.requests:
        speech_seconds, warnings = _enroll_remotely(
            address, name, inputs, existing, file_channel, force, tags[0] if tags else None
        )
        _add_tags(address, name, tags[1:])  # an audio header holds one tag
    else:
        voices = Voices(report_progress=output.report_progress)
        speaker, warnings = voices.enroll(
            name,
            *inputs,
            rate=WIDEBAND_SAMPLE_RATE,
            existing=existing,
            channel=file_channel,
            force=force,
            tags=tags,
        )
        speech_seconds = speaker.speech
    output.print_warnings(warnings)
    click.echo(f"Enrolled {name} from {speech_seconds:.1f} s of speech.")


def _is_enrolled(address: Address, name: str) -> bool:
    try:
        execute_request(address, RecordingsRequest(name), object)
    except SpkdError as error:
        if error.code != "unknown_speaker":
            raise
        return False
    return True


def _add_tags(address: Address, name: str, tags: list[str]) -> None:
    if tags:
        execute_request(address, TagRequest(name, add=tags), object)


def _enroll_from_history(
    address: Address, name: str, arguments: Sequence[str], existing: ExistingPolicy, force: bool
) -> None:
    if not (arguments and all(argument.isdecimal() for argument in arguments)):
        raise click.UsageError("--from-history takes record ids, as `spkd history` lists them.")
    request = CorrectRequest(records=[*map(int, arguments)], speaker=name, existing=existing, force=force)
    verdict = execute_request(address, request, Verdict)
    output.print_warnings(verdict.warnings)
    click.echo(f"Enrolled {name} from {verdict.speech:.1f} s of speech.")


def _enroll_remotely(
    address: Address,
    name: str,
    inputs: Sequence[AudioInput],
    existing: ExistingPolicy,
    channel: int | None,
    force: bool,
    tag: str | None,
) -> tuple[float, list[str]]:
    """Returns the speaker's seconds of speech, and warnings."""
    from spkd.client import Client  # loads ZeroMQ

    sources = iter_sources(inputs, WIDEBAND_SAMPLE_RATE, output.print_warning, channel)
    bundle = load_bundle()
    waveforms = decode_enrollment_audio(sources if force else check_channel_speakers(bundle, sources))
    # The daemon receives one recording, so it cannot compare these with each other.
    distinct_waveforms = remove_duplicates(waveforms)
    output.print_warnings(describe_duplicates(len(waveforms) - len(distinct_waveforms)))
    if len(distinct_waveforms) > 1 and not force:
        recordings = [analyze_recording(bundle, waveform) for waveform in distinct_waveforms]
        check_between_recordings(bundle, load_comparison_calibration(bundle), recordings)
    stream = f"enroll-{secrets.token_hex(4)}"
    header = Audio(
        stream,
        rate=WIDEBAND_SAMPLE_RATE,
        encoding="f32le",
        enroll=name,
        existing=existing,
        force=force,
        tag=tag,
    )
    samples = np.concatenate(distinct_waveforms).tobytes()
    with Client(address) as client:
        verdict = client.judge(header, samples, end_timeout=REMOTE_ENROLLMENT_TIMEOUT_SECONDS)
    return verdict.speech, verdict.warnings
