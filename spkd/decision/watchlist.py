"""The trial that searches a watch list beside a stream's claim."""

import math

from msgspec.structs import replace

from spkd.decision.policy import DecisionPolicy
from spkd.decision.trial import Trial, TrialSetup
from spkd.results import Alert
from spkd.scoring.batch_result import BlockResult
from spkd.scoring.context import ScoringContext

TRUE_CLAIM_PRIOR = 0.9
"""Among callers who are not on the list."""


def build_watchlist_setup(context: ScoringContext, tag: str | None) -> TrialSetup:
    names = context.get_speaker_names(tag)
    config = replace(context.config, false_accept_rate=context.config.false_alarm_rate)
    policy = DecisionPolicy(context.calibration.thresholds, config, max(1, len(names)))
    return TrialSetup(speaker_names=names, gmm_policy=policy, policy=policy)


class WatchlistTrial(Trial):
    """An identification in which an accept is an alert."""

    def __init__(self, setup: TrialSetup) -> None:
        super().__init__(setup, claim=None)

    def find_alert(self, block: BlockResult, claim_score: float, end_seconds: float) -> Alert | None:
        """claim_score: the claim's after the same block, or 0 without one."""
        block.score += compute_false_claim_bonus(claim_score)
        decider = self.decider
        has_changed = self.process_block(block, end_seconds)
        # A candidate who was found after the last speech must not have to wait for more.
        if not (block.speech_seconds or block.is_silence_timeout) and block.top_speaker not in (
            None,
            decider.top_speaker,
        ):
            has_changed = decider.update_scores(block)
        if has_changed and decider.decision == "accept" and decider.speaker:
            return Alert(speaker=decider.speaker, score=round(decider.score, 3), t=end_seconds)
        return None


def compute_false_claim_bonus(claim_score: float) -> float:
    """The alternative to a listed speaker is mostly the claimed one, so evidence against the claim counts.

    Evidence for the claim does not, because a listed speaker may have enrolled under the claimed name.
    """
    if claim_score >= 0:
        return 0.0
    return -math.log(TRUE_CLAIM_PRIOR * math.exp(claim_score) + 1 - TRUE_CLAIM_PRIOR)
