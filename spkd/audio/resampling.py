"""Resamples a stream to 16 kHz with a polyphase FIR filter, as one matrix product for each chunk.

soxr's filter is sharper, so it converts the audio that is stored. But it holds back up to 40 ms, and each
stream has its own FFT tables, which evict each other from the processor's cache.
"""

import math
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import soxr

from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.utils.arrays import FloatArray

HALF_LENGTH, KAISER_BETA = 15, 5.65
"""In samples at the lower rate. The response is flat to 7/8 of that rate's Nyquist frequency, which is 7 kHz
when downsampling, and 60 dB down from 9/8 of it. So no alias reaches the band that the MFCCs use."""
STANDARD_RATES = (11025, 12000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 176400, 192000)
"""Another rate can have thousands of phases, and designing its filter would stall the other streams."""
GROUP_LENGTH = 16
"""The outputs that share a window of the input. More would multiply more zeros, and fewer slow BLAS down."""


class Resampler(Protocol):
    def resample_chunk(self, samples: FloatArray, is_last: bool, /) -> FloatArray:
        """samples: (samples,) float32. Returns the output that they complete, or all of it if `is_last`."""


def create_stream_resampler(sample_rate: int) -> Resampler:
    """Converts to 16 kHz."""
    is_standard = sample_rate in STANDARD_RATES
    return PolyphaseResampler(sample_rate) if is_standard else create_storage_resampler(sample_rate)


def create_storage_resampler(sample_rate: int) -> Resampler:
    """Converts to 16 kHz, and preserves the band almost up to the Nyquist frequency."""
    return soxr.ResampleStream(sample_rate, WIDEBAND_SAMPLE_RATE, 1)


class _PolyphaseFilter(NamedTuple):
    weights: FloatArray  # (groups, window samples, GROUP_LENGTH)
    window_step: int  # input samples between the windows of consecutive groups
    half_length: int  # input samples on each side of an output
    input_period: int  # input samples after which the weights repeat
    output_period: int  # the same in output samples: groups * GROUP_LENGTH
    padding: FloatArray  # zeros that complete any period


@cache
def _design_filter(sample_rate: int) -> _PolyphaseFilter:
    """A Kaiser-windowed sinc. The first window starts `half_length` samples before its period."""
    rate_ratio = sample_rate / WIDEBAND_SAMPLE_RATE
    sinc_width = max(1, rate_ratio)
    half_length, window_step = math.ceil(HALF_LENGTH * sinc_width), int(GROUP_LENGTH * rate_ratio)
    phase_count = WIDEBAND_SAMPLE_RATE // math.gcd(sample_rate, WIDEBAND_SAMPLE_RATE)
    cycle_length = math.lcm(phase_count, GROUP_LENGTH)
    # BLAS needs rows that do not overlap, so a period is at least as long as a window.
    output_period = cycle_length * math.ceil((GROUP_LENGTH + 2 * half_length / rate_ratio) / cycle_length)
    centers = half_length + np.arange(output_period).reshape(-1, 1, GROUP_LENGTH) * rate_ratio
    centers -= window_step * np.arange(len(centers))[:, None, None]
    distances = np.arange(math.ceil(centers.max()) + half_length)[:, None] - centers
    is_tap = abs(distances) < half_length
    weights, distances = np.zeros(is_tap.shape), distances[is_tap]
    kaiser_window = np.i0(KAISER_BETA * np.sqrt(1 - (distances / half_length) ** 2))
    weights[is_tap] = np.sinc(distances / sinc_width) * kaiser_window
    input_period = output_period * sample_rate // WIDEBAND_SAMPLE_RATE
    return _PolyphaseFilter(
        # With the same gain in every phase, a DC offset stays constant.
        weights=(weights / weights.sum(axis=1, keepdims=True)).astype(np.float32),
        window_step=window_step,
        half_length=half_length,
        input_period=input_period,
        output_period=output_period,
        padding=np.zeros(input_period + is_tap.shape[1], np.float32),
    )


class PolyphaseResampler:
    """One stream's state. The output is aligned with the input, and is held back by about 1 ms."""

    def __init__(self, sample_rate: int) -> None:
        self._filter = _design_filter(sample_rate)
        self._history = np.zeros(self._filter.half_length, np.float32)  # from the open period's first window
        self._emitted_count = 0  # outputs of the open period

    def resample_chunk(self, samples: FloatArray, is_last: bool, /) -> FloatArray:
        weights, window_step, half_length, input_period, output_period, padding = self._filter
        group_count, window_length, _ = weights.shape
        input_count = len(self._history) + len(samples)
        complete_count = max(0, input_count - (1 if is_last else 2) * half_length)
        output_count = -(-complete_count * output_period // input_period)
        period_count = -(-output_count // output_period)
        # The open period is computed whole, from zero padding. Its incomplete outputs are discarded.
        padded = np.concatenate((self._history, samples, padding))
        strides = 4 * window_step, 4 * input_period, 4
        windows = np.ndarray((group_count, period_count, window_length), np.float32, padded, 0, strides)
        output = np.empty((period_count, group_count, GROUP_LENGTH), np.float32)
        np.matmul(windows, weights, out=output.swapaxes(0, 1))

        new_output = output.reshape(-1)[self._emitted_count : output_count]
        closed_count = complete_count // input_period
        self._history = padded[closed_count * input_period : input_count].copy()
        self._emitted_count = output_count - closed_count * output_period
        return new_output
