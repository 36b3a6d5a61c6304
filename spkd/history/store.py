"""The history's SQLite file. Each host has its own, even if they share a speaker store.

Enrollments, renames and erasures are read from the speaker store's change feed. So they are applied whichever
program or host made them, and an erasure that was interrupted is completed later.
"""

import sqlite3
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from spkd.audio.format import AudioFormat
from spkd.errors import SpkdError
from spkd.history import schema
from spkd.history.names import NameChanges, apply_name_changes, find_names, find_subjects
from spkd.results import Decision, HistoryRecord, RecordKind
from spkd.settings import HistorySettings
from spkd.storage.change_feed import StoreChanges, read_changes
from spkd.storage.change_log import ChangeCursor, get_latest_cursor
from spkd.storage.speaker_store import SpeakerStore
from spkd.storage.sqlite import SqliteDatabase

MAX_AUDIO_BYTES = 1 << 30
"""Over all records. Beyond it, the oldest records lose their audio."""
SECONDS_PER_DAY = 86_400
MAX_PENDING_CHANGE_SECONDS = 600

_RECORDS_QUERY = """SELECT id, json, coalesce(seconds, 0) AS seconds
    FROM records LEFT JOIN audio ON record = id WHERE time > ?"""


class AudioClip(NamedTuple):
    format: AudioFormat
    data: bytes | bytearray


class HistoryEntry(NamedTuple):
    record: HistoryRecord
    audio: AudioClip | None = None


def format_record_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="milliseconds")


def get_history_path(speaker_store: SpeakerStore) -> Path:
    store_path = speaker_store.database.local_path
    assert store_path
    # A backup such as speakers.bak must not share it: the records of the speakers that it lacks would go.
    return store_path.with_stem(f"{store_path.stem}-history")


def has_history(speaker_store: SpeakerStore) -> bool:
    """Only a daemon with the history on creates the file."""
    return speaker_store.database.local_path is not None and get_history_path(speaker_store).exists()


class HistoryStore(SqliteDatabase):
    def __init__(self, speaker_store: SpeakerStore) -> None:
        super().__init__(get_history_path(speaker_store), schema.FILE_FORMAT)
        self.speaker_store = speaker_store

    def get_settings(self) -> HistorySettings:
        (row,) = self.query("SELECT * FROM settings")
        return (
            HistorySettings(days=row["days"], audio=bool(row["audio"]))
            if row["is_enabled"]
            else HistorySettings()
        )

    def apply_settings(self, settings: HistorySettings) -> None:
        if self.get_settings() == (settings if settings.days else HistorySettings()):
            return
        with self.write_transaction():
            self._synchronize_speakers()  # first, so that changes from before now are not recorded
            self._connection.execute(
                "UPDATE settings SET is_enabled = :days > 0, days = iif(:days, :days, days), audio = :audio",
                {"days": settings.days, "audio": settings.audio},
            )

    def list_records(
        self,
        *,
        limit: int,
        before: int | None = None,
        stream: str | None = None,
        speaker: str | None = None,
        decision: Decision | None = None,
    ) -> list[HistoryRecord]:
        """Newest first."""
        values_by_condition = {
            "id < ?": before,
            "stream = ?": stream,
            "decision = ?": decision,
            "id IN (SELECT record FROM names WHERE name = ? AND is_subject)": speaker,
        }
        filters = {condition: value for condition, value in values_by_condition.items() if value is not None}
        conditions = "".join(f" AND {condition}" for condition in filters)
        return self._select_records(f"{conditions} ORDER BY id DESC LIMIT ?", *filters.values(), limit)

    def list_unlabelled_records(self, min_speech_seconds: float, limit: int) -> list[HistoryRecord]:
        """Those with audio that were neither claimed, accepted nor corrected, newest first."""
        return self._select_records(
            """AND size AND CAST(json AS TEXT) ->> 'speaker' IS NULL
            AND CAST(json AS TEXT) ->> 'corrected' IS NULL
            AND CAST(json AS TEXT) ->> 'speech' >= ? ORDER BY id DESC LIMIT ?""",
            min_speech_seconds,
            limit,
        )

    def get_record(self, record_id: int) -> HistoryRecord:
        if not (records := self._select_records("AND id = ?", record_id)):
            raise SpkdError(f"the history has no record {record_id}; see `spkd history`", "unknown_record")
        return records[0]

    def get_audio(self, record_id: int) -> AudioClip:
        self.get_record(record_id)
        if not (
            rows := self.query("SELECT * FROM audio JOIN samples USING (record) WHERE record = ?", record_id)
        ):
            raise SpkdError(
                f"record {record_id} has no audio; `history.audio = true` keeps it", "unknown_record"
            )
        (row,) = rows
        return AudioClip(
            AudioFormat(rate=row["rate"], encoding=row["encoding"], channels=row["channels"]), row["data"]
        )

    def get_recording_id(self, record_id: int) -> str | None:
        """Of the speaker's recording that this record's correction added."""
        return self.query_value("SELECT recording FROM records WHERE id = ?", record_id)

    def get_embedding(self, record_id: int, model_id: str) -> bytes | None:
        return self.query_value(
            "SELECT data FROM embeddings WHERE record = ? AND model = ?", record_id, model_id
        )

    def put_embeddings(self, model_id: str, embeddings: Mapping[int, bytes]) -> None:
        """embeddings: by record id. They are erased with the audio."""
        with self.write_transaction():
            self._connection.executemany(
                "INSERT OR REPLACE INTO embeddings SELECT record, ?, ? FROM audio WHERE record = ?",
                [(model_id, data, record_id) for record_id, data in embeddings.items()],
            )

    def add_entries(self, entries: Sequence[HistoryEntry]) -> None:
        """A speaker who was forgotten while an entry was queued is erased from it first."""
        with self.write_transaction():
            names = {name for entry in entries for name in find_names(entry.record)}
            if self._find_unknown_names(names):
                self._synchronize_speakers()
            changes = dict.fromkeys(self._find_unknown_names(names))
            for record, audio in entries:
                if (kept_record := apply_name_changes(record, changes) if changes else record) is not None:
                    self._insert_entry(HistoryEntry(kept_record, audio))
            self._evict_audio()

    def set_corrections(self, speaker: str | None, recording_ids: Mapping[int, str | None]) -> None:
        """recording_ids: by record id. A `speaker` of None clears those records' corrections."""
        with self.write_transaction():
            self._synchronize_speakers()
            if speaker is not None and self._find_unknown_names([speaker]):
                return  # forgotten meanwhile
            for record_id, recording_id in recording_ids.items():
                for record in self._select_records("AND id = ?", record_id):
                    self._update_record(replace(record, corrected=speaker))
                self._connection.execute(
                    "UPDATE records SET recording = ? WHERE id = ?", (recording_id, record_id)
                )

    def erase_expired_records(self) -> None:
        with self.write_transaction():
            self._connection.execute("DELETE FROM records WHERE time <= ?", (self._get_expiry_time(),))
            self.query("DELETE FROM pending_changes WHERE expiry_time <= ?", time.time())
        self.purge_deleted_rows()

    def is_synchronized(self) -> bool:
        return self._get_feed_cursor() == get_latest_cursor(self.speaker_store.database)

    def announce_change(self, client_key: str, names: Iterable[str]) -> None:
        """Attributes changes of these speakers to the client, until `synchronize_speakers` names them."""
        expiry_time = time.time() + MAX_PENDING_CHANGE_SECONDS
        with self.write_transaction():
            self._synchronize_speakers()  # earlier changes are not this client's
            for name in names:
                self.query(
                    "INSERT OR REPLACE INTO pending_changes VALUES (?, ?, ?)", name, client_key, expiry_time
                )

    def synchronize_speakers(self, changed_names: Iterable[str] = ()) -> None:
        """changed_names: those whose announced change has ended."""
        with self.write_transaction():
            self._synchronize_speakers()
            for name in changed_names:
                self.query("DELETE FROM pending_changes WHERE name = ?", name)
        if not self.purge_deleted_rows():
            raise SpkdError(
                f"another program reads {self.description} in WAL mode; close it and try again", "busy"
            )

    def _get_expiry_time(self) -> float:
        return time.time() - self.query_value("SELECT days FROM settings") * SECONDS_PER_DAY

    def _select_records(self, clauses: str, *parameters: object) -> list[HistoryRecord]:
        rows = self.query(f"{_RECORDS_QUERY} {clauses}", self._get_expiry_time(), *parameters)
        return [replace(self._decode_record(row), audio=row["seconds"]) for row in rows]

    def _decode_record(self, row: sqlite3.Row) -> HistoryRecord:
        try:
            return replace(msgspec.json.decode(row["json"], type=HistoryRecord), id=row["id"])
        except ValueError:
            raise SpkdError(
                f"record {row['id']} of {self.description} is damaged; move the file away", "store"
            ) from None

    def _find_unknown_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.query("SELECT 1 FROM speakers WHERE name = ?", name)]

    def _insert_entry(self, entry: HistoryEntry) -> None:
        record, audio = entry
        record_id = self._connection.execute(
            "INSERT INTO records (time, stream, decision, json) VALUES (?, ?, ?, ?)",
            (
                datetime.fromisoformat(record.time).timestamp(),
                record.stream,
                record.stream and record.decision,
                msgspec.json.encode(record),
            ),
        ).lastrowid
        self._insert_names(record_id, record)
        if audio:
            size = len(audio.data)
            self._connection.execute(
                "INSERT INTO audio VALUES (:record, :rate, :encoding, :channels, :seconds, :size)",
                audio.format._asdict()
                | {
                    "record": record_id,
                    "seconds": round(size / audio.format.bytes_per_second, 3),
                    "size": size,
                },
            )
            self._connection.execute("INSERT INTO samples VALUES (?, ?)", (record_id, audio.data))

    def _insert_names(self, record_id: int | None, record: HistoryRecord) -> None:
        subjects = find_subjects(record)
        self._connection.executemany(
            "INSERT INTO names VALUES (?, ?, ?)",
            [(name, record_id, name in subjects) for name in find_names(record)],
        )

    def _update_record(self, record: HistoryRecord) -> None:
        self._connection.execute(
            "UPDATE records SET json = ? WHERE id = ?", (msgspec.json.encode(record), record.id)
        )
        self._connection.execute("DELETE FROM names WHERE record = ?", (record.id,))
        self._insert_names(record.id, record)

    def _evict_audio(self) -> None:
        excess_bytes = self.query_value("SELECT total(size) FROM audio") - MAX_AUDIO_BYTES
        while excess_bytes > 0:
            excess_bytes -= self.query_value(
                "DELETE FROM audio WHERE record = (SELECT min(record) FROM audio) RETURNING size"
            )

    def _get_feed_cursor(self) -> ChangeCursor | None:
        rows = self.query("SELECT * FROM feed_cursor")
        return next((ChangeCursor(sequence=row["sequence"], nonce=row["nonce"]) for row in rows), None)

    def _synchronize_speakers(self) -> None:
        """The store is read inside the write transaction, so an older state cannot overwrite a newer one."""
        changes = read_changes(self.speaker_store, None, cursor := self._get_feed_cursor())
        if changes.cursor == cursor:
            return
        known_rows = self._select_changed_speakers(changes)
        new_names = {entry.speaker_id: entry.name for entry in changes.entries}
        name_changes = {
            row["name"]: new_name
            for speaker_id, row in known_rows.items()
            if (new_name := new_names.get(speaker_id)) != row["name"]
        }
        self._apply_name_changes(name_changes)
        for name, new_name in name_changes.items():
            self.query("DELETE FROM speakers WHERE name = ?", name)
            if new_name is None:
                self._record_change("erasure", None, client_name=name)
            else:
                self._record_change("rename", new_name, client_name=name, previous_name=name)
        self._update_speakers(changes, known_rows)
        self.query("DELETE FROM feed_cursor")
        self.query("INSERT INTO feed_cursor VALUES (?, ?)", changes.cursor.sequence, changes.cursor.nonce)

    def _select_changed_speakers(self, changes: StoreChanges) -> dict[int, sqlite3.Row]:
        """The known speakers whom `changes` covers, by `speaker_id`."""
        if changes.is_snapshot:
            return {row["speaker_id"]: row for row in self.query("SELECT * FROM speakers")}
        keys = [("speaker_id", entry.speaker_id) for entry in changes.entries]
        keys += [("enrollment_id", enrollment_id) for enrollment_id in changes.removed_enrollment_ids]
        return {
            row["speaker_id"]: row
            for column, value in keys
            for row in self.query(f"SELECT * FROM speakers WHERE {column} = ?", value)
        }

    def _update_speakers(self, changes: StoreChanges, known_rows: Mapping[int, sqlite3.Row]) -> None:
        store, is_recording = self.speaker_store, bool(self.get_settings().days)
        speakers = (
            store.list_speakers()
            if changes.is_snapshot
            else [store.get_speaker(entry.name) for entry in changes.entries]
        )
        speech_by_name = {speaker.name: speaker.speech for speaker in speakers if speaker}
        new_rows = []
        for entry in changes.entries:
            row, speech_seconds = known_rows.get(entry.speaker_id), speech_by_name.get(entry.name, 0.0)
            new_rows.append(
                (entry.name, entry.enrollment_id, entry.revision, speech_seconds, entry.speaker_id)
            )
            if is_recording and not (row and row["revision"] == entry.revision):
                is_erasure = (
                    row and row["enrollment_id"] == entry.enrollment_id and speech_seconds < row["speech"]
                )
                kind: RecordKind = "erasure" if is_erasure else "enrollment"
                self._record_change(kind, entry.name, client_name=entry.name, speech_seconds=speech_seconds)
        self._connection.executemany("INSERT OR REPLACE INTO speakers VALUES (?, ?, ?, ?, ?)", new_rows)

    def _apply_name_changes(self, changes: NameChanges) -> None:
        for record_id in self._find_record_ids(changes):
            (row,) = self.query("SELECT id, json FROM records WHERE id = ?", record_id)
            if (record := apply_name_changes(self._decode_record(row), changes)) is None:
                self._connection.execute("DELETE FROM records WHERE id = ?", (record_id,))
            else:
                self._update_record(record)

    def _find_record_ids(self, names: Collection[str]) -> set[int]:
        return {
            row["record"]
            for name in names
            for row in self.query("SELECT record FROM names WHERE name = ?", name)
        }

    def _record_change(
        self,
        kind: RecordKind,
        speaker: str | None,
        *,
        client_name: str,
        speech_seconds: float = 0.0,
        previous_name: str | None = None,
    ) -> None:
        """client_name: the speaker's name in `pending_changes`."""
        if not self.get_settings().days:
            return
        record = HistoryRecord(
            time=format_record_time(time.time()),
            kind=kind,
            client=self.query_value("SELECT client FROM pending_changes WHERE name = ?", client_name),
            previous_name=previous_name,
            decision="undecided",
            speaker=speaker,
            score=0.0,
            llr=0.0,
            speech=speech_seconds,
            reason="forgotten" if kind == "erasure" else "enrolled",
        )
        self._insert_entry(HistoryEntry(record))
