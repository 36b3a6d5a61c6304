"""Tags, watch lists, and identification among more speakers than are scored in full."""

import json
from concurrent.futures import Future

import pytest

from spkd.library import Voices
from spkd.models import speaker_cache
from spkd.scoring.search import get_exhaustive_limit

from helpers.core import CoreHarness
from helpers.daemon import IMPOSTOR_PCM, get_decisions, split_packets, write_config
from helpers.history import HISTORY_CONFIG
from helpers.processes import run_cli, wait_until
from helpers.resources import ENROLLMENT_CLIP, load_samples
from helpers.store import lock_store, put_background_speakers

pytestmark = pytest.mark.usefixtures("enrolled_alice")

ALICE_PCM = load_samples(ENROLLMENT_CLIP)[: 8 * 16000].tobytes()


@pytest.fixture
def harness(enrolled_alice, bundle):
    with CoreHarness(bundle) as core_harness:
        yield core_harness


def send_live(harness, data, **fields):
    for packet in split_packets(data):
        harness.send_audio("call", packet, **fields)
        harness.run_tick()


def score_audio(harness, data, **fields):
    harness.send_audio("call", data, **fields)
    return harness.get_reply("end", stream="call")


def get_alerts(harness):
    return [event for event in harness.events if event["type"] == "alert"]


def test_a_listed_speaker_raises_one_alert_until_they_are_forgotten(harness, bundle):
    put_background_speakers(bundle, 5, ["fraud"])
    Voices().update_tags("alice", add=["fraud"])
    assert score_audio(harness, IMPOSTOR_PCM, claim="other0", watchlist="fraud")["alerts"] == []
    send_live(harness, ALICE_PCM + bytes(12 * 32000) + ALICE_PCM, claim="other0", watchlist="fraud")
    (event,) = get_alerts(harness)
    verdict = harness.get_reply("sync", stream="call")
    assert (verdict["decision"], verdict["speaker"]) == ("reject", "other0")
    assert verdict["alerts"] == [{"speaker": "alice", "score": event["score"], "t": event["t"]}]
    Voices().forget("alice")
    assert score_audio(harness, ALICE_PCM, claim="other0", watchlist="fraud")["alerts"] == []
    assert len(get_alerts(harness)) == 1


@pytest.mark.parametrize("seconds", [1.3, 1.6, 1.9])
def test_a_listed_speaker_who_is_accepted_on_a_short_utterance_raises_an_alert(harness, seconds):
    Voices().update_tags("alice", add=["fraud"])
    verdict = score_audio(harness, ALICE_PCM[: round(seconds * 16000) * 2], claim="alice", watchlist="fraud")
    assert [alert["speaker"] for alert in verdict["alerts"]] == [verdict["accepted_speaker"]] == ["alice"]


@pytest.mark.parametrize(
    ("statement", "expected"), [("UPDATE speakers SET band = 'telephone'", 1), ("DELETE FROM speakers", 0)]
)
def test_an_alert_waits_for_an_unreadable_store(harness, spkd_home, statement, expected):
    Voices().update_tags("alice", add=["fraud"])
    send_live(harness, bytes(16000), claim="alice", watchlist="fraud")
    with lock_store(spkd_home, statement):
        send_live(harness, ALICE_PCM[:96000], claim="alice", watchlist="fraud")
        assert get_alerts(harness) == []
    harness.run_for(0.5)
    assert len(get_alerts(harness)) == expected


def test_status_lists_no_alert_while_the_store_is_unreadable(harness, spkd_home):
    Voices().update_tags("alice", add=["fraud"])
    send_live(harness, ALICE_PCM[:96000], watchlist="fraud")
    assert len(harness.get_reply("status")["streams"][0]["alerts"]) == 1
    with lock_store(spkd_home, "DELETE FROM speakers"):
        assert harness.get_reply("status")["streams"][0]["alerts"] == []


def test_a_stream_that_waits_for_its_model_can_be_aborted(harness, bundle, monkeypatch):
    put_background_speakers(bundle, 1)
    monkeypatch.setattr(harness.core.store_watcher.cache, "_load_model", lambda _: Future())
    harness.send_audio("call", ALICE_PCM, claim="other0")
    harness.send_request("abort", stream="call")
    harness.run_for(0.2)
    assert [(reply["op"], reply["ok"]) for reply in harness.replies] == [("abort", True)]


def test_a_watch_list_changes_nothing_about_the_claim(harness, bundle):
    put_background_speakers(bundle, 5, ["fraud"])
    expected = score_audio(harness, ALICE_PCM, claim="alice")
    verdict = score_audio(harness, ALICE_PCM, claim="alice", watchlist="fraud")
    assert (verdict["decision"], verdict["alerts"]) == ("accept", [])
    assert verdict["score"] == pytest.approx(expected["score"], abs=0.01)


def test_a_watch_list_may_be_added_later_and_needs_no_claim(harness):
    Voices().update_tags("alice", add=["fraud"])
    send_live(harness, IMPOSTOR_PCM)
    verdict = score_audio(harness, ALICE_PCM, watchlist="fraud")
    assert (verdict["accepted_speaker"], verdict["alerts"][0]["speaker"]) == ("alice", "alice")


def test_a_tag_restricts_identification_and_follows_the_store(harness, bundle):
    put_background_speakers(bundle, 3, ["staff"])
    send_live(harness, ALICE_PCM, tag="staff")
    assert "alice" not in {event.get("speaker") for event in harness.events}
    Voices().update_tags("alice", add=["staff"])
    send_live(harness, ALICE_PCM, tag="staff")
    assert harness.get_reply("status")["streams"][0]["speaker"] == "alice"
    Voices().update_tags("alice", remove=["staff"])
    assert harness.get_reply("status")["streams"][0]["speaker"] is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tag": "typo"}, "unknown_tag"),
        ({"claim": "alice", "watchlist": "typo"}, "unknown_tag"),
        ({"claim": "alice", "tag": "staff"}, "bad_request"),
        ({"enroll": "bob", "watchlist": "fraud"}, "bad_request"),
        ({"watchlist": ""}, "bad_request"),
    ],
)
def test_a_header_with_an_unusable_tag_is_refused(harness, fields, expected):
    harness.send_audio("call", ALICE_PCM, **fields)
    harness.run_tick()
    assert [reply["error"] for reply in harness.replies] == [expected]


def test_a_search_gives_one_verdict_live_from_a_backlog_and_in_the_library(harness, bundle, monkeypatch):
    monkeypatch.setattr(speaker_cache, "MAX_UNPINNED_COUNT", 2)
    put_background_speakers(bundle, get_exhaustive_limit(is_neural=False))
    audio = IMPOSTOR_PCM + ALICE_PCM
    with Voices().open_stream(16000) as stream:
        stream.feed(audio)
        expected = stream.finish()
    assert expected.turns[-1].speaker == "alice"
    send_live(harness, audio)
    for verdict in (harness.get_reply("end", stream="call"), score_audio(harness, audio)):
        assert [(turn["speaker"], turn["score"]) for turn in verdict["turns"]] == [
            (turn.speaker, pytest.approx(turn.score, abs=0.01)) for turn in expected.turns
        ]
    assert len(harness.core.store_watcher.cache.gallery.names) <= 2


def test_an_open_stream_continues_when_the_store_grows_past_the_exhaustive_limit(harness, bundle):
    send_live(harness, ALICE_PCM)
    put_background_speakers(bundle, get_exhaustive_limit(is_neural=False))
    send_live(harness, ALICE_PCM)
    assert get_decisions(harness.events, "call")[-1] == ("accept", "match")
    Voices().forget("alice")
    send_live(harness, ALICE_PCM)
    assert ("undecided", "forgotten") in get_decisions(harness.events, "call")
    assert harness.get_reply("end", stream="call")["accepted_speaker"] is None


def test_the_commands_report_an_alert_and_the_history_records_it(bundle, spkd_home, start_daemon):
    put_background_speakers(bundle, 2, ["staff"])
    Voices().update_tags("alice", add=["fraud"])
    write_config(spkd_home, HISTORY_CONFIG)
    raw_client = start_daemon().raw_client
    local = run_cli("verify", "other0", ENROLLMENT_CLIP, "--watchlist", "fraud")
    assert "alert: matches alice" in local.stdout
    assert (
        run_cli("send", ENROLLMENT_CLIP, "--claim", "other0", "--watchlist", "fraud").stdout == local.stdout
    )
    assert raw_client.wait_for(type="alert")["speaker"] == "alice"
    assert (
        json.loads(run_cli("identify", ENROLLMENT_CLIP, "--tag", "staff", "--json").stdout)["speaker"] is None
    )
    wait_until(
        lambda: "alert" in [record["kind"] for record in raw_client.send_request("history")["records"]]
    )
