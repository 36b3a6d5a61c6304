"""Runs a clip through the engine against many speakers at once, and records what each trial did."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spkd.audio.buffer import AudioBuffer
from spkd.audio.files import open_audio
from spkd.audio.format import AudioFormat
from spkd.decision.trial import Trial
from spkd.engine import Claims, Stream, score_stream
from spkd.results import Decision, Verdict
from spkd.scoring.batch_result import BatchResult, BlockResult
from spkd.scoring.context import ScoringContext
from spkd.scoring.embedding_scores import RescoreResult
from spkd.utils.arrays import FloatArray, StructuredArray


class DecisionChange(NamedTuple):
    audio_seconds: float
    decision: Decision
    speaker: str | None


class TrialOutcome(NamedTuple):
    verdict: Verdict
    changes: list[DecisionChange]

    def get_first_seconds(self, decision: Decision) -> float:
        """The audio time at which `decision` was first given, or NaN if never."""
        return next((change.audio_seconds for change in self.changes if change.decision == decision), np.nan)


class ClipResult(NamedTuple):
    outcomes: list[TrialOutcome]  # one for each claim
    blocks: StructuredArray  # (claims, blocks) of BLOCK_RESULT_DTYPE, with the deciding model's scores
    speech_frame_count: int
    calibration_features: FloatArray  # (claims, blocks, features), of the same model


_RESCORED_FIELDS = ("score", "normalized_score", "effective_speech_seconds", "is_calibrated", "is_wideband")

type _RescoredBlock = tuple[BlockResult, RescoreResult]


class _RecordingStream(Stream):
    observes_batches = True

    def __init__(self, audio_format: AudioFormat) -> None:
        super().__init__(AudioBuffer(audio_format))
        self.changes: dict[Trial, list[DecisionChange]] = defaultdict(list)
        self.rescored_blocks: dict[Trial, list[_RescoredBlock]] = defaultdict(list)  # by speech block
        self.feature_batches: list[FloatArray] = []
        self.batches: list[StructuredArray] = []
        self.speech_frame_count = 0

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        self.batches.append(batch.blocks)
        self.feature_batches.append(batch.calibration_features)
        self.speech_frame_count += int(batch.features.is_speech.sum())

    def on_block(self, trial: Trial, block: BlockResult, end_seconds: float) -> None:
        if trial.rescorer and block.speech_seconds:
            self.rescored_blocks[trial].append(
                (trial.rescorer.last_rescored_block or block, trial.rescorer.last_result)
            )

    def on_decision(self, trial: Trial, audio_seconds: float) -> None:
        self.changes[trial].append(
            DecisionChange(audio_seconds, trial.decider.decision, trial.decider.speaker)
        )


def score_clip(
    context: ScoringContext, claims: Claims, audio_format: AudioFormat, chunks: Iterable[bytes]
) -> ClipResult:
    """Features are computed once, however many claims there are."""
    stream = _RecordingStream(audio_format)
    verdicts = score_stream(context, stream, claims, chunks)
    blocks = np.concatenate(stream.batches, axis=1)
    features = np.concatenate(stream.feature_batches, axis=1)
    for trial, block_row, feature_row in zip(stream.trials, blocks, features, strict=True):
        if trial.rescorer and (final_block := trial.rescorer.last_rescored_block):
            rescored = [*stream.rescored_blocks[trial][:-1], (final_block, trial.rescorer.last_result)]
            for index, (block, result) in zip(
                np.flatnonzero(block_row["speech_seconds"]), rescored, strict=True
            ):
                for field in _RESCORED_FIELDS:
                    block_row[field][index] = getattr(block, field)
                feature_row[index] = result[0].calibration_features if result else 0
    outcomes = [
        TrialOutcome(verdict, stream.changes[trial])
        for verdict, trial in zip(verdicts, stream.trials, strict=True)
    ]
    return ClipResult(outcomes, blocks, stream.speech_frame_count, features)


def score_file(context: ScoringContext, claims: Claims, path: Path) -> ClipResult:
    with open_audio(path) as (audio_format, chunks):
        return score_clip(context, claims, audio_format, chunks)
