"""The history and corrections, through a real daemon and the command line."""

import io
import json
import resource
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import soundfile

from spkd import protocol
from spkd.client import Address, Audio, Client, SpkdError
from spkd.curve_keys import generate_key_pair, load_public_key
from spkd.storage.speaker_store import SpeakerStore

from helpers.daemon import BYTES_PER_SECOND, TARGET_PCM, write_config
from helpers.history import HISTORY_CONFIG, list_records, record_commands, split_commands
from helpers.processes import CLI_COMMAND, CapturedProcess, find_free_port, run_cli, wait_until
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP, load_samples
from helpers.store import list_names


@pytest.fixture
def daemon(spkd_home, start_daemon):
    write_config(spkd_home, HISTORY_CONFIG)
    return start_daemon()


@pytest.fixture
def client(daemon):
    with Client(timeout=60) as client:
        yield client


def fetch_samples(client, record):
    reply = client.send_request(protocol.HistoryAudioRequest(record.id), protocol.AudioReply)
    return soundfile.read(io.BytesIO(reply.flac))[0]


def count_recordings(name):
    with SpeakerStore() as store:
        return len(store.list_recordings(name))


def test_the_history_is_off_by_default(shared_daemon_client, shared_home):
    with Client() as client:
        client.judge(Audio("unrecorded", rate=16000), TARGET_PCM)
        assert list_records(client) == []
    assert not list(shared_home.glob("*history*"))


def test_a_finished_stream_is_recorded_and_erased_with_its_speaker(enrolled_alice, client, spkd_home):
    client.send(Audio("aborted", rate=16000), TARGET_PCM)
    client.abort("aborted")
    verdict = client.judge(Audio("door", rate=16000), TARGET_PCM)
    record_commands(client, "hall", [load_samples(IMPOSTOR_CLIP).tobytes()])

    assert [record.stream for record in list_records(client)] == ["hall", "door"]
    (listed,) = json.loads(run_cli("history", "--stream", "door", "--json").stdout)
    assert (listed["accepted_speaker"], listed["threshold"]) == ("alice", verdict.threshold)
    assert listed["best_match"] == {"speaker": "alice", "score": verdict.score}
    assert listed["model_id"] == client.status().model
    assert timedelta(0) < datetime.now(UTC) - datetime.fromisoformat(listed["time"]) < timedelta(minutes=2)
    samples = fetch_samples(client, list_records(client, stream="door")[0])
    assert np.corrcoef(samples, load_samples(TARGET_CLIP))[0, 1] > 0.999

    client.send(Audio("open", rate=16000), TARGET_PCM)
    client.sync("open")
    client.forget("alice")
    assert [(record.kind, record.stream) for record in list_records(client)] == [
        ("erasure", None),
        ("stream", "hall"),
    ]
    client.end("open")
    assert wait_until(lambda: list_records(client, stream="open"))[0].audio < 0.5
    contents = (spkd_home / "speakers-history.db").read_bytes()
    assert b"alice" not in contents
    assert TARGET_PCM[64_000:64_064] not in contents


def test_an_endless_stream_is_recorded_by_turns_with_or_without_speakers(client, spkd_home, alice_store_path):
    def send_utterance():
        client.send(header, TARGET_PCM + bytes(11 * BYTES_PER_SECOND))

    def wait_for_records(count):
        def poll_records():
            client.send(header, bytes(BYTES_PER_SECOND // 50))
            return len(records := list_records(client, stream="hall")) == count and records

        return wait_until(poll_records, 30)[0]

    header = Audio("hall", rate=16000)
    send_utterance()
    record = wait_for_records(1)
    assert (record.kind, record.reason) == ("turn", "nobody_enrolled")
    assert record.audio >= record.speech > 3

    alice_store_path.copy(spkd_home / "new.db").replace(spkd_home / "speakers.db")
    wait_until(lambda: client.status().speakers)
    send_utterance()
    record = wait_for_records(2)
    assert (record.kind, record.accepted_speaker) == ("turn", "alice")
    assert record.audio >= record.speech > 3

    client.end("hall")
    wait_until(
        lambda: [record.kind for record in list_records(client, stream="hall")] == ["stream", "turn", "turn"]
    )


def test_labelled_commands_enroll_a_speaker_until_they_are_undone(client):
    records = record_commands(client, "wyoming", split_commands(ENROLLMENT_CLIP)[:6])
    *first_ids, last_id = (record.id for record in records)
    assert {record.reason for record in records} == {"nobody_enrolled"}

    refused = run_cli("enroll", "ann", "--from-history", last_id)
    assert (refused.returncode, list_names()) == (2, [])
    assert "enrollment needs 3 s" in refused.stderr
    assert run_cli("enroll", "ann", "--from-history", *first_ids).returncode == 0
    assert client.judge(Audio("test", rate=16000), load_samples(ENROLLMENT_CLIP)).accepted_speaker == "ann"

    client.send_request(protocol.CorrectRequest(records=[last_id], speaker="ann", existing="add"), dict)
    assert [record.corrected for record in list_records(client, stream="wyoming")] == ["ann"] * 6
    assert count_recordings("ann") == 6
    with pytest.raises(SpkdError, match="undo that correction first"):
        client.send_request(protocol.CorrectRequest(records=first_ids, speaker="bob"), dict)
    with pytest.raises(SpkdError, match="of speech left"):
        client.send_request(protocol.UndoCorrectionRequest(first_ids), dict)

    assert run_cli("history", "--undo", last_id).returncode == 0
    assert count_recordings("ann") == 5
    client.send_request(protocol.UndoCorrectionRequest(first_ids), dict)
    assert list_names() == []
    assert [(record.corrected, record.audio > 2) for record in list_records(client, stream="wyoming")] == [
        (None, True)
    ] * 6


def test_unlabelled_commands_are_grouped_by_voice(client):
    for stream, clip in (("first", ENROLLMENT_CLIP), ("second", IMPOSTOR_CLIP)):
        record_commands(client, stream, split_commands(clip, seconds=3)[:4])
    groups = client.send_request(protocol.HistoryGroupsRequest(), protocol.HistoryGroups).groups
    assert [{record.stream for record in group} for group in groups] == [{"first"}, {"second"}]


def test_a_full_disk_or_a_locked_file_never_stops_verdicts(enrolled_alice, daemon, client, spkd_home):
    def assert_accept(stream):
        assert client.judge(Audio(stream, rate=16000), TARGET_PCM, end_timeout=20).accepted_speaker == "alice"

    def limit_file_size(byte_count):
        for pid in daemon.list_scoring_pids():
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (byte_count, resource.RLIM_INFINITY))

    limit_file_size(20_000)
    assert_accept("full")
    wait_until(lambda: "history records are being dropped" in daemon.log.read_text())
    assert_accept("full")
    limit_file_size(resource.RLIM_INFINITY)

    with closing(sqlite3.connect(spkd_home / "speakers-history.db", timeout=20)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert_accept("locked")
        assert_accept("locked")
    wait_until(lambda: len(list_records(client, stream="locked")) == 2)


def test_only_operators_read_the_history_which_has_each_clients_key(enrolled_alice, spkd_home):
    for name in ("daemon", "satellite", "operator"):
        generate_key_pair(spkd_home / name)
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    access = 'secret_key = "daemon.key_secret"\nclients = ["satellite.key"]\noperators = ["operator.key"]'
    write_config(spkd_home, f'requests = "{endpoint}"\n[access]\n{access}\n{HISTORY_CONFIG}')

    def connect_client(name):
        keys = {"server_key": spkd_home / "daemon.key", "client_key": spkd_home / f"{name}.key_secret"}
        return Client(Address(endpoint, **keys), timeout=60)

    with (
        CapturedProcess(*CLI_COMMAND, "serve"),
        connect_client("satellite") as satellite,
        connect_client("operator") as operator,
    ):
        satellite.judge(Audio("door", rate=16000), TARGET_PCM)
        wait_until(lambda: list_records(operator))
        for request in (
            protocol.HistoryRequest(),
            protocol.HistoryAudioRequest(1),
            protocol.HistoryGroupsRequest(),
            protocol.CorrectRequest(records=[1], speaker="alice", existing="add"),
            protocol.UndoCorrectionRequest([1]),
            protocol.RecordingsRequest("alice"),
            protocol.RecordingAudioRequest(speaker="alice", recording="0"),
            protocol.ForgetRecordingRequest(speaker="alice", recording="0"),
            protocol.RenameRequest(speaker="alice", new_name="eve"),
        ):
            with pytest.raises(SpkdError, match=r"access\.operators"):
                satellite.send_request(request, dict)
        operator.judge(Audio("enroll", rate=16000, enroll="alice", existing="add"), TARGET_PCM)
        operator.send_request(protocol.RenameRequest(speaker="alice", new_name="ann"), dict)
        keys = {
            name: load_public_key(spkd_home / f"{name}.key").decode() for name in ("satellite", "operator")
        }
        assert [(record.kind, record.client) for record in list_records(operator)] == [
            ("rename", keys["operator"]),
            ("enrollment", keys["operator"]),
            ("stream", keys["satellite"]),
        ]
