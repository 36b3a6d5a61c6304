"""Keeps a speaker index equal to the store, by applying its change feed."""

from typing import NamedTuple

from spkd.models.bundle import ModelBundle
from spkd.models.speaker_index import SpeakerIndex
from spkd.models.speaker_model import MISSING_MODEL
from spkd.storage.change_feed import (
    SpeakerEntry,
    StoreChanges,
    decode_search_data,
    encode_search_data,
    iter_entry_pages,
)
from spkd.storage.change_log import get_latest_cursor
from spkd.storage.speaker_store import SpeakerStore


class SpeakerChanges(NamedTuple):
    removed_names: list[str]  # forgotten, renamed or replaced. Adding recordings removes nobody.
    changed_names: set[str]  # those, and everyone else whose speaker model is new
    removed_tags: list[tuple[str, str]]  # each with its speaker's name


class _Version(NamedTuple):
    name: str
    revision: int
    tags: tuple[str, ...]
    has_model: bool


class StoreMirror:
    def __init__(self, bundle: ModelBundle, store: SpeakerStore) -> None:
        self.index = SpeakerIndex(bundle)
        self.names_without_model: set[str] = set()
        self._versions: dict[int, _Version] = {}  # by enrollment id
        self._empty_search_data = encode_search_data(bundle, MISSING_MODEL)
        self.initial_cursor = cursor = get_latest_cursor(store.database)
        """The feed from here on completes the mirror."""
        for entries in iter_entry_pages(store, bundle.model_id):
            self.apply_changes(
                StoreChanges(cursor, is_snapshot=False, entries=entries, removed_enrollment_ids=[])
            )

    def apply_changes(self, changes: StoreChanges) -> SpeakerChanges:
        removed_ids = changes.removed_enrollment_ids
        if changes.is_snapshot:
            removed_ids = list(self._versions.keys() - {entry.enrollment_id for entry in changes.entries})
        removed_names = [self._remove_speaker(key) for key in removed_ids if key in self._versions]
        changed_names, removed_tags, new_entries = set(), [], []
        for entry in changes.entries:
            version = _Version(entry.name, entry.revision, entry.tags, entry.search_data is not None)
            if (old_version := self._versions.get(entry.enrollment_id)) == version:
                continue
            if old_version and self._remove_speaker(entry.enrollment_id) != entry.name:
                removed_names.append(old_version.name)
            if not old_version or old_version._replace(tags=entry.tags) != version:
                changed_names.add(entry.name)
            if old_version:
                removed_tags += [(tag, entry.name) for tag in old_version.tags if tag not in entry.tags]
            self._versions[entry.enrollment_id] = version
            new_entries.append(entry)
        if new_entries:
            self._add_speakers(new_entries)
        return SpeakerChanges(removed_names, changed_names.union(removed_names), removed_tags)

    def _remove_speaker(self, enrollment_id: int) -> str:
        name = self._versions.pop(enrollment_id).name
        self.index.remove_speaker(name)
        self.names_without_model.discard(name)
        return name

    def _add_speakers(self, entries: list[SpeakerEntry]) -> None:
        embeddings = decode_search_data([entry.search_data or self._empty_search_data for entry in entries])
        names, tags = [entry.name for entry in entries], [entry.tags for entry in entries]
        self.index.add_speakers(names, tags, embeddings)
        self.names_without_model.update(entry.name for entry in entries if entry.search_data is None)
