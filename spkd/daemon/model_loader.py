"""Loads speaker models on one thread, and recomputes the missing ones from their recordings on another."""

import logging
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from spkd.daemon.store_connection import StoreConnection
from spkd.daemon.store_poller import StorePoller
from spkd.errors import SpkdError
from spkd.models.bundle import ModelBundle
from spkd.models.speaker_model import MISSING_MODEL, SpeakerModel
from spkd.storage.model_cache import (
    get_cached_speaker_model,
    read_cached_speaker_model,
    recompute_speaker_model,
)
from spkd.storage.speaker_store import NOT_ENROLLED, SpeakerStore

log = logging.getLogger(__name__)

BUSY_TIMEOUT_SECONDS = 1.0


class ModelLoader:
    """A load never fails: it gives MISSING_MODEL instead. A recomputed model appears in the change feed."""

    def __init__(self, bundle: ModelBundle, poller: StorePoller) -> None:
        self._bundle, self._poller = bundle, poller
        self._error_message = ""
        self._connection = StoreConnection(BUSY_TIMEOUT_SECONDS)
        self._load_executor = ThreadPoolExecutor(1, "load")
        self._recompute_executor = ThreadPoolExecutor(1, "recompute")
        self._is_closed = False
        # Deques, because the threads share them.
        self._recompute_queue, self._failed_recomputations = deque[str](), deque[str]()
        self._retry_names = deque[str]()

    def close(self) -> None:
        self._is_closed = True
        self._load_executor.submit(self._connection.close)
        self._load_executor.shutdown()
        self._recompute_executor.shutdown(cancel_futures=True)

    def load_model(self, name: str) -> Future[SpeakerModel]:
        return self._load_executor.submit(self._read_model, name)

    def take_retry_names(self) -> list[str]:
        """The speakers whose models could not be read."""
        return _take_names(self._retry_names)

    def recompute_models(self, names: Collection[str]) -> None:
        if names:
            self._recompute_queue.extend(names)
            self._recompute_executor.submit(self._run_recomputations)

    def retry_recomputations(self) -> None:
        self.recompute_models(set(_take_names(self._failed_recomputations)))

    def _read_model(self, name: str) -> SpeakerModel:
        if self._is_closed or self._poller.is_store_lost:  # each attempt might last until a timeout
            self._retry_names.append(name)
            return MISSING_MODEL
        try:
            speaker_model = get_cached_speaker_model(self._connection.get_store(), self._bundle, name)
        except (SpkdError, OSError) as error:
            if str(error) != self._error_message:
                self._error_message = str(error)
                log.error("cannot load the speaker model of %r: %s", name, error)
            self._retry_names.append(name)
            return MISSING_MODEL
        if speaker_model is None:
            self._recompute_queue.appendleft(name)  # a stream may be waiting for it
            self._recompute_executor.submit(self._run_recomputations)
        return speaker_model or MISSING_MODEL

    def _run_recomputations(self) -> None:
        while self._recompute_queue and not self._is_closed:
            name = self._recompute_queue.popleft()
            try:
                with SpeakerStore() as store:
                    revision, speaker_model = read_cached_speaker_model(store, self._bundle, name)
                    if revision != NOT_ENROLLED and speaker_model is None:
                        recompute_speaker_model(store, self._bundle, name)
                        log.info("recomputed the speaker model of %r", name)
            except Exception as error:  # the executor would hide it
                log.error("cannot recompute the speaker model of %r: %s", name, error)
                self._failed_recomputations.append(name)


def _take_names(names: deque[str]) -> list[str]:
    return [names.popleft() for _ in range(len(names))]
