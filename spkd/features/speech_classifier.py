"""The VAD's second stage: an MLP that separates speech from other loud sounds, such as rain and music.

It classifies each block from the statistics of its active frames' narrowband cepstra.
"""

from dataclasses import dataclass

import numpy as np

from spkd.audio.framing import FRAMES_PER_BLOCK
from spkd.features.energy_vad import EnergyVadResult
from spkd.features.mfcc import CEPSTRUM_COUNT, ENERGY_COLUMN
from spkd.utils.arrays import BoolArray, FloatArray, clip_magnitude, update_decayed_sums

INPUT_COLUMNS = slice(CEPSTRUM_COUNT, ENERGY_COLUMN + 1)
LOGIT_DECAY = 0.8
"""The smoothed logit's decay over one fully active block."""
MAX_ABS_LOGIT = 5.0
"""Each block's logit is clipped, so that no block outweighs its neighbours."""
LOGIT_BIAS = -0.5
"""Noise that is classified as speech costs more than a little missed speech."""

STATE_FIELDS = [("smoothed_logit", np.float32, 1)]


def compute_block_features(cepstra: FloatArray, abs_deltas: FloatArray, vad: EnergyVadResult) -> FloatArray:
    """cepstra: (streams, blocks, frames, COLUMN_COUNT); abs_deltas: the same, for INPUT_COLUMNS only.

    Returns (streams, blocks, features): the active frames' means, log standard deviations and log mean
    absolute deltas, and last the fraction of frames that are active.
    """
    active_counts = vad.is_active.sum(axis=2, dtype=np.float32)[..., None]
    weights = (vad.is_active / np.maximum(active_counts, 1))[:, :, None, :]
    inputs = np.ascontiguousarray(cepstra[..., INPUT_COLUMNS])
    mean, mean_square, mean_abs_delta = (
        (weights @ values)[:, :, 0] for values in (inputs, inputs * inputs, abs_deltas)
    )
    std = np.sqrt(np.maximum(mean_square - mean * mean, 0) + 0.01)
    mean[..., -1] -= vad.speech_level_db
    active_fraction = active_counts / FRAMES_PER_BLOCK
    return np.concatenate((mean, np.log(std), np.log(mean_abs_delta + 0.02), active_fraction), axis=2)


@dataclass(frozen=True)
class SpeechClassifier:
    hidden_weights: FloatArray  # (features, units)
    hidden_bias: FloatArray  # (units,)
    output_weights: FloatArray  # (units,)
    output_bias: FloatArray  # (1,)

    def compute_logits(self, block_features: FloatArray) -> FloatArray:
        """block_features: (blocks, features). Returns (blocks,), positive for speech."""
        hidden = np.maximum(block_features @ self.hidden_weights + self.hidden_bias, 0)
        return hidden @ self.output_weights + self.output_bias

    def classify_blocks(self, block_features: FloatArray, smoothed_logit: FloatArray) -> BoolArray:
        """block_features: (streams, blocks, features); smoothed_logit: (streams, 1), updated in place."""
        active_fraction = block_features[..., -1]
        logits = self.compute_logits(block_features.reshape(active_fraction.size, -1))
        logits = clip_magnitude(logits.reshape(active_fraction.shape), MAX_ABS_LOGIT) + LOGIT_BIAS
        # It decays in pauses too, or an old noise would suppress the next word.
        decay = LOGIT_DECAY ** np.maximum(active_fraction, 0.5)
        return update_decayed_sums((logits * active_fraction)[..., None], decay, smoothed_logit)[..., 0] > 0
