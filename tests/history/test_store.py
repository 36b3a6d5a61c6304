"""The history file: filters, expiry, its bound on audio, and how it follows the speaker store."""

import time

import pytest
from msgspec.structs import replace

from spkd.administration import Administrator
from spkd.audio.format import AudioFormat
from spkd.errors import SpkdError
from spkd.history import store as history_store
from spkd.history.store import AudioClip, HistoryEntry, HistoryStore, format_record_time
from spkd.library import Voices
from spkd.results import Candidate, HistoryRecord, Turn
from spkd.settings import HistorySettings
from spkd.storage.speaker_store import SpeakerStore

from helpers.store import UNUSUAL_NAME, generate_bytes, put_fake_speaker

AUDIO_BYTE_COUNT = 80_000


def build_entry(stream, decision="undecided", age_days=0, **fields):
    record = HistoryRecord(
        time=format_record_time(time.time() - age_days * 86_400),
        kind="stream",
        stream=stream,
        decision=decision,
        **{"speaker": None, "score": 0.0, "llr": 0.0, "speech": 2.0, "reason": "unsure"} | fields,
    )
    return HistoryEntry(
        record, AudioClip(AudioFormat(16000), generate_bytes(stream, "audio", AUDIO_BYTE_COUNT))
    )


def has_audio_on_disk(directory, stream):
    audio = generate_bytes(stream, "audio", AUDIO_BYTE_COUNT)
    contents = b"".join(path.read_bytes() for path in directory.iterdir())
    return any(audio[start : start + 64] in contents for start in range(0, AUDIO_BYTE_COUNT, 4000))


def list_streams(history, **filters):
    return [record.stream for record in history.list_records(limit=100, **filters) if record.stream]


@pytest.fixture
def history(each_store):
    for name in ("ann", "bob"):
        put_fake_speaker(name)
    with SpeakerStore() as store, HistoryStore(store) as history:
        history.apply_settings(HistorySettings(days=2, audio=True))
        yield history


def test_records_are_filtered_and_paged_newest_first(history):
    history.add_entries(
        [
            build_entry("a", "accept", speaker="ann"),
            build_entry("b", best_match=Candidate("ann", 1.0)),
            build_entry("c", "reject", best_match=Candidate("ann", -9.0)),
        ]
    )
    assert list_streams(history) == ["c", "b", "a"]
    assert list_streams(history, before=3) == list_streams(history, speaker="ann") == ["b", "a"]
    assert list_streams(history, decision="reject") == list_streams(history, stream="c") == ["c"]
    assert history.get_record(1).audio == 2.5
    assert history.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("backup_name", ["speakers.bak", "speakers"])
def test_a_backup_beside_the_store_has_its_own_history(spkd_home, backup_name):
    put_fake_speaker("ann")
    with SpeakerStore() as store, HistoryStore(store) as history:
        history.apply_settings(HistorySettings(days=2))
        history.add_entries([build_entry("a", "accept", speaker="ann")])
        with SpeakerStore(spkd_home / backup_name) as backup, HistoryStore(backup) as backup_history:
            assert list_streams(backup_history) == []
        assert list_streams(history) == ["a"]


def test_records_expire_even_after_the_history_is_turned_off(history, spkd_home):
    history.add_entries([build_entry("old", age_days=3), build_entry("new", age_days=1)])
    history.apply_settings(HistorySettings())
    assert list_streams(history) == ["new"]
    with pytest.raises(SpkdError, match="no record 1"):
        history.get_audio(1)
    history.erase_expired_records()
    assert (has_audio_on_disk(spkd_home, "old"), has_audio_on_disk(spkd_home, "new")) == (False, True)


def test_the_oldest_records_lose_their_audio_at_the_bound(history, monkeypatch):
    monkeypatch.setattr(history_store, "MAX_AUDIO_BYTES", 2 * AUDIO_BYTE_COUNT)
    history.add_entries([build_entry(stream) for stream in "abcd"])
    assert [record.audio for record in history.list_records(limit=9)] == [2.5, 2.5, 0, 0]


def test_forget_without_a_daemon_erases_the_records_the_audio_and_the_name(history, spkd_home):
    put_fake_speaker(name := "a-distinctive-name")
    turn = Turn(start=0, end=1, decision="accept", speaker=name, score=9, speech=1, label=name)
    erased_entries = [
        build_entry("accepted", "accept", speaker=name),
        build_entry("claimed", "reject", speaker=name),
        build_entry("missed", best_match=Candidate(name, 1.0)),
        build_entry("corrected", corrected=name),
        build_entry("conversation", turns=[turn]),
    ]
    kept_entries = [
        build_entry("impostor", "reject", best_match=Candidate(name, -9.0)),
        build_entry("other", "accept", speaker="bob", runner_up=Candidate(name, -3.0)),
    ]
    history.add_entries(erased_entries + kept_entries)
    Voices().forget(name)
    history.add_entries([build_entry("queued", "accept", speaker=name)])

    assert [(record.kind, record.stream) for record in history.list_records(limit=9)] == [
        ("erasure", None),
        ("stream", "other"),
        ("stream", "impostor"),
    ]
    assert not any(has_audio_on_disk(spkd_home, entry.record.stream) for entry in erased_entries)
    assert not any(name.encode() in path.read_bytes() for path in spkd_home.iterdir())


def test_records_follow_a_rename_and_survive_a_replacement(history):
    entry = build_entry("a", "accept", speaker="ann", best_match=Candidate("ann", 9.0))
    history.add_entries([entry])
    history.speaker_store.rename_speaker("ann", UNUSUAL_NAME)
    history.synchronize_speakers()
    put_fake_speaker(UNUSUAL_NAME)
    history.synchronize_speakers()

    enrollment, rename, record = history.list_records(limit=9, speaker=UNUSUAL_NAME)
    assert (enrollment.kind, rename.kind, rename.previous_name) == ("enrollment", "rename", "ann")
    assert record == replace(
        entry.record, id=1, audio=2.5, speaker=UNUSUAL_NAME, best_match=Candidate(UNUSUAL_NAME, 9.0)
    )


def test_a_name_that_passes_to_another_speaker_loses_the_first_ones_records(history):
    history.add_entries([build_entry(name, "accept", speaker=name) for name in ("ann", "bob")])
    history.speaker_store.forget_speaker("ann")
    history.speaker_store.rename_speaker("bob", "ann")
    history.synchronize_speakers()
    assert list_streams(history) == list_streams(history, speaker="ann") == ["bob"]


def test_a_name_that_is_forgotten_and_enrolled_again_loses_its_records(history):
    history.add_entries([build_entry("a", "accept", speaker="ann")])
    history.speaker_store.forget_speaker("ann")
    put_fake_speaker("ann")
    history.synchronize_speakers()
    assert [record.kind for record in history.list_records(limit=9)] == ["enrollment", "erasure"]


def test_an_erasure_that_the_change_log_has_pruned_is_applied_before_any_read(history, monkeypatch):
    monkeypatch.setattr("spkd.storage.change_log.MAX_ENTRY_COUNT", 1)
    history.add_entries([build_entry(name, "accept", speaker=name) for name in ("ann", "bob")])
    history.speaker_store.forget_speaker("ann")
    put_fake_speaker("carol")
    with Administrator().open_history(history.speaker_store) as reopened_history:
        assert list_streams(reopened_history) == ["bob"]


def test_a_change_keeps_its_client_key_if_another_process_records_it_first(history):
    put_fake_speaker(name := "a-distinctive-name")
    with Administrator().track_change(history.speaker_store, "key", name):
        history.speaker_store.forget_speaker(name)
        history.synchronize_speakers()
    records = history.list_records(limit=9)
    assert [(record.kind, record.client) for record in records] == [("erasure", "key")]
    assert name.encode() not in history.path.read_bytes()


def test_another_store_in_the_directory_does_not_touch_the_history(history, spkd_home):
    history.add_entries([build_entry("a", "accept", speaker="ann")])
    with pytest.raises(SpkdError, match="nobody is enrolled"):
        Voices(spkd_home / "other.db").forget("ann")
    assert list_streams(history) == ["a"]
