"""The HTTP API through which a PBX registers requests and reads results. It suits Asterisk's CURL()."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from spkd.bridges.http_server import has_bearer_token, serve_http
from spkd.bridges.network import TcpAddress, is_loopback
from spkd.bridges.telephony.calls import CallRegistry, CallRequest, CallResult
from spkd.enrollment_rules import ExistingPolicy
from spkd.errors import SpkdError
from spkd.results import validate_name

MAX_BODY_BYTES = 4096
_HTTP_STATUS_BY_ERROR = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_call": 404,
    "conflict": 409,
}

type CallIdParser = Callable[[str], str]
"""Returns the canonical form of a transport's call id, or raises ValueError or SpkdError."""


@dataclass(frozen=True, kw_only=True)
class ControlConfig:
    address: TcpAddress
    token: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.address.host):
            raise SpkdError(
                f"--control {self.address} is not on loopback, so it needs a token; give --token-file"
            )


class _RequestForm(msgspec.Struct, forbid_unknown_fields=True):
    speaker: str
    existing: ExistingPolicy = "refuse"
    force: bool = False
    passive: bool | None = None
    watchlist: str | None = None


def serve_control_api(
    calls: CallRegistry, config: ControlConfig, parse_call_id: CallIdParser
) -> AbstractAsyncContextManager[int]:
    return serve_http(_create_application(calls, config.token, parse_call_id), config.address)


def _create_application(
    calls: CallRegistry, token: str | None, parse_call_id: CallIdParser
) -> web.Application:
    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _authorize_request(request, token)
            return await handler(request)
        except SpkdError as error:
            return web.Response(status=_HTTP_STATUS_BY_ERROR[error.code], text=f"error: {error}")
        except ValueError as error:
            return web.Response(status=400, text=f"error: {error}")

    async def post_claim(request: web.Request) -> web.Response:
        form = await _read_form(request)
        calls.register_request(
            parse_call_id(request.match_info["call_id"]),
            CallRequest(claim=form.speaker),
            form.passive,
            form.watchlist,
        )
        return web.Response(text="ok")

    async def post_enrollment(request: web.Request) -> web.Response:
        form = await _read_form(request)
        if form.watchlist is not None:
            raise SpkdError("watchlist applies to a claim, not to an enrollment", "bad_request")
        if token is None and form.existing != "refuse":
            # Every local account can connect to loopback.
            raise SpkdError(
                f"existing={form.existing} needs a token; start the bridge with --token-file", "forbidden"
            )
        calls.register_request(
            parse_call_id(request.match_info["call_id"]),
            CallRequest(enroll=form.speaker, existing=form.existing, force=form.force),
            form.passive,
        )
        return web.Response(text="ok")

    async def get_result(request: web.Request) -> web.Response:
        result = await calls.get_result(parse_call_id(request.match_info["call_id"]))
        if (field_name := request.match_info.get("field")) == "alerts":
            return web.Response(text=",".join(alert.speaker for alert in result.alerts))
        if field_name:
            return web.Response(text="" if (value := getattr(result, field_name)) is None else str(value))
        return web.json_response(body=msgspec.json.encode(result))

    application = web.Application(middlewares=[handle_request], client_max_size=MAX_BODY_BYTES)
    field_pattern = "|".join(CallResult.__struct_fields__)
    application.router.add_post("/calls/{call_id}/claim", post_claim)
    application.router.add_post("/calls/{call_id}/enroll", post_enrollment)
    application.router.add_get("/calls/{call_id}", get_result)
    application.router.add_get(f"/calls/{{call_id}}/{{field:{field_pattern}}}", get_result)
    return application


async def _read_form(request: web.Request) -> _RequestForm:
    """Ignores the content type, which Asterisk may omit. A "+" is literal, as it starts a phone number."""
    body = (await request.read()).decode().replace("+", "%2B")
    fields = dict(parse_qsl(body, keep_blank_values=True, errors="strict"))
    form = msgspec.convert(fields, _RequestForm, strict=False)
    form.speaker = validate_name(form.speaker, "speaker")
    if form.watchlist is not None:
        form.watchlist = validate_name(form.watchlist, "tag")
    return form


def _authorize_request(request: web.Request, token: str | None) -> None:
    if token is None:
        # A web page can make a local browser call loopback, directly or by DNS rebinding.
        if "Origin" in request.headers or not is_loopback(request.url.host or ""):
            raise SpkdError(
                "without a token, a request needs a loopback Host header and no Origin", "forbidden"
            )
    elif not has_bearer_token(request, token):
        raise SpkdError("send the header 'Authorization: Bearer TOKEN'", "unauthorized")
