"""Measures the figures in docs/accuracy.md, through the daemon's own engine.

    python benchmarks/accuracy.py DIRECTORY [--neural MODEL.onnx]

DIRECTORY holds CONDITION/enroll/SPEAKER.wav, and CONDITION/test3 and test12 with SPEAKER/SESSION-N.wav, as
recipes/prepare_conditions.py writes them. Each condition's speakers are split in two. Each half is measured
under a calibration fitted to the other half of every other condition.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from itertools import batched, groupby, islice, pairwise
from pathlib import Path

import click
import numpy as np

from spkd.audio.buffer import AudioBuffer
from spkd.audio.files import load_waveform
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.pcm import decode_samples
from spkd.commands import output
from spkd.engine import Claims, Stream, score_stream
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.evaluation.corpus import Clip, find_clips
from spkd.evaluation.galleries import build_gallery
from spkd.evaluation.metrics import DetCurve
from spkd.evaluation.runner import TrialOutcome, score_clip
from spkd.evaluation.trial_set import TrialSet
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import UNCALIBRATED, Calibration
from spkd.models.embedding import EmbeddingExtractor, load_embedding_extractor
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_bundle
from spkd.models.speaker_cache import SpeakerCache
from spkd.models.speaker_index import SpeakerIndex
from spkd.models.speaker_model import SpeakerModel
from spkd.results import Decision
from spkd.scoring.context import ScoringContext, SearchScope
from spkd.scoring.embedding_scores import UNCALIBRATED_NEURAL
from spkd.storage.change_feed import decode_search_data, encode_search_data
from spkd.training.calibration import fit_calibration
from spkd.training.calibration_trials import CalibrationTrials, load_clips, record_trials
from spkd.utils.arrays import FloatArray

AUDIOBOOK_CONDITIONS = ("same", "cross", "noisy", "room", "far", "phone")
ENROLLED_COUNTS, WATCHLIST_SIZE = (1, 3, 21), 25
CLIP_SECONDS, COMMAND_SECONDS, SHORT_ENROLLMENT_SECONDS = 12, 2, 5
HOUSEHOLD_SIZE, STRANGER_COMMAND_SECONDS = 4, 2.5
TURN_SECONDS, PAUSE_SECONDS, TURN_COUNT, RETRYING_SPEAKER_COUNT = 4, 11, 48, 5

type Sample = tuple[str, object]
"""A row's name, and one trial's value."""


class Condition:
    def __init__(
        self,
        directory: Path,
        bundle: ModelBundle,
        extractor: EmbeddingExtractor | None,
        max_speaker_count: int | None,
        max_clip_count: int | None,
    ) -> None:
        self.directory, self.bundle = directory, bundle
        trial_set = TrialSet(directory / "enroll", directory / "test12")
        enrollments = dict(sorted(trial_set.enrollments.items())[:max_speaker_count])
        self.models = build_gallery(bundle, enrollments).speaker_models
        self.scorer = extractor and trial_set.create_embedding_scorer(extractor, bundle, UNCALIBRATED_NEURAL)
        self.clips = {
            speaker: list(islice(clips, max_clip_count))
            for speaker, clips in groupby(trial_set.clips, lambda clip: clip.speaker)
        }
        self.sample_rate = next(load_clips(trial_set.clips)).format.rate


class Fold:
    """Half of a condition's speakers. They are the claims, the test speakers and each other's impostors."""

    def __init__(self, condition: Condition, half: int) -> None:
        self.condition, self.names = condition, list(condition.models)[half::2]
        self.clips = [clip for name in self.names for clip in condition.clips.get(name, [])]
        self.first_clips = [condition.clips[name][0] for name in self.names if name in condition.clips]
        self.unrelated_models: Mapping[str, SpeakerModel] = {}
        self.gmm_calibration = UNCALIBRATED
        self.neural_calibration: Calibration | None = None
        self.rng = np.random.default_rng(half)

    def build_gallery(self, names: Sequence[str]) -> SpeakerGallery:
        return SpeakerGallery(self.condition.bundle, self.get_models(names))

    def get_models(self, names: Sequence[str]) -> dict[str, SpeakerModel]:
        return {name: self.condition.models[name] for name in names}

    def draw_other_names(self, speaker: str, count: int) -> list[str]:
        """From the other half first, so that few of them are also claims."""
        names = [
            name for name in self.rng.permutation(list(self.condition.models)).tolist() if name != speaker
        ]
        return sorted(names, key=self.names.__contains__)[:count]

    def create_context(self, gallery: SpeakerGallery) -> ScoringContext:
        bundle, scorer = self.condition.bundle, self.condition.scorer
        if scorer is None or self.neural_calibration is None:
            return ScoringContext(bundle, self.gmm_calibration, gallery)
        scorer.calibration = self.neural_calibration
        return ScoringContext(bundle, self.gmm_calibration, gallery, embedding_scorer=scorer)

    def record_trials(self) -> CalibrationTrials:
        return record_trials(self.create_context(self.build_gallery(self.names)), load_clips(self.clips))

    def score_samples(
        self, gallery: SpeakerGallery, claims: Claims, samples: FloatArray
    ) -> list[TrialOutcome]:
        audio_format = AudioFormat(self.condition.sample_rate, "f32le")
        data = samples.astype("<f4").tobytes()
        return score_clip(self.create_context(gallery), claims, audio_format, [data]).outcomes

    def score_claims(
        self, gallery: SpeakerGallery, speaker: str, enrolled_count: int, samples: FloatArray
    ) -> Iterator[tuple[bool, TrialOutcome]]:
        """Yields (is_target, outcome). Each claim has `enrolled_count` - 1 others, never the test speaker."""
        site_names = self.draw_other_names(speaker, enrolled_count - 1)
        site_gallery = gallery.replace_site(self.get_models(site_names))
        outcomes = self.score_samples(site_gallery, self.names, samples)
        return zip((name == speaker for name in self.names), outcomes, strict=True)


def load_samples(*clips: Clip) -> FloatArray:
    return np.concatenate([decode_samples(audio.data, audio.format) for audio in load_clips(clips)])


def was_ever(outcome: TrialOutcome, decision: Decision) -> bool:
    return any(change.decision == decision for change in outcome.changes)


def measure_claims(fold: Fold, enrolled_count: int, gallery: SpeakerGallery) -> Iterator[Sample]:
    for clip in fold.clips:
        for is_target, outcome in fold.score_claims(
            gallery, clip.speaker, enrolled_count, load_samples(clip)
        ):
            trial_class = "Targets" if is_target else "Impostors"
            yield f"{trial_class} accepted, {enrolled_count} enrolled", was_ever(outcome, "accept")
            yield f"{trial_class} rejected, {enrolled_count} enrolled", was_ever(outcome, "reject")
            if is_target and was_ever(outcome, "accept"):
                yield f"Seconds to accept, {enrolled_count} enrolled", outcome.get_first_seconds("accept")


def measure_unrelated_site(fold: Fold, gallery: SpeakerGallery) -> Iterator[Sample]:
    """The two other enrollments come from another condition, so they say nothing about the impostors."""
    for clip in fold.first_clips:
        names = fold.rng.choice(list(fold.unrelated_models), 2, replace=False).tolist()
        site_gallery = gallery.replace_site({name: fold.unrelated_models[name] for name in names})
        for name, outcome in zip(
            fold.names, fold.score_samples(site_gallery, fold.names, load_samples(clip)), strict=True
        ):
            if name != clip.speaker:
                yield "Impostors accepted, 2 unrelated enrollments", was_ever(outcome, "accept")


def measure_short_enrollments(fold: Fold, _gallery: SpeakerGallery) -> Iterator[Sample]:
    bundle, sample_count = fold.condition.bundle, SHORT_ENROLLMENT_SECONDS * WIDEBAND_SAMPLE_RATE
    paths = {name: fold.condition.directory / "enroll" / f"{name}.wav" for name in fold.names}
    models = {
        name: adapt_speaker_model(bundle, [load_waveform(path)[:sample_count]])
        for name, path in paths.items()
    }
    gallery = SpeakerGallery(bundle, models)
    for clip in fold.first_clips:
        for is_target, outcome in fold.score_claims(gallery, clip.speaker, 1, load_samples(clip)):
            trial_class = "Targets" if is_target else "Impostors"
            yield (
                f"{trial_class} accepted, {SHORT_ENROLLMENT_SECONDS} s enrollment",
                was_ever(outcome, "accept"),
            )


def measure_eer(fold: Fold, gallery: SpeakerGallery) -> Iterator[Sample]:
    if fold.condition.directory.name in AUDIOBOOK_CONDITIONS:
        for clip in find_clips(fold.condition.directory / "test3"):
            if clip.speaker in fold.names:
                for is_target, outcome in fold.score_claims(gallery, clip.speaker, 1, load_samples(clip)):
                    yield "EER on 3 s, 1 enrolled", (outcome.verdict.score, is_target)


def measure_commands(fold: Fold, gallery: SpeakerGallery) -> Iterator[Sample]:
    for clip in fold.clips:
        site_gallery = gallery.replace_site(fold.get_models(fold.draw_other_names(clip.speaker, 2)))
        command = load_samples(clip)[: COMMAND_SECONDS * fold.condition.sample_rate]
        (outcome,) = fold.score_samples(site_gallery, [clip.speaker], command)
        yield f"Targets accepted from a {COMMAND_SECONDS} s command", outcome.verdict.decision == "accept"


def measure_stranger_commands(fold: Fold, _gallery: SpeakerGallery) -> Iterator[Sample]:
    for clip in fold.clips:
        command = load_samples(clip)[: round(STRANGER_COMMAND_SECONDS * fold.condition.sample_rate)]
        other_names = fold.draw_other_names(clip.speaker, 4 * HOUSEHOLD_SIZE)
        for names in batched(other_names, HOUSEHOLD_SIZE, strict=False):
            (outcome,) = fold.score_samples(fold.build_gallery(names), [None], command)
            yield f"Impostors' commands given a name among {HOUSEHOLD_SIZE}", was_ever(outcome, "accept")


def measure_retries(fold: Fold, gallery: SpeakerGallery) -> Iterator[Sample]:
    """Each turn is cut at random from the impostor's clips, and each pause outlasts `lapse_seconds`."""
    sample_rate = fold.condition.sample_rate
    turn_length = TURN_SECONDS * sample_rate
    for clip in fold.first_clips[:RETRYING_SPEAKER_COUNT]:
        speech = load_samples(*fold.condition.clips[clip.speaker])
        turns = np.zeros((TURN_COUNT, (TURN_SECONDS + PAUSE_SECONDS) * sample_rate), np.float32)
        for turn, start in zip(
            turns, fold.rng.integers(len(speech) - turn_length, size=TURN_COUNT), strict=True
        ):
            turn[:turn_length] = speech[start : start + turn_length]
        for is_target, outcome in fold.score_claims(gallery, clip.speaker, 3, turns.ravel()):
            if not is_target:
                yield "Impostors accepted in 12 minutes of 4 s turns", was_ever(outcome, "accept")


def measure_speaker_changes(fold: Fold, gallery: SpeakerGallery) -> Iterator[Sample]:
    for clip in fold.first_clips:
        site_gallery = gallery.replace_site(fold.get_models(fold.draw_other_names(clip.speaker, 2)))
        other_clips = [other for other in fold.clips if other.speaker != clip.speaker]
        other_clip = other_clips[fold.rng.integers(len(other_clips))]
        (outcome,) = fold.score_samples(site_gallery, [clip.speaker], load_samples(clip, other_clip))
        if [change.decision for change in outcome.changes if change.audio_seconds <= CLIP_SECONDS][-1:] == [
            "accept"
        ]:
            delays = (change.audio_seconds - CLIP_SECONDS for change in outcome.changes)
            delay = next((delay for delay in delays if delay > 0), CLIP_SECONDS)
            yield "Seconds to withdraw an accept from another voice", delay
            yield "Accepts withdrawn within 6 s", delay <= 6
        for first, second in islice(pairwise(fold.condition.clips[clip.speaker]), 1):
            if first.path.stem.split("-")[0] == second.path.stem.split("-")[0]:
                (outcome,) = fold.score_samples(site_gallery, [clip.speaker], load_samples(first, second))
                if was_ever(outcome, "accept"):
                    is_dropped = outcome.changes[-1].audio_seconds > outcome.get_first_seconds("accept")
                    yield "Accepted targets dropped during 24 s", is_dropped


def measure_identification(fold: Fold, _gallery: SpeakerGallery) -> Iterator[Sample]:
    for clip in fold.clips:
        samples, other_names = load_samples(clip), fold.draw_other_names(clip.speaker, 20)
        for count in (3, 20):
            gallery = fold.build_gallery([clip.speaker, *other_names[: count - 1]])
            (outcome,) = fold.score_samples(gallery, [None], samples)
            named_speakers = [change.speaker for change in outcome.changes if change.decision == "accept"]
            yield f"Targets identified among {count}", clip.speaker in named_speakers
            (outcome,) = fold.score_samples(fold.build_gallery(other_names[:count]), [None], samples)
            yield f"Impostors given a name among {count}", was_ever(outcome, "accept")


def measure_watchlists(fold: Fold, _gallery: SpeakerGallery) -> Iterator[Sample]:
    """Each clip is three calls: an honest one, and two that claim to be someone else."""
    for clip in fold.clips:
        false_claim, *other_names = fold.draw_other_names(clip.speaker, WATCHLIST_SIZE + 1)
        for row, (claim, *listed_names) in (
            ("Honest calls alerted", [clip.speaker, *other_names]),
            ("Listed impostors caught", [false_claim, clip.speaker, *other_names[1:]]),
            ("Unlisted impostors alerted", [false_claim, *other_names]),
        ):
            cache = build_watchlist_cache(fold.condition, claim, listed_names)
            context = ScoringContext(
                fold.condition.bundle,
                fold.gmm_calibration,
                cache.gallery,
                cache=cache,
                scope=SearchScope(watchlist="listed"),
            )
            (audio,) = load_clips([clip])
            (verdict,) = score_stream(context, Stream(AudioBuffer(audio.format)), [claim], [audio.data])
            yield f"{row}, {WATCHLIST_SIZE} listed", bool(verdict.alerts)


def build_watchlist_cache(condition: Condition, claim: str, listed_names: list[str]) -> SpeakerCache:
    def load_model(name: str) -> Future[SpeakerModel]:
        (future := Future()).set_result(condition.models[name])
        return future

    names, index = [claim, *listed_names], SpeakerIndex(condition.bundle)
    embeddings = decode_search_data(
        [encode_search_data(condition.bundle, condition.models[name]) for name in names]
    )
    index.add_speakers(names, [(), *[("listed",)] * len(listed_names)], embeddings)
    return SpeakerCache(condition.bundle, index, load_model)


MEASURES = {
    f"claims-{count}": lambda fold, gallery, count=count: measure_claims(fold, count, gallery)
    for count in ENROLLED_COUNTS
} | {
    "unrelated-site": measure_unrelated_site,
    "short-enrollments": measure_short_enrollments,
    "eer": measure_eer,
    "commands": measure_commands,
    "stranger-commands": measure_stranger_commands,
    "retries": measure_retries,
    "speaker-changes": measure_speaker_changes,
    "identification": measure_identification,
    "watchlists": measure_watchlists,
}


def compute_figure(row: str, values: Sequence[object]) -> float:
    """A median for seconds, and otherwise a percentage."""
    if row.startswith("EER"):
        scores, is_target = np.transpose(values)
        return 100 * DetCurve(scores, is_target.astype(bool)).compute_eer()
    return float(np.median(values) if row.startswith("Seconds") else 100 * np.mean(values))


def create_folds(conditions: Sequence[Condition]) -> list[list[Fold]]:
    """Returns each half's folds."""
    halves = [[Fold(condition, half) for condition in conditions] for half in (0, 1)]
    for fold in (fold for folds in halves for fold in folds):
        fold.unrelated_models = {
            name: model
            for other in conditions
            for name, model in other.models.items()
            if name not in fold.condition.models
        }
    return halves


def fit_held_out(trials: Sequence[Sequence[CalibrationTrials]], blank: Calibration) -> Iterator[Calibration]:
    """trials: by half and condition. Yields each one's calibration, in that order."""
    for other_half in reversed(trials):
        for index in range(len(other_half)):
            other_conditions = [*other_half[:index], *other_half[index + 1 :]]
            yield fit_calibration(other_conditions, blank, is_neural=blank is UNCALIBRATED_NEURAL)


def record_halves(halves: Sequence[Sequence[Fold]]) -> list[list[CalibrationTrials]]:
    return [[fold.record_trials() for fold in output.report_progress(half, "Calibrating")] for half in halves]


def print_measure(name: str, folds: Sequence[Fold]) -> None:
    table: dict[str, dict[str, list[object]]] = defaultdict(lambda: defaultdict(list))
    for fold in output.report_progress(folds, f"Measuring {name}"):
        for row, value in MEASURES[name](fold, fold.build_gallery(fold.names)):
            table[row][fold.condition.directory.name].append(value)
    condition_names = dict.fromkeys(fold.condition.directory.name for fold in folds)
    for row, values in sorted(table.items()):
        figures = {name: compute_figure(row, values[name]) for name in values}
        cells = (f"{figures[name]:.1f}" if name in figures else "" for name in condition_names)
        print(f"| {row} |", " | ".join(cells), f"| {np.mean(list(figures.values())):.2f} |", flush=True)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--neural", metavar="MODEL.onnx", default="")
@click.option("--only", multiple=True, type=click.Choice(MEASURES), help="Take just these measures.")
@click.option("--speakers", type=click.IntRange(4), help="Use at most this many in each condition.")
@click.option("--clips", type=click.IntRange(1), help="Use at most this many 12 s clips of each speaker.")
def main(
    directory: Path, neural: str, only: tuple[str, ...], speakers: int | None, clips: int | None
) -> None:
    bundle, extractor = load_bundle(), load_embedding_extractor(neural, output.report_progress)
    directories = sorted(path.parent for path in directory.glob("*/enroll"))
    conditions = [
        Condition(path, bundle, extractor, speakers, clips)
        for path in output.report_progress(directories, "Enrolling")
    ]
    halves = create_folds(conditions)
    folds = [fold for half in halves for fold in half]
    for fold, calibration in zip(folds, fit_held_out(record_halves(halves), UNCALIBRATED), strict=True):
        fold.gmm_calibration, fold.neural_calibration = calibration, UNCALIBRATED_NEURAL
    if extractor:
        for fold, calibration in zip(
            folds, fit_held_out(record_halves(halves), UNCALIBRATED_NEURAL), strict=True
        ):
            fold.neural_calibration = calibration

    print("| |", " | ".join(path.name for path in directories), "| mean |")
    print("| --- " * (len(directories) + 2) + "|")
    for name in only or MEASURES:
        print_measure(name, folds)


if __name__ == "__main__":
    main()
