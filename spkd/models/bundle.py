"""All of the parameters that `spkd train` produces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from spkd.features.frontend import FrontEnd
from spkd.features.mfcc import Band
from spkd.models.cohort import SNormCohort, TNormCohort
from spkd.models.compact_embedding import CompactEmbedder
from spkd.models.supervector import SupervectorTransform
from spkd.models.ubm import Alignment, Ubm
from spkd.utils.arrays import FloatArray


@dataclass(frozen=True)
class ChangeDetectorModel:
    """A two-covariance model of voices, on an LDA projection of each frame."""

    lda_projection: FloatArray  # (embedding size + dimensions + 1, rank): from the embedding and the frame
    between_class_variance: FloatArray  # (rank,): between speakers; that of one speaker's frames is 1


class EmbeddedFrames(NamedTuple):
    alignment: Alignment
    embeddings: FloatArray  # (frames, embedding size)


@dataclass(frozen=True)
class BandModel:
    band: Band
    ubm: Ubm
    embedder: CompactEmbedder
    tnorm_cohort: TNormCohort
    snorm_cohort: SNormCohort
    change_detector: ChangeDetectorModel
    load_supervector_transform: Callable[[], SupervectorTransform]  # lazy: only enrollment needs it

    def embed_frames(self, features: FloatArray) -> EmbeddedFrames:
        """features: (frames, FEATURE_DIMENSION)."""
        alignment = self.ubm.align_frames(features)
        return EmbeddedFrames(alignment, self.embedder.embed_frames(alignment))


@dataclass(frozen=True)
class ModelBundle:
    model_id: str  # a digest of the arrays. Speaker models and calibrations are stored under it.
    front_end: FrontEnd
    band_models: tuple[BandModel, ...]  # in the order of BANDS

    @property
    def search_shape(self) -> tuple[int, int]:
        """Of a speaker's search embeddings: (bands, size). A band with a shorter one is padded with zeros."""
        return len(self.band_models), max(model.embedder.size for model in self.band_models)
