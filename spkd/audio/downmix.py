"""Mixes channels to mono, and inverts a channel whose polarity would cancel the others."""

import numpy as np

from spkd.utils.arrays import FloatArray

MIN_CANCELLATION_RATIO = 3.0
"""A channel is inverted while the difference has this many times the energy of the sum: at equal levels, a
correlation below -0.5. Independent channels, such as the two sides of a call, have a ratio near 1."""
DECAY_PER_SECOND = 0.5
PROBES_PER_SECOND = 2000
"""The energies are estimated from this many samples, which costs far less than using all of them."""


class Downmixer:
    """One stream's state. It has no latency, and its output does not depend on how the input is chunked."""

    def __init__(self, channel_count: int, sample_rate: int) -> None:
        self._adders = [_PolarityCorrectingAdder(sample_rate) for _ in range(channel_count - 1)]

    def sum_channels(self, samples: FloatArray) -> FloatArray:
        """samples: (samples * channels,), interleaved. Returns their sum, (samples,)."""
        if not len(samples):
            return samples
        channel_count = len(self._adders) + 1
        total = samples[::channel_count]
        for channel_index, adder in enumerate(self._adders, start=1):
            total = adder.add_channel(total, samples[channel_index::channel_count])
        return total


class _PolarityCorrectingAdder:
    def __init__(self, sample_rate: int) -> None:
        self._probe_step = sample_rate // PROBES_PER_SECOND
        self._samples_until_probe, self._probes_until_decay = 1, PROBES_PER_SECOND
        self._last_samples = 0.0, 0.0
        self._margin = 0.0  # negative while the channel is inverted

    def add_channel(self, total: FloatArray, channel: FloatArray) -> FloatArray:
        """Both are (samples,), and not empty. Returns their sum or their difference, sample by sample."""
        first_probe, step = self._samples_until_probe, self._probe_step
        self._samples_until_probe = (first_probe - len(total)) % step
        # The energies are of first differences, so that DC offsets and hum do not decide the polarity.
        total_slopes = _compute_slopes(total, self._last_samples[0], first_probe, step)
        channel_slopes = _compute_slopes(channel, self._last_samples[1], first_probe, step)
        self._last_samples = total[-1], channel[-1]
        sums, differences = total_slopes + channel_slopes, total_slopes - channel_slopes
        difference_energy = float(differences.dot(differences))
        if self._margin >= difference_energy and len(sums) < self._probes_until_decay:
            # The usual case: no probe can make the margin negative, so only its final value is needed.
            self._margin += MIN_CANCELLATION_RATIO * float(sums.dot(sums)) - difference_energy
            self._probes_until_decay -= len(sums)
            return total + channel
        is_inverted = self._accumulate_margins(MIN_CANCELLATION_RATIO * sums**2 - differences**2) < 0
        if not np.count_nonzero(is_inverted):
            return total + channel
        is_inverted = is_inverted.repeat(step)[step - first_probe :][: len(total)]
        return np.where(is_inverted, total - channel, total + channel)

    def _accumulate_margins(self, increments: FloatArray) -> FloatArray:
        """A cumulative sum that decays after each second. Returns (1 + probes,), from the previous margin."""
        margins, start = np.empty(1 + len(increments)), 0
        margins[0], margins[1:] = self._margin, increments
        while start < len(increments):
            span = margins[start : start + 1 + self._probes_until_decay]
            np.add.accumulate(span, out=span)
            start += len(span) - 1
            self._probes_until_decay -= len(span) - 1
            if not self._probes_until_decay:
                self._probes_until_decay = PROBES_PER_SECOND
                span[-1] *= DECAY_PER_SECOND
        self._margin = margins[-1]
        return margins


def _compute_slopes(samples: FloatArray, previous_sample: float, start: int, step: int) -> FloatArray:
    """The first differences at `samples[start::step]`."""
    if start:
        return samples[start::step] - samples[start - 1 : -1 : step]
    slopes = samples[::step].copy()
    slopes[0] -= previous_sample
    slopes[1:] -= samples[step - 1 : -1 : step]
    return slopes
