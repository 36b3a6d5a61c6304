"""The history's tables. Callers hold a write transaction."""

from spkd.storage.database import Database
from spkd.storage.sqlite import FileFormat

_FORMAT_1_STATEMENTS = (
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused, so a stale id cannot label other audio
        time REAL NOT NULL,  -- Unix time
        stream TEXT,
        decision TEXT,  -- null unless it is a verdict
        recording TEXT,  -- the id of the recording that a correction added
        json BLOB NOT NULL  -- a HistoryRecord, whose `id` and `audio` are unset
    ) STRICT""",
    "CREATE INDEX records_by_time ON records (time)",
    "CREATE INDEX records_by_stream ON records (stream)",
    """CREATE TABLE names (
        name TEXT NOT NULL,
        record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
        is_subject INTEGER NOT NULL,
        PRIMARY KEY (name, record)
    ) STRICT, WITHOUT ROWID""",
    "CREATE INDEX names_by_record ON names (record)",
    # The samples have their own table, so that listing and summing these rows reads few pages.
    """CREATE TABLE audio (
        record INTEGER PRIMARY KEY REFERENCES records ON DELETE CASCADE,
        rate INTEGER NOT NULL,
        encoding TEXT NOT NULL,
        channels INTEGER NOT NULL,
        seconds REAL NOT NULL,
        size INTEGER NOT NULL  -- bytes
    ) STRICT""",
    """CREATE TABLE samples (
        record INTEGER PRIMARY KEY REFERENCES audio ON DELETE CASCADE,
        data BLOB NOT NULL
    ) STRICT""",
    """CREATE TABLE embeddings (
        record INTEGER PRIMARY KEY REFERENCES audio ON DELETE CASCADE,
        model TEXT NOT NULL,
        data BLOB NOT NULL  -- float32
    ) STRICT""",
    """CREATE TABLE speakers (  -- the speaker store, as of the latest synchronization
        name TEXT PRIMARY KEY,
        enrollment_id INTEGER NOT NULL,
        revision INTEGER NOT NULL,
        speech REAL NOT NULL  -- seconds
    ) STRICT""",
    """CREATE TABLE settings (  -- one row: the daemon's, so that commands need not know its configuration
        is_enabled INTEGER NOT NULL,
        days REAL NOT NULL,  -- kept when the history is turned off, so that its records still expire
        audio INTEGER NOT NULL
    ) STRICT""",
    "INSERT INTO settings VALUES (0, 0, 0)",
)
_FORMAT_2_STATEMENTS = (
    "ALTER TABLE speakers ADD COLUMN speaker_id INTEGER NOT NULL DEFAULT 0",
    "UPDATE speakers SET speaker_id = enrollment_id",  # as the speaker store's migration does
    "CREATE INDEX speakers_by_id ON speakers (speaker_id)",
    "CREATE INDEX speakers_by_enrollment ON speakers (enrollment_id)",
    """CREATE TABLE pending_changes (  -- any process may record a change, so it finds the client here
        name TEXT PRIMARY KEY,
        client TEXT NOT NULL,
        expiry_time REAL NOT NULL  -- Unix time; for a row that a crash has left
    ) STRICT""",
    """CREATE TABLE feed_cursor (  -- at most one row: the change that `speakers` is as of
        sequence INTEGER NOT NULL,
        nonce INTEGER NOT NULL
    ) STRICT""",
)


def _create_tables(database: Database) -> None:
    for statement in _FORMAT_1_STATEMENTS:
        database.query(statement)


def _migrate_to_format_2(database: Database) -> None:
    for statement in _FORMAT_2_STATEMENTS:
        database.query(statement)


FILE_FORMAT = FileFormat(
    kind="history file",
    application_id=int.from_bytes(b"spkh"),
    migrations=(_create_tables, _migrate_to_format_2),
)
