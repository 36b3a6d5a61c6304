"""`spkd calibrate` and `spkd train`."""

import numpy as np
import pytest

from spkd.library import Voices
from spkd.models.loading import load_calibration

from helpers.processes import run_cli
from helpers.resources import (
    SPEECH_DIRECTORY,
    TARGET_CLIP,
    needs_speech,
)
from helpers.trials import DEV_DIRECTORY, link_dev_subset, link_files


@needs_speech
@pytest.mark.usefixtures("enrolled_alice")
def test_calibrate_moves_the_thresholds_or_says_that_it_cannot(spkd_home, bundle):
    trials = link_dev_subset(spkd_home, "same", 12, 2)
    refused = run_cli("calibrate", *trials)
    assert (refused.returncode, "1000 impostor trials" in refused.stderr) == (2, True)
    bundled = load_calibration(bundle.model_id)
    assert run_cli("calibrate", *trials, "--false-accept-rate", 0.05).returncode == 0
    own = load_calibration(bundle.model_id)
    assert (own.weights, own.thresholds.false_accept_rates[-1]) == ({"wide": bundled.weights["wide"]}, 0.05)
    assert own.thresholds.get_accept_threshold(0.05) != bundled.thresholds.get_accept_threshold(0.05)
    assert Voices().verify("alice", TARGET_CLIP).decision == "accept"


@needs_speech
def test_a_new_model_leaves_enrolled_speakers_working(spkd_home):
    directories = [
        path for path in sorted((SPEECH_DIRECTORY / "train").iterdir()) if len(list(path.iterdir())) == 1
    ][:33]
    few = link_files(
        spkd_home / "few",
        [next(directory.iterdir()) for directory in directories[:5]],
        SPEECH_DIRECTORY / "train",
    )
    assert "too little data" in run_cli("train", few).stderr

    enrollments = sorted(DEV_DIRECTORY.glob("enroll/*"))[:10]
    for path in enrollments:
        Voices().enroll(path.stem, path)
    result = run_cli(
        "train",
        link_files(
            spkd_home / "speech",
            [next(directory.iterdir()) for directory in directories],
            SPEECH_DIRECTORY / "train",
        ),
    )
    assert result.returncode == 0, result.stderr
    voices = Voices()
    assert voices.bundle.model_id in result.stdout
    clips = [min(DEV_DIRECTORY.glob(f"same/{path.stem}/*")) for path in enrollments]
    accepted = np.array(
        [[voices.verify(path.stem, clip).decision == "accept" for clip in clips] for path in enrollments]
    )
    # A model of 23 voices is weak, but must stay as safe.
    assert accepted.trace() >= 5
    assert accepted.sum() - accepted.trace() <= 2
    names = [path.stem for path in enrollments]
    for name in names:
        voices.update_tags(name, add=["listed"])
    verdicts = [voices.verify(names[0], path, watchlist="listed") for path in enrollments[1:4]]
    assert [[alert.speaker for alert in verdict.alerts] for verdict in verdicts] == [
        [name] for name in names[1:4]
    ]
