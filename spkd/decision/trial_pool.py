"""The streams that can share a batch: their pipeline, their state records, and whom each trial scores."""

import copy
import sys
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Self

import numpy as np

from spkd.decision.trial import Trial, build_trial_setup
from spkd.decision.watchlist import WatchlistTrial, build_watchlist_setup
from spkd.models.gallery import NO_SPEAKER
from spkd.scoring.context import ScoringContext, SearchScope
from spkd.scoring.embedding_scores import RescoreRequest, RescoreResult
from spkd.scoring.pipeline import Pipeline, ScoringMode
from spkd.scoring.search import SEARCH_INTERVAL_BLOCKS
from spkd.utils.arrays import scatter_records


class PoolEntry:
    """One stream's part of a pool."""

    __slots__ = ("block_count", "block_limit", "pool", "slot", "speakers", "watchlist_trial")

    def __init__(self, pool: TrialPool, slot: int, speakers: list[str | None], block_count: int) -> None:
        self.pool, self.slot = pool, slot
        self.speakers = speakers
        """Each trial's claim, or its search's candidate. They are pinned in the cache."""
        self.block_count = block_count
        """The blocks scored so far. Only a search keeps it up to date."""
        self.block_limit = 0
        """How many blocks the next chunk may have: none while a model is being loaded."""
        self.watchlist_trial: WatchlistTrial | None = None

    @property
    def record(self) -> np.void:
        return self.pool.records[self.slot]

    def create_snapshot(self) -> Self:
        snapshot = copy.copy(self)
        snapshot.watchlist_trial = self.watchlist_trial and self.watchlist_trial.create_snapshot()
        return snapshot

    def reset_scores(self) -> None:
        self.pool.pipeline.reset_scores(self.pool.records, self.slot)
        if self.watchlist_trial:
            self.watchlist_trial.interrupt("stalled")


class TrialPool:
    def __init__(
        self, context: ScoringContext, mode: ScoringMode, scope: SearchScope, is_identification: bool
    ) -> None:
        self._context, self._cache, self.mode, self.scope = context, context.cache, mode, scope
        self.is_identification = is_identification
        self._first_search_index = mode.trials_per_stream - len(mode.searched_tags)
        self._candidates: list[str] = []  # of an exhaustive identification; pinned
        self._is_gallery_stale = False
        self.gallery = context.gallery
        if self._cache and mode.is_exhaustive:
            self.gallery = self.gallery.select_speakers([])
        self.pipeline = self._build_pipeline()
        self.records = np.zeros(0, self.pipeline.state_dtype)
        self.entries: set[PoolEntry] = set()
        self._waiting_entries: set[PoolEntry] = set()
        self._free_slots: list[int] = []
        self.update_speakers(())

    def close(self) -> None:
        self._exchange_pins(self._candidates, [])

    def add_entry(self, claims: Sequence[str | None], block_count: int) -> PoolEntry:
        speakers = [] if self.mode.is_exhaustive else list(claims)
        entry = PoolEntry(self, self._allocate_slot(), speakers, block_count)
        if self.scope.watchlist is not None:
            entry.watchlist_trial = WatchlistTrial(self._watchlist_setup)
            entry.speakers.append(claims[0] if claims[0] in self._watchlist_setup.speaker_names else None)
        self.entries.add(entry)
        self._exchange_pins([], entry.speakers)
        self._bind_entry(entry)
        return entry

    def remove_entry(self, entry: PoolEntry) -> None:
        self.entries.remove(entry)
        self._waiting_entries.discard(entry)
        self._free_slots.append(entry.slot)
        self._exchange_pins(entry.speakers, [])

    def update_speakers(self, changed_names: Collection[str]) -> None:
        """The evidence for a changed model restarts."""
        self.trial_setup = build_trial_setup(
            self._context, self.scope.tag, self.is_identification, self._submit_rescore_request
        )
        self._watchlist_setup = build_watchlist_setup(self._context, self.scope.watchlist)
        if self._cache:
            has_narrowband_enrollments = self._cache.index.has_narrowband_enrollments
            self.pipeline.searches_narrowband = any(map(has_narrowband_enrollments, self.mode.searched_tags))
        if self._cache and self.mode.is_exhaustive:
            candidates = sorted(self._context.get_speaker_names(self.scope.tag))
            self._exchange_pins(self._candidates, candidates)
            self._candidates, self._is_gallery_stale = candidates, True
        for entry in self.entries:
            if any(name in changed_names for name in entry.speakers[: self._first_search_index]):
                entry.reset_scores()
            for trial_index, tag in enumerate(self.mode.searched_tags, self._first_search_index):
                name = entry.speakers[trial_index]
                if name is None or name in changed_names or name not in self._context.get_speaker_names(tag):
                    self._set_candidate(entry, trial_index, None)
                    self.pipeline.search_state.request_search(entry.record, trial_index)
            if entry.watchlist_trial:
                entry.watchlist_trial.set_setup(self._watchlist_setup)
        self._waiting_entries.update(self.entries)
        self.bind_waiting_entries()

    def bind_waiting_entries(self) -> None:
        entries, self._waiting_entries = self._waiting_entries, set()
        for entry in entries:
            self._bind_entry(entry)

    def advance_entry(self, entry: PoolEntry, block_count: int) -> bool:
        """Records a searching stream's progress. Returns whether it has reached a position for a search."""
        entry.block_count = block_count
        entry.block_limit = self._get_block_limit(entry)
        return entry.block_limit == SEARCH_INTERVAL_BLOCKS

    def run_searches(self, streams: Sequence[tuple[PoolEntry, Trial]]) -> None:
        """streams: each one's entry and first trial. A trial that has accepted its candidate keeps them."""
        for trial_index, tag in enumerate(self.mode.searched_tags, self._first_search_index):
            entries = [
                entry
                for entry, first_trial in streams
                if (trial := (first_trial, entry.watchlist_trial)[trial_index])
                and trial.gmm_decider.decision != "accept"
            ]
            if entries:
                self._search_candidates(entries, trial_index, tag)

    def _search_candidates(self, entries: list[PoolEntry], trial_index: int, tag: str | None) -> None:
        assert self._cache
        slots = np.array([entry.slot for entry in entries])
        due_queries = self.pipeline.search_state.take_due_queries(self.records, slots, trial_index)
        for band_index, slot_indices, queries in due_queries:
            names = self._cache.index.find_nearest_speakers(tag, band_index, queries)
            for slot_index, name in zip(slot_indices.tolist(), names, strict=True):
                if name != (entry := entries[slot_index]).speakers[trial_index]:
                    self._set_candidate(entry, trial_index, name)
                    self._bind_entry(entry)

    def _set_candidate(self, entry: PoolEntry, trial_index: int, name: str | None) -> None:
        self._exchange_pins([entry.speakers[trial_index]], [name])
        entry.speakers[trial_index], self.records["claims"][entry.slot, trial_index] = name, NO_SPEAKER

    def _bind_entry(self, entry: PoolEntry) -> None:
        """Writes its speakers' gallery indices into its record, or makes it wait for their models."""
        if self._cache and not (self._prepare_gallery() and self._cache.are_loaded(entry.speakers)):
            self._waiting_entries.add(entry)
            entry.block_limit = 0
            return
        indices = list(map(self.gallery.get_index, entry.speakers))
        claims, search_state = self.records["claims"][entry.slot], self.pipeline.search_state
        for trial_index in range(self._first_search_index, len(indices)):
            if claims[trial_index] != (index := indices[trial_index]):
                search_state.estimate_past_scores(entry.record, trial_index, self.gallery, index)
        claims[:], entry.block_limit = indices, self._get_block_limit(entry)

    def _get_block_limit(self, entry: PoolEntry) -> int:
        if self.mode.searched_tags:
            return SEARCH_INTERVAL_BLOCKS - entry.block_count % SEARCH_INTERVAL_BLOCKS
        return sys.maxsize

    def _prepare_gallery(self) -> bool:
        """Returns False while the candidates' models are being loaded."""
        if self._is_gallery_stale and self._cache and self._cache.are_loaded(self._candidates):
            self._is_gallery_stale = False
            if not self.gallery.is_selection(self._cache.gallery, self._candidates):
                self.gallery = self._cache.gallery.select_speakers(self._candidates)
                old_pipeline, self.pipeline = self.pipeline, self._build_pipeline()
                self.records = self.pipeline.migrate_state(old_pipeline, self.records)
        return not self._is_gallery_stale

    def _exchange_pins(self, old_names: Iterable[str | None], new_names: Iterable[str | None]) -> None:
        if self._cache:
            self._cache.pin_speakers(new_names)
            self._cache.unpin_speakers(old_names)

    def _allocate_slot(self) -> int:
        if not self._free_slots:
            size = len(self.records)
            records = np.zeros(size + size // 2 + 1, self.records.dtype)
            scatter_records(records, np.arange(size), self.records)
            self.records, self._free_slots = records, list(range(len(records) - 1, size - 1, -1))
        slot = self._free_slots.pop()
        self.records[slot : slot + 1].view(np.uint8)[:] = 0
        self.records["claims"][slot] = NO_SPEAKER
        return slot

    def _build_pipeline(self) -> Pipeline:
        context = self._context
        return Pipeline(
            context.bundle, context.calibration, self.gallery, self.mode, context.config.lapse_seconds
        )

    def _submit_rescore_request(self, request: RescoreRequest) -> Future[RescoreResult]:
        scorer, gallery = self._context.embedding_scorer, self.gallery
        assert scorer
        if self._cache and not self.mode.is_exhaustive:  # that gallery changes, unlike a copy
            name = request.claim or request.gmm_top_speaker
            gallery = gallery.select_speakers(
                [name] if name and name in self.trial_setup.speaker_names else []
            )
        return scorer.submit_request(request, gallery)
