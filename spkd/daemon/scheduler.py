"""Divides each tick between the streams that have audio to score."""

import math
import sys

from spkd.audio.buffer import BatchKey
from spkd.audio.framing import BLOCK_SECONDS
from spkd.daemon.liveness import STALL_TIMEOUT_SECONDS
from spkd.daemon.scored_stream import ScoredStream
from spkd.daemon.stream import LiveStream, PendingVerdict, Restart
from spkd.engine import MAX_CHUNK_BLOCK_COUNT, Engine
from spkd.results import Reason
from spkd.scoring.context import SearchScope

MAX_LIVE_BLOCK_COUNT = math.ceil(STALL_TIMEOUT_SECONDS / BLOCK_SECONDS)
"""A stream with no more than this buffered is served in every tick. More is a backlog."""
BACKLOG_BLOCK_BUDGET = 2 * MAX_CHUNK_BLOCK_COUNT
"""What all backlogs share in one tick."""
MAX_LOAD_WAIT_SECONDS = 0.005
"""A speaker model usually loads within this, which saves its stream a whole tick."""


class BatchScheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.ready_streams: dict[LiveStream, None] = {}
        """Those with a block to score or a request to answer, longest waiting first."""
        self.loading_streams: dict[LiveStream, None] = {}
        """Those that would be ready, if their speaker models were loaded."""
        self.scored_seconds = 0.0
        self._backlog_count = 0

    def schedule(self, stream: LiveStream) -> None:
        self.ready_streams[stream] = None

    def remove_stream(self, stream: LiveStream) -> None:
        self.ready_streams.pop(stream, None)
        self.loading_streams.pop(stream, None)

    def defer_loading_streams(self, streams: list[LiveStream]) -> list[LiveStream]:
        """Returns the others. The deferred streams are scheduled again in the next tick."""
        self.loading_streams.update((stream, None) for stream in streams if stream.is_loading)
        return [stream for stream in streams if not stream.is_loading]

    def score_batch(self) -> tuple[list[LiveStream], list[LiveStream]]:
        """Returns the streams that were scored, and those that have reached a request or a restart."""
        work: list[tuple[LiveStream, BatchKey]] = []
        caught_up_streams, served_backlogs, unserved_backlogs = [], [], []
        block_budget = BACKLOG_BLOCK_BUDGET
        quantum = max(MAX_LIVE_BLOCK_COUNT, BACKLOG_BLOCK_BUDGET // max(1, self._backlog_count))
        self._engine.collect_models(MAX_LOAD_WAIT_SECONDS)
        streams, self.loading_streams = self.loading_streams | self.ready_streams, {}
        for stream in streams:
            if stream.is_held:
                continue
            if not (block_limit := stream.entry.block_limit):
                caught_up_streams += self.defer_loading_streams([stream])
                continue
            max_block_count = MAX_CHUNK_BLOCK_COUNT
            if stream.restarts:
                max_block_count = min(max_block_count, _count_blocks_before_restart(stream))
                if not max_block_count:
                    caught_up_streams.append(stream)
                    continue
            key = stream.buffer.get_batch_key(max_block_count)
            if key.block_count > block_limit:
                work.append((stream, key._replace(block_count=block_limit)))
                served_backlogs.append(stream)
            elif key.block_count <= MAX_LIVE_BLOCK_COUNT:
                if key.block_count:
                    work.append((stream, key))
                if stream.sync_addresses or stream.end or stream.restarts:
                    caught_up_streams.append(stream)
            elif block_budget > 0:
                # Powers of two, since streams share a batch only if their block counts are equal.
                block_count = 1 << (min(key.block_count, quantum).bit_length() - 1)
                work.append((stream, key._replace(block_count=block_count)))
                block_budget -= block_count
                served_backlogs.append(stream)
            else:
                unserved_backlogs.append(stream)
        self.ready_streams = dict.fromkeys(unserved_backlogs + served_backlogs)
        self._backlog_count = len(self.ready_streams)
        self._process_streams(work)
        return [stream for stream, _ in work], caught_up_streams

    def restart_evidence(
        self,
        stream: ScoredStream,
        reason: Reason,
        claim: str | None,
        now: float,
        scope: SearchScope | None = None,
    ) -> None:
        """Takes effect after the audio that is buffered. Until then, decisions are withheld.

        scope: None keeps the stream's.
        """
        scope = stream.scope if scope is None else scope
        key = stream.buffer.get_batch_key(sys.maxsize)
        block_count = stream.buffer.consumed_block_count + key.block_count
        is_new_trial = (claim, scope) != (stream.claim, stream.scope)
        max_block_count = min(MAX_CHUNK_BLOCK_COUNT, stream.entry.block_limit)
        if 0 < key.block_count <= max_block_count and not (stream.restarts or stream.is_held):
            self._process_streams([(stream, key)])
        sync_addresses, stream.sync_addresses = stream.sync_addresses, []
        # One restart per position bounds their number. Requests between the two wait for the next verdict.
        if stream.restarts and stream.restarts[-1].block_count == block_count:
            previous_restart = stream.restarts.pop()
            is_new_trial |= previous_restart.is_new_trial
            stream.sync_addresses, sync_addresses = sync_addresses, previous_restart.sync_addresses
        stream.restarts.append(
            Restart(
                block_count=block_count,
                reason=reason,
                claim=claim,
                scope=scope,
                is_new_trial=is_new_trial,
                sync_addresses=sync_addresses,
            )
        )
        if stream.live_decision.decision != "undecided" or is_new_trial:
            stream.update_decision(now, stream.scored_seconds)
        self.apply_restart(stream)
        self.schedule(stream)

    def apply_restart(self, stream: ScoredStream) -> None:
        """Applies the next restart, if all of the audio before it has been scored and rescored."""
        if _count_blocks_before_restart(stream) or stream.trial.is_rescore_pending:
            return
        restart = stream.restarts.pop(0)
        if restart.sync_addresses:
            snapshot = stream.trial.create_snapshot()
            snapshot.finish_input(stream.scored_seconds)
            stream.pending_verdicts.append(PendingVerdict(snapshot, restart.sync_addresses, alerts=[]))
        if restart.is_new_trial:
            self._engine.change_claims(stream, [restart.claim], restart.scope)
        else:
            stream.entry.reset_scores()
        stream.interrupt(restart.reason)
        self.schedule(stream)

    def _process_streams(self, work: list[tuple[LiveStream, BatchKey]]) -> None:
        self.scored_seconds += BLOCK_SECONDS * sum(key.block_count for _, key in work)
        self._engine.process_streams(work)


def _count_blocks_before_restart(stream: LiveStream) -> int:
    return stream.restarts[0].block_count - stream.buffer.consumed_block_count
