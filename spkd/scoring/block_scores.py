"""Scores a chunk's selected frames in one band, applies the P-value gate, and sums by block."""

from typing import Any, NamedTuple

import numpy as np

from spkd.features.frame_selection import SelectedFrames
from spkd.models.bundle import BandModel, EmbeddedFrames
from spkd.models.linear_scoring import score_all_models, score_selected_models
from spkd.models.site_cohort import MIN_OTHER_SPEAKER_COUNT, SiteCohort
from spkd.models.ubm import Alignment
from spkd.scoring import frame_gate
from spkd.utils.arrays import BoolArray, FloatArray, IntArray, StructuredArray, update_decayed_sums

SHORTLIST_SIZE = 8
"""In a larger gallery, a top-1 first pass picks this many speakers for full scoring and gating."""
FIRST_PASS_TIME_CONSTANT_FRAMES = 150


def get_state_fields(searched_count: int) -> list[tuple[object, ...]]:
    """searched_count: the gallery's padded size in identification, or 0."""
    first_pass_count = searched_count if searched_count > SHORTLIST_SIZE else 0
    return [("scored_frame_count", np.int64), ("first_pass_scores", np.float32, (first_pass_count,))]


class BlockScores(NamedTuple):
    """Sums over each block's frames. Every shape starts with (rows, blocks); a row is a stream or a trial.

    The candidates are a stream's claims or, in identification, the whole gallery.
    """

    frame_counts: IntArray
    embedding_sums: FloatArray  # (embedding size,): the compact embedding
    lda_sums: FloatArray  # (rank,): the change detector's LDA projection
    channel_sums: FloatArray  # (channel size,)
    llr_sums: FloatArray  # (candidates,): of the frames that passed the gate
    passed_counts: IntArray  # (candidates,): those frames
    site_llr_sums: FloatArray  # (candidates,): the mean over each one's site cohort
    shortlist_indices: IntArray  # (shortlist,): the candidates that were scored in full
    frame_llrs: FloatArray  # (frames, shortlist)
    is_dropped: BoolArray  # (frames, shortlist)

    def split_by_candidate(self) -> BlockScores:
        """Gives each of a stream's claims a row of its own."""
        claim_count = self.llr_sums.shape[2]
        return BlockScores(
            frame_counts=self.frame_counts.repeat(claim_count, axis=0),
            lda_sums=self.lda_sums.repeat(claim_count, axis=0),
            channel_sums=self.channel_sums.repeat(claim_count, axis=0),
            embedding_sums=self.embedding_sums.repeat(claim_count, axis=0),
            llr_sums=move_candidates_to_rows(self.llr_sums),
            passed_counts=move_candidates_to_rows(self.passed_counts),
            site_llr_sums=move_candidates_to_rows(self.site_llr_sums),
            shortlist_indices=move_candidates_to_rows(self.shortlist_indices * 0),
            frame_llrs=move_candidates_to_rows(self.frame_llrs),
            is_dropped=move_candidates_to_rows(self.is_dropped),
        )


def move_candidates_to_rows(values: Any) -> Any:
    """Reshapes (streams, ..., candidates) to (streams * candidates, ..., 1)."""
    return np.moveaxis(values, -1, 1).reshape(-1, *values.shape[1:-1], 1)


class _BlockGrouping:
    """Groups frames as (all streams' blocks, the largest frame count of a block, columns)."""

    def __init__(self, block_indices: IntArray, block_count: int) -> None:
        self.frame_counts = counts = np.bincount(block_indices, minlength=block_count)
        offsets = np.arange(counts.max(initial=1))
        self._is_valid = offsets < counts[:, None]
        self._frame_indices = np.minimum(
            (counts.cumsum() - counts)[:, None] + offsets, len(block_indices) - 1
        )

    def _gather(self, values: FloatArray) -> FloatArray:
        if not len(values):
            return np.zeros((*self._is_valid.shape, values.shape[1]))
        return values.take(self._frame_indices, axis=0)

    def pad_by_block(self, values: FloatArray, fill_value: float) -> FloatArray:
        return np.where(self._is_valid[..., None], self._gather(values), fill_value)

    def sum_by_block(self, values: FloatArray) -> FloatArray:
        """values: (frames, columns). Returns (blocks, columns)."""
        return (self._is_valid[:, None].astype(np.float32) @ self._gather(values))[:, 0]


def compute_block_scores(
    band_model: BandModel,
    gallery_weights: FloatArray,
    site: SiteCohort,
    claims: IntArray | None,
    frames: SelectedFrames,
    embedded_frames: EmbeddedFrames,
    is_band_active: BoolArray,
    state: StructuredArray,
) -> BlockScores:
    """claims: (streams, claims) gallery indices, or None to identify; is_band_active: (streams, blocks).

    Updates `state`.
    """
    shape = stream_count, block_count = is_band_active.shape
    grouping = _BlockGrouping(frames.block_indices, stream_count * block_count)
    frame_counts = grouping.frame_counts.reshape(shape)
    alignment, frame_embeddings = embedded_frames
    embedding_sums, frame_sums = (
        grouping.sum_by_block(frame_embeddings),
        grouping.sum_by_block(alignment.frames),
    )
    lda_sums = np.hstack((embedding_sums, frame_sums)) @ band_model.change_detector.lda_projection
    channel_sums = frame_sums @ band_model.embedder.channel_projection

    gallery_size = len(gallery_weights)
    candidate_count = gallery_size if claims is None else claims.shape[1]
    uses_first_pass = claims is None and candidate_count > SHORTLIST_SIZE
    if uses_first_pass:
        top1_sums = grouping.sum_by_block(_score_top1(alignment, gallery_weights)).reshape(*shape, -1)
        decay = np.exp(frame_counts / -FIRST_PASS_TIME_CONSTANT_FRAMES) * is_band_active
        first_pass_scores = update_decayed_sums(top1_sums, decay, state["first_pass_scores"])
        shortlist = np.argpartition(first_pass_scores, -SHORTLIST_SIZE)[..., -SHORTLIST_SIZE:]
    else:
        shortlist = np.zeros((*shape, 1), int) + np.arange(candidate_count)
    if claims is None:
        model_indices = shortlist.reshape(stream_count * block_count, -1)[frames.block_indices]
    else:
        model_indices = claims[frames.block_indices // block_count] % gallery_size
    llrs = score_selected_models(alignment, gallery_weights, model_indices)

    cohort = band_model.tnorm_cohort
    t_statistics = grouping.pad_by_block(
        frame_gate.compute_t_statistics(cohort, llrs, frame_embeddings), np.inf
    )
    quotas = frame_gate.compute_drop_quotas(frame_counts, state["scored_frame_count"]).ravel()
    critical_t = frame_gate.compute_critical_t(frame_gate.SIGNIFICANCE_LEVEL, int(cohort.sample_size))
    frame_shape = (*shape, *t_statistics.shape[1:])
    is_dropped = frame_gate.compute_drop_mask(t_statistics, critical_t, quotas).reshape(frame_shape)
    frame_llrs = grouping.pad_by_block(llrs, 0).reshape(frame_shape)
    llr_sums = np.einsum("sbfc->sbc", frame_llrs * ~is_dropped)
    passed_counts = frame_counts[..., None] - np.einsum("sbfc->sbc", is_dropped, dtype=int)
    if uses_first_pass:
        all_counts = frame_counts[..., None].repeat(candidate_count, axis=2)
        np.put_along_axis(top1_sums, shortlist, llr_sums, axis=2)
        np.put_along_axis(all_counts, shortlist, passed_counts, axis=2)
        llr_sums, passed_counts = top1_sums, all_counts
    site_llr_sums = np.zeros_like(llr_sums)
    if len(site.member_names) >= MIN_OTHER_SPEAKER_COUNT:
        site_llrs = score_selected_models(alignment, site.summed_weights, np.zeros((len(llrs), 1), int))
        candidates = slice(None) if claims is None else claims[:, None]
        site_llr_sums += grouping.sum_by_block(site_llrs).reshape(*shape, 1) * site.sum_scales[candidates]
        site_llr_sums -= llr_sums * site.own_scales[candidates]
    return BlockScores(
        frame_counts=frame_counts,
        lda_sums=lda_sums.reshape(*shape, -1),
        channel_sums=channel_sums.reshape(*shape, channel_sums.shape[1]),
        site_llr_sums=site_llr_sums,
        embedding_sums=embedding_sums.reshape(*shape, -1),
        llr_sums=llr_sums,
        passed_counts=passed_counts,
        shortlist_indices=shortlist,
        frame_llrs=frame_llrs,
        is_dropped=is_dropped,
    )


def _score_top1(alignment: Alignment, gallery_weights: FloatArray) -> FloatArray:
    """Returns (frames, speakers): LLRs from each frame's most likely component alone."""
    posteriors = np.ones((len(alignment.terms), 1), np.float32)
    top1 = Alignment(alignment.terms, alignment.components[:, :1], posteriors)
    return score_all_models(top1, gallery_weights.transpose(1, 2, 0))
