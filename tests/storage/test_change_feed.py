"""The change feed, and the search data that it carries."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from spkd.features.mfcc import BANDS, NARROWBAND
from spkd.storage import change_log
from spkd.storage.change_feed import decode_search_data, encode_search_data, read_changes
from spkd.storage.model_cache import read_cached_speaker_model, recompute_speaker_model
from spkd.storage.speaker_store import NOT_ENROLLED, SpeakerRecord, SpeakerStore, StoredRecording
from spkd.utils.arrays import l2_normalize

from helpers.store import copy_speaker, execute_sql, put_fake_speaker


@pytest.fixture
def store(each_store):
    with SpeakerStore() as store:
        yield store


def build_record(store, name, **fields):
    return SpeakerRecord(
        name, [StoredRecording(b"audio", 7.0)], "wide", {}, store.get_revision(name), **fields
    )


def apply_random_change(store, rng):
    name, other_name, tag = rng.choice("abcde"), rng.choice("abcde"), rng.choice("xyz")
    revision = store.get_revision(name)
    match rng.randrange(7) if revision != NOT_ENROLLED else 0:
        case 0:
            store.put_speakers([build_record(store, name, tags=[tag])])
        case 1:
            store.update_recordings(build_record(store, name, search_data={"model": rng.randbytes(8)}))
        case 2:
            store.update_tags(name, [tag])
        case 3:
            store.update_tags(name, [], removed_tags=[tag])
        case 4:
            store.put_model_data(name, "model", b"data", revision, search_data=rng.randbytes(8))
        case 5 if store.get_revision(other_name) == NOT_ENROLLED:
            store.rename_speaker(name, other_name)
        case _:
            store.forget_speaker(name)


def test_applying_the_changes_gives_the_snapshot(store):
    rng, entries, cursor = random.Random(0), {}, read_changes(store, "model", None).cursor
    for _ in range(40):
        for _ in range(rng.randrange(4)):
            apply_random_change(store, rng)
        cursor, is_snapshot, changed_entries, removed_ids = read_changes(store, "model", cursor)
        entries = {key: entry for key, entry in entries.items() if key not in removed_ids}
        entries |= {entry.enrollment_id: entry for entry in changed_entries}
        assert not is_snapshot
        assert set(entries.values()) == set(read_changes(store, "model", None).entries)


def test_only_changed_speakers_are_returned(store):
    store.put_speakers([build_record(store, name) for name in "abc"])
    snapshot = read_changes(store, "model", None)
    assert read_changes(store, "model", snapshot.cursor) == (snapshot.cursor, False, [], [])
    store.update_tags("a", ["y", "x"])
    store.forget_speaker("b")
    changes = read_changes(store, "model", snapshot.cursor)
    assert [(entry.name, entry.tags) for entry in changes.entries] == [("a", ("x", "y"))]
    assert changes.removed_enrollment_ids == [snapshot.entries[1].enrollment_id]


def test_tags_and_speaker_id_survive_everything_but_forget(store):
    store.put_speakers([build_record(store, "a", tags=["fraud"])])
    (original,) = read_changes(store, None, None).entries
    store.update_recordings(build_record(store, "a", tags=["added"]))
    store.put_speakers([build_record(store, "a", tags=["replaced"])])
    store.rename_speaker("a", "b")
    (entry,) = read_changes(store, None, None).entries
    assert (entry.tags, entry.speaker_id) == (("added", "fraud", "replaced"), original.speaker_id)
    assert store.list_speakers(tag="fraud") == [store.get_speaker("b")]
    store.forget_speaker("b")
    store.put_speakers([build_record(store, "b")])
    (entry,) = read_changes(store, None, None).entries
    assert (entry.tags, store.list_speakers(tag="fraud")) == ((), [])
    assert entry.speaker_id != original.speaker_id


def test_a_cursor_that_the_bounded_log_has_pruned_gives_a_snapshot(store, monkeypatch):
    monkeypatch.setattr(change_log, "MAX_ENTRY_COUNT", 3)
    cursor = read_changes(store, None, None).cursor
    store.put_speakers([build_record(store, name) for name in "ab"])
    assert not read_changes(store, None, cursor).is_snapshot
    store.put_speakers([build_record(store, "c")])
    changes = read_changes(store, None, cursor)
    assert (changes.is_snapshot, len(changes.entries)) == (True, 3)
    assert store.database.query_value("SELECT count(*) FROM changes") == 3


@pytest.mark.parametrize("later_names", ["", "c", "cd"])
def test_a_restored_backup_gives_a_snapshot(spkd_home, later_names):
    put_fake_speaker("a")
    shutil.copy(spkd_home / "speakers.db", spkd_home / "backup.db")
    put_fake_speaker("b")
    with SpeakerStore() as store:
        cursor = read_changes(store, None, None).cursor
    shutil.move(spkd_home / "backup.db", spkd_home / "speakers.db")
    for name in later_names:
        put_fake_speaker(name)
    with SpeakerStore() as store:
        changes = read_changes(store, None, cursor)
    assert (changes.is_snapshot, [entry.name for entry in changes.entries]) == (True, ["a", *later_names])


def test_search_data_is_paged_with_its_names(store, monkeypatch):
    monkeypatch.setattr("spkd.storage.speaker_store.SEARCH_PAGE_ROW_COUNT", 2)
    data_by_name = {"Bob": b"\0\xff", "ann": b"/\0", "\u00c4da": b"\x80\0"}
    store.put_speakers(
        build_record(store, name, search_data={"model": data, "other": b"x"})
        for name, data in data_by_name.items()
    )
    assert list(store.iter_search_data("model")) == [
        (["Bob", "ann"], b"\0\xff/\0"),
        (["\u00c4da"], b"\x80\0"),
    ]


def test_a_deletion_by_another_program_is_reported(store):
    put_fake_speaker("a")
    cursor, _, (entry,), _ = read_changes(store, None, None)
    execute_sql("DELETE FROM speakers")
    assert read_changes(store, None, cursor).removed_enrollment_ids == [entry.enrollment_id]


def test_a_reader_misses_no_change_of_concurrent_writers(store):
    def write_speakers(prefix):
        with SpeakerStore() as writer:
            for number in range(10):
                writer.put_speakers([build_record(writer, f"{prefix}{number}")])

    names, cursor = [], read_changes(store, None, None).cursor
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(write_speakers, prefix) for prefix in "abcd"]
        is_last_read = False
        while not is_last_read:
            is_last_read = not wait(futures, timeout=0.002).not_done
            cursor, is_snapshot, entries, _ = read_changes(store, None, cursor)
            assert not is_snapshot
            names += [entry.name for entry in entries]
    assert sorted(names) == [f"{prefix}{number}" for prefix in "abcd" for number in range(10)]


@pytest.mark.usefixtures("each_store")
def test_a_recomputed_model_brings_its_search_data(bundle, alice_store_path):
    copy_speaker("alice", "copy", alice_store_path)
    with SpeakerStore() as store:
        snapshot = read_changes(store, bundle.model_id, None)
        assert [entry.search_data is None for entry in snapshot.entries] == [True]
        recompute_speaker_model(store, bundle, "copy")
        (entry,) = read_changes(store, bundle.model_id, snapshot.cursor).entries
        revision, model = read_cached_speaker_model(store, bundle, "copy")
    assert revision == entry.revision
    narrowband_model = model._replace(profiles={NARROWBAND.name: model.profiles[NARROWBAND.name]})
    embeddings = decode_search_data([entry.search_data, encode_search_data(bundle, narrowband_model)])
    profiles = [model.profiles[band.name] for band in BANDS]
    assert np.abs(embeddings).max(axis=2).tolist() == [[127, 127], [0, 127]]
    assert (
        np.vecdot(l2_normalize(embeddings[0] / 127), [profile.embedding for profile in profiles]).min()
        > 0.999
    )
    assert decode_search_data([]).shape == (0, 2, 0)
