"""Decodes PCM and G.711 bytes to mono samples."""

import math
from collections.abc import Buffer, Callable, Iterable

import numpy as np

from spkd.audio.downmix import Downmixer
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.resampling import Resampler, create_storage_resampler
from spkd.errors import SpkdError
from spkd.utils.arrays import FloatArray, SampleArray, get_sample_scale

MAX_FLOAT_AMPLITUDE = 1e6
"""Float samples may have any scale up to this, which includes that of 16-bit integers."""


def _build_g711_tables() -> dict[str, SampleArray]:
    codes = np.arange(256)
    mulaw, alaw = ~codes & 0xFF, codes ^ 0x55
    mulaw_magnitude = ((((mulaw & 15) << 3) + 132) << (mulaw >> 4 & 7)) - 132
    alaw_exponent = alaw >> 4 & 7
    alaw_mantissa = ((alaw & 15) << 4) + np.where(alaw_exponent, 264, 8)
    alaw_magnitude = alaw_mantissa << np.maximum(alaw_exponent - 1, 0)
    return {
        "mulaw": np.where(mulaw & 128, -mulaw_magnitude, mulaw_magnitude).astype(np.int16),
        "alaw": np.where(alaw & 128, alaw_magnitude, -alaw_magnitude).astype(np.int16),
    }


_G711_TABLES = _build_g711_tables()


def decode_unscaled_samples(data: Buffer, audio_format: AudioFormat) -> SampleArray:
    """Returns (samples * channels,), interleaved: float32 for f32le, and otherwise int16."""
    match audio_format.encoding:
        case "s16le":
            return np.frombuffer(data, "<i2")
        case "f32le":
            return np.frombuffer(data, "<f4")
        case companding_law:  # no code wraps, but that mode is the fastest
            return _G711_TABLES[companding_law].take(np.frombuffer(data, np.uint8), mode="wrap")


def decode_samples(data: Buffer, audio_format: AudioFormat) -> FloatArray:
    """Returns (samples * channels,) float32, interleaved, with full scale at 1."""
    unscaled = decode_unscaled_samples(data, audio_format)
    samples = unscaled.astype(np.float32, copy=False)
    if samples is not unscaled:
        samples *= get_sample_scale(unscaled)
    return samples


class MonoConverter:
    """Decodes one stream, mixes or selects channels, and resamples. Chunk sizes do not affect the output."""

    def __init__(
        self, audio_format: AudioFormat, create_resampler: Callable[[int], Resampler] | None
    ) -> None:
        """create_resampler: converts from a given rate to 16 kHz. With None, the output keeps its rate."""
        rate, channel_count = audio_format.rate, audio_format.channels
        self._audio_format = audio_format
        is_mixed = channel_count > 1 and audio_format.channel is None
        self._downmixer = Downmixer(channel_count, rate) if is_mixed else None
        self._resampler = (
            create_resampler(rate) if create_resampler and rate != WIDEBAND_SAMPLE_RATE else None
        )

    def convert_chunk(self, data: Buffer, is_last: bool = False) -> FloatArray:
        """data: whole PCM frames. Returns (samples,) float32; the resampler delays some until `is_last`."""
        unscaled = decode_unscaled_samples(data, self._audio_format)
        if channel := self._audio_format.channel:
            unscaled = unscaled[channel - 1 :: self._audio_format.channels]
        samples: FloatArray = np.ascontiguousarray(unscaled, np.float32)
        gain = get_sample_scale(unscaled)
        if self._downmixer:
            samples, gain = self._downmixer.sum_channels(samples), gain / self._audio_format.channels
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, is_last)
        return samples * gain  # last, where the samples are fewest


def are_samples_finite(data: Buffer) -> bool:
    """data: f32le. One NaN, or a square that overflows, would corrupt a whole batch."""
    return np.abs(np.frombuffer(data, "<f4")).max(initial=0) <= MAX_FLOAT_AMPLITUDE


def validate_samples(data: Buffer, source_name: str = "the audio") -> None:
    """data: f32le."""
    if not are_samples_finite(data):
        raise SpkdError(
            f"{source_name} has samples that are NaN or beyond ±{MAX_FLOAT_AMPLITUDE:g}; check its encoding",
            "bad_audio",
        )


def decode_waveform(
    audio_format: AudioFormat, chunks: Iterable[Buffer], max_seconds: float = math.inf
) -> FloatArray:
    """Returns (samples,) mono float32 at 16 kHz. Reading stops after the chunk that exceeds `max_seconds`."""
    converter, parts, sample_count = MonoConverter(audio_format, create_storage_resampler), [], 0
    for chunk in chunks:
        parts.append(converter.convert_chunk(chunk))
        sample_count += len(parts[-1])
        if sample_count > max_seconds * WIDEBAND_SAMPLE_RATE:
            break
    return np.concatenate([*parts, converter.convert_chunk(b"", is_last=True)])
