"""The store under crashes, full disks, concurrent writers, corruption and upgrades."""

import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from spkd.errors import SpkdError
from spkd.library import Voices
from spkd.storage.schema import FILE_FORMAT
from spkd.storage.speaker_store import RevisionConflictError, SpeakerRecord, SpeakerStore, StoredRecording
from spkd.storage.sqlite import PAGE_BYTES

from helpers.processes import run_cli, wait_until
from helpers.resources import (
    ENROLLMENT_CLIP,
    FIXTURE_DIRECTORY,
    IMPOSTOR_CLIP,
    REPOSITORY_ROOT,
    TARGET_CLIP,
    load_samples,
)
from helpers.store import (
    AUDIO_BYTE_COUNT,
    COMPOSED_NAME,
    DECOMPOSED_NAME,
    MODEL_BYTE_COUNT,
    UNUSUAL_NAME,
    copy_speaker,
    damage_recordings,
    execute_sql,
    generate_bytes,
    list_names,
    put_fake_speaker,
)

FORMAT_VERSION = len(FILE_FORMAT.migrations)


@pytest.fixture
def store_path(spkd_home):
    return spkd_home / "speakers.db"


def install_frozen_store(store_path, version):
    """Each store-N.db was written in format N, and is frozen. Its "alice" speaks in TARGET_CLIP."""
    shutil.copy(FIXTURE_DIRECTORY / f"store-{version}.db", store_path)


def start_writer(script, command_prefix=(), **options):
    command = (*command_prefix, sys.executable, "-c", f"from helpers.store import *\n{script}")
    return subprocess.Popen(command, cwd=REPOSITORY_ROOT / "tests", text=True, **options)


def is_on_disk(directory, name):
    """Whether any file holds the name, or part of the recording or model, of a fake speaker."""
    content = b"".join(path.read_bytes() for path in directory.iterdir() if not path.name.endswith("-shm"))
    data = generate_bytes(name, "audio", AUDIO_BYTE_COUNT) + generate_bytes(name, "model", MODEL_BYTE_COUNT)
    return name.encode() in content or any(data[i : i + 16] in content for i in range(0, len(data), 200))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_store_of_every_format_opens_and_verifies(store_path, version):
    install_frozen_store(store_path, version)
    voices = Voices()
    assert [(speaker.name, speaker.band) for speaker in voices.speakers()] == [("alice", "wide")]
    assert voices.verify("alice", TARGET_CLIP).decision == "accept"
    assert voices.verify("alice", IMPOSTOR_CLIP).decision != "accept"
    assert store_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("old_names", "expected_names"),
    [
        ([DECOMPOSED_NAME], [COMPOSED_NAME]),
        ([DECOMPOSED_NAME, COMPOSED_NAME], [f"{COMPOSED_NAME} (2)", COMPOSED_NAME]),
        (
            [DECOMPOSED_NAME, COMPOSED_NAME, f"{COMPOSED_NAME} (2)"],
            [f"{COMPOSED_NAME} (3)", COMPOSED_NAME, f"{COMPOSED_NAME} (2)"],
        ),
    ],
)
def test_migration_normalizes_names_and_loses_nobody(store_path, old_names, expected_names, caplog):
    install_frozen_store(store_path, 1)
    for number, name in enumerate(old_names, 1):
        execute_sql("INSERT INTO speakers SELECT ?, enrolled, band, ? FROM speakers LIMIT 1", name, number)
        execute_sql(
            "INSERT INTO recordings SELECT NULL, ?, ?, crc, flac FROM recordings LIMIT 1", name, number
        )
    speech_by_name = {speaker.name: speaker.speech for speaker in Voices().speakers()}
    assert speech_by_name.pop("alice")
    assert speech_by_name == {name: number for number, name in enumerate(expected_names, 1)}
    assert (expected_names[0] in caplog.text) == (len(old_names) > 1)


def test_a_daemon_with_a_new_model_recomputes_speaker_models(store_path, start_daemon, bundle):
    install_frozen_store(store_path, 1)
    assert (bundle.model_id,) not in execute_sql("SELECT model FROM voiceprints")
    raw_client = start_daemon().raw_client
    wait_until(lambda: raw_client.send_request("status")["deriving"] == 0, timeout=60)
    raw_client.send_audio("hall", load_samples(TARGET_CLIP), claim="alice")
    assert raw_client.send_request("end", stream="hall")["decision"] == "accept"
    assert (bundle.model_id,) in execute_sql("SELECT model FROM voiceprints")


def test_a_new_store_is_private(spkd_home, monkeypatch):
    monkeypatch.setenv("SPKD_HOME", str(spkd_home / "new #1?"))
    put_fake_speaker(UNUSUAL_NAME)
    assert list_names() == [UNUSUAL_NAME]
    assert [path.stat().st_mode & 0o777 for path in sorted(spkd_home.rglob("*"))] == [0o700, 0o600]


@pytest.mark.usefixtures("each_store")
def test_only_an_addition_keeps_the_enrollment_id():
    put_fake_speaker("alice")
    with SpeakerStore() as store:
        first = store.get_versions()["alice"]
        store.update_recordings(
            SpeakerRecord("alice", [StoredRecording(b"", 2.0)], "wide", {}, first.revision)
        )
        added = store.get_versions()["alice"]
        assert store.get_model_data("alice", "model").data is None
        put_fake_speaker("alice")
        replaced = store.get_versions()["alice"]
    assert first.enrollment_id == added.enrollment_id != replaced.enrollment_id
    assert len({first.revision, added.revision, replaced.revision}) == 3


@pytest.mark.usefixtures("each_store")
def test_speakers_are_listed_by_code_point_and_renamed_with_all_their_rows():
    for name in ("ann", "Bob", "\u00c4da"):
        put_fake_speaker(name)
    with SpeakerStore() as store:
        store.update_tags("ann", ["vip"])
        with pytest.raises(SpkdError, match="'Bob' is already enrolled"):
            store.rename_speaker("ann", "Bob")
        store.rename_speaker("ann", UNUSUAL_NAME)
        assert list_names() == ["Bob", UNUSUAL_NAME, "\u00c4da"]
        speaker, (recording,) = store.get_speaker(UNUSUAL_NAME), store.list_recordings(UNUSUAL_NAME)
        assert (speaker.speech, speaker.recordings, speaker.tags) == (7.0, 1, ["vip"])
        assert store.get_recording(UNUSUAL_NAME, recording.id).flac == generate_bytes(
            "ann", "audio", AUDIO_BYTE_COUNT
        )
        assert store.get_model_data(UNUSUAL_NAME, "model").data == generate_bytes(
            "ann", "model", MODEL_BYTE_COUNT
        )
        with pytest.raises(SpkdError, match="has no recording '00'"):
            store.get_recording(UNUSUAL_NAME, "00")


@pytest.mark.usefixtures("each_store")
def test_forget_deletes_the_speakers_rows_in_every_table():
    with SpeakerStore() as store:
        data = {"model": b"data"}
        store.put_speakers(
            [SpeakerRecord("ann", [StoredRecording(b"", 7.0)], "wide", data, search_data=data, tags=["vip"])]
        )
        store.forget_speaker("ann")
    for table in ("speakers", "recordings", "voiceprints", "search_embeddings", "tags"):
        assert execute_sql(f"SELECT * FROM {table}") == []


@pytest.mark.usefixtures("each_store")
def test_a_revision_conflict_rolls_back_the_whole_write():
    put_fake_speaker("bob")
    with SpeakerStore() as store:
        with pytest.raises(RevisionConflictError):
            store.put_speakers(
                SpeakerRecord(name, [StoredRecording(b"", 7.0)], "wide", {}) for name in ("ann", "bob")
            )
        assert [speaker.name for speaker in store.list_speakers()] == ["bob"]


@pytest.mark.usefixtures("each_store")
def test_a_writer_times_out_on_another_writers_lock_and_can_retry():
    put_fake_speaker("ann")
    with SpeakerStore() as holder, SpeakerStore(busy_timeout_seconds=0.05) as store:
        with holder.database.write_transaction(), pytest.raises(SpkdError, match="locked") as error:
            store.forget_speaker("ann")
        store.forget_speaker("ann")
    assert (error.value.code, list_names()) == ("busy", [])


def test_forget_erases_the_store_and_its_journal(spkd_home, store_path):
    for name in ("before", "erased", "after"):
        put_fake_speaker(name)
    with SpeakerStore() as store:
        # A hard link to the journal shows what its blocks hold after SQLite has unlinked it.
        store.database._connection.set_trace_callback(
            lambda sql: sql == "COMMIT" and os.link(f"{store_path}-journal", spkd_home / "journal")
        )
        store.forget_speaker("erased")
    assert (spkd_home / "journal").stat().st_size > AUDIO_BYTE_COUNT
    assert (is_on_disk(spkd_home, "erased"), is_on_disk(spkd_home, "after")) == (False, True)


@pytest.fixture
def wal_connection(store_path):
    """Another tool's. While it is open, closing a store does not checkpoint."""
    put_fake_speaker("in_file")
    with closing(sqlite3.connect(store_path, autocommit=True)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; SELECT * FROM speakers")
        yield connection


@pytest.mark.usefixtures("wal_connection")
@pytest.mark.parametrize(("erased_name", "kept_name"), [("in_file", "in_log"), ("in_log", "in_file")])
def test_forget_erases_in_wal_mode(spkd_home, erased_name, kept_name):
    put_fake_speaker("in_log")
    Voices().forget(erased_name)
    assert (is_on_disk(spkd_home, erased_name), is_on_disk(spkd_home, kept_name)) == (False, True)


def test_forget_reports_a_wal_reader_that_blocks_erasure(spkd_home, wal_connection):
    wal_connection.executescript("BEGIN; SELECT * FROM speakers")
    with SpeakerStore(busy_timeout_seconds=0.05) as store:
        with pytest.raises(SpkdError, match="close that program and forget them again"):
            store.forget_speaker("in_file")
        wal_connection.execute("COMMIT")
        with pytest.raises(SpkdError, match="nobody is enrolled as"):
            store.forget_speaker("in_file")
    assert not is_on_disk(spkd_home, "in_file")


def test_a_change_to_one_speaker_does_not_read_the_others():
    def count_read_bytes():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    put_fake_speaker("large", 8_000_000)
    initial_byte_count = count_read_bytes()
    put_fake_speaker("small")
    with SpeakerStore() as store:
        store.forget_speaker("small")
    assert count_read_bytes() - initial_byte_count < 1_000_000


@pytest.mark.parametrize("journal_size", [1, 1_000_000, 3_000_000])
def test_a_kill_during_a_write_leaves_the_speaker_intact(store_path, journal_size):
    put_fake_speaker("alice", 4_000_000)
    with start_writer("while True: put_fake_speaker('alice', 4_000_000)") as process:
        while process.poll() is None:
            with suppress(FileNotFoundError):
                if store_path.with_name("speakers.db-journal").stat().st_size >= journal_size:
                    process.kill()
    assert (process.returncode, list_names()) == (-9, ["alice"])
    with SpeakerStore() as store:
        _, (recording,) = store.get_recordings("alice")
    assert recording.flac == generate_bytes("alice", "audio", 4_000_000)


@pytest.mark.parametrize("max_file_size", [1000, 50_000, 200_000])
def test_a_write_beyond_the_file_size_limit_changes_nothing(store_path, max_file_size):
    put_fake_speaker("alice")
    original_content = store_path.read_bytes()
    with start_writer(
        "put_fake_speaker('alice', 300_000)",
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size)),
    ) as process:
        assert "nothing was changed: check the disk's free space" in process.stderr.read()
    assert (list_names(), store_path.read_bytes()) == (["alice"], original_content)


def test_a_full_disk_changes_nothing():
    on_tmpfs = ["unshare", "-rm", "sh", "-ec", 'mount -t tmpfs -o size=1m none "$SPKD_HOME"; "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_tmpfs, "true"]).returncode:
        pytest.skip("this machine does not allow a private mount")
    script = "put_fake_speaker('alice')\ntry: put_fake_speaker('bob', 10**6)\nfinally: print(list_names())"
    stdout, stderr = start_writer(
        script, on_tmpfs, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ).communicate()
    assert "(database or disk is full); nothing was changed" in stderr
    assert stdout == "['alice']\n"


@pytest.mark.usefixtures("each_store")
def test_concurrent_processes_create_and_fill_one_store():
    script = "print(flush=True); input()\nfor number in range(5): put_fake_speaker(f'{}{{number}}')"
    writers = [
        start_writer(script.format(prefix), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for prefix in "abcd"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:  # all start together, once all are ready
        print(file=writer.stdin, flush=True)
    for writer in writers:
        writer.communicate()
    assert ([writer.returncode for writer in writers], len(list_names())) == ([0] * 4, 20)


def overwrite_bytes(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


UNUSABLE_STORES = {
    "newer": (lambda _: execute_sql(f"PRAGMA user_version = {FORMAT_VERSION + 1}"), "upgrade spkd"),
    "foreign": (lambda _: execute_sql("PRAGMA application_id = 7"), "not a speaker store"),
    "text": (lambda path: path.write_text("my notes\n" * 99), "damaged"),
    "truncated": (lambda path: os.truncate(path, 40_000), "damaged"),
    "corrupt page": (lambda path: overwrite_bytes(path, PAGE_BYTES * 3, b"\xff" * PAGE_BYTES), "damaged"),
}


@pytest.mark.parametrize("case", UNUSABLE_STORES)
def test_a_newer_or_corrupt_store_is_refused_unchanged(store_path, case):
    modify_store, expected_message = UNUSABLE_STORES[case]
    put_fake_speaker("alice")
    modify_store(store_path)
    original_content = store_path.read_bytes()
    with pytest.raises(SpkdError, match=expected_message):
        put_fake_speaker("bob")
    assert store_path.read_bytes() == original_content


@pytest.mark.usefixtures("enrolled_alice")
def test_a_corrupt_speaker_model_is_recomputed():
    expected_score = Voices().verify("alice", TARGET_CLIP).score
    execute_sql("UPDATE voiceprints SET data = x'00'")
    assert Voices().verify("alice", TARGET_CLIP).score == pytest.approx(expected_score, abs=0.01)


@pytest.mark.usefixtures("enrolled_alice")
def test_a_damaged_speaker_blocks_nobody_else(start_daemon):
    for name in ("replaced", "forgotten"):
        copy_speaker("alice", name)
        damage_recordings(name)
    voices = Voices()
    voices.enroll("bob", IMPOSTOR_CLIP)
    verdict = voices.identify(TARGET_CLIP)
    assert verdict.accepted_speaker == "alice"
    assert ["is damaged" in warning for warning in verdict.warnings] == [True, True]
    with pytest.raises(SpkdError, match="'forgotten' is damaged"):
        voices.verify("forgotten", TARGET_CLIP)

    raw_client = start_daemon().raw_client
    raw_client.send_audio("hall", load_samples(TARGET_CLIP), claim="alice")
    assert raw_client.send_request("end", stream="hall")["decision"] == "accept"

    voices.enroll("replaced", ENROLLMENT_CLIP, existing="replace")
    assert run_cli("forget", "forgotten").returncode == 0
    with SpeakerStore() as store:
        assert store.find_damaged_speakers() == []
