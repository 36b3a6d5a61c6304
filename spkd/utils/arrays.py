"""Array type aliases, views, record copying, and the first-order recurrence behind every running sum."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool]
type NumericArray = FloatArray | IntArray | BoolArray
type SampleArray = FloatArray | NDArray[np.int16]
"""Audio. int16 samples stay unconverted until they are used, which saves a pass over them."""
type StructuredArray = NDArray[np.void]


def get_sample_scale(samples: SampleArray) -> np.float32:
    """The factor that maps full scale to 1."""
    return np.float32(1 / 32768 if samples.dtype.kind == "i" else 1)


def view_windows[Array: np.ndarray](values: Array, length: int, step: int) -> Array:
    """values: (rows, time, ...). Returns (rows, windows, length, ...), at a tenth of numpy's overhead."""
    contiguous = np.ascontiguousarray(values)
    row_count, time_count, *other_sizes = contiguous.shape
    shape = row_count, (time_count - length) // step + 1, length, *other_sizes
    row_stride, *strides = contiguous.strides
    windows = np.ndarray(shape, values.dtype, contiguous, 0, (row_stride, step * strides[0], *strides))
    return cast(Array, windows)


def clip_magnitude(values: FloatArray, limit: float) -> FloatArray:
    """`np.clip(values, -limit, limit)`, at a third of its overhead."""
    return np.minimum(np.maximum(values, -limit), limit)


def l2_normalize(vectors: FloatArray) -> FloatArray:
    """Scales the last axis to unit length."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def compute_decayed_sums(values: NumericArray, decay: NumericArray, initial: FloatArray) -> FloatArray:
    """Solves `sums[t] = decay[t] * sums[t - 1] + values[t]` in log2(time) passes.

    values: (streams, time, columns); decay: (streams, time); initial: (streams, columns), the sums
    before the first step. Returns every step's sums, shaped like `values`.
    """
    if values.shape[1] == 1:  # live streams, for which the number of calls decides the cost
        sums = np.multiply(decay, initial, dtype=np.float32)[:, None]
        return np.add(sums, values, out=sums, dtype=np.float32)
    decay = decay.astype(np.float32)[:, :, None]
    sums = values.astype(np.float32)
    sums[:, 0] += decay[:, 0] * initial
    stride = 1
    while stride < sums.shape[1]:
        sums[:, stride:] += decay[:, stride:] * sums[:, :-stride]
        decay[:, stride:] = decay[:, stride:] * decay[:, :-stride]
        stride *= 2
    return sums


def update_decayed_sums(values: NumericArray, decay: NumericArray, state: FloatArray) -> FloatArray:
    """`compute_decayed_sums` that writes the last step to `state`, ready for the next chunk."""
    sums = compute_decayed_sums(values, decay, state)
    state[:] = sums[:, -1]
    return sums


def gather_records(records: StructuredArray, indices: IntArray) -> StructuredArray:
    """`records[indices]`, copied as bytes. numpy would copy field by field, many times slower."""
    return records.view(f"V{records.itemsize}")[indices].view(records.dtype)


def scatter_records(records: StructuredArray, indices: IntArray, values: StructuredArray) -> None:
    """`records[indices] = values`, copied as bytes."""
    records.view(f"V{records.itemsize}")[indices] = values.view(f"V{records.itemsize}")
