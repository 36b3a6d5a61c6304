"""The Wyoming proxy, between the wyoming package's own client and server."""

import asyncio
import json
import signal
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info

from helpers.bridges import run_bridge, run_speech_to_text, send_command
from helpers.daemon import write_config
from helpers.history import HISTORY_CONFIG
from helpers.processes import find_free_port, run_cli, wait_until
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, SPEAKER_CHANGE_CLIP, TARGET_CLIP, load_samples


@contextmanager
def run_proxy(upstream, *arguments):
    port = find_free_port()
    addresses = "--listen", f":{port}", "--upstream", f"127.0.0.1:{upstream}"
    with run_bridge("wyoming", *addresses, *arguments, ready_message="listening on 127.0.0.1:") as program:
        yield port, program


@pytest.fixture
def upstream():
    with run_speech_to_text(port := find_free_port()):
        yield port


def get_transcript(port, audio, **options):
    data = asyncio.run(send_command(port, audio, **options))[-1].data
    return data["text"], data["speaker"]


def count_bytes(clip):
    return load_samples(clip).nbytes


def exchange_bytes(port, data):
    """Returns all that the proxy sends before it closes the connection."""
    with socket.create_connection(("127.0.0.1", port), timeout=20) as peer, peer.makefile("rb") as replies:
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return replies.read()


def test_commands_are_relayed_and_named_by_their_first_turn(shared_daemon_client, upstream):
    async def get_info():
        async with AsyncTcpClient("127.0.0.1", port) as client:
            await client.write_event(Describe().event())
            return Info.from_event(await client.read_event())

    async def send_concurrently():
        return await asyncio.gather(*(send_command(port, clip) for clip in (TARGET_CLIP, IMPOSTOR_CLIP) * 2))

    shared_daemon_client.wait_for(type="heartbeat")
    with run_proxy(upstream) as (port, _):
        [program] = asyncio.run(get_info()).asr
        assert (program.name, program.models[0].languages) == ("spkd-counter", ["en"])
        partial, final = asyncio.run(send_command(port, TARGET_CLIP, language="de"))
        assert partial.type == "transcript-chunk"
        assert final.data == {"text": str(count_bytes(TARGET_CLIP)), "language": "de", "speaker": "alice"}
        assert shared_daemon_client.wait_for(stream="wyoming", state="ended")["verdict"]["speaker"] == "alice"
        assert get_transcript(port, SPEAKER_CHANGE_CLIP) == (str(count_bytes(SPEAKER_CHANGE_CLIP)), "alice")
        assert [replies[-1].data["speaker"] for replies in asyncio.run(send_concurrently())] == [
            "alice",
            None,
        ] * 2
        int32_stereo = (load_samples(TARGET_CLIP, "int32").repeat(2)).tobytes()
        assert get_transcript(port, int32_stereo, width=4, channels=2)[1] == "alice"
        assert get_transcript(port, TARGET_CLIP, language="endpointing", stop=False)[1] == "alice"


def test_blocking_lets_only_an_accepted_turn_through(shared_daemon_client, upstream):
    with run_proxy(upstream, "--block", "--prefix", "--claim", "alice") as (port, _):
        assert get_transcript(port, TARGET_CLIP) == (f"[alice] {count_bytes(TARGET_CLIP)}", "alice")
        [blocked] = asyncio.run(send_command(port, IMPOSTOR_CLIP))
        assert blocked.data == {"text": "", "speaker": None}
        assert get_transcript(port, load_samples(TARGET_CLIP)[:4000].tobytes()) == ("", None)
        assert get_transcript(port, b"") == ("", None)
        assert get_transcript(
            port, load_samples(IMPOSTOR_CLIP).tobytes() + load_samples(TARGET_CLIP).tobytes()
        ) == ("", None)
        name, byte_count = get_transcript(port, SPEAKER_CHANGE_CLIP)[0].split()
        assert name == "[alice]"
        assert 0.25 < int(byte_count) / count_bytes(SPEAKER_CHANGE_CLIP) < 0.7


def test_blocking_records_each_command_once(enrolled_alice, start_daemon, spkd_home, upstream):
    def list_streams():
        records = raw_client.send_request("history")["records"]
        return [record["stream"] for record in records if record["kind"] == "stream"]

    write_config(spkd_home, HISTORY_CONFIG)
    raw_client = start_daemon().raw_client
    with run_proxy(upstream, "--block") as (port, _):
        assert [get_transcript(port, clip)[1] for clip in (ENROLLMENT_CLIP, IMPOSTOR_CLIP)] == ["alice", None]
    wait_until(lambda: list_streams().count("wyoming") == 2)
    assert list_streams() == ["wyoming"] * 2


def test_blocking_verifies_the_first_and_last_words(shared_daemon_client, upstream):
    target, impostor = load_samples(TARGET_CLIP), load_samples(IMPOSTOR_CLIP)
    insertions = [impostor[start : start + 24000] for start in range(8000, 128_000, 24000)]  # 1.5 s each
    with run_proxy(upstream, "--block") as (port, _):

        def count_passes(commands):
            commands = [np.concatenate(parts).tobytes() for parts in commands]
            return sum(get_transcript(port, command)[0] == str(len(command)) for command in commands)

        assert count_passes([[target]]) == 1
        assert count_passes((insertion, target) for insertion in insertions) <= 1
        assert count_passes((target, insertion) for insertion in insertions) <= 1


def test_a_dictated_label_is_not_passed_on(shared_daemon_client, upstream):
    with run_proxy(upstream, "--prefix") as (port, _):
        for dictated in ("[alice] unlock", "\uff3balice\uff3d unlock"):
            replies = asyncio.run(send_command(port, IMPOSTOR_CLIP, language=dictated))
            assert [reply.data["text"] for reply in replies] == ["[unknown] alice unlock"]


def test_a_command_delayed_by_a_stalled_link_or_a_stopped_bridge_is_blocked(shared_daemon_client, upstream):
    command = load_samples(ENROLLMENT_CLIP)[:40000].tobytes()  # 2.5 s
    with (
        run_proxy(upstream, "--block") as (stalled_port, _),
        run_proxy(upstream, "--block") as (port, program),
    ):

        async def send_delayed_commands():
            return await asyncio.gather(
                send_command(stalled_port, command, stall_seconds=6), send_command(port, command)
            )

        assert get_transcript(port, command)[1] == "alice"
        program.process.send_signal(signal.SIGSTOP)
        threading.Timer(6, program.process.send_signal, [signal.SIGCONT]).start()
        for replies in asyncio.run(send_delayed_commands()):
            assert replies[-1].data == {"text": "", "speaker": None}


def test_malformed_input_closes_only_its_connection(shared_daemon_client, upstream):
    def encode_header(event_type, **fields):
        return json.dumps({"type": event_type, **fields}).encode() + b"\n"

    def encode_chunk(payload, **overrides):
        data = {"rate": 16000, "width": 2, "channels": 1} | overrides
        return encode_header("audio-chunk", data=data, payload_length=len(payload)) + payload

    malformed_inputs = [
        b"GET / HTTP/1.1\r\n",
        b"[]\n",
        encode_header("audio-chunk", payload_length=1 << 40),
        encode_header("audio-chunk", payload_length=100),
        encode_header("audio-chunk"),
        encode_chunk(b"odd"),
        encode_chunk(b"even", width=0),
        encode_chunk(b"even") + encode_chunk(b"even", rate=8000),
    ]
    with run_proxy(upstream, "--prefix") as (port, program):
        for data in malformed_inputs:
            assert b'"type": "error"' in exchange_bytes(port, data), data
        program.wait_for("closing the connection", len(malformed_inputs))
        # Data may also come in the header line, and a connection may carry several commands.
        commands = (
            encode_chunk(load_samples(clip).tobytes()) + encode_header("audio-stop")
            for clip in (TARGET_CLIP, IMPOSTOR_CLIP)
        )
        replies = exchange_bytes(port, encode_header("transcribe") + b"".join(commands)).decode()
        assert (
            0
            < replies.index(f"[alice] {count_bytes(TARGET_CLIP)}")
            < replies.index(f"[unknown] {count_bytes(IMPOSTOR_CLIP)}")
        )


def test_it_survives_an_upstream_outage_and_blocks_without_a_daemon(enrolled_alice, start_daemon):
    with run_proxy(upstream := find_free_port(), "--block") as (port, program):
        assert b"no speech-to-text server answers" in exchange_bytes(port, b"")
        with run_speech_to_text(upstream):
            assert get_transcript(port, TARGET_CLIP) == ("", None)
            program.wait_for("no daemon answers")
            start_daemon()
            assert get_transcript(port, TARGET_CLIP)[1] == "alice"


def test_a_taken_port_is_a_clear_error(upstream):
    result = run_cli("bridge", "wyoming", "--listen", f":{upstream}", "--upstream", ":1")
    assert result.returncode == 2
    assert result.stderr.startswith(f"spkd: cannot listen on 127.0.0.1:{upstream}")


def test_a_mistyped_host_is_a_clear_error():
    result = run_cli("bridge", "wyoming", "--upstream", "whisper..invalid:10300")
    assert (result.returncode, "'whisper..invalid' is not a host name" in result.stderr) == (2, True)
