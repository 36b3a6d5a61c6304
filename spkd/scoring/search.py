"""A search trial verifies one candidate at a time: the speaker whose embedding is nearest to the voice's.

That is how a watch list, or more speakers than can be scored in full, costs about as much as one claim.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spkd.models.bundle import BandModel
from spkd.models.gallery import SpeakerGallery
from spkd.scoring.tnorm import TNorm
from spkd.scoring.window_layout import WindowLayout
from spkd.utils.arrays import FloatArray, IntArray, StructuredArray

SEARCH_INTERVAL_BLOCKS = 4
"""The candidate changes only at multiples of this, so that results do not depend on the chunking."""
LLR_REGRESSION_SLOPE = 1.25
"""Of a speaker's T-normed score on their embedding's, measured on 3 s clips: 1.15 to 1.35."""

STATE_FIELDS = [("searched_key", np.int64)]


def get_exhaustive_limit(is_neural: bool) -> int:
    """Identification among more speakers is a search. That limits the neural check to the GMM's candidate."""
    return 1000 if is_neural else 100


class SearchQueries(NamedTuple):
    band_index: int
    slot_indices: IntArray  # (queries,): into the slots that were checked
    embeddings: FloatArray  # (queries, embedding size): of each stream's current voice


class SearchState:
    """Reads and writes one trial of the streams' state records."""

    def __init__(self, band_models: Sequence[BandModel], layouts: Sequence[WindowLayout]) -> None:
        self._bands = list(zip(band_models, layouts, strict=True))

    def take_due_queries(
        self, records: StructuredArray, slots: IntArray, trial_index: int
    ) -> list[SearchQueries]:
        """A search is due when the voice has changed, and as often as the test side of S-norm is."""
        queries, is_pending = list[SearchQueries](), np.ones(len(slots), bool)
        # The narrow band has evidence only where a search needs it, so it takes precedence.
        for band_index, (band_model, layout) in reversed(list(enumerate(self._bands))):
            trials = records[band_model.band.name]["trials"][:, trial_index]
            refresh_keys = trials["snorm"]["refresh_key"][slots]
            keys = refresh_keys + (trials["voice_id"][slots].astype(np.int64) << 32)
            is_in_band = is_pending & (refresh_keys > 0)
            is_pending &= ~is_in_band
            slot_indices = np.flatnonzero(is_in_band & (keys != trials["searched_key"][slots]))
            if len(slot_indices):
                trials["searched_key"][slots[slot_indices]] = keys[slot_indices]
                embeddings = trials["windows"][slots[slot_indices], 0, layout.embedding_sums]
                queries.append(SearchQueries(band_index, slot_indices, embeddings))
        return queries

    def request_search(self, record: np.void, trial_index: int) -> None:
        for band_model, _ in self._bands:
            record[band_model.band.name]["trials"]["searched_key"][trial_index] = 0

    def estimate_past_scores(
        self, record: np.void, trial_index: int, gallery: SpeakerGallery, speaker_index: int
    ) -> None:
        """The past frames are gone, so a new candidate's scores on them are predicted from the embeddings."""
        for band_index, (band_model, layout) in enumerate(self._bands):
            trial = record[band_model.band.name]["trials"][trial_index]
            if not trial["snorm"]["refresh_key"]:
                continue
            cohort, voices = band_model.tnorm_cohort, trial["stored_voices"]
            windows = np.concatenate((trial["windows"][:, layout.speaker_independent], voices["window"]))
            embedding_sums = windows[:, layout.embedding_sums]
            tnorm = TNorm(cohort, embedding_sums)
            llr_sums, site_llr_sums = (
                (1 - LLR_REGRESSION_SLOPE) * tnorm.mean
                + LLR_REGRESSION_SLOPE * cohort.weight_norm * (embedding_sums @ embeddings[speaker_index])
                for embeddings in (
                    gallery.profiles[band_index].embedding,
                    gallery.site_cohorts[band_index].mean_embeddings,
                )
            )
            sums = np.column_stack((llr_sums, windows[:, layout.frame_counts], site_llr_sums))
            window_count = len(trial["windows"])
            trial["windows"][:, layout.speaker_independent.stop :] = sums[:window_count]
            voices["candidate_sums"] = sums[window_count:]
            voices["score"] = tnorm.normalize(llr_sums)[window_count:]
