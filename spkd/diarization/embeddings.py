"""The embeddings that are clustered: the GMM's for units, and the neural model's for longer intervals."""

from typing import NamedTuple

import numpy as np

from spkd.audio.pcm import decode_samples
from spkd.diarization.recording import FrameBatch, RecordingBuffer
from spkd.diarization.segmentation import LabelledTurns, Units
from spkd.diarization.statistics import Statistics, add_rows
from spkd.models.bundle import BandModel
from spkd.models.embedding import EmbeddingExtractor
from spkd.utils.arrays import FloatArray


class UnitEmbeddings(NamedTuple):
    """Two views of the same units."""

    local: Statistics  # by frames; includes the channel, which separates speakers within one recording
    speaker: Statistics  # by seconds; its cosine compares across recordings


def embed_units(band_model: BandModel, batches: list[FrameBatch], units: Units) -> UnitEmbeddings:
    ubm, frame_counts = band_model.ubm, np.diff(units.frame_offsets).astype(np.float32)
    unit_indices, start = np.arange(len(frame_counts)).repeat(frame_counts.astype(int)), 0
    inverse_stds = 1 / np.sqrt(ubm.stats_variances)
    whitening = np.hstack((inverse_stds, ubm.stats_means * inverse_stds))  # (components, 2 * dimensions)
    parts = speaker_sums, residual_sums = [
        np.zeros((len(frame_counts), size), np.float32)
        for size in (band_model.embedder.size, ubm.means.shape[1])
    ]
    for features, embedded_frames in batches:
        alignment, embeddings = embedded_frames.get(band_model.band.name) or band_model.embed_frames(features)
        mixed_whitening = alignment.posteriors[:, None] @ whitening.take(alignment.components, axis=0)
        scales, shifts = np.hsplit(mixed_whitening[:, 0], 2)
        batch_units = unit_indices[start : (start := start + len(features))]
        add_rows(speaker_sums, batch_units, embeddings)
        add_rows(residual_sums, batch_units, alignment.frames[:, :-1] * scales - shifts)
    local_sums = np.hstack([_standardize_sums(sums, frame_counts) for sums in parts]) / len(parts) ** 0.5
    return UnitEmbeddings(
        Statistics(local_sums, frame_counts), Statistics(speaker_sums, units.speech_seconds)
    )


def embed_turns(
    extractor: EmbeddingExtractor, buffer: RecordingBuffer, turns: LabelledTurns, is_wideband: bool
) -> Statistics:
    """Returns the neural embeddings, weighted by seconds of speech."""
    audio_format = buffer.recording_format
    embeddings = [
        extractor.extract_embedding(
            decode_samples(buffer.read_intervals([interval]), audio_format).tobytes(),
            audio_format.rate,
            is_wideband,
        )
        for interval in turns.intervals
    ]
    return Statistics(np.array(embeddings) * turns.speech_seconds[:, None], turns.speech_seconds)


def _standardize_sums(sums: FloatArray, frame_counts: FloatArray) -> FloatArray:
    """Centres (units, dimensions) sums, and scales one speaker's frames to a total variance of 1.

    Neighbouring units mostly have one speaker, so their differences give that variance without any labels.
    """
    centered = sums - frame_counts[:, None] * (sums.sum(axis=0) / frame_counts.sum())
    differences = np.diff(centered / frame_counts[:, None], axis=0)
    variances = np.vecdot(differences, differences) / (1 / frame_counts[1:] + 1 / frame_counts[:-1])
    return centered / np.sqrt(variances.sum() / max(1, len(variances)) + 1e-12)
