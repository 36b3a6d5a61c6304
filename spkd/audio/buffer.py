"""Buffers each stream's audio, and cuts it into chunks of whole blocks."""

from collections.abc import Buffer, Callable, Sequence
from typing import NamedTuple

import numpy as np

from spkd.audio.format import AudioFormat
from spkd.audio.framing import (
    BLOCK_SECONDS,
    FRAMES_PER_BLOCK,
    NARROWBAND_SAMPLE_RATE,
    WIDEBAND_SAMPLE_RATE,
    count_block_samples,
    count_final_blocks,
    count_frames,
    get_hop_length,
)
from spkd.audio.pcm import MonoConverter, decode_unscaled_samples
from spkd.audio.resampling import create_stream_resampler
from spkd.utils.arrays import FloatArray, IntArray, SampleArray


class AudioChunk(NamedTuple):
    """The next blocks of a batch of streams."""

    samples: SampleArray  # (streams, count_block_samples(blocks, sample_rate))
    sample_rate: int  # 8000 or 16000
    valid_frame_counts: IntArray  # (streams,): frames that are not padding; padding ends a stream


class BatchKey(NamedTuple):
    """Streams with equal keys are decoded and scored as one batch."""

    audio_format: AudioFormat  # mono, at 8 or 16 kHz
    block_count: int


class PaddedTail(NamedTuple):
    key: BatchKey
    data: bytearray
    valid_frame_count: int


class AudioBuffer:
    """One stream's unscored audio.

    Mono audio at 8 or 16 kHz is kept as it arrived. Other audio is converted when blocks are requested:
    channels are mixed or selected, and other rates are resampled to 16 kHz.
    """

    def __init__(self, audio_format: AudioFormat) -> None:
        self.audio_format = audio_format
        self.consumed_block_count = 0
        self.on_consume: Callable[[AudioFormat, int, int, Buffer], None] | None = None
        """Receives consumed blocks: their format, start and end index, and data with its trailing overlap."""
        self._input, self._input_bytes_per_second = bytearray(), audio_format.bytes_per_second
        sample_rate = (
            NARROWBAND_SAMPLE_RATE if audio_format.rate == NARROWBAND_SAMPLE_RATE else WIDEBAND_SAMPLE_RATE
        )
        if audio_format.rate == sample_rate and audio_format.channels == 1:
            self._converter, self._output, self._output_format = None, self._input, audio_format
        else:
            self._converter = MonoConverter(
                audio_format, None if audio_format.rate == sample_rate else create_stream_resampler
            )
            self._output, self._output_format = bytearray(), AudioFormat(sample_rate, "f32le")
        sample_size = self._output_format.bytes_per_pcm_frame
        self._output_bytes_per_second = self._output_format.bytes_per_second
        self._block_bytes = FRAMES_PER_BLOCK * get_hop_length(sample_rate) * sample_size
        self._overlap_bytes = count_block_samples(1, sample_rate) * sample_size - self._block_bytes
        self._single_block_key = BatchKey(self._output_format, 1)  # cached: live streams mostly need this
        self._update_ready_threshold()

    def append(self, data: Buffer) -> bool:
        """data: whole PCM frames. Returns whether enough audio for a block is buffered."""
        self._input += data
        return len(self._input) >= self._ready_threshold_bytes

    @property
    def input_byte_count(self) -> int:
        """The bytes appended and not yet consumed or converted."""
        return len(self._input)

    @property
    def buffered_seconds(self) -> float:
        input_seconds = len(self._input) / self._input_bytes_per_second
        if self._output is self._input:
            return input_seconds
        return input_seconds + len(self._output) / self._output_bytes_per_second

    @property
    def total_seconds(self) -> float:
        """All audio appended so far, less the resampler's delay."""
        return round(self.consumed_block_count * BLOCK_SECONDS + self.buffered_seconds, 3)

    def get_batch_key(self, max_block_count: int) -> BatchKey:
        """The key for the complete blocks that are buffered, which may be none."""
        if self._converter and self._input:
            self._convert_input()
        block_count = (len(self._output) - self._overlap_bytes) // self._block_bytes
        if block_count == 1:
            return self._single_block_key
        return BatchKey(self._output_format, max(0, min(max_block_count, block_count)))

    def consume_blocks(self, block_count: int) -> bytearray:
        data = self._output[: block_count * self._block_bytes + self._overlap_bytes]
        del self._output[: block_count * self._block_bytes]
        if self.on_consume:
            self.on_consume(
                self._output_format, self.consumed_block_count, self.consumed_block_count + block_count, data
            )
        self.consumed_block_count += block_count
        if self._converter:
            self._update_ready_threshold()
        return data

    def flush(self) -> None:
        """Ends the input, and releases the audio that the resampler delays."""
        if self._converter:
            self._convert_input(is_last=True)
            self._converter = None

    def report_tail(self) -> None:
        """Passes `on_consume` the audio after a finished stream's last block, which is under two blocks."""
        if self.on_consume:
            start_block = self.consumed_block_count
            self.on_consume(self._output_format, start_block, start_block + 2, bytes(self._output))

    def get_padded_tail(self) -> PaddedTail:
        """The unconsumed audio, zero-padded so that all of its frames come out. It stays in the buffer."""
        output_format = self._output_format
        frame_count = count_frames(len(self._output) // output_format.bytes_per_pcm_frame, output_format.rate)
        block_count = count_final_blocks(frame_count)
        data = self._output.ljust(block_count * self._block_bytes + self._overlap_bytes, b"\0")
        return PaddedTail(BatchKey(output_format, block_count), data, frame_count)

    def _update_ready_threshold(self) -> None:
        threshold = self._block_bytes + self._overlap_bytes
        if self._converter:
            missing_seconds = (threshold - len(self._output)) / self._output_bytes_per_second
            threshold = max(1, int(missing_seconds * self._input_bytes_per_second))
        self._ready_threshold_bytes = threshold

    def _convert_input(self, is_last: bool = False) -> None:
        assert self._converter
        self._output += self._converter.convert_chunk(self._input, is_last).data
        self._input.clear()
        self._update_ready_threshold()


def build_chunk(
    key: BatchKey, stream_data: Sequence[bytearray], valid_frame_counts: Sequence[int] = ()
) -> AudioChunk:
    """Decodes what several buffers returned for one key. By default, no frame is padding."""
    samples = decode_unscaled_samples(b"".join(stream_data), key.audio_format)
    frame_counts = valid_frame_counts or [key.block_count * FRAMES_PER_BLOCK] * len(stream_data)
    return AudioChunk(samples.reshape(len(stream_data), -1), key.audio_format.rate, np.array(frame_counts))


def build_final_chunk(waveform: FloatArray, sample_rate: int) -> AudioChunk:
    """Zero-pads a whole waveform, (samples,), so that all of its frames come out."""
    frame_count = count_frames(len(waveform), sample_rate)
    padded = np.zeros((1, count_block_samples(count_final_blocks(frame_count), sample_rate)), np.float32)
    padded[0, : len(waveform)] = waveform
    return AudioChunk(padded, sample_rate, np.array([frame_count]))
