"""Export and import: a zip file of FLAC recordings and a manifest. Import recomputes the speaker models."""

import io
import zlib
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Annotated, NamedTuple
from zipfile import BadZipFile, ZipFile

import msgspec
from msgspec import Meta, Struct

from spkd.audio.files import open_audio
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.pcm import decode_waveform
from spkd.enrollment_rules import MAX_ENROLLMENT_AUDIO_SECONDS, MIN_ENROLLMENT_SPEECH_SECONDS
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.results import validate_name, validate_tags
from spkd.storage.enroll import analyze_recording, build_speaker_record
from spkd.storage.names import normalize_stored_names
from spkd.storage.speaker_store import (
    NOT_ENROLLED,
    DamagedSpeakerError,
    RevisionConflictError,
    SpeakerStore,
    StoredRecording,
    build_unknown_speaker_error,
)
from spkd.utils.arrays import FloatArray
from spkd.utils.files import check_path_unused, open_atomically
from spkd.utils.progress import ProgressReporter, report_no_progress

FORMAT_VERSION = 2
"""Format 1 has no tags."""
MANIFEST_NAME = "speakers.json"
MAX_MEMBER_BYTES = 1 << 27
"""Twice the longest enrollment, uncompressed."""
MAX_RECORDING_SECONDS = MAX_ENROLLMENT_AUDIO_SECONDS + 1


class TransferResult(NamedTuple):
    names: list[str]
    warnings: list[str]


# The field names of these structs are the manifest's keys.
class _RecordingEntry(Struct):
    file: str
    speech: Annotated[float, Meta(gt=0, le=MAX_ENROLLMENT_AUDIO_SECONDS)]  # seconds


class _SpeakerEntry(Struct):
    name: str
    enrolled: datetime
    recordings: Annotated[list[_RecordingEntry], Meta(min_length=1)]
    tags: list[str] = []


class _ManifestHeader(Struct):
    format: int


class _Manifest(_ManifestHeader):
    speakers: Annotated[list[_SpeakerEntry], Meta(min_length=1)]


def export_speakers(
    store: SpeakerStore,
    path: Path,
    names: Collection[str],
    report_progress: ProgressReporter = report_no_progress,
) -> TransferResult:
    """Without `names`, exports everyone, and skips damaged speakers with a warning."""
    check_path_unused(path)
    selected_names = list(dict.fromkeys(validate_name(name, "speaker") for name in names))
    entries, warnings = [], []
    with open_atomically(path) as file, ZipFile(file, "w") as archive:
        for number, name in enumerate(
            report_progress(selected_names or store.get_versions(), "Exporting"), 1
        ):
            try:
                # The directory is a number, because a speaker's name need not be a safe file name.
                entries.append(_write_speaker(archive, str(number), store, name))
            except DamagedSpeakerError as error:
                if selected_names:
                    raise
                warnings.append(f"{name!r} was not exported: {error}")
        if not entries:
            raise SpkdError("; ".join(warnings) or "nobody is enrolled, so there is nothing to export")
        manifest = _Manifest(format=FORMAT_VERSION, speakers=entries)
        archive.writestr(MANIFEST_NAME, msgspec.json.format(msgspec.json.encode(manifest)))
    return TransferResult([entry.name for entry in entries], warnings)


def import_speakers(
    store: SpeakerStore,
    bundle: ModelBundle,
    path: Path,
    names: Collection[str],
    replace: bool,
    report_progress: ProgressReporter = report_no_progress,
) -> TransferResult:
    """Without `names`, imports everyone in the file. Either all are enrolled, or nothing changes."""
    try:
        with ZipFile(path) as archive:
            entries, warnings = _read_manifest(archive, names)
            revisions = {name: store.get_revision(name) for name in entries}
            enrolled_names = [name for name, revision in revisions.items() if revision != NOT_ENROLLED]
            if enrolled_names and not replace:
                raise SpkdError(
                    f"{enrolled_names[0]!r} is already enrolled; give --replace, or name the others", "exists"
                )
            records = []
            for name, entry in report_progress(entries.items(), "Adapting speaker models"):
                waveforms = _decode_recordings(archive, name, entry)
                warnings += _describe_missing_speech(bundle, name, waveforms)
                record = build_speaker_record(bundle, name, waveforms, [], revisions[name])
                records.append(record._replace(enrolled=entry.enrolled, tags=entry.tags))
            # The audio is read again during the write, so that only one speaker's is in memory.
            store.put_speakers(
                record._replace(recordings=_read_recordings(archive, entries[record.name]))
                for record in records
            )
    except (BadZipFile, KeyError, ValueError, OverflowError, EOFError, RuntimeError, zlib.error) as error:
        raise SpkdError(f"cannot import {path} ({error}); give a whole file from `spkd export`") from None
    except RevisionConflictError:
        raise SpkdError("another program changed these speakers during the import; import again") from None
    return TransferResult(list(entries), warnings)


def _write_speaker(archive: ZipFile, directory: str, store: SpeakerStore, name: str) -> _SpeakerEntry:
    speaker, (_, recordings) = store.get_speaker(name), store.get_recordings(name)
    if speaker is None or not recordings:
        raise build_unknown_speaker_error(name)
    entry = _SpeakerEntry(
        name=name, enrolled=datetime.fromisoformat(speaker.enrolled), recordings=[], tags=speaker.tags
    )
    for number, recording in enumerate(recordings, 1):
        archive.writestr(member_name := f"{directory}/{number}.flac", recording.flac)
        entry.recordings.append(_RecordingEntry(file=member_name, speech=recording.speech_seconds))
    return entry


def _read_manifest(archive: ZipFile, names: Collection[str]) -> tuple[dict[str, _SpeakerEntry], list[str]]:
    """Returns the selected entries by normalised name, and warnings."""
    data = _read_member(archive, MANIFEST_NAME)
    if (version := msgspec.json.decode(data, type=_ManifestHeader).format) > FORMAT_VERSION:
        raise SpkdError(f"{archive.filename} is from a newer release (format {version}); upgrade spkd")
    all_entries = msgspec.json.decode(data, type=_Manifest).speakers
    for entry in all_entries:
        entry.tags = validate_tags(entry.tags)
    new_names, warnings = normalize_stored_names([entry.name for entry in all_entries])
    if len(new_names) < len(all_entries):
        raise ValueError("it lists a name twice")
    entries = {validate_name(new_names[entry.name], "speaker"): entry for entry in all_entries}
    selected_names = [validate_name(name, "speaker") for name in names] or list(entries)
    if missing_names := [name for name in selected_names if name not in entries]:
        raise SpkdError(
            f"{archive.filename} does not hold {missing_names[0]!r}; choose from {', '.join(entries)}"
        )
    return {name: entries[name] for name in selected_names}, warnings


def _decode_recordings(archive: ZipFile, name: str, entry: _SpeakerEntry) -> list[FloatArray]:
    """Returns each as (samples,) at 16 kHz, and caps the speech that `entry` states at its duration.

    Only what no export can contain is refused. Enrollment's limits differ between releases and VAD models.
    """
    if len({recording.file for recording in entry.recordings}) < len(entry.recordings):
        raise ValueError(f"it lists a recording of {name!r} twice")
    waveforms = []
    for recording in entry.recordings:
        with open_audio(io.BytesIO(_read_member(archive, recording.file)), recording.file) as source:
            waveform = decode_waveform(source.format, source.chunks, MAX_RECORDING_SECONDS)
        if (audio_seconds := len(waveform) / WIDEBAND_SAMPLE_RATE) > MAX_RECORDING_SECONDS:
            raise ValueError(f"{recording.file} of {name!r} is longer than {MAX_RECORDING_SECONDS} s")
        if not waveform.any():
            raise ValueError(f"{recording.file} of {name!r} is empty or digital silence")
        recording.speech = min(recording.speech, audio_seconds)
        waveforms.append(waveform)
    return waveforms


def _describe_missing_speech(bundle: ModelBundle, name: str, waveforms: list[FloatArray]) -> list[str]:
    """Returns one warning, or none."""
    speech_seconds = 0.0
    for waveform in waveforms:
        speech_seconds += analyze_recording(bundle, waveform).speech_seconds
        if speech_seconds >= MIN_ENROLLMENT_SPEECH_SECONDS:
            return []
    return [f"{name!r} has only {speech_seconds:.1f} s of speech; give more with `spkd enroll --add`"]


def _read_recordings(archive: ZipFile, entry: _SpeakerEntry) -> list[StoredRecording]:
    return [
        StoredRecording(flac=_read_member(archive, recording.file), speech_seconds=recording.speech)
        for recording in entry.recordings
    ]


def _read_member(archive: ZipFile, member_name: str) -> bytes:
    if (size := archive.getinfo(member_name).file_size) > MAX_MEMBER_BYTES:
        raise ValueError(f"{member_name} has {size} bytes, and the limit is {MAX_MEMBER_BYTES}")
    return archive.read(member_name)
