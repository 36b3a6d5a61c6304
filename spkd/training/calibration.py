"""Fits a calibration to recorded trials: weights by logistic regression, then the sequential thresholds."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from spkd.decision import policy
from spkd.errors import SpkdError
from spkd.features.mfcc import BANDS, NARROWBAND, WIDEBAND
from spkd.models.calibration import UNCALIBRATED, Calibration, Thresholds
from spkd.models.calibration_features import CALIBRATION_FEATURES
from spkd.settings import DecisionConfig
from spkd.training.calibration_trials import CalibrationTrials
from spkd.training.logistic_regression import fit_logistic_regression
from spkd.utils.arrays import BoolArray, FloatArray

FALSE_ACCEPT_RATES = (0.2, 0.1, 0.05, 0.02, 0.01, 5e-3, 2e-3, 1e-3, 5e-4, 2e-4, 1e-4, 1e-5, 1e-6)
MEAN_RATE_FACTOR, WORST_RATE_FACTOR = 0.62, 3.5
"""The multiples of a stated rate that the conditions may reach. Unseen ones average about 1.5 times more."""
NEURAL_RATE_FACTOR = 0.6
"""A neural model's false accepts gather in a few populations, so an unseen one needs more room."""
TARGET_REJECT_RATE = 0.018
MAX_REJECT_SCORE = -3.0
MIN_ERROR_COUNT = 10
"""A rate is measured only where at least this many errors are expected."""
MIN_SPEAKER_COUNT, MIN_SPEAKER_COUNT_FOR_WEIGHTS = 10, 50
MIN_IMPOSTOR_TRIALS_PER_BAND = 100
TARGET_PRIOR = 0.02
"""Low, so that the weights fit best near the accept threshold."""
L2_PENALTY = 2e-4
MAX_ROWS_PER_CLASS = 4000
"""In each condition. Neighbouring blocks are nearly equal, so a sample loses little."""


def validate_trial_counts(conditions: Sequence[tuple[Collection[str], Sequence[str]]], rate: float) -> None:
    """conditions: the enrolled speakers of each, and the speaker of each of its test clips."""
    clips = [(enrolled, speaker) for enrolled, speakers in conditions for speaker in speakers]
    speaker_count = len({speaker for enrolled, speaker in clips if speaker in enrolled})
    impostor_count = sum(len(enrolled) - (speaker in enrolled) for enrolled, speaker in clips)
    if speaker_count < MIN_SPEAKER_COUNT or impostor_count * rate < MIN_ERROR_COUNT:
        raise SpkdError(
            f"too little data for a false-accept rate of {rate:g}: it needs {MIN_SPEAKER_COUNT} enrolled "
            f"speakers with test clips and {MIN_ERROR_COUNT / rate:.0f} impostor trials, and has "
            f"{speaker_count} and {impostor_count}; add speakers or clips, or ask for a higher rate"
        )


def fit_calibration(
    conditions: Sequence[CalibrationTrials], current: Calibration, is_neural: bool = False
) -> Calibration:
    """With few speakers, the weights of `current` are kept and only the thresholds are fitted."""
    speakers = {speaker for trials in conditions for speaker in trials.test_speakers[trials.is_target]}
    if not any(trials.is_target[trials.trial_indices].any() for trials in conditions):
        raise SpkdError("the test clips have too little speech to calibrate on; add longer ones")
    if len(speakers) >= MIN_SPEAKER_COUNT_FOR_WEIGHTS or current.weights == UNCALIBRATED.weights:
        weights = _fit_weights(conditions)
    else:
        weights = dict.fromkeys(UNCALIBRATED.weights, next(iter(current.weights.values()))) | current.weights
    thresholds = fit_thresholds(conditions, Calibration(weights, current.thresholds), is_neural)

    is_narrowband = np.concatenate([_is_narrowband_trial(trials)[~trials.is_target] for trials in conditions])
    trial_counts = {WIDEBAND.name: int((~is_narrowband).sum()), NARROWBAND.name: int(is_narrowband.sum())}
    min_trial_count = min(MIN_IMPOSTOR_TRIALS_PER_BAND, max(trial_counts.values()))
    return Calibration(
        {name: weights[name] for name in weights if trial_counts[name] >= min_trial_count}, thresholds
    )


def fit_thresholds(
    conditions: Sequence[CalibrationTrials], calibration: Calibration, is_neural: bool = False
) -> Thresholds:
    """Calibrates the whole sequential test, from the most extreme score that each trial ever reaches."""
    early_margin, rate_factor = calibration.thresholds.early_margin, NEURAL_RATE_FACTOR if is_neural else 1
    impostor_peaks, target_troughs = [], []
    for trials in conditions:
        wideband_scores, narrowband_scores = (
            trials.features @ calibration.get_weight_vector(band) for band in BANDS
        )
        scores = np.where(trials.is_wideband, wideband_scores, narrowband_scores)
        offsets = _compute_offsets(policy.compute_accept_offset, trials, early_margin)
        impostor_peaks.append(trials.compute_maxima(scores - offsets)[~trials.is_target])
        margins = _compute_offsets(policy.compute_early_margin, trials, early_margin)
        margins[trials.effective_speech_seconds < policy.MIN_REJECT_SPEECH_SECONDS] = np.inf
        target_troughs.append(trials.compute_maxima(-scores - margins)[trials.is_target])

    impostor_count = sum(map(len, impostor_peaks))
    rates = [rate for rate in FALSE_ACCEPT_RATES if impostor_count * rate >= MIN_ERROR_COUNT]
    # An accepted speaker must be likelier than an impostor, however easy these trials were.
    accept_scores = [
        round(max(policy.ACCEPT_RELEASE_THRESHOLD, _find_threshold(impostor_peaks, rate * rate_factor)), 3)
        for rate in rates
    ]
    reject_score = min(MAX_REJECT_SCORE, -_find_threshold(target_troughs, TARGET_REJECT_RATE))

    # Narrowband trials must keep the default rate by themselves, and not only on average with wideband ones.
    default_rate, narrowband_offset = DecisionConfig().false_accept_rate, 0.0
    narrowband_peaks = np.concatenate(impostor_peaks)[
        np.concatenate([_is_narrowband_trial(trials)[~trials.is_target] for trials in conditions])
    ]
    if len(narrowband_peaks) * default_rate >= MIN_ERROR_COUNT:
        excess = np.quantile(narrowband_peaks, 1 - default_rate) - accept_scores[rates.index(default_rate)]
        narrowband_offset = round(max(0.0, float(excess)), 3)
    if default_rate in rates:
        # The measured tail is thinner than that of unseen conditions, so lower rates, which
        # identification uses, rise at least as fast as an LLR's bound: one nat for each factor of e.
        default_score = accept_scores[rates.index(default_rate)]
        accept_scores = [
            max(score, round(default_score + math.log(default_rate / rate), 3))
            if rate < default_rate
            else score
            for rate, score in zip(rates, accept_scores, strict=True)
        ]
    return Thresholds(
        false_accept_rates=rates,
        accept_scores=np.maximum.accumulate(accept_scores).tolist(),
        reject_score=round(reject_score, 3),
        early_margin=early_margin,
        narrowband_offset=narrowband_offset,
    )


def _fit_weights(conditions: Sequence[CalibrationTrials]) -> dict[str, dict[str, float]]:
    """Conditions weigh equally. The bands share all weights but the bias, as few conditions are 8 kHz."""
    rng = np.random.default_rng(0)
    features, labels, sample_weights = [], [], []
    for trials in conditions:
        for is_target, prior in ((True, TARGET_PRIOR), (False, 1 - TARGET_PRIOR)):
            rows = np.flatnonzero(trials.is_target[trials.trial_indices] == is_target)
            rows = rng.permutation(rows)[:MAX_ROWS_PER_CLASS]
            features.append(np.column_stack((~trials.is_wideband[rows], trials.features[rows])))
            labels.append(np.full(len(rows), is_target))
            sample_weights.append(np.full(len(rows), prior) / len(rows))
    narrowband_bias, *wideband_weights = fit_logistic_regression(
        np.vstack(features), np.concatenate(labels), np.concatenate(sample_weights), L2_PENALTY
    ).tolist()
    weights = dict(zip(CALIBRATION_FEATURES, wideband_weights, strict=True))
    weights["bias"] -= float(np.log(TARGET_PRIOR / (1 - TARGET_PRIOR)))
    band_weights = weights, weights | {"bias": weights["bias"] + narrowband_bias}
    return {
        band.name: {name: round(weight, 4) for name, weight in named_weights.items() if round(weight, 4)}
        for band, named_weights in zip(BANDS, band_weights, strict=True)
    }


def _compute_offsets(
    compute_offset: Callable[[float, float], float], trials: CalibrationTrials, early_margin: float
) -> FloatArray:
    """Returns (rows,): one of the policy's offsets, evaluated once for each distinct duration."""
    durations, inverse = np.unique(trials.turn_speech_seconds.round(2), return_inverse=True)
    return np.array([compute_offset(seconds, early_margin) for seconds in durations.tolist()])[inverse]


def _is_narrowband_trial(trials: CalibrationTrials) -> BoolArray:
    """Returns (trials,). A wideband trial may start in the narrow band, so those that stay there count."""
    return trials.compute_maxima(trials.is_wideband.astype(float)) == 0


def _find_threshold(conditions: Sequence[FloatArray], rate: float) -> float:
    """The lowest value that the conditions' trials exceed at no more than their multiples of `rate`."""
    conditions = [values for values in conditions if len(values)]
    weights = np.concatenate([np.full(len(values), 1 / len(values)) for values in conditions])
    mean_quantile, worst_rate = 1 - MEAN_RATE_FACTOR * rate, WORST_RATE_FACTOR * rate
    pooled = np.quantile(np.concatenate(conditions), mean_quantile, weights=weights, method="inverted_cdf")
    measurable = (values for values in conditions if len(values) * worst_rate >= MIN_ERROR_COUNT)
    return float(max([pooled, *(np.quantile(values, 1 - worst_rate) for values in measurable)]))
