"""The front end against independent references."""

from dataclasses import replace

import numpy as np
import pytest
import python_speech_features as reference
import soxr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from spkd.audio.buffer import AudioBuffer, build_chunk
from spkd.audio.format import AudioFormat
from spkd.audio.framing import DELTA_CONTEXT_FRAMES, count_frames
from spkd.features.frame_selection import SEGMENT_STATE_FIELDS, Segments, find_segments, get_representatives
from spkd.features.mfcc import BANDS, COLUMN_COUNT, ENERGY_COLUMN, NARROWBAND, MfccExtractor, compute_deltas
from spkd.training.device_simulation import apply_codec
from spkd.utils.arrays import compute_decayed_sums

from helpers.resources import TARGET_CLIP, load_samples

WAVEFORM = load_samples(TARGET_CLIP, "float32")
NOISY_WAVEFORM = (WAVEFORM + np.random.default_rng(0).normal(0, 1e-3, len(WAVEFORM))).astype(np.float32)


def remove_floor(mfcc):
    return replace(mfcc, floor_matrix=np.eye(*mfcc.floor_matrix.shape, dtype=np.float32))


@pytest.mark.parametrize("band", BANDS, ids=lambda band: band.name)
def test_the_spectral_floor_hides_a_codecs_gaps(bundle, band):
    waveforms = np.stack((WAVEFORM, apply_codec(WAVEFORM, np.random.default_rng(0))))

    def compute_distortion(mfcc):
        original, coded = mfcc.compute_cepstra(waveforms, 16000)[..., band.cepstral_columns]
        return np.mean((coded - original) ** 2) / original.var(axis=0).mean()

    assert (
        compute_distortion(bundle.front_end.mfcc)
        < compute_distortion(remove_floor(bundle.front_end.mfcc)) / 4
    )


def test_features_do_not_depend_on_the_gain(bundle):
    loud, quiet = (
        bundle.front_end.extract_waveform_features(WAVEFORM * gain) for gain in (1, 10 ** (-30 / 20))
    )
    np.testing.assert_allclose(quiet.selected_frames.features, loud.selected_frames.features, atol=0.01)


def compute_streamed_cepstra(mfcc, audio, rate, chunk_samples):
    buffer, chunks = AudioBuffer(AudioFormat(rate, "f32le")), []
    for start in range(0, len(audio), chunk_samples):
        buffer.append(audio[start : start + chunk_samples].tobytes())
        if (key := buffer.get_batch_key(99)).block_count:
            chunks.append(build_chunk(key, [buffer.consume_blocks(key.block_count)]))
    tail = buffer.get_padded_tail()
    chunks.append(build_chunk(tail.key, [tail.data], [tail.valid_frame_count]))
    past_frame_counts, context, parts = (
        np.zeros(1, int),
        np.zeros((1, 2 * DELTA_CONTEXT_FRAMES, COLUMN_COUNT), np.float32),
        [],
    )
    for chunk in chunks:
        parts.append(
            compute_deltas(
                mfcc.compute_cepstra(chunk.samples, rate),
                past_frame_counts,
                chunk.valid_frame_counts,
                context,
            )
        )
        past_frame_counts += parts[-1][0].shape[1]
    return np.concatenate(parts, axis=2)[:, 0, DELTA_CONTEXT_FRAMES:][:, : count_frames(len(audio), rate)]


@pytest.mark.parametrize("chunk_samples", [7, 160, 1600, 3840, 9001, 10**6])
@pytest.mark.parametrize("band", BANDS, ids=lambda band: band.name)
def test_streamed_mfccs_and_deltas_equal_python_speech_features(bundle, band, chunk_samples):
    audio = NOISY_WAVEFORM[: 400 + 320 * 170]
    cepstra, deltas = compute_streamed_cepstra(
        remove_floor(bundle.front_end.mfcc), audio, 16000, chunk_samples
    )
    expected = reference.mfcc(
        audio.astype(float),
        winstep=0.02,
        numcep=band.cepstral_columns.stop - band.cepstral_columns.start + 1,
        nfilt=band.filter_count,
        nfft=400,
        lowfreq=band.low_hz,
        highfreq=band.high_hz,
        preemph=0,
        ceplifter=0,
        appendEnergy=False,
        winfunc=lambda size: signal.get_window("hann", size),
    )
    np.testing.assert_allclose(cepstra[:, band.cepstral_columns], expected[:, 1:], atol=2e-3)
    np.testing.assert_allclose(
        deltas[:, band.cepstral_columns], reference.delta(expected[:, 1:], 2), atol=2e-3
    )
    if band is NARROWBAND:
        c0_in_db = 10 / np.log(10) * (expected[:, 0] / band.filter_count**0.5 - np.log(400))
        np.testing.assert_allclose(cepstra[:, ENERGY_COLUMN], c0_in_db, atol=2e-3)


def test_the_bundled_matrices_are_the_designed_ones(bundle):
    designed = MfccExtractor.design()
    np.testing.assert_allclose(bundle.front_end.mfcc.filter_bank, designed.filter_bank, atol=1e-6)
    np.testing.assert_allclose(bundle.front_end.mfcc.dct_matrix, designed.dct_matrix, atol=1e-6)


def test_8_khz_audio_gives_the_telephone_cepstra_of_16_khz_audio(bundle):
    narrow = soxr.resample(NOISY_WAVEFORM, 16000, 8000)
    at_8, _ = compute_streamed_cepstra(bundle.front_end.mfcc, narrow, 8000, 160)
    at_16, _ = compute_streamed_cepstra(bundle.front_end.mfcc, soxr.resample(narrow, 8000, 16000), 16000, 320)
    np.testing.assert_allclose(
        at_8[:, NARROWBAND.cepstral_columns], at_16[:, NARROWBAND.cepstral_columns], atol=0.15
    )


@pytest.mark.parametrize("rate", [8000, 16000])
def test_skipping_digital_silence_changes_no_streams_cepstra(bundle, rate):
    samples = np.zeros((4, 2 * rate), np.float32)
    samples[1], samples[3, 1:-1] = NOISY_WAVEFORM[: 2 * rate], NOISY_WAVEFORM[2 : 2 * rate]
    unskipped = samples.copy()
    unskipped[:, -1] = 1  # no frame reads this sample
    np.testing.assert_allclose(
        *(bundle.front_end.mfcc.compute_cepstra(batch, rate) for batch in (samples, unskipped)), atol=1e-3
    )
    assert bundle.front_end.mfcc.compute_cepstra(samples[:1], rate)[..., ENERGY_COLUMN].max() < -200


def find_reference_segments(delta_magnitude, speech, threshold):
    segments, first, total = [], None, 0.0
    for frame, (step, is_speech) in enumerate(zip(delta_magnitude, speech, strict=True)):
        if not is_speech:
            if first is not None:
                segments.append((first, frame - 1))
            first, total = None, 0.0
            continue
        first = frame if first is None else first
        total += step
        if total > threshold:
            segments.append((first, frame))
            first, total = None, 0.0
    return segments


@given(st.integers(0, 2**32), st.floats(0.05, 20), st.floats(0.3, 1), st.integers(1, 300))
def test_segments_equal_a_plain_loop_from_the_paper(seed, threshold, speech_fraction, chunk):
    rng = np.random.default_rng(seed)
    delta_magnitude, speech = (
        rng.exponential(0.5, (3, 300)).astype(np.float32),
        rng.random((3, 300)) < speech_fraction,
    )
    state, segments = np.zeros(3, SEGMENT_STATE_FIELDS), [[], [], []]
    for start in range(0, 300, chunk):
        part = np.s_[:, start : start + chunk]
        closed = find_segments(delta_magnitude[part], speech[part], threshold, state)
        for stream, first, last, _ in zip(*closed, strict=True):
            segments[stream].append((start + first, start + last))
    assert segments == [
        find_reference_segments(*row, threshold) for row in zip(delta_magnitude.tolist(), speech, strict=True)
    ]


def test_representatives_are_the_middle_or_both_ends():
    closed = Segments(*np.array([[0, 0, 0], [0, 5, 6], [4, 5, 9], [4, 5, 9]]))
    assert get_representatives(closed, "middle").tolist() == [2, 5, 7]
    assert get_representatives(closed, "edges").tolist() == [0, 4, 5, 6, 9]


@given(st.integers(0, 2**32), st.integers(1, 70))
def test_decayed_sums_equal_the_recurrence(seed, steps):
    rng = np.random.default_rng(seed)
    values, total = rng.normal(size=(2, steps, 3)), rng.normal(size=(2, 3))
    decay = rng.random((2, steps)) * (rng.random((2, steps)) > 0.1)
    totals = compute_decayed_sums(values, decay, total)
    for step in range(steps):
        total = decay[:, step, None] * total + values[:, step]
        np.testing.assert_allclose(totals[:, step], total, atol=1e-4)


def test_the_vad_separates_speech_from_silence_at_any_level(bundle):
    pause = np.random.default_rng(1).normal(0, 1e-3, 48_000).astype(np.float32)
    for gain in (1e-3, 1, 3e4):
        speech = bundle.front_end.extract_waveform_features(
            np.concatenate((pause, NOISY_WAVEFORM, pause)) * gain
        ).is_speech.ravel()
        assert not speech[:150].any()
        assert speech[150:-160].mean() > 0.6
        assert not speech[-140:].any()


def quantize_mu_law(audio):
    return (
        np.sign(audio) * (256 ** (np.round(np.log1p(255 * abs(audio)) / np.log(256) * 127) / 127) - 1) / 255
    )


@pytest.mark.parametrize(
    "upsample",
    [
        lambda audio: soxr.resample(audio, 8000, 16000),
        lambda audio: (
            soxr.resample(audio, 8000, 16000) + np.random.default_rng(0).normal(0, 5e-3, 2 * len(audio))
        ),
        lambda audio: quantize_mu_law(soxr.resample(audio, 8000, 16000)),
        lambda audio: np.interp(np.arange(2 * len(audio)) / 2, np.arange(len(audio)), audio),
    ],
    ids=["resampled", "with hiss", "coded again", "interpolated"],
)
def test_bandwidth_is_detected_from_the_speech_and_not_the_rate(bundle, upsample):
    assert bundle.front_end.extract_utterance_features(WAVEFORM).is_wideband
    assert not bundle.front_end.extract_utterance_features(
        upsample(soxr.resample(WAVEFORM, 16000, 8000)).astype(np.float32)
    ).is_wideband
