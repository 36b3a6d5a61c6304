"""The store's tables in SQLite, and the migrations from earlier formats. Callers hold a write transaction."""

import logging
from collections.abc import Iterable

from spkd.storage.change_log import NO_ENROLLMENT, log_change
from spkd.storage.database import Database
from spkd.storage.names import normalize_stored_names
from spkd.storage.sqlite import FileFormat

log = logging.getLogger(__name__)

_FORMAT_1_STATEMENTS = (
    """CREATE TABLE speakers (
        name TEXT PRIMARY KEY,
        enrolled TEXT NOT NULL,
        band TEXT NOT NULL,
        revision INTEGER NOT NULL  -- random, and new whenever the recordings change
    ) STRICT""",
    """CREATE TABLE recordings (
        id INTEGER PRIMARY KEY,
        speaker TEXT NOT NULL REFERENCES speakers ON DELETE CASCADE,
        speech REAL NOT NULL,  -- seconds
        crc INTEGER NOT NULL,  -- SQLite does not detect corruption inside a blob
        flac BLOB NOT NULL
    ) STRICT""",
    "CREATE INDEX recordings_by_speaker ON recordings (speaker, speech)",
    """CREATE TABLE voiceprints (
        speaker TEXT NOT NULL REFERENCES speakers ON DELETE CASCADE,
        model TEXT NOT NULL,
        crc INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (speaker, model)
    ) STRICT""",
)
_FORMAT_3_STATEMENTS = (
    "ALTER TABLE speakers ADD COLUMN speaker_id INTEGER NOT NULL DEFAULT 0",
    "UPDATE speakers SET speaker_id = enrollment_id",
    "CREATE INDEX speakers_by_enrollment ON speakers (enrollment_id)",
    # With it, a snapshot reads this table and `search_embeddings` in one order.
    "CREATE INDEX speaker_versions ON speakers (name, enrollment_id, revision, speaker_id)",
    """CREATE TABLE tags (
        speaker TEXT NOT NULL REFERENCES speakers ON DELETE CASCADE,
        tag TEXT NOT NULL,
        PRIMARY KEY (speaker, tag)
    ) STRICT, WITHOUT ROWID""",
    "CREATE INDEX tags_by_tag ON tags (tag)",
    """CREATE TABLE search_embeddings (
        speaker TEXT NOT NULL REFERENCES speakers ON DELETE CASCADE,
        model TEXT NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (speaker, model)
    ) STRICT, WITHOUT ROWID""",
    """CREATE TABLE changes (
        sequence INTEGER PRIMARY KEY,
        nonce INTEGER NOT NULL,
        enrollment_id INTEGER NOT NULL
    ) STRICT""",
    # A trigger, so that daemons also stop accepting a speaker whom another program deletes.
    """CREATE TRIGGER log_deletion AFTER DELETE ON speakers BEGIN
        INSERT INTO changes SELECT max(sequence) + 1, random(), old.enrollment_id FROM changes;
    END""",
    "DELETE FROM voiceprints",  # a cache, which is recomputed together with `search_embeddings`
)


def rename_speaker_rows(database: Database, old_name: str, new_name: str, tables: Iterable[str]) -> None:
    """tables: those that refer to `speakers`."""
    database.query("UPDATE speakers SET name = ? WHERE name = ?", new_name, old_name)
    for table in tables:
        database.query(f"UPDATE {table} SET speaker = ? WHERE speaker = ?", new_name, old_name)


def _create_tables(database: Database) -> None:
    for statement in _FORMAT_1_STATEMENTS:
        database.query(statement)


def _migrate_to_format_2(database: Database) -> None:
    """Adds `enrollment_id`, and converts names to NFC."""
    database.query("ALTER TABLE speakers ADD COLUMN enrollment_id INTEGER NOT NULL DEFAULT 0")
    database.query("UPDATE speakers SET enrollment_id = revision")
    names = [name for (name,) in database.query("SELECT name FROM speakers ORDER BY enrolled, name")]
    new_names, warnings = normalize_stored_names(names)
    for old_name, new_name in new_names.items():
        if new_name != old_name:
            rename_speaker_rows(database, old_name, new_name, ("recordings", "voiceprints"))
    for warning in warnings:
        log.warning("%s", warning)


def _migrate_to_format_3(database: Database) -> None:
    """Adds `speaker_id`, tags, search embeddings and the change log."""
    for statement in _FORMAT_3_STATEMENTS:
        database.query(statement)
    log_change(database, NO_ENROLLMENT)


FILE_FORMAT = FileFormat(
    kind="speaker store",
    application_id=int.from_bytes(b"spkd"),
    migrations=(_create_tables, _migrate_to_format_2, _migrate_to_format_3),
)
