"""Online energy-based voice activity detection (VAD), with a two-class model of c0.

Each stream keeps an exponentially decaying histogram of frame energies. In every block, two Gaussians of
equal variance are fitted to it by Otsu's split, which maximises the between-class variance.
"""

from typing import NamedTuple

import numpy as np

from spkd.audio.framing import BLOCK_SECONDS
from spkd.utils.arrays import BoolArray, FloatArray, compute_decayed_sums

MIN_ENERGY_DB, BIN_WIDTH_DB, BIN_COUNT = -186.0, 3.0, 76
HISTOGRAM_TIME_CONSTANT_SECONDS = 5.0
MIN_SNR_DB = 4.0
"""Classes that are closer than this are one stationary sound."""
THRESHOLD_FRACTION = 0.15
"""The threshold's position between the noise class (0) and the speech class (1)."""
MAX_SPEECH_RANGE_DB = 26.0
"""The threshold never lies further than this under the speech class."""
INITIAL_MARGIN_DB, INITIAL_MARGIN_FRAMES = 10.0, 40
"""A stream that starts in speech has no noise class yet, so its threshold starts lower."""

STATE_FIELDS = [("energy_histogram", np.float32, BIN_COUNT)]

_BIN_CENTERS_DB = (np.arange(BIN_COUNT, dtype=np.float32) + 0.5) * BIN_WIDTH_DB + MIN_ENERGY_DB
_CUMSUM_MATRIX = np.triu(np.ones((BIN_COUNT, BIN_COUNT), np.float32))
_CUMSUM_MATRICES = np.stack((_CUMSUM_MATRIX, _BIN_CENTERS_DB[:, None] * _CUMSUM_MATRIX))
"""From a histogram to the frame count and the energy sum up to each bin."""
_BLOCK_DECAY = np.float32(np.exp(-BLOCK_SECONDS / HISTOGRAM_TIME_CONSTANT_SECONDS))


class EnergyVadResult(NamedTuple):
    is_active: BoolArray  # (streams, blocks, frames)
    speech_level_db: FloatArray  # (streams, blocks): the speech class's mean
    snr_db: FloatArray  # (streams, blocks): its distance from the noise class's


def detect_activity(energy_db: FloatArray, is_valid: BoolArray, histogram: FloatArray) -> EnergyVadResult:
    """energy_db, is_valid: (streams, blocks, frames); histogram: (streams, BIN_COUNT), updated in place."""
    stream_count, block_count, _ = energy_db.shape
    shape = stream_count, block_count
    # Digital silence says nothing about the noise level, so it joins neither class.
    is_valid = is_valid & (energy_db > MIN_ENERGY_DB)
    bin_indices = np.minimum((energy_db - MIN_ENERGY_DB) / BIN_WIDTH_DB, BIN_COUNT - 1).astype(np.intp)
    total_bin_count = stream_count * block_count * BIN_COUNT
    first_bins = np.arange(0, total_bin_count, BIN_COUNT)
    bin_indices += first_bins.reshape(*shape, 1)
    block_counts = np.bincount(bin_indices[is_valid], minlength=total_bin_count).reshape(*shape, BIN_COUNT)
    decay = _BLOCK_DECAY ** np.logical_or.reduce(is_valid, axis=2)
    counts = compute_decayed_sums(block_counts, decay, histogram)
    # Decayed counts would otherwise become denormals, which are slow.
    np.multiply(counts[:, -1], counts[:, -1] >= 1e-6, out=histogram)

    # Each of these is (2, streams * blocks, BIN_COUNT): a class's frame count and energy sum, for each split.
    noise = counts.reshape(-1, BIN_COUNT) @ _CUMSUM_MATRICES
    speech = noise[..., -1:] - noise
    noise_counts, speech_counts = noise[0], speech[0]
    speech_means = speech[1] / np.maximum(speech_counts, 1e-3)
    distances = speech_means - noise[1] / np.maximum(noise_counts, 1e-3)
    distances *= np.minimum(noise_counts, speech_counts) > 0.5  # a split needs both classes
    splits = first_bins + (noise_counts * speech_counts * distances**2).argmax(axis=1)
    splits = splits.reshape(shape)
    speech_level_db, snr_db = speech_means.take(splits), distances.take(splits)

    margin_db = INITIAL_MARGIN_DB * np.exp(noise_counts[:, -1] / -INITIAL_MARGIN_FRAMES).reshape(shape)
    threshold_db = speech_level_db - np.minimum(
        (1 - THRESHOLD_FRACTION) * snr_db + margin_db, MAX_SPEECH_RANGE_DB
    )
    threshold_db[snr_db < MIN_SNR_DB] = np.inf
    return EnergyVadResult(is_valid & (energy_db > threshold_db[:, :, None]), speech_level_db, snr_db)
