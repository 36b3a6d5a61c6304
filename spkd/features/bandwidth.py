"""Detects whether speech is wideband or narrowband, whatever its sample rate.

Upsampled telephone audio is rarely empty above 4 kHz. But hiss is stationary, quantisation noise follows the
level of the voice band, and a poor resampler's images follow their mirror across 4 kHz. Only wideband speech
leaves a residual variance there once those are regressed out.
"""

import numpy as np

from spkd.audio.framing import HOP_SECONDS
from spkd.features.mfcc import SUBBAND_ENERGY_COLUMNS
from spkd.utils.arrays import BoolArray, FloatArray, update_decayed_sums

TIME_CONSTANT_SECONDS = 10.0
PRIOR_FRAME_COUNT = 10
"""The prior is this many narrowband frames, so an uncertain estimate resolves to narrowband."""
MIN_RESIDUAL_STD_DB = 2.2
MAX_ROLLOFF_DB = (58.0, 28.0)
"""From the voice band to the upper sub-band, and from there to the top one. More means a low-pass filter."""

_CONSTANT, _VOICE, _MIRROR, _UPPER, _TOP = range(_TERM_COUNT := 5)
STATE_FIELDS = [("subband_moments", np.float32, _TERM_COUNT**2)]


def _design_rolloff_matrix() -> FloatArray:
    """Returns (terms, 2), from the terms' sums to each rolloff's excess over its maximum."""
    matrix = np.zeros((_TERM_COUNT, 2), np.float32)
    matrix[_CONSTANT] = np.negative(MAX_ROLLOFF_DB)
    matrix[[_VOICE, _UPPER], [0, 1]], matrix[[_UPPER, _TOP], [0, 1]] = 1, -1
    return matrix


_ROLLOFF_MATRIX = _design_rolloff_matrix()


def detect_wideband(cepstra: FloatArray, is_speech: BoolArray, moments: FloatArray) -> BoolArray:
    """cepstra: (streams, blocks, frames, COLUMN_COUNT); is_speech: (streams, blocks, frames).

    moments: (streams, 25), the decayed products of 1 and the sub-band energies, updated in place.
    Returns (streams, blocks).
    """
    stream_count, block_count, _ = is_speech.shape
    terms = np.empty((*is_speech.shape, _TERM_COUNT), np.float32)
    terms[..., _CONSTANT], terms[..., _VOICE:] = 1, cepstra[..., SUBBAND_ENERGY_COLUMNS]
    products = (terms.mT * is_speech[:, :, None] @ terms).reshape(stream_count, block_count, -1)
    decay = np.exp(products[..., _CONSTANT] * (-HOP_SECONDS / TIME_CONSTANT_SECONDS))
    sums = update_decayed_sums(products, decay, moments).reshape(-1, _TERM_COUNT, _TERM_COUNT)
    excess_rolloffs = sums[:, _CONSTANT] @ _ROLLOFF_MATRIX
    has_upper_band = np.maximum(excess_rolloffs[:, 0], excess_rolloffs[:, 1]) < 0

    sums = sums.T[:_TOP, :_TOP].copy()
    frame_counts = sums[_CONSTANT, _CONSTANT]
    # Schur complements regress out the constant, the voice band and the mirror band in turn.
    for ridge in (1e-4, 1.0, 1.0):
        sums = sums[1:, 1:] - sums[1:, :1] * sums[:1, 1:] / (sums[0, 0] + ridge)
    has_residual = sums[0, 0] > MIN_RESIDUAL_STD_DB**2 * (frame_counts + PRIOR_FRAME_COUNT)
    return (has_residual & has_upper_band).reshape(stream_count, block_count)
