"""The daemon's view of the speaker store, which other processes also change."""

import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from spkd import protocol
from spkd.administration import Administrator
from spkd.daemon.background_scorer import BackgroundEmbeddingScorer
from spkd.daemon.model_loader import ModelLoader
from spkd.daemon.store_poller import StorePoller
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.models.speaker_cache import SpeakerCache
from spkd.scoring.search import get_exhaustive_limit
from spkd.storage.speaker_store import SpeakerStore
from spkd.storage.store_mirror import SpeakerChanges, StoreMirror

log = logging.getLogger(__name__)

MAX_CHECKED_SPEAKER_COUNT = 500
"""A larger store would take seconds to read in full, so its damage is reported only when it is met."""
RETRY_INTERVAL_SECONDS, RELOAD_INTERVAL_SECONDS = 30.0, 2.0
"""For computations that have failed, and for reads."""
MAX_PENDING_REQUEST_COUNT = 16
"""Of operators' requests other than `forget`. Their replies can hold audio."""


class _PendingWrite(NamedTuple):
    future: Future[Any]
    on_done: Callable[[Any], None]


class SpeakerStoreWatcher(ExitStack):
    """All reads and writes run on other threads. The loop waits only for a poll, and only briefly."""

    def __init__(
        self, bundle: ModelBundle, embedding_scorer: BackgroundEmbeddingScorer | None = None
    ) -> None:
        super().__init__()
        with SpeakerStore() as store:
            self._mirror = StoreMirror(bundle, store)
            self.index = self._mirror.index
            if len(self.index.get_names()) <= MAX_CHECKED_SPEAKER_COUNT:
                store.check_structure()
                for error in store.find_damaged_speakers():
                    log.error("%s", error)
            self.poller = StorePoller(bundle.model_id, store.database.path, self._mirror.initial_cursor)
        self.callback(self.poller.close)
        self.bundle, self._loader = bundle, ModelLoader(bundle, self.poller)
        self.callback(self._loader.close)
        self.embedding_scorer = embedding_scorer
        self._max_prefetch_count = get_exhaustive_limit(is_neural=embedding_scorer is not None)
        self.administrator = Administrator(
            lambda: bundle, embedding_scorer.extractor if embedding_scorer else None
        )
        self.cache = SpeakerCache(bundle, self.index, self._loader.load_model)
        self._start_computations(self.index.get_names())
        self.cache.collect_models(timeout_seconds=None)
        self._pending_writes: list[_PendingWrite] = []
        self._next_retry_time = self._next_reload_time = 0.0
        # Separate queues, so that no request waits for a slower kind.
        self._forget_executor = self.enter_context(ThreadPoolExecutor(1, "forget"))
        self._write_executor = self.enter_context(ThreadPoolExecutor(1, "enroll"))
        self._query_executor = self.enter_context(ThreadPoolExecutor(1, "query"))
        self._grouping_executor = self.enter_context(ThreadPoolExecutor(1, "grouping"))
        if self.embedding_scorer:
            self.callback(self.embedding_scorer.close)

    @property
    def has_pending_writes(self) -> bool:
        return bool(self._pending_writes)

    def count_unready_speakers(self) -> int:
        scorer = self.embedding_scorer
        return len(self._mirror.names_without_model.union(scorer.get_unready_names() if scorer else ()))

    def submit_write[Result](
        self, write: Callable[[SpeakerStore], Result], on_done: Callable[[Result | SpkdError], None]
    ) -> None:
        self._pending_writes.append(
            _PendingWrite(self._write_executor.submit(_run_with_store, write), on_done)
        )

    def submit_request(
        self,
        request: protocol.OperatorRequest,
        client_key: str | None,
        on_done: Callable[[Struct | SpkdError | None], None],
    ) -> None:
        match request:
            case protocol.ForgetRequest():
                executor = self._forget_executor
            case _ if len(self._pending_writes) >= MAX_PENDING_REQUEST_COUNT:
                raise SpkdError(
                    f"{MAX_PENDING_REQUEST_COUNT} store requests are pending; await their replies",
                    "queue_full",
                )
            case (
                protocol.CorrectRequest()
                | protocol.UndoCorrectionRequest()
                | protocol.ForgetRecordingRequest()
            ):
                executor = self._write_executor
            case protocol.HistoryGroupsRequest():
                executor = self._grouping_executor
            case _:
                executor = self._query_executor
        execute_request = partial(self.administrator.execute_request, request, client_key=client_key)
        self._pending_writes.append(_PendingWrite(executor.submit(_run_with_store, execute_request), on_done))

    def collect_writes(self, apply_changes: Callable[[], None]) -> None:
        """Reports each finished write, after `apply_changes` has made it known to the streams."""
        for write in [write for write in self._pending_writes if write.future.done()]:
            self._pending_writes.remove(write)
            try:
                result = write.future.result()
            except SpkdError as error:
                result = error
            except Exception as error:
                log.exception("a store request failed")
                result = SpkdError(f"a store request failed: {error!r}")
            apply_changes()
            write.on_done(result)

    def read_changes(self, now: float, require_latest: bool) -> SpeakerChanges | None:
        """Updates the index and the cache. Returns None if nothing has changed, not even a tag."""
        feed = self.poller.poll_changes(now, require_latest)
        if now >= self._next_retry_time:
            self._next_retry_time = now + RETRY_INTERVAL_SECONDS
            self._loader.retry_recomputations()
            if self.embedding_scorer:
                self.embedding_scorer.retain_speakers(self._get_names_in_use())
        changes = SpeakerChanges(removed_names=[], changed_names=set(), removed_tags=[])
        if self.poller.is_current and now >= self._next_reload_time:
            changes.changed_names.update(self._loader.take_retry_names())
            self._next_reload_time = now + RELOAD_INTERVAL_SECONDS * bool(changes.changed_names)
        feed = [part for part in feed if part.is_snapshot or part.entries or part.removed_enrollment_ids]
        if not (feed or changes.changed_names):
            return None
        for part in feed:
            removed_names, changed_names, removed_tags = self._mirror.apply_changes(part)
            changes.removed_names.extend(removed_names)
            changes.removed_tags.extend(removed_tags)
            # A corrupt model's replacement changes nothing else in its entry.
            changes.changed_names.update(
                changed_names, filter(self.cache.lacks_model, (entry.name for entry in part.entries))
            )
        self.cache.reload_speakers(changes.changed_names)
        if self.embedding_scorer:
            for name in changes.removed_names:
                self.embedding_scorer.remove_speaker(name)
        self._start_computations(changes.changed_names)
        return changes

    def _get_names_in_use(self) -> Collection[str]:
        if len(self.index.get_names()) <= self._max_prefetch_count:
            return self.index.get_names()
        return {*self.cache.gallery.indices, *self.index.get_site_names()}

    def _start_computations(self, changed_names: Collection[str]) -> None:
        """Prepares some of the changed speakers before a stream needs them: in a small store, all."""
        self._loader.recompute_models(self._mirror.names_without_model.intersection(changed_names))
        enrolled_names = filter(self.index.get_names().__contains__, changed_names)
        prefetched_names = list(islice(enrolled_names, self._max_prefetch_count))
        self.cache.pin_speakers(prefetched_names)
        self.cache.unpin_speakers(prefetched_names)
        if scorer := self.embedding_scorer:
            for name in prefetched_names:
                scorer.add_speaker(name)
            for name in enrolled_names:  # the remainder, which a request will load again
                scorer.remove_speaker(name)


def _run_with_store[Result](action: Callable[[SpeakerStore], Result]) -> Result:
    with SpeakerStore() as store:
        return action(store)
