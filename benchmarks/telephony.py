"""Measures how many live calls a telephony bridge carries on one core, from its CPU seconds. Linux only.

    python benchmarks/telephony.py --dialect twilio --calls 300
    python benchmarks/telephony.py --dialect twilio --calls 1000

Each call sends a 20 ms packet of 8 kHz speech every 20 ms, without TLS, and is identified by a real daemon.
It exits 1 if the bridge needs a whole core, a call is dropped or audio goes missing.
"""

import argparse
import io
import json
import os
import socket
import sys
import time
from base64 import b64encode
from contextlib import ExitStack
from uuid import uuid4

import numpy as np
import soundfile
import soxr
from load_generator import find_free_port, get_cpu_seconds, run_spkd, use_temporary_home

from spkd import paths
from spkd.audio.files import load_waveform
from spkd.client import Client
from spkd.library import Voices
from spkd.utils.arrays import FloatArray
from spkd.utils.descriptors import raise_descriptor_limit

ENROLLMENT_CLIP = paths.BUNDLED_DIRECTORY / "demo" / "enroll.flac"
PACKET_SECONDS, SAMPLE_RATE = 0.02, 8000
TOKEN = uuid4().hex
PHASE_COUNT = 10
"""Real calls are not synchronized, so they send in this many groups, spread over each 20 ms."""
WARM_UP_SECONDS = 3.0


def encode_websocket_frame(payload: str | bytes) -> bytes:
    """A client's frame, with a masking key of zeros."""
    first_byte, data = (0x81, payload.encode()) if isinstance(payload, str) else (0x82, payload)
    length = bytes([0x80 | len(data)]) if len(data) < 126 else b"\xfe" + len(data).to_bytes(2)
    return bytes([first_byte]) + length + bytes(4) + data


def encode_twilio_message(event: str, body: dict[str, object]) -> bytes:
    message = {"event": event, "sequenceNumber": "1000", event: body, "streamSid": "MZ" + "0" * 32}
    return encode_websocket_frame(json.dumps(message))


def encode_packet(dialect: str, samples: FloatArray) -> bytes:
    soundfile.write(
        file := io.BytesIO(),
        samples,
        SAMPLE_RATE,
        "ULAW" if dialect == "twilio" else "PCM_16",
        "LITTLE",
        "RAW",
    )
    data = file.getvalue()
    if dialect == "audiosocket":
        return b"\x10" + len(data).to_bytes(2) + data
    if dialect == "binary":
        return encode_websocket_frame(data)
    media = {"track": "inbound", "chunk": "1000", "timestamp": "20000", "payload": b64encode(data).decode()}
    return encode_twilio_message("media", media)


def connect_call(dialect: str, port: int) -> socket.socket:
    connection, call_id = socket.create_connection(("127.0.0.1", port), timeout=2), uuid4()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if dialect == "audiosocket":
        connection.sendall(b"\x01\x00\x10" + call_id.bytes)
    else:
        path = "/twilio" if dialect == "twilio" else f"/audio?call_id={call_id}&rate={SAMPLE_RATE}"
        connection.sendall(
            f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
            "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {b64encode(call_id.bytes).decode()}\r\n\r\n".encode()
        )
        if not (response := connection.recv(4096)).startswith(b"HTTP/1.1 101"):
            sys.exit(f"the bridge refused a call: {response!r}")
    if dialect == "twilio":
        media_format = {"encoding": "audio/x-mulaw", "sampleRate": SAMPLE_RATE, "channels": 1}
        start = {"callSid": str(call_id), "tracks": ["inbound"], "mediaFormat": media_format}
        connection.sendall(encode_twilio_message("start", start))
    connection.setblocking(False)  # like Asterisk, which drops a call rather than wait
    return connection


def send_in_real_time(connections: list[socket.socket], packets: list[bytes], seconds: float) -> None:
    start_time = time.monotonic()
    for step in range(round(seconds / PACKET_SECONDS) * PHASE_COUNT):
        time.sleep(max(0.0, start_time + step * PACKET_SECONDS / PHASE_COUNT - time.monotonic()))
        tick, phase = divmod(step, PHASE_COUNT)
        for call in range(phase, len(connections), PHASE_COUNT):
            connections[call].sendall(packets[(tick + 7 * call) % len(packets)])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dialect", choices=("audiosocket", "binary", "twilio"), default="twilio")
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=20.0)
    options = parser.parse_args()

    waveform = np.clip(soxr.resample(load_waveform(ENROLLMENT_CLIP), 16000, SAMPLE_RATE), -1, 1)
    packet_size = round(PACKET_SECONDS * SAMPLE_RATE)
    offsets = range(0, len(waveform) - packet_size, packet_size)
    packets = [encode_packet(options.dialect, waveform[offset : offset + packet_size]) for offset in offsets]
    bridge_kind = "audiosocket" if options.dialect == "audiosocket" else "websocket"
    os.environ["SPKD_CONTROL_TOKEN"] = TOKEN
    with ExitStack() as stack:
        stack.enter_context(use_temporary_home())
        Voices().enroll("caller", ENROLLMENT_CLIP)
        port = find_free_port()
        addresses = f"--listen=:{port}", f"--control=:{find_free_port()}"
        daemon = stack.enter_context(run_spkd("serve", ready_message="listening"))
        bridge = stack.enter_context(
            run_spkd("bridge", bridge_kind, "--identify", *addresses, ready_message="is up")
        )
        raise_descriptor_limit()  # after the bridge has started, since it must raise its own
        connections = [stack.enter_context(connect_call(options.dialect, port)) for _ in range(options.calls)]

        send_in_real_time(connections, packets, WARM_UP_SECONDS)
        start_time, initial_cpu_seconds = (
            time.monotonic(),
            np.array([get_cpu_seconds(bridge), get_cpu_seconds(daemon)]),
        )
        send_in_real_time(connections, packets, options.seconds)
        elapsed_seconds = time.monotonic() - start_time
        cpu_fractions = (
            np.array([get_cpu_seconds(bridge), get_cpu_seconds(daemon)]) - initial_cpu_seconds
        ) / options.seconds
        streams = stack.enter_context(Client()).status().streams

    max_lag_seconds = WARM_UP_SECONDS + options.seconds - min((stream.t for stream in streams), default=0.0)
    accepted_count = sum(stream.decision == "accept" for stream in streams)
    print(f"{options.seconds:.0f} s of {options.calls} calls, sent in {elapsed_seconds:.1f} s")
    print(f"{len(streams)} streams, {accepted_count} accepted, the slowest {max_lag_seconds:.2f} s behind")
    print(f"fraction of one core: bridge {cpu_fractions[0]:.0%}, daemon {cpu_fractions[1]:.0%}")
    print(f"calls per core in the bridge: {options.calls / cpu_fractions[0]:.0f}")
    if elapsed_seconds > 1.02 * options.seconds:
        sys.exit("the callers fell behind real time, so batching lowered the cost; use an idle machine")
    return int(len(streams) < options.calls or max_lag_seconds > 2 or cpu_fractions[0] >= 1)


if __name__ == "__main__":
    sys.exit(main())
