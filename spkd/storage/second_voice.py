"""Refuses enrollment audio that clearly holds a second speaker.

A cheap clustering proposes two groups of audio, and their calibrated score against each other decides.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from spkd.audio.files import AudioSource
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.diarization.identification import identify_source
from spkd.enrollment.quality import AnalyzedRecording
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import Calibration
from spkd.models.gallery import SpeakerGallery
from spkd.scoring.context import ScoringContext
from spkd.storage.voice_comparison import (
    WAVEFORM_FORMAT,
    build_voice_sample,
    compare_voice_samples,
    select_excerpt,
)
from spkd.utils.arrays import BoolArray, FloatArray, l2_normalize

MIN_SAME_SPEAKER_SCORE = -1.0
"""In nats. benchmarks/enrollment.py measures both error rates."""
SHORT_AUDIO_SECONDS, MIN_SHORT_AUDIO_SCORE = 6.0, -3.0
"""A model from less audio than this scores its own speaker low, so a refusal needs more evidence."""
MIN_GROUP_SPEECH_SECONDS = 2.0
"""Less is too noisy to be a group: of many short recordings, some always resemble the others little."""
MIN_CLUSTER_SCORE, MIN_CLUSTER_SPEECH_SECONDS = -4.0, 4.0
"""The same within one recording. They are stricter, because diarization selects the least similar audio."""


def check_addition(
    bundle: ModelBundle,
    calibration: Calibration,
    name: str,
    stored_waveforms: Sequence[FloatArray],
    new_waveforms: Sequence[FloatArray],
) -> None:
    """The waveforms are (samples,) at 16 kHz."""
    problem = f"the new audio does not match the voice enrolled as {name!r}"
    _check_same_speaker(bundle, calibration, stored_waveforms, new_waveforms, problem)


def check_between_recordings(
    bundle: ModelBundle, calibration: Calibration, recordings: Sequence[AnalyzedRecording]
) -> None:
    """The error numbers `recordings` from 1. Those without speech are ignored."""
    numbered = {number: each for number, each in enumerate(recordings, 1) if each.has_features}
    if len(numbered) < 2 or (is_in_first := _split_recordings(bundle, [*numbered.values()])) is None:
        return
    groups = sorted([*compress(numbered, mask)] for mask in (is_in_first, ~is_in_first))
    first, second = ([numbered[number].waveform for number in group] for group in groups)
    first_numbers, second_numbers = (", ".join(map(str, group)) for group in groups)
    problem = f"the recordings hold two voices: one in number {first_numbers} and one in {second_numbers}"
    _check_same_speaker(bundle, calibration, first, second, problem)


def check_within_recording(bundle: ModelBundle, calibration: Calibration, waveform: FloatArray) -> None:
    """Compares the two voices with the most speech, if diarization finds several in (samples,) at 16 kHz."""
    context = ScoringContext(bundle, calibration, SpeakerGallery(bundle, {}))
    turns = identify_source(context, AudioSource(WAVEFORM_FORMAT, iter([waveform.tobytes()]))).turns
    speech_by_label = Counter[str | None]()
    for turn in turns:
        speech_by_label.update({turn.label: turn.speech})
    labels = [
        label for label, seconds in speech_by_label.most_common(2) if seconds >= MIN_CLUSTER_SPEECH_SECONDS
    ]
    if len(labels) < 2:
        return
    groups = [[turn for turn in turns if turn.label == label] for label in labels]
    first, second = (
        np.concatenate(
            [
                waveform[int(turn.start * WIDEBAND_SAMPLE_RATE) : int(turn.end * WIDEBAND_SAMPLE_RATE)]
                for turn in group
            ]
        )
        for group in groups
    )
    # Alone, a cluster of noise or crosstalk has far less speech than its turns had in context.
    excerpt = np.concatenate(select_excerpt(bundle, [second]))
    if bundle.front_end.extract_utterance_features(excerpt).speech_seconds < MIN_CLUSTER_SPEECH_SECONDS:
        return
    start_times = " and ".join(f"{group[0].start:.1f} s" for group in groups)
    problem = f"the audio holds two voices, which start at {start_times}"
    _check_same_speaker(bundle, calibration, [first], [second], problem, MIN_CLUSTER_SCORE)


def _embed_recording(bundle: ModelBundle, recording: AnalyzedRecording) -> FloatArray:
    """Returns a unit vector in the narrow band, which every recording has."""
    band_model = bundle.band_models[-1]
    sums = [
        band_model.embedder.embed_frames(band_model.ubm.align_frames(utterance.features)).sum(axis=0)
        for utterance in recording.utterances
        if len(utterance.features)
    ]
    return l2_normalize(np.sum(sums, axis=0))


def _split_recordings(bundle: ModelBundle, recordings: Sequence[AnalyzedRecording]) -> BoolArray | None:
    """Cuts the first principal component of the embeddings where the between-group variance is largest.

    Returns (recordings,), or None if no cut leaves both groups MIN_GROUP_SPEECH_SECONDS.
    """
    embeddings = np.array([_embed_recording(bundle, recording) for recording in recordings])
    weights = np.array([recording.speech_seconds for recording in recordings])
    centered = embeddings - np.average(embeddings, axis=0, weights=weights)
    projections = centered @ np.linalg.svd(centered * np.sqrt(weights)[:, None], full_matrices=False).Vh[0]
    order = projections.argsort()
    first_seconds = weights[order].cumsum()[:-1]
    second_seconds = weights.sum() - first_seconds
    variances = (weights * projections)[order].cumsum()[:-1] ** 2 / (first_seconds * second_seconds)
    is_valid = np.minimum(first_seconds, second_seconds) >= MIN_GROUP_SPEECH_SECONDS
    return order.argsort() <= np.where(is_valid, variances, -1).argmax() if is_valid.any() else None


def _check_same_speaker(
    bundle: ModelBundle,
    calibration: Calibration,
    first: Sequence[FloatArray],
    second: Sequence[FloatArray],
    problem: str,
    min_score: float = MIN_SAME_SPEAKER_SCORE,
) -> None:
    first_sample, second_sample = build_voice_sample(bundle, first), build_voice_sample(bundle, second)
    score = compare_voice_samples(bundle, calibration, [first_sample], [second_sample]).item()
    if (
        min(len(first_sample.excerpt), len(second_sample.excerpt))
        < SHORT_AUDIO_SECONDS * WIDEBAND_SAMPLE_RATE
    ):
        min_score = min(min_score, MIN_SHORT_AUDIO_SCORE)
    if score < min_score:
        raise SpkdError(
            f"{problem} (score {score:+.1f}, minimum {min_score:+.1f}); nothing was stored. "
            "If it is all one person, give --force (`force` in a program)",
            "second_voice",
        )
