"""Composes the front end: MFCCs and deltas, VAD, CMN, bandwidth detection and frame selection."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spkd.audio.buffer import AudioChunk, build_final_chunk
from spkd.audio.framing import DELTA_CONTEXT_FRAMES, FRAMES_PER_BLOCK, HOP_SECONDS, WIDEBAND_SAMPLE_RATE
from spkd.features import bandwidth, cmn, energy_vad, frame_selection, pauses, speech_classifier
from spkd.features.energy_vad import EnergyVadResult
from spkd.features.frame_selection import SelectedFrames
from spkd.features.mfcc import (
    CEPSTRUM_COUNT,
    COLUMN_COUNT,
    ENERGY_COLUMN,
    FEATURE_DIMENSION,
    SUBBAND_ENERGY_COLUMNS,
    WINDOW_LOSS_DB,
    MfccExtractor,
    compute_deltas,
)
from spkd.features.speech_classifier import SpeechClassifier
from spkd.utils.arrays import BoolArray, FloatArray, StructuredArray, clip_magnitude

MAX_LEVEL_DELTA_DB = 18.0
"""Per frame. Speech stays below it, but a step from digital silence would be an outlier."""
_NARROWBAND_CEPSTRUM_COUNT = ENERGY_COLUMN - CEPSTRUM_COUNT
_DELTA_WEIGHTS = np.array([1 / _NARROWBAND_CEPSTRUM_COUNT] * _NARROWBAND_CEPSTRUM_COUNT + [0], np.float32)
"""Averages the speech classifier's input columns, except c0."""

FRONT_END_STATE_DTYPE = np.dtype(
    [
        ("frame_count", np.int64),
        ("delta_context", np.float32, (2 * DELTA_CONTEXT_FRAMES, COLUMN_COUNT)),
        *cmn.STATE_FIELDS,
        *energy_vad.STATE_FIELDS,
        *speech_classifier.STATE_FIELDS,
        *bandwidth.STATE_FIELDS,
        *pauses.STATE_FIELDS,
        *frame_selection.STATE_FIELDS,
    ],
    align=True,
)


class FrameFeatures(NamedTuple):
    """The features of every frame in a chunk, delayed by DELTA_CONTEXT_FRAMES."""

    features: FloatArray  # (streams, frames, FEATURE_DIMENSION)
    delta_magnitude: FloatArray  # (streams, frames): the mean absolute delta of the narrowband cepstra
    is_speech: BoolArray  # (streams, blocks, FRAMES_PER_BLOCK): passed both stages of the VAD
    is_wideband: BoolArray  # (streams, blocks)
    follows_pause: BoolArray  # (streams, blocks)
    peak_db: FloatArray  # (streams, blocks): the loudest frame's narrowband power, in dBFS
    energy_vad: EnergyVadResult
    block_features: FloatArray  # (streams, blocks, features): the speech classifier's input
    selected_frames: SelectedFrames


class UtteranceFeatures(NamedTuple):
    features: FloatArray  # (selected frames, FEATURE_DIMENSION)
    speech_seconds: float
    active_seconds: float  # passed the energy VAD: speech and other sounds
    is_wideband: bool
    snr_db: float


@dataclass(frozen=True)
class FrontEnd:
    mfcc: MfccExtractor
    speech_classifier: SpeechClassifier

    def extract_features(self, chunk: AudioChunk, state: StructuredArray) -> FrameFeatures:
        """state: (streams,) of FRONT_END_STATE_DTYPE, updated in place. It starts as zeros."""
        cepstra = self.mfcc.compute_cepstra(chunk.samples, chunk.sample_rate)
        stream_count, frame_count, _ = cepstra.shape
        block_shape = (stream_count, frame_count // FRAMES_PER_BLOCK, FRAMES_PER_BLOCK)
        past_counts, valid_counts = state["frame_count"], chunk.valid_frame_counts
        cepstra, deltas = compute_deltas(cepstra, past_counts, valid_counts, state["delta_context"])
        frame_indices = np.arange(frame_count) - DELTA_CONTEXT_FRAMES
        is_valid = (frame_indices >= -past_counts[:, None]) & (frame_indices < valid_counts[:, None])
        past_counts += frame_count

        cepstra = cepstra.reshape(*block_shape, COLUMN_COUNT)
        abs_deltas = np.abs(deltas[..., speech_classifier.INPUT_COLUMNS])
        vad = energy_vad.detect_activity(
            cepstra[..., ENERGY_COLUMN], is_valid.reshape(block_shape), state["energy_histogram"]
        )
        block_features = speech_classifier.compute_block_features(
            cepstra, abs_deltas.reshape(*block_shape, -1), vad
        )
        is_speech_block = self.speech_classifier.classify_blocks(block_features, state["smoothed_logit"])
        is_speech = vad.is_active & is_speech_block[..., None]

        features = np.empty((stream_count, frame_count, FEATURE_DIMENSION), np.float32)
        features[..., :CEPSTRUM_COUNT] = cmn.apply_cmn(
            cepstra[..., :CEPSTRUM_COUNT], is_speech, state["cepstral_sums"]
        )
        features[..., CEPSTRUM_COUNT:] = deltas[..., :CEPSTRUM_COUNT]
        features[..., -1] = clip_magnitude(features[..., -1], MAX_LEVEL_DELTA_DB)
        delta_magnitude = (abs_deltas.reshape(-1, len(_DELTA_WEIGHTS)) @ _DELTA_WEIGHTS).reshape(
            is_valid.shape
        )
        if chunk.sample_rate == WIDEBAND_SAMPLE_RATE:
            is_wideband = bandwidth.detect_wideband(cepstra, is_speech, state["subband_moments"])
        else:
            is_wideband = np.zeros_like(is_speech_block)
        return FrameFeatures(
            features=features,
            delta_magnitude=delta_magnitude,
            is_speech=is_speech,
            is_wideband=is_wideband,
            follows_pause=pauses.detect_pause_ends(is_speech, state["pause_frame_count"]),
            peak_db=cepstra[..., SUBBAND_ENERGY_COLUMNS.start].max(axis=2) + WINDOW_LOSS_DB,
            energy_vad=vad,
            block_features=block_features,
            selected_frames=frame_selection.select_frames(features, delta_magnitude, is_speech, state),
        )

    def extract_waveform_features(self, waveform: FloatArray) -> FrameFeatures:
        """waveform: (samples,) at 16 kHz, processed as one whole stream."""
        chunk = build_final_chunk(waveform, WIDEBAND_SAMPLE_RATE)
        return self.extract_features(chunk, np.zeros(1, FRONT_END_STATE_DTYPE))

    def extract_utterance_features(self, waveform: FloatArray) -> UtteranceFeatures:
        """waveform: (samples,) at 16 kHz."""
        frames = self.extract_waveform_features(waveform)
        speech_counts = frames.is_speech.sum(axis=2)
        return UtteranceFeatures(
            features=frames.selected_frames.features,
            speech_seconds=float(speech_counts.sum() * HOP_SECONDS),
            active_seconds=float(frames.energy_vad.is_active.sum() * HOP_SECONDS),
            is_wideband=bool(speech_counts[frames.is_wideband].sum() > speech_counts.sum() / 2),
            snr_db=float(np.average(frames.energy_vad.snr_db, weights=speech_counts + 1e-9)),
        )
