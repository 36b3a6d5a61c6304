"""Export and import."""

import json
from zipfile import ZipFile

import numpy as np
import pytest

from spkd import enrollment_rules
from spkd.audio.files import encode_flac
from spkd.errors import SpkdError
from spkd.library import Voices
from spkd.storage import archive as archive_module
from spkd.storage.archive import export_speakers, import_speakers
from spkd.storage.speaker_store import SpeakerStore

from helpers.processes import run_cli
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP, load_samples
from helpers.store import (
    COMPOSED_NAME,
    DECOMPOSED_NAME,
    UNUSUAL_NAME,
    copy_speaker,
    damage_recordings,
    execute_sql,
    list_names,
)

pytestmark = pytest.mark.usefixtures("enrolled_alice")


@pytest.fixture
def export_path(spkd_home, enrolled_alice):
    with SpeakerStore() as store:
        export_speakers(store, spkd_home / "speakers.zip", ())
    return spkd_home / "speakers.zip"


@pytest.fixture
def import_manifest(spkd_home, bundle):
    """Imports an archive with the given manifest keys and a fixed set of recordings."""

    def run_import(**manifest):
        with ZipFile(path := spkd_home / "made.zip", "w") as archive:
            archive.write(ENROLLMENT_CLIP, "target.flac")
            archive.write(IMPOSTOR_CLIP, "impostor.flac")
            archive.writestr("short.flac", encode_flac(load_samples(TARGET_CLIP)[:40000]))
            archive.writestr("tone.flac", encode_flac((9000 * np.sin(np.arange(32000))).astype(np.int16)))
            archive.writestr("silence.flac", encode_flac(np.zeros(16000, np.int16)))
            archive.writestr("speakers.json", json.dumps({"format": 1} | manifest))
        with SpeakerStore() as store:
            return import_speakers(store, bundle, path, (), replace=True)

    return run_import


def build_entry(name, *member_names):
    recordings = [{"file": member_name, "speech": 9} for member_name in member_names]
    return {"name": name, "enrolled": "2020-02-03T04:05:06Z", "recordings": recordings}


def test_a_speaker_moves_with_their_name_date_tags_and_verdict(spkd_home, monkeypatch):
    copy_speaker("alice", UNUSUAL_NAME)
    execute_sql("UPDATE speakers SET enrolled = '2020-02-03T04:05:06+00:00'")
    execute_sql("INSERT INTO tags VALUES (?, 'fraud')", UNUSUAL_NAME)
    speakers, verdict = Voices().speakers(), Voices().verify("alice", TARGET_CLIP)
    assert run_cli("export", path := spkd_home / "all.zip").returncode == 0
    assert path.stat().st_mode & 0o777 == 0o600

    monkeypatch.setenv("SPKD_HOME", str(spkd_home / "other"))
    assert run_cli("import", path, UNUSUAL_NAME).stdout == f"Imported {UNUSUAL_NAME}.\n"
    assert Voices().speakers() == [speaker for speaker in speakers if speaker.name != "alice"]
    assert Voices().verify(UNUSUAL_NAME, TARGET_CLIP).score == pytest.approx(verdict.score, abs=0.01)


def test_an_enrolled_name_needs_replace(export_path, bundle):
    with SpeakerStore() as store:
        versions = store.get_versions()
        with pytest.raises(SpkdError, match="'alice' is already enrolled; give --replace"):
            import_speakers(store, bundle, export_path, (), replace=False)
        assert store.get_versions() == versions
        assert import_speakers(store, bundle, export_path, (), replace=True).names == ["alice"]
        assert store.get_versions() != versions


@pytest.mark.parametrize(
    ("file_name", "names", "expected_message"),
    [("speakers.db", (), "exists"), ("new.zip", ("alice", "bob"), "'bob'")],
)
def test_a_refused_export_writes_nothing(spkd_home, file_name, names, expected_message):
    with SpeakerStore() as store, pytest.raises(SpkdError, match=expected_message):
        export_speakers(store, spkd_home / file_name, names)
    assert ([path.name for path in spkd_home.iterdir()], list_names()) == (["speakers.db"], ["alice"])


def test_exporting_everyone_skips_a_damaged_speaker(spkd_home):
    copy_speaker("alice", "bob")
    damage_recordings("bob")
    with SpeakerStore() as store:
        with pytest.raises(SpkdError, match="'bob' is damaged"):
            export_speakers(store, spkd_home / "all.zip", ("alice", "bob"))
        names, (warning,) = export_speakers(store, spkd_home / "all.zip", ())
    assert (names, "'bob' was not exported" in warning) == (["alice"], True)


@pytest.mark.parametrize(
    ("manifest", "expected_message"),
    [
        ({"format": 3}, "newer release"),
        ({"speakers": [build_entry("bob", "target.flac") | {"tags": [""]}]}, "cannot name a tag"),
        ({"speakers": "bob"}, "Expected `array`"),
        ({"speakers": [build_entry("a\nb", "target.flac")]}, "cannot name a speaker"),
        ({"speakers": [build_entry("bob", "target.flac")] * 2}, "twice"),
        ({"speakers": [build_entry("bob", "../speakers.db")]}, "no item"),
        ({"speakers": [build_entry("bob", "speakers.json")]}, "cannot decode"),
        (
            {"speakers": [build_entry("bob", "target.flac"), build_entry("carol", "silence.flac")]},
            "silence.flac of 'carol' is empty or digital silence",
        ),
        ({"speakers": [build_entry("bob", *["short.flac"] * 9)]}, "lists a recording of 'bob' twice"),
    ],
)
def test_a_bad_archive_changes_nothing(import_manifest, manifest, expected_message):
    with pytest.raises(SpkdError, match=expected_message):
        import_manifest(**manifest)
    assert list_names() == ["alice"]


def test_the_duration_limit_applies_to_each_recording_and_not_to_their_total(import_manifest, monkeypatch):
    longest_seconds = len(load_samples(ENROLLMENT_CLIP)) / 16000
    monkeypatch.setattr(enrollment_rules, "MAX_ENROLLMENT_AUDIO_SECONDS", longest_seconds)
    monkeypatch.setattr(archive_module, "MAX_RECORDING_SECONDS", longest_seconds)
    entry = build_entry("bob", "target.flac", "short.flac")
    assert import_manifest(speakers=[entry]) == (["bob"], [])
    assert Voices().speakers()[1].recordings == 2
    monkeypatch.setattr(archive_module, "MAX_RECORDING_SECONDS", longest_seconds - 1)
    with pytest.raises(SpkdError, match=r"target\.flac of 'bob' is longer than"):
        import_manifest(speakers=[entry])


@pytest.mark.parametrize("member_name", ["short.flac", "tone.flac"])
def test_a_speaker_with_too_little_speech_is_imported_and_recomputed(import_manifest, member_name):
    names, (warning,) = import_manifest(speakers=[build_entry("bob", member_name)])
    assert (names, "'bob' has only" in warning) == (["bob"], True)
    execute_sql("DELETE FROM voiceprints WHERE speaker = 'bob'")
    assert not Voices().verify("bob", IMPOSTOR_CLIP)
    assert Voices().identify(ENROLLMENT_CLIP).accepted_speaker == "alice"


def test_a_name_that_nfc_lengthens_beyond_the_limit_is_truncated(import_manifest):
    (name,), _ = import_manifest(speakers=[build_entry("\u0958" * 64, "impostor.flac")])
    assert name == "\u0915\u093c" * 32


def test_import_keeps_both_unicode_forms_of_a_name(import_manifest):
    names, (warning,) = import_manifest(
        speakers=[build_entry(DECOMPOSED_NAME, "impostor.flac"), build_entry(COMPOSED_NAME, "target.flac")]
    )
    assert names == [f"{COMPOSED_NAME} (2)", COMPOSED_NAME]
    assert names[0] in warning
    assert Voices().verify(names[0], IMPOSTOR_CLIP)
    assert Voices().verify(names[1], TARGET_CLIP)


def test_a_truncated_archive_gives_a_one_line_error(export_path):
    export_path.write_bytes(export_path.read_bytes()[:-500])
    result = run_cli("import", export_path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "give a whole file from `spkd export`" in result.stderr
