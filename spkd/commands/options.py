"""Options that several commands share."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from spkd import settings
from spkd.address import Address
from spkd.errors import SpkdError

FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


class _OutputPath(click.Path):
    """Is validated before the computation that writes it, which may be long."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(value)
        if not path.parent.is_dir():
            self.fail(f"There is no directory {path.parent}.", param, ctx)
        if self._suffixes and path.suffix.lower() not in self._suffixes:
            self.fail(f"The name must end in one of {', '.join(self._suffixes)}.", param, ctx)
        return super().convert(value, param, ctx)


NEW_FILE, NEW_IMAGE = _OutputPath(), _OutputPath(".png", ".svg", ".pdf", ".jpg")

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
channel = click.option(
    "--channel", type=click.IntRange(1), metavar="N", help="Use only this channel, counted from 1."
)
claim = click.option("--claim", metavar="NAME", help="Verify this speaker, instead of identifying among all.")
microphone = click.option(
    "--mic",
    is_flag=False,
    flag_value="",
    metavar="[DEVICE]",
    help="Listen to a microphone; see `spkd devices`.",
)
neural = click.option(
    "--neural",
    is_flag=False,
    flag_value="",
    metavar="[MODEL.onnx]",
    callback=lambda _context, _option, value: value is not None and (value or True),
    help="Let a neural model give the verdicts: the default one, which is downloaded once, or yours.",
)
requests = click.option(
    "--requests", metavar="ENDPOINT", envvar="SPKD_REQUESTS", help="The daemon's request socket."
)
events = click.option("--events", metavar="ENDPOINT", envvar="SPKD_EVENTS", help="The daemon's event socket.")


def build_false_accept_rate_option[Command: Callable[..., Any]](
    default: Callable[[], float] | None,
) -> Callable[[Command], Command]:
    return click.option(
        "--false-accept-rate",
        type=click.FloatRange(settings.MIN_FALSE_ACCEPT_RATE, settings.MAX_FALSE_ACCEPT_RATE),
        default=default,
        metavar="FRACTION",
        help="The fraction of impostors that may be accepted. "
        f"[default: as in spkd.toml, or {settings.DecisionConfig().false_accept_rate:g}]",
    )


def false_accept_rate[Command: Callable[..., Any]](command: Command) -> Command:
    return build_false_accept_rate_option(lambda: settings.load_settings().false_accept_rate)(command)


def address(command: Callable[..., Any]) -> Callable[..., Any]:
    """Passes the command an `address`, built from the endpoint and key options."""

    @requests
    @events
    @click.option(
        "--server-key", type=FILE, envvar="SPKD_SERVER_KEY", help="For TCP: the daemon's public key."
    )
    @click.option("--client-key", type=FILE, envvar="SPKD_CLIENT_KEY", help="For TCP: your secret key.")
    @wraps(command)
    def call_with_address(**arguments: Any) -> Any:
        fields = {name: arguments.pop(name) for name in ("requests", "events", "server_key", "client_key")}
        return command(address=Address(**fields), **arguments)

    return call_with_address


def build_local_only_error(feature: str, endpoint: str) -> SpkdError:
    return SpkdError(
        f"{feature} works only on the local store, not on that of the daemon at {endpoint}; unset "
        "SPKD_REQUESTS and --requests, and for a daemon's store run it as that user with its SPKD_HOME"
    )


def check_no_daemon_selected(feature: str) -> None:
    """Other commands would use that daemon's store, so using the local one would mislead."""
    if endpoint := os.environ.get("SPKD_REQUESTS"):
        raise build_local_only_error(feature, endpoint)


searched_tag = click.option("--tag", metavar="TAG", help="Identify only among the speakers with this tag.")
watchlist = click.option(
    "--watchlist", metavar="TAG", help="Raise an alert if a speaker with this tag matches."
)
