"""The small part of a speaker model: what search, the site cohort and calibration read."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from spkd.models.bundle import BandModel
from spkd.models.cohort import NEAREST_COHORT_FRACTION
from spkd.models.compact_embedding import compute_mean_frame
from spkd.models.ubm import Ubm
from spkd.utils.arrays import FloatArray

_SAMPLING_DIVERGENCE_FRAMES = 128
"""Over N frames, sampling alone adds about this over N to the chi-squared divergence."""
_MIN_DIVERGENCE = 0.5


class SpeakerProfile(NamedTuple):
    """One speaker in one band. In a gallery, every array has a leading axis of speakers."""

    embedding: FloatArray  # (embedding size,), of unit length
    channel: FloatArray  # (channel size,)
    cohort_score: FloatArray  # (): adaptive S-norm's enrollment side
    nearest_cohort_score: FloatArray  # (): the same over a tenth as many speakers
    occupancy_divergence: FloatArray  # (): see `compute_occupancy_divergence`

    @classmethod
    def stack(cls, band_model: BandModel, profiles: Sequence[SpeakerProfile | None]) -> Self:
        """A missing profile gives zeros."""
        count = len(profiles)
        stacked = cls(
            embedding=np.zeros((count, band_model.embedder.size), np.float32),
            channel=np.zeros((count, band_model.embedder.channel_size), np.float32),
            cohort_score=np.zeros(count, np.float32),
            nearest_cohort_score=np.zeros(count, np.float32),
            occupancy_divergence=np.zeros(count, np.float32),
        )
        for index, profile in enumerate(profiles):
            stacked.set_speaker(index, profile)
        return stacked

    def set_speaker(self, index: int, profile: SpeakerProfile | None) -> None:
        for field_index, array in enumerate(self):
            array[index] = profile[field_index] if profile else 0

    def select_speakers(self, indices: list[int]) -> SpeakerProfile:
        return SpeakerProfile._make(array.take(indices, axis=0) for array in self)


def compute_speaker_profile(
    band_model: BandModel, clean_stats: FloatArray, stats: FloatArray
) -> SpeakerProfile:
    """clean_stats: of the audio as recorded; stats: with its augmented copies."""
    ubm, embedder, cohort = band_model.ubm, band_model.embedder, band_model.snorm_cohort
    embedding = embedder.embed_stats(ubm, stats)
    return SpeakerProfile(
        embedding=embedding,
        channel=compute_mean_frame(ubm, clean_stats) @ embedder.channel_projection,
        cohort_score=cohort.compute_top_means(embedding),
        nearest_cohort_score=cohort.compute_top_means(embedding, NEAREST_COHORT_FRACTION),
        occupancy_divergence=compute_occupancy_divergence(ubm, clean_stats),
    )


def compute_occupancy_divergence(ubm: Ubm, stats: FloatArray) -> FloatArray:
    """The log chi-squared divergence of the components' occupancies from the UBM's weights.

    Audio unlike the training speech falls into few components, where impostors from its source fall too.
    """
    counts = stats[:, -1]
    divergence = ((counts / counts.sum() - ubm.weights) ** 2 / ubm.weights).sum()
    return np.log(np.maximum(divergence - _SAMPLING_DIVERGENCE_FRAMES / counts.sum(), _MIN_DIVERGENCE))
