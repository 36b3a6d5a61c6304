"""When the neural model runs, and what its results do. The test supplies the results."""

from concurrent.futures import Future

import numpy as np
import pytest
from msgspec.structs import replace

from spkd.decision.policy import DecisionPolicy
from spkd.decision.trial import Trial, TrialSetup
from spkd.models.calibration import Thresholds
from spkd.scoring.batch_result import BlockResult
from spkd.scoring.embedding_scores import SpeakerScore
from spkd.settings import DecisionConfig

THRESHOLDS = Thresholds(false_accept_rates=[0.01], accept_scores=[2.0], reject_score=-1.0, early_margin=0.0)
POLICY = DecisionPolicy(THRESHOLDS, DecisionConfig())
SPEECH_BLOCK = BlockResult(speech_seconds=0.24, top_speaker="zoe", score=5.0, change_log_odds=-9.0)
BLOCK_SAMPLES = np.ones(3840, np.float32)


class RescorerHarness:
    def __init__(self, bundle, *names):
        self.bundle, self.requests, self.block_count = bundle, [], 0
        self.trial = Trial(self.create_setup(*names), "zoe")

    def create_setup(self, *names):
        return TrialSetup(names, POLICY, POLICY, self.submit_request)

    def submit_request(self, request):
        self.requests.append((request, future := Future()))
        return future

    def process_blocks(self, count, samples=BLOCK_SAMPLES, **fields):
        for _ in range(count):
            self.block_count += 1
            self.trial.rescorer.accept_samples(samples, 16000)
            self.trial.process_block(replace(SPEECH_BLOCK, **fields), self.block_count * 0.24)

    def complete_request(self, score):
        self.requests[-1][1].set_result([SpeakerScore(score, 0.0, "zoe", True)])
        list(self.trial.rescorer.process_pending())
        return self.trial.decider.decision, self.trial.decider.reason


@pytest.mark.parametrize(
    ("score", "expected"), [(1, ("accept", "match")), (-1, ("undecided", "talker_changed"))]
)
def test_the_neural_model_confirms_or_overrules_a_speaker_change(bundle, score, expected):
    harness = RescorerHarness(bundle, "zoe")
    harness.process_blocks(5)
    assert harness.complete_request(5) == ("accept", "match")
    harness.process_blocks(10)
    harness.process_blocks(1, has_speaker_changed=True, voice_id=1, utterance_seconds=0.96)
    assert harness.complete_request(score) == expected
    harness.process_blocks(7)
    assert len(harness.requests) == 3  # in both cases another request follows soon


def test_a_request_has_short_pauses_but_no_digital_silence(bundle):
    harness = RescorerHarness(bundle, "zoe")
    harness.process_blocks(2)
    harness.process_blocks(9, speech_seconds=0.0)
    harness.process_blocks(2)
    harness.process_blocks(1, samples=np.pad(BLOCK_SAMPLES[:1000], (0, 2840)))
    samples = np.frombuffer(harness.requests[0][0].samples, np.float32)
    assert np.array_equal(samples, np.ones(6 * 3840 + 1000))


def finish_command(harness, background_gain, speech_block_count=6):
    """An undecided command with quieter speech on each side. Returns the later requests' sample counts."""
    speech = np.resize(np.float32([1, -1]), len(BLOCK_SAMPLES))
    harness.process_blocks(2, samples=background_gain * speech)
    harness.process_blocks(speech_block_count, samples=speech)
    harness.process_blocks(2, samples=background_gain * speech)
    harness.trial.finish_input(harness.block_count * 0.24)
    while harness.trial.is_rescore_pending and len(harness.requests[-1][0].samples) >= max(
        len(request.samples) for request, _ in harness.requests
    ):
        harness.complete_request(1.0)
    return [len(request.samples) // 4 for request, future in harness.requests if not future.done()]


@pytest.mark.parametrize(("score", "decision", "final_score"), [(5, "accept", 5), (-9, "undecided", 1)])
def test_an_undecided_command_is_rescored_without_its_background(bundle, score, decision, final_score):
    harness = RescorerHarness(bundle, "zoe")
    (sample_count,) = finish_command(harness, background_gain=0.3)
    assert 6 * 3840 <= sample_count <= 8 * 3840
    assert harness.complete_request(score)[0] == decision
    assert (harness.trial.decider.score, harness.trial.is_rescore_pending) == (final_score, False)


@pytest.mark.parametrize(("background_gain", "speech_block_count"), [(1.0, 6), (0.3, 1)])
def test_a_command_is_not_trimmed_without_background_or_to_one_word(
    bundle, background_gain, speech_block_count
):
    assert finish_command(RescorerHarness(bundle, "zoe"), background_gain, speech_block_count) == []


@pytest.mark.parametrize(
    ("scores", "decision"), [([3], "accept"), ([-5, 1], "accept"), ([1.5, -0.5], "undecided")]
)
def test_an_accept_is_probed_on_a_short_window_before_the_full_one(bundle, scores, decision):
    harness = RescorerHarness(bundle, "zoe")
    harness.process_blocks(5)
    harness.complete_request(5)
    harness.process_blocks(51)
    decisions = [harness.complete_request(score)[0] for score in scores]
    assert decisions == ["accept"] * (len(scores) - 1) + [decision]
    speech_seconds = [request.speech_seconds for request, _ in harness.requests[1:]]
    assert speech_seconds == pytest.approx([0.96, 2.4][: len(scores)])
    assert not harness.trial.is_rescore_pending


def test_a_returning_voice_keeps_its_result_and_is_confirmed_soon(bundle):
    harness = RescorerHarness(bundle, "zoe")
    decider, new_utterance = harness.trial.decider, {"has_speaker_changed": True, "utterance_seconds": 0.24}
    harness.process_blocks(5)
    harness.complete_request(5)
    harness.process_blocks(1, voice_id=1, **new_utterance)
    assert (decider.decision, decider.reason) == ("undecided", "talker_changed")
    harness.process_blocks(1, voice_id=0, effective_speech_seconds=1.4, **new_utterance)
    assert (decider.decision, len(harness.requests)) == ("accept", 1)
    harness.process_blocks(6)
    assert harness.complete_request(-1)[0] == "undecided"
