"""Tags through the commands, the library and the wire."""

import shutil

import pytest
from click.testing import CliRunner

from spkd.commands import spkd
from spkd.errors import SpkdError
from spkd.library import Voices

from helpers.daemon import IMPOSTOR_PCM
from helpers.processes import run_cli
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP
from helpers.store import COMPOSED_NAME, DECOMPOSED_NAME, put_fake_speaker


def invoke_command(*arguments):
    return CliRunner().invoke(spkd, [*map(str, arguments)], catch_exceptions=False).stdout


def get_tags():
    return {speaker.name: speaker.tags for speaker in Voices().speakers()}


def test_tags_are_added_listed_and_removed():
    for name in ("ann", "bob"):
        put_fake_speaker(name)
    assert invoke_command("tag", "ann", "vip", DECOMPOSED_NAME) == f"Tags of ann: {COMPOSED_NAME}, vip.\n"
    _, row = invoke_command("speakers", "--tag", DECOMPOSED_NAME).splitlines()
    assert row.startswith("ann") and row.rstrip().endswith(f"{COMPOSED_NAME}, vip")
    assert invoke_command("tag", "ann", "--remove", "vip", COMPOSED_NAME) == "Tags of ann: none.\n"
    assert invoke_command("speakers", "--tag", "vip") == "Nobody has the tag vip.\n"
    with pytest.raises(SpkdError, match="nobody is enrolled as 'carol'"):
        invoke_command("tag", "carol", "vip")


@pytest.mark.parametrize(
    ("tags", "expected_message"), [("vip", "give a list"), (["a/b"], "cannot name a tag")]
)
def test_invalid_tags_are_refused_before_the_audio_is_read(tags, expected_message):
    with pytest.raises(SpkdError, match=expected_message):
        Voices().enroll("ann", "missing.wav", tags=tags)


@pytest.mark.usefixtures("enrolled_alice")
def test_an_addition_of_repeated_audio_still_adds_its_tags():
    voices = Voices()
    assert voices.enroll("alice", ENROLLMENT_CLIP, existing="add", tags=["vip"]).speaker.tags == ["vip"]
    assert voices.update_tags("alice", add=["staff"], remove=["vip"]) == ["staff"]
    assert [len(voices.speakers(tag=tag)) for tag in ("staff", "vip")] == [1, 0]


def test_bulk_enrollment_tags_those_whom_it_stores(tmp_path):
    put_fake_speaker("skipped")
    for name in ("skipped", "new"):
        shutil.copy(IMPOSTOR_CLIP, tmp_path / f"{name}.flac")
    assert run_cli("enroll", "--from", tmp_path, "--tag", "fraud", "--tag", "2026").returncode == 0
    assert get_tags() == {"new": ["2026", "fraud"], "skipped": []}


def test_a_daemon_tags_an_enrollment_and_lists_by_tag(enrolled_alice, start_daemon, spkd_home):
    raw_client = start_daemon().raw_client
    endpoint = f"ipc://{spkd_home}/requests.sock"
    invoke_command("enroll", "bob", IMPOSTOR_CLIP, "--tag", "fraud", "--tag", "2026", "--requests", endpoint)
    assert raw_client.send_request("tag", speaker="bob", add=["vip"], remove=["2026"])["tags"] == [
        "fraud",
        "vip",
    ]
    (speaker,) = raw_client.send_request("speakers", tag="fraud")["speakers"]
    assert (speaker["name"], speaker["tags"]) == ("bob", ["fraud", "vip"])

    for tag in ("fraud", "changed"):
        raw_client.send_audio("enrollment", IMPOSTOR_PCM, enroll="carol", tag=tag)
    assert raw_client.receive_reply()["error"] == "bad_request"
