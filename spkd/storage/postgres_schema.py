"""The tables of `schema.py`, in PostgreSQL's types."""

from spkd.storage.change_log import NO_ENROLLMENT, generate_id, log_change
from spkd.storage.database import Database

FORMAT_VERSION = 3
WRITE_LOCK_KEY = int.from_bytes(b"spkd")
"""Of the advisory lock that every writer holds until it commits."""

_NAME_TYPE = 'text COLLATE "C" NOT NULL'  # sorts by code point, as SQLite does
_SPEAKER_COLUMN = f"speaker {_NAME_TYPE} REFERENCES speakers ON DELETE CASCADE ON UPDATE CASCADE"

_STATEMENTS = (
    "CREATE TABLE store (format integer NOT NULL, id bigint NOT NULL)",
    f"""CREATE TABLE speakers (
        name {_NAME_TYPE} PRIMARY KEY,
        enrolled text NOT NULL,
        band text NOT NULL,
        revision bigint NOT NULL,
        enrollment_id bigint NOT NULL UNIQUE,
        speaker_id bigint NOT NULL
    )""",
    f"""CREATE TABLE recordings (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        {_SPEAKER_COLUMN},
        speech double precision NOT NULL,
        crc bigint NOT NULL,
        flac bytea NOT NULL
    )""",
    "CREATE INDEX ON recordings (speaker)",
    f"""CREATE TABLE voiceprints (
        {_SPEAKER_COLUMN},
        model text NOT NULL,
        crc bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (speaker, model)
    )""",
    # Neither FLAC nor float32 weights compress.
    "ALTER TABLE recordings ALTER flac SET STORAGE EXTERNAL",
    "ALTER TABLE voiceprints ALTER data SET STORAGE EXTERNAL",
    f"CREATE TABLE tags ({_SPEAKER_COLUMN}, tag {_NAME_TYPE}, PRIMARY KEY (speaker, tag))",
    "CREATE INDEX ON tags (tag)",
    f"""CREATE TABLE search_embeddings (
        {_SPEAKER_COLUMN},
        model text NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (speaker, model)
    )""",
    """CREATE TABLE changes (
        sequence bigint PRIMARY KEY,
        nonce bigint NOT NULL,
        enrollment_id bigint NOT NULL
    )""",
    f"""CREATE FUNCTION log_deletion() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock({WRITE_LOCK_KEY});
        INSERT INTO spkd.changes
            SELECT max(sequence) + 1, random() * 2 ^ 53, old.enrollment_id FROM spkd.changes;
        RETURN NULL;
    END $$""",
    "CREATE TRIGGER log_deletion AFTER DELETE ON speakers FOR EACH ROW EXECUTE FUNCTION log_deletion()",
)


def create_tables(database: Database) -> None:
    """The caller holds a write transaction."""
    # IF NOT EXISTS would need the privilege to create schemas even when an administrator has made this one.
    if database.query_value("SELECT to_regnamespace('spkd') IS NULL"):
        database.query("CREATE SCHEMA spkd")
    for statement in _STATEMENTS:
        database.query(statement)
    database.query("INSERT INTO store VALUES (?, ?)", FORMAT_VERSION, generate_id())
    log_change(database, NO_ENROLLMENT)
