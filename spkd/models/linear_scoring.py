"""Linear scoring: each frame's log-likelihood ratio (LLR) as dot products with its top components."""

from collections.abc import Iterator

import numpy as np

from spkd.models.ubm import Alignment
from spkd.utils.arrays import FloatArray, IntArray

_MAX_TILE_VALUES = 80_000
"""This many fit in the processor's cache."""


def score_all_models(alignment: Alignment, weights: FloatArray) -> FloatArray:
    """weights: (components, terms, models), for the leading `alignment.terms`. Returns (frames, models).

    Frames are grouped by component, so that the weights are read once for the whole batch.
    """
    frame_count, top_count = alignment.components.shape
    components = alignment.components.ravel()
    order = components.argsort(kind="stable")
    frames = np.ascontiguousarray(alignment.terms[:, : weights.shape[1]]).take(order // top_count, axis=0)
    llrs = np.empty((len(order), weights.shape[2]), np.float32)
    start = 0
    for component_weights, stop in zip(weights, np.bincount(components).cumsum().tolist(), strict=False):
        if stop > start:
            frames[start:stop].dot(component_weights, llrs[start:stop])
            start = stop
    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    if top_count == 1:
        return llrs.take(inverse_order, axis=0)
    rows, sums = (
        inverse_order.reshape(frame_count, top_count),
        np.empty((frame_count, 1, llrs.shape[1]), np.float32),
    )
    for tile in _iter_tiles(frame_count, top_count * llrs.shape[1]):
        np.matmul(alignment.posteriors[tile, None], llrs.take(rows[tile], axis=0), out=sums[tile])
    return sums[:, 0]


def score_selected_models(alignment: Alignment, weights: FloatArray, model_indices: IntArray) -> FloatArray:
    """weights: (models, components, terms); model_indices: (frames, selected).

    Returns the LLRs, (frames, selected).
    """
    _, component_count, width = weights.shape
    rows = model_indices[:, :, None] * component_count + alignment.components[:, None, :]
    frame_count, selected_count, top_count = rows.shape
    rows_per_frame = selected_count * top_count
    llrs = np.empty((frame_count, rows_per_frame), np.float32)
    for tile in _iter_tiles(frame_count, rows_per_frame * width):
        tile_weights = weights.reshape(-1, width).take(rows[tile].reshape(-1, rows_per_frame), axis=0)
        np.vecdot(tile_weights, alignment.terms[tile, None, :width], out=llrs[tile])
    return np.einsum("fst,ft->fs", llrs.reshape(rows.shape), alignment.posteriors)


def _iter_tiles(frame_count: int, values_per_frame: int) -> Iterator[slice]:
    step = max(1, _MAX_TILE_VALUES // max(1, values_per_frame))
    return (slice(start, start + step) for start in range(0, frame_count, step))
