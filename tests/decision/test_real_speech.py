"""Wrong and stale accepts, on real voices."""

from itertools import pairwise

import numpy as np
import pytest

from spkd.audio.format import AudioFormat
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.evaluation.runner import score_clip
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.scoring.context import ScoringContext

from helpers.resources import SPEECH_DIRECTORY, load_samples, needs_speech

pytestmark = needs_speech

SAMPLE_RATE = 16000
SPEAKER_COUNT = 12


@pytest.fixture(scope="module")
def speakers(bundle):
    """For each speaker: a context in which only they are enrolled, and 12 s of their test speech."""
    calibration, speakers = load_calibration(bundle.model_id), []
    for path in sorted(SPEECH_DIRECTORY.glob("dev/enroll/*"))[:SPEAKER_COUNT]:
        gallery = SpeakerGallery(
            bundle, {"target": adapt_speaker_model(bundle, [load_samples(path, "float32")])}
        )
        waveform = load_samples(min(SPEECH_DIRECTORY.glob(f"dev/same/{path.stem}/*")), "float32")
        speakers.append((ScoringContext(bundle, calibration, gallery), waveform))
    assert len(speakers) == SPEAKER_COUNT
    return speakers


def iter_pairs(speakers):
    for index, (context, target) in enumerate(speakers):
        yield context, target, speakers[index - 1][1]


def score_waveforms(context, *waveforms):
    data = np.concatenate(waveforms, dtype=np.float32).tobytes()
    return score_clip(context, ["target"], AudioFormat(SAMPLE_RATE, "f32le"), [data]).outcomes[0]


def test_4_s_of_the_target_do_not_get_36_s_of_an_impostor_accepted(speakers):
    for context, target, impostor in iter_pairs(speakers):
        parts = target[: 4 * SAMPLE_RATE], np.tile(impostor, 3)
        assert not score_waveforms(context, *parts).verdict
        assert not score_waveforms(context, *reversed(parts)).verdict


def test_an_impostors_short_bursts_do_not_keep_an_accept_alive(speakers):
    pause = np.random.default_rng(0).normal(0, 1e-4, 8 * SAMPLE_RATE)
    accepted_count = 0
    for context, target, impostor in iter_pairs(speakers):
        bursts = np.split(impostor[SAMPLE_RATE : 4 * SAMPLE_RATE], 6)
        changes = score_waveforms(
            context, target, *(part for burst in bursts for part in (pause, burst))
        ).changes
        accept_ends = [
            later.audio_seconds for change, later in pairwise(changes) if change.decision == "accept"
        ]
        assert changes[-1].decision != "accept"
        assert max(accept_ends, default=0) <= len(target) / SAMPLE_RATE + 10
        accepted_count += bool(accept_ends)
    assert accepted_count >= SPEAKER_COUNT - 2
