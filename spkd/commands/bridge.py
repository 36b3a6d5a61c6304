"""The bridges' commands. Each imports its own libraries only when it runs."""

import asyncio
import logging
import os
import re
import signal
import ssl
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, unquote, urlsplit

import click

from spkd.address import Address
from spkd.bridges.network import (
    LOOPBACK_HOST,
    MAX_PORT,
    TcpAddress,
    is_loopback,
    parse_tcp_address,
    validate_host_name,
)
from spkd.commands import options
from spkd.errors import SpkdError
from spkd.results import validate_name
from spkd.utils.descriptors import raise_descriptor_limit

if TYPE_CHECKING:
    from spkd.bridges.telephony.calls import CallConfig
    from spkd.bridges.telephony.control_api import ControlConfig

TIMEOUT_RANGE = click.FloatRange(0.1, 1800)
DEFAULT_MQTT_PORTS = {"mqtt": 1883, "mqtts": 8883}

tcp_address_option = partial(click.option, type=parse_tcp_address, metavar="HOST:PORT")
passive_option = partial(
    click.option,
    "--passive/--no-passive",
    help="By default, follow each call until it ends, past its verdict.",
)


@click.group(context_settings={"show_default": True})
def bridge() -> None:
    """Connect the daemon to a browser, MQTT, Wyoming or Asterisk. Each runs until it is interrupted."""


@bridge.command()
@click.option(
    "--broker", required=True, metavar="URL", help="mqtt://[USER@]HOST[:PORT], or mqtts://... for TLS."
)
@click.option("--password-file", type=options.FILE, help="Holds the password. Or set SPKD_MQTT_PASSWORD.")
@click.option("--ca-file", type=options.FILE, help="Trust this CA, instead of the system's.")
@click.option("--cert-file", type=options.FILE, help="A client certificate and its key, in one PEM file.")
@click.option("--stream", "streams", multiple=True, metavar="ID", help="Publish only these streams.")
@click.option(
    "--name", default="spkd", help="The topics' first level. Each bridge on a broker needs its own."
)
@click.option("--discovery-prefix", default="homeassistant", help="As set in Home Assistant.")
@click.option(
    "--last-speaker-seconds", type=click.IntRange(1), default=30, help="When the last-speaker sensor expires."
)
@options.address
def mqtt(
    broker: str,
    password_file: Path | None,
    ca_file: Path | None,
    cert_file: Path | None,
    streams: tuple[str, ...],
    name: str,
    discovery_prefix: str,
    last_speaker_seconds: int,
    address: Address,
) -> None:
    """Publish who is speaking to an MQTT broker, with Home Assistant discovery."""
    from spkd.bridges.mqtt.bridge import run_bridge
    from spkd.bridges.mqtt.broker import BrokerConfig, create_tls_context
    from spkd.bridges.mqtt.home_assistant import TopicLayout

    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise click.UsageError(f"--name takes letters, digits, '_' and '-', not {name!r}.")
    if not re.fullmatch(r"[^+#/\0]+(/[^+#/\0]+)*", discovery_prefix):
        raise click.UsageError(
            f"--discovery-prefix takes a topic without wildcards or empty levels, not {discovery_prefix!r}."
        )
    url, broker_address = _parse_broker_url(broker)
    if url.scheme == "mqtt" and (ca_file or cert_file):
        raise click.UsageError("--ca-file and --cert-file need --broker mqtts://HOST.")
    password = _read_secret(password_file, "SPKD_MQTT_PASSWORD")
    if password and not url.username:
        raise click.UsageError("A password needs a user name, as in --broker mqtt://USER@HOST.")
    broker_config = BrokerConfig(
        address=broker_address,
        username=url.username and unquote(url.username),
        password=password,
        tls_context=create_tls_context(ca_file, cert_file) if url.scheme == "mqtts" else None,
    )
    layout = TopicLayout(
        name=name, discovery_prefix=discovery_prefix, last_speaker_seconds=last_speaker_seconds
    )
    run_until_signal(run_bridge(address, broker_config, layout, streams))


@bridge.command()
@tcp_address_option("--listen", help="Where Home Assistant connects.", default="127.0.0.1:10301")
@tcp_address_option("--upstream", help="The speech-to-text server.", required=True)
@click.option("--stream", default="wyoming", metavar="ID", help="The stream that carries every command.")
@options.claim
@click.option("--block", is_flag=True, help="Empty the transcript unless its speaker is accepted.")
@click.option("--prefix", is_flag=True, help="Start the transcript with [NAME], for a language model.")
@options.address
def wyoming(
    listen: TcpAddress,
    upstream: TcpAddress,
    stream: str,
    claim: str | None,
    block: bool,
    prefix: bool,
    address: Address,
) -> None:
    """Name the speaker of each voice command, in front of a Wyoming speech-to-text server."""
    from spkd.bridges.wyoming.bridge import run_bridge
    from spkd.bridges.wyoming.proxy import ProxyConfig

    validate_name(stream, "stream")
    if listen == upstream:
        raise click.UsageError(f"--listen and --upstream are both {listen}; they must differ.")
    config = ProxyConfig(
        listen=listen, upstream=upstream, stream=stream, claim=claim, block=block, prefix=prefix
    )
    run_until_signal(run_bridge(address, config))


def _add_telephony_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes the command a `control_config` and a `call_config`. It must have --listen and --passive."""

    @tcp_address_option("--control", help="The HTTP API. [default: loopback, on the port after --listen's]")
    @click.option("--token-file", type=options.FILE, help="Holds the token. Or set SPKD_CONTROL_TOKEN.")
    @click.option("--identify", is_flag=True, help="Identify calls without a claim among everyone enrolled.")
    @click.option(
        "--watchlist", metavar="TAG", help="Search each call among this tag's speakers, by default."
    )
    @click.option(
        "--timeout",
        type=TIMEOUT_RANGE,
        default=15,
        help="Seconds until an undecided call returns to the PBX.",
    )
    @click.option("--enroll-timeout", type=TIMEOUT_RANGE, default=60, help="The same for an enrollment.")
    @wraps(command)
    def call_with_configs(
        listen: TcpAddress,
        control: TcpAddress | None,
        token_file: Path | None,
        identify: bool,
        passive: bool,
        watchlist: str | None,
        timeout: float,
        enroll_timeout: float,
        **arguments: Any,
    ) -> None:
        from spkd.bridges.telephony.calls import CallConfig
        from spkd.bridges.telephony.control_api import ControlConfig

        control_config = ControlConfig(
            address=control or TcpAddress(host=LOOPBACK_HOST, port=listen.port % MAX_PORT + 1),
            token=_read_secret(token_file, "SPKD_CONTROL_TOKEN"),
        )
        call_config = CallConfig(
            identify=identify,
            passive=passive,
            watchlist=None if watchlist is None else validate_name(watchlist, "tag"),
            timeout_seconds=timeout,
            enroll_timeout_seconds=enroll_timeout,
        )
        command(listen=listen, control_config=control_config, call_config=call_config, **arguments)

    return call_with_configs


@bridge.command()
@tcp_address_option("--listen", help="Where the telephony service connects.", default="127.0.0.1:9094")
@click.option("--cert-file", type=options.FILE, help="Serve TLS with this PEM certificate chain.")
@click.option("--key-file", type=options.FILE, help="Its key, unless --cert-file holds that too.")
@click.option(
    "--public-url", metavar="URL", help="wss://HOST[/PATH], where callers reach the bridge or its proxy."
)
@click.option(
    "--twilio-auth-token-file",
    type=options.FILE,
    help="Checks Twilio's signature. Or set SPKD_TWILIO_AUTH_TOKEN.",
)
@passive_option(default=True)
@_add_telephony_options
@options.address
def websocket(
    listen: TcpAddress,
    cert_file: Path | None,
    key_file: Path | None,
    public_url: str | None,
    twilio_auth_token_file: Path | None,
    control_config: ControlConfig,
    call_config: CallConfig,
    address: Address,
) -> None:
    """Verify and enroll the callers of Twilio, Asterisk, FreeSWITCH or jambonz."""
    from spkd.bridges.websocket.bridge import ListenerConfig, run_bridge
    from spkd.bridges.websocket.twilio import TwilioSignatureValidator, parse_public_url

    twilio_url = None if public_url is None else parse_public_url(public_url)
    twilio_token = _read_secret(twilio_auth_token_file, "SPKD_TWILIO_AUTH_TOKEN")
    if not (control_config.token or twilio_token):
        raise click.UsageError("Calls must authenticate: give --token-file or --twilio-auth-token-file.")
    if twilio_token and not twilio_url:
        raise click.UsageError("Twilio's auth token needs --public-url, which its signature covers.")
    if not (cert_file or twilio_url or is_loopback(listen.host)):
        raise click.UsageError(
            f"--listen {listen} is not on loopback: give --cert-file, or the --public-url of a TLS proxy."
        )
    config = ListenerConfig(
        address=listen,
        tls_context=_load_server_certificate(cert_file, key_file),
        token=control_config.token,
        twilio_validator=TwilioSignatureValidator(twilio_token, twilio_url)
        if twilio_token and twilio_url
        else None,
    )
    run_until_signal(run_bridge(address, config, control_config, call_config))


@bridge.command()
@tcp_address_option("--listen", help="Where Asterisk's AudioSocket() connects.", default="127.0.0.1:9092")
@passive_option(default=False)
@_add_telephony_options
@options.address
def audiosocket(
    listen: TcpAddress, control_config: ControlConfig, call_config: CallConfig, address: Address
) -> None:
    """Verify and enroll Asterisk's callers."""
    from spkd.bridges.audiosocket.bridge import run_bridge

    run_until_signal(run_bridge(address, listen, control_config, call_config))


@bridge.command()
@tcp_address_option("--listen", help="Where browsers connect.", default="127.0.0.1:8470")
@click.option(
    "--token-file",
    type=options.FILE,
    help="Holds the access token. Or set SPKD_WEB_TOKEN. [default: new at each start]",
)
@click.option("--cert-file", type=options.FILE, help="Serve HTTPS with this PEM certificate.")
@click.option("--key-file", type=options.FILE, help="Its key, unless --cert-file holds that too.")
@click.option(
    "--allow-host", "allowed_hosts", multiple=True, metavar="NAME", help="Another DNS name that browsers use."
)
@options.address
def web(
    listen: TcpAddress,
    token_file: Path | None,
    cert_file: Path | None,
    key_file: Path | None,
    allowed_hosts: tuple[str, ...],
    address: Address,
) -> None:
    """Serve the browser console, and print its address."""
    from spkd.bridges.web.bridge import ConsoleConfig, generate_token, run_bridge

    config = ConsoleConfig(
        listen=listen,
        token=_read_secret(token_file, "SPKD_WEB_TOKEN") or generate_token(),
        allowed_hosts=allowed_hosts,
        tls_context=_load_server_certificate(cert_file, key_file),
    )
    run_until_signal(run_bridge(address, config, print_console_url))


def print_console_url(url: str) -> None:
    click.echo(f"Open the console at {url}")


def _load_server_certificate(cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext | None:
    if cert_file is None:
        if key_file:
            raise click.UsageError("--key-file needs --cert-file.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise SpkdError(
            f"cannot load --cert-file {cert_file} with the key in {key_file or cert_file} "
            f"({error.strerror}); give a PEM certificate chain and its unencrypted key"
        ) from None
    return context


def _parse_broker_url(text: str) -> tuple[SplitResult, TcpAddress]:
    """Errors do not repeat `text`, which may contain a password."""
    with suppress(ValueError, KeyError):
        url = urlsplit(text)
        if url.password is not None:
            raise click.UsageError(
                "--broker must not contain a password, which every local user could read; "
                "give --password-file or set SPKD_MQTT_PASSWORD."
            )
        default_port = DEFAULT_MQTT_PORTS[url.scheme]
        if url.hostname:
            return url, TcpAddress(host=validate_host_name(url.hostname), port=url.port or default_port)
    raise click.UsageError("--broker takes mqtt://[USER@]HOST[:PORT], or mqtts://... for TLS.")


def _read_secret(path: Path | None, environment_variable: str) -> str | None:
    """No option takes a secret itself, because every local user can read a command line."""
    if path is None:
        return os.environ.get(environment_variable) or None
    with suppress(UnicodeDecodeError):
        if (secret := path.read_text("utf-8-sig").strip()) and "\n" not in secret:
            return secret
    raise SpkdError(f"{path} is not one line of UTF-8 text; put only the secret in it, on one line")


def run_until_signal(coroutine: Coroutine[None, None, None]) -> None:
    async def run_task() -> None:
        task = asyncio.create_task(coroutine)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    raise_descriptor_limit()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    asyncio.run(run_task())
