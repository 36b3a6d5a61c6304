"""A real PortAudio on a real sound server, which is muted, frozen and killed."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from spkd.library import Voices

from helpers.daemon import get_stream_states, get_stream_status, stream_in_realtime, write_config
from helpers.processes import CLI_COMMAND, list_child_pids, run_cli
from helpers.resources import ENROLLMENT_CLIP

# PulseAudio queues audio for a late reader, so SIGUSR1 raises PortAudio's overflow flag in its place.
OVERFLOW_INJECTION = """
import signal, sys
if "record" in sys.orig_argv:
    import sounddevice
    read, overflows = sounddevice.RawInputStream.read, []
    signal.signal(signal.SIGUSR1, lambda *_: overflows.append(True))
    sounddevice.RawInputStream.read = lambda *a: (read(*a)[0], bool(overflows and overflows.pop()))
"""


@contextmanager
def play_clip(microphone, clip=ENROLLMENT_CLIP):
    with microphone.play(clip) as player:
        try:
            yield
        finally:
            player.kill()


def get_capture_pid(daemon):
    (pid,) = (child for scoring_pid in daemon.list_scoring_pids() for child in list_child_pids(scoring_pid))
    return pid


def test_each_fault_withdraws_the_accept_in_2_s_and_capture_resumes(
    enrolled_alice, microphone, start_daemon, spkd_home, monkeypatch
):
    (spkd_home / "sitecustomize.py").write_text(OVERFLOW_INJECTION)
    monkeypatch.setenv("PYTHONPATH", str(spkd_home), prepend=os.pathsep)
    microphone.stop()
    daemon = start_daemon("--mic", "--claim", "alice")
    raw_client = daemon.raw_client
    raw_client.wait_for(stream="mic", state="stalled", reason="absent")
    microphone.start()

    def set_mute(value):
        subprocess.run(["pactl", "set-source-mute", "mic.monitor", value], check=True)

    faults = {
        "muted": (lambda: set_mute("1"), lambda: set_mute("0")),
        "frozen": (
            lambda: microphone.server.send_signal(signal.SIGSTOP),
            lambda: microphone.server.send_signal(signal.SIGCONT),
        ),
        "unplugged": (microphone.stop, microphone.start),
    }
    with stream_in_realtime(spkd_home, "unaffected"):
        for reason, (inject_fault, clear_fault) in faults.items():
            with play_clip(microphone):
                raw_client.wait_for(stream="mic", decision="accept")
                inject_fault()
                start_time = time.monotonic()
                raw_client.wait_for(stream="mic", decision="undecided", reason="stalled")
                assert time.monotonic() - start_time < 2, reason
                assert raw_client.wait_for(stream="mic", state="stalled")["reason"] == reason
                assert get_stream_status(raw_client, "mic")["trouble"] == reason
            clear_fault()
        with play_clip(microphone):
            raw_client.wait_for(stream="mic", state="resumed")
            raw_client.wait_for(stream="mic", decision="accept")
            os.kill(get_capture_pid(daemon), signal.SIGUSR1)
            raw_client.wait_for(stream="mic", state="lost_audio", reason="overflow", timeout=2)
            raw_client.wait_for(stream="mic", decision="undecided", reason="stalled", timeout=1)
    assert get_stream_states(raw_client, "unaffected") == ["started"]
    child = get_capture_pid(daemon)
    assert daemon.stop() == 0
    assert not Path(f"/proc/{child}").exists()


def test_named_microphones_keep_their_own_device_claim_and_name(
    enrolled_alice, microphone, start_daemon, spkd_home
):
    write_config(
        spkd_home,
        '[microphones.mic]\nclaim = "alice"\n[microphones.desk]\ndevice = "default"\n'
        '[microphones.attic]\ndevice = "no such"',
    )
    raw_client = start_daemon("--mic").raw_client
    with play_clip(microphone):
        raw_client.wait_for(accepted={"mic": "alice", "desk": "alice"})
    streams = {
        status["stream"]: (status["claim"], status["trouble"])
        for status in raw_client.send_request("status")["streams"]
    }
    assert streams == {"mic": ("alice", None), "desk": (None, None), "attic": (None, "absent")}
    raw_client.send_audio("attic", bytes(2))
    assert raw_client.receive_reply()["error"] == "stream_taken"


def test_devices_lists_the_microphone_and_says_when_there_is_none(microphone):
    (device,) = json.loads(run_cli("devices", "--json").stdout)
    assert (device["name"], device["default"]) == ("default", True)
    microphone.stop()
    assert "no microphone" in run_cli("devices").stdout
    result = run_cli("enroll", "me", "--mic")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "see `spkd devices`" in result.stderr


def test_a_live_enrollment_shows_progress_and_stops_at_ctrl_c(microphone):
    with subprocess.Popen(
        [*CLI_COMMAND, "enroll", "me", "--mic"], stderr=subprocess.PIPE, text=True
    ) as process:
        assert "Listening to default" in process.stderr.readline()
        with play_clip(microphone):
            for _ in range(2):
                assert "still needed" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, process.stderr.read()
    assert Voices().verify("me", ENROLLMENT_CLIP).decision == "accept"
