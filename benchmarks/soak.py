"""Runs a real daemon with short-lived streams, bad messages, forgetting and kills.

It fails on a stale accept, a bad message without a refusal, a crash or growing memory. A kill would hide a
leak, so the kills come in the first 30% of the run, and memory is measured on the one daemon after them.
It reads /proc, so it needs Linux.
"""

import json
import math
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from statistics import median
from typing import Any

import click
import numpy as np
import soxr
import zmq
from load_generator import get_resident_megabytes, use_temporary_home

from spkd import paths
from spkd.audio.files import load_waveform
from spkd.library import Voices
from spkd.models.loading import load_bundle
from spkd.storage.speaker_store import SpeakerRecord, SpeakerStore

DEMO_DIRECTORY = paths.BUNDLED_DIRECTORY / "demo"
PACKET_SECONDS = 0.1
SAMPLE_RATES = (8000, 16000, 48000)
WITHDRAWAL_SECONDS = {"end": 0.0, "disconnect": 2.0, "trickle": 2.5, "silence": 10.0, "forget": 0.0}
"""Seconds after each way in which a caller stops."""
GRACE_SECONDS = 1.5
KILL_PHASE_FRACTION, KILL_COUNT = 0.3, 8
FORGET_INTERVAL_SECONDS = 20
MAX_GROWTH_MEGABYTES = 5.0
BAD_MESSAGES = (
    [b"\xff not JSON"],
    [b'{"op": "audio", "stream": 7, "rate": "fast"}', b"\0\0"],
    [b'{"op": "audio", "stream": "bad", "rate": 3}', b"\0\0"],
    [b'{"op": "audio", "stream": "bad", "rate": 16000, "claim": "nobody"}', b"\0\0"],
    [b'{"op": "audio", "stream": "bad", "rate": 16000, "encoding": "f32le"}', b"\xff" * 400],
    [b'{"op": "end", "stream": "bad"}'],
    [b"[" * 5000, b"", b""],
)


def connect_socket(kind: int, endpoint_name: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.immediate = True  # or a new daemon would treat the audio queued during an outage as live
    socket.connect(paths.get_default_endpoint(endpoint_name))
    return socket


def try_send(socket: zmq.Socket[bytes], *frames: bytes) -> None:
    """Like any live sender, drops a message if no daemon is connected."""
    with suppress(zmq.Again):
        socket.send_multipart(frames, zmq.NOBLOCK)


def iter_received_messages(socket: zmq.Socket[bytes]) -> Iterator[dict[str, Any]]:
    while socket.poll(0):
        yield json.loads(socket.recv_multipart()[-1])


class Soak:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self._deadlines: dict[str, float] = {}  # by stream: the time by which its accept must be withdrawn
        self._accepted: dict[str, str] = {}  # as a subscriber would know it from decision events
        self._instance: str | None = None
        self._guest_deadline = math.inf
        self._clips = {
            (clip, rate): (
                soxr.resample(load_waveform(DEMO_DIRECTORY / f"{clip}.flac"), 16000, rate) * 30000
            ).astype("<i2")
            for clip in ("owner", "stranger")
            for rate in SAMPLE_RATES
        }
        Voices().enroll("owner", DEMO_DIRECTORY / "enroll.flac")
        self._events, self._malformed_sender = (
            connect_socket(zmq.SUB, "events"),
            connect_socket(zmq.DEALER, "requests"),
        )
        self._events.subscribe(b"")

    def simulate_caller(self) -> Iterator[None]:
        """One call after another, a packet at each step."""
        while True:
            self.counts["streams"] += 1
            name, choose = f"call-{self.counts['streams']}", self.random.choice
            clip, rate = choose(list(self._clips))
            claim = choose(("owner", "owner", "guest", None))
            header = json.dumps({"op": "audio", "stream": name, "rate": rate, "claim": claim}).encode()
            speech, size = self._clips[clip, rate], round(PACKET_SECONDS * rate)
            with connect_socket(zmq.DEALER, "requests") as socket:
                for start in range(0, int(len(speech) * self.random.uniform(0.3, 1)), size):
                    try_send(socket, header, speech[start : start + size].tobytes())
                    yield
                ending = choose(("end", "end", "disconnect", "trickle", "silence"))
                self._deadlines[name] = time.monotonic() + WITHDRAWAL_SECONDS[ending] + GRACE_SECONDS
                if ending == "end":
                    try_send(socket, json.dumps({"op": "end", "stream": name}).encode())
                    yield
                elif ending != "disconnect":
                    while time.monotonic() < self._deadlines[name] + 2:
                        try_send(socket, header, bytes(2 * size if ending == "silence" else 2))
                        yield

    def send_bad_message(self) -> None:
        if self._malformed_sender.poll(0, zmq.POLLOUT):
            self._malformed_sender.send_multipart(self.random.choice(BAD_MESSAGES))
            self.counts["bad messages"] += 1

    def toggle_guest(self) -> None:
        """Forgets a second name for the target's voice, or enrolls it again."""
        with SpeakerStore() as store:
            if store.get_speaker("guest"):
                store.forget_speaker("guest")
                self._guest_deadline = time.monotonic() + WITHDRAWAL_SECONDS["forget"] + GRACE_SECONDS
                self.counts["forgets"] += 1
            else:
                self._guest_deadline = math.inf
                store.put_speakers([SpeakerRecord("guest", store.get_recordings("owner")[1], "wide", {})])

    def read_messages(self) -> None:
        self.counts["refusals"] += sum(
            not reply["ok"] for reply in iter_received_messages(self._malformed_sender)
        )
        for event in iter_received_messages(self._events):
            match event:
                case {"type": "decision", "decision": "accept"}:
                    self._accepted[event["stream"]] = event["speaker"]
                    self.counts["accepts"] += 1
                case {"type": "decision"}:
                    self._accepted.pop(event["stream"], None)
                case {"type": "heartbeat"}:
                    self._check_heartbeat(event["instance"], event["accepted"])

    def _check_heartbeat(self, instance: str, accepted: dict[str, str]) -> None:
        self.counts["heartbeats audited"] += 1
        if instance == self._instance and accepted != self._accepted:
            self.faults.append(f"events left {self._accepted} accepted, but the heartbeat says {accepted}")
        self._instance, self._accepted = instance, accepted
        for stream, speaker in accepted.items():
            deadline = min(
                self._deadlines.get(stream, math.inf),
                self._guest_deadline if speaker == "guest" else math.inf,
            )
            if (overrun_seconds := time.monotonic() - deadline) > 0:
                self.faults.append(
                    f"stale accept of {speaker} on {stream}, {overrun_seconds:.1f} s past its grace"
                )


def start_daemon() -> subprocess.Popen[bytes]:
    return subprocess.Popen((sys.executable, "-P", "-m", "spkd", "serve"), stderr=subprocess.DEVNULL)


def run_soak(soak: Soak, step_count: int, stream_count: int) -> list[float]:
    """Returns the last daemon's memory at each step."""
    callers = [soak.simulate_caller() for _ in range(stream_count)]
    kill_steps = {
        round(step_count * KILL_PHASE_FRACTION * (kill + 1) / KILL_COUNT) for kill in range(KILL_COUNT)
    }
    memory: list[float] = []
    daemon, start_time = start_daemon(), time.monotonic()
    try:
        for step in range(step_count):
            time.sleep(max(0, start_time + step * PACKET_SECONDS - time.monotonic()))
            if daemon.poll() is not None:
                raise click.ClickException(f"the daemon exited by itself, with status {daemon.returncode}")
            if step in kill_steps:
                daemon.kill()
                daemon.wait()
                daemon, memory = start_daemon(), []
                soak.counts["kills"] += 1
            if step % round(FORGET_INTERVAL_SECONDS / PACKET_SECONDS) == 0:
                soak.toggle_guest()
            if step > max(kill_steps) + 10:  # a kill takes unanswered messages with it
                soak.send_bad_message()
            for caller in callers:
                next(caller)
            soak.read_messages()
            memory.append(get_resident_megabytes(daemon.pid))
        time.sleep(0.5)
        soak.read_messages()
    finally:
        daemon.terminate()
        daemon.wait()
    return memory


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(2), default=10.0, show_default=True)
@click.option(
    "--streams", "stream_count", type=click.IntRange(1, 500), default=40, show_default=True, help="At a time."
)
@click.option("--seed", default=0, show_default=True)
def main(minutes: float, stream_count: int, seed: int) -> None:
    with use_temporary_home():
        click.echo(f"Soaking model {load_bundle().model_id} for {minutes:g} minutes.")
        soak = Soak(seed)
        memory = run_soak(soak, round(minutes * 60 / PACKET_SECONDS), stream_count)
    quarters = [median(quarter) for quarter in np.array_split(memory, 4)]
    click.echo(", ".join(f"{count} {what}" for what, count in sorted(soak.counts.items())))
    click.echo(
        f"The last daemon's memory, by quarter of its life: {', '.join(f'{mb:.1f}' for mb in quarters)} MB"
    )
    if (growth := quarters[3] - quarters[1]) > MAX_GROWTH_MEGABYTES:
        soak.faults.append(f"memory grew by {growth:.1f} MB after warming up")
    if soak.counts["refusals"] != soak.counts["bad messages"]:
        soak.faults.append("not every bad message was refused")
    if not soak.counts["accepts"]:
        soak.faults.append("nobody was accepted, so the run proves nothing")
    click.echo("\n".join(soak.faults) or "No stale accept, and no other fault.")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
