"""The background speakers that scores are normalised against, held as embeddings."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spkd.utils.arrays import FloatArray, l2_normalize

ADAPTIVE_COHORT_FRACTION, NEAREST_COHORT_FRACTION = 0.06, 0.006
_STD_SAMPLE_SIZE = 300


@dataclass(frozen=True)
class TNormCohort:
    """A cohort speaker's LLR is linear in the embedding, so two moments replace scoring each speaker.

    The embedding's axes diagonalise the second moment.
    """

    mean: FloatArray  # (embedding size,): of the speakers' weights
    mean_square: FloatArray  # (embedding size,)
    sample_size: FloatArray  # (): the n of the P-value gate's t-test

    @cached_property
    def weight_norm(self) -> float:
        """A cohort speaker's weights are their embedding at this length."""
        return math.sqrt(self.mean_square.sum())


@dataclass(frozen=True)
class SNormCohort:
    """Adaptive S-norm: how closely the most similar background speakers match each side of a trial."""

    embeddings: FloatArray  # (speakers, embedding size), of unit length; there may be no speakers

    @cached_property
    def cosine_std(self) -> float:
        """Between different speakers. In this unit, cosines compare across models."""
        if len(self.embeddings) < 3:
            return 1.0
        sample = self.embeddings[:: math.ceil(len(self.embeddings) / _STD_SAMPLE_SIZE)]
        return float((sample @ sample.T)[np.triu_indices(len(sample), 1)].std())

    @cached_property
    def _embedding_columns(self) -> FloatArray:
        """For a few vectors, BLAS is 40% faster on this layout."""
        return np.ascontiguousarray(self.embeddings.T)

    def compute_top_means(
        self, vectors: FloatArray, fraction: float = ADAPTIVE_COHORT_FRACTION
    ) -> FloatArray:
        """vectors: (..., embedding size). Returns (...): the highest cosines' mean, over `cosine_std`."""
        if not (top_count := math.ceil(fraction * len(self.embeddings))):
            return np.zeros(vectors.shape[:-1], np.float32)
        cosines = l2_normalize(vectors) @ self._embedding_columns
        cosines.partition(-top_count)
        return cosines[..., -top_count:].mean(axis=-1) / self.cosine_std


EMPTY_COHORT = SNormCohort(np.zeros((0, 0), np.float32))
