"""The enrollment transaction: checks the audio, adapts a speaker model, and stores both."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spkd.audio.augmentation import split_waveform
from spkd.audio.files import AudioSource, encode_flac
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.pcm import decode_waveform
from spkd.enrollment import quality
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.enrollment.quality import AnalyzedRecording
from spkd.enrollment_rules import (
    MAX_ENROLLMENT_AUDIO_SECONDS,
    MIN_ADDED_SPEECH_SECONDS,
    MIN_ENROLLMENT_SPEECH_SECONDS,
    RECOMMENDED_ENROLLMENT_SPEECH_SECONDS,
    ExistingPolicy,
    check_enrollment_duration,
    validate_existing_policy,
)
from spkd.errors import SpkdError
from spkd.features.mfcc import NARROWBAND, WIDEBAND
from spkd.models.bundle import ModelBundle
from spkd.models.serialization import encode_speaker_model
from spkd.models.speaker_model import SpeakerModel
from spkd.results import Speaker, Verdict, validate_name, validate_tags
from spkd.storage import second_voice
from spkd.storage.change_feed import encode_search_data
from spkd.storage.duplicate_speakers import find_duplicate_speakers
from spkd.storage.model_cache import decode_recordings
from spkd.storage.speaker_store import (
    NOT_ENROLLED,
    RevisionConflictError,
    SpeakerRecord,
    SpeakerStore,
    StoredRecording,
    build_unknown_speaker_error,
    check_name_available,
)
from spkd.storage.voice_comparison import load_comparison_calibration
from spkd.utils.arrays import FloatArray
from spkd.utils.progress import ProgressReporter, report_no_progress

NORMALIZED_PEAK = 32000
"""Of stored int16 samples, so that a very quiet recording loses nothing to quantisation."""


class EnrollmentResult(NamedTuple):
    speaker: Speaker
    warnings: list[str]

    def build_verdict(self) -> Verdict:
        """The daemon's reply to a stored enrollment."""
        return Verdict(
            decision="undecided",
            speaker=self.speaker.name,
            score=0.0,
            llr=0.0,
            speech=self.speaker.speech,
            reason="enrolled",
            warnings=self.warnings,
        )


def enroll_speaker(
    store: SpeakerStore,
    bundle: ModelBundle,
    name: str,
    waveforms: Sequence[FloatArray],
    existing: ExistingPolicy,
    report_progress: ProgressReporter = report_no_progress,
    min_added_speech_seconds: float = MIN_ADDED_SPEECH_SECONDS,
    force: bool = False,
    tags: Iterable[str] = (),
) -> EnrollmentResult:
    """waveforms: each (samples,) at 16 kHz. Either the enrollment is stored, or nothing changes.

    force: skips the check for a second voice. tags: added to those that the speaker has.
    """
    name, tags = validate_name(name, "speaker"), validate_tags(tags)
    validate_existing_policy(existing)
    normalized_waveforms = [_normalize_peak(waveform) for waveform in waveforms]
    while True:
        with suppress(RevisionConflictError):
            warnings = _store_enrollment(
                store,
                bundle,
                name,
                normalized_waveforms,
                existing,
                report_progress,
                min_added_speech_seconds,
                force,
                tags,
            )
            break
    if (speaker := store.get_speaker(name)) is None:  # forgotten by another process meanwhile
        raise build_unknown_speaker_error(name)
    if speaker.speech < RECOMMENDED_ENROLLMENT_SPEECH_SECONDS / 2:
        warnings.append(
            f"verdicts are more accurate from {RECOMMENDED_ENROLLMENT_SPEECH_SECONDS:g} s of speech; "
            "give more with --add"
        )
    return EnrollmentResult(speaker, warnings)


def decode_enrollment_audio(sources: Iterable[AudioSource]) -> list[FloatArray]:
    """Returns each as (samples,) at 16 kHz. Stops reading, and raises, at the duration limit."""
    waveforms, total_seconds = [], 0.0
    for source in sources:
        max_seconds = MAX_ENROLLMENT_AUDIO_SECONDS + 1 - total_seconds
        waveforms.append(decode_waveform(source.format, source.chunks, max_seconds))
        total_seconds += len(waveforms[-1]) / WIDEBAND_SAMPLE_RATE
        check_enrollment_duration(total_seconds)
    return waveforms


def encode_recording(waveform: FloatArray) -> bytes:
    """Returns the FLAC that enrolling `waveform`, (samples,) at 16 kHz, stores."""
    return encode_flac(_convert_to_int16(_normalize_peak(waveform)))


def compute_recording_id(waveform: FloatArray) -> str:
    return StoredRecording(encode_recording(waveform), speech_seconds=0.0).id


def analyze_recording(bundle: ModelBundle, waveform: FloatArray) -> AnalyzedRecording:
    utterances = [*map(bundle.front_end.extract_utterance_features, split_waveform(waveform))]
    return AnalyzedRecording(waveform, utterances)


def analyze_recordings(
    bundle: ModelBundle, waveforms: Iterable[FloatArray], min_speech_seconds: float
) -> list[AnalyzedRecording]:
    """Raises if together they have too little speech."""
    recordings = [analyze_recording(bundle, waveform) for waveform in waveforms]
    utterances = [utterance for recording in recordings for utterance in recording.utterances]
    quality.check_speech_duration(utterances, min_speech_seconds)
    return recordings


def build_speaker_record(
    bundle: ModelBundle,
    name: str,
    waveforms: Sequence[FloatArray],
    recordings: Sequence[StoredRecording],
    expected_revision: int,
    require_in_domain: bool = False,
) -> SpeakerRecord:
    """waveforms: all of the speaker's audio, for adaptation. recordings: those to be written."""
    speaker_model = adapt_speaker_model(bundle, waveforms)
    if require_in_domain and not speaker_model.is_in_domain:
        raise SpkdError(
            "the audio is unlike any speech that the model was trained on; check that its sample rate is "
            "stated correctly, and that it is not heavily distorted",
            "bad_audio",
        )
    return encode_speaker_record(bundle, name, speaker_model, recordings, expected_revision)


def encode_speaker_record(
    bundle: ModelBundle,
    name: str,
    speaker_model: SpeakerModel,
    recordings: Sequence[StoredRecording],
    expected_revision: int,
) -> SpeakerRecord:
    return SpeakerRecord(
        name=name,
        recordings=recordings,
        band=(WIDEBAND if WIDEBAND.name in speaker_model.weights else NARROWBAND).name,
        model_data={bundle.model_id: encode_speaker_model(speaker_model)},
        search_data={bundle.model_id: encode_search_data(bundle, speaker_model)},
        expected_revision=expected_revision,
    )


def describe_duplicates(duplicate_count: int) -> list[str]:
    """Returns one warning, or none."""
    subject = "1 recording repeats" if duplicate_count == 1 else f"{duplicate_count} recordings repeat"
    return [f"{subject} earlier audio, which counts only once"] if duplicate_count else []


def _store_enrollment(
    store: SpeakerStore,
    bundle: ModelBundle,
    name: str,
    waveforms: Sequence[FloatArray],
    existing: ExistingPolicy,
    report_progress: ProgressReporter,
    min_added_speech_seconds: float,
    force: bool,
    tags: Sequence[str],
) -> list[str]:
    """One attempt, which raises RevisionConflictError if another writer is first. Returns warnings."""
    # Only an addition reads the stored audio, so that a damaged speaker can be replaced.
    revision, stored = store.get_recordings(name) if existing == "add" else (store.get_revision(name), [])
    check_name_available(name, revision != NOT_ENROLLED, existing)
    stored_waveforms = decode_recordings(stored)
    new_waveforms = quality.remove_duplicates(waveforms, stored_waveforms)
    check_enrollment_duration(sum(map(len, stored_waveforms + new_waveforms)) / WIDEBAND_SAMPLE_RATE)
    warnings = describe_duplicates(len(waveforms) - len(new_waveforms))
    if stored and waveforms and not new_waveforms:
        if tags:
            store.update_tags(name, tags)
        return warnings  # so that an addition can be retried safely
    try:
        min_speech_seconds = min_added_speech_seconds if stored else MIN_ENROLLMENT_SPEECH_SECONDS
        tracked_waveforms = report_progress(new_waveforms, "Detecting speech")
        all_recordings = analyze_recordings(bundle, tracked_waveforms, min_speech_seconds)
    except SpkdError as error:
        raise SpkdError("; ".join([*warnings, str(error)]), error.code) from None
    recordings = [recording for recording in all_recordings if recording.speech_seconds]
    speech_waveforms = [recording.waveform for recording in recordings]
    record = build_speaker_record(
        bundle,
        name,
        waveforms=stored_waveforms + speech_waveforms,
        recordings=[
            StoredRecording(encode_flac(_convert_to_int16(recording.waveform)), recording.speech_seconds)
            for recording in recordings
        ],
        expected_revision=revision,
        require_in_domain=True,
    )._replace(tags=tags)
    calibration = load_comparison_calibration(bundle)
    if not force:
        second_voice.check_between_recordings(bundle, calibration, all_recordings)
        for waveform in speech_waveforms:
            second_voice.check_within_recording(bundle, calibration, waveform)
        if stored:
            second_voice.check_addition(bundle, calibration, name, stored_waveforms, speech_waveforms)
    warnings += _find_quality_problems(bundle, recordings)
    if stored:
        store.update_recordings(record)
    else:
        store.put_speakers([record])
    return warnings + [
        f"this voice matches {other_name!r}, so identification may give either name; "
        "if they are one person, forget one name and --add its audio to the other"
        for other_name in find_duplicate_speakers(store, bundle, calibration, name, speech_waveforms)
    ]


def _find_quality_problems(bundle: ModelBundle, recordings: Sequence[AnalyzedRecording]) -> list[str]:
    problems = []
    if any(quality.is_clipped(recording.waveform) for recording in recordings):
        problems.append("the audio is clipped; lower the recording level and enroll again with --replace")
    if any(recording.has_two_speakers(bundle) for recording in recordings):
        problems.append("the audio seems to hold two voices; if it does, enroll one alone with --replace")
    return problems


def _normalize_peak(waveform: FloatArray) -> FloatArray:
    """Removes DC and quantises to 16 bits, so that the model is adapted from exactly what is stored."""
    centered = waveform - waveform.sum(dtype=np.float64) / max(1, len(waveform))
    samples = np.round(centered * (NORMALIZED_PEAK / np.abs(centered).max(initial=1e-7)))
    return (samples / 32768).astype(np.float32)


def _convert_to_int16(waveform: FloatArray) -> NDArray[np.int16]:
    return (waveform * 32768).astype(np.int16)
