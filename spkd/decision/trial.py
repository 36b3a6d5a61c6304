"""One claim, or one identification, on one stream: composes its deciders and optional neural rescoring."""

import copy
from collections.abc import Collection
from typing import NamedTuple, Self

from spkd.decision.neural_rescoring import NeuralRescorer, SubmitRequest
from spkd.decision.policy import DecisionPolicy
from spkd.decision.sequential import SequentialDecider
from spkd.results import Reason
from spkd.scoring.batch_result import BlockResult
from spkd.scoring.context import ScoringContext


class TrialSetup(NamedTuple):
    """What all trials of one scoring mode share."""

    speaker_names: Collection[str]  # those who are enrolled, or who have the searched tag
    gmm_policy: DecisionPolicy
    policy: DecisionPolicy  # that of the model that decides
    submit_rescore_request: SubmitRequest | None = None  # None without the neural check


def build_trial_setup(
    context: ScoringContext, tag: str | None, is_identification: bool, submit_request: SubmitRequest
) -> TrialSetup:
    """submit_request: used only with the neural check."""
    names, scorer = context.get_speaker_names(tag), context.embedding_scorer
    candidate_count = max(1, len(names)) if is_identification else 1
    gmm_policy = DecisionPolicy(context.calibration.thresholds, context.config, candidate_count)
    if scorer is None:
        return TrialSetup(speaker_names=names, gmm_policy=gmm_policy, policy=gmm_policy)
    policy = DecisionPolicy(scorer.calibration.thresholds, context.config, candidate_count)
    return TrialSetup(
        speaker_names=names, gmm_policy=gmm_policy, policy=policy, submit_rescore_request=submit_request
    )


class Trial:
    """`decider` gives the decisions and the verdict. `gmm_decider` gives the running scores.

    They are one object unless there is a `rescorer`, which delays the blocks for `decider`.
    Methods that return a bool tell whether the live decision changed.
    """

    def __init__(self, setup: TrialSetup, claim: str | None) -> None:
        self.claim = claim
        self.decider = self.gmm_decider = SequentialDecider(setup.gmm_policy, setup.speaker_names, claim)
        self.rescorer: NeuralRescorer | None = None
        if submit := setup.submit_rescore_request:
            self.decider = SequentialDecider(setup.policy, setup.speaker_names, claim, "neural")
            self.rescorer = NeuralRescorer(self.decider, setup.gmm_policy, submit)

    def create_snapshot(self) -> Self:
        snapshot = copy.copy(self)
        snapshot.decider = snapshot.gmm_decider = copy.copy(self.gmm_decider)
        if self.rescorer:
            snapshot.rescorer = self.rescorer.create_snapshot()
            snapshot.decider = snapshot.rescorer.decider
        return snapshot

    @property
    def oldest_queued_seconds(self) -> float | None:
        """The audio time of the first block that awaits rescoring, if there is one."""
        return self.rescorer.oldest_queued_seconds if self.rescorer else None

    @property
    def is_rescore_pending(self) -> bool:
        return self.oldest_queued_seconds is not None

    def set_setup(self, setup: TrialSetup) -> None:
        """Follows a change of the enrolled speakers."""
        self.gmm_decider.speaker_names = self.decider.speaker_names = setup.speaker_names
        self.gmm_decider.policy, self.decider.policy = setup.gmm_policy, setup.policy
        if self.rescorer and (submit := setup.submit_rescore_request):
            self.rescorer.gmm_policy, self.rescorer.submit_request = setup.gmm_policy, submit

    def process_block(self, block: BlockResult, end_seconds: float) -> bool:
        has_changed = self.gmm_decider.process_block(block, end_seconds)
        if self.rescorer is None:
            return has_changed
        was_interrupted = self.rescorer.is_full and self.interrupt("checking")
        return self.rescorer.process_block(block, end_seconds) or was_interrupted

    def finish_input(self, end_seconds: float) -> bool:
        return self.rescorer is not None and self.rescorer.finish_input(end_seconds)

    def interrupt(self, reason: Reason) -> bool:
        """Ends the turn, withdraws the live decision, and discards the blocks that await rescoring."""
        if self.rescorer:
            self.gmm_decider.interrupt(reason)
            self.rescorer.discard_queue()
            self.decider.speech_seconds = self.gmm_decider.speech_seconds
        return self.decider.interrupt(reason)

    def remove_speaker(self, speaker: str) -> bool:
        has_changed = self.decider.depends_on_speaker(speaker) and self.interrupt("forgotten")
        if self.rescorer:
            self.gmm_decider.remove_speaker(speaker)
            self.rescorer.remove_speaker(speaker)
        return self.decider.remove_speaker(speaker) or has_changed
