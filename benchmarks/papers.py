"""Regenerates the tables of docs/papers.md, as Markdown on standard output, and its plot.

DEV_DIRECTORY holds enroll/SPEAKER.*, and 12 s clips in same/SPEAKER/ and cross/SPEAKER/.
TRAINING_DIRECTORY holds other speakers, for the Mel-PLP model.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure

from spkd.ablations.plp_model import train_plp_bundle
from spkd.ablations.scoring import score_waveform
from spkd.ablations.system import System
from spkd.audio.files import load_waveform
from spkd.audio.framing import HOP_SECONDS
from spkd.commands.output import report_progress
from spkd.evaluation.corpus import group_by_speaker
from spkd.evaluation.galleries import build_gallery
from spkd.evaluation.metrics import DetCurve, compute_bootstrap_interval
from spkd.evaluation.trial_scores import TrialScores
from spkd.models.bundle import ModelBundle
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import BUNDLED_MODEL_PATH, load_bundle
from spkd.scoring.frame_gate import SIGNIFICANCE_LEVEL
from spkd.utils.arrays import BoolArray, FloatArray, IntArray

FRAME_SELECTION_SWEEPS = {
    "Fixed rate": [f"fixed:{step}" for step in range(2, 8)],
    "Variable frame rate": [f"vfr:{threshold}" for threshold in (30, 50, 84, 100, 110, 119)],
    "LBG clustering": [f"lbg:{size}" for size in (64, 36, 18)],
    "DMFCC-SS, middle": [f"middle:{threshold}" for threshold in (0.3, 0.55, 0.9, 1.4, 2, 2.8, 3.4, 5)],
    "DMFCC-SS, first and last": [f"edges:{threshold}" for threshold in (0.9, 1.4, 2, 3.3, 6, 10.5, 20)],
}
COMPARED_SPEED_UPS = (3.0, 5.9)
"""The first paper compares its methods at 5.9. With its shorter hop, that is as many frames as 3 here."""

BASELINE_SYSTEM = System(frames="all", use_tnorm=False, significance_level=None)
TNORM_SYSTEM = replace(BASELINE_SYSTEM, use_tnorm=True)
DEFAULT_SYSTEM = System()
FIRST_PAPER_SWEEPS = {
    method: [replace(BASELINE_SYSTEM, frames=frames) for frames in sweep]
    for method, sweep in FRAME_SELECTION_SWEEPS.items()
}
SECOND_PAPER_SYSTEMS = {"Baseline": BASELINE_SYSTEM, "T-norm": TNORM_SYSTEM} | {
    f"T-norm, gate at {level:g}": replace(TNORM_SYSTEM, significance_level=level)
    for level in (0.5, 1e-2, SIGNIFICANCE_LEVEL, 1e-10)
}
DEFAULT_SYSTEM_VARIANTS = {
    "The defaults": DEFAULT_SYSTEM,
    **{
        f"`{frames}`": System(frames)
        for frames in ("all", "middle:0.9", "middle:1.4", "middle:2", "edges:1.4")
    },
    "No T-norm": System(use_tnorm=False),
    "No gate": System(significance_level=None),
    **{f"Gate at {level:g}": System(significance_level=level) for level in (1e-2, 1e-10)},
}

CLIP_SECONDS = 12
DEFAULT_PLOT_PATH = Path(__file__).parent.parent / "docs" / "papers.png"
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)

# Decoding costs more than scoring, and each clip serves several conditions.
load_cached_waveform = cache(load_waveform)


class Condition(NamedTuple):
    title: str
    subdirectory: str
    test_seconds: int


SHORT_CONDITIONS = [Condition("Same session, 3 s", "same", 3), Condition("Across sessions, 3 s", "cross", 3)]
LONG_CONDITIONS = [Condition("Across, 12 s", "cross", 12), Condition("Across, 48 s", "cross", 48)]


@dataclass(frozen=True)
class ConditionResult:
    """Every test against every enrolled speaker. A speaker's index is that in the gallery, or above it."""

    test_speakers: IntArray  # (tests, 1)
    claimed_speakers: IntArray  # (speakers,)
    test_results: Sequence[Mapping[System, TrialScores]]

    @property
    def is_target(self) -> BoolArray:
        return self.test_speakers == self.claimed_speakers

    def build_curve(self, system: System) -> DetCurve:
        return DetCurve(np.array([result[system].scores for result in self.test_results]), self.is_target)

    def compute_speed_up(self, system: System) -> float:
        speech_frame_count = sum(result[system].speech_frame_count for result in self.test_results)
        return speech_frame_count / sum(result[system].scored_frame_count for result in self.test_results)

    def format_errors(self, system: System) -> str:
        curve = self.build_curve(system)
        return f"{100 * curve.compute_eer():.2f} / {1000 * curve.compute_min_dcf():.1f}"

    def format_dcf_change(self, system: System, reference: System) -> str:
        """With a 95% interval from a paired bootstrap."""
        curve, reference_curve = self.build_curve(system), self.build_curve(reference)

        def compute_change(weights: FloatArray | None = None) -> float:
            return 1000 * (curve.compute_min_dcf(weights) - reference_curve.compute_min_dcf(weights))

        low, high = compute_bootstrap_interval(
            compute_change, self.is_target, self.test_speakers, self.claimed_speakers
        )
        return f"{compute_change():+.1f} ({low:+.1f} to {high:+.1f})"


type ResultsByCondition = Mapping[Condition, ConditionResult]


def score_condition(
    bundle: ModelBundle,
    gallery: SpeakerGallery,
    systems: Collection[System],
    dev_directory: Path,
    condition: Condition,
) -> ConditionResult:
    speaker_indices, test_speakers, test_results = dict(gallery.indices), [], []
    paths_by_speaker = group_by_speaker(dev_directory / condition.subdirectory)
    for speaker, paths in report_progress(paths_by_speaker.items(), condition.title):
        for waveform in resegment_clips(
            [load_cached_waveform(path) for path in paths], condition.test_seconds
        ):
            test_speakers.append(speaker_indices.setdefault(speaker, len(speaker_indices)))
            test_results.append(score_waveform(bundle, gallery, systems, waveform))
    return ConditionResult(
        test_speakers=np.array(test_speakers)[:, None],
        claimed_speakers=np.arange(len(gallery.names)),
        test_results=test_results,
    )


def resegment_clips(clips: Sequence[FloatArray], test_seconds: int) -> list[FloatArray]:
    """Splits or concatenates one speaker's clips. A remainder shorter than `test_seconds` is dropped."""
    if test_seconds < CLIP_SECONDS:
        return [segment for clip in clips for segment in np.array_split(clip, CLIP_SECONDS // test_seconds)]
    group_size = test_seconds // CLIP_SECONDS
    groups = batched(clips, group_size, strict=False)
    return [np.concatenate(group) for group in groups if len(group) == group_size]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        click.echo(f"| {' | '.join(row)} |")


def print_errors(
    title: str, systems: Mapping[str, System], results: ResultsByCondition, *, show_speed: bool = False
) -> None:
    """The speeds are those of the first condition."""
    first_result = next(iter(results.values()))
    rows = []
    for label, system in systems.items():
        speed_up = first_result.compute_speed_up(system)
        speed_cells = [f"{speed_up:.2f}", f"{1 / HOP_SECONDS / speed_up:.1f}"] if show_speed else []
        rows.append([label, *speed_cells, *(result.format_errors(system) for result in results.values())])
    speed_header = ["Speed-up", "Frames a second"] if show_speed else []
    header = ["System", *speed_header, *(condition.title for condition in results)]
    print_table(f"{title}: EER in % / minimum DCF x 1000", header, rows)


def print_dcf_changes(
    title: str, comparisons: Mapping[str, tuple[System, System]], results: ResultsByCondition
) -> None:
    rows = [
        [label, *(result.format_dcf_change(system, reference) for result in results.values())]
        for label, (system, reference) in comparisons.items()
    ]
    header = ["", *(condition.title for condition in results)]
    print_table(f"{title}: change in minimum DCF x 1000, with its 95% interval", header, rows)


def print_first_paper_tables(results: ResultsByCondition) -> None:
    def label_systems(systems: Iterable[tuple[str, System]]) -> dict[str, System]:
        labeled_systems = {f"{method} (`{system.frames}`)": system for method, system in systems}
        return {"All frames": BASELINE_SYSTEM} | labeled_systems

    first_result = next(iter(results.values()))
    for speed_up in COMPARED_SPEED_UPS:
        nearest_systems = {
            method: min(sweep, key=lambda system: abs(first_result.compute_speed_up(system) - speed_up))
            for method, sweep in FIRST_PAPER_SWEEPS.items()
        }
        title = f"First paper, at a speed-up near {speed_up:g}"
        print_errors(title, label_systems(nearest_systems.items()), results, show_speed=True)
        middle_system = nearest_systems["DMFCC-SS, middle"]
        comparisons = {
            "Middle, against all frames": (middle_system, BASELINE_SYSTEM),
            "Middle, against fixed rate": (middle_system, nearest_systems["Fixed rate"]),
            "First and last, against middle": (nearest_systems["DMFCC-SS, first and last"], middle_system),
        }
        print_dcf_changes(title, comparisons, results)
    all_systems = [(method, system) for method, sweep in FIRST_PAPER_SWEEPS.items() for system in sweep]
    print_errors("First paper, every setting", label_systems(all_systems), results, show_speed=True)


def print_second_paper_tables(feature_name: str, results: ResultsByCondition) -> None:
    title = f"Second paper, {feature_name}"
    print_errors(title, SECOND_PAPER_SYSTEMS, results)
    gated_system = replace(TNORM_SYSTEM, significance_level=SIGNIFICANCE_LEVEL)
    comparisons = {
        "T-norm, against the baseline": (TNORM_SYSTEM, BASELINE_SYSTEM),
        "The gate, against T-norm alone": (gated_system, TNORM_SYSTEM),
    }
    print_dcf_changes(title, comparisons, results)


def print_default_system_tables(results: ResultsByCondition) -> None:
    title = "The daemon's defaults"
    print_errors(title, DEFAULT_SYSTEM_VARIANTS, results, show_speed=True)
    comparisons = {
        f"`{frames}`, against the defaults": (System(frames), DEFAULT_SYSTEM)
        for frames in ("all", "middle:1.4")
    }
    print_dcf_changes(title, comparisons, results)


def plot_sweeps(results: ResultsByCondition, path: Path) -> None:
    figure = Figure((9, 6.2), dpi=80, layout="constrained")
    axes_grid = figure.subplots(2, len(results), sharex=True)
    metrics = (("EER (%)", 100, DetCurve.compute_eer), ("Minimum DCF x 1000", 1000, DetCurve.compute_min_dcf))
    for axes_row, (label, scale, compute_metric) in zip(axes_grid, metrics, strict=True):
        axes_row[0].set_ylabel(label)
        for axes, result in zip(axes_row, results.values(), strict=True):
            baseline_error = scale * compute_metric(result.build_curve(BASELINE_SYSTEM))
            axes.axhline(baseline_error, color="black", ls=":", label="All frames")
            for (method, sweep), marker in zip(FIRST_PAPER_SWEEPS.items(), "sv^oD", strict=True):
                speed_ups = [result.compute_speed_up(system) for system in sweep]
                errors = [scale * compute_metric(result.build_curve(system)) for system in sweep]
                axes.plot(speed_ups, errors, marker=marker, ms=3.5, label=method)
            axes.grid(alpha=0.3)
    for (top_axes, bottom_axes), condition in zip(axes_grid.T, results, strict=True):
        top_axes.set_title(condition.title)
        bottom_axes.set_xlabel("Speed-up (speech frames / frames scored)")
    figure.legend(*axes_grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("dev_directory", type=DIRECTORY)
@click.argument("training_directory", type=DIRECTORY)
@click.option(
    "--plot", "plot_path", type=click.Path(dir_okay=False, path_type=Path), default=DEFAULT_PLOT_PATH
)
def main(dev_directory: Path, training_directory: Path, plot_path: Path) -> None:
    enrollments = group_by_speaker(dev_directory / "enroll")

    def score_conditions(
        bundle: ModelBundle, systems: set[System], short_only_systems: Iterable[System] = ()
    ) -> ResultsByCondition:
        gallery = build_gallery(bundle, enrollments, report_progress)
        systems_by_condition = dict.fromkeys(SHORT_CONDITIONS, systems.union(short_only_systems))
        systems_by_condition |= dict.fromkeys(LONG_CONDITIONS, systems)
        return {
            condition: score_condition(bundle, gallery, condition_systems, dev_directory, condition)
            for condition, condition_systems in systems_by_condition.items()
        }

    bundle = load_bundle(BUNDLED_MODEL_PATH)
    results = score_conditions(
        bundle,
        systems={*SECOND_PAPER_SYSTEMS.values(), *DEFAULT_SYSTEM_VARIANTS.values()},
        short_only_systems=[system for sweep in FIRST_PAPER_SWEEPS.values() for system in sweep],
    )
    test_counts = (f"{len(result.test_results)} ({condition.title})" for condition, result in results.items())
    click.echo(f"Model {bundle.model_id}; {len(enrollments)} speakers; clips: {', '.join(test_counts)}")

    short_results = {condition: results[condition] for condition in SHORT_CONDITIONS}
    print_first_paper_tables(short_results)
    plot_sweeps(short_results, plot_path)
    plp_bundle = train_plp_bundle(bundle.front_end, training_directory, report_progress)
    print_second_paper_tables("Mel-PLP", score_conditions(plp_bundle, set(SECOND_PAPER_SYSTEMS.values())))
    print_second_paper_tables("MFCC", results)
    print_default_system_tables(results)


if __name__ == "__main__":
    main()
