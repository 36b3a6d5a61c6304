"""Two daemons, each with its own SPKD_HOME as on two hosts, share one PostgreSQL."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from helpers.daemon import (
    IMPOSTOR_PCM,
    TARGET_PCM,
    Daemon,
    RawClient,
    stream_in_realtime,
    wait_for_speaker_models,
)
from helpers.history import HISTORY_CONFIG
from helpers.postgres import PASSWORD
from helpers.processes import wait_until
from helpers.store import copy_speaker

PROPAGATION_SECONDS = 1.0
"""The documented bound, for a change to reach another daemon."""


@pytest.fixture(scope="module")
def daemons(postgres_server, alice_store_path):
    """`store` is only in the file given with --config."""
    postgres_server.reset_store()
    with (
        TemporaryDirectory(prefix="spkd-") as first_home,
        TemporaryDirectory(prefix="spkd-") as second_home,
        ExitStack() as cleanup,
    ):
        daemons = []
        with pytest.MonkeyPatch.context() as patch:
            for home in map(Path, (first_home, second_home)):
                (home / "site.toml").write_text(f'store = "{postgres_server.url}"\n{HISTORY_CONFIG}')
                patch.setenv("SPKD_HOME", str(home))
                daemons.append(daemon := Daemon(home, "--config", home / "site.toml"))
                cleanup.callback(daemon.stop)
            for daemon in daemons:
                daemon.raw_client.wait_for(type="heartbeat")
            patch.setenv("SPKD_STORE", postgres_server.url)
            copy_speaker("alice", "alice", alice_store_path)
        for daemon in daemons:
            wait_until(lambda client=daemon.raw_client: client.send_request("status")["speakers"])
            wait_for_speaker_models(daemon.raw_client)
        yield daemons


def judge_audio(raw_client, stream, audio, **fields):
    """Returns the verdict, or the error that refused the audio."""
    raw_client.send_audio(stream, audio, **fields)
    reply = raw_client.send_request("end", stream=stream)
    if reply["op"] == "audio":
        raw_client.receive_reply()
    return reply


def is_in_history_file(daemon, name):
    (path,) = daemon.log.parent.glob("postgres-*-history.db")
    return name.encode() in path.read_bytes()


def test_an_enrollment_and_a_forget_reach_the_other_daemon_and_its_history(daemons):
    first, second = (daemon.raw_client for daemon in daemons)
    name = "a-distinctive-name"
    assert judge_audio(first, "enrollment", IMPOSTOR_PCM, enroll=name)["reason"] == "enrolled"
    time.sleep(PROPAGATION_SECONDS)
    assert second.send_request("status")["speakers"] == 2
    assert judge_audio(second, "recorded", IMPOSTOR_PCM, claim=name)["accepted_speaker"] == name
    wait_until(lambda: second.send_request("history", stream="recorded")["records"])
    assert is_in_history_file(daemons[1], name)

    second.send_audio("door", IMPOSTOR_PCM, claim=name)
    assert second.send_request("sync", stream="door")["accepted_speaker"] == name
    assert first.send_request("forget", speaker=name)["ok"]
    time.sleep(PROPAGATION_SECONDS)
    assert second.send_request("status")["speakers"] == 1
    assert second.send_request("end", stream="door")["accepted_speaker"] is None
    wait_until(lambda: not any(is_in_history_file(daemon, name) for daemon in daemons))
    assert not any(daemon.log.with_name("speakers.db").exists() for daemon in daemons)


@pytest.mark.parametrize("outage", ["stop_temporarily", "freeze"])
def test_a_daemon_without_its_database_accepts_nobody_and_recovers(daemons, postgres_server, outage):
    home = daemons[0].log.parent
    with closing(RawClient(home)) as raw_client:
        raw_client.wait_for(type="heartbeat")
        with stream_in_realtime(home, outage):
            raw_client.wait_for(stream=outage, decision="accept")
            with getattr(postgres_server, outage)():
                raw_client.wait_for(stream=outage, decision="undecided", reason="checking", timeout=5)
                raw_client.events.clear()
                for fields in ({"claim": "alice"}, {}):
                    assert judge_audio(raw_client, "door", TARGET_PCM, **fields)["accepted_speaker"] is None
                assert raw_client.wait_for(type="heartbeat")["accepted"] == {}
                assert not raw_client.send_request("status")["store_current"]
                assert not [event for event in raw_client.events if event.get("decision") == "accept"]
            raw_client.wait_for(stream=outage, decision="accept")
        for daemon in daemons:
            wait_until(
                lambda client=daemon.raw_client: judge_audio(client, "door", TARGET_PCM, claim="alice")[
                    "accepted_speaker"
                ]
            )
        wait_until(lambda: raw_client.send_request("status")["store_current"])
        status = raw_client.send_request("status")
    assert PASSWORD not in daemons[0].log.read_text() + str(status)
