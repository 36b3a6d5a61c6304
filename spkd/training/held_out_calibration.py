"""Calibrates a newly trained model on speakers who were held out of its training."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from spkd.audio.augmentation import generate_augmentations
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import UNCALIBRATED, Calibration
from spkd.models.gallery import SpeakerGallery
from spkd.scoring.context import ScoringContext
from spkd.training import recipe
from spkd.training.calibration import (
    MIN_ERROR_COUNT,
    MIN_SPEAKER_COUNT,
    fit_thresholds,
    validate_trial_counts,
)
from spkd.training.calibration_trials import LabeledAudio, record_trials
from spkd.utils.progress import ProgressReporter

MAX_HELD_OUT_COUNT = 60
AUGMENTATION_COUNT = 12
ENROLLMENT_SECONDS, CLIP_SECONDS = 30, 12


def select_held_out_speakers(names: Sequence[str], rate: float, seed: int) -> list[str]:
    """Enough of `names` to measure the false-accept rate `rate`."""
    min_count = max(MIN_SPEAKER_COUNT, int((MIN_ERROR_COUNT / rate / (AUGMENTATION_COUNT + 1)) ** 0.5) + 2)
    if len(names) < min_count + recipe.MIN_SPEAKER_COUNT:
        raise SpkdError(
            f"too little data: {len(names)} speakers, where training takes {recipe.MIN_SPEAKER_COUNT} and "
            f"a false-accept rate of {rate:g} takes {min_count} more; add speakers"
        )
    count = max(min_count, min(MAX_HELD_OUT_COUNT, len(names) // 6))
    return np.random.default_rng(seed).choice(names, count, replace=False).tolist()


def calibrate_on_held_out(
    bundle: ModelBundle,
    paths_by_speaker: Mapping[str, Sequence[Path]],
    reference: Calibration,
    rate: float,
    report_progress: ProgressReporter,
) -> Calibration:
    """Enrolls the first half of each speaker's audio, and tests augmented copies of the second.

    One session on one microphone is an easy test, so the thresholds only get stricter than in `reference`.
    """
    speaker_models, test_waveforms = {}, {}
    for name, paths in paths_by_speaker.items():
        waveform = np.concatenate(list(recipe.load_recordings(paths, 2 * ENROLLMENT_SECONDS)))
        enrollment, test = np.array_split(waveform, 2)
        if (speaker_model := adapt_speaker_model(bundle, [enrollment])).weights:
            speaker_models[name], test_waveforms[name] = (
                speaker_model,
                test[: CLIP_SECONDS * WIDEBAND_SAMPLE_RATE],
            )
    validate_trial_counts([(speaker_models, [*speaker_models] * (AUGMENTATION_COUNT + 1))], rate)

    def generate_clips() -> Iterator[LabeledAudio]:
        rng, audio_format = np.random.default_rng(0), AudioFormat(WIDEBAND_SAMPLE_RATE, "f32le")
        for name, waveform in report_progress(test_waveforms.items(), "Calibrating"):
            for version in (waveform, *generate_augmentations(waveform, True, AUGMENTATION_COUNT, rng)):
                yield LabeledAudio(name, audio_format, version.astype("<f4").tobytes())

    context = ScoringContext(bundle, UNCALIBRATED, SpeakerGallery(bundle, speaker_models))
    fitted, thresholds = (
        fit_thresholds([record_trials(context, generate_clips())], reference),
        reference.thresholds,
    )
    offset = max(0.0, fitted.get_accept_threshold(rate) - thresholds.get_accept_threshold(rate))
    thresholds = replace(
        thresholds,
        accept_scores=[round(score + offset, 3) for score in thresholds.accept_scores],
        reject_score=min(fitted.reject_score, thresholds.reject_score),
    )
    return replace(reference, thresholds=thresholds)
