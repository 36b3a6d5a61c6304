"""What the pipeline returns, and how the two bands' scores are merged into it."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import msgspec
import numpy as np

from spkd.audio.framing import HOP_SECONDS
from spkd.features.frontend import FrameFeatures
from spkd.models.bundle import EmbeddedFrames
from spkd.models.calibration_features import CALIBRATION_FEATURES
from spkd.models.gallery import NO_SPEAKER, SpeakerGallery
from spkd.scoring.block_scores import BlockScores
from spkd.scoring.windows import WindowScores
from spkd.utils.arrays import BoolArray, FloatArray, IntArray, StructuredArray

NO_SCORE = -1e4


class BlockResult(msgspec.Struct, gc=False):
    """One trial's scores after one block. A trial is one claim, or one identification, on one stream."""

    speech_seconds: float = 0.0  # in this block
    peak_db: float = 0.0  # dBFS
    snr_db: float = 0.0
    effective_speech_seconds: float = 0.0  # in the long window
    top_speaker: str | None = None
    score: float = NO_SCORE  # calibrated
    normalized_score: float = 0.0  # the same before calibration
    is_calibrated: bool = True  # if not, the band or the enrollment is outside the calibration
    mean_llr: float = 0.0  # nats per frame
    runner_up: str | None = None
    runner_up_score: float = NO_SCORE
    scored_frame_count: int = 0  # in this block
    gated_frame_count: int = 0  # those that the P-value gate dropped for the top speaker
    voice_id: int = 0  # the same whenever this voice returns to the stream
    utterance_seconds: float = 0.0  # the latest speech, on which the voice was recognised
    change_log_odds: float = 0.0  # that this speech is another voice's
    has_speaker_changed: bool = False  # if so, the scores already describe the new voice
    is_silence_timeout: bool = False
    is_wideband: bool = False  # whether the wideband model gave the score

    @property
    def has_carried_evidence(self) -> bool:
        """Whether the score includes speech from before the latest utterance."""
        return self.effective_speech_seconds > self.utterance_seconds + 0.01


_SPEAKER_FIELDS = ("top_speaker", "runner_up")
BLOCK_RESULT_DTYPE = np.dtype(
    [
        (field.name, int if field.name in _SPEAKER_FIELDS else field.type)
        for field in msgspec.structs.fields(BlockResult)
    ],
    align=True,
)
"""In arrays, speakers are gallery indices."""


def iter_block_results(blocks: StructuredArray, gallery: SpeakerGallery) -> Iterator[BlockResult]:
    """blocks: of BLOCK_RESULT_DTYPE, in any shape."""
    records = blocks.ravel()
    columns = (
        gallery.get_names(records[field]) if field in _SPEAKER_FIELDS else records[field].tolist()
        for field in BlockResult.__struct_fields__
    )
    return map(BlockResult, *columns, strict=True)


class BatchResult(NamedTuple):
    """Rows are trials, in order of stream and claim."""

    blocks: StructuredArray  # (rows, blocks) of BLOCK_RESULT_DTYPE
    features: FrameFeatures
    speech_seconds: FloatArray  # (streams, blocks)
    frame_llrs: FloatArray  # (rows, blocks, frames): each selected frame's LLR for the top speaker
    is_dropped: BoolArray  # (rows, blocks, frames): by the P-value gate
    calibration_features: FloatArray  # (rows, blocks, features): for the top speaker
    embedded_frames: dict[str, EmbeddedFrames]  # by band name: the selected frames that it scored

    @property
    def trials_per_stream(self) -> int:
        return len(self.blocks) // len(self.speech_seconds)

    @classmethod
    def create_unscored(cls, features: FrameFeatures, trials_per_stream: int) -> Self:
        speech_seconds = features.is_speech.sum(axis=2) * HOP_SECONDS
        stream_count, block_count = speech_seconds.shape
        blocks = np.zeros((stream_count * trials_per_stream, block_count), BLOCK_RESULT_DTYPE)
        blocks["top_speaker"] = blocks["runner_up"] = NO_SPEAKER
        blocks["score"] = blocks["runner_up_score"] = NO_SCORE
        blocks["speech_seconds"] = speech_seconds.repeat(trials_per_stream, axis=0)
        blocks["peak_db"] = features.peak_db.repeat(trials_per_stream, axis=0)
        blocks["snr_db"] = features.energy_vad.snr_db.repeat(trials_per_stream, axis=0)
        frame_shape = (*blocks.shape, np.bincount(features.selected_frames.block_indices).max(initial=1))
        return cls(
            blocks=blocks,
            features=features,
            speech_seconds=speech_seconds,
            frame_llrs=np.zeros(frame_shape, np.float32),
            is_dropped=np.zeros(frame_shape, bool),
            calibration_features=np.zeros((*blocks.shape, len(CALIBRATION_FEATURES)), np.float32),
            embedded_frames={},
        )


class BandResult(NamedTuple):
    """One band's scores, for the rows that use it."""

    is_wideband: bool
    batch_rows: IntArray  # (rows,): their indices in the batch
    block_scores: BlockScores
    window_scores: WindowScores
    top_speakers: IntArray  # (rows, blocks, 2): gallery indices of the best and the second best
    calibrated_scores: FloatArray  # (rows, blocks, 2)
    calibration_features: FloatArray  # (rows, blocks, features): for the best
    is_calibrated: BoolArray  # (rows, blocks): for the best


def merge_band_result(batch: BatchResult, band: BandResult) -> None:
    """Writes a band's scores into the blocks where its top speaker outscores the other band's."""
    out, block_scores, window_scores = batch.blocks, band.block_scores, band.window_scores
    rows, blocks = np.nonzero(band.top_speakers[..., 0] != NO_SPEAKER)
    source, target = (rows, blocks), (band.batch_rows[rows], blocks)
    best, second = band.top_speakers[source].T
    best_score, second_score = band.calibrated_scores[source].T
    is_better = best_score > out["score"][target]

    # The runner-up is the better of the winning band's second speaker and the losing band's first.
    loser = np.where(is_better, out["top_speaker"][target], best)
    loser_score = np.minimum(out["score"][target], best_score)
    second = np.where(is_better, second, out["runner_up"][target])
    second_score = np.where(is_better, second_score, out["runner_up_score"][target])
    second_score = np.where(second == NO_SPEAKER, NO_SCORE, second_score)
    out["runner_up"][target] = np.where(loser_score > second_score, loser, second)
    out["runner_up_score"][target] = np.maximum(loser_score, second_score)

    rows, blocks = rows[is_better], blocks[is_better]
    source, target = (rows, blocks), (band.batch_rows[rows], blocks)
    is_top_candidate = block_scores.shortlist_indices[source] == window_scores.top_candidates[source][:, :1]
    shortlist_index = is_top_candidate.argmax(axis=1)
    is_dropped = block_scores.is_dropped[*source, :, shortlist_index]
    batch.frame_llrs[*target, : is_dropped.shape[1]] = block_scores.frame_llrs[*source, :, shortlist_index]
    batch.is_dropped[*target, : is_dropped.shape[1]] = is_dropped
    out["top_speaker"][target] = best[is_better]
    out["score"][target] = best_score[is_better]
    out["normalized_score"][target] = window_scores.tnorm_scores[*source, 0]
    out["is_calibrated"][target] = band.is_calibrated[source]
    batch.calibration_features[target] = band.calibration_features[source]
    out["effective_speech_seconds"][target] = window_scores.effective_speech_seconds[source]
    out["mean_llr"][target] = window_scores.mean_llr[source]
    out["scored_frame_count"][target] = block_scores.frame_counts[source]
    out["gated_frame_count"][target] = is_dropped.sum(axis=1)
    track = window_scores.track
    out["voice_id"][target] = track.voice_ids[source]
    out["utterance_seconds"][target] = track.utterance_seconds[source]
    out["change_log_odds"][target] = track.change_log_odds[source]
    out["has_speaker_changed"][target] = track.has_changed[source]
    out["is_wideband"][target] = band.is_wideband
