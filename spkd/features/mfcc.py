"""Incremental MFCCs and deltas, for both bands from one spectrum.

The FFT size equals the frame length, so the bins lie at the same frequencies at 8 and 16 kHz and one filter
bank serves both rates. The periodic Hann window keeps a DC offset out of every filter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from spkd.audio.framing import (
    DELTA_CONTEXT_FRAMES,
    FRAMES_PER_BLOCK,
    NARROWBAND_SAMPLE_RATE,
    WIDEBAND_SAMPLE_RATE,
    count_frames,
    get_frame_length,
    get_hop_length,
)
from spkd.features.block_matrix import BlockMatrix
from spkd.utils.arrays import BoolArray, FloatArray, IntArray, SampleArray, get_sample_scale, view_windows


class Band(NamedTuple):
    name: str  # public, and a stored key
    low_hz: int
    high_hz: int
    filter_count: int
    cepstral_columns: slice  # the output columns with its cepstra, from c1 up


WIDEBAND = Band("wide", 50, 7000, 46, slice(0, 24))
NARROWBAND = Band("telephone", 120, 3800, 32, slice(24, 46))
BANDS = (WIDEBAND, NARROWBAND)

# The first columns are the speaker features, computed above the spectral floor: both bands' cepstra and the
# narrowband c0. The others feed the VAD, frame selection and bandwidth detection, and have no floor: the
# narrowband cepstra and c0 again, then sub-band energies. c0 and the energies are in dB.
SUBBANDS_HZ = ((120, 3800), (2200, 3400), (4600, 5800), (6200, 7000))
LEVEL_COLUMN = NARROWBAND.cepstral_columns.stop
CEPSTRUM_COUNT = LEVEL_COLUMN + 1
ENERGY_COLUMN = CEPSTRUM_COUNT + LEVEL_COLUMN - NARROWBAND.cepstral_columns.start
COLUMN_COUNT = ENERGY_COLUMN + 1 + len(SUBBANDS_HZ)
SUBBAND_ENERGY_COLUMNS = slice(ENERGY_COLUMN + 1, COLUMN_COUNT)
FEATURE_DIMENSION = 2 * CEPSTRUM_COUNT
"""A feature vector holds the speaker features, then their deltas."""

MASKING_DB, MASKING_SLOPE_DB = 14.0, 2.0
"""Each filter masks the others from this far below its own level, and lower by the slope per filter."""
WHITE_FLOOR_DB = 40.0
"""Below the frame's narrowband level."""
POWER_FLOOR = 1e-22
WINDOW_LOSS_DB = 7.3
"""A sub-band energy lies this far under the signal's power, from the window and the one-sided spectrum."""
_FRAMES_PER_TILE = 576
"""Spectra are the bulk of the data. This many fit in the processor's cache."""
_FILTER_BLOCK_STARTS = (16, 34, 36, 52, 68)
"""In `_CepstralTransform`'s order of filters: about 16 neighbouring ones share a matrix product."""


@dataclass(frozen=True)
class MfccExtractor:
    filter_bank: FloatArray  # (bins, filters)
    floor_matrix: FloatArray  # (filters, mel filters): adds the spectral floor to the mel energies
    dct_matrix: FloatArray  # (filters, CEPSTRUM_COUNT + sub-bands)

    @classmethod
    def design(cls) -> Self:
        """Builds the matrices. Models store them, which keeps scipy's import out of start-up."""
        from python_speech_features import get_filterbanks
        from scipy.fft import dct

        fft_size = get_frame_length(WIDEBAND_SAMPLE_RATE)
        frequencies = np.fft.rfftfreq(fft_size, 1 / WIDEBAND_SAMPLE_RATE)
        filters = [
            get_filterbanks(band.filter_count, fft_size, WIDEBAND_SAMPLE_RATE, band.low_hz, band.high_hz)
            for band in BANDS
        ]
        filters += [(frequencies >= low) & (frequencies <= high) for low, high in SUBBANDS_HZ]
        filter_bank = np.vstack(filters).T

        dct_matrix = np.zeros((filter_bank.shape[1], CEPSTRUM_COUNT + len(SUBBANDS_HZ)))
        wideband_rows = slice(0, WIDEBAND.filter_count)
        narrowband_rows = slice(wideband_rows.stop, wideband_rows.stop + NARROWBAND.filter_count)
        for band, rows in zip(BANDS, (wideband_rows, narrowband_rows), strict=True):
            columns = band.cepstral_columns
            basis = dct(np.eye(band.filter_count), norm="ortho")
            dct_matrix[rows, columns] = basis[:, 1 : columns.stop - columns.start + 1]
        db_per_nat = 10 / np.log(10)
        dct_matrix[narrowband_rows, LEVEL_COLUMN] = db_per_nat / NARROWBAND.filter_count
        dct_matrix[narrowband_rows.stop :, CEPSTRUM_COUNT:] = db_per_nat * np.eye(len(SUBBANDS_HZ))
        bin_count = np.flatnonzero(filter_bank.any(axis=1))[-1] + 1
        return cls(
            filter_bank=filter_bank[:bin_count].astype(np.float32),
            floor_matrix=_design_floor(filter_bank.sum(axis=0), (wideband_rows, narrowband_rows)),
            dct_matrix=dct_matrix.astype(np.float32),
        )

    @cached_property
    def _transforms(self) -> dict[int, _CepstralTransform]:
        return {
            rate: _CepstralTransform(self, rate) for rate in (NARROWBAND_SAMPLE_RATE, WIDEBAND_SAMPLE_RATE)
        }

    def compute_cepstra(self, samples: SampleArray, sample_rate: int) -> FloatArray:
        """samples: (streams, samples) at 8 or 16 kHz. Returns (streams, frames, COLUMN_COUNT).

        At 8 kHz the wideband cepstra are zeros.
        """
        transform = self._transforms[sample_rate]
        is_audible = _find_audible_streams(samples)
        if np.count_nonzero(is_audible) > 0.95 * len(samples):  # skipping so few would not pay for the copy
            return transform.compute_cepstra(samples)
        cepstra = np.empty(
            (len(samples), count_frames(samples.shape[1], sample_rate), COLUMN_COUNT), np.float32
        )
        cepstra[:] = transform.silent_cepstra
        cepstra[is_audible] = transform.compute_cepstra(samples[is_audible])
        return cepstra


def _find_audible_streams(samples: SampleArray) -> BoolArray:
    """Returns (streams,): False for digital silence. Two samples settle almost every other stream."""
    is_audible = np.logical_or(samples[:, 0], samples[:, -1])
    if np.count_nonzero(is_audible) < len(samples):
        is_audible[~is_audible] = samples[~is_audible].any(axis=1)
    return is_audible


class _CepstralTransform:
    """An extractor's matrices for one sample rate, arranged for speed.

    Frames are columns, so that every range of bins or filters is contiguous. The rows of the work array are
    the floored mel energies, then the unfloored narrowband and sub-band ones, then the unfloored wideband
    ones. So each matrix is block-sparse, and one range of rows needs the logarithm.
    """

    def __init__(self, extractor: MfccExtractor, sample_rate: int) -> None:
        self._frame_length, self._hop_length = get_frame_length(sample_rate), get_hop_length(sample_rate)
        self._window = np.hanning(self._frame_length + 1)[:-1].astype(np.float32)
        self._bin_count = min(len(extractor.filter_bank), self._frame_length // 2 + 1)
        filter_count, mel_count = extractor.floor_matrix.shape
        wideband_filters, other_filters = np.split(np.arange(filter_count), [WIDEBAND.filter_count])
        if sample_rate == NARROWBAND_SAMPLE_RATE:
            wideband_filters = wideband_filters[:0]
        filters = np.concatenate((other_filters, wideband_filters))
        mel_filters = np.concatenate((wideband_filters, other_filters[other_filters < mel_count]))
        self._log_row_count = len(mel_filters) + len(other_filters)

        narrowband_column = NARROWBAND.cepstral_columns.start
        dct_matrix = np.zeros((self._log_row_count, COLUMN_COUNT), np.float32)
        dct_matrix[: len(mel_filters), :CEPSTRUM_COUNT] = extractor.dct_matrix[mel_filters, :CEPSTRUM_COUNT]
        dct_matrix[len(mel_filters) :, CEPSTRUM_COUNT:] = extractor.dct_matrix[
            other_filters, narrowband_column:
        ]
        self._dct = BlockMatrix(dct_matrix, (narrowband_column, CEPSTRUM_COUNT))
        self._floor = BlockMatrix(
            extractor.floor_matrix[np.ix_(filters, mel_filters)], [len(wideband_filters)]
        )
        self._filter_bank = BlockMatrix(
            extractor.filter_bank[: self._bin_count, filters], _FILTER_BLOCK_STARTS
        )
        self.silent_cepstra = self.compute_cepstra(np.zeros((1, self._frame_length), np.float32))

    def compute_cepstra(self, samples: SampleArray) -> FloatArray:
        """samples: (streams, samples). Returns (streams, frames, COLUMN_COUNT)."""
        frames = view_windows(samples, self._frame_length, self._hop_length)
        stream_count, frame_count, _ = frames.shape
        window = self._window * get_sample_scale(samples)
        cepstra = np.empty((stream_count, frame_count, COLUMN_COUNT), np.float32)
        streams_per_tile = max(1, _FRAMES_PER_TILE // frame_count)
        for first_stream in range(0, stream_count, streams_per_tile):
            streams = slice(first_stream, first_stream + streams_per_tile)
            for first_frame in range(0, frame_count, _FRAMES_PER_TILE):
                tile = streams, slice(first_frame, first_frame + _FRAMES_PER_TILE)
                windowed = frames[tile].astype(np.float32, order="C").reshape(-1, self._frame_length)
                windowed *= window
                self._transform_frames(windowed, cepstra[tile].reshape(-1, COLUMN_COUNT))
        return cepstra

    def _transform_frames(self, frames: FloatArray, out: FloatArray) -> None:
        """frames: (frames, samples), windowed; out: (frames, COLUMN_COUNT)."""
        spectra = np.empty((self._frame_length // 2 + 1, len(frames)), np.complex64)
        # Without a `norm`, numpy converts to float64, which is slow.
        np.fft.rfft(frames, norm="forward", out=spectra.T)
        power = np.abs(spectra[: self._bin_count])
        power *= power
        mel_count = self._floor.output_count
        rows = np.empty((mel_count + self._filter_bank.output_count, len(frames)), np.float32)
        energies, log_energies = rows[mel_count:], rows[: self._log_row_count]
        self._filter_bank.multiply_columns(power, out=energies)
        energies += POWER_FLOOR
        self._floor.multiply_columns(energies, out=rows)
        np.log(log_energies, out=log_energies)
        self._dct.multiply_columns(log_energies, out=out.T)


def _design_floor(filter_widths: FloatArray, band_rows: Sequence[slice]) -> FloatArray:
    """Returns (filters, mel filters), for a floor that follows each frame's own spectrum.

    A perceptual codec zeroes the bands that their neighbours mask. Without the floor those gaps dominate the
    log spectrum, and any two voices through one codec look alike.
    """
    mel_count = band_rows[-1].stop
    gains = np.zeros((len(filter_widths), mel_count))
    for rows in band_rows:
        indices = np.arange(rows.stop - rows.start)
        gains[rows, rows] = 10 ** ((MASKING_DB + MASKING_SLOPE_DB * abs(indices[:, None] - indices)) / -10)
    gains[mel_count] = 10 ** (WHITE_FLOOR_DB / -10)  # the first sub-band spans the narrow band
    gains *= filter_widths[:mel_count] / filter_widths[:, None]
    return (gains + np.eye(*gains.shape)).astype(np.float32)


def _design_delta_matrix() -> FloatArray:
    """Returns (FRAMES_PER_BLOCK, the frames of a block and its context): a regression slope in each row."""
    offsets = np.arange(-DELTA_CONTEXT_FRAMES, DELTA_CONTEXT_FRAMES + 1)
    rows = [np.convolve(impulse, offsets / (offsets @ offsets)) for impulse in np.eye(FRAMES_PER_BLOCK)]
    return np.array(rows, np.float32)


_DELTA_MATRIX = _design_delta_matrix()


def compute_deltas(
    cepstra: FloatArray, past_frame_counts: IntArray, valid_frame_counts: IntArray, context: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Returns the cepstra delayed by DELTA_CONTEXT_FRAMES, and their deltas: each (streams, frames, columns).

    cepstra: whole blocks. past_frame_counts: (streams,), the frames before this chunk. valid_frame_counts:
    (streams,), this chunk's frames that are not padding. context: (streams, 2 * DELTA_CONTEXT_FRAMES,
    columns), updated in place. A stream's first and last frames are repeated at its edges.
    """
    frame_count, delay = cepstra.shape[1], DELTA_CONTEXT_FRAMES
    if np.count_nonzero(is_new := past_frame_counts == 0):
        context[is_new] = cepstra[is_new, :1]
    frames = np.concatenate((context, cepstra), axis=1)
    if len(ending_streams := (valid_frame_counts < frame_count).nonzero()[0]):
        last_valid_indices = valid_frame_counts[ending_streams, None] + 2 * delay - 1
        source_indices = np.arange(frame_count + 2 * delay).clip(max=last_valid_indices)
        frames[ending_streams] = frames[ending_streams[:, None], source_indices]
    context[:] = frames[:, frame_count:]
    deltas = _DELTA_MATRIX @ view_windows(frames, _DELTA_MATRIX.shape[1], FRAMES_PER_BLOCK)
    return frames[:, delay:-delay], deltas.reshape(cepstra.shape)
