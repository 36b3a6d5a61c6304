"""Audio at the wrong sample rate, on which all voices look alike."""

import pytest
import soxr

from spkd.audio.format import AudioFormat
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.errors import SpkdError
from spkd.evaluation.runner import score_clip
from spkd.library import Voices
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.models.serialization import decode_speaker_model, encode_speaker_model
from spkd.scoring.context import ScoringContext

from helpers.resources import SPEECH_DIRECTORY, load_samples, needs_speech


@pytest.fixture(scope="module")
def narrowband_samples():
    path = min(SPEECH_DIRECTORY.glob("dev/enroll/*"))
    return soxr.resample(load_samples(path, "float32"), 16000, 8000)


@needs_speech
def test_8_khz_audio_stated_as_16_khz_is_refused(narrowband_samples):
    voices = Voices(":memory:")
    with pytest.raises(SpkdError, match="sample rate"):
        voices.enroll("alice", narrowband_samples, rate=16000)
    voices.enroll("alice", narrowband_samples, rate=8000)
    assert [speaker.name for speaker in voices.speakers()] == ["alice"]


@needs_speech
def test_a_stored_model_of_such_audio_gives_no_decision(bundle, narrowband_samples):
    model = decode_speaker_model(encode_speaker_model(adapt_speaker_model(bundle, [narrowband_samples])))
    context = ScoringContext(
        bundle, load_calibration(bundle.model_id), SpeakerGallery(bundle, {"alice": model})
    )
    result = score_clip(context, ["alice"], AudioFormat(16000, "f32le"), [narrowband_samples.tobytes()])
    assert result.blocks["normalized_score"].max() > 5
    assert {change.decision for change in result.outcomes[0].changes} == {"undecided"}
