"""Live turn tracking, on a conversation between the two demo voices."""

import numpy as np
import pytest

from spkd.audio.format import AudioFormat
from spkd.decision.policy import MIN_ACCEPT_SPEECH_SECONDS
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.evaluation.runner import score_clip
from spkd.features.pauses import MIN_PAUSE_FRAME_COUNT, detect_pause_ends
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.scoring.context import ScoringContext

from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, load_samples

SAMPLE_RATE = 16000
PAUSE = np.random.default_rng(0).normal(0, 1e-4, 12 * SAMPLE_RATE)


@pytest.fixture(scope="module")
def context(bundle):
    alice = adapt_speaker_model(bundle, [load_samples(ENROLLMENT_CLIP, "float32")])
    return ScoringContext(bundle, load_calibration(bundle.model_id), SpeakerGallery(bundle, {"alice": alice}))


def score_conversation(context, *turns):
    """turns: (clip, start, duration, pause after it), in seconds. Returns the result and start times."""
    parts = []
    for clip, start, duration, pause in turns:
        speech = load_samples(clip, "float32")[int(start * SAMPLE_RATE) :][: int(duration * SAMPLE_RATE)]
        parts.append(np.concatenate((speech, PAUSE[: int(pause * SAMPLE_RATE)]), dtype=np.float32))
    result = score_clip(
        context, [None], AudioFormat(SAMPLE_RATE, "f32le"), [part.tobytes() for part in parts]
    )
    return result, np.cumsum([0, *map(len, parts)]) / SAMPLE_RATE


def get_first_accept_delay(result, start_seconds):
    changes = result.outcomes[0].changes
    return (
        min(c.audio_seconds for c in changes if c.decision == "accept" and c.audio_seconds > start_seconds)
        - start_seconds
    )


def test_returning_voices_keep_their_label_and_their_evidence(context):
    result, start_times = score_conversation(
        context,
        (ENROLLMENT_CLIP, 0, 4, 0.5),
        (IMPOSTOR_CLIP, 3, 5, 0.5),
        (ENROLLMENT_CLIP, 4, 3.5, 0.5),
        (IMPOSTOR_CLIP, 4, 3, 0),
    )
    turns = [turn for turn in result.outcomes[0].verdict.turns if turn.label]
    assert [turn.label for turn in turns] == ["alice", "unknown-1"] * 2
    assert [turn.start for turn in turns] == pytest.approx(start_times[:-1], abs=1)
    assert get_first_accept_delay(result, start_times[2]) < min(0.8, get_first_accept_delay(result, 0))


def test_a_long_silence_ends_the_evidence_but_not_the_label(context):
    result, start_times = score_conversation(
        context,
        (IMPOSTOR_CLIP, 0, 7, 0.5),
        (ENROLLMENT_CLIP, 0, 7, 12),
        (ENROLLMENT_CLIP, 0, 4, 0.5),
        (IMPOSTOR_CLIP, 0, 7, 0),
    )
    labels = [turn.label for turn in result.outcomes[0].verdict.turns if turn.label]
    assert labels == ["unknown-1", "alice", "alice", "unknown-1"]
    assert get_first_accept_delay(result, start_times[2]) >= MIN_ACCEPT_SPEECH_SECONDS


@pytest.mark.parametrize("chunk_block_count", [1, 3, 40])
def test_pause_ends_equal_a_plain_loop(chunk_block_count):
    is_speech = np.random.default_rng(0).random((2, 40, 12)) < 0.15
    expected = np.zeros((2, 40), bool)
    for stream in range(2):
        pause_frame_count = 0
        for (block, _), is_speech_frame in np.ndenumerate(is_speech[stream]):
            expected[stream, block] |= is_speech_frame and pause_frame_count >= MIN_PAUSE_FRAME_COUNT
            pause_frame_count = 0 if is_speech_frame else pause_frame_count + 1
    state = np.zeros(2, int)
    chunks = np.split(is_speech, range(chunk_block_count, 40, chunk_block_count), axis=1)
    assert np.array_equal(np.hstack([detect_pause_ends(chunk, state) for chunk in chunks]), expected)
