"""A real daemon, a client that knows only the wire protocol, and real-time senders."""

import json
import os
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from itertools import cycle

import zmq

from helpers.processes import CLI_COMMAND, list_child_pids, wait_until
from helpers.resources import IMPOSTOR_CLIP, TARGET_CLIP, load_samples

TARGET_PCM = load_samples(TARGET_CLIP).tobytes()
IMPOSTOR_PCM = load_samples(IMPOSTOR_CLIP).tobytes()
BYTES_PER_SECOND = 32000
WORKER_COUNT = int(os.environ.get("SPKD_TEST_WORKERS", "1"))


class RawClient:
    """A sender and a subscriber that know only the wire protocol."""

    def __init__(self, spkd_home):
        self.dealer, self.subscriber = (zmq.Context.instance().socket(kind) for kind in (zmq.DEALER, zmq.SUB))
        self.dealer.linger = self.subscriber.linger = self.subscriber.rcvhwm = 0
        self.dealer.connect(f"ipc://{spkd_home}/requests.sock")
        self.subscriber.subscribe(b"")
        self.subscriber.connect(f"ipc://{spkd_home}/events.sock")
        self.events = []

    def close(self):
        self.dealer.close()
        self.subscriber.close()

    def send_audio(self, stream, data, rate=16000, **fields):
        header = {"op": "audio", "stream": stream, "rate": rate, **fields}
        self.dealer.send_multipart([json.dumps(header).encode(), bytes(data)])

    def send_clock(self):
        self.dealer.send_json({"op": "clock", "time": time.monotonic()})

    def receive_reply(self, timeout=20):
        assert self.dealer.poll(timeout * 1000), "no reply"
        return self.dealer.recv_json()

    def send_request(self, op, **fields):
        self.dealer.send_json({"op": op, **fields})
        return self.receive_reply()

    def wait_for(self, timeout=20, **fields):
        """The next event with these fields. `events` keeps all that were read."""
        deadline = time.monotonic() + timeout
        while self.subscriber.poll(max(0, (deadline - time.monotonic()) * 1000)):
            self.events.append(event := json.loads(self.subscriber.recv_multipart()[1]))
            if fields.items() <= event.items():
                return event
        raise AssertionError(f"no event with {fields}; the last were {self.events[-5:]}")


class Daemon:
    def __init__(self, spkd_home, *arguments):
        self.log = spkd_home / "daemon.log"
        if WORKER_COUNT > 1:
            arguments = ("--workers", WORKER_COUNT, *arguments)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([*CLI_COMMAND, "serve", *map(str, arguments)], stderr=log)
        self.raw_client = RawClient(spkd_home)

    def list_scoring_pids(self):
        return list_child_pids(self.process.pid) if WORKER_COUNT > 1 else [self.process.pid]

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self.raw_client.close()


def write_config(spkd_home, text):
    (spkd_home / "spkd.toml").write_text(text)


def send_until_accepted(raw_client, stream="hall", claim="alice"):
    raw_client.send_audio(stream, TARGET_PCM, claim=claim)
    raw_client.wait_for(stream=stream, decision="accept")


def get_stream_status(raw_client, stream):
    return next(
        status for status in raw_client.send_request("status")["streams"] if status["stream"] == stream
    )


@contextmanager
def run_periodically(action, interval_seconds):
    """Calls `action` on another thread until the block ends."""
    stop = threading.Event()

    def run_until_stopped():
        while not stop.wait(interval_seconds):
            action()

    thread = threading.Thread(target=run_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def stream_in_realtime(spkd_home, stream, packet_seconds=0.1):
    """Sends alice's speech on its own connection: one clip at once, then packets in real time."""
    packets = cycle(split_packets(TARGET_PCM, packet_seconds))
    with closing(RawClient(spkd_home)) as raw_client:
        raw_client.send_audio(stream, TARGET_PCM, claim="alice")
        with run_periodically(
            lambda: raw_client.send_audio(stream, next(packets), claim="alice"), packet_seconds
        ):
            yield


def get_stream_states(raw_client, stream):
    return [
        event["state"]
        for event in raw_client.events
        if event["type"] == "stream" and event["stream"] == stream
    ]


def get_decisions(events, stream):
    return [
        (event["decision"], event["reason"])
        for event in events
        if event["type"] == "decision" and event["stream"] == stream
    ]


def wait_for_speaker_models(raw_client):
    wait_until(lambda: raw_client.send_request("status")["deriving"] == 0, timeout=120)


def split_packets(data, packet_seconds=0.1):
    size = round(packet_seconds * BYTES_PER_SECOND)
    return [data[start : start + size] for start in range(0, len(data), size)]
