"""Scores enrollment audio against other enrollment audio, through the engine."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.engine import Stream, score_stream
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import UNCALIBRATED, Calibration
from spkd.models.gallery import NO_SPEAKER, SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.models.speaker_model import SpeakerModel
from spkd.scoring.batch_result import BatchResult
from spkd.scoring.context import ScoringContext
from spkd.utils.arrays import FloatArray, StructuredArray

WAVEFORM_FORMAT = AudioFormat(WIDEBAND_SAMPLE_RATE, "f32le")
SEGMENT_LENGTH, MAX_SEGMENT_COUNT = 5 * WIDEBAND_SAMPLE_RATE, 7
"""An excerpt has at most this many segments of this many samples, which bounds a comparison's cost."""
MIN_RELATIVE_SEGMENT_SPEECH = 0.3
"""As a fraction of the speech in the segment that has the most."""


class VoiceSample(NamedTuple):
    excerpt: FloatArray  # (samples,) at 16 kHz
    model: SpeakerModel  # adapted from the excerpt


class _BlockCollector(Stream):
    observes_batches = True

    def __init__(self) -> None:
        super().__init__(AudioBuffer(WAVEFORM_FORMAT))
        self.batches: list[StructuredArray] = []

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        self.batches.append(batch.blocks)


def load_comparison_calibration(bundle: ModelBundle) -> Calibration:
    """A model can enroll before it is calibrated. Every score is then 0, which decides nothing."""
    try:
        return load_calibration(bundle.model_id)
    except SpkdError as error:
        if error.code != "uncalibrated":
            raise
        return Calibration(weights={}, thresholds=UNCALIBRATED.thresholds)


def select_excerpt(bundle: ModelBundle, waveforms: Sequence[FloatArray]) -> list[FloatArray]:
    """Returns parts of `waveforms`, evenly spread over their speech. All are (samples,) at 16 kHz."""
    if sum(map(len, waveforms)) <= SEGMENT_LENGTH * MAX_SEGMENT_COUNT:
        return list(waveforms)
    segments = [
        (index, waveform[start : start + SEGMENT_LENGTH])
        for index, waveform in enumerate(waveforms)
        for start in range(0, len(waveform), SEGMENT_LENGTH)
    ]
    durations = np.array(
        [bundle.front_end.extract_utterance_features(samples).speech_seconds for _, samples in segments]
    )
    candidates = np.flatnonzero(durations >= MIN_RELATIVE_SEGMENT_SPEECH * durations.max())
    selected = np.unique(np.quantile(candidates, np.linspace(0, 1, MAX_SEGMENT_COUNT), method="nearest"))
    groups = groupby((segments[int(index)] for index in selected), key=lambda segment: segment[0])
    return [np.concatenate([samples for _, samples in group]) for _, group in groups]


def build_voice_sample(bundle: ModelBundle, waveforms: Sequence[FloatArray]) -> VoiceSample:
    parts = select_excerpt(bundle, waveforms)
    return VoiceSample(excerpt=np.concatenate(parts), model=adapt_speaker_model(bundle, parts))


def score_waveforms(
    bundle: ModelBundle,
    calibration: Calibration,
    speaker_models: Mapping[str, SpeakerModel],
    waveforms: Sequence[FloatArray],
) -> FloatArray:
    """Returns (waveforms, speakers): each calibrated score where it covers the most speech, or else 0."""
    context = ScoringContext(bundle, calibration, SpeakerGallery(bundle, speaker_models).replace_site({}))
    scores = []
    for waveform in waveforms:
        score_stream(context, stream := _BlockCollector(), list(speaker_models), [waveform.tobytes()])
        blocks = np.concatenate(stream.batches, axis=1)
        best = blocks[np.arange(len(blocks)), blocks["effective_speech_seconds"].argmax(axis=1)]
        scores.append(np.where(best["top_speaker"] == NO_SPEAKER, 0.0, best["score"]))
    return np.array(scores)


def compare_voice_samples(
    bundle: ModelBundle, calibration: Calibration, first: Sequence[VoiceSample], second: Sequence[VoiceSample]
) -> FloatArray:
    """Returns (first, second) log-likelihood ratios, in nats: the mean of both scoring directions."""

    def score_direction(tests: Sequence[VoiceSample], references: Sequence[VoiceSample]) -> FloatArray:
        models = {str(index): sample.model for index, sample in enumerate(references)}
        return score_waveforms(bundle, calibration, models, [sample.excerpt for sample in tests])

    return (score_direction(first, second) + score_direction(second, first).T) / 2
