"""The engine's batching, and scoring across bands and speakers."""

from dataclasses import replace

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.engine import Engine, Stream, score_stream
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.scoring.context import ScoringContext

from helpers.cohorts import build_background_speaker
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, SPEAKER_CHANGE_CLIP, TARGET_CLIP, load_samples


@pytest.fixture(scope="module")
def context(bundle):
    """Alice, Bob in the narrow band, and enough other speakers to need a shortlist."""
    impostor_audio = load_samples(IMPOSTOR_CLIP, "float32")
    narrowband_audio = soxr.resample(soxr.resample(impostor_audio, 16000, 8000), 8000, 16000)
    alice = adapt_speaker_model(bundle, [load_samples(ENROLLMENT_CLIP, "float32")])
    speaker_models = {"alice": alice, "bob": adapt_speaker_model(bundle, [narrowband_audio])}
    for index in range(12):
        speaker_models[f"other{index}"] = build_background_speaker(bundle, index)
    return ScoringContext(bundle, load_calibration(bundle.model_id), SpeakerGallery(bundle, speaker_models))


class RecordingStream(Stream):
    def __init__(self, sample_rate):
        super().__init__(AudioBuffer(AudioFormat(sample_rate)))
        self.scores, self.decisions = [], []

    def on_block(self, trial, block, end_seconds):
        self.scores.append(trial.decider.score)

    def on_decision(self, trial, audio_seconds):
        self.decisions.append((audio_seconds, trial.decider.decision, trial.decider.speaker))


def encode_pcm(waveform, sample_rate=16000):
    return soxr.resample(waveform * 32767, 16000, sample_rate).astype("<i2").tobytes()


def run_streams(context, inputs, rng=None):
    """inputs: (waveform, sample rate, claim) for each stream. With `rng`, they arrive in random packets."""
    engine, unsent_data = Engine(context), {}
    for waveform, sample_rate, claim in inputs:
        engine.open_stream(stream := RecordingStream(sample_rate), [claim])
        unsent_data[stream] = encode_pcm(waveform, sample_rate)
    while any(unsent_data.values()):
        for stream, data in unsent_data.items():
            size = 2 * int(10 ** rng.uniform(1, 4.7)) if rng else len(data)
            stream.buffer.append(data[:size])
            unsent_data[stream] = data[size:]
        keys = ((stream, stream.buffer.get_batch_key(256)) for stream in unsent_data)
        engine.process_streams([(stream, key) for stream, key in keys if key.block_count])
    engine.finish_streams(list(unsent_data))
    return list(unsent_data)


STREAM_INPUTS = st.tuples(
    st.sampled_from([TARGET_CLIP, IMPOSTOR_CLIP, SPEAKER_CHANGE_CLIP]).map(
        lambda clip: load_samples(clip, "float32")
    ),
    st.sampled_from([16000, 16000, 8000, 44100]),
    st.sampled_from(["alice", "bob", None]),
)


@given(st.lists(STREAM_INPUTS, min_size=1, max_size=5), st.integers(0, 2**32))
def test_scores_do_not_depend_on_packet_sizes_or_other_streams(context, inputs, seed):
    (alone,), (batched, *_) = (
        run_streams(context, inputs[:1]),
        run_streams(context, inputs, np.random.default_rng(seed)),
    )
    assert batched.scores == pytest.approx(alone.scores, abs=0.01)
    assert batched.decisions == alone.decisions


def test_many_claims_on_one_stream_give_the_verdicts_of_separate_streams(context):
    data, claims = encode_pcm(load_samples(SPEAKER_CHANGE_CLIP, "float32")), ["alice", "bob", "other0"]
    for claim, verdict in zip(
        claims, score_stream(context, RecordingStream(16000), claims, [data]), strict=True
    ):
        (expected,) = score_stream(context, RecordingStream(16000), [claim], [data])
        assert (verdict.reason, verdict.score) == (expected.reason, pytest.approx(expected.score, abs=0.01))


@pytest.mark.parametrize(("enrollment_rate", "test_rate"), [(8000, 16000), (16000, 8000), (8000, 8000)])
def test_an_enrollment_in_either_band_serves_tests_in_the_other(context, enrollment_rate, test_rate):
    speaker_models = dict(context.gallery.speaker_models)
    if enrollment_rate == 16000:
        speaker_models["bob"] = adapt_speaker_model(context.bundle, [load_samples(IMPOSTOR_CLIP, "float32")])
    assert ("wide" in speaker_models["bob"].weights) == (enrollment_rate == 16000)
    waveform = load_samples(SPEAKER_CHANGE_CLIP, "float32")[100_000:]
    context = replace(context, gallery=SpeakerGallery(context.bundle, speaker_models))
    for stream in run_streams(context, [(waveform, test_rate, "bob"), (waveform, test_rate, None)]):
        verdict = stream.trials[0].decider.build_verdict()
        assert (verdict.decision, verdict.speaker) == ("accept", "bob")


def test_identification_follows_a_speaker_change(context):
    waveform = np.concatenate(
        [load_samples(clip, "float32") for clip in (ENROLLMENT_CLIP, SPEAKER_CHANGE_CLIP)]
    )
    (stream,) = run_streams(context, [(waveform, 16000, None)])
    verdict = stream.trials[0].decider.build_verdict()
    assert [turn.speaker for turn in verdict.turns] == ["alice", "bob"]
    assert (verdict.decision, verdict.speaker, verdict.reason) == ("undecided", None, "several_voices")
