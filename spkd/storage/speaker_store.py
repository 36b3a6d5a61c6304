"""Every speaker's recordings, tags and cached models, in any `Database`.

Each change is one transaction, and reads only the rows of the speakers that it changes. Names are NFC, as
`validate_name` returns them.
"""

import logging
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from spkd.enrollment_rules import ExistingPolicy
from spkd.errors import SpkdError
from spkd.paths import PostgresUrl
from spkd.results import Recording, Speaker
from spkd.settings import load_store_location
from spkd.storage import schema
from spkd.storage.change_log import generate_id, log_change
from spkd.storage.database import Database
from spkd.storage.sqlite import MemoryDatabase, SqliteDatabase

log = logging.getLogger(__name__)

NOT_ENROLLED = 0
"""The revision of a name that is not in the store."""

SEARCH_PAGE_ROW_COUNT = 2000
_CACHE_TABLES = ("voiceprints", "search_embeddings")


class StoredRecording(NamedTuple):
    flac: bytes  # 16 kHz mono
    speech_seconds: float

    @property
    def id(self) -> str:
        return _format_recording_id(zlib.crc32(self.flac))


class SpeakerRecord(NamedTuple):
    """What an enrollment writes."""

    name: str
    recordings: Sequence[StoredRecording]
    band: str
    model_data: Mapping[str, bytes]  # by model id
    expected_revision: int = NOT_ENROLLED  # the write fails unless the name still has this revision
    enrolled: datetime | None = None  # None is now
    search_data: Mapping[str, bytes] = {}  # by model id
    tags: Collection[str] = ()  # added to those that the name has


class SpeakerVersion(NamedTuple):
    """Both numbers are random, so they also differ between stores."""

    enrollment_id: int  # kept when recordings are added; new after a replacement or a new enrollment
    revision: int  # new whenever the recordings change


class CachedModelData(NamedTuple):
    revision: int  # NOT_ENROLLED if the name is unknown
    data: bytes | None


class RevisionConflictError(Exception):
    """Another writer changed the speaker after `expected_revision` was read."""


class DamagedSpeakerError(SpkdError):
    """One speaker's recordings are corrupt. The other speakers are unaffected."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"a stored recording of {name!r} is damaged; restore a backup, "
            "enroll them again with --replace, or `spkd forget` them",
            "store",
        )


type StoreLocation = Path | PostgresUrl | MemoryDatabase | None
"""None is the configured store."""


def build_unknown_speaker_error(name: str) -> SpkdError:
    return SpkdError(
        f"nobody is enrolled as {name[:80]!r}; see `spkd speakers` or `spkd enroll`", "unknown_speaker"
    )


def build_unknown_tag_error(tag: str) -> SpkdError:
    return SpkdError(f"no speaker has the tag {tag!r}; see `spkd speakers`", "unknown_tag")


def check_name_available(name: str, is_enrolled: bool, existing: ExistingPolicy) -> None:
    if is_enrolled and existing == "refuse":
        raise SpkdError(
            f"{name!r} is already enrolled; say whether to --add this audio or --replace theirs", "exists"
        )


class SpeakerStore:
    """Belongs to one thread. Any number of instances, in any processes, may share the database."""

    def __init__(self, location: StoreLocation = None, busy_timeout_seconds: float = 30.0) -> None:
        self.database = _open_database(location or load_store_location(), busy_timeout_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def is_replaced(self) -> bool:
        return self.database.is_replaced()

    def check_structure(self) -> None:
        self.database.check_structure()

    def list_speakers(self, tag: str | None = None) -> list[Speaker]:
        if tag is None:
            return self._select_speakers("TRUE")
        return self._select_speakers("name IN (SELECT speaker FROM tags WHERE tag = ?)", tag)

    def get_speaker(self, name: str) -> Speaker | None:
        return next(iter(self._select_speakers("name = ?", name)), None)

    def get_versions(self) -> dict[str, SpeakerVersion]:
        """By name, in alphabetical order."""
        rows = self.database.query("SELECT name, enrollment_id, revision FROM speakers ORDER BY name")
        return {name: SpeakerVersion(enrollment_id, revision) for name, enrollment_id, revision in rows}

    def get_revision(self, name: str) -> int:
        return self.database.query_value("SELECT revision FROM speakers WHERE name = ?", name) or NOT_ENROLLED

    def get_recordings(self, name: str) -> tuple[int, list[StoredRecording]]:
        """Returns the speaker's revision and recordings, or NOT_ENROLLED and none."""
        with self.database.read_transaction():
            revision = self.get_revision(name)
            rows = self.database.query(
                "SELECT crc, flac, speech FROM recordings WHERE speaker = ? ORDER BY id", name
            )
        if any(zlib.crc32(flac) != crc for crc, flac, _ in rows):
            raise DamagedSpeakerError(name)
        return revision, [StoredRecording(flac=flac, speech_seconds=speech) for _, flac, speech in rows]

    def list_recordings(self, name: str) -> list[Recording]:
        """Oldest first."""
        rows = self.database.query("SELECT crc, speech FROM recordings WHERE speaker = ? ORDER BY id", name)
        if not rows:
            raise build_unknown_speaker_error(name)
        return [Recording(id=_format_recording_id(crc), speech=round(speech, 2)) for crc, speech in rows]

    def get_recording(self, name: str, recording_id: str) -> StoredRecording:
        with self.database.read_transaction():
            row_id = self._find_recording_row(name, recording_id)
            for flac, speech in self.database.query(
                "SELECT flac, speech FROM recordings WHERE id = ?", row_id
            ):
                return StoredRecording(flac=flac, speech_seconds=speech)
        if self.get_revision(name) == NOT_ENROLLED:
            raise build_unknown_speaker_error(name)
        raise SpkdError(
            f"{name!r} has no recording {recording_id[:80]!r}; see `spkd speakers NAME`", "unknown_record"
        )

    def get_model_data(self, name: str, model_id: str) -> CachedModelData:
        """Corrupt data counts as absent, since it can be recomputed from the recordings."""
        for revision, crc, data in self.database.query(
            """SELECT revision, crc, data FROM speakers LEFT JOIN voiceprints ON speaker = name AND model = ?
            WHERE name = ?""",
            model_id,
            name,
        ):
            return CachedModelData(revision, data if data is not None and zlib.crc32(data) == crc else None)
        return CachedModelData(NOT_ENROLLED, None)

    def iter_search_data(self, model_id: str) -> Iterator[tuple[list[str], bytes]]:
        """Yields pages of names with their search data, concatenated because each row costs Python time.

        No lock is held between pages.
        """
        last_name = ""
        while True:
            ((joined_names, search_data),) = self.database.query(
                f"""SELECT {self.database.CONCATENATION_SQL} FROM (SELECT speaker, data FROM search_embeddings
                WHERE speaker > ? AND model = ? ORDER BY speaker LIMIT {SEARCH_PAGE_ROW_COUNT}) AS page""",
                last_name,
                model_id,
            )
            if joined_names is None:
                return
            names = joined_names.split("/")
            yield names, search_data
            last_name = max(names)

    def find_damaged_speakers(self) -> list[DamagedSpeakerError]:
        """Reads every recording. Returns an error for each speaker with a wrong checksum."""
        errors = []
        for name in self.get_versions():
            try:
                self.get_recordings(name)
            except DamagedSpeakerError as error:
                errors.append(error)
        return errors

    def put_speakers(self, records: Iterable[SpeakerRecord]) -> None:
        """Enrolls all of them or none. One that replaces a speaker keeps their tags and `speaker_id`."""
        has_replaced = False
        with self.database.write_transaction():
            for record in records:
                self._check_revision(record)
                enrollment_id = generate_id()
                enrolled = (record.enrolled or datetime.now(UTC)).astimezone(UTC)
                if record.expected_revision != NOT_ENROLLED:
                    has_replaced = True
                    self._log_change(record.name)
                    self._delete_rows(record.name, "recordings", *_CACHE_TABLES)
                self.database.query(
                    """INSERT INTO speakers (name, enrolled, band, revision, enrollment_id, speaker_id)
                    VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET enrolled = excluded.enrolled,
                    band = excluded.band, revision = excluded.revision,
                    enrollment_id = excluded.enrollment_id""",
                    record.name,
                    enrolled.isoformat(timespec="seconds"),
                    record.band,
                    generate_id(),
                    enrollment_id,
                    generate_id(),
                )
                self._insert_rows(record)
                log_change(self.database, enrollment_id)
        if has_replaced and not self.database.purge_deleted_rows():
            log.warning(
                "replaced audio stays in %s while another program reads it", self.database.description
            )

    def update_recordings(self, record: SpeakerRecord, erased_ids: Collection[str] = ()) -> None:
        """Erases and appends recordings, and replaces the models. The date and `enrollment_id` stay."""
        with self.database.write_transaction():
            self._check_revision(record)
            for recording_id in erased_ids:
                while row_id := self._find_recording_row(record.name, recording_id):
                    self.database.query("DELETE FROM recordings WHERE id = ?", row_id)
            self.database.query(
                "UPDATE speakers SET band = ?, revision = ? WHERE name = ?",
                record.band,
                generate_id(),
                record.name,
            )
            self._delete_rows(record.name, *_CACHE_TABLES)
            self._insert_rows(record)
            self._log_change(record.name)
        if erased_ids and not self.database.purge_deleted_rows():
            log.warning("erased audio stays in %s while another program reads it", self.database.description)

    def update_tags(
        self, name: str, added_tags: Collection[str], removed_tags: Collection[str] = ()
    ) -> list[str]:
        """Returns the speaker's tags. One that is already present, or already absent, is no error."""
        with self.database.write_transaction():
            if not self._log_change(name):
                raise build_unknown_speaker_error(name)
            for tag in removed_tags:
                self.database.query("DELETE FROM tags WHERE speaker = ? AND tag = ?", name, tag)
            self._insert_tags(name, added_tags)
            return self.select_tags("name = ?", name).get(name, [])

    def rename_speaker(self, name: str, new_name: str) -> None:
        with self.database.write_transaction():
            if not self._log_change(name):
                raise build_unknown_speaker_error(name)
            if new_name != name and self.get_revision(new_name) != NOT_ENROLLED:
                raise SpkdError(f"{new_name!r} is already enrolled; choose another name", "exists")
            schema.rename_speaker_rows(self.database, name, new_name, ("recordings", "tags", *_CACHE_TABLES))

    def put_model_data(
        self, name: str, model_id: str, data: bytes, expected_revision: int, search_data: bytes | None = None
    ) -> None:
        """Does nothing if the recordings that `data` was computed from have changed."""
        with self.database.write_transaction():
            if self.get_revision(name) == expected_revision != NOT_ENROLLED:
                self._insert_model_data(name, model_id, data)
                if search_data is not None:
                    self._insert_search_data(name, model_id, search_data)
                    self._log_change(name)

    def forget_speaker(self, name: str) -> None:
        with self.database.write_transaction():
            # The trigger `log_deletion` logs the change.
            was_enrolled = self.database.query_value("DELETE FROM speakers WHERE name = ? RETURNING 1", name)
        # This precedes the check of the name, so that a second call completes the erasure.
        if not self.database.purge_deleted_rows():
            raise SpkdError(
                f"{name!r} is no longer enrolled, but their audio stays in {self.database.description} while "
                "another program reads it in WAL mode; close that program and forget them again",
                "busy",
            )
        if not was_enrolled:
            raise build_unknown_speaker_error(name)

    def _select_speakers(self, condition: str, *parameters: object) -> list[Speaker]:
        with self.database.read_transaction():
            tags = self.select_tags(condition, *parameters)
            rows = self.database.query(
                f"""SELECT name, sum(speech), count(*), band, enrolled
                FROM speakers JOIN recordings ON speaker = name WHERE {condition}
                GROUP BY name ORDER BY name""",
                *parameters,
            )
        return [
            Speaker(
                name=name,
                speech=round(speech, 2),
                recordings=recording_count,
                band=band,
                enrolled=enrolled,
                tags=tags.get(name, []),
            )
            for name, speech, recording_count, band, enrolled in rows
        ]

    def select_tags(self, condition: str, *parameters: object) -> dict[str, list[str]]:
        """Sorted, by the name of each speaker who has any. condition: SQL on the table `speakers`."""
        tags = defaultdict(list)
        for name, tag in self.database.query(
            f"""SELECT name, tag FROM tags JOIN speakers ON speaker = name WHERE {condition}
            ORDER BY speaker, tag""",
            *parameters,
        ):
            tags[name].append(tag)
        return tags

    def _find_recording_row(self, name: str, recording_id: str) -> int | None:
        rows = self.database.query("SELECT id, crc FROM recordings WHERE speaker = ?", name)
        return next((row_id for row_id, crc in rows if _format_recording_id(crc) == recording_id), None)

    def _check_revision(self, record: SpeakerRecord) -> None:
        if self.get_revision(record.name) != record.expected_revision:
            raise RevisionConflictError

    def _log_change(self, name: str) -> bool:
        """Returns False, and logs nothing, if `name` is not enrolled."""
        enrollment_id = self.database.query_value("SELECT enrollment_id FROM speakers WHERE name = ?", name)
        if enrollment_id is not None:
            log_change(self.database, enrollment_id)
        return enrollment_id is not None

    def _delete_rows(self, name: str, *tables: str) -> None:
        for table in tables:
            self.database.query(f"DELETE FROM {table} WHERE speaker = ?", name)

    def _insert_rows(self, record: SpeakerRecord) -> None:
        for recording in record.recordings:
            self.database.query(
                "INSERT INTO recordings (speaker, speech, crc, flac) VALUES (?, ?, ?, ?)",
                record.name,
                recording.speech_seconds,
                zlib.crc32(recording.flac),
                recording.flac,
            )
        for model_id, data in record.model_data.items():
            self._insert_model_data(record.name, model_id, data)
        for model_id, data in record.search_data.items():
            self._insert_search_data(record.name, model_id, data)
        self._insert_tags(record.name, record.tags)

    def _insert_model_data(self, name: str, model_id: str, data: bytes) -> None:
        self.database.query(
            """INSERT INTO voiceprints (speaker, model, crc, data) VALUES (?, ?, ?, ?)
            ON CONFLICT (speaker, model) DO UPDATE SET crc = excluded.crc, data = excluded.data""",
            name,
            model_id,
            zlib.crc32(data),
            data,
        )

    def _insert_search_data(self, name: str, model_id: str, data: bytes) -> None:
        self.database.query(
            """INSERT INTO search_embeddings (speaker, model, data) VALUES (?, ?, ?)
            ON CONFLICT (speaker, model) DO UPDATE SET data = excluded.data""",
            name,
            model_id,
            data,
        )

    def _insert_tags(self, name: str, tags: Iterable[str]) -> None:
        for tag in tags:
            self.database.query(
                "INSERT INTO tags (speaker, tag) VALUES (?, ?) ON CONFLICT DO NOTHING", name, tag
            )


def _open_database(location: Path | PostgresUrl | MemoryDatabase, busy_timeout_seconds: float) -> Database:
    if not isinstance(location, PostgresUrl):
        return SqliteDatabase(location, schema.FILE_FORMAT, busy_timeout_seconds)
    try:
        from spkd.storage.postgres import PostgresDatabase
    except ImportError as error:
        raise SpkdError(f"a PostgreSQL store needs the extra `spkd[postgres]` ({error})", "store") from None
    return PostgresDatabase(location, busy_timeout_seconds)


def _format_recording_id(crc: int) -> str:
    """Unlike a row id, a checksum is not given to another recording after this one is erased."""
    return f"{crc:08x}"
