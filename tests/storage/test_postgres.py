"""What is particular to PostgreSQL. The tests that use `each_store` cover the store's logic on it."""

import sys
import traceback

import pytest

from spkd.errors import SpkdError
from spkd.library import Voices
from spkd.storage import postgres
from spkd.storage.archive import export_speakers, import_speakers
from spkd.storage.change_feed import read_changes
from spkd.storage.database import StoreUnavailableError
from spkd.storage.speaker_store import SpeakerStore

from helpers.daemon import write_config
from helpers.postgres import PASSWORD
from helpers.processes import run_cli
from helpers.resources import IMPOSTOR_CLIP, TARGET_CLIP
from helpers.store import execute_sql, list_names, put_fake_speaker


def format_error(error):
    """With its causes, as a log would show it, and without the source lines of the test."""
    return "".join(traceback.format_exception(error.value, limit=0))


@pytest.mark.usefixtures("postgres_store", "enrolled_alice")
def test_export_and_import_move_a_store_to_postgres_and_back(postgres_server, spkd_home, bundle):
    original_voices = Voices(spkd_home / "speakers.db")
    original_voices.update_tags("alice", add=["vip"])
    locations = [spkd_home / "speakers.db", None, spkd_home / "returned.db"]
    for index in range(2):
        with SpeakerStore(locations[index]) as source, SpeakerStore(locations[index + 1]) as target:
            export_speakers(source, spkd_home / f"{index}.zip", ())
            import_speakers(target, bundle, spkd_home / f"{index}.zip", (), replace=False)
    voices = Voices(postgres_server.url)
    assert voices.speakers() == Voices(locations[2]).speakers() == original_voices.speakers()
    assert voices.verify("alice", TARGET_CLIP)
    assert not voices.verify("alice", IMPOSTOR_CLIP)


@pytest.mark.usefixtures("postgres_store")
def test_commands_use_the_store_of_the_settings_file(postgres_server, spkd_home, monkeypatch):
    put_fake_speaker("ann")
    monkeypatch.delenv("SPKD_STORE")
    write_config(spkd_home, f'store = "{postgres_server.url}"')
    assert run_cli("rename", "ann", "bob").returncode == 0
    assert (list_names(), [path.name for path in spkd_home.iterdir()]) == (["bob"], ["spkd.toml"])


@pytest.mark.usefixtures("postgres_store")
def test_a_store_fails_while_the_server_is_down_and_then_reconnects(postgres_server):
    put_fake_speaker("ann")
    with SpeakerStore() as store, SpeakerStore() as idle_store:
        cursor = read_changes(store, None, None).cursor
        with postgres_server.stop_temporarily():
            with pytest.raises(StoreUnavailableError) as error:
                store.forget_speaker("ann")
            result = run_cli("serve")
            assert run_cli("serve", "--mic", "--claim", "ann").returncode == 75
        assert read_changes(store, None, cursor) == (cursor, False, [], [])
        idle_store.forget_speaker("ann")
    assert (result.returncode, "cannot use the PostgreSQL store" in result.stderr) == (75, True)
    assert PASSWORD not in format_error(error) + result.stderr


@pytest.mark.usefixtures("postgres_store")
def test_a_connection_lost_in_a_transaction_commits_no_part_of_it():
    put_fake_speaker("ann")
    with SpeakerStore() as store:
        backend_pid = store.database.query_value("SELECT pg_backend_pid()")
        with pytest.raises(StoreUnavailableError), store.database.write_transaction():
            store.database.query("DELETE FROM recordings")
            execute_sql("SELECT pg_terminate_backend(?::integer, 10000)", backend_pid)
            store.database.query("DELETE FROM speakers")
        assert store.get_speaker("ann").recordings == 1


@pytest.mark.usefixtures("postgres_store")
def test_a_frozen_server_times_out(postgres_server, monkeypatch):
    with SpeakerStore() as store:
        monkeypatch.setattr(store.database._connection, "reply_timeout_seconds", 0.2)
        with postgres_server.freeze(), pytest.raises(StoreUnavailableError, match="no reply within"):
            store.list_speakers()
        assert store.list_speakers() == []


@pytest.mark.usefixtures("postgres_store")
def test_a_frozen_client_loses_the_write_lock(monkeypatch):
    put_fake_speaker("ann")
    with SpeakerStore() as store:
        monkeypatch.setattr(postgres, "IDLE_TIMEOUT_SECONDS", 0.2)
        with SpeakerStore() as holder, pytest.raises(SpkdError), holder.database.write_transaction():
            store.forget_speaker("ann")
    assert list_names() == []


@pytest.mark.usefixtures("postgres_store")
def test_a_restored_dump_gives_a_snapshot(postgres_server, spkd_home):
    put_fake_speaker("ann")
    postgres_server.run_tool("pg_dump", "--format=custom", f"--file={spkd_home}/dump")
    put_fake_speaker("bob")
    with SpeakerStore() as store:
        cursor = read_changes(store, None, None).cursor
        postgres_server.run_tool("pg_restore", "--clean", "--single-transaction", spkd_home / "dump")
        put_fake_speaker("carol")
        changes = read_changes(store, None, cursor)
    assert (changes.is_snapshot, [entry.name for entry in changes.entries]) == (True, ["ann", "carol"])


@pytest.mark.usefixtures("postgres_store")
def test_a_newer_format_is_refused():
    execute_sql("UPDATE store SET format = format + 1")
    with pytest.raises(SpkdError, match="upgrade spkd"):
        SpeakerStore()


def test_a_wrong_password_is_not_shown(postgres_server):
    with pytest.raises(SpkdError, match="password authentication failed") as error:
        Voices(postgres_server.url.replace(PASSWORD, "wrong-secret")).speakers()
    assert "wrong-secret" not in format_error(error)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://spkd:sec%zzret@/db?host={}",
        "postgresql://spkd:a@secret@/db?host={}",
        "postgresql://spkd:1/secret@/db?host={}",
        "postgresql://spkd:secret/db?host={}",
        "postgresql:///db?host={}&password=a&secret",
        "postgresql+psycopg://spkd:secret@/db?host={}",
        "host={} password=secret",
    ],
)
def test_a_malformed_url_is_refused_without_being_shown(template, spkd_home):
    with pytest.raises(SpkdError, match="neither a file nor a valid URL") as error:
        Voices(template.format(spkd_home)).speakers()
    assert "sec" not in format_error(error)


def test_without_psycopg_the_error_names_the_extra(monkeypatch, spkd_home):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "spkd.storage.postgres")
    with pytest.raises(SpkdError, match=r"spkd\[postgres\]"):
        Voices(f"postgresql:///db?host={spkd_home}").speakers()
