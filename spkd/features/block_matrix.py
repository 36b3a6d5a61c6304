"""A sparse matrix, applied as a few dense submatrices."""

from collections.abc import Iterable
from itertools import pairwise, starmap

import numpy as np

from spkd.utils.arrays import FloatArray


class BlockMatrix:
    def __init__(self, matrix: FloatArray, block_starts: Iterable[int]) -> None:
        """matrix: (inputs, outputs). block_starts: the outputs at which the second and later blocks start.

        Each block reads only the range of inputs in which it has nonzero weights.
        """
        self.output_count = matrix.shape[1]
        edges = sorted({0, self.output_count, *(min(start, self.output_count) for start in block_starts)})
        self._blocks: list[tuple[slice, slice, FloatArray]] = []
        for outputs in starmap(slice, pairwise(edges)):
            used_inputs = np.flatnonzero(matrix[:, outputs].any(axis=1)).tolist()
            inputs = slice(used_inputs[0], used_inputs[-1] + 1) if used_inputs else slice(0)
            self._blocks.append((inputs, outputs, matrix[inputs, outputs].T.copy()))

    def multiply_columns(self, values: FloatArray, out: FloatArray) -> None:
        """values: (inputs, columns); out: (outputs, columns)."""
        for inputs, outputs, weights in self._blocks:
            np.matmul(weights, values[inputs], out[outputs])
