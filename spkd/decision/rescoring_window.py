"""One voice's recent audio, and the neural model's latest result on it."""

import copy
from collections import deque
from typing import NamedTuple, Self

import numpy as np

from spkd.scoring.batch_result import BlockResult
from spkd.scoring.embedding_scores import RescoreRequest, RescoreResult
from spkd.utils.arrays import FloatArray

MAX_BLOCK_COUNT = 32
LEVEL_FRAME_SECONDS, LEVEL_SMOOTHING_FRAME_COUNT, TRIM_MARGIN_FRAME_COUNT = 0.01, 15, 8
FOREGROUND_QUANTILE, BACKGROUND_DB = 0.9, -6.0
MIN_TRIMMED_FRAME_COUNT, MAX_TRIMMED_FRAME_COUNT_PER_SIDE, MIN_KEPT_FRACTION = 15, 75, 0.5
"""The limits keep one loud word from earning an accept for a quieter speaker's whole command."""


def trim_background(request: RescoreRequest) -> RescoreRequest | None:
    """Cuts the quieter audio before and after the loudest talker. Returns None if there is little of it.

    The VAD keeps a television or a second talker, and where those are alone they dominate the embedding.
    """
    waveform = np.frombuffer(request.samples, np.float32)
    frame_length = round(LEVEL_FRAME_SECONDS * request.sample_rate)
    if (frame_count := len(waveform) // frame_length) <= LEVEL_SMOOTHING_FRAME_COUNT:
        return None
    frames = waveform[: frame_count * frame_length].reshape(frame_count, frame_length)
    powers = np.convolve(frames.var(axis=1), np.ones(LEVEL_SMOOTHING_FRAME_COUNT), "same")
    min_power = np.quantile(powers, FOREGROUND_QUANTILE) * 10 ** (BACKGROUND_DB / 10)
    first, last = np.flatnonzero(powers >= min_power)[[0, -1]]
    start = np.clip(first - TRIM_MARGIN_FRAME_COUNT, 0, MAX_TRIMMED_FRAME_COUNT_PER_SIDE)
    end = max(last + 1 + TRIM_MARGIN_FRAME_COUNT, frame_count - MAX_TRIMMED_FRAME_COUNT_PER_SIDE)
    kept_frames = frames[start:end]
    if not MIN_KEPT_FRACTION * frame_count < len(kept_frames) <= frame_count - MIN_TRIMMED_FRAME_COUNT:
        return None
    speech_seconds = min(request.speech_seconds, len(kept_frames) * LEVEL_FRAME_SECONDS)
    return request._replace(samples=kept_frames.tobytes(), speech_seconds=speech_seconds)


class SpeechBlock(NamedTuple):
    block: BlockResult
    samples: FloatArray  # (samples,): the block's, after those of the pause before it


class RescoringWindow:
    def __init__(self) -> None:
        self.blocks: deque[SpeechBlock] = deque(maxlen=MAX_BLOCK_COUNT)
        self.result: RescoreResult = []
        self.request_speech_seconds = self.speech_seconds_since_request = 0.0
        self.needs_confirmation = False  # the speech since the request may be another speaker's

    def create_snapshot(self) -> Self:
        snapshot = copy.copy(self)
        snapshot.blocks = self.blocks.copy()
        return snapshot

    def append_block(self, entry: SpeechBlock) -> None:
        self.blocks.append(entry)
        self.speech_seconds_since_request += entry.block.speech_seconds

    def require_confirmation(self) -> None:
        """The speech that follows is rescored soon, and without the speech before it."""
        self.needs_confirmation, self.speech_seconds_since_request = True, 0.0

    def pop_latest_blocks(self, speech_seconds: float) -> list[SpeechBlock]:
        """Removes and returns about that much speech, in order of time."""
        entries = []
        while self.blocks and speech_seconds > self.blocks[-1].block.speech_seconds / 2:
            entries.append(self.blocks.pop())
            speech_seconds -= entries[-1].block.speech_seconds
        return entries[::-1]

    def build_request(self, window_seconds: float, sample_rate: int, claim: str | None) -> RescoreRequest:
        parts, speech_seconds = [], 0.0
        for block, samples in reversed(self.blocks):
            if speech_seconds < window_seconds:
                parts.append(samples.tobytes())
                speech_seconds += block.speech_seconds
        latest = self.blocks[-1]
        return RescoreRequest(
            samples=b"".join(reversed(parts)),
            sample_rate=sample_rate,
            speech_seconds=speech_seconds,
            is_wideband=latest.block.is_wideband,
            snr_db=latest.block.snr_db,
            claim=claim,
            gmm_top_speaker=latest.block.top_speaker,
            gmm_top_score=latest.block.score,
            gmm_runner_up_score=latest.block.runner_up_score,
        )

    def set_result(self, request: RescoreRequest, result: RescoreResult) -> None:
        self.result, self.needs_confirmation = result, False
        self.request_speech_seconds, self.speech_seconds_since_request = request.speech_seconds, 0.0

    def remove_speaker(self, speaker: str) -> None:
        if self.result and self.result[0].speaker == speaker:
            self.result = []
        self.result = [entry for entry in self.result if entry.speaker != speaker]
