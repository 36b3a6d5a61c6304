"""The rules from scores to decisions and verdicts, on synthetic scores."""

import numpy as np
import pytest
from msgspec.structs import replace

from spkd.decision.policy import DecisionPolicy
from spkd.decision.sequential import SequentialDecider
from spkd.models.calibration import Thresholds
from spkd.results import Candidate
from spkd.scoring.batch_result import BlockResult
from spkd.settings import DecisionConfig

THRESHOLDS = Thresholds(
    false_accept_rates=[0.1, 0.01, 0.001], accept_scores=[0.0, 3.0, 5.0], reject_score=-2.0
)
CHANGE = "change"


def run_decider(*scores, claim="alice"):
    """Each score is one block with 0.2 s of speech. Returns the reasons of the decisions, and the decider."""
    decider = SequentialDecider(DecisionPolicy(THRESHOLDS, DecisionConfig()), ["alice"], claim)
    window_seconds, reasons = 0, []
    for index, score in enumerate(scores):
        window_seconds = 0 if score is CHANGE else window_seconds + 0.2
        block = BlockResult(
            speech_seconds=0.2,
            effective_speech_seconds=window_seconds,
            top_speaker="alice",
            score=0 if score is CHANGE else score,
            change_log_odds=-9.0,
            has_speaker_changed=score is CHANGE,
        )
        if decider.process_block(block, index * 0.24) and decider.reason not in (
            "unsure",
            "too_little_speech",
        ):
            reasons.append(decider.reason)
    return reasons, decider


def test_a_lower_rate_or_more_candidates_raise_the_accept_threshold():
    assert DecisionPolicy(THRESHOLDS, DecisionConfig()).accept_threshold == pytest.approx(3)
    assert DecisionPolicy(THRESHOLDS, DecisionConfig(), candidate_count=10).accept_threshold == pytest.approx(
        5
    )
    assert THRESHOLDS.get_accept_threshold(1e-4) == pytest.approx(5 + np.log(10))


def test_narrowband_audio_has_its_own_accept_threshold():
    policy = DecisionPolicy(replace(THRESHOLDS, early_margin=0.0, narrowband_offset=0.5), DecisionConfig())
    assert policy.compute_accept_threshold(5, is_wideband=True) == 3
    assert policy.compute_accept_threshold(5, is_wideband=False) == 3.5


def test_no_score_is_accepted_without_the_minimum_speech():
    assert run_decider(50, 50, 50)[1].build_verdict().reason == "too_little_speech"


def test_the_accept_threshold_rises_in_a_long_turn():
    assert run_decider(*[1] * 45, 4)[0] == ["match"]
    assert run_decider(*[1] * 1000, 4)[0] == []


def test_accept_holds_down_to_the_release_threshold():
    assert run_decider(*[9] * 10, *[0.5] * 20)[1].decision == "accept"
    assert run_decider(*[9] * 10, -0.5)[1].decision == "undecided"


@pytest.mark.parametrize("transition", [[CHANGE], [-0.5] * 3], ids=["detected", "undetected"])
def test_two_speakers_leave_the_stream_undecided_in_either_order(transition):
    target, impostor = [9] * 20, [-8] * 20
    for first, second in ((target, impostor), (impostor, target)):
        verdict = run_decider(*first, *transition, *second)[1].build_verdict()
        assert (verdict.decision, verdict.reason) == ("undecided", "several_voices")
        assert [turn.decision == "accept" for turn in verdict.turns] == [first is target, second is target]


def test_a_marginal_early_reject_is_not_a_second_speaker():
    reasons, decider = run_decider(*[-2.8] * 30, *[9] * 10)
    assert (reasons, decider.build_verdict().decision) == (["other_voice", "match"], "accept")


def test_a_forgotten_speaker_is_removed_from_the_decision_and_the_history():
    _, decider = run_decider(*[9] * 20, CHANGE, *[9] * 20, claim=None)
    assert decider.remove_speaker("alice")
    verdict = decider.build_verdict()
    assert (decider.decision, decider.reason, verdict.decision) == ("undecided", "forgotten", "undecided")
    assert "alice" not in repr(verdict)


def test_an_hour_of_turns_is_reported_in_full():
    verdict = run_decider(*[CHANGE, *[9] * 6, CHANGE, *[-1] * 4] * 1000)[1].build_verdict()
    assert (len(verdict.turns), verdict.warnings) == (2000, [])


def test_the_history_is_bounded_says_so_and_still_counts_a_discarded_reject(monkeypatch):
    monkeypatch.setattr("spkd.decision.turns.MAX_TURN_COUNT", 200)
    verdict = run_decider(*[-8] * 20, *([CHANGE, *[9] * 6, CHANGE, *[-1] * 4] * 250))[1].build_verdict()
    assert (len(verdict.turns), verdict.reason) == (200, "several_voices")
    assert "omits the first 301 of 501" in verdict.warnings[0]


@pytest.mark.parametrize(
    "scores",
    [
        [*[9] * 20, CHANGE, *[-1] * 180],
        [*[-1] * 180, CHANGE, *[9] * 20],
        [*[9] * 20, *[1] * 180],
        [*[1] * 180, *[9] * 20],
    ],
    ids=["detected after", "detected before", "similar voice after", "similar voice before"],
)
def test_a_short_accept_does_not_cover_a_long_undecided_voice(scores):
    reasons, decider = run_decider(*scores)
    assert "match" in reasons
    assert decider.build_verdict().reason == "several_voices"


def test_a_brief_undecided_turn_leaves_the_stream_accepted():
    assert run_decider(*[9] * 40, CHANGE, *[1] * 10)[1].build_verdict().decision == "accept"


def get_accept_times(*runs):
    """runs: (block count, speech seconds per block, change log odds). The score stays far above threshold."""
    decider = SequentialDecider(DecisionPolicy(THRESHOLDS, DecisionConfig()), ["alice"], "alice")
    blocks = [
        BlockResult(
            speech_seconds=speech,
            effective_speech_seconds=5.0,
            top_speaker="alice",
            score=9.0,
            change_log_odds=log_odds,
        )
        for count, speech, log_odds in runs
        for _ in range(count)
    ]
    times = []
    for index, block in enumerate(blocks, 1):
        decider.process_block(block, index * 0.24)
        times += [index * 0.24] * (decider.decision == "accept")
    return times


MATCHING_RUN = (25, 0.24, -9.0)  # 6 s


@pytest.mark.parametrize(
    "later_runs",
    [[(33, 0, 0), (2, 0.24, -9.0)] * 5, [(200, 0.24, -1.0)], [(200, 0, 0)]],
    ids=["bursts too short to test", "suspected change", "silence"],
)
def test_accept_expires_within_the_lapse_of_the_last_matching_speech(later_runs):
    assert 15 < max(get_accept_times(MATCHING_RUN, *later_runs)) < 16 - 0.24


def test_matching_speech_after_a_pause_renews_accept():
    assert len(get_accept_times(*[MATCHING_RUN, (30, 0, 0)] * 4)) == 4 * 55


def test_an_expired_accept_returns_after_enough_matching_speech():
    times = get_accept_times(MATCHING_RUN, (50, 0.24, -1.0), MATCHING_RUN)
    assert times[-1] == 24
    assert not [time for time in times if 16 < time <= 18]


def test_an_undecided_identification_reports_its_best_match_and_threshold():
    verdict = run_decider(*[1] * 15, claim=None)[1].build_verdict()
    assert (verdict.decision, verdict.speaker, verdict.best_match) == (
        "undecided",
        None,
        Candidate("alice", 1),
    )
    assert verdict.threshold == pytest.approx(3 + 3 / np.e, abs=0.001)


def test_a_rejected_turn_has_the_candidates_of_its_most_confident_block():
    decider = SequentialDecider(DecisionPolicy(THRESHOLDS, DecisionConfig()), ["alice", "bob"], claim=None)
    blocks = [BlockResult(top_speaker="alice", score=-9.0, runner_up="bob", runner_up_score=-10.0)] * 20
    blocks += [
        BlockResult(top_speaker="bob", score=-5.0, runner_up="alice", runner_up_score=-6.0),
        BlockResult(top_speaker="bob", score=0.0, has_speaker_changed=True),
    ]
    for index, block in enumerate(blocks, start=1):
        window_seconds = 0.0 if block.has_speaker_changed else index * 0.2
        decider.process_block(
            replace(block, speech_seconds=0.2, effective_speech_seconds=window_seconds, change_log_odds=-9.0),
            index * 0.24,
        )
    verdict = decider.build_verdict()
    assert verdict.decision == "reject"
    assert (verdict.best_match, verdict.runner_up) == (Candidate("alice", -9.0), Candidate("bob", -10.0))
