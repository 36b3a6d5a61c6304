"""Second-pass rescoring: a stage before the decider that replaces the GMM's scores with the neural model's.

The GMM's scores determine when to run the model, at fixed positions in the audio. While a request is pending,
later blocks are queued, so decisions do not depend on inference latency.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Literal, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from spkd.audio.framing import BLOCK_SECONDS, FRAMES_PER_BLOCK, get_hop_length
from spkd.decision.policy import ACCEPT_RELEASE_THRESHOLD, MIN_ACCEPT_SPEECH_SECONDS, DecisionPolicy
from spkd.decision.rescoring_window import RescoringWindow, SpeechBlock, trim_background
from spkd.decision.sequential import SequentialDecider
from spkd.models.embedding import PAUSE_BLOCK_COUNT
from spkd.scoring.batch_result import BlockResult
from spkd.scoring.embedding_scores import RescoreRequest, RescoreResult
from spkd.scoring.voice_memory import STORED_VOICE_COUNT
from spkd.utils.arrays import FloatArray, SampleArray, get_sample_scale

# These are all seconds of speech.
FIRST_RESCORE_SECONDS = 1.0
UNDECIDED_INTERVAL_SECONDS = 3.0
DISAGREEMENT_INTERVAL_SECONDS = 1.5
DECIDED_INTERVAL_SECONDS = 12.0
UNDECIDED_WINDOW_SECONDS, DECIDED_WINDOW_SECONDS, CHANGE_WINDOW_SECONDS = 5.0, 2.2, 0.9
PROBE_WINDOW_SECONDS = MIN_ACCEPT_SPEECH_SECONDS
"""An accepted speaker usually earns the accept again on this little, which saves the decided window."""
MIN_FINAL_RESCORE_SECONDS = 0.3
MIN_OVERRULE_SECONDS = 0.6
CONFIRMATION_SECONDS = 1.1

MIN_CONFIRMATION_PAUSE_SECONDS = 1.0
DISAGREEMENT_CHANGE_LOG_ODDS = -4.0

MAX_QUEUED_BLOCK_COUNT = 3000
"""Beyond this, the queued audio is discarded."""

type SubmitRequest = Callable[[RescoreRequest], Future[RescoreResult]]

_NO_SAMPLES = np.zeros(0, np.float32)


class _QueuedBlock(NamedTuple):
    block: BlockResult | None  # None marks the end of the stream
    samples: FloatArray  # (samples,): a speech block's, after those of the pause before it
    end_seconds: float


type _RequestKind = Literal["window", "probe", "trimmed"]
"""The result of a probe or a trimmed request counts only if it reaches the accept threshold."""


class _PendingRequest(NamedTuple):
    request: RescoreRequest
    future: Future[RescoreResult]
    kind: _RequestKind


class NeuralRescorer:
    def __init__(
        self,
        decider: SequentialDecider,
        gmm_policy: DecisionPolicy,
        submit: SubmitRequest,
    ) -> None:
        self.decider, self.gmm_policy, self.submit_request = decider, gmm_policy, submit
        self.last_rescored_block: BlockResult | None = None
        self.last_result: RescoreResult = []  # what gave that block its scores
        self._sample_rate, self._last_speech_seconds = 0, 0.0
        self._block_samples: deque[FloatArray] = deque()  # from `accept_samples`, until each block arrives
        self._pause_samples: deque[FloatArray] = deque(maxlen=PAUSE_BLOCK_COUNT)
        self._queue: deque[_QueuedBlock] = deque()
        self._pending: _PendingRequest | None = None
        self._window, self._voice_id = RescoringWindow(), 0
        self._stored_windows: dict[int, RescoringWindow] = {}  # by voice id; snapshotted before any change

    def create_snapshot(self) -> Self:
        """An independent copy, with a copy of the decider."""
        snapshot = copy.copy(self)
        snapshot.decider = copy.copy(self.decider)
        snapshot._pause_samples, snapshot._queue = self._pause_samples.copy(), self._queue.copy()
        snapshot._block_samples, snapshot._window = deque(), self._window.create_snapshot()
        snapshot._stored_windows = self._stored_windows.copy()
        return snapshot

    @property
    def oldest_queued_seconds(self) -> float | None:
        """The audio time of the first block that the decider has not received, if there is one."""
        return self._queue[0].end_seconds if self._queue else None

    @property
    def is_full(self) -> bool:
        return len(self._queue) >= MAX_QUEUED_BLOCK_COUNT

    def accept_samples(self, samples: SampleArray, sample_rate: int) -> None:
        """samples: (samples,), the audio of the blocks that `process_block` receives next."""
        block_length = FRAMES_PER_BLOCK * get_hop_length(sample_rate)
        scaled = samples[: len(samples) // block_length * block_length] * get_sample_scale(samples)
        self._sample_rate, self._block_samples = sample_rate, deque(scaled.reshape(-1, block_length))

    def process_block(self, block: BlockResult, end_seconds: float) -> bool:
        """Returns whether the live decision changed."""
        # The model was not trained on digital silence, such as a stream's padding.
        samples = np.trim_zeros(self._block_samples.popleft())
        if not block.speech_seconds:
            self._pause_samples.append(samples.copy())
            return self._enqueue(_QueuedBlock(block, _NO_SAMPLES, end_seconds))
        samples = np.concatenate([*self._pause_samples, samples])
        self._pause_samples.clear()
        return self._enqueue(_QueuedBlock(block, samples, end_seconds))

    def finish_input(self, end_seconds: float) -> bool:
        return self._enqueue(_QueuedBlock(None, _NO_SAMPLES, end_seconds))

    def process_pending(self, wait: bool = False) -> Iterator[float]:
        """Forwards queued blocks up to an unfinished request. Yields the audio time of each new decision."""
        while self._queue:
            block, samples, end_seconds = self._queue[0]
            if self._pending is None:
                self._submit_due_request(block, samples, end_seconds)
            kind = self._pending and self._pending.kind
            if self._pending:
                if not (wait or self._pending.future.done()):
                    return
                (request, future, _), self._pending = self._pending, None
                if kind == "window" or self._is_accepted_result(request, future.result()):
                    block = self._apply_result(block, request, future.result())
                elif kind == "probe":
                    self._submit_request(self._build_request(DECIDED_WINDOW_SECONDS), "window")
                    continue
            has_changed = self._forward_block(block, end_seconds) if block else self._forward_final_scores()
            if block is None and kind != "trimmed":
                self._submit_trimmed_request()
            if self._pending is None:
                self._queue.popleft()
            if has_changed:
                yield end_seconds

    def discard_queue(self) -> None:
        """Also ends the turn."""
        self._pause_samples.clear()
        self._queue.clear()
        self._pending = None
        self._reset_windows()

    def remove_speaker(self, speaker: str) -> None:
        for block, _, _ in self._queue:
            if block and block.top_speaker == speaker:
                block.top_speaker = None
        if self._pending:
            self._pending = self._pending._replace(future=self.submit_request(self._pending.request))
        for window in (self._window, *self._stored_windows.values()):
            window.remove_speaker(speaker)

    def _enqueue(self, entry: _QueuedBlock) -> bool:
        self._queue.append(entry)
        return len(self._queue) == 1 and bool(list(self.process_pending()))

    def _build_request(self, window_seconds: float) -> RescoreRequest:
        return self._window.build_request(window_seconds, self._sample_rate, self.decider.claim)

    def _submit_request(self, request: RescoreRequest, kind: _RequestKind) -> None:
        self._pending = _PendingRequest(request, self.submit_request(request), kind)

    def _submit_due_request(self, block: BlockResult | None, samples: FloatArray, end_seconds: float) -> None:
        window_seconds = (
            self._add_block(block, samples, end_seconds) if block else self._get_final_window_seconds()
        )
        if window_seconds == DECIDED_WINDOW_SECONDS and self.decider.decision == "accept":
            self._submit_request(self._build_request(PROBE_WINDOW_SECONDS), "probe")
        elif window_seconds:
            self._submit_request(self._build_request(window_seconds), "window")

    def _submit_trimmed_request(self) -> None:
        """A short turn that ends the stream undecided is scored once more."""
        decider = self.decider
        is_short = MIN_ACCEPT_SPEECH_SECONDS <= decider.turn_speech_seconds <= UNDECIDED_WINDOW_SECONDS
        is_due = is_short and decider.decision == "undecided" and self._window.result
        if is_due and (request := trim_background(self._build_request(UNDECIDED_WINDOW_SECONDS))):
            self._submit_request(request, "trimmed")

    def _is_accepted_result(self, request: RescoreRequest, result: RescoreResult) -> bool:
        _, accept_threshold = self.decider.thresholds
        return request.speech_seconds >= MIN_ACCEPT_SPEECH_SECONDS and any(
            best.score > accept_threshold and self.decider.speaker in (None, best.speaker)
            for best in result[:1]
        )

    def _reset_windows(self) -> None:
        self._window, self._stored_windows = RescoringWindow(), {}

    def _store_window(self) -> None:
        self._stored_windows[self._voice_id] = self._window.create_snapshot()
        if len(self._stored_windows) > STORED_VOICE_COUNT:
            del self._stored_windows[next(iter(self._stored_windows))]

    def _change_voice(self, block: BlockResult) -> None:
        """Moves the latest utterance, which ends with `block`, to the window of its voice."""
        utterance = self._window.pop_latest_blocks(block.utterance_seconds)
        stored_window = self._stored_windows.pop(block.voice_id, None)
        self._store_window()
        is_returning = stored_window is not None and block.has_carried_evidence
        self._window = (
            stored_window.create_snapshot() if stored_window and is_returning else RescoringWindow()
        )
        self._voice_id = block.voice_id
        if (
            is_returning
            and self._window.result
            and self._window.result[0].score > self.decider.policy.accept_threshold
        ):
            self._window.require_confirmation()
        for entry in utterance:
            self._window.append_block(entry)

    def _apply_result(
        self, block: BlockResult | None, request: RescoreRequest, result: RescoreResult
    ) -> BlockResult | None:
        is_confirmed = any(
            best.speaker == self.decider.speaker and best.score > ACCEPT_RELEASE_THRESHOLD
            for best in result[:1]
        )
        is_overruling = block is not None and self._may_overrule_change(block)
        if block and is_overruling:
            if is_confirmed:
                self._store_window()
                block = replace(block, has_speaker_changed=False)
            else:
                self._change_voice(block)
        self._window.set_result(request, result)
        self._window.needs_confirmation = is_overruling
        if block and not block.has_speaker_changed and self._is_result_within_turn(block.speech_seconds):
            return replace(block, change_log_odds=-math.inf)
        return block

    def _is_result_within_turn(self, added_speech_seconds: float = 0.0) -> bool:
        """A result on this turn's speech alone does not depend on the voice tracker."""
        turn_seconds = self.decider.turn_speech_seconds + added_speech_seconds
        return self._window.request_speech_seconds <= turn_seconds + 0.3

    def _may_overrule_change(self, block: BlockResult) -> bool:
        """The GMM takes a new noise or position for a new voice far more often than the neural model does."""
        is_new_voice = block.has_speaker_changed and not block.has_carried_evidence
        return (
            is_new_voice
            and self.decider.decision == "accept"
            and block.utterance_seconds >= MIN_OVERRULE_SECONDS
        )

    def _forward_block(self, block: BlockResult, end_seconds: float) -> bool:
        if block.speech_seconds and block.top_speaker is not None:
            self._voice_id, block = block.voice_id, self._replace_scores(block)
        has_changed = self.decider.process_block(block, end_seconds)
        if self.decider.reason == "silence":
            self._reset_windows()
        return has_changed

    def _forward_final_scores(self) -> bool:
        if not self._window.blocks:
            return False
        last_block = replace(
            self._window.blocks[-1].block, top_speaker=self.decider.top_speaker, has_speaker_changed=False
        )
        block = self._replace_scores(last_block)
        if self._is_result_within_turn() and not self._window.speech_seconds_since_request:
            block.change_log_odds = -math.inf
        return block.top_speaker is not None and self.decider.update_scores(block)

    def _replace_scores(self, block: BlockResult) -> BlockResult:
        block = replace(block, score=0.0, effective_speech_seconds=0.0, runner_up=None)
        if self._window.result:
            best, *others = self._window.result
            block.top_speaker, block.is_wideband = best.speaker, best.is_wideband
            block.score, block.normalized_score = best.score, best.normalized_score
            block.is_calibrated = best.is_calibrated
            block.effective_speech_seconds = self._window.request_speech_seconds
            if others:
                block.runner_up, block.runner_up_score = others[0].speaker, others[0].score
        self.last_rescored_block, self.last_result = block, self._window.result
        return block

    def _add_block(self, block: BlockResult, samples: FloatArray, end_seconds: float) -> float:
        """Returns the seconds of speech to rescore now, or 0."""
        if not block.speech_seconds or block.top_speaker is None:
            return 0
        pause_seconds, self._last_speech_seconds = (
            end_seconds - self._last_speech_seconds - BLOCK_SECONDS,
            end_seconds,
        )
        is_accepted = self.decider.decision == "accept"
        if (
            is_accepted
            and pause_seconds > MIN_CONFIRMATION_PAUSE_SECONDS
            and not self._window.needs_confirmation
        ):
            self._window.require_confirmation()
        self._window.append_block(SpeechBlock(block, samples))
        if self._may_overrule_change(block):
            return min(CHANGE_WINDOW_SECONDS, block.utterance_seconds - 0.01)
        if block.has_speaker_changed:
            self._change_voice(block)
            return 0
        if not self._window.result:
            interval, window_seconds = FIRST_RESCORE_SECONDS, UNDECIDED_WINDOW_SECONDS
        elif self._window.needs_confirmation:
            interval = window_seconds = CONFIRMATION_SECONDS
        elif self.decider.decision == "undecided":
            interval = min(self._window.request_speech_seconds, UNDECIDED_INTERVAL_SECONDS)
            window_seconds = UNDECIDED_WINDOW_SECONDS
        else:
            is_doubted = self._does_gmm_disagree(block)
            interval = DISAGREEMENT_INTERVAL_SECONDS if is_doubted else DECIDED_INTERVAL_SECONDS
            window_seconds = DECIDED_WINDOW_SECONDS
        return window_seconds if self._window.speech_seconds_since_request >= interval else 0

    def _does_gmm_disagree(self, block: BlockResult) -> bool:
        if self.decider.decision == "reject":
            is_due = self._window.speech_seconds_since_request >= UNDECIDED_INTERVAL_SECONDS
            return is_due and block.score > self.gmm_policy.accept_threshold
        return (
            block.change_log_odds > DISAGREEMENT_CHANGE_LOG_ODDS
            or block.score < ACCEPT_RELEASE_THRESHOLD
            or block.top_speaker != self.decider.speaker
        )

    def _get_final_window_seconds(self) -> float:
        turn_seconds = self.decider.turn_speech_seconds
        may_change_decision = self.decider.decision == "undecided" or turn_seconds <= UNDECIDED_WINDOW_SECONDS
        has_new_speech = (
            self._window.speech_seconds_since_request and turn_seconds >= MIN_FINAL_RESCORE_SECONDS
        )
        return UNDECIDED_WINDOW_SECONDS if may_change_decision and has_new_speech else 0
