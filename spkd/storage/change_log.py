"""The log of which enrollments changed. It holds random ids and no names, so an erasure leaves it alone.

Writers exclude each other until they commit, so entries become visible in order of `sequence`.
"""

import secrets
from typing import NamedTuple

from spkd.storage.database import Database

MAX_ENTRY_COUNT = 10_000
NO_ENROLLMENT = 0
"""The enrollment id in a new store's first entry, which gives its readers a cursor."""


class ChangeCursor(NamedTuple):
    """Identifies one entry."""

    sequence: int
    nonce: int  # a restored backup, or another store, reuses the sequence number with another nonce


def generate_id() -> int:
    return secrets.randbits(56) + 1


def log_change(database: Database, enrollment_id: int) -> None:
    """The caller holds a write transaction."""
    sequence = database.query_value("SELECT coalesce(max(sequence), 0) + 1 FROM changes")
    database.query("INSERT INTO changes VALUES (?, ?, ?)", sequence, generate_id(), enrollment_id)
    database.query("DELETE FROM changes WHERE sequence <= ?", sequence - MAX_ENTRY_COUNT)


def get_latest_cursor(database: Database) -> ChangeCursor:
    ((sequence, nonce),) = database.query(
        "SELECT sequence, nonce FROM changes ORDER BY sequence DESC LIMIT 1"
    )
    return ChangeCursor(sequence=sequence, nonce=nonce)


def is_cursor_logged(database: Database, cursor: ChangeCursor) -> bool:
    return (
        database.query_value("SELECT nonce FROM changes WHERE sequence = ?", cursor.sequence) == cursor.nonce
    )
