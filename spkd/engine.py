"""The stream driver: runs any number of streams through the pipeline, in as few batches as possible.

The daemon, the library, live enrollment, evaluation and calibration all score audio through `Engine`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched

import numpy as np
from msgspec.structs import replace

from spkd.audio.buffer import AudioBuffer, AudioChunk, BatchKey, build_chunk
from spkd.audio.framing import get_block_end_seconds
from spkd.decision.trial import Trial
from spkd.decision.trial_pool import PoolEntry, TrialPool
from spkd.results import Alert, Verdict, merge_alerts
from spkd.scoring.batch_result import BatchResult, BlockResult, iter_block_results
from spkd.scoring.context import NO_TAGS, ScoringContext, SearchScope
from spkd.scoring.pipeline import ScoringMode
from spkd.utils.arrays import FloatArray, gather_records

MAX_CHUNK_BLOCK_COUNT = 256
"""Per stream. A batch holds twice as many blocks; more would exceed the processor's cache."""

POOL_CLEANUP_THRESHOLD = 8
"""Each tag in use has a pool, which may hold its speakers' models."""

type Claims = Sequence[str | None]
"""One trial for each entry: [None] identifies, names are verified, and [] only detects speech."""


class Stream:
    """Append audio to `buffer`, then pass the stream to its engine. Subclasses observe the results."""

    observes_batches = False
    """Whether `on_batch` is called."""
    is_finished = False
    alerts: Sequence[Alert] = ()
    """The first for each speaker."""
    trials: list[Trial]
    entry: PoolEntry

    def __init__(self, buffer: AudioBuffer) -> None:
        self.buffer = buffer

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        """Precedes the batch's `on_block` calls. end_seconds: (blocks,), the audio time of each block."""

    def on_block(self, trial: Trial, block: BlockResult, end_seconds: float) -> None:
        """Called after `trial` has processed `block`."""

    def on_decision(self, trial: Trial, audio_seconds: float) -> None:
        """Called when the trial's live decision has changed."""

    def on_alert(self, alert: Alert) -> None:
        """Called after `alert` has been added to `alerts`."""

    def add_alert(self, alert: Alert) -> None:
        if len(alerts := merge_alerts(*self.alerts, alert)) > len(self.alerts):
            self.alerts = alerts
            self.on_alert(alert)

    def remove_alerts(self, speaker: str) -> None:
        """For a forgotten speaker."""
        if self.entry.watchlist_trial:
            self.entry.watchlist_trial.remove_speaker(speaker)
        if self.alerts:
            self.alerts = [alert for alert in self.alerts if alert.speaker != speaker]

    def attach_alerts(self, verdict: Verdict, later_alerts: Sequence[Alert] = ()) -> Verdict:
        """later_alerts: a snapshot's, from the audio after the stream's last complete block."""
        alerts = merge_alerts(*self.alerts, *later_alerts)
        return replace(verdict, alerts=alerts) if alerts else verdict


class Engine:
    """A stream whose speaker models are being loaded has a `block_limit` of 0, and must not be scored."""

    def __init__(self, context: ScoringContext) -> None:
        self.context = context
        self._pools: dict[tuple[ScoringMode, SearchScope], TrialPool] = {}
        self._streams: set[Stream] = set()

    def open_stream(self, stream: Stream, claims: Claims, scope: SearchScope = NO_TAGS) -> None:
        stream.entry = self._get_pool(claims, scope).add_entry(claims, stream.buffer.consumed_block_count)
        stream.trials = [Trial(stream.entry.pool.trial_setup, claim) for claim in claims]
        self._streams.add(stream)

    def close_stream(self, stream: Stream) -> None:
        self._streams.remove(stream)
        stream.entry.pool.remove_entry(stream.entry)

    def change_claims(self, stream: Stream, claims: Claims, scope: SearchScope = NO_TAGS) -> None:
        """Starts new trials on the unscored audio. The front end's state, such as CMN's, carries over."""
        front_end_state = stream.entry.record["front_end"].copy()
        self.close_stream(stream)
        self.open_stream(stream, claims, scope)
        stream.entry.record["front_end"] = front_end_state

    def update_speakers(self, changed_names: Collection[str]) -> None:
        """Follows a change in the cache. changed_names: those whose speaker models are new, or gone."""
        for stream in list(self._streams):
            trials, pool = stream.trials, stream.entry.pool
            if pool.is_identification and self.context.select_mode([None], pool.scope) != pool.mode:
                self.change_claims(stream, [None], pool.scope)
                stream.trials = trials  # only the scoring mode changes, so the turns continue
        self._close_idle_pools()
        for pool in self._pools.values():
            pool.update_speakers(changed_names)
        for stream in self._streams:
            for trial in stream.trials:
                trial.set_setup(stream.entry.pool.trial_setup)

    def collect_models(self, timeout_seconds: float | None = None) -> None:
        """Waits up to the timeout for the models being loaded, and lets their streams continue."""
        if (cache := self.context.cache) and cache.is_loading:
            cache.collect_models(timeout_seconds)
            for pool in self._pools.values():
                pool.bind_waiting_entries()

    def process_streams(self, work: Iterable[tuple[Stream, BatchKey]]) -> None:
        """Scores the blocks that each key counts, which must be buffered and within the `block_limit`."""
        searching_streams = []
        for pool, key, streams in _group_into_batches(work):
            past_block_counts = [stream.buffer.consumed_block_count for stream in streams]
            chunk = build_chunk(key, [stream.buffer.consume_blocks(key.block_count) for stream in streams])
            slots = np.array([stream.entry.slot for stream in streams])
            batch = pool.pipeline.process_chunk(chunk, pool.records, slots)
            self._dispatch_results(chunk, batch, streams, _get_block_times(past_block_counts, key))
            if pool.mode.searched_tags:
                searching_streams += [
                    stream
                    for stream in streams
                    if pool.advance_entry(stream.entry, stream.buffer.consumed_block_count)
                ]
        self.run_searches(searching_streams)

    def run_searches(self, streams: Iterable[Stream]) -> None:
        """Updates the candidates of those that search, which may make them wait for a model."""
        groups: dict[TrialPool, list[tuple[PoolEntry, Trial]]] = defaultdict(list)
        for stream in streams:
            if stream.entry.pool.mode.searched_tags and not stream.is_finished:
                groups[stream.entry.pool].append((stream.entry, stream.trials[0]))
        for pool, group in groups.items():
            pool.run_searches(group)

    def drain_stream(self, stream: Stream, min_block_count: int = 1) -> None:
        """Scores the stream's complete blocks, while there are at least `min_block_count` or a full chunk."""
        # The results grow with the number of trials, so many trials get shorter chunks.
        chunk_block_count = max(4, 16 * MAX_CHUNK_BLOCK_COUNT // max(16, len(stream.trials)))
        while True:
            if not stream.entry.block_limit:
                self.collect_models()
            max_block_count = min(chunk_block_count, stream.entry.block_limit)
            key = stream.buffer.get_batch_key(max_block_count)
            if key.block_count < min(min_block_count, max_block_count):
                return
            self.process_streams([(stream, key)])

    def finish_streams(self, streams: Sequence[Stream]) -> None:
        """Scores all remaining audio of streams whose input has ended."""
        unfinished_streams = [stream for stream in streams if not stream.is_finished]
        for stream in unfinished_streams:
            self.drain_stream(stream)
            self.run_searches([stream])
            stream.is_finished = True
            stream.buffer.flush()
            self.drain_stream(stream)
        self._score_tails(unfinished_streams)

    def compute_partial_results(self, streams: Sequence[Stream]) -> list[Stream]:
        """Returns snapshots of drained streams, scored as if their input ended now."""
        snapshots = [Stream(stream.buffer) for stream in streams]
        for snapshot, stream in zip(snapshots, streams, strict=True):
            snapshot.entry = stream.entry.create_snapshot()
            snapshot.trials = [trial.create_snapshot() for trial in stream.trials]
        self._score_tails(snapshots)
        return snapshots

    def _get_pool(self, claims: Claims, scope: SearchScope) -> TrialPool:
        mode = self.context.select_mode(claims, scope)
        if (mode, scope) not in self._pools:
            if len(self._pools) >= POOL_CLEANUP_THRESHOLD:
                self._close_idle_pools()
            self._pools[mode, scope] = TrialPool(self.context, mode, scope, is_identification=None in claims)
        return self._pools[mode, scope]

    def _close_idle_pools(self) -> None:
        for key in [key for key, pool in self._pools.items() if not pool.entries]:
            self._pools.pop(key).close()

    def _score_tails(self, streams: Sequence[Stream]) -> None:
        """Changes neither the buffers nor the state records."""
        tails = {stream: stream.buffer.get_padded_tail() for stream in streams}
        for pool, key, group in _group_into_batches((stream, tail.key) for stream, tail in tails.items()):
            chunk = build_chunk(
                key,
                [tails[stream].data for stream in group],
                [tails[stream].valid_frame_count for stream in group],
            )
            records = gather_records(pool.records, np.array([stream.entry.slot for stream in group]))
            batch = pool.pipeline.process_chunk(chunk, records, np.arange(len(group)))
            durations = [stream.buffer.total_seconds for stream in group]
            block_times = _get_block_times([stream.buffer.consumed_block_count for stream in group], key)
            self._dispatch_results(chunk, batch, group, np.minimum(block_times, np.array(durations)[:, None]))
            for stream, duration in zip(group, durations, strict=True):
                for trial in stream.trials:
                    if trial.finish_input(duration):
                        stream.on_decision(trial, duration)

    def _dispatch_results(
        self, chunk: AudioChunk, batch: BatchResult, streams: Sequence[Stream], block_times: FloatArray
    ) -> None:
        """block_times: (streams, blocks), the audio time at the end of each block."""
        blocks = list(iter_block_results(batch.blocks, streams[0].entry.pool.gallery))
        rows = batched(blocks, block_times.shape[1], strict=True)
        for stream_index, (stream, times) in enumerate(zip(streams, block_times.tolist(), strict=True)):
            if stream.observes_batches:
                stream.on_batch(batch, stream_index, block_times[stream_index])
            for trial in stream.trials:
                if trial.rescorer:
                    trial.rescorer.accept_samples(chunk.samples[stream_index], chunk.sample_rate)
                for block, end_seconds in zip(row := next(rows), times):  # noqa: B905
                    has_changed = trial.process_block(block, end_seconds)
                    stream.on_block(trial, block, end_seconds)
                    if has_changed:
                        stream.on_decision(trial, end_seconds)
            if watchlist_trial := stream.entry.watchlist_trial:
                for block, claim_block, end_seconds in zip(next(rows), row, times, strict=True):
                    claim_score = claim_block.score if trial.claim and claim_block.top_speaker else 0.0
                    if alert := watchlist_trial.find_alert(block, claim_score, end_seconds):
                        stream.add_alert(alert)


def score_stream(
    context: ScoringContext, stream: Stream, claims: Claims, chunks: Iterable[bytes]
) -> list[Verdict]:
    """Runs one stream from start to end, in constant memory. Returns a verdict for each claim."""
    engine = Engine(context)
    engine.open_stream(stream, claims, context.scope)
    for chunk in chunks:
        stream.buffer.append(chunk)
        engine.drain_stream(stream, min_block_count=MAX_CHUNK_BLOCK_COUNT)
    engine.finish_streams([stream])
    return [stream.attach_alerts(trial.decider.build_verdict()) for trial in stream.trials]


def _group_into_batches(
    work: Iterable[tuple[Stream, BatchKey]],
) -> Iterator[tuple[TrialPool, BatchKey, Sequence[Stream]]]:
    groups: dict[tuple[TrialPool, BatchKey], list[Stream]] = defaultdict(list)
    for stream, key in work:
        groups[stream.entry.pool, key].append(stream)
    for (pool, key), streams in groups.items():
        batch_count = -(-len(streams) * key.block_count // (2 * MAX_CHUNK_BLOCK_COUNT))
        for batch in batched(streams, -(-len(streams) // batch_count), strict=False):
            yield pool, key, batch


def _get_block_times(past_block_counts: Sequence[int], key: BatchKey) -> FloatArray:
    """Returns (streams, blocks), in seconds."""
    return get_block_end_seconds(np.add.outer(past_block_counts, np.arange(1, key.block_count + 1)))
