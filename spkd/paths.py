"""The locations of state, configuration and sockets. SPKD_HOME, where set, holds all of them."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import platformdirs

from spkd.errors import SpkdError

BUNDLED_DIRECTORY = Path(__file__).parent / "data"

type SocketName = Literal["requests", "events"]

# libpq splits a URL with an unescaped "@" or "/" in its password elsewhere, and quotes the parts in errors.
_POSTGRES_URL_PATTERN = (
    r"postgres(ql)?://([^@/?]*@)?((\[[^]@]*\]|[^@/?:,[]*)(:\d*)?(,|(?=[/?]|$)))+([/?][^@]*)?"
)
_NOT_A_FILE_PATTERN = r"(?i)^\s*[a-z][\w+]*:/|password=|^:memory:$"


@dataclass(frozen=True)
class PostgresUrl:
    text: str = field(repr=False)  # it may hold a password

    @staticmethod
    def build_syntax_error() -> SpkdError:
        return SpkdError(
            "store is neither a file nor a valid URL, and is not shown because it may hold a password; "
            "give postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded"
        )


def parse_store_location(value: str, base_directory: Path = Path()) -> Path | PostgresUrl:
    """value: a file, relative to `base_directory`, or a PostgreSQL URL."""
    if re.fullmatch(_POSTGRES_URL_PATTERN, value):
        return PostgresUrl(value)
    if not value or re.search(_NOT_A_FILE_PATTERN, value):
        raise PostgresUrl.build_syntax_error()
    return (base_directory / Path(value).expanduser()).absolute()


def _get_home_directory() -> Path | None:
    return Path(home).expanduser().absolute() if (home := os.environ.get("SPKD_HOME")) else None


def get_state_directory() -> Path:
    # Not systemd's STATE_DIRECTORY: a user unit and a shell must agree on one directory.
    return _get_home_directory() or platformdirs.user_state_path("spkd")


def get_socket_directory() -> Path:
    if home := _get_home_directory():
        return home
    runtime_directory = os.environ.get("XDG_RUNTIME_DIR")
    return Path(runtime_directory, "spkd") if runtime_directory else get_state_directory()


def get_config_path() -> Path:
    return (_get_home_directory() or platformdirs.user_config_path("spkd")) / "spkd.toml"


def get_store_path() -> Path:
    """The default of the `store` setting."""
    return get_state_directory() / "speakers.db"


def get_default_endpoint(socket_name: SocketName) -> str:
    return f"ipc://{get_socket_directory() / socket_name}.sock"
