"""Limits, senders ahead of real time, and overload."""

import os
import signal
import time
from contextlib import closing
from itertools import accumulate, count

import pytest
import zmq

from spkd.daemon.load_monitor import LoadMonitor

from helpers.daemon import (
    BYTES_PER_SECOND,
    TARGET_PCM,
    RawClient,
    get_decisions,
    run_periodically,
    send_until_accepted,
    stream_in_realtime,
    write_config,
)
from helpers.processes import wait_until

pytestmark = pytest.mark.usefixtures("enrolled_alice")

TELEPHONY_FIELDS = {"rate": 8000, "encoding": "mulaw", "claim": "alice"}


def get_error_code(raw_client, *arguments, **fields):
    """Sends audio. Returns the error code of its reply, or None if it has no reply."""
    raw_client.send_audio(*arguments, **fields)
    if (reply := raw_client.send_request("status"))["op"] == "status":
        return None
    assert (reply["stream"], raw_client.receive_reply()["op"]) == (arguments[0], "status")
    return reply["error"]


def test_the_default_limits_are_above_real_use(start_daemon):
    raw_client = start_daemon().raw_client
    assert get_error_code(raw_client, "long", bytes(120 * BYTES_PER_SECOND)) is None
    raw_client.send_request("end", stream="long")
    for index in range(5000):
        raw_client.send_audio(f"call {index}", bytes(320))
    status = raw_client.send_request("status")
    assert (len(status["streams"]), status["refused"]) == (5000, {})


def test_each_limit_refuses_with_its_code(start_daemon, spkd_home):
    write_config(
        spkd_home,
        "[limits]\nmessage_bytes = 100_000\nstreams = 3\nstreams_per_sender = 2\nqueued_seconds = 5",
    )
    raw_client = start_daemon().raw_client
    assert get_error_code(raw_client, "a", bytes(100_002)) == "too_large"
    assert get_error_code(raw_client, "a", bytes(8000 * 6), **TELEPHONY_FIELDS) == "queue_full"
    assert [get_error_code(raw_client, name, bytes(100_000)) for name in "abc"] == [
        None,
        None,
        "too_many_streams",
    ]
    with closing(RawClient(spkd_home)) as other:
        assert [get_error_code(other, name, bytes(2)) for name in "cd"] == [None, "too_many_streams"]
        raw_client.send_request("end", stream="a")
        assert get_error_code(other, "d", bytes(2)) is None


def test_a_full_queue_refuses_backlogs_and_enrollments_but_not_live_audio(start_daemon, spkd_home):
    write_config(spkd_home, f"[limits]\nqueued_bytes = {len(TARGET_PCM)}")
    raw_client = start_daemon().raw_client
    assert get_error_code(raw_client, "enrollment", TARGET_PCM, enroll="bob") is None
    assert get_error_code(raw_client, "enrollment", bytes(2), enroll="bob") == "queue_full"
    assert get_error_code(raw_client, "ahead", TARGET_PCM) == "queue_full"
    assert get_error_code(raw_client, "live", TARGET_PCM[:BYTES_PER_SECOND]) is None


def test_a_sender_far_ahead_of_real_time_does_not_starve_live_ones(start_daemon, spkd_home):
    raw_client = start_daemon().raw_client
    raw_client.subscriber.unsubscribe(b"")
    raw_client.subscriber.subscribe(b"stream/live")
    with (
        closing(RawClient(spkd_home)) as bulk_sender,
        stream_in_realtime(spkd_home, "live", 0.02),
        stream_in_realtime(spkd_home, "live in seconds", 1),
    ):
        for _ in range(2):
            raw_client.wait_for(state="started")
        for index in range(60):
            bulk_sender.send_audio(f"file {index}", TARGET_PCM * 18, **TELEPHONY_FIELDS)
        bulk_sender.send_request("status")
        for _ in range(4):
            time.sleep(0.5)
            streams = raw_client.send_request("status")["streams"]
            assert [(status["state"], status["lag"] < 2) for status in streams[:2]] == [("live", True)] * 2
        assert max(status["lag"] for status in streams) > 60
        assert not raw_client.subscriber.poll(0)


@pytest.mark.parametrize(("scored_seconds", "is_overloaded"), [([0] * 5, False), ([50] * 3 + [0] * 5, True)])
def test_a_busy_period_without_scoring_neither_starts_nor_ends_an_overload(scored_seconds, is_overloaded):
    monitor = LoadMonitor(0)
    for second, scored in enumerate(accumulate(scored_seconds), 1):
        monitor.busy_seconds += 1
        monitor.update(second, scored, live_stream_count=100)
    assert monitor.is_overloaded == is_overloaded


def test_a_daemon_that_falls_behind_reports_it_and_refuses_new_streams(start_daemon, spkd_home):
    daemon = start_daemon()
    raw_client = daemon.raw_client
    raw_client.subscriber.unsubscribe(b"")
    for topic in (b"heartbeat/", b"stream/hall/", b"decision/hall/"):
        raw_client.subscriber.subscribe(topic)
    names = [f"call {index}" for index in range(1000)]
    for name in names:
        raw_client.send_audio(name, b"\xff", **TELEPHONY_FIELDS)
    send_until_accepted(raw_client)
    for index, name in enumerate(names, 1):
        raw_client.send_audio(name, b"\xff" * 8000 * 10, **TELEPHONY_FIELDS)
        if index % 250 == 0:
            raw_client.send_audio("hall", TARGET_PCM, claim="alice")
    raw_client.send_request("speakers")

    def suspend_briefly():
        for signal_number, seconds in ((signal.SIGSTOP, 0.2), (signal.SIGCONT, 0)):
            for pid in daemon.list_scoring_pids():
                os.kill(pid, signal_number)
            time.sleep(seconds)

    with run_periodically(suspend_briefly, interval_seconds=0.01):  # simulates a far slower machine
        raw_client.wait_for(stream="hall", state="stalled", reason="overloaded", timeout=60)
        new_names = (f"new stream {index}" for index in count())
        wait_until(lambda: get_error_code(raw_client, next(new_names), bytes(2)) == "overloaded")
        assert raw_client.wait_for(type="heartbeat", overloaded=True)["accepted"] == {}
    assert ("undecided", "stalled") in get_decisions(raw_client.events, "hall")
    wait_until(lambda: max(status["lag"] for status in raw_client.send_request("status")["streams"]) < 1, 60)
    wait_until(lambda: get_error_code(raw_client, "new stream", bytes(2)) is None, timeout=60)
    assert "overloaded: refusing new streams" in daemon.log.read_text()


def test_unread_replies_are_bounded_in_bytes(start_daemon, spkd_home):
    raw_client = start_daemon().raw_client
    for index in range(1000):
        raw_client.send_audio(f"call {index}", bytes(2))
    raw_client.send_request("speakers")
    with zmq.Context.instance().socket(zmq.DEALER) as slow_reader:
        slow_reader.linger, slow_reader.rcvhwm = 0, 1
        slow_reader.connect(f"ipc://{spkd_home}/requests.sock")
        for _ in range(1000):
            slow_reader.send_json({"op": "status"})
        wait_until(lambda: raw_client.send_request("status")["refused"].get("queue_full", 0) > 800, 30)
        assert sum(len(slow_reader.recv()) for _ in range(1000)) < 40e6
        slow_reader.send_json({"op": "status"})
        assert slow_reader.recv_json()["ok"]
