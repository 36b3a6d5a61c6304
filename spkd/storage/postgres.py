"""A speaker store in PostgreSQL, which several hosts can share. Its tables are in the schema `spkd`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from spkd import paths
from spkd.errors import SpkdError
from spkd.paths import PostgresUrl
from spkd.storage import postgres_schema
from spkd.storage.database import Database, StoreUnavailableError

STATEMENT_TIMEOUT_SECONDS = 8.0
REPLY_MARGIN_SECONDS = 2.0
"""The client waits this much longer than the server's own timeout, which a frozen server cannot enforce."""
IDLE_TIMEOUT_SECONDS = 20.0
"""Within a transaction. After it, the server releases the write lock of a frozen client."""

_DEFAULT_PARAMETERS = {  # libpq's; the URL overrides them
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,  # ms
    "target_session_attrs": "read-write",  # a standby may lag, and still hold a forgotten speaker
    "fallback_application_name": "spkd",
}


class _ReplyTimeoutError(psycopg.OperationalError):
    pass


class _DeadlineConnection(psycopg.Connection[Any]):
    """The kernel of a frozen server still acknowledges keepalives, so each reply has a timeout too."""

    reply_timeout_seconds: float

    def wait[Result](self, gen: PQGen[Result], interval: float = 0.1, timeout: float | None = None) -> Result:
        try:
            return super().wait(gen, interval, self.reply_timeout_seconds)
        except errors._WaitTimeout:
            self.close()
            raise _ReplyTimeoutError(f"no reply within {self.reply_timeout_seconds:g} s") from None


class PostgresDatabase(Database):
    """After a lost connection, the next statement outside a transaction connects again."""

    CONCATENATION_SQL = "string_agg(speaker, '/'), string_agg(data, '')"

    def __init__(self, url: PostgresUrl, busy_timeout_seconds: float) -> None:
        try:
            parameters = conninfo_to_dict(url.text)
        except psycopg.Error, UnicodeError:  # the message may quote the password
            raise url.build_syntax_error() from None
        self.description = "the PostgreSQL store " + " ".join(
            f"{key}={parameters[key]}" for key in ("host", "port", "dbname", "user") if key in parameters
        )
        self._parameters: dict[str, Any] = _DEFAULT_PARAMETERS | parameters | {"client_encoding": "UTF8"}
        self._busy_timeout_seconds, self._is_in_transaction = busy_timeout_seconds, False
        with self._translate_errors():
            self._connect()

    def close(self) -> None:
        self._connection.close()

    def query(self, statement: str, *parameters: object) -> list[Any]:
        with self._translate_errors():
            try:
                return self._execute(statement, *parameters)
            except psycopg.Error as error:
                # Outside a transaction there are only reads and BEGIN, which are safe to repeat.
                if (
                    self._is_in_transaction
                    or not self._connection.closed
                    or isinstance(error, _ReplyTimeoutError)
                ):
                    raise
            self._connect()
            return self._execute(statement, *parameters)

    def read_transaction(self) -> AbstractContextManager[None]:
        return self._transaction("REPEATABLE READ READ ONLY")

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        # At this level, each statement after the lock sees what its previous holder committed.
        with self._transaction("READ COMMITTED"):
            with self._extend_timeout(self._busy_timeout_seconds):
                self.query(f"SELECT pg_advisory_xact_lock({postgres_schema.WRITE_LOCK_KEY})")
            yield

    def purge_deleted_rows(self) -> bool:
        """Deleted rows stay on the server's disk until it reuses their space. No client can change that."""
        return True

    def is_replaced(self) -> bool:
        return False

    def check_structure(self) -> None:
        """The server verifies each page that it reads."""

    def _connect(self) -> None:
        self._connection = _DeadlineConnection.connect(autocommit=True, **self._parameters)
        self._connection.reply_timeout_seconds = STATEMENT_TIMEOUT_SECONDS + REPLY_MARGIN_SECONDS
        try:
            self._connection.execute(
                "SET search_path = spkd; SET jit = off;"
                f"SET statement_timeout = {_convert_to_ms(STATEMENT_TIMEOUT_SECONDS)};"
                f"SET lock_timeout = {_convert_to_ms(self._busy_timeout_seconds)};"
                f"SET idle_in_transaction_session_timeout = {_convert_to_ms(IDLE_TIMEOUT_SECONDS)}"
            )
            if not self._has_tables():
                with self.write_transaction():
                    if not self._has_tables():  # another host may have been first
                        postgres_schema.create_tables(self)
            ((version, store_id),) = self._execute("SELECT format, id FROM store")
            self._check_format_version(version, postgres_schema.FORMAT_VERSION)
        except BaseException:
            self.close()
            raise
        self.local_path = paths.get_state_directory() / f"postgres-{store_id:014x}.db"

    def _has_tables(self) -> bool:
        return bool(
            self._execute("SELECT 1 FROM pg_tables WHERE schemaname = 'spkd' AND tablename = 'store'")
        )

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        cursor = self._connection.execute(statement.replace("?", "%s"), parameters, binary=True)
        return cursor.fetchall() if cursor.description else []

    @contextmanager
    def _extend_timeout(self, extra_seconds: float) -> Iterator[None]:
        """Within a transaction."""
        self.query(
            f"SET LOCAL statement_timeout = {_convert_to_ms(STATEMENT_TIMEOUT_SECONDS + extra_seconds)}"
        )
        self._connection.reply_timeout_seconds += extra_seconds
        try:
            yield
        finally:
            self._connection.reply_timeout_seconds -= extra_seconds
        self.query(f"SET LOCAL statement_timeout = {_convert_to_ms(STATEMENT_TIMEOUT_SECONDS)}")

    @contextmanager
    def _transaction(self, isolation_level: str) -> Iterator[None]:
        self.query(f"BEGIN ISOLATION LEVEL {isolation_level}")
        self._is_in_transaction = True
        try:
            yield
            self.query("COMMIT")
        except BaseException:
            with suppress(psycopg.Error):  # the server rolls back for a lost connection
                self._execute("ROLLBACK")
            raise
        finally:
            self._is_in_transaction = False

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.LockNotAvailable, errors.DeadlockDetected:
            raise self._build_busy_error() from None
        except psycopg.Error as error:
            # Only the first line: the detail after it may quote a row.
            message = f"cannot use {self.description} ({str(error).partition('\n')[0]})"
            if isinstance(error, psycopg.OperationalError):
                raise StoreUnavailableError(f"{message}; check the server and the `store` setting") from None
            raise SpkdError(f"{message}; nothing was changed", "store") from None


def _convert_to_ms(seconds: float) -> int:
    return max(1, round(seconds * 1000))  # to PostgreSQL, 0 means no timeout
