"""An owner-only SQLite file that overwrites what it deletes, for the speaker store and the history."""

import os
import secrets
import sqlite3
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple
from urllib.parse import quote

from spkd.errors import SpkdError
from spkd.storage.database import Database
from spkd.utils.files import make_private_directory

PAGE_BYTES = 32_768
"""SQLite makes a system call for each page, and the small tables' pages lie scattered among the blobs."""


class MemoryDatabase:
    """A database that the stores of one process can share, for as long as this object exists."""

    def __init__(self) -> None:
        self.uri = f"file:/spkd-{secrets.token_hex(8)}?vfs=memdb"
        weakref.finalize(self, sqlite3.connect(self.uri, uri=True, check_same_thread=False).close)


class FileFormat(NamedTuple):
    kind: str  # for messages
    application_id: int
    migrations: Sequence[Callable[[Database], None]]  # the one at index N upgrades format N; 0 is empty


class SqliteDatabase(Database):
    CONCATENATION_SQL = "group_concat(speaker, '/'), CAST(group_concat(data, '') AS BLOB)"

    def __init__(
        self, location: Path | MemoryDatabase, file_format: FileFormat, busy_timeout_seconds: float = 30.0
    ) -> None:
        if isinstance(location, MemoryDatabase):
            self.path, uri = None, location.uri
        else:
            self.path = location
            make_private_directory(self.path.parent)
            if not self.path.exists():
                self.path.touch(0o600)  # SQLite would make it world-readable; its journal copies this mode
            # Path.as_uri would import an HTTP client, which takes a tenth of a command's time.
            self._file_status, uri = self.path.stat(), f"file://{quote(bytes(self.path.absolute()))}"
        self.local_path = self.path
        self.description = str(self.path or "the in-memory store")
        with self._translate_errors(), ExitStack() as cleanup:
            self._connection = sqlite3.connect(uri, uri=True, timeout=busy_timeout_seconds, autocommit=True)
            cleanup.callback(self.close)
            self._initialize(file_format)
            cleanup.pop_all()
        if self.path and self._file_status.st_mode & 0o077:  # as a restored backup may be
            with suppress(OSError):
                self.path.chmod(0o600)

    def close(self) -> None:
        self._connection.close()

    def is_replaced(self) -> bool:
        try:
            return self.path is not None and not os.path.samestat(self._file_status, self.path.stat())
        except OSError:
            return True

    def check_structure(self) -> None:
        with self._translate_errors():
            if (result := self.query_value("PRAGMA quick_check(1)")) != "ok":
                raise sqlite3.DatabaseError(result.splitlines()[-1])

    def query(self, statement: str, *parameters: object) -> list[sqlite3.Row]:
        with self._translate_errors():
            return self._connection.execute(statement, parameters).fetchall()

    def read_transaction(self) -> AbstractContextManager[None]:
        return self._transaction("DEFERRED")

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        """Also zeroes the rollback journal, which holds the deleted pages and which SQLite only unlinks."""
        with ExitStack() as cleanup:
            journal = None
            with self._transaction("IMMEDIATE"):
                self.query("PRAGMA defer_foreign_keys = ON")  # a rename updates one table at a time
                yield
                if self.path:
                    with suppress(FileNotFoundError):
                        journal = cleanup.enter_context(Path(f"{self.path.resolve()}-journal").open("r+b", 0))
            if journal:
                with suppress(OSError):  # the change is committed either way
                    _overwrite_with_zeros(journal)

    def purge_deleted_rows(self) -> bool:
        """Another tool may have set WAL mode, where deleted pages stay on disk until a checkpoint.

        In the default rollback mode it does nothing.
        """
        return not self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0]["busy"]

    def _initialize(self, file_format: FileFormat) -> None:
        self._connection.row_factory = sqlite3.Row
        # secure_delete zeroes freed pages.
        self._connection.executescript(
            "PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;"
            f"PRAGMA page_size = {PAGE_BYTES}"
        )
        with self.read_transaction():
            is_empty = not self.query_value("PRAGMA page_count")
            application_id = self.query_value("PRAGMA application_id")
            version = self.query_value("PRAGMA user_version")
        if not is_empty and application_id != file_format.application_id:
            raise SpkdError(f"{self.description} is not a {file_format.kind}; move it away", "store")
        self._check_format_version(version, len(file_format.migrations))
        if version < len(file_format.migrations):
            self.check_structure()
            self._upgrade_schema(file_format)

    def _upgrade_schema(self, file_format: FileFormat) -> None:
        with self.write_transaction():
            version = self.query_value("PRAGMA user_version")  # another process may have been first
            for new_version, migrate in enumerate(file_format.migrations[version:], version + 1):
                migrate(self)
                self.query(f"PRAGMA user_version = {new_version}")
            self.query(f"PRAGMA application_id = {file_format.application_id}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            match getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF:
                case sqlite3.SQLITE_BUSY:
                    raise self._build_busy_error() from None
                case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB | sqlite3.SQLITE_ERROR:
                    remedy = "it is damaged and was left as it is: restore a backup, or move it away"
                case _:
                    remedy = "nothing was changed: check the disk's free space and the file's permissions"
            raise SpkdError(f"cannot use {self.description} ({error}); {remedy}", "store") from None

    @contextmanager
    def _transaction(self, mode: Literal["DEFERRED", "IMMEDIATE"]) -> Iterator[None]:
        with self._translate_errors():
            self._connection.execute(f"BEGIN {mode}")
            try:
                yield
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")


def _overwrite_with_zeros(file: BinaryIO) -> None:
    size = os.fstat(file.fileno()).st_size
    while remaining_size := size - file.tell():
        file.write(bytes(min(remaining_size, 1 << 20)))
    os.fsync(file.fileno())
