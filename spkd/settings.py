"""The configuration file's schema, which holds every default, and its validation."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, inspect
from msgspec.structs import replace

from spkd import paths
from spkd.errors import SpkdError
from spkd.results import validate_name

MIN_FALSE_ACCEPT_RATE, MAX_FALSE_ACCEPT_RATE = 1e-6, 0.2
MAX_WORKER_COUNT = 256

type FalseAcceptRate = Annotated[float, Meta(ge=MIN_FALSE_ACCEPT_RATE, le=MAX_FALSE_ACCEPT_RATE)]
type Count = Annotated[int, Meta(ge=1, le=2**40)]
type NeuralSetting = bool | str
"""False for no neural check, True for the default model, or the path of an ONNX file."""


class MicrophoneSettings(Struct, frozen=True):
    device: str | Annotated[int, Meta(ge=0, le=9999)] | None = None  # part of a name; None is the default
    claim: str | None = None


class LimitSettings(Struct, frozen=True):
    message_bytes: Annotated[int, Meta(ge=4096, le=1 << 30)] = 16 << 20
    streams: Count = 20_000
    streams_per_sender: Count = 10_000
    queued_seconds: Annotated[float, Meta(ge=1, le=86_400)] = 600.0  # per stream
    queued_bytes: Count = 1 << 30  # over all streams


class AccessSettings(Struct, frozen=True):
    """Who may connect. Keys are files from `spkd keygen`."""

    group: bool = False  # whether the daemon's Unix group may use the ipc sockets
    operator_group: str = "spkd-operators"  # those of them who may read the history and stored audio
    secret_key: str | None = None
    clients: list[str] = []
    operators: list[str] = []  # clients that may also manage speakers and read the history

    def resolve_paths(self, base_directory: Path) -> AccessSettings:
        def resolve_path(path: str) -> str:
            return path if path.startswith("~") else str(base_directory / path)

        return replace(
            self,
            secret_key=self.secret_key and resolve_path(self.secret_key),
            clients=[*map(resolve_path, self.clients)],
            operators=[*map(resolve_path, self.operators)],
        )


class HistorySettings(Struct, frozen=True):
    days: Annotated[float, Meta(ge=0, le=36_500)] = 0.0  # 0 records nothing
    audio: bool = False


class DecisionConfig(Struct, frozen=True):
    """The settings that decisions depend on."""

    false_accept_rate: FalseAcceptRate = 0.01
    false_alarm_rate: FalseAcceptRate = 0.01  # of a watch list, for each stream
    lapse_seconds: Annotated[float, Meta(ge=0.5, le=3600)] = 10.0


class Settings(DecisionConfig, frozen=True):
    store: str | None = None  # a file or a PostgreSQL URL; see `load_store_location`
    requests: str | None = None
    events: str | None = None
    metrics: str | None = None  # HOST:PORT
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKER_COUNT)] = 1
    neural: NeuralSetting = False
    neural_threads: Annotated[int, Meta(ge=1, le=256)] = 1
    score_every_segment: bool = False
    microphones: dict[str, MicrophoneSettings] = {}
    limits: LimitSettings = LimitSettings()
    access: AccessSettings = AccessSettings()
    history: HistorySettings = HistorySettings()

    @property
    def request_endpoint(self) -> str:
        return self.requests or paths.get_default_endpoint("requests")

    @property
    def event_endpoint(self) -> str:
        return self.events or paths.get_default_endpoint("events")


def load_settings(explicit_path: Path | None = None) -> Settings:
    """Without `explicit_path`, reads the default file if it exists."""
    path = explicit_path or paths.get_config_path()
    try:
        settings: Settings = _convert_value(tomllib.loads(path.read_text("utf-8-sig")), Settings, "")
        for stream_name, microphone in settings.microphones.items():
            validate_name(stream_name, "stream")
            if microphone.claim is not None:
                validate_name(microphone.claim, "speaker")
    except FileNotFoundError:
        if explicit_path:
            raise
        return Settings()
    except UnicodeDecodeError:
        raise SpkdError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SpkdError(f'{path} is not valid TOML: {error}; write lines such as key = "text"') from None
    except SpkdError as error:
        raise SpkdError(f"{path}: {error}") from None
    if isinstance(settings.neural, str) and settings.neural:
        settings = replace(settings, neural=str(path.parent / Path(settings.neural).expanduser()))
    return replace(settings, access=settings.access.resolve_paths(path.parent))


def load_store_location(explicit_path: Path | None = None) -> Path | paths.PostgresUrl:
    """$SPKD_STORE, or else `store` in the file that `load_settings` reads, or else the default."""
    if store := os.environ.get("SPKD_STORE"):
        return paths.parse_store_location(store)
    if (store := load_settings(explicit_path).store) is None:
        return paths.get_store_path()
    return paths.parse_store_location(store, (explicit_path or paths.get_config_path()).parent)


def pin_store_location(explicit_path: Path | None) -> None:
    """Makes this process and its children keep the present store, whatever happens to the settings file."""
    location = load_store_location(explicit_path)
    os.environ["SPKD_STORE"] = location.text if isinstance(location, paths.PostgresUrl) else str(location)


def _convert_value(value: object, annotation: Any, key: str) -> Any:
    """Recurses key by key, since msgspec's own errors omit a table's name and the allowed values."""
    prefix = key and f"{key}."
    type_info = inspect.type_info(annotation)
    match type_info, value:
        case inspect.StructType(), dict(table):
            field_types = {field.name: field.type for field in msgspec.structs.fields(annotation)}
            if unknown_keys := [name for name in table if name not in field_types]:
                raise SpkdError(
                    f"unknown key {prefix + unknown_keys[0]!r}; the keys there are {', '.join(field_types)}"
                )
            return annotation(
                **{name: _convert_value(table[name], field_types[name], prefix + name) for name in table}
            )
        case inspect.DictType(value_type=inspect.StructType(cls=entry_type)), dict(table):
            return {name: _convert_value(table[name], entry_type, prefix + name) for name in table}
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        shown_value = (
            f"of type {type(value).__name__}" if "://" in repr(value) else f"{value!r:.80}"
        )  # passwords
        raise SpkdError(f"{key} cannot be {shown_value}; give {_describe_type(type_info, key)}") from None


def _describe_type(type_info: inspect.Type, key: str) -> str:
    match type_info:
        case inspect.UnionType(types=members):
            return " or ".join(
                _describe_type(member, key) for member in members if not isinstance(member, inspect.NoneType)
            )
        case inspect.IntType(ge=minimum, le=maximum):
            return f"a whole number from {minimum} to {maximum}"
        case inspect.FloatType(ge=minimum, le=maximum):
            return f"a number from {minimum:g} to {maximum:g}"
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text in quotes"
        case inspect.ListType():
            return 'a list of files, such as ["hall.key"]'
        case inspect.DictType():
            return f"tables headed [{key}.NAME]"
    return f"a table headed [{key}]"
