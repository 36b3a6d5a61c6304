"""The commands, as users run them."""

import io
import json
import re
import stat
import subprocess
import sys
import unicodedata

import pytest
import soundfile

from spkd.commands import COMMANDS, spkd
from spkd.library import Voices

from helpers.processes import run_cli
from helpers.resources import (
    ENROLLMENT_CLIP,
    FIXTURE_DIRECTORY,
    IMPOSTOR_CLIP,
    REPOSITORY_ROOT,
    SPEAKER_CHANGE_CLIP,
    TARGET_CLIP,
    load_samples,
)

EXIT_STATUSES = [(TARGET_CLIP, 0), (IMPOSTOR_CLIP, 1), (SPEAKER_CHANGE_CLIP, 3)]


def assert_cli_error(result, *expected_phrases):
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert all(phrase in line for phrase in expected_phrases), line


@pytest.fixture
def selected_daemon(shared_home, monkeypatch):
    """SPKD_REQUESTS names a daemon that knows alice, and the local store is empty."""
    monkeypatch.setenv("SPKD_REQUESTS", f"ipc://{shared_home}/requests.sock")


def test_the_demo_accepts_one_voice_rejects_another_and_leaves_no_files(spkd_home, monkeypatch):
    monkeypatch.setenv("SPKD_STORE", str(spkd_home / "configured.db"))
    result = run_cli("demo")
    assert result.returncode == 0, result.stderr
    decisions = [line.split()[0] for line in result.stdout.splitlines() if "s of speech)" in line]
    assert decisions == ["accept", "reject", "undecided"]
    assert not list(spkd_home.iterdir())


def test_enroll_add_replace_and_forget(spkd_home):
    name = "Zoë O'Neil"
    assert run_cli("enroll", name, ENROLLMENT_CLIP).returncode == 0
    assert stat.S_IMODE((spkd_home / "speakers.db").stat().st_mode) == 0o600
    assert_cli_error(run_cli("enroll", name, TARGET_CLIP), "--add", "--replace")
    assert run_cli("enroll", unicodedata.normalize("NFD", name), TARGET_CLIP, "--add").returncode == 0
    (speaker,) = json.loads(run_cli("speakers", "--json").stdout)
    assert (speaker["name"], speaker["recordings"], speaker["band"]) == (name, 2, "wide")
    assert run_cli("enroll", name, IMPOSTOR_CLIP, "--replace").returncode == 0
    assert run_cli("verify", name, ENROLLMENT_CLIP).returncode == 1
    assert run_cli("forget", name).returncode == 0
    assert_cli_error(run_cli("verify", name, TARGET_CLIP), "nobody is enrolled as")
    assert_cli_error(run_cli("identify", TARGET_CLIP), "spkd enroll")


@pytest.mark.usefixtures("enrolled_alice")
@pytest.mark.parametrize(("clip", "expected_status"), EXIT_STATUSES)
def test_verify_identify_and_compare_exit_with_the_verdict(clip, expected_status):
    commands = (("verify", "alice"), ("identify",), ("compare", ENROLLMENT_CLIP))
    results = [run_cli(*command, clip, "--json") for command in commands]
    assert [result.returncode for result in results] == [expected_status] * 3
    assert json.loads(results[1].stdout)["accepted_speaker"] == (None if expected_status else "alice")


@pytest.mark.usefixtures("enrolled_alice")
def test_a_verdict_without_a_speaker_prints_the_best_match_and_the_threshold():
    assert re.match(
        r"reject \(nobody\): .* threshold .* best match alice at -", run_cli("identify", IMPOSTOR_CLIP).stdout
    )


@pytest.mark.usefixtures("enrolled_alice")
def test_no_neural_overrides_the_setting(spkd_home):
    (spkd_home / "spkd.toml").write_text('neural = "missing.onnx"')
    assert_cli_error(run_cli("verify", "alice", TARGET_CLIP))
    assert run_cli("verify", "alice", TARGET_CLIP, "--no-neural").returncode == 0


@pytest.mark.usefixtures("selected_daemon")
@pytest.mark.parametrize(("clip", "expected_status"), EXIT_STATUSES)
def test_send_exits_with_the_verdict(clip, expected_status):
    assert run_cli("send", clip, "--claim", "alice").returncode == expected_status


@pytest.mark.usefixtures("enrolled_alice", "selected_daemon")
def test_send_takes_a_file_or_a_pipe():
    samples, wav_file = load_samples(TARGET_CLIP), io.BytesIO()
    soundfile.write(wav_file, samples, 16000, format="WAV")
    results = (
        run_cli("send", TARGET_CLIP, "--json"),
        run_cli("send", "-", "--json", input=wav_file.getvalue(), text=False),
        run_cli("send", "-", "--json", "--rate", 16000, input=samples.tobytes(), text=False),
    )
    expected_score = Voices().identify(TARGET_CLIP).score
    for result in results:
        assert json.loads(result.stdout)["score"] == pytest.approx(expected_score, abs=0.01)
        assert not result.stderr
    assert_cli_error(run_cli("send", TARGET_CLIP, "--claim", "carol"), "carol")


def test_send_without_a_daemon_says_how_to_start_one():
    assert_cli_error(run_cli("send", TARGET_CLIP), "spkd serve")


@pytest.mark.usefixtures("selected_daemon")
def test_verify_and_identify_use_the_selected_daemons_speakers():
    Voices().enroll("alice", IMPOSTOR_CLIP)
    assert run_cli("verify", "alice", IMPOSTOR_CLIP).returncode == 1
    assert run_cli("identify", TARGET_CLIP).stdout.startswith("accept alice")


@pytest.mark.usefixtures("enrolled_alice", "selected_daemon")
@pytest.mark.parametrize(
    "arguments",
    [
        ("export", "speakers.zip"),
        ("import", FIXTURE_DIRECTORY / "release-1/export.zip", "--replace"),
        ("verify", "alice", TARGET_CLIP, "--false-accept-rate", 0.001),
        ("identify", TARGET_CLIP, "--plot", "why.png"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_local_only_features_are_refused_while_a_daemon_is_selected(arguments, spkd_home):
    assert_cli_error(run_cli(*arguments, cwd=spkd_home), "only on the local store", "SPKD_REQUESTS")


@pytest.mark.usefixtures("selected_daemon")
def test_a_remote_enrollment_counts_copies_once(spkd_home):
    soundfile.write(path := spkd_home / "short.wav", load_samples(TARGET_CLIP)[:40000], 16000)
    result = run_cli("enroll", "copies", *[path] * 9)
    assert result.returncode == 2
    assert re.search("8 recordings repeat.*enrollment needs 3 s", result.stderr, re.DOTALL)


@pytest.mark.parametrize(
    "arguments",
    [
        ("nonsense",),
        ("verify",),
        ("enroll", "a/b", ENROLLMENT_CLIP),
        ("enroll", "alice"),
        ("forget", "two\nlines"),
    ],
)
def test_any_error_is_one_line_and_exit_2(arguments):
    assert_cli_error(run_cli(*arguments), "spkd: ")


def test_every_command_and_option_is_documented():
    reference = (REPOSITORY_ROOT / "docs" / "commands.md").read_text()
    for name in COMMANDS:
        command = spkd.get_command(None, name)
        assert f"spkd {name}" in reference
        for parameter in command.params:
            assert all(flag in reference for flag in parameter.opts if flag.startswith("--")), parameter.opts


@pytest.mark.parametrize(
    ("module", "unexpected_modules"),
    [
        ("commands", {"numpy", "zmq"}),
        ("commands.speakers", {"numpy", "zmq"}),
        ("commands.status", {"numpy", "asyncio"}),
        ("commands.verify", {"scipy", "matplotlib", "onnxruntime", "zmq"}),
        ("commands.enroll", {"scipy", "asyncio", "multiprocessing", "zmq"}),
        ("commands.serve", {"scipy", "av", "sounddevice"}),
    ],
)
def test_a_command_imports_only_the_libraries_that_it_needs(module, unexpected_modules):
    code = f"import sys, spkd.{module}; print(*sys.modules)"
    assert not unexpected_modules & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
