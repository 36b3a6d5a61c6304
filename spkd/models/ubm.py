"""The universal background model (UBM): a diagonal GMM behind a semi-tied covariance transform."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spkd.utils.arrays import FloatArray, IntArray

TOP_COMPONENT_COUNT = 5
POSTERIOR_TEMPERATURE = 3.0
"""Divides the log-likelihoods in the softmax. Flatter posteriors are less sensitive to noise."""
SECOND_ORDER_WEIGHT = 0.5
"""Scales the variance statistics against those of the means, which tell speakers apart better."""
MAX_COMPONENT_COUNT = 256
"""Indices are bytes, which numpy sorts fastest."""


class Alignment(NamedTuple):
    """Frames, each with its most likely components."""

    terms: FloatArray  # (frames, 2 * dimensions + 1): [x, 1, x²] of each projected frame x
    components: IntArray  # (frames, TOP_COMPONENT_COUNT), most likely first
    posteriors: FloatArray  # (frames, TOP_COMPONENT_COUNT); each row sums to 1

    @property
    def frames(self) -> FloatArray:
        """(frames, dimensions + 1): [x, 1]."""
        return self.terms[:, : self.terms.shape[1] // 2 + 1]


@dataclass(frozen=True)
class Ubm:
    projection: FloatArray  # (FEATURE_DIMENSION, dimensions): selects a band's features and decorrelates them
    weights: FloatArray  # (components,)
    means: FloatArray  # (components, dimensions)
    variances: FloatArray  # (components, dimensions)
    # The moments under POSTERIOR_TEMPERATURE, which centre and whiten the Baum-Welch statistics.
    stats_means: FloatArray  # (components, dimensions)
    stats_variances: FloatArray  # (components, dimensions)

    @property
    def speaker_weights_shape(self) -> tuple[int, int]:
        """(components, terms)."""
        return len(self.means), 2 * self.means.shape[1] + 1

    @cached_property
    def _cost_matrix(self) -> FloatArray:
        """[x, 1, x²] times this is each component's negative log-likelihood, up to a constant."""
        constant = (np.log(self.variances) + self.means**2 / self.variances).sum(axis=1) / 2
        constant -= np.log(self.weights)
        rows = ((-self.means / self.variances).T, constant, (0.5 / self.variances).T)
        return np.vstack(rows).astype(np.float32)

    def align_frames(self, features: FloatArray, temperature: float = POSTERIOR_TEMPERATURE) -> Alignment:
        """features: (frames, FEATURE_DIMENSION) float32."""
        dimension = self.means.shape[1]
        terms = np.empty((len(features), 2 * dimension + 1), np.float32)
        terms[:, :dimension] = projected = features @ self.projection
        terms[:, dimension], terms[:, dimension + 1 :] = 1, projected * projected
        components, costs = _extract_lowest(terms @ self._cost_matrix, TOP_COMPONENT_COUNT)
        posteriors = np.exp((costs[0] - costs) / temperature)
        posteriors /= posteriors.sum(axis=0)
        return Alignment(terms, components.T.astype(np.uint8, order="C"), posteriors.T.copy())

    def compute_baum_welch_stats(self, features: FloatArray) -> FloatArray:
        """Returns (components, 2 * dimensions + 1): whitened first and second order, then the counts."""
        alignment = self.align_frames(features)
        posteriors = np.zeros((len(self.weights), len(features)), np.float32)
        posteriors[alignment.components, np.arange(len(features))[:, None]] = alignment.posteriors
        dimension, means, variances = self.means.shape[1], self.stats_means, self.stats_variances
        sums, counts, squares = np.split(posteriors @ alignment.terms, [dimension, dimension + 1], axis=1)
        first_order = sums - counts * means
        second_order = (squares - means * (sums + first_order)) / variances - counts
        return np.hstack((first_order / np.sqrt(variances), SECOND_ORDER_WEIGHT * second_order, counts))


def _extract_lowest(values: FloatArray, count: int) -> tuple[IntArray, FloatArray]:
    """Returns the column indices and values, each (count, rows), in ascending order. Overwrites `values`.

    For so few, repeated argmin is several times faster than argpartition.
    """
    indices, lowest = np.empty((count, len(values)), np.intp), np.empty((count, len(values)), values.dtype)
    flat_values, row_offsets = values.reshape(-1), np.arange(len(values)) * values.shape[1]
    for rank in range(count):
        offsets = row_offsets + values.argmin(axis=1, out=indices[rank])
        lowest[rank], flat_values[offsets] = flat_values[offsets], np.inf
    return indices, lowest
