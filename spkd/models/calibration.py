"""Calibration: from normalised scores to log-likelihood ratios, and from error rates to thresholds."""

import math

import numpy as np
from msgspec import Struct

from spkd.features.mfcc import BANDS, Band
from spkd.models.calibration_features import CALIBRATION_FEATURES
from spkd.utils.arrays import FloatArray


class Thresholds(Struct, frozen=True):
    false_accept_rates: list[float]  # descending
    accept_scores: list[float]  # for each rate, the score that this fraction of impostors ever reaches
    reject_score: float
    early_margin: float = 3.0  # how much stricter both thresholds are at the start of a turn
    narrowband_offset: float = 0.0  # added to the accept threshold in the narrow band

    def get_accept_threshold(self, false_accept_rate: float) -> float:
        # Below the measured rates, an LLR's own bound applies: one more nat divides the rate by e.
        extrapolation = max(0.0, math.log(self.false_accept_rates[-1] / false_accept_rate))
        log_rates = -np.log(self.false_accept_rates)
        return float(np.interp(-math.log(false_accept_rate), log_rates, self.accept_scores)) + extrapolation


class Calibration(Struct, frozen=True):
    """A band that the calibration's trials did not cover has no weights, and no decision is made in it."""

    weights: dict[str, dict[str, float]]  # by band name, then by feature name. An absent feature weighs 0.
    thresholds: Thresholds
    expects_centered_embeddings: bool = True  # neural ones; format 1 was fitted to their plain cosines

    def covers_band(self, band: Band) -> bool:
        return band.name in self.weights

    def get_weight_vector(self, band: Band) -> FloatArray:
        """Returns (features,), in the order of CALIBRATION_FEATURES."""
        weights = self.weights.get(band.name, {})
        return np.array([weights.get(name, 0.0) for name in CALIBRATION_FEATURES], np.float32)


UNCALIBRATED = Calibration(
    weights={band.name: {"score": 1.0} for band in BANDS},
    thresholds=Thresholds(false_accept_rates=[1.0], accept_scores=[math.inf], reject_score=-math.inf),
)
"""Passes normalised scores through, and never accepts or rejects."""
