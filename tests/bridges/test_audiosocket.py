"""The AudioSocket bridge, with a peer written from the protocol instead of Asterisk."""

import asyncio
import os
import signal
import socket
import struct
import time
from uuid import uuid4

import pytest
import soxr

from spkd.bridges.telephony import calls
from spkd.errors import SpkdError

from helpers.processes import find_free_port, run_cli, wait_until
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP, load_samples
from helpers.telephony import ControlClient

HANGUP_MESSAGE = b"\0\0\0"


def encode_message(message_type, payload):
    return struct.pack(">BH", message_type, len(payload)) + payload


def encode_clip(clip, rate=16000):
    message_type = {8000: 0x10, 16000: 0x12}[rate]
    audio, size = soxr.resample(load_samples(clip), 16000, rate).tobytes(), rate // 25
    return b"".join(
        encode_message(message_type, audio[offset : offset + size]) for offset in range(0, len(audio), size)
    )


class Pbx(ControlClient):
    def connect(self, data):
        connection = socket.create_connection(("127.0.0.1", self.audio_port), timeout=30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(data)
        return connection

    def start_call(self, uuid, data=b""):
        return self.connect(encode_message(0x01, uuid.bytes) + data)


def wait_for_hangup(connection):
    """Returns the number of keepalive frames before it. Asterisk accepts no other message."""
    with connection, connection.makefile("rb") as replies:
        keepalive_count = 0
        while (header := replies.read(3)) != HANGUP_MESSAGE:
            assert header + replies.read(320) == encode_message(0x10, bytes(320))
            keepalive_count += 1
        return keepalive_count


def run_pbx(*arguments, **options):
    return Pbx().run_bridge("audiosocket", *arguments, **options)


@pytest.fixture(scope="module")
def pbx(shared_home):
    with run_pbx(env=os.environ | {"SPKD_HOME": str(shared_home)}) as pbx:
        yield pbx


def test_a_claimed_call_ends_with_its_verdict_however_its_messages_are_fragmented(pbx):
    uuid = pbx.register_request("claim", "speaker=alice")
    assert pbx.get_result(uuid, "state", "decision") == ("waiting", "undecided")
    connection = pbx.connect(b"")
    data = encode_message(0x01, uuid.bytes) + encode_message(0x03, b"5") + encode_clip(ENROLLMENT_CLIP, 8000)
    for offset in range(30):
        connection.sendall(data[offset : offset + 1])
        time.sleep(0.002)
    for offset in range(30, len(data), 5003):
        connection.sendall(data[offset : offset + 5003])
    wait_for_hangup(connection)
    assert pbx.get_result(uuid) == ("accept", "alice", "match")
    assert pbx.send_http(f"{str(uuid).upper()}/decision") == (200, "accept")

    # A retry keeps the claim, and nothing of the first verdict.
    wait_for_hangup(pbx.start_call(uuid, encode_clip(IMPOSTOR_CLIP, 8000)))
    assert pbx.get_result(uuid, "decision", "speaker", "claim") == ("reject", None, "alice")
    assert pbx.send_http(f"{uuid}/speaker") == (200, "")


def test_a_caller_is_enrolled_and_then_verified(pbx, shared_daemon_client):
    name, body = "+44 20&é", "speaker=+44%2020%26%C3%A9"
    try:
        wait_for_hangup(
            pbx.start_call(uuid := pbx.register_request("enroll", body), encode_clip(ENROLLMENT_CLIP) * 2)
        )
        assert pbx.get_result(uuid) == ("undecided", None, "enrolled")
        wait_for_hangup(pbx.start_call(uuid := pbx.register_request("claim", body), encode_clip(TARGET_CLIP)))
        assert pbx.get_result(uuid) == ("accept", name, "match")
        wait_for_hangup(
            pbx.start_call(uuid := pbx.register_request("enroll", body), encode_clip(IMPOSTOR_CLIP))
        )
        assert pbx.get_result(uuid) == ("undecided", None, "exists")
    finally:
        shared_daemon_client.send_request("forget", speaker=name)


def test_a_request_passes_its_watch_list(pbx, tag_alice):
    uuid = pbx.register_request("claim", f"speaker=alice&watchlist={tag_alice}")
    wait_for_hangup(pbx.start_call(uuid, encode_clip(ENROLLMENT_CLIP, 8000)))
    assert pbx.get_result(uuid, "watchlist") == (tag_alice,)
    assert pbx.send_http(f"{uuid}/alerts") == (200, "alice")

    uuid = pbx.register_request("claim", "speaker=alice&watchlist=misspelt")
    wait_for_hangup(pbx.start_call(uuid, encode_clip(ENROLLMENT_CLIP, 8000)))
    assert pbx.get_result(uuid) == ("undecided", None, "unknown_tag")


def test_a_refused_call_does_not_affect_other_calls(pbx):
    unknown, known = (
        pbx.register_request("claim", "speaker=nobody"),
        pbx.register_request("claim", "speaker=alice"),
    )
    for connection in [pbx.start_call(uuid, encode_clip(TARGET_CLIP)) for uuid in (unknown, known)]:
        wait_for_hangup(connection)
    assert pbx.get_result(unknown) == ("undecided", None, "unknown_speaker")
    assert pbx.get_result(known)[0] == "accept"


def test_malformed_input_closes_only_its_connection(pbx):
    open_call = pbx.start_call(uuid := pbx.register_request("claim", "speaker=alice"))
    wait_until(lambda: pbx.get_result(uuid, "state") == ("live",))
    malformed_inputs = [
        encode_message(0x10, bytes(320)),
        encode_message(0x01, b"short"),
        encode_message(0x01, uuid.bytes),
    ]
    malformed_inputs += [
        encode_message(0x01, uuid4().bytes) + data
        for data in (
            encode_message(0x10, b"odd"),
            encode_message(0x42, b""),
            encode_message(0xFF, b"\x01"),
            encode_message(0x10, b"even") + encode_message(0x12, b"even"),
        )
    ]
    for data in malformed_inputs:
        with pbx.connect(data) as connection:
            assert connection.recv(10) == b""
    pbx.program.wait_for("closing", len(malformed_inputs))
    open_call.sendall(encode_clip(TARGET_CLIP))
    wait_for_hangup(open_call)
    assert pbx.get_result(uuid)[0] == "accept"


def test_invalid_and_cross_origin_requests_are_refused(pbx):
    assert pbx.send_http(f"{(uuid := uuid4())}/decision")[0] == 404
    assert pbx.send_http("nonsense/claim", "speaker=alice")[0] == 400
    for body in ("speaker=", "speaker=a%2Fb", "speaker=%FF", "name=alice", "speaker=a&existing=maybe"):
        assert pbx.send_http(f"{uuid}/enroll", body)[0] == 400, body
    assert pbx.send_http(f"{uuid}/enroll", "speaker=a", Origin="http://example.com")[0] == 403
    assert pbx.send_http(uuid, Host="example.com")[0] == 403


def test_calls_time_out_and_one_without_a_claim_is_never_identified(shared_daemon_client, tag_alice):
    with run_pbx("--timeout", "2", "--watchlist", tag_alice) as pbx:
        silent_call, unclaimed = pbx.register_request("claim", "speaker=alice"), uuid4()
        connections = (
            pbx.start_call(silent_call, encode_message(0x10, bytes(320))),
            pbx.start_call(unclaimed, encode_clip(TARGET_CLIP)),
        )
        assert all(wait_for_hangup(connection) for connection in connections)
        assert pbx.get_result(silent_call) == ("undecided", None, "too_little_speech")
        assert pbx.get_result(silent_call, "watchlist") == (tag_alice,)
        assert pbx.get_result(unclaimed) == ("undecided", None, "no_claim")
    shared_daemon_client.wait_for(stream=str(silent_call), state="ended")
    assert str(unclaimed) not in {event.get("stream") for event in shared_daemon_client.events}


def test_an_identified_call_survives_a_daemon_restart(enrolled_alice, start_daemon):
    daemon = start_daemon()
    with (
        run_pbx("--identify", ready_message="listening") as pbx,
        pbx.start_call(uuid := uuid4(), encode_clip(TARGET_CLIP)) as connection,
    ):
        daemon.raw_client.wait_for(stream=str(uuid), decision="accept")
        daemon.process.kill()
        daemon.process.wait()
        wait_until(lambda: pbx.get_result(uuid) == ("undecided", None, "no_daemon"), 20)
        start_daemon()
        wait_until(lambda: pbx.get_result(uuid, "reason") != ("no_daemon",))
        connection.sendall(
            encode_clip(TARGET_CLIP) * 3
        )  # the start of a burst after a pause is dropped as stale
        wait_until(lambda: pbx.get_result(uuid, "state", "speaker") == ("live", "alice"))
        assert pbx.send_http(f"{uuid}/claim", "speaker=bob")[0] == 409
        connection.close()
        wait_until(lambda: pbx.get_result(uuid, "state", "speaker") == ("ended", "alice"))


def test_control_off_loopback_needs_a_token(tmp_path):
    refused = run_cli("bridge", "audiosocket", "--control", f"0.0.0.0:{find_free_port()}")
    assert (refused.returncode, "--token-file" in refused.stderr) == (2, True)
    (token := tmp_path / "token").write_text("sesame\n")
    with run_pbx("--token-file", token, ready_message="listening") as pbx:
        path = f"{uuid4()}/claim"
        assert pbx.send_http(path, "speaker=alice")[0] == 401
        assert pbx.send_http(path, "speaker=alice", Authorization="Bearer s\xe9same")[0] == 401
        assert pbx.send_http(path, "speaker=alice", Authorization="Bearer sesame") == (200, "ok")


def test_a_request_without_a_call_expires(monkeypatch):
    async def main():
        config = calls.CallConfig(
            identify=False, passive=False, watchlist=None, timeout_seconds=1, enroll_timeout_seconds=1
        )
        registry = calls.CallRegistry(client=None, subscriber=None, config=config)
        registry.register_request("1", calls.CallRequest(claim="alice"))
        assert (await registry.get_result("1")).claim == "alice"
        await asyncio.sleep(0.05)
        with pytest.raises(SpkdError, match="no call 1"):
            await registry.get_result("1")

    monkeypatch.setattr(calls, "RETENTION_SECONDS", 0.01)
    asyncio.run(main())


@pytest.mark.parametrize("existing", ["add", "replace"])
def test_changing_a_speaker_is_refused_without_a_token(pbx, existing):
    status, body = pbx.send_http(f"{(uuid := uuid4())}/enroll", f"speaker=alice&existing={existing}")
    assert (status, "--token-file" in body) == (403, True)
    assert pbx.send_http(uuid)[0] == 404


def test_the_token_allows_replacing_a_speaker(enrolled_alice, start_daemon):
    start_daemon()
    with run_pbx(env=os.environ | {"SPKD_CONTROL_TOKEN": "sesame"}) as pbx:
        pbx.headers = {"Authorization": "Bearer sesame"}
        uuid = pbx.register_request("enroll", "speaker=alice&existing=replace")
        wait_for_hangup(pbx.start_call(uuid, encode_clip(ENROLLMENT_CLIP) * 2))
        assert pbx.get_result(uuid, "reason") == ("enrolled",)


def test_an_enrollment_whose_connection_fails_is_aborted(pbx, shared_daemon_client):
    shared_daemon_client.wait_for(type="heartbeat")
    uuid = pbx.register_request("enroll", "speaker=partial")
    with pbx.start_call(uuid, encode_clip(ENROLLMENT_CLIP) + encode_message(0xFF, b"\x01")):
        assert shared_daemon_client.wait_for(stream=str(uuid), state="ended")["reason"] == "abort"
    assert pbx.get_result(uuid) == ("undecided", None, "bad_audio")
    assert "partial" not in {
        speaker["name"] for speaker in shared_daemon_client.send_request("speakers")["speakers"]
    }


def test_audio_queued_for_a_stopped_bridge_is_not_accepted(pbx):
    audio = encode_clip(TARGET_CLIP)[: 150 * len(encode_message(0x12, bytes(640)))]
    live_uuid, queued_uuid = (pbx.register_request("claim", "speaker=alice") for _ in range(2))
    live_call = pbx.start_call(live_uuid, encode_message(0x12, bytes(640)))
    wait_until(lambda: pbx.get_result(live_uuid, "state") == ("live",))
    pbx.program.process.send_signal(signal.SIGSTOP)
    try:
        queued_call = pbx.start_call(queued_uuid, audio)
        live_call.sendall(audio)
        time.sleep(5.5)
    finally:
        pbx.program.process.send_signal(signal.SIGCONT)
    for uuid, connection in ((live_uuid, live_call), (queued_uuid, queued_call)):
        with connection:
            connection.shutdown(socket.SHUT_WR)
            wait_until(lambda uuid=uuid: pbx.get_result(uuid, "state") == ("ended",))
        assert pbx.get_result(uuid, "accepted_speaker", "speech") == (None, 0)


def test_a_live_calls_accept_expires(shared_daemon_client):
    with (
        run_pbx("--identify") as pbx,
        pbx.start_call(uuid := uuid4(), encode_clip(TARGET_CLIP)) as connection,
    ):
        wait_until(lambda: pbx.send_http(f"{uuid}/accepted_speaker") == (200, "alice"))
        connection.sendall(encode_message(0x12, bytes(32000)) * 15)
        wait_until(lambda: pbx.get_result(uuid) == ("undecided", None, "silence"))


def test_a_passive_call_continues_past_its_verdict(pbx):
    uuid = pbx.register_request("claim", "speaker=alice&passive=true")
    with pbx.start_call(uuid, encode_clip(ENROLLMENT_CLIP)) as connection:
        pbx.wait_for_result(uuid, state="live", accepted_speaker="alice")
        connection.sendall(encode_clip(IMPOSTOR_CLIP) * 2)
        pbx.wait_for_result(uuid, state="live", decision="reject")
        connection.shutdown(socket.SHUT_WR)
        pbx.wait_for_result(uuid, state="ended", accepted_speaker=None)
