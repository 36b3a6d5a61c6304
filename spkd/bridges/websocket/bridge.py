"""Serves authenticated WebSocket connections and the control API."""

import logging
import ssl
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from spkd.bridges.http_server import has_basic_password, has_bearer_token, serve_http
from spkd.bridges.network import TcpAddress
from spkd.bridges.stall_monitor import StallMonitor
from spkd.bridges.telephony.calls import CallConfig
from spkd.bridges.telephony.control_api import ControlConfig
from spkd.bridges.telephony.service import open_call_registry
from spkd.bridges.websocket.binary_audio import BinaryAudioConnection
from spkd.bridges.websocket.connection import WebSocketConnection
from spkd.bridges.websocket.read_throttle import ReadThrottle
from spkd.bridges.websocket.twilio import TWILIO_PATH, TwilioConnection, TwilioSignatureValidator
from spkd.client import Address
from spkd.results import validate_name

log = logging.getLogger(__name__)

BINARY_AUDIO_PATH = "/audio"


@dataclass(frozen=True, kw_only=True)
class ListenerConfig:
    address: TcpAddress
    tls_context: ssl.SSLContext | None
    token: str | None = field(repr=False)
    twilio_validator: TwilioSignatureValidator | None


async def run_bridge(
    address: Address, config: ListenerConfig, control_config: ControlConfig, call_config: CallConfig
) -> None:
    parse_call_id = partial(validate_name, kind="stream")
    async with open_call_registry(address, control_config, call_config, parse_call_id) as calls:
        stall_monitor, read_throttle = StallMonitor(), ReadThrottle()

        async def serve_connection(
            connection_type: type[WebSocketConnection], request: web.Request
        ) -> web.StreamResponse:
            _authorize_request(request, config)
            start_time = stall_monitor.get_earliest_arrival_time()
            return await connection_type(calls, request, start_time, read_throttle).serve()

        application = web.Application()
        application.router.add_get(TWILIO_PATH, partial(serve_connection, TwilioConnection))
        application.router.add_get(BINARY_AUDIO_PATH, partial(serve_connection, BinaryAudioConnection))
        async with serve_http(application, config.address, config.tls_context):
            log.info(
                "listening for calls on %s://%s, and for requests on http://%s",
                "wss" if config.tls_context else "ws",
                config.address,
                control_config.address,
            )
            await calls.run()


def _authorize_request(request: web.Request, config: ListenerConfig) -> None:
    if config.token and (
        has_bearer_token(request, config.token) or has_basic_password(request, config.token)
    ):
        return
    if request.path != TWILIO_PATH:
        message = "send the token of --token-file, as a Bearer token or a Basic password"
    elif config.twilio_validator is None:
        message = "the bridge was started without --twilio-auth-token-file"
    elif config.twilio_validator.is_valid(request.headers.get("X-Twilio-Signature", "")):
        return
    else:
        message = f"X-Twilio-Signature does not match the auth token and {config.twilio_validator.url}"
    log.warning("refusing %s on %s: %s", request.remote, request.path, message)
    raise web.HTTPUnauthorized(text=f"error: {message}", headers={"WWW-Authenticate": 'Basic realm="spkd"'})
