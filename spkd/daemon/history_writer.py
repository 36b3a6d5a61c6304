"""Writes the history on a thread of its own, so that a slow or full disk never delays a verdict."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from spkd.errors import SpkdError
from spkd.history.store import HistoryEntry, HistoryStore, has_history
from spkd.settings import HistorySettings
from spkd.storage.database import StoreUnavailableError
from spkd.storage.speaker_store import SpeakerStore

log = logging.getLogger(__name__)

COMMIT_INTERVAL_SECONDS, EXPIRY_INTERVAL_SECONDS = 0.25, 10.0
MAX_QUEUED_ENTRY_COUNT, MAX_QUEUED_AUDIO_BYTES = 50_000, 256 << 20
"""Beyond these, entries or their audio are dropped."""


class HistoryWriter:
    """With the history off, it only expires the records of an earlier run."""

    def __init__(self, settings: HistorySettings) -> None:
        self.settings = settings
        self._thread = threading.Thread(target=self._write_until_stopped, name="history")
        self._wake_event, self._stop_event, self._lock = (
            threading.Event(),
            threading.Event(),
            threading.Lock(),
        )
        self._entries: list[HistoryEntry] = []
        self._audio_bytes = self._dropped_count = 0
        self._next_expiry_time = -math.inf
        self._is_failing = False

    def __enter__(self) -> Self:
        with SpeakerStore() as store:
            if self.settings.days or has_history(store):
                self._write_entries(store, [])  # the file has its settings before the first request
                self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._wake_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def submit_entry(self, entry: HistoryEntry) -> None:
        with self._lock:
            if len(self._entries) >= MAX_QUEUED_ENTRY_COUNT:
                self._dropped_count += 1
                return
            self._audio_bytes += len(entry.audio.data) if entry.audio else 0
            is_full = self._audio_bytes > MAX_QUEUED_AUDIO_BYTES
            self._entries.append(HistoryEntry(entry.record) if is_full else entry)
        self._wake_event.set()

    def report_store_change(self) -> None:
        self._wake_event.set()

    def _write_until_stopped(self) -> None:
        store, is_stopping = None, False
        while not is_stopping:
            self._wake_event.wait(EXPIRY_INTERVAL_SECONDS)
            self._wake_event.clear()
            is_stopping = self._stop_event.is_set()
            if store := self._refresh_store(store):
                with self._lock:
                    entries, self._entries, self._audio_bytes = self._entries, [], 0
                self._write_entries(store, entries)
            self._stop_event.wait(COMMIT_INTERVAL_SECONDS)
        if store:
            store.close()

    def _refresh_store(self, store: SpeakerStore | None) -> SpeakerStore | None:
        """Returns None while it cannot be opened."""
        if store and not store.is_replaced():
            return store
        if store:
            store.close()
        try:
            return SpeakerStore()
        except SpkdError, OSError:  # the store watcher logs it
            return None

    def _write_entries(self, store: SpeakerStore, entries: Sequence[HistoryEntry]) -> None:
        try:
            if not (self.settings.days or has_history(store)):
                return
            with HistoryStore(store) as history:
                self._update_history(history)
                self._add_entries(history, entries)
        except Exception as error:  # the thread must survive, and try again
            with self._lock:
                self._dropped_count += len(entries)
            if not self._is_failing:
                log.error("history records are being dropped: %s", error)
            self._is_failing = True
            return
        if entries and (self._is_failing or self._dropped_count):
            with self._lock:
                log.warning("the history is written again; %d records were dropped", self._dropped_count)
                self._is_failing, self._dropped_count = False, 0

    def _update_history(self, history: HistoryStore) -> None:
        history.apply_settings(self.settings)
        with suppress(StoreUnavailableError):  # verdicts are still recorded, and erased later if need be
            if not history.is_synchronized():
                history.synchronize_speakers()
        if (now := time.monotonic()) >= self._next_expiry_time:
            self._next_expiry_time = now + EXPIRY_INTERVAL_SECONDS
            history.erase_expired_records()

    def _add_entries(self, history: HistoryStore, entries: Sequence[HistoryEntry]) -> None:
        if not entries:
            return
        try:
            history.add_entries(entries)
        except SpkdError:
            if not any(entry.audio for entry in entries):
                raise
            # A nearly full disk may still have room for the records alone.
            history.add_entries([HistoryEntry(entry.record) for entry in entries])
