"""The daemon's core on a fake clock, for cases that would take too long in real time."""

import shutil

import pytest

from spkd.daemon.store_watcher import RETRY_INTERVAL_SECONDS

from helpers.core import CoreHarness
from helpers.daemon import BYTES_PER_SECOND, IMPOSTOR_PCM, TARGET_PCM, get_decisions, split_packets
from helpers.processes import wait_until
from helpers.resources import ENROLLMENT_CLIP, load_samples
from helpers.store import copy_speaker, execute_sql

pytestmark = pytest.mark.usefixtures("enrolled_alice")

ACCEPT = ("accept", "match")


@pytest.fixture
def harness(enrolled_alice, bundle):
    with CoreHarness(bundle) as core_harness:
        yield core_harness


def send_in_real_time(harness, data):
    for packet in split_packets(data):
        harness.send_audio("hall", packet, claim="alice")
        harness.run_tick()


@pytest.mark.parametrize("fault", ["link", "pause"])
@pytest.mark.parametrize("seconds", [9, 15, 100])
def test_speech_from_a_long_outage_is_not_accepted_but_later_speech_is(harness, fault, seconds):
    send_in_real_time(harness, bytes(BYTES_PER_SECOND))
    if fault == "link":
        harness.run_for(seconds)
    else:
        harness.now += seconds
    late_speech = load_samples(ENROLLMENT_CLIP).tobytes()[: 5 * BYTES_PER_SECOND]
    for packet in split_packets(late_speech.ljust(seconds * BYTES_PER_SECOND, b"\0")):
        harness.send_audio("hall", packet, claim="alice")
    send_in_real_time(harness, bytes(3 * BYTES_PER_SECOND))
    assert ACCEPT not in get_decisions(harness.events, "hall")
    assert not any(event.get("accepted") for event in harness.events)
    assert harness.get_reply("sync", stream="hall")["accepted_speaker"] == "alice"
    send_in_real_time(harness, TARGET_PCM)
    assert get_decisions(harness.events, "hall")[-1] == ACCEPT


def test_a_long_backlog_is_split_at_each_change_of_claim(harness):
    harness.send_audio("hall", TARGET_PCM * 12, claim="alice")
    harness.send_request("sync", stream="hall")
    harness.send_audio("hall", IMPOSTOR_PCM * 12)
    harness.send_request("sync", stream="hall")
    harness.send_audio("hall", IMPOSTOR_PCM, claim="alice")
    verdicts = [harness.get_reply("end", stream="hall"), *harness.replies]
    assert [(verdict["decision"], verdict["speaker"]) for verdict in verdicts] == [
        ("reject", "alice"),
        ("accept", "alice"),
        ("reject", None),
    ]
    assert ACCEPT not in get_decisions(harness.events, "hall")


def test_a_reused_name_keeps_its_events_and_replies_in_order(harness):
    for index, data in enumerate((TARGET_PCM * 12, IMPOSTOR_PCM, TARGET_PCM)):
        harness.send_audio("hall", data, claim="alice")
        harness.send_request("end", stream="hall", id=index)
    harness.run_for(1.5)
    assert [(reply["id"], reply["decision"]) for reply in harness.replies] == [
        (0, "accept"),
        (1, "reject"),
        (2, "accept"),
    ]
    assert [event["state"] for event in harness.events if event["type"] == "stream"] == [
        "started",
        "ended",
    ] * 3


def test_a_failed_recomputation_is_retried(harness, caplog):
    copy_speaker("alice", "copy")
    execute_sql("UPDATE recordings SET crc = crc + 1 WHERE speaker = 'copy'")
    harness.run_tick()
    wait_until(lambda: "cannot recompute the speaker model of 'copy'" in caplog.text)
    execute_sql("UPDATE recordings SET crc = crc - 1 WHERE speaker = 'copy'")
    harness.run_for(1)
    assert harness.get_reply("status")["deriving"] == 1
    harness.run_for(RETRY_INTERVAL_SECONDS)
    wait_until(lambda: harness.get_reply("status")["deriving"] == 0, timeout=60)


def test_nobody_is_accepted_while_the_store_is_replaced_by_an_unreadable_file(
    harness, spkd_home, alice_store_path
):
    send_in_real_time(harness, TARGET_PCM)
    (spkd_home / "junk").write_bytes(b"junk" * 1000)
    (spkd_home / "junk").replace(spkd_home / "speakers.db")
    send_in_real_time(harness, TARGET_PCM)
    assert get_decisions(harness.events, "hall")[-2:] == [ACCEPT, ("undecided", "checking")]
    shutil.copy(alice_store_path, spkd_home / "backup").replace(spkd_home / "speakers.db")
    send_in_real_time(harness, TARGET_PCM)
    assert get_decisions(harness.events, "hall")[-1] == ACCEPT
