"""Calibration on synthetic trials, whose true likelihood ratios are known."""

import numpy as np
import pytest

from spkd.audio.format import AudioFormat
from spkd.decision.policy import DecisionPolicy
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.evaluation.runner import score_clip
from spkd.models.calibration import UNCALIBRATED, Calibration
from spkd.models.calibration_features import TrialMeasures, compute_calibration_features
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.models.serialization import decode_calibration, encode_calibration
from spkd.scoring.context import ScoringContext
from spkd.settings import DecisionConfig
from spkd.training.calibration import MEAN_RATE_FACTOR, fit_calibration
from spkd.training.calibration_trials import CalibrationTrials

from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP, load_samples

TRIAL_COUNT, SPEECH_SECONDS = 20_000, 6.0


def generate_trials(seed, is_wideband=True, speaker_count=60):
    """One block for each trial. Scores are N(0, 1) and N(3, 1), so the LLR is 3 * score - 4.5."""
    indices = np.arange(TRIAL_COUNT)
    is_target, seconds = indices % 5 == 0, np.full(TRIAL_COUNT, SPEECH_SECONDS)
    scores = np.random.default_rng(seed).normal(3 * is_target)
    return CalibrationTrials(
        features=compute_calibration_features(TrialMeasures(score=scores, speech_seconds=seconds)),
        is_wideband=np.full(TRIAL_COUNT, is_wideband),
        turn_speech_seconds=seconds,
        effective_speech_seconds=seconds,
        trial_indices=indices,
        is_target=is_target,
        test_speakers=indices // 5 % speaker_count,
    )


def test_scores_become_llrs_and_the_rate_holds_on_new_trials(bundle):
    calibration, trials = fit_calibration([generate_trials(0)], UNCALIBRATED), generate_trials(1)
    scores = trials.features @ calibration.get_weight_vector(bundle.band_models[0].band)
    assert np.polyfit(trials.features[:, 0], scores, 1) == pytest.approx([3, -4.5], rel=0.1)
    policy = DecisionPolicy(calibration.thresholds, DecisionConfig(false_accept_rate=0.05))
    is_accepted = scores > policy.compute_accept_threshold(SPEECH_SECONDS, is_wideband=True)
    assert is_accepted[~trials.is_target].mean() == pytest.approx(0.05 * MEAN_RATE_FACTOR, abs=0.006)


@pytest.mark.parametrize("speaker_count", [12, 60])
def test_repeating_a_calibration_changes_nothing(bundle, speaker_count):
    conditions = [generate_trials(0, speaker_count=speaker_count)]
    first = fit_calibration(conditions, load_calibration(bundle.model_id))
    assert fit_calibration(conditions, decode_calibration(encode_calibration(first))) == first


def test_only_the_bands_with_trials_get_weights():
    wideband, narrowband = generate_trials(0), generate_trials(1, is_wideband=False)
    assert list(fit_calibration([wideband], UNCALIBRATED).weights) == ["wide"]
    assert list(fit_calibration([narrowband], UNCALIBRATED).weights) == ["telephone"]
    assert list(fit_calibration([wideband, narrowband], UNCALIBRATED).weights) == ["wide", "telephone"]


@pytest.mark.parametrize("clip", [TARGET_CLIP, IMPOSTOR_CLIP])
def test_a_band_without_weights_stays_undecided(bundle, clip):
    bundled = load_calibration(bundle.model_id)
    gallery = SpeakerGallery(
        bundle, {"alice": adapt_speaker_model(bundle, [load_samples(ENROLLMENT_CLIP, "float32")])}
    )

    def get_decision(band_name):
        context = ScoringContext(
            bundle, Calibration({band_name: bundled.weights[band_name]}, bundled.thresholds), gallery
        )
        result = score_clip(context, ["alice"], AudioFormat(16000), [load_samples(clip, "int16").tobytes()])
        return result.outcomes[0].verdict.decision

    assert get_decision("wide") != "undecided"
    assert get_decision("telephone") == "undecided"
