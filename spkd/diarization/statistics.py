"""Additive speaker statistics of units, segments and clusters."""

from typing import NamedTuple

import numpy as np

from spkd.utils.arrays import FloatArray, IntArray

_TILE_ROW_COUNT = 256


class Statistics(NamedTuple):
    sums: FloatArray  # (items, dimensions): of embeddings
    weights: FloatArray  # (items,): the total weight behind each sum

    def select_items(self, indices: slice | IntArray) -> Statistics:
        return Statistics(self.sums[indices], self.weights[indices])

    def append_items(self, other: Statistics) -> Statistics:
        return Statistics(np.vstack((self.sums, other.sums)), np.append(self.weights, other.weights))

    def sum_by_label(self, labels: IntArray) -> Statistics:
        """labels: (items,). Returns one item for each label."""
        weights = np.bincount(labels, self.weights).astype(np.float32)
        add_rows(sums := np.zeros((len(weights), self.sums.shape[1]), np.float32), labels, self.sums)
        return Statistics(sums, weights)


def add_rows(sums: FloatArray, labels: IntArray, values: FloatArray) -> None:
    """Adds each row of `values`, (rows, dimensions), to the row of `sums` that `labels`, (rows,), names."""
    # Products with one-hot matrices are several times faster than add.at or reduceat.
    for start in range(0, len(labels), _TILE_ROW_COUNT):
        tile = slice(start, start + _TILE_ROW_COUNT)
        first, last = labels[tile].min(), labels[tile].max()
        one_hot = np.equal.outer(np.arange(first, last + 1), labels[tile]).astype(np.float32)
        sums[first : last + 1] += one_hot @ values[tile]


def renumber_labels(labels: IntArray) -> IntArray:
    """Numbers the labels from 0, in order of first appearance."""
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first_indices.argsort().argsort()[inverse]
