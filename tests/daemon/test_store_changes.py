"""A running daemon, and a store that other processes change, lock or damage."""

import time

import pytest

from spkd.library import Voices

from helpers.daemon import get_decisions, get_stream_status, send_until_accepted, stream_in_realtime
from helpers.resources import IMPOSTOR_CLIP, TARGET_CLIP, load_samples
from helpers.store import copy_speaker, damage_recordings, lock_store

pytestmark = pytest.mark.usefixtures("enrolled_alice")


def test_a_lock_does_not_hide_a_forget_and_no_score_names_the_speaker(start_each_daemon, spkd_home):
    raw_client = start_each_daemon().raw_client
    with stream_in_realtime(spkd_home, "hall"):
        raw_client.wait_for(decision="accept")
        with lock_store(spkd_home, "SELECT 1"):
            time.sleep(1)
            assert get_stream_status(raw_client, "hall")["decision"] == "accept"
        with lock_store(spkd_home, "DELETE FROM speakers"):
            raw_client.wait_for(decision="undecided", reason="checking", timeout=5)
            raw_client.events.clear()
            raw_client.send_audio("door", load_samples(TARGET_CLIP))
            assert raw_client.send_request("end", stream="door")["accepted_speaker"] is None
            assert raw_client.wait_for(type="heartbeat")["accepted"] == {}
        raw_client.wait_for(stream="hall", reason="forgotten")
        raw_client.wait_for(stream="hall", type="score")
    assert {event["speaker"] for event in raw_client.events if event["type"] == "score"} == {None}


def test_adding_audio_keeps_a_live_verdict_and_replacing_ends_it(start_each_daemon, spkd_home):
    raw_client = start_each_daemon().raw_client
    with stream_in_realtime(spkd_home, "hall"):
        raw_client.wait_for(decision="accept")
        Voices().enroll("alice", TARGET_CLIP, existing="add")
        add_uptime = raw_client.send_request("status")["uptime"]
        while raw_client.wait_for(type="heartbeat")["uptime"] < add_uptime:
            pass
        raw_client.wait_for(accepted={"hall": "alice"}, timeout=60)
        assert ("undecided", "forgotten") not in get_decisions(raw_client.events, "hall")
        Voices().enroll("alice", IMPOSTOR_CLIP, existing="replace")
        raw_client.wait_for(stream="hall", reason="forgotten")


def test_one_damaged_speaker_leaves_the_others_served(start_daemon):
    copy_speaker("alice", "damaged")
    damage_recordings("damaged")
    daemon = start_daemon()
    send_until_accepted(daemon.raw_client)
    daemon.raw_client.send_audio("door", load_samples(TARGET_CLIP), claim="damaged")
    assert daemon.raw_client.send_request("end", stream="door")["reason"] == "checking"
    daemon.raw_client.send_audio("enrollment", load_samples(IMPOSTOR_CLIP), enroll="bob")
    assert daemon.raw_client.send_request("end", stream="enrollment")["reason"] == "enrolled"
    assert "'damaged' is damaged" in daemon.log.read_text()
