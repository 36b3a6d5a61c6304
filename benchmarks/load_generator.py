"""A daemon on one core, and live load for it from another."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
import soxr
import zmq

from spkd import paths
from spkd.audio.format import AudioFormat
from spkd.audio.pcm import decode_samples
from spkd.client import Client
from spkd.utils.arrays import FloatArray

CLI_COMMAND = (sys.executable, "-m", "spkd")
MEASURED_CORE, LOAD_CORE = max(os.sched_getaffinity(0)), min(os.sched_getaffinity(0))
WARM_UP_SECONDS = 3


@contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Keeps a benchmark away from the user's own store and daemon."""
    for variable in ("SPKD_STORE", "SPKD_REQUESTS", "SPKD_EVENTS"):
        os.environ.pop(variable, None)
    with TemporaryDirectory(prefix="spkd-") as os.environ["SPKD_HOME"]:
        yield Path(os.environ["SPKD_HOME"])


def pin_to_measured_core() -> None:
    os.sched_setaffinity(0, {MEASURED_CORE})


def get_cpu_seconds(pid: int) -> float:
    """Includes all threads and running children."""
    total = 0.0
    for task in Path(f"/proc/{pid}/task").iterdir():
        total += int((task / "schedstat").read_text().split()[0]) / 1e9
        total += sum(get_cpu_seconds(int(child)) for child in (task / "children").read_text().split())
    return total


def get_resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def time_command(command: Sequence[object] | str, directory: Path | None = None) -> tuple[float, float]:
    """Wall and CPU seconds of a command, or a shell line, on the measured core."""
    before, start = os.times(), time.perf_counter()
    arguments = command if isinstance(command, str) else list(map(str, command))
    result = subprocess.run(
        arguments,
        shell=isinstance(arguments, str),
        cwd=directory,
        capture_output=True,
        preexec_fn=pin_to_measured_core,
    )
    wall_seconds, after = time.perf_counter() - start, os.times()
    if result.returncode not in ((0,) if isinstance(arguments, str) else (0, 1, 3)):
        raise RuntimeError(result.stderr.decode()[-2000:])
    return (
        wall_seconds,
        after.children_user + after.children_system - before.children_user - before.children_system,
    )


@contextmanager
def run_daemon(
    *arguments: str, is_pinned: bool = True, cli_command: Sequence[str] = CLI_COMMAND
) -> Iterator[int]:
    command, preexec_fn = (*cli_command, "serve", *arguments), pin_to_measured_core if is_pinned else None
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=preexec_fn) as process:
        try:
            with Client(timeout=60) as client:
                client.status()
            yield process.pid
        finally:
            process.terminate()


@contextmanager
def run_spkd(*arguments: str, ready_message: str) -> Iterator[int]:
    """Yields the process's id, once it has printed `ready_message`."""
    command = (*CLI_COMMAND, *arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            if not any(ready_message in line for line in process.stdout or ()):
                sys.exit(f"spkd {' '.join(arguments)} did not start")
            yield process.pid
        finally:
            process.terminate()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def encode_audio(audio: FloatArray, audio_format: AudioFormat) -> bytes:
    """audio: (samples,) at 16 kHz."""
    audio = soxr.resample(audio, 16000, audio_format.rate).clip(-1, 1).repeat(audio_format.channels)
    if audio_format.encoding == "s16le":
        return (audio * 32767).astype("<i2").tobytes()
    levels = decode_samples(bytes(range(256)), AudioFormat(8000, audio_format.encoding))
    codes = levels.argsort().astype(np.uint8)
    return codes[np.searchsorted((levels[codes][1:] + levels[codes][:-1]) / 2, audio)].tobytes()


class LiveResult(NamedTuple):
    speed: float  # seconds of audio a CPU second
    median_ms: float  # from sending a packet to receiving the score that it completed
    p99_ms: float
    megabytes: float


class _Checkpoint(NamedTuple):
    time: float
    used_cpu_seconds: float
    packet_count: int


class _Score(msgspec.Struct):
    stream: str
    t: float


def measure_live_streams(
    voices: Sequence[tuple[str | None, FloatArray]],
    stream_count: int,
    audio_format: AudioFormat,
    packet_seconds: float,
    seconds: float,
    warm_up_seconds: float = WARM_UP_SECONDS,
    options: Sequence[str] = (),
    watchlist: str | None = None,
) -> LiveResult:
    """Paces `stream_count` streams in real time. voices: each one's claim, and speech to loop."""
    packet_bytes = round(packet_seconds * audio_format.rate) * audio_format.bytes_per_pcm_frame
    voice_packets = []
    for _, audio in voices:
        data = encode_audio(audio, audio_format)
        voice_packets.append(
            [data[start : start + packet_bytes] for start in range(0, len(data) - packet_bytes, packet_bytes)]
        )
    fields = {"op": "audio", **audio_format._asdict(), "watchlist": watchlist}
    claims = [{"claim": claim} if claim else {} for claim, _ in voices]
    headers = [
        json.dumps(fields | {"stream": str(stream_index)} | claims[stream_index % len(voices)]).encode()
        for stream_index in range(stream_count)
    ]
    # Calls do not start together, nor at the same position in their audio.
    rng = np.random.default_rng(0)
    first_rounds, offsets = (
        rng.integers(round(1.2 / packet_seconds), size=stream_count).tolist(),
        rng.integers(999, size=stream_count),
    )

    with run_daemon(*options) as pid, zmq.Context() as context:
        dealer, subscriber = context.socket(zmq.DEALER), context.socket(zmq.SUB)
        dealer.linger = dealer.sndhwm = subscriber.rcvhwm = 0
        dealer.connect(paths.get_default_endpoint("requests"))
        subscriber.connect(paths.get_default_endpoint("events"))
        subscriber.subscribe(b"score/")
        send, more_flag = super(zmq.Socket, dealer).send, int(zmq.SNDMORE)
        send_times: list[list[float]] = [[] for _ in range(stream_count)]
        scores, packet_offsets = [], offsets.tolist()
        start, sent_count, checkpoint = time.perf_counter(), 0, None
        while (now := time.perf_counter()) < start + warm_up_seconds + seconds:
            if checkpoint is None and now > start + warm_up_seconds:
                checkpoint = _Checkpoint(
                    time=now, used_cpu_seconds=get_cpu_seconds(pid), packet_count=sent_count
                )
            while sent_count < (now - start) / packet_seconds * stream_count:
                round_index, stream_index = divmod(sent_count, stream_count)
                sent_count += 1
                if round_index >= first_rounds[stream_index]:
                    packets = voice_packets[stream_index % len(voice_packets)]
                    send(headers[stream_index], more_flag)
                    send(packets[(round_index + packet_offsets[stream_index]) % len(packets)])
                    send_times[stream_index].append(now)
            try:
                while subscriber.recv(zmq.NOBLOCK):
                    scores.append((subscriber.recv(), time.perf_counter()))
            except zmq.Again:
                time.sleep(0.002)
        assert checkpoint
        speed, memory = (
            (sent_count - checkpoint.packet_count)
            * packet_seconds
            / (get_cpu_seconds(pid) - checkpoint.used_cpu_seconds),
            get_resident_megabytes(pid),
        )
        has_error_reply = dealer.poll(0)
        dealer.close()
        subscriber.close()

    latencies, decode = [], msgspec.json.Decoder(_Score).decode
    for data, receive_time in scores:
        if receive_time > checkpoint.time:
            score = decode(data)
            latencies.append(
                receive_time - send_times[int(score.stream)][int(score.t / packet_seconds - 1e-6)]
            )
    median, p99 = np.percentile(latencies, (50, 99)) * 1000
    # A daemon that refuses streams or falls behind has not done the work that was sent.
    is_valid = not has_error_reply and median <= 500
    return LiveResult(speed=speed if is_valid else np.nan, median_ms=median, p99_ms=p99, megabytes=memory)
