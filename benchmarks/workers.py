"""Measures the throughput of `spkd serve --workers N` against one process. Linux only, on an idle machine.

    python benchmarks/workers.py [--workers 2]

Claimed 16 kHz streams send audio ahead of real time, as fast as their `sync` replies allow. The load and the
parent process share the machine's cores with the workers.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import json
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import click
import load_generator
import zmq
from load_generator import use_temporary_home

from spkd import paths
from spkd.audio.files import load_waveform
from spkd.audio.format import AudioFormat
from spkd.client import Client
from spkd.library import Voices

ENROLLMENT_CLIP = paths.BUNDLED_DIRECTORY / "demo" / "enroll.flac"
STREAM_COUNT, WARM_UP_SECONDS = 128, 2.0


class Throughput(NamedTuple):
    speed: float  # seconds of audio a second
    cpu_speed: float  # seconds of audio a CPU second, over all of the daemon's processes
    parent_fraction: float  # of that CPU time


class _Checkpoint(NamedTuple):
    time: float
    audio_seconds: float
    cpu_seconds: float
    worker_cpu_seconds: float


def read_checkpoint(client: Client, pid: int) -> _Checkpoint:
    worker_pids = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() or [pid]
    return _Checkpoint(
        audio_seconds=client.status().audio,
        time=time.monotonic(),
        cpu_seconds=load_generator.get_cpu_seconds(pid),
        worker_cpu_seconds=sum(load_generator.get_cpu_seconds(int(worker)) for worker in worker_pids),
    )


def measure_throughput(worker_count: int, samples: bytes, seconds: float) -> Throughput:
    with (
        load_generator.run_daemon("--workers", str(worker_count), is_pinned=False) as pid,
        Client(timeout=60) as client,
        zmq.Context.instance().socket(zmq.DEALER) as dealer,
    ):
        dealer.linger = 0
        dealer.connect(paths.get_default_endpoint("requests"))

        def send_recording(stream: str) -> None:
            header = {"op": "audio", "stream": stream, "rate": 16000, "claim": "caller"}
            dealer.send_multipart((json.dumps(header).encode(), samples), copy=False)
            dealer.send_json({"op": "sync", "stream": stream})

        def answer_replies(duration_seconds: float) -> _Checkpoint:
            deadline = time.monotonic() + duration_seconds
            while time.monotonic() < deadline:
                if not (reply := dealer.recv_json())["ok"]:
                    raise click.ClickException(f"the daemon refused a request: {reply}")
                send_recording(reply["stream"])
            return read_checkpoint(client, pid)

        for stream_index in range(STREAM_COUNT):
            send_recording(f"call{stream_index}")
        start = answer_replies(WARM_UP_SECONDS)
        end = answer_replies(seconds)
    audio_seconds, cpu_seconds = end.audio_seconds - start.audio_seconds, end.cpu_seconds - start.cpu_seconds
    return Throughput(
        speed=audio_seconds / (end.time - start.time),
        cpu_speed=audio_seconds / cpu_seconds,
        parent_fraction=1 - (end.worker_cpu_seconds - start.worker_cpu_seconds) / cpu_seconds,
    )


@click.command(help=__doc__)
@click.option("--workers", "worker_count", type=click.IntRange(2), default=2, show_default=True)
@click.option("--seconds", default=8.0, show_default=True, help="The duration of each measurement.")
@click.option("--pairs", "pair_count", default=3, show_default=True, help="How often both are measured.")
def main(worker_count: int, seconds: float, pair_count: int) -> None:
    samples = load_generator.encode_audio(load_waveform(ENROLLMENT_CLIP), AudioFormat(16000))
    ratios = []
    with use_temporary_home():
        Voices().enroll("caller", ENROLLMENT_CLIP)
        for _ in range(pair_count):
            one, several = (measure_throughput(count, samples, seconds) for count in (1, worker_count))
            ratios.append(several.speed / one.speed)
            print(
                f"1 process: {one.speed:,.0f} s/s ({one.cpu_speed:,.0f} a CPU second); "
                f"{worker_count} workers: {several.speed:,.0f} s/s ({several.cpu_speed:,.0f} a CPU second, "
                f"{several.parent_fraction:.1%} in the parent)",
                flush=True,
            )
    print(f"{worker_count} workers against one process: {statistics.median(ratios):.2f} times")


if __name__ == "__main__":
    main()
