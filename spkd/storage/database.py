"""What the speaker store needs from a database. `sqlite.py` and `postgres.py` implement it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Self

from spkd.errors import SpkdError


class StoreUnavailableError(SpkdError):
    """The server cannot be reached, which may end without anyone's action."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "store")


class Database(ABC):
    """One connection, which belongs to one thread. Any number of them may share a database.

    Statements use `?` placeholders and the SQL that both dialects accept. Every failure is a SpkdError.
    """

    CONCATENATION_SQL: ClassVar[str]
    """Two aggregates over the same rows: `speaker` joined by slashes, and the bytes of `data` joined."""

    description: str
    """For messages. It holds no password."""
    path: Path | None = None
    """The database's file, if it is one."""
    local_path: Path | None
    """This host's files for the database, such as its history, are named after it. None if in memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def query(self, statement: str, *parameters: object) -> list[Any]:
        """Executes any statement. Returns its rows, which unpack like tuples."""

    def query_value(self, statement: str, *parameters: object) -> Any:
        """The first column of the first row, or None."""
        return next((row[0] for row in self.query(statement, *parameters)), None)

    @abstractmethod
    def read_transaction(self) -> AbstractContextManager[None]:
        """Every query in it reads the same snapshot."""

    @abstractmethod
    def write_transaction(self) -> AbstractContextManager[None]:
        """Excludes all other writers from its start to its commit."""

    @abstractmethod
    def purge_deleted_rows(self) -> bool:
        """Called after an erasure's commit. Returns False if a reader keeps the rows on disk."""

    @abstractmethod
    def is_replaced(self) -> bool:
        """Whether the location now refers to another database, so that it must be opened again."""

    @abstractmethod
    def check_structure(self) -> None:
        """Raises if the database's own structures are corrupt. It may read everything."""

    def _build_busy_error(self) -> SpkdError:
        return SpkdError(f"{self.description} is locked by another program; try again", "busy")

    def _check_format_version(self, version: int, supported_version: int) -> None:
        if version > supported_version:
            raise SpkdError(
                f"{self.description} is from a newer release (format {version}); upgrade spkd", "store"
            )
