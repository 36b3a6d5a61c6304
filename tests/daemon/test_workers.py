"""`serve --workers 2`. The other daemon tests run against workers with SPKD_TEST_WORKERS=2."""

import json
import os
import signal
import socket
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import msgspec
import pytest

from spkd.daemon.workers.router import get_worker_index
from spkd.daemon.workers.stream_table import StreamTable
from spkd.protocol import DecisionEvent, StreamEvent, build_topic
from spkd.settings import LimitSettings

from helpers import daemon as daemon_helpers
from helpers.daemon import (
    TARGET_PCM,
    RawClient,
    get_decisions,
    send_until_accepted,
    stream_in_realtime,
    write_config,
)
from helpers.processes import list_child_pids, run_cli, wait_until
from helpers.store import list_names

pytestmark = pytest.mark.usefixtures("enrolled_alice")

SHORT_FREEZE_TIMEOUT_COMMAND = (
    sys.executable,
    "-c",
    "import spkd.commands, spkd.daemon.workers.parent as parent\n"
    "parent.FREEZE_TIMEOUT_SECONDS = 2.5; spkd.commands.main()",
)


def find_stream_name(worker_index, prefix="call"):
    names = (f"{prefix}{number}" for number in count())
    return next(name for name in names if get_worker_index(name, 2) == worker_index)


FIRST_STREAM, SECOND_STREAM = STREAMS = [find_stream_name(index) for index in range(2)]


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return False


def assert_consecutive_seqs(events, stream):
    for event_type in ("stream", "decision", "score"):
        seqs = [
            event["seq"] for event in events if (event["type"], event.get("stream")) == (event_type, stream)
        ]
        assert seqs == list(range(len(seqs)))


def test_two_workers_act_as_one_daemon(start_daemon, spkd_home, monkeypatch):
    write_config(
        spkd_home, "workers = 2\n[limits]\nstreams = 3\nstreams_per_sender = 2\nqueued_bytes = 1_200_000"
    )
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        closing(RawClient(spkd_home)) as other_client,
    ):
        manager.bind(address := str(spkd_home / "notify"))
        manager.settimeout(20)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        daemon = start_daemon()
        raw_client, worker_pids = daemon.raw_client, list_child_pids(daemon.process.pid)
        assert [manager.recv(99) for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]

        # An enrollment holds its bytes, so the second exceeds the limit that the two workers share.
        raw_client.send_audio(FIRST_STREAM, bytes(650_000), enroll="bob")
        raw_client.send_audio(SECOND_STREAM, bytes(650_000), enroll="carol")
        assert raw_client.receive_reply()["error"] == "queue_full"
        for stream in STREAMS:
            assert raw_client.send_request("abort", stream=stream)["ok"]
        wait_until(lambda: not raw_client.send_request("status")["streams"])
        raw_client.wait_for(type="heartbeat", streams=0)
        raw_client.events.clear()

        for stream in STREAMS:
            raw_client.send_audio(stream, TARGET_PCM, claim="alice")
        assert {raw_client.wait_for(decision="accept")["stream"] for _ in STREAMS} == {*STREAMS}
        status = raw_client.send_request("status")
        assert (status["workers"], status["refused"]) == (2, {"queue_full": 1})
        assert {entry["stream"]: entry["decision"] for entry in status["streams"]} == dict.fromkeys(
            STREAMS, "accept"
        )

        raw_client.send_audio("third", b"")
        assert "limits.streams_per_sender = 2" in raw_client.receive_reply()["message"]
        assert other_client.send_request("end", stream=SECOND_STREAM)["error"] == "stream_taken"
        other_client.send_audio("third", b"")
        other_client.send_audio("fourth", b"")
        assert "limits.streams = 3" in other_client.receive_reply()["message"]

        assert raw_client.send_request("forget", speaker="alice", id=7) == {
            "ok": True,
            "op": "forget",
            "id": 7,
        }
        assert all(entry["decision"] != "accept" for entry in raw_client.send_request("status")["streams"])
        assert raw_client.wait_for(type="heartbeat", accepted={})["instance"] == status["instance"]

        daemon.process.terminate()
        ended_streams = {raw_client.wait_for(state="ended", reason="shutdown")["stream"] for _ in range(3)}
        assert (ended_streams, daemon.process.wait(20)) == ({*STREAMS, "third"}, 0)
        assert b"STOPPING=1" in iter(lambda: manager.recv(99), None)
    assert not any(map(is_running, worker_pids))
    for stream in STREAMS:
        assert get_decisions(raw_client.events, stream)[-1][0] == "undecided"
        assert_consecutive_seqs(raw_client.events, stream)


def test_a_frozen_worker_is_withdrawn_and_replaced_and_none_outlives_the_parent(
    start_daemon, spkd_home, monkeypatch
):
    monkeypatch.setattr(daemon_helpers, "CLI_COMMAND", SHORT_FREEZE_TIMEOUT_COMMAND)
    daemon = start_daemon("--workers", 2)
    raw_client, enrollment_stream = daemon.raw_client, find_stream_name(0, "enrollment")
    with stream_in_realtime(spkd_home, SECOND_STREAM):
        raw_client.wait_for(stream=SECOND_STREAM, decision="accept")
        raw_client.send_audio(enrollment_stream, TARGET_PCM, enroll="bob")
        send_until_accepted(raw_client, FIRST_STREAM)
        audio_seconds = raw_client.send_request("status")["audio"]
        os.kill(list_child_pids(daemon.process.pid)[0], signal.SIGSTOP)
        raw_client.dealer.send_json({"op": "sync", "stream": FIRST_STREAM, "id": "pending"})

        raw_client.wait_for(stream=FIRST_STREAM, decision="undecided", reason="stalled")
        raw_client.wait_for(stream=FIRST_STREAM, state="ended", reason="failed", verdict=None)
        assert_consecutive_seqs(raw_client.events, FIRST_STREAM)
        raw_client.wait_for(type="heartbeat", accepted={SECOND_STREAM: "alice"})
        reply = raw_client.receive_reply()
        assert (reply["op"], reply["id"], reply["error"]) == ("sync", "pending", "failed")

    # The replacement must not store the rest of the enrollment.
    raw_client.send_audio(enrollment_stream, TARGET_PCM, enroll="bob")
    raw_client.dealer.send_json({"op": "end", "stream": enrollment_stream})
    replies = [raw_client.receive_reply() for _ in range(3)]
    assert [(reply["op"], reply["error"]) for reply in replies] == [
        ("audio", "failed"),
        ("audio", "failed"),
        ("end", "failed"),
    ]
    assert list_names() == ["alice"]
    raw_client.send_audio(FIRST_STREAM, TARGET_PCM, claim="alice")
    assert raw_client.send_request("sync", stream=FIRST_STREAM)["decision"] == "accept"
    status = raw_client.send_request("status")
    assert (status["workers"], status["worker_restarts"]) == (2, 1)
    assert status["audio"] > audio_seconds

    worker_pids = list_child_pids(daemon.process.pid)
    os.kill(worker_pids[0], signal.SIGSTOP)
    daemon.process.kill()
    wait_until(lambda: not any(map(is_running, worker_pids)))


def test_a_worker_that_cannot_start_stops_the_daemon_with_its_error(spkd_home):
    (spkd_home / "model.npz").write_bytes(b"damaged")
    result = run_cli("serve", "--workers", 2)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "model.npz" in result.stderr


class TestStreamTable:
    @pytest.fixture
    def published_events(self):
        return []

    @pytest.fixture
    def table(self, published_events):
        table = StreamTable(LimitSettings(), lambda _, data: published_events.append(json.loads(data)))
        self.publish(table, StreamEvent("hall", 0, 0.0, "started", "audio"))
        return table

    def publish(self, table, event, is_current=True):
        topic = build_topic(event.__struct_config__.tag, event.stream)
        table.publish_events(0, [(topic, msgspec.json.encode(event))], is_current)

    def test_a_late_accept_is_withheld_until_the_worker_confirms_it(self, table, published_events):
        self.publish(table, DecisionEvent("hall", 0, 1.0, "accept", "alice", 5.0, "match"), is_current=False)
        assert table.accepted_speakers == {}
        table.publish_events(0, [], is_current=True)
        assert table.accepted_speakers == {"hall": "alice"}
        self.publish(table, DecisionEvent("hall", 1, 2.0, "reject", "alice", -5.0, "other_voice"))
        assert [event["accepted_speaker"] for event in published_events[1:]] == [None, "alice", None]
        assert_consecutive_seqs(published_events, "hall")

    def test_an_exit_withdraws_the_accept_of_an_enrollments_successor(self, table, published_events):
        self.publish(table, StreamEvent("hall", 0, 0.0, "started", "audio"))
        self.publish(table, DecisionEvent("hall", 0, 1.0, "accept", "alice", 5.0, "match"))
        self.publish(table, StreamEvent("hall", 1, 9.0, "ended", "end"))  # once the enrollment is stored
        table.end_streams(0)
        assert get_decisions(published_events, "hall") == [("accept", "match"), ("undecided", "ended")]
        assert (table.accepted_speakers, table.rows) == ({}, {})
