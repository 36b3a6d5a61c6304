"""Keeps what the second pass needs from the first: the selected frames, and the audio."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.audio.framing import BLOCK_SECONDS, DELTA_CONTEXT_FRAMES, HOP_SECONDS
from spkd.engine import Stream
from spkd.models.bundle import EmbeddedFrames
from spkd.scoring.batch_result import BatchResult
from spkd.utils.arrays import BoolArray, FloatArray


class FrameBatch(NamedTuple):
    features: FloatArray  # (frames, FEATURE_DIMENSION)
    embedded_frames: dict[str, EmbeddedFrames]  # by band name, where the first pass scored all of them


class SpeechFrames(NamedTuple):
    """The selected frames, in order. Each represents a short interval of speech."""

    batches: list[FrameBatch]
    intervals: FloatArray  # (frames, 2): start and end, in seconds
    is_wideband: BoolArray  # (frames,)


class RecordingBuffer(AudioBuffer):
    """Keeps the converted audio, since a pipe cannot be read twice. It is never written to disk."""

    def __init__(self, audio_format: AudioFormat) -> None:
        super().__init__(audio_format)
        self.recording_format = self.get_batch_key(0).audio_format
        self._recording = bytearray()

    def consume_blocks(self, block_count: int) -> bytearray:
        offset = self._get_offset(self.consumed_block_count * BLOCK_SECONDS)  # consecutive chunks overlap
        self._recording[offset:] = data = super().consume_blocks(block_count)
        return data

    def record_tail(self) -> None:
        """Call this after the stream has finished."""
        offset = self._get_offset(self.consumed_block_count * BLOCK_SECONDS)
        self._recording[offset:] = self.get_padded_tail().data

    def read_intervals(self, intervals: Iterable[FloatArray]) -> bytes:
        """intervals: start and end, in seconds. Returns their audio, concatenated, in `recording_format`."""
        return b"".join(
            self._recording[self._get_offset(start) : self._get_offset(end)] for start, end in intervals
        )

    def _get_offset(self, seconds: float) -> int:
        return round(seconds * self.recording_format.rate) * self.recording_format.bytes_per_pcm_frame


class RecordedStream(Stream):
    """It must be its engine's only stream."""

    observes_batches = True
    buffer: RecordingBuffer

    def __init__(self, audio_format: AudioFormat) -> None:
        super().__init__(RecordingBuffer(audio_format))
        self.frame_count = 0
        self._batches: list[FrameBatch] = []
        self._intervals: list[FloatArray] = []
        self._wideband_flags: list[BoolArray] = []

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        frames = batch.features.selected_frames
        embedded_frames = {
            band_name: embedded
            for band_name, embedded in batch.embedded_frames.items()
            if len(embedded.embeddings) == len(frames.features)
        }
        if len(frames.features):
            self._batches.append(FrameBatch(frames.features, embedded_frames))
        bounds = np.column_stack((frames.first_frames, frames.last_frames + 1))
        self._intervals.append((bounds + self.frame_count - DELTA_CONTEXT_FRAMES) * HOP_SECONDS)
        self._wideband_flags.append(batch.features.is_wideband.take(frames.block_indices))
        self.frame_count += batch.features.is_speech.size

    def take_frames(self) -> SpeechFrames:
        """Returns the frames, and releases them. Call this after the stream has finished."""
        batches, self._batches = self._batches, []
        return SpeechFrames(batches, np.concatenate(self._intervals), np.concatenate(self._wideband_flags))
