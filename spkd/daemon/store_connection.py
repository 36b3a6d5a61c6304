"""One thread's lasting connection to the speaker store."""

from spkd.storage.speaker_store import SpeakerStore


class StoreConnection:
    def __init__(self, busy_timeout_seconds: float) -> None:
        self._busy_timeout_seconds = busy_timeout_seconds
        self._store: SpeakerStore | None = None

    def get_store(self) -> SpeakerStore:
        """Follows the path when a backup is moved there, or the file is deleted."""
        if self._store is None or self._store.is_replaced():
            self.close()
            self._store = SpeakerStore(busy_timeout_seconds=self._busy_timeout_seconds)
        return self._store

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store = None
