"""The live decision: a sequential test with hysteresis on one trial's calibrated scores."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from spkd.audio.framing import BLOCK_SECONDS
from spkd.decision.expiry import is_accept_expired, is_matching_speech
from spkd.decision.policy import (
    ACCEPT_RELEASE_THRESHOLD,
    FAILED_TURN_TIME_CONSTANT_SECONDS,
    MIN_ACCEPT_SPEECH_SECONDS,
    MIN_REJECT_SPEECH_SECONDS,
    REJECT_MARGIN,
    DecisionPolicy,
    compute_retry_offset,
)
from spkd.decision.turns import TurnHistory, TurnRecord
from spkd.decision.voices import VoiceRecords
from spkd.results import Candidate, Decision, ModelKind, Reason, Verdict
from spkd.scoring.batch_result import BlockResult

SECOND_NAME_SCORE_FRACTION = 0.6
MAX_DECISION_CHANGE_LOG_ODDS = -4.0
"""A new decision may rest on a voice's earlier speech, so the latest speech must surely be that voice's."""
_MATCH: tuple[Decision, Reason] = ("accept", "match")


class SequentialDecider:
    """`decision`, `speaker` and `reason` are the live decision. A turn is an interval with one speaker.

    Every attribute holds an immutable value, so `copy.copy` gives an independent snapshot.
    """

    def __init__(
        self,
        policy: DecisionPolicy,
        speaker_names: Collection[str],
        claim: str | None,
        model_kind: ModelKind = "gmm",
    ) -> None:
        """speaker_names: those who are enrolled, or who have the tag to identify among."""
        self.policy, self.speaker_names = policy, speaker_names
        self.claim, self.model_kind = claim, model_kind
        self.decision: Decision = "undecided"
        self.speaker = claim
        self.reason: Reason = "too_little_speech"
        self.label: str | None = None
        self._voice_id, self._voices = 0, VoiceRecords()
        self.top_speaker = claim
        self.score = self.mean_llr = self.speech_seconds = 0.0
        self.last_match_seconds = 0.0
        """The audio time of the latest speech that matched the accepted speaker."""
        self._speech_seconds_since_match = 0.0
        self._has_accept_expired = False  # and the scores still include the speech that earned it
        self._failed_turn_count = self._retry_offset = self._previous_turn_start_seconds = 0.0
        self._history = TurnHistory()
        self._start_turn()

    def _start_turn(self) -> None:
        self.turn_speech_seconds = self._turn_start_seconds = self._turn_end_seconds = 0.0
        self._mismatched_speech_seconds = 0.0
        self._carried_speaker: str | None = None  # as whom this returning voice was last accepted
        self._accept_threshold = 0.0  # once accepted, the one that the score passed
        self._runner_up: Candidate | None = None
        self._decided_turn: TurnRecord | None = None
        """The current turn as of its latest accept or reject, with that decision's most confident score."""

    @property
    def turn_history(self) -> TurnHistory:
        """The turns that have ended."""
        return self._history

    @property
    def thresholds(self) -> tuple[float, float]:
        """The scores that a new reject and a new accept need now."""
        policy, speech_seconds = self.policy, self.turn_speech_seconds
        return (
            policy.compute_reject_threshold(speech_seconds),
            self._accept_threshold
            if speech_seconds
            else policy.compute_accept_threshold(0.0, is_wideband=True),
        )

    @property
    def needed_speech_seconds(self) -> float:
        return max(0.0, MIN_ACCEPT_SPEECH_SECONDS - self.turn_speech_seconds)

    def process_block(self, block: BlockResult, end_seconds: float) -> bool:
        """Returns whether the live decision changed, as do the other public methods that can change it."""
        if block.is_silence_timeout:
            return self.speech_seconds > 0 and self.interrupt("silence")
        has_changed = bool(block.speech_seconds) and self._process_speech(block, end_seconds)
        gap_seconds = end_seconds - self.last_match_seconds
        if self.decision == "accept" and is_accept_expired(gap_seconds, self.policy.config.lapse_seconds):
            self.interrupt("silence")
            self._has_accept_expired = has_changed = True
        return has_changed

    def _process_speech(self, block: BlockResult, end_seconds: float) -> bool:
        self.speech_seconds += block.speech_seconds
        if block.top_speaker is None:
            self.label = None
            return self._set_decision("undecided", self.claim, self._get_unscored_reason())
        if block.has_speaker_changed:
            self._change_speaker(block, end_seconds)
        elif not self.turn_speech_seconds:
            self._turn_start_seconds = max(0.0, end_seconds - BLOCK_SECONDS)
            self._update_retry_offset()
        self.turn_speech_seconds += block.speech_seconds
        self._turn_end_seconds, self._voice_id = end_seconds, block.voice_id
        self._speech_seconds_since_match += block.speech_seconds
        if self.policy.is_mismatch(block.score, self.turn_speech_seconds):
            self._mismatched_speech_seconds += block.speech_seconds
        return self.update_scores(block)

    def _change_speaker(self, block: BlockResult, end_seconds: float) -> None:
        """The change is detected some way into an utterance, which moves from the old turn to the new one."""
        moved_seconds = min(
            max(0.0, block.utterance_seconds - block.speech_seconds), self.turn_speech_seconds
        )
        start_seconds = max(self._turn_start_seconds, end_seconds - BLOCK_SECONDS - moved_seconds)
        if self.turn_speech_seconds:
            # The new speaker has contaminated the scores since the last accept or reject.
            turn = self._decided_turn or self._build_turn(self.score)
            self._add_turn(turn.truncate(start_seconds, self.turn_speech_seconds - moved_seconds))
        self._voices = self._voices.set_accepted_speaker(self._voice_id, self._get_accepted_speaker())
        self._start_turn()
        self._has_accept_expired = False
        self._turn_start_seconds, self.turn_speech_seconds = start_seconds, moved_seconds
        if block.has_carried_evidence:
            self._carried_speaker = self._voices.accepted_speakers.get(block.voice_id)
        elif self._voices.was_unaccepted(block.voice_id):
            self._failed_turn_count += 1
        self._update_retry_offset()

    def _update_retry_offset(self) -> None:
        elapsed_seconds = self._turn_start_seconds - self._previous_turn_start_seconds
        self._previous_turn_start_seconds = self._turn_start_seconds
        self._failed_turn_count *= math.exp(-elapsed_seconds / FAILED_TURN_TIME_CONSTANT_SECONDS)
        self._retry_offset = compute_retry_offset(self._failed_turn_count)

    def update_scores(self, block: BlockResult) -> bool:
        """Decides on the scores of `block`, without counting its speech."""
        if block.runner_up is not None and self._is_second_name(block):
            block = replace(
                block,
                top_speaker=block.runner_up,
                score=block.runner_up_score,
                runner_up=block.top_speaker,
                runner_up_score=block.score,
            )
        top_speaker = block.top_speaker
        was_accepted = self.decision == "accept" and top_speaker == self.speaker
        if was_accepted and block.score > ACCEPT_RELEASE_THRESHOLD and not block.has_speaker_changed:
            decision, reason = _MATCH
        else:
            decision, reason = self._apply_thresholds(block)
            is_new = (
                not was_accepted if decision == "accept" else decision not in ("undecided", self.decision)
            )
            if is_new and block.change_log_odds > MAX_DECISION_CHANGE_LOG_ODDS:
                decision, reason = "undecided", "unsure"
            if decision == "undecided" and block.has_speaker_changed:
                reason = "talker_changed"
        if decision == "accept" and (not was_accepted or self._is_matching_speech(block)):
            self.last_match_seconds, self._speech_seconds_since_match = self._turn_end_seconds, 0.0
            self._has_accept_expired, self._carried_speaker = False, None
        self.top_speaker, self.score, self.mean_llr = top_speaker, block.score, block.mean_llr
        self._runner_up = Candidate(block.runner_up, block.runner_up_score) if block.runner_up else None
        has_changed = self._set_decision(
            decision, top_speaker if decision == "accept" else self.claim, reason
        )
        if has_changed or block.has_speaker_changed:
            has_changed = self._update_label() or has_changed
        if decision != "undecided":
            self._record_decision()
        return has_changed

    def interrupt(self, reason: Reason) -> bool:
        """Ends the turn, and withdraws the live decision."""
        self._has_accept_expired = False
        was_accepted = self._decided_turn is not None and self._decided_turn.decision == "accept"
        self._failed_turn_count += not was_accepted and self.turn_speech_seconds >= MIN_ACCEPT_SPEECH_SECONDS
        self._add_turn(self._build_turn(self.score))
        self._start_turn()
        self.label, self._voices = None, self._voices.clear_accepted_speakers()
        return self._set_decision("undecided", self.claim, reason)

    def depends_on_speaker(self, speaker: str) -> bool:
        """Whether the current turn was decided on this speaker's model."""
        return speaker == self.claim or (
            self._decided_turn is not None and self._decided_turn.speaker == speaker
        )

    def remove_speaker(self, speaker: str) -> bool:
        """Removes a forgotten speaker from the live decision and from the history."""
        has_changed = self.depends_on_speaker(speaker) and self.interrupt("forgotten")
        if self._runner_up and self._runner_up.speaker == speaker:
            self._runner_up = None
        if self.top_speaker == speaker != self.claim:
            self.top_speaker = None
        self._decided_turn = self._decided_turn and self._decided_turn.remove_speaker(speaker, self.claim)
        self._history = self._history.remove_speaker(speaker, self.claim)
        self._carried_speaker, self._voices = None, self._voices.clear_accepted_speakers()
        return has_changed

    def build_verdict(self) -> Verdict:
        """The verdict on all of the speech so far."""
        history = (
            self._history.add_turn(self._build_turn(self.score), self.policy)
            if self.turn_speech_seconds
            else self._history
        )
        is_unscored = self.reason in ("forgotten", "nobody_enrolled", "checking")
        verdict = Verdict(
            decision="undecided",
            speaker=self.claim,
            score=0.0,
            llr=0.0,
            speech=round(self.speech_seconds, 2),
            reason=self.reason if is_unscored else "too_little_speech",
            turns=history.build_turns(),
            model=self.model_kind,
            warnings=history.describe_omissions(),
        )
        if (turn := history.get_deciding_turn(self.policy, self.claim, self.speech_seconds)) is None:
            return verdict
        return replace(
            turn.build_verdict(self.model_kind),
            speech=verdict.speech,
            turns=verdict.turns,
            warnings=verdict.warnings,
        )

    def _apply_thresholds(self, block: BlockResult) -> tuple[Decision, Reason]:
        policy = self.policy
        speech_seconds = max(self.turn_speech_seconds, block.effective_speech_seconds)
        self._accept_threshold = policy.compute_accept_threshold(speech_seconds, block.is_wideband)
        self._accept_threshold += self._retry_offset
        if block.effective_speech_seconds < MIN_ACCEPT_SPEECH_SECONDS:
            return "undecided", "too_little_speech"
        if not block.is_calibrated:
            return "undecided", "unsure"
        if block.top_speaker == self._carried_speaker and block.score > ACCEPT_RELEASE_THRESHOLD:
            return _MATCH
        if block.score > self._accept_threshold:
            is_stale = self._has_accept_expired and not self._is_matching_speech(block)
            return ("undecided", "too_little_speech") if is_stale else _MATCH
        if self.decision == "reject":
            reject_threshold = policy.reject_threshold + REJECT_MARGIN
        else:
            reject_threshold = policy.compute_reject_threshold(speech_seconds)
        if block.score < reject_threshold and block.effective_speech_seconds >= MIN_REJECT_SPEECH_SECONDS:
            return "reject", "other_voice"
        return "undecided", "unsure"

    def _is_second_name(self, block: BlockResult) -> bool:
        """Two names for one voice score alike and alternate, so the one that was accepted first is kept."""
        name = block.runner_up
        was_accepted = name in self._history.best_accepted_turns or (self.decision, self.speaker) == (
            "accept",
            name,
        )
        min_score = max(self.policy.accept_threshold, SECOND_NAME_SCORE_FRACTION * block.score)
        is_top_new = block.top_speaker not in self._history.best_accepted_turns
        return was_accepted and is_top_new and block.runner_up_score > min_score

    def _is_matching_speech(self, block: BlockResult) -> bool:
        gap_seconds = self._turn_end_seconds - self.last_match_seconds
        return is_matching_speech(
            block, gap_seconds, self._speech_seconds_since_match, self._has_accept_expired
        )

    def _record_decision(self) -> None:
        """A decision that contradicts a confident one reveals an undetected speaker change."""
        earlier, score = self._decided_turn, self.score
        if earlier and (earlier.decision, earlier.speaker) == (self.decision, self.speaker):
            if self.decision == "accept":
                score = max(earlier.score, score)
            elif earlier.score < score:
                # The candidates stay with their score, which a later runner-up's could exceed.
                self._decided_turn = replace(
                    self._build_turn(earlier.score),
                    top_speaker=earlier.top_speaker,
                    runner_up=earlier.runner_up,
                )
                return
        elif earlier and (earlier.decision == "accept" or self.policy.is_confident_reject(earlier.score)):
            self._history = self._history.add_turn(earlier, self.policy)
            self._turn_start_seconds = earlier.end_seconds
            self.turn_speech_seconds -= earlier.speech_seconds
            self._mismatched_speech_seconds -= earlier.mismatched_speech_seconds
        self._decided_turn = self._build_turn(score)

    def _get_unscored_reason(self) -> Reason:
        if self.claim is None:
            return "checking" if self.speaker_names else "nobody_enrolled"
        return "checking" if self.claim in self.speaker_names else "forgotten"

    def _set_decision(self, decision: Decision, speaker: str | None, reason: Reason) -> bool:
        if (decision, speaker, reason) == (self.decision, self.speaker, self.reason):
            return False
        self.decision, self.speaker, self.reason = decision, speaker, reason
        return True

    def _add_turn(self, turn: TurnRecord) -> None:
        if turn.speech_seconds > 0:
            self._history = self._history.add_turn(turn, self.policy)

    def _get_accepted_speaker(self) -> str | None:
        return self.speaker if self.decision == "accept" else None

    def _update_label(self) -> bool:
        """Only a rejected voice is known not to be the claim, or not to be enrolled."""
        previous_label, self.label = self.label, self._get_accepted_speaker()
        if self.decision == "reject":
            self._voices = self._voices.add_unknown_label(self._voice_id)
            self.label = self._voices.unknown_labels[self._voice_id]
        return self.label != previous_label

    def _build_turn(self, score: float) -> TurnRecord:
        return TurnRecord(
            start_seconds=self._turn_start_seconds,
            end_seconds=self._turn_end_seconds,
            speech_seconds=self.turn_speech_seconds,
            mismatched_speech_seconds=self._mismatched_speech_seconds,
            decision=self.decision,
            speaker=self.speaker,
            reason=self.reason,
            label=self.label,
            top_speaker=self.top_speaker,
            score=score,
            accept_threshold=self._accept_threshold,
            mean_llr=self.mean_llr,
            runner_up=self._runner_up,
        )
