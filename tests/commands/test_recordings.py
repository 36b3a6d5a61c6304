"""`rename`, and the listing and erasing of single recordings."""

import json

import pytest

from spkd.library import Voices
from spkd.storage.speaker_store import SpeakerStore

from helpers.processes import run_cli
from helpers.resources import TARGET_CLIP
from helpers.store import COMPOSED_NAME, DECOMPOSED_NAME, list_names, put_fake_speaker

pytestmark = pytest.mark.usefixtures("enrolled_alice")


def test_rename_keeps_the_voice_and_never_overwrites_a_speaker():
    assert run_cli("rename", "alice", DECOMPOSED_NAME).returncode == 0
    assert Voices().identify(TARGET_CLIP).accepted_speaker == COMPOSED_NAME
    put_fake_speaker("bob")
    for old_name, message in (
        (COMPOSED_NAME, "'bob' is already enrolled"),
        ("alice", "nobody is enrolled as"),
    ):
        result = run_cli("rename", old_name, "bob")
        assert (result.returncode, message in result.stderr) == (2, True)
    assert list_names() == [COMPOSED_NAME, "bob"]


def test_erasing_a_recording_restores_the_earlier_model_and_leaves_no_audio(spkd_home, bundle):
    with SpeakerStore() as store:
        original_model = store.get_model_data("alice", bundle.model_id).data
        Voices().enroll("alice", TARGET_CLIP, existing="add")
        added_flac = store.get_recordings("alice")[1][1].flac
        first, added = json.loads(run_cli("speakers", "alice", "--json").stdout)

        assert run_cli("forget", "alice", "--recording", added["id"]).returncode == 0
        assert store.get_model_data("alice", bundle.model_id).data == original_model
    assert added_flac[20_000:20_064] not in (spkd_home / "speakers.db").read_bytes()
    for recording, message in ((added, "has no recording"), (first, "forget the speaker")):
        result = run_cli("forget", "alice", "--recording", recording["id"])
        assert (result.returncode, message in result.stderr) == (2, True)
    assert list_names() == ["alice"]
