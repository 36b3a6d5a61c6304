"""Files that the first release wrote give the verdicts that it gave.

`fixtures/release-1` is frozen: a small model with its calibration, a store, an export, and verdicts.
Those are on 2 s excerpts, which that release scored as one turn each.
"""

import json
import shutil

import pytest
import soxr

from spkd.library import Voices

from helpers.processes import run_cli
from helpers.resources import DEMO_DIRECTORY, REPOSITORY_ROOT, load_samples

RELEASE_1 = REPOSITORY_ROOT / "tests/fixtures/release-1"
RECORDED_VERDICTS = json.loads((RELEASE_1 / "verdicts.json").read_text("utf-8"))
SPEAKERS = [
    ("Zoë", 13.12, 2, "telephone", "2027-01-08T11:07:26+00:00"),
    ("alice", 6.64, 1, "wide", "2027-01-08T11:07:25+00:00"),
]


def install_files(directory, *patterns):
    for pattern in patterns:
        shutil.copy(*RELEASE_1.glob(pattern), directory)


def list_speakers(voices):
    return [
        (speaker.name, speaker.speech, speaker.recordings, speaker.band, speaker.enrolled)
        for speaker in voices.speakers()
    ]


def test_a_released_model_calibration_and_store_give_the_recorded_verdicts(spkd_home, monkeypatch):
    monkeypatch.setattr("spkd.scoring.voice_tracking.MONOLOGUE_CHANGE_LOG_PRIOR", -1e9)
    install_files(spkd_home, "model.npz", "calibration-*.json", "speakers.db")
    voices = Voices()
    assert list_speakers(voices) == SPEAKERS
    for record in RECORDED_VERDICTS:
        claim, rate = record["claim"], record["rate"]
        waveform = load_samples(DEMO_DIRECTORY / f"{record['clip']}.flac", "float32")
        audio = soxr.resample(waveform[record["start"] * 16000 :][: 2 * 16000], 16000, rate)
        verdict = voices.verify(claim, audio, rate) if claim else voices.identify(audio, rate)
        # The release dropped the low 8 bits of each log-likelihood, and had another resampler.
        tolerance = 0.0031 if rate in (8000, 16000) else 0.05
        for field in ("decision", "reason", "speaker", "score", "llr", "speech"):
            assert getattr(verdict, field) == pytest.approx(record[field], abs=tolerance), (field, record)


@pytest.mark.parametrize("source", ["speakers.db", "export.zip"])
def test_released_speakers_verify_under_the_bundled_model(spkd_home, source):
    if source == "export.zip":
        assert run_cli("import", RELEASE_1 / source).returncode == 0
    else:
        install_files(spkd_home, source)
    voices = Voices()
    assert list_speakers(voices) == SPEAKERS
    assert voices.identify(DEMO_DIRECTORY / "enroll.flac").speaker == "alice"
    assert voices.verify("Zoë", DEMO_DIRECTORY / "stranger.flac").decision == "accept"
    assert voices.verify("alice", DEMO_DIRECTORY / "stranger.flac").decision != "accept"


def test_a_released_model_serves_a_watch_list(spkd_home):
    install_files(spkd_home, "model.npz", "calibration-*.json", "speakers.db")
    voices = Voices()
    voices.update_tags("alice", add=["listed"])
    verdict = voices.verify("Zoë", DEMO_DIRECTORY / "enroll.flac", watchlist="listed")
    assert [alert.speaker for alert in verdict.alerts] == ["alice"]
