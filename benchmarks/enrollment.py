"""Measures the check for a second voice, and the false-accept rate of short enrollments.

    python benchmarks/enrollment.py CONDITIONS {additions,recordings,short} [--speakers N] [--cache FILE]

CONDITIONS holds a directory for each condition, with enroll/SPEAKER.wav and test12/SPEAKER/CLIP.
"""

import argparse
import shelve
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spkd.audio.files import load_waveform
from spkd.audio.framing import BLOCK_SECONDS, HOP_SECONDS, WIDEBAND_SAMPLE_RATE
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.errors import SpkdError
from spkd.evaluation.runner import score_file
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import BUNDLED_MODEL_PATH, load_bundle, load_calibration
from spkd.models.speaker_model import SpeakerModel
from spkd.scoring.context import ScoringContext
from spkd.storage.second_voice import MIN_SAME_SPEAKER_SCORE, check_within_recording
from spkd.storage.voice_comparison import VoiceSample, compare_voice_samples, select_excerpt
from spkd.utils.arrays import BoolArray, FloatArray

CLIPS_PER_SPEAKER, JOINED_RECORDING_COUNT = 2, 2
SHORT_SPEECH_SECONDS = 3
OTHER_THRESHOLDS = (-3.0, -2.5, -2.0, -1.5, -1.0, -0.5, 0.0)

BUNDLE = load_bundle(BUNDLED_MODEL_PATH)
CALIBRATION = load_calibration(BUNDLE.model_id, is_bundled_only=True)

type ModelCache = MutableMapping[str, SpeakerModel]
type Measurements = Iterator[tuple[str, BoolArray]]
"""A rate's name, and each trial's outcome."""


class Condition(NamedTuple):
    name: str
    enrollments: list[Path]
    clips: list[Path]
    is_target: BoolArray  # (clips, enrollments)


def sample_conditions(root: Path, speaker_count: int) -> Iterator[Condition]:
    """Each has its own seeded sample of speakers. The last adds telephone audio to a wideband enrollment."""
    sources = [(path.name, path, path) for path in sorted(root.iterdir())]
    sources.append(("wide-phone", root / "cross", root / "phone"))
    for seed, (name, enrollment_root, test_root) in enumerate(sources):
        rng = np.random.default_rng(seed)
        directories = rng.permutation(sorted((test_root / "test12").iterdir()))[:speaker_count]
        clips = [
            clip
            for path in directories
            for clip in rng.permutation(sorted(path.iterdir()))[:CLIPS_PER_SPEAKER]
        ]
        yield Condition(
            name=name,
            enrollments=[enrollment_root / "enroll" / f"{path.name}.wav" for path in directories],
            clips=clips,
            is_target=np.array([[clip.parent == path for path in directories] for clip in clips]),
        )


def load_sample(path: Path, cache: ModelCache) -> VoiceSample:
    parts = select_excerpt(BUNDLE, [load_waveform(path)])
    if str(path) not in cache:
        cache[str(path)] = adapt_speaker_model(BUNDLE, parts)
    return VoiceSample(excerpt=np.concatenate(parts), model=cache[str(path)])


def measure_additions(condition: Condition, cache: ModelCache) -> Measurements:
    """A 12 s clip against a 30 s enrollment: with --add, or as two files of one command."""
    clips, enrollments = (
        [load_sample(path, cache) for path in paths] for paths in (condition.clips, condition.enrollments)
    )
    scores = compare_voice_samples(BUNDLE, CALIBRATION, clips, enrollments)
    for threshold in dict.fromkeys((MIN_SAME_SPEAKER_SCORE, *OTHER_THRESHOLDS)):
        yield f"own refused under {threshold:+}", scores[condition.is_target] < threshold
        yield f"other refused under {threshold:+}", scores[~condition.is_target] < threshold


def is_recording_refused(*paths: Path) -> bool:
    try:
        check_within_recording(BUNDLE, CALIBRATION, np.concatenate([*map(load_waveform, paths)]))
    except SpkdError:
        return True
    return False


def measure_recordings(condition: Condition, cache: ModelCache) -> Measurements:
    """One recording: an enrollment alone, or joined to a clip."""
    yield "own refused", np.array([*map(is_recording_refused, condition.enrollments)])
    for label, is_candidate in (("own", condition.is_target), ("other", ~condition.is_target)):
        pairs = zip(condition.enrollments[:JOINED_RECORDING_COUNT], is_candidate.argmax(axis=0), strict=False)
        yield (
            f"joined {label} refused",
            np.array([is_recording_refused(path, condition.clips[index]) for path, index in pairs]),
        )


def truncate_speech(waveform: FloatArray, speech_seconds: float) -> FloatArray:
    is_speech = BUNDLE.front_end.extract_waveform_features(waveform).is_speech[0]
    block_count = np.searchsorted(is_speech.sum(axis=1).cumsum() * HOP_SECONDS, speech_seconds) + 1
    return waveform[: round(block_count * BLOCK_SECONDS * WIDEBAND_SAMPLE_RATE)]


def measure_short_enrollments(condition: Condition, cache: ModelCache) -> Measurements:
    """Claims that are accepted at any time within 12 s, with nobody else enrolled."""
    samples = [load_sample(path, cache) for path in condition.enrollments]
    models = [sample.model for sample in samples]
    models += [
        adapt_speaker_model(BUNDLE, [truncate_speech(sample.excerpt, SHORT_SPEECH_SECONDS)])
        for sample in samples
    ]
    gallery = SpeakerGallery(BUNDLE, {str(index): model for index, model in enumerate(models)}).replace_site(
        {}
    )
    context = ScoringContext(BUNDLE, CALIBRATION, gallery)
    accept_seconds = [
        [outcome.get_first_seconds("accept") for outcome in score_file(context, gallery.names, clip).outcomes]
        for clip in condition.clips
    ]
    for label, is_accepted in zip(
        ("30 s", f"{SHORT_SPEECH_SECONDS} s"), np.hsplit(np.isfinite(accept_seconds), 2), strict=True
    ):
        yield f"{label}: impostors accepted", is_accepted[~condition.is_target]
        yield f"{label}: targets accepted", is_accepted[condition.is_target]


def main() -> None:
    parts = {
        "additions": measure_additions,
        "recordings": measure_recordings,
        "short": measure_short_enrollments,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conditions", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--speakers", type=int, default=12, help="for each condition")
    parser.add_argument("--cache", type=Path, help="keeps the adapted speaker models between runs")
    arguments = parser.parse_args()
    outcomes = defaultdict[str, list[BoolArray]](list)
    with shelve.open(arguments.cache) if arguments.cache else nullcontext({}) as cache:
        for condition in sample_conditions(arguments.conditions, arguments.speakers):
            measurements = dict(parts[arguments.part](condition, cache))
            counts = (f"{name} {values.sum()}/{len(values)}" for name, values in measurements.items())
            print(f"{condition.name}: {', '.join(counts)}", flush=True)
            for name, values in measurements.items():
                outcomes[name].append(values)
    for name, arrays in outcomes.items():
        rates = [values.mean() for values in arrays]
        trial_count, spread = sum(map(len, arrays)), f"from {min(rates):.1%} to {max(rates):.1%}"
        print(f"{name}: mean {np.mean(rates):.2%}, {spread}, {trial_count} trials")


if __name__ == "__main__":
    main()
