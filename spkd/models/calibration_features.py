"""What a calibrated score is linear in: the normalised scores, and side information on both sides."""

from typing import NamedTuple

import numpy as np

from spkd.utils.arrays import FloatArray

DURATION_HALF_SATURATION_SECONDS = 3.0
REFERENCE_SNR_DB, SNR_SCALE_DB = 24.0, 10.0
CHANNEL_DISTANCE_FLOOR = 0.05
GMM_SCORE_RANGE = (-6.0, 4.0)
"""Bounded, because the GMM's window is longer and may still hold the previous speaker."""

_ZERO = np.zeros((), np.float32)


class TrialMeasures(NamedTuple):
    """The arrays broadcast together. Cosines are in units of `SNormCohort.cosine_std`."""

    score: FloatArray  # ZT-normed, or the neural model's scaled cosine
    speech_seconds: FloatArray = _ZERO
    test_snr_db: FloatArray = _ZERO
    enrollment_snr_db: FloatArray = _ZERO
    cohort_mean: FloatArray = _ZERO  # what T-norm subtracted, in the units of `score`
    cosine: FloatArray = _ZERO  # between the compact embeddings
    test_cohort_score: FloatArray = _ZERO  # the two sides of adaptive S-norm
    enrollment_cohort_score: FloatArray = _ZERO
    enrollment_nearest_cohort_score: FloatArray = _ZERO
    occupancy_divergence: FloatArray = _ZERO  # of the enrollment
    test_log_norm: FloatArray = _ZERO  # of the mean frame embedding
    channel_distance: FloatArray = _ZERO
    gmm_score: FloatArray = _ZERO  # calibrated; an input of the neural check only
    site_reliability: FloatArray = _ZERO
    site_score: FloatArray = _ZERO  # the site cohort's mean `score` on this test
    site_cosine: FloatArray = _ZERO  # its mean cosine with the test
    site_enrollment_cosine: FloatArray = _ZERO  # and with the enrollment
    site_margin: FloatArray = _ZERO  # `score`, less its closest member's; an input of the neural check only


def _compute_named_features(measures: TrialMeasures) -> dict[str, FloatArray]:
    """A low SNR in the test lowers target scores. In the enrollment, it raises those of impostors."""
    score, cosine, reliability = measures.score, measures.cosine, measures.site_reliability
    duration = measures.speech_seconds / (measures.speech_seconds + DURATION_HALF_SATURATION_SECONDS)
    test_snr_deficit, enrollment_snr_deficit = (
        np.clip((REFERENCE_SNR_DB - snr_db) / SNR_SCALE_DB, -1, 1)
        for snr_db in (measures.test_snr_db, measures.enrollment_snr_db)
    )
    return {
        "score": score,
        "score_x_duration": score * duration,
        "duration": duration,
        "enrollment_snr_deficit_x_duration": enrollment_snr_deficit * duration,
        "test_snr_deficit_x_duration": test_snr_deficit * duration,
        "score_x_enrollment_snr_deficit": score * enrollment_snr_deficit,
        "cohort_mean": measures.cohort_mean,
        "cosine": cosine,
        "cosine_x_duration": cosine * duration,
        "cosine_x_test_snr_deficit": cosine * test_snr_deficit,
        "test_cohort_score": measures.test_cohort_score,
        "enrollment_cohort_score": measures.enrollment_cohort_score,
        "enrollment_nearest_cohort_score": measures.enrollment_nearest_cohort_score,
        "occupancy_divergence": measures.occupancy_divergence,
        "test_log_norm": measures.test_log_norm,
        "test_log_norm_x_duration": measures.test_log_norm * duration,
        "log_channel_distance": np.log(measures.channel_distance + CHANNEL_DISTANCE_FLOOR),
        "snr_deficit_difference": abs(test_snr_deficit - enrollment_snr_deficit),
        "gmm_score": np.clip(measures.gmm_score, *GMM_SCORE_RANGE),
        "site_reliability": reliability,
        "score_x_site_reliability": score * reliability,
        # A site that is unlike the test earns no more than one that is unrelated to it.
        "site_score": np.maximum(measures.site_score, 0) * reliability,
        "site_cosine": np.maximum(measures.site_cosine, 0) * reliability,
        "site_enrollment_cosine": np.maximum(measures.site_enrollment_cosine, 0) * reliability,
        "site_margin": measures.site_margin * reliability,
        "bias": _ZERO + 1,
    }


CALIBRATION_FEATURES = tuple(_compute_named_features(TrialMeasures(score=_ZERO)))
"""The order of `compute_calibration_features`. The names are stored keys."""


def compute_calibration_features(measures: TrialMeasures) -> FloatArray:
    """Returns the shape of `measures.score`, plus a feature axis."""
    features = np.empty((*measures.score.shape, len(CALIBRATION_FEATURES)), np.float32)
    for index, values in enumerate(_compute_named_features(measures).values()):
        features[..., index] = values
    return features
