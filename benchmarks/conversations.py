"""Measures who spoke when, on real two-party calls and on simulated meetings.

    python benchmarks/conversations.py SPEECH_DIRECTORY [--neural MODEL.onnx] [--mode live]

SPEECH_DIRECTORY holds dev/ and dev-calls/. Every figure is a percentage of the time in which exactly one
person speaks, without a collar. `right`, `wrong` and `no name` divide the enrolled people's speech.
Unenrolled people's speech is counted apart: `unenrolled named` is the part that got an enrolled name.
DER also counts overlapping speech and false alarms, and maps the labels to speakers one to one.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.signal import fftconvolve

from spkd.audio.files import AudioSource, load_waveform
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.diarization.identification import identify_source
from spkd.evaluation.runner import score_clip
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_bundle, load_calibration
from spkd.scoring.context import ScoringContext
from spkd.storage.enroll import enroll_speaker
from spkd.storage.model_cache import create_embedding_scorer, load_speaker_models
from spkd.storage.speaker_store import SpeakerStore
from spkd.utils.arrays import BoolArray, FloatArray
from spkd.utils.progress import report_no_progress

SCORING_STEP_SECONDS = 0.01
MEETING_SECONDS, MEETING_SPEAKER_COUNT, MEETING_ENROLLED_COUNT = 120, 5, 3
TURN_RANGE_SECONDS = (1.0, 6.0)
GAP_GAMMA_SHAPE, MEAN_GAP_SECONDS = 2.0, 0.35
SNR_RANGE_DB, LEVEL_RANGE_DB = (15, 25), (-3, 3)
SILENCE_BELOW_RMS_DB = 20
"""A turn starts and ends on a 10 ms frame that is at most this far below the speaker's RMS level."""


class Segment(NamedTuple):
    start_seconds: float
    end_seconds: float
    label: str


class Conversation(NamedTuple):
    name: str
    waveform: FloatArray  # (samples,) mono float32
    sample_rate: int
    reference: list[Segment]
    enrollment_paths: dict[str, Path]  # by enrolled speaker

    @property
    def duration_seconds(self) -> float:
        return len(self.waveform) / self.sample_rate

    def open_source(self) -> AudioSource:
        return AudioSource(AudioFormat(self.sample_rate, "f32le"), iter([self.waveform.tobytes()]))


def load_calls(speech_directory: Path) -> Iterator[Conversation]:
    """The real calls, mixed to mono, with both parties enrolled."""
    directory = speech_directory / "dev-calls"
    for path in sorted(directory.glob("conversations/*.opus")):
        rows = [line.split() for line in path.with_suffix(".rttm").read_text().splitlines()]
        yield Conversation(
            name=path.stem,
            waveform=load_waveform(path),
            sample_rate=WIDEBAND_SAMPLE_RATE,
            reference=[Segment(float(row[3]), float(row[3]) + float(row[4]), row[7]) for row in rows],
            enrollment_paths={name: directory / f"enroll/{name}.opus" for name in path.stem.split("-")},
        )


def generate_meeting(
    speech_directory: Path,
    seed: int,
    speaker_count: int = MEETING_SPEAKER_COUNT,
    max_seconds: float = MEETING_SECONDS,
) -> Conversation:
    """Each person reads from one session, at one position of a room. Enrollments are clean, from another."""
    directory, rng = speech_directory / "dev", np.random.default_rng(seed)
    names = rng.choice(sorted(path.name for path in directory.glob("cross/*")), speaker_count, replace=False)
    positions = rng.permutation(sorted(rng.choice(sorted(directory.glob("rooms/*"))).iterdir()))
    responses = {str(name): load_waveform(path) for name, path in zip(names, positions, strict=False)}
    gains = {name: 10 ** (rng.uniform(*LEVEL_RANGE_DB) / 20) for name in responses}
    turns = {name: _cut_turns(_load_session(directory / "cross" / name, rng), rng) for name in responses}

    mixture = np.zeros(round((max_seconds + 2 * TURN_RANGE_SECONDS[1]) * WIDEBAND_SAMPLE_RATE), np.float32)
    reference, start_seconds, previous_name = [], 0.5, None
    while start_seconds < max_seconds and (
        candidates := [name for name in turns if turns[name] and (name != previous_name or len(turns) == 1)]
    ):
        previous_name = name = str(rng.choice(candidates))
        turn = turns[name].pop(0)
        response = responses[name][np.abs(responses[name]).argmax() :]  # without the propagation delay
        reverberant = fftconvolve(turn, response * gains[name] / np.linalg.norm(response))
        start = round(start_seconds * WIDEBAND_SAMPLE_RATE)
        mixture[start : start + len(reverberant)] += reverberant
        reference.append(Segment(start_seconds, start_seconds + len(turn) / WIDEBAND_SAMPLE_RATE, name))
        gap_seconds = rng.gamma(GAP_GAMMA_SHAPE, MEAN_GAP_SECONDS / GAP_GAMMA_SHAPE)
        start_seconds = round(reference[-1].end_seconds + gap_seconds, 2)

    mixture = mixture[: round((reference[-1].end_seconds + 0.5) * WIDEBAND_SAMPLE_RATE)]
    noise = np.resize(load_waveform(rng.choice(sorted(directory.glob("noise/steady/*")))), len(mixture))
    mixture += noise * (mixture.std() / noise.std() * 10 ** (-rng.uniform(*SNR_RANGE_DB) / 20))
    return Conversation(
        name=f"meeting-{seed}",
        waveform=mixture / (1.2 * np.abs(mixture).max()),
        sample_rate=WIDEBAND_SAMPLE_RATE,
        reference=reference,
        enrollment_paths={
            name: directory / f"enroll/{name}.opus" for name in list(responses)[:MEETING_ENROLLED_COUNT]
        },
    )


def _load_session(speaker_directory: Path, rng: np.random.Generator) -> FloatArray:
    """Returns (samples,) at unit RMS: the clips, named SESSION-N, of one random session."""
    session = rng.choice(sorted({path.stem.split("-")[0] for path in speaker_directory.iterdir()}))
    waveform = np.concatenate(
        [load_waveform(path) for path in sorted(speaker_directory.glob(f"{session}-*"))]
    )
    return waveform / waveform.std()


def _cut_turns(waveform: FloatArray, rng: np.random.Generator) -> list[FloatArray]:
    """waveform: (samples,) at unit RMS. A turn keeps its inner pauses."""
    frame_length = round(SCORING_STEP_SECONDS * WIDEBAND_SAMPLE_RATE)
    frames = waveform[: len(waveform) // frame_length * frame_length].reshape(-1, frame_length)
    active_indices = np.flatnonzero(frames.std(axis=1) > 10 ** (-SILENCE_BELOW_RMS_DB / 20))
    turns = []
    while len(active_indices):
        frame_count = rng.uniform(*TURN_RANGE_SECONDS) / SCORING_STEP_SECONDS
        indices, active_indices = np.split(
            active_indices, [np.searchsorted(active_indices, active_indices[0] + frame_count)]
        )
        if (indices[-1] - indices[0]) * SCORING_STEP_SECONDS >= TURN_RANGE_SECONDS[0]:
            turns.append(frames[indices[0] : indices[-1] + 1].ravel())
    return turns


class ContextFactory:
    """Builds each conversation's gallery. The store caches speaker models and embeddings."""

    def __init__(self, store_path: Path, neural_model_path: Path | None = None) -> None:
        self._store_path, self._bundle = store_path, load_bundle()
        neural = str(neural_model_path) if neural_model_path else False
        self._scorer = create_embedding_scorer(neural, self._bundle, store_path, report_no_progress)

    def create_context(self, conversation: Conversation) -> ScoringContext:
        with SpeakerStore(self._store_path) as store:
            for name, path in conversation.enrollment_paths.items():
                if store.get_speaker(name) is None:
                    enroll_speaker(store, self._bundle, name, [load_waveform(path)], "refuse", force=True)
            models, _ = load_speaker_models(store, self._bundle, conversation.enrollment_paths)
        return ScoringContext(
            bundle=self._bundle,
            calibration=load_calibration(self._bundle.model_id),
            gallery=SpeakerGallery(self._bundle, models),
            embedding_scorer=self._scorer,
        )


def label_file(context: ScoringContext, conversation: Conversation) -> list[Segment]:
    """The turns that `identify` gives."""
    verdict = identify_source(context, conversation.open_source())
    return [Segment(turn.start, turn.end, turn.label) for turn in verdict.turns if turn.label]


def label_live(
    context: ScoringContext, conversation: Conversation, claim: str | None = None
) -> list[Segment]:
    """The accepted speaker of the latest decision, at each instant."""
    (outcome,) = score_clip(context, [claim], *conversation.open_source()).outcomes
    end_times = [*(change.audio_seconds for change in outcome.changes[1:]), conversation.duration_seconds]
    return [
        Segment(change.audio_seconds, end_seconds, change.speaker)
        for change, end_seconds in zip(outcome.changes, end_times, strict=False)
        if change.decision == "accept"
    ]


def _rasterize_segments(segments: Iterable[Segment], labels: Sequence[str], end_seconds: float) -> BoolArray:
    """Returns (labels, steps): whether each label is active. Other labels are ignored."""
    is_active = np.zeros((len(labels), round(end_seconds / SCORING_STEP_SECONDS)), bool)
    for segment in segments:
        if segment.label in labels:
            start, end = (round(seconds / SCORING_STEP_SECONDS) for seconds in segment[:2])
            is_active[labels.index(segment.label), start:end] = True
    return is_active


def score_segments(
    reference: Sequence[Segment], hypothesis: Sequence[Segment], enrolled_names: Collection[str]
) -> Counter[str]:
    """Returns seconds by category, which add up over conversations. Hypothesis segments must not overlap."""
    end_seconds = max(segment.end_seconds for segment in (*reference, *hypothesis))
    speakers = sorted({*enrolled_names, *(segment.label for segment in reference)})
    is_enrolled = np.isin(speakers, list(enrolled_names))
    is_speaking = _rasterize_segments(reference, speakers, end_seconds)
    is_named = _rasterize_segments(hypothesis, speakers, end_seconds)
    is_alone = is_speaking & (is_speaking.sum(axis=0) == 1)
    has_name = is_named.any(axis=0)

    is_labelled = _rasterize_segments(hypothesis, sorted({each.label for each in hypothesis}), end_seconds)
    overlaps = is_speaking.astype(float) @ is_labelled.T
    matched_count = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    step_counts = {
        "enrolled": is_alone[is_enrolled].sum(),
        "right": (is_alone & is_named).sum(),
        "wrong": (is_alone & ~is_named & has_name)[is_enrolled].sum(),
        "no name": (is_alone & ~has_name)[is_enrolled].sum(),
        "unenrolled": is_alone[~is_enrolled].sum(),
        "unenrolled named": (is_alone & has_name)[~is_enrolled].sum(),
        "speech": is_speaking.sum(),
        "DER": np.maximum(is_speaking.sum(axis=0), is_labelled.sum(axis=0)).sum() - matched_count,
    }
    return Counter({category: count * SCORING_STEP_SECONDS for category, count in step_counts.items()})


def check_scoring(context: ScoringContext, conversation: Conversation) -> float:
    """Returns the largest difference, in seconds, between `score_segments` and pyannote.metrics."""
    from pyannote import core
    from pyannote.metrics.diarization import DiarizationErrorRate
    from pyannote.metrics.identification import IdentificationErrorRate

    segments, names = label_file(context, conversation), list(conversation.enrollment_paths)
    reference, hypothesis = (
        core.Annotation.from_records(
            (core.Segment(segment.start_seconds, segment.end_seconds), track, segment.label)
            for track, segment in enumerate(source)
        )
        for source in (conversation.reference, segments)
    )
    whole = core.Timeline([reference.get_timeline().extent() | hypothesis.get_timeline().extent()])
    single_speaker = reference.subset(names).get_timeline().support().extrude(reference.get_overlap())
    errors = DiarizationErrorRate()(reference, hypothesis, uem=whole, detailed=True)
    naming = IdentificationErrorRate()(reference, hypothesis.subset(names), uem=single_speaker, detailed=True)
    expected = {
        "DER": errors["confusion"] + errors["missed detection"] + errors["false alarm"],
        "speech": errors["total"],
        "right": naming["correct"],
        "wrong": naming["confusion"],
        "no name": naming["missed detection"],
    }
    actual = score_segments(conversation.reference, segments, names)
    return max(abs(actual[category] - seconds) for category, seconds in expected.items())


def score_conversation(context: ScoringContext, conversation: Conversation, mode: str) -> Counter[str]:
    """In mode `claimed`, each party is claimed in turn, and the other one counts as unenrolled."""
    reference, names = conversation.reference, conversation.enrollment_paths
    if mode == "claimed":
        scores = (
            score_segments(reference, label_live(context, conversation, name), [name]) for name in names
        )
        return sum(scores, Counter())
    label_conversation = label_file if mode == "file" else label_live
    return score_segments(reference, label_conversation(context, conversation), names)


def format_scores(seconds: Counter[str], mode: str) -> str:
    columns = {name: (name, "enrolled") for name in ("right", "wrong", "no name")}
    columns["unenrolled named"] = "unenrolled named", "unenrolled"
    if mode == "file":
        columns["DER"] = "DER", "speech"
    elif mode == "claimed":
        columns = {
            "claimed party under accept": columns["right"],
            "other party under accept": columns["unenrolled named"],
        }
    return "  ".join(
        f"{title} {100 * seconds[part] / seconds[total]:5.1f}"
        for title, (part, total) in columns.items()
        if seconds[total]
    )


@click.command(help=__doc__)
@click.argument("speech_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--neural", type=click.Path(exists=True, path_type=Path), help="Use this ONNX model.")
@click.option("--mode", "modes", type=click.Choice(["file", "live", "claimed"]), multiple=True)
@click.option("--meetings", "meeting_count", default=16, show_default=True)
@click.option("--first-seed", default=0, show_default=True, help="Settings were tuned on seeds from 100.")
@click.option("--store", "store_path", type=Path, help="Cache the enrollments in this file between runs.")
@click.option("--check-scoring", "checks_scoring", is_flag=True, help="Only compare with pyannote.metrics.")
def main(
    speech_directory: Path,
    neural: Path | None,
    modes: Sequence[str],
    meeting_count: int,
    first_seed: int,
    store_path: Path | None,
    checks_scoring: bool,
) -> None:
    seeds = range(first_seed, first_seed + meeting_count)
    corpora = {
        "calls": list(load_calls(speech_directory)),
        "meetings": [generate_meeting(speech_directory, seed) for seed in seeds],
    }
    with ExitStack() as stack:
        store_path = store_path or Path(stack.enter_context(TemporaryDirectory())) / "speakers.db"
        factory = ContextFactory(store_path, neural)
        if checks_scoring:
            differences = [
                check_scoring(factory.create_context(each), each) for each in chain(*corpora.values())
            ]
            click.echo(
                f"largest difference from pyannote.metrics in a conversation: {max(differences):.3f} s"
            )
            return
        for mode in modes or ("file", "live", "claimed"):
            for corpus, conversations in corpora.items():
                if conversations and (mode != "claimed" or corpus == "calls"):
                    scores = (
                        score_conversation(factory.create_context(each), each, mode) for each in conversations
                    )
                    click.echo(f"{mode:8}{corpus:9}{format_scores(sum(scores, Counter()), mode)}")


if __name__ == "__main__":
    main()
