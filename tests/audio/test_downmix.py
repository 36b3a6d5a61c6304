"""Mixing channels to mono."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spkd.audio.downmix import Downmixer
from spkd.library import Voices

from helpers.resources import IMPOSTOR_CLIP, TARGET_CLIP, load_samples

SPEECH = load_samples(TARGET_CLIP, "float32")
OTHER_SPEECH = load_samples(IMPOSTOR_CLIP, "float32")[: len(SPEECH)]


def mix_channels(*channels):
    return Downmixer(len(channels), 16000).sum_channels(np.column_stack(channels).ravel()) / len(channels)


def compute_relative_error(actual, expected):
    return np.std(actual - expected) / np.std(expected)


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (1, -0.5), (0, 1), (0, 1, -1), (1, -1, -1, 1)], ids=str)
def test_channels_of_either_polarity_add_up(gains):
    mono = mix_channels(*(gain * SPEECH for gain in gains))
    assert compute_relative_error(mono, np.abs(gains).mean() * SPEECH) < 0.01


def test_independent_channels_are_averaged():
    assert compute_relative_error(mix_channels(SPEECH, OTHER_SPEECH), (SPEECH + OTHER_SPEECH) / 2) < 0.01


@pytest.mark.parametrize("sign", [1, -1])
def test_dc_offsets_do_not_decide_the_polarity(sign):
    mono = mix_channels(SPEECH + 0.4, sign * (SPEECH - 0.4))
    assert compute_relative_error(mono[32000:], SPEECH[32000:]) < 0.01


def test_a_change_of_polarity_is_followed():
    mono = mix_channels(np.tile(SPEECH, 2), np.concatenate((SPEECH, -SPEECH)))
    assert compute_relative_error(mono[-4 * 16000 :], SPEECH[-4 * 16000 :]) < 0.01


@given(st.lists(st.integers(0, len(SPEECH)), max_size=20).map(sorted))
def test_the_output_does_not_depend_on_chunking(boundaries):
    samples = np.column_stack((SPEECH, SPEECH * np.linspace(1, -2, len(SPEECH), dtype="f4"), OTHER_SPEECH))
    downmixer = Downmixer(3, 16000)
    chunks = [downmixer.sum_channels(chunk.ravel()) / 3 for chunk in np.split(samples, boundaries)]
    np.testing.assert_array_equal(np.concatenate(chunks), mix_channels(*samples.T))


@pytest.mark.parametrize("frames_per_packet", [331, len(SPEECH)])
def test_the_daemon_scores_opposite_polarity_stereo_as_mono(shared_daemon_client, frames_per_packet):
    samples = load_samples(TARGET_CLIP)
    stereo_samples = np.column_stack((samples, -samples))
    for start in range(0, len(samples), frames_per_packet):
        packet = stereo_samples[start : start + frames_per_packet].tobytes()
        shared_daemon_client.send_audio("stereo", packet, claim="alice", channels=2)
    verdict = shared_daemon_client.send_request("end", stream="stereo")
    assert verdict["decision"] == "accept"
    assert verdict["score"] == pytest.approx(Voices().verify("alice", TARGET_CLIP).score, abs=0.01)
