"""The resampler of live streams, against sinusoids and soxr."""

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.audio.resampling import STANDARD_RATES, create_stream_resampler

from helpers.resources import TARGET_CLIP, load_samples

SPEECH = load_samples(TARGET_CLIP, "float32")


def generate_tone(frequency, rate):
    return np.cos(2 * np.pi * frequency * np.arange(rate // 5) / rate).astype(np.float32)


def resample_waveform(waveform, rate):
    return create_stream_resampler(rate).resample_chunk(waveform, True)


@pytest.mark.parametrize("rate", [*STANDARD_RATES, 47_995])
def test_tones_in_the_passband_keep_their_amplitude_and_phase(rate):
    for frequency in np.linspace(0, 7 / 16 * min(rate, 16000), 8):
        actual = resample_waveform(generate_tone(frequency, rate), rate)
        assert len(actual) == 3200
        np.testing.assert_allclose(actual[400:-400], generate_tone(frequency, 16000)[400:-400], atol=3e-3)


@pytest.mark.parametrize("rate", [rate for rate in STANDARD_RATES if rate > 18000])
def test_tones_that_would_alias_below_7_khz_are_removed(rate):
    for frequency in np.linspace(9000, rate / 2, 20):
        assert abs(resample_waveform(generate_tone(frequency, rate), rate)[400:-400]).max() < 1.5e-3


@given(st.sampled_from(STANDARD_RATES), st.lists(st.integers(0, 3000), max_size=20).map(sorted))
def test_the_output_does_not_depend_on_chunking(rate, boundaries):
    waveform, resampler = SPEECH[16000:19000], create_stream_resampler(rate)
    chunks = [resampler.resample_chunk(chunk, False) for chunk in np.split(waveform, boundaries)]
    chunks.append(resampler.resample_chunk(waveform[:0], True))
    np.testing.assert_allclose(np.concatenate(chunks), resample_waveform(waveform, rate), atol=1e-6)


@pytest.mark.parametrize("rate", STANDARD_RATES)
def test_a_block_is_ready_2_ms_after_its_end(rate):
    buffer = AudioBuffer(audio_format := AudioFormat(rate, channels=2))
    assert buffer.append(bytes(audio_format.count_bytes(0.247)))
    assert buffer.get_batch_key(9).block_count == 1


@pytest.mark.parametrize("rate", [22050, 44100, 48000])
def test_upsampled_telephone_speech_stays_narrowband(bundle, rate):
    for source_rate in (8000, 16000):
        waveform = soxr.resample(soxr.resample(SPEECH, 16000, source_rate), source_rate, rate)
        utterance = bundle.front_end.extract_utterance_features(resample_waveform(waveform, rate))
        assert utterance.is_wideband == (source_rate == 16000)
