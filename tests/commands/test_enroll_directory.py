"""`spkd enroll --from`."""

import os
import re
import signal

import click
import numpy as np
import pytest
import soundfile

from spkd.commands import spkd
from spkd.errors import SpkdError
from spkd.storage.speaker_store import SpeakerStore

from helpers.processes import CLI_COMMAND, CapturedProcess, run_cli, wait_until
from helpers.resources import ENROLLMENT_CLIP, IMPOSTOR_CLIP, TARGET_CLIP, load_samples
from helpers.store import damage_recordings


def get_versions():
    with SpeakerStore() as store:
        return store.get_versions()


def test_each_speaker_is_enrolled_skipped_or_refused_with_the_reason(enrolled_alice, tmp_path):
    for relative_path in ("alice.flac", "Bob/day 1/a.flac", "bob.flac", "new\nline.flac", ".hidden/a.flac"):
        (path := tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(IMPOSTOR_CLIP)
    (tmp_path / "empty").mkdir()
    for link_name in ("dangling.wav", "dangling-notes.txt"):
        (tmp_path / link_name).symlink_to("missing")
    (tmp_path / "notes.txt").write_text("not audio")
    (tmp_path / "damaged.wav").write_text("not audio")
    soundfile.write(tmp_path / "short.wav", load_samples(TARGET_CLIP)[:16000], 16000)
    alice_version = get_versions()["alice"]

    result = run_cli("enroll", "--from", tmp_path)
    refusals = dict(re.findall(r"^Refused (.*?): (.*)", result.stdout, re.MULTILINE))
    assert refusals.keys() == {"damaged", "dangling", "empty", "new\\nline", "short"}, result.stderr
    assert "damaged.wav" in refusals["damaged"] and "s of speech" in refusals["short"]
    assert result.stdout.endswith("Enrolled 2, refused 5, skipped 1 already enrolled.\n")
    assert result.returncode == 1
    assert get_versions().keys() == {"alice", "Bob", "bob"}
    assert get_versions()["alice"] == alice_version


def test_a_damaged_speaker_does_not_end_the_run(enrolled_alice, tmp_path):
    damage_recordings("alice")
    (tmp_path / "alice.flac").symlink_to(TARGET_CLIP)
    (tmp_path / "bob.flac").symlink_to(IMPOSTOR_CLIP)
    result = run_cli("enroll", "--from", tmp_path, "--add")
    assert result.stdout.startswith("Refused alice: a stored recording of 'alice' is damaged"), result.stderr
    assert (result.returncode, list(get_versions())) == (1, ["alice", "bob"])


def test_force_enrolls_two_voices(tmp_path):
    first, second = load_samples(TARGET_CLIP), load_samples(IMPOSTOR_CLIP)
    samples = np.column_stack((np.concatenate((first, 0 * second)), np.concatenate((0 * first, second))))
    soundfile.write(tmp_path / "both.wav", samples, 16000)
    result = run_cli("enroll", "--from", tmp_path, "--force")
    assert (result.returncode, list(get_versions())) == (0, ["both"]), result


def interrupt_enrollment(directory, send_signal):
    """Returns the command's arguments and its exit status."""
    samples = load_samples(ENROLLMENT_CLIP)[: 8 * 16000]
    soundfile.write(directory / "000.wav", np.column_stack((0 * samples, samples)), 16000)
    for index in range(1, 200):
        (directory / f"{index:03}.wav").symlink_to("000.wav")
    arguments = "enroll", "--from", directory, "--channel", 2
    with CapturedProcess(*CLI_COMMAND, *arguments, process_group=0) as program:
        wait_until(get_versions, 120)
        send_signal(program.process.pid)
        exit_status = program.finish()
        assert program.process.stdout.closed  # the workers shared it, so they have exited
        assert not any("Traceback" in line for line in program.lines), program.lines
    return arguments, exit_status


def test_the_workers_exit_when_the_command_is_killed(tmp_path):
    assert interrupt_enrollment(tmp_path, lambda pid: os.kill(pid, signal.SIGKILL))[1] == -signal.SIGKILL


def test_an_interrupted_run_resumes(tmp_path):
    arguments, exit_status = interrupt_enrollment(tmp_path, lambda pid: os.killpg(pid, signal.SIGINT))
    assert exit_status == 130
    versions = get_versions()
    for path in [path for path in sorted(tmp_path.iterdir()) if path.stem not in {"000", *versions}][1:]:
        path.unlink()
    result = run_cli(*arguments)
    assert (result.returncode, f"skipped {len(versions)} " in result.stdout) == (0, True), result
    assert versions.items() < get_versions().items()
    assert len(get_versions()) == len(list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [([], "no audio files"), (["alice"], "--from takes no"), (["--requests", "ipc://unused"], "local store")],
)
def test_invalid_arguments_are_refused(tmp_path, arguments, expected_message):
    with pytest.raises((SpkdError, click.UsageError), match=expected_message):
        spkd.main(["enroll", "--from", str(tmp_path), *arguments], standalone_mode=False)
