"""The WebSocket bridge, and the passive calls that both telephony bridges share."""

import asyncio
import os
import signal
import ssl
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from uuid import uuid4

import aiohttp
import pytest
from aiohttp.test_utils import RawTestServer
from click import UsageError
from twilio.request_validator import RequestValidator

from spkd.bridges.websocket import connection
from spkd.bridges.websocket.read_throttle import ReadThrottle
from spkd.bridges.websocket.twilio import TwilioConnection, TwilioSignatureValidator, parse_public_url
from spkd.commands.bridge import websocket as websocket_command
from spkd.errors import SpkdError

from helpers import websocket_peers as peers
from helpers.daemon import IMPOSTOR_PCM, get_stream_status
from helpers.processes import wait_until
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP
from helpers.telephony import ControlClient
from helpers.websocket_peers import CallScript, encode_frames, start_call

SECRETS = {"SPKD_CONTROL_TOKEN": peers.TOKEN, "SPKD_TWILIO_AUTH_TOKEN": peers.TWILIO_AUTH_TOKEN}
CALLER_CLIP = ENROLLMENT_CLIP  # accepted quickly, at 8 kHz too


def run_websocket_bridge(spkd_home, *arguments, **options):
    environment = os.environ | SECRETS | {"SPKD_HOME": str(spkd_home)}
    arguments = ("--public-url", peers.PUBLIC_URL, *arguments)
    return ControlClient(peers.TOKEN).run_bridge("websocket", *arguments, env=environment, **options)


@pytest.fixture(scope="module")
def bridge(shared_home):
    with run_websocket_bridge(shared_home, "--timeout", "3", "--enroll-timeout", "0.1") as bridge:
        yield bridge


@pytest.fixture
def call_id():
    return f"CA{uuid4().hex}"


CALL_BUILDERS = {
    "twilio": lambda call_id, caller, agent: peers.build_twilio_call(
        call_id, {"outbound": agent, "inbound": caller}, claim="alice"
    ),
    "asterisk": lambda call_id, caller, _: peers.build_asterisk_call(call_id, caller, "claim=alice", "alaw"),
    "asterisk-json": lambda call_id, caller, _: peers.build_asterisk_call(
        "1700000000.42", caller, f"claim=alice&call_id={call_id}", "slin16", is_json=True
    ),
    "mod_audio_stream": lambda call_id, caller, _: peers.build_audio_stream_call(
        call_id, caller, "claim=alice"
    ),
    "mod_audio_stream-text": lambda call_id, caller, _: peers.build_audio_stream_call(
        call_id, caller, "claim=alice", metadata=["free text"]
    ),
    "mod_audio_fork": lambda call_id, caller, agent: peers.build_audio_fork_call(
        [agent, caller], 16000, call_id=call_id, claim="alice", mix="stereo", channel=2
    ),
    "jambonz": lambda call_id, caller, agent: peers.build_jambonz_call(
        call_id, [caller, agent], "stereo", claim="alice"
    ),
}


@pytest.mark.parametrize("dialect", CALL_BUILDERS)
def test_each_dialect_scores_only_the_callers_track(bridge, dialect):
    calls = {str(uuid4()): (CALLER_CLIP, IMPOSTOR_CLIP), str(uuid4()): (IMPOSTOR_CLIP, CALLER_CLIP)}
    for call_id, (caller, agent) in calls.items():
        with start_call(bridge.audio_port, CALL_BUILDERS[dialect](call_id, caller, agent)) as peer:
            peer.close()
    for call_id, decision in zip(calls, ("accept", "reject"), strict=True):
        bridge.wait_for_result(call_id, state="ended", claim="alice", decision=decision)


def test_a_call_that_is_not_passive_is_closed_at_its_verdict(bridge, call_id):
    script = peers.build_twilio_call(call_id, {"inbound": IMPOSTOR_CLIP}, claim="alice", passive="false")
    with start_call(bridge.audio_port, replace(script, messages=script.messages[:-1])) as peer:
        assert peer.receive_close() == (1000, "")
    assert bridge.get_result(call_id, "state", "decision") == ("ended", "reject")


def test_a_passive_call_reports_its_present_verdict(bridge, call_id):
    with start_call(
        bridge.audio_port, peers.build_audio_stream_call(call_id, CALLER_CLIP, "claim=alice")
    ) as peer:
        bridge.wait_for_result(call_id, state="live", accepted_speaker="alice")
        peer.send_messages([bytes(16000)] * 15)
        bridge.wait_for_result(call_id, accepted_speaker=None, reason="silence", overall_decision="accept")
        peer.send_messages(encode_frames(IMPOSTOR_CLIP) * 2)
        bridge.wait_for_result(call_id, state="live", decision="reject", overall_decision="undecided")
        bridge.register_request("claim", "speaker=alice", call_id)
        assert bridge.get_result(call_id, "decision") == ("reject",)
        peer.close()
    bridge.wait_for_result(call_id, state="ended", accepted_speaker=None, reason="several_voices")


def test_a_passive_call_serves_successive_requests(bridge, call_id, shared_daemon_client):
    with start_call(bridge.audio_port, peers.build_audio_stream_call(call_id, TARGET_CLIP)) as peer:
        bridge.wait_for_result(call_id, state="live", reason="no_claim")
        bridge.register_request("claim", "speaker=nobody", call_id)
        bridge.wait_for_result(call_id, state="ended", reason="unknown_speaker")
        bridge.register_request("enroll", "speaker=superseded", call_id)
        peer.send_messages(encode_frames(IMPOSTOR_CLIP))
        bridge.wait_for_result(call_id, state="live", reason="enrolling")
        try:
            bridge.register_request("enroll", "speaker=passive", call_id)
            peer.send_messages(encode_frames(ENROLLMENT_CLIP) * 2)
            bridge.wait_for_result(call_id, state="ended", reason="enrolled")
            bridge.register_request("claim", "speaker=passive", call_id)
            peer.send_messages(encode_frames(ENROLLMENT_CLIP))
            bridge.wait_for_result(call_id, state="live", accepted_speaker="passive")
        finally:
            shared_daemon_client.send_request("forget", speaker="passive")
    assert not shared_daemon_client.send_request("forget", speaker="superseded")["ok"]


def test_a_listed_impostor_raises_an_alert_that_lasts_for_the_call(
    bridge, call_id, shared_daemon_client, tag_alice
):
    shared_daemon_client.send_audio("victim", IMPOSTOR_PCM, enroll="victim")
    assert shared_daemon_client.send_request("end", stream="victim")["ok"]
    try:
        scripts = [
            peers.build_twilio_call(each_id, {"inbound": clip}, claim="victim", watchlist=tag_alice)
            for each_id, clip in ((call_id, CALLER_CLIP), ("honest", IMPOSTOR_CLIP))
        ]
        with start_call(bridge.audio_port, replace(scripts[0], messages=scripts[0].messages[:-1])):
            wait_until(lambda: bridge.send_http(f"{call_id}/alerts") == (200, "alice"), 30)
            assert bridge.get_result(call_id, "state", "accepted_speaker") == ("live", None)
            bridge.register_request("claim", "speaker=alice", call_id)
            watchlist, (alert,) = bridge.get_result(call_id, "watchlist", "alerts")
            assert (watchlist, alert["speaker"], alert["score"] > 0) == (tag_alice, "alice", True)
        with start_call(bridge.audio_port, scripts[1]):
            bridge.wait_for_result("honest", state="ended", accepted_speaker="victim", alerts=[])
    finally:
        shared_daemon_client.send_request("forget", speaker="victim")


def test_an_enrollment_whose_connection_is_lost_stores_nothing(bridge, call_id):
    bridge.register_request("enroll", "speaker=partial", call_id)
    with start_call(bridge.audio_port, peers.build_audio_stream_call(call_id, IMPOSTOR_CLIP)):
        bridge.wait_for_result(call_id, state="live", reason="enrolling")
    bridge.wait_for_result(call_id, state="ended", reason="bad_audio")


def test_invalid_input_closes_only_its_connection_with_the_reason(bridge, call_id):
    def build_script(path, *messages):
        return CallScript(path, peers.BEARER_HEADERS, list(messages))

    def truncate(script):
        return replace(script, messages=script.messages[:2])

    twilio_start, _, twilio_media = peers.build_twilio_call("twice", {"inbound": TARGET_CLIP}).messages[1:4]
    bridge.register_request("enroll", "speaker=bob", "registered")
    bridge.register_request("claim", "speaker=alice&watchlist=fraud", "watched")
    cases = [
        ("cannot name a tag", build_script("/audio?call_id=a&rate=8000&watchlist=", bytes(320))),
        ("conflicts", build_script("/audio?call_id=watched&rate=8000&watchlist=other", bytes(320))),
        ("enroll", build_script("/audio?call_id=a&rate=8000&enroll=bob", bytes(320))),
        ("inbound_track", truncate(peers.build_twilio_call("a", {"outbound": TARGET_CLIP}))),
        ("mixed", truncate(peers.build_jambonz_call("a", [TARGET_CLIP], "mixed"))),
        ("format opus", truncate(peers.build_asterisk_call("a", TARGET_CLIP, "", "opus"))),
        ("give rate", build_script("/audio?call_id=a", bytes(320))),
        ("give call_id", build_script("/audio?rate=8000", bytes(320))),
        (">= 8000", build_script("/audio?call_id=a&rate=8", bytes(320))),
        ("no channel 2", build_script("/audio?call_id=a&rate=8000&channel=2", bytes(320))),
        ("cannot name a stream", build_script("/audio?call_id=a%0Ab&rate=8000", bytes(320))),
        ("cannot name a speaker", build_script("/audio?call_id=a&rate=8000&claim=", bytes(320))),
        ("conflicts", build_script("/audio?call_id=registered&rate=8000&claim=alice", bytes(320))),
        ("still connected", build_script(f"/audio?call_id={call_id}&rate=8000", bytes(320))),
        ("3 bytes", build_script("/audio?call_id=odd&rate=8000", b"odd")),
        ("truncated", build_script("/audio", '{"rate":')),
        ("recursion|Stack", build_script("/audio", '{"a":' + "[" * 500_000)),
        ("Expected `object`", build_script("/twilio", "[]")),
        ("only text", build_script("/twilio", bytes(160))),
        ("out of order", build_script("/twilio", twilio_media)),
        ("out of order", build_script("/twilio", twilio_start, twilio_start)),
        ("base64", build_script("/twilio", '{"event":"media","media":{"track":"inbound","payload":"*"}}')),
    ]
    with start_call(
        bridge.audio_port, build_script(f"/audio?call_id={call_id}&rate=8000&claim=alice", "")
    ) as peer:
        bridge.wait_for_result(call_id, state="live")
        for expected_reasons, script in cases:
            with start_call(bridge.audio_port, script) as invalid_peer:
                code, reason = invalid_peer.receive_close()
            assert code == 1008 and any(text in reason for text in expected_reasons.split("|")), reason
        with suppress(ConnectionError), start_call(bridge.audio_port, build_script("/audio", bytes(2 << 20))):
            pass
        bridge.program.wait_for("exceeds limit")
        assert bridge.send_http("a/enroll", "speaker=alice&watchlist=fraud")[0] == 400
        peer.send_messages(encode_frames(CALLER_CLIP))
        bridge.wait_for_result(call_id, state="live", accepted_speaker="alice")


def test_a_connection_that_starts_no_call_times_out(monkeypatch):
    async def receive_close():
        server = RawTestServer(
            lambda request: TwilioConnection(None, request, time.monotonic(), ReadThrottle()).serve()
        )
        async with (
            server,
            aiohttp.ClientSession() as session,
            session.ws_connect(server.make_url("/")) as socket,
        ):
            return await socket.receive(10)

    monkeypatch.setattr(connection, "START_TIMEOUT_SECONDS", 0.01)
    assert "no call started" in asyncio.run(receive_close()).extra


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/audio", {}),
        ("/audio", {"Authorization": "Bearer wrong"}),
        ("/audio", {"Authorization": "Basic cGJ4Ondyb25n"}),
        ("/audio", {"Authorization": "Basic \xe9"}),
        ("/audio", peers.sign_url(f"{peers.PUBLIC_URL}/twilio")),
        ("/twilio", {}),
        ("/twilio", {"X-Twilio-Signature": "\xe9"}),
        ("/twilio", peers.sign_url(f"{peers.PUBLIC_URL}/twilio", "another auth token")),
        ("/twilio", peers.sign_url("wss://other.example.com/spkd/twilio")),
    ],
)
def test_a_handshake_without_valid_credentials_is_refused(bridge, path, headers):
    with (
        pytest.raises(aiohttp.WSServerHandshakeError) as error,
        start_call(bridge.audio_port, CallScript(path, headers)),
    ):
        pass
    assert error.value.status == 401


@pytest.mark.parametrize("algorithm", ["HMAC_SHA1", "HMAC_SHA256"])
@pytest.mark.parametrize("public_url", ["wss://a.example:443/twilio", "wss://a.example:8443/x/twilio"])
def test_signatures_are_valid_when_twilios_validator_says_so(public_url, algorithm):
    reference, validator = (
        RequestValidator("key"),
        TwilioSignatureValidator("key", parse_public_url(public_url)),
    )
    for host in ("a.example", "a.example:443", "a.example:8443", "b.example"):
        for path in ("/twilio", "/x/twilio", "/audio"):
            signature = reference.compute_signature(f"wss://{host}{path}", {}, algorithm)
            assert validator.is_valid(signature) == reference.validate(public_url, {}, signature, algorithm)


@pytest.mark.parametrize(
    ("arguments", "secret", "expected_message"),
    [
        ([], None, "must authenticate"),
        ([], "SPKD_TWILIO_AUTH_TOKEN", "needs --public-url"),
        (["--public-url", "ws://a.example"], "SPKD_TWILIO_AUTH_TOKEN", "--public-url takes"),
        (["--listen", "0.0.0.0:9094"], "SPKD_CONTROL_TOKEN", "give --cert-file"),
        (["--cert-file", __file__], "SPKD_CONTROL_TOKEN", "--cert-file"),
    ],
)
def test_an_insecure_configuration_is_refused(monkeypatch, arguments, secret, expected_message):
    if secret:
        monkeypatch.setenv(secret, "secret")
    with pytest.raises((UsageError, SpkdError), match=expected_message):
        websocket_command.main(arguments, standalone_mode=False)


def test_a_passive_call_over_tls_survives_a_daemon_restart(enrolled_alice, start_daemon, spkd_home, call_id):
    cert_file, key_file = spkd_home / "cert.pem", spkd_home / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=spkd -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-out", cert_file, "-keyout", key_file], check=True, capture_output=True
    )
    daemon, script = start_daemon(), peers.build_audio_stream_call(call_id, CALLER_CLIP, "claim=alice")
    with (
        run_websocket_bridge(spkd_home, "--cert-file", cert_file, "--key-file", key_file) as bridge,
        start_call(bridge.audio_port, script, ssl.create_default_context(cafile=cert_file)) as peer,
    ):
        bridge.wait_for_result(call_id, accepted_speaker="alice")
        clip_seconds = 0.02 * len(script.messages)
        wait_until(lambda: get_stream_status(daemon.raw_client, call_id)["t"] > clip_seconds - 0.5)
        daemon.stop()
        start_daemon()
        bridge.wait_for_result(call_id, state="live", reason="too_little_speech")
        peer.send_messages(script.messages)
        bridge.wait_for_result(call_id, state="live", accepted_speaker="alice")


def test_audio_queued_for_a_stopped_bridge_is_not_scored(bridge, call_id):
    script = peers.build_audio_stream_call(call_id, TARGET_CLIP, "claim=alice")
    with start_call(bridge.audio_port, replace(script, messages=[bytes(320)])) as peer:
        bridge.wait_for_result(call_id, state="live")
        bridge.program.process.send_signal(signal.SIGSTOP)
        try:
            peer.send_messages(script.messages[:60])
            time.sleep(3.3)
        finally:
            bridge.program.process.send_signal(signal.SIGCONT)
        peer.close()
    bridge.wait_for_result(call_id, state="ended", speech=0)
