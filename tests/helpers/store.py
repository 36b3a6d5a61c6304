"""Puts speakers in the default store, without the cost of enrolling them."""

import random
import sqlite3
from contextlib import closing, contextmanager

from spkd.paths import PostgresUrl
from spkd.settings import load_store_location
from spkd.storage.enroll import encode_speaker_record
from spkd.storage.model_cache import get_cached_speaker_model
from spkd.storage.speaker_store import NOT_ENROLLED, SpeakerRecord, SpeakerStore, StoredRecording

from helpers.cohorts import build_others

UNUSUAL_NAME = "Zoë'); DROP TABLE speakers;-- %s ..\\"
COMPOSED_NAME, DECOMPOSED_NAME = "Jos\u00e9", "Jose\u0301"
AUDIO_BYTE_COUNT, MODEL_BYTE_COUNT = 30_000, 9000


def generate_bytes(name, kind, size):
    return random.Random(name + kind).randbytes(size)


def put_fake_speaker(name, audio_byte_count=AUDIO_BYTE_COUNT):
    """The recording and the model are random bytes, seeded by `name`."""
    with SpeakerStore() as store:
        record = SpeakerRecord(
            name=name,
            recordings=[StoredRecording(generate_bytes(name, "audio", audio_byte_count), 7.0)],
            band="wide",
            model_data={"model": generate_bytes(name, "model", MODEL_BYTE_COUNT)},
            expected_revision=store.get_revision(name),
        )
        store.put_speakers([record])


def copy_speaker(name, new_name, source_location=None):
    """Copies the recordings, and no cached model."""
    with SpeakerStore(source_location) as source, SpeakerStore() as store:
        store.put_speakers([SpeakerRecord(new_name, source.get_recordings(name)[1], "wide", {})])


def damage_recordings(name):
    execute_sql("UPDATE recordings SET crc = crc + 1 WHERE speaker = ?", name)


def list_names():
    with SpeakerStore() as store:
        store.check_structure()
        return [speaker.name for speaker in store.list_speakers()]


def execute_sql(statement, *parameters):
    """As another program would: on SQLite, without opening the file as a store."""
    if isinstance(location := load_store_location(), PostgresUrl):
        with SpeakerStore() as store:
            return store.database.query(statement, *parameters)
    with closing(sqlite3.connect(location, autocommit=True)) as connection:
        return connection.execute(statement, parameters).fetchall()


def put_speaker_models(bundle, speaker_models, tags=()):
    """Each gets a stub recording, so its model cannot be recomputed."""
    recordings = [StoredRecording(b"", 20.0)]
    with SpeakerStore() as store:
        store.put_speakers(
            encode_speaker_record(bundle, name, model, recordings, NOT_ENROLLED)._replace(tags=tags)
            for name, model in speaker_models.items()
        )


def put_background_speakers(bundle, count, tags=()):
    """Enrolls "other0", "other1" and so on, beside the enrolled "alice"."""
    with SpeakerStore() as store:
        alice = get_cached_speaker_model(store, bundle, "alice")
    put_speaker_models(bundle, build_others(bundle, alice, count), tags)


@contextmanager
def lock_store(spkd_home, statement):
    """Commits the statement, and keeps the lock, so that the daemon has no chance to read the change."""
    with closing(sqlite3.connect(spkd_home / "speakers.db", autocommit=True)) as connection:
        connection.executescript(
            f"PRAGMA foreign_keys = ON; PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; {statement}; COMMIT"
        )
        yield
