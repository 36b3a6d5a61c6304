import math
from pathlib import Path
from typing import Literal

import click
from msgspec.structs import asdict

from spkd.ablations.plp_model import train_plp_bundle
from spkd.ablations.scoring import score_system
from spkd.ablations.system import System
from spkd.commands import options, output
from spkd.evaluation.metrics import DetCurve
from spkd.evaluation.report import Estimate, build_report, plot_det_curve, write_scores
from spkd.evaluation.trial_list import TrialList, read_trial_list
from spkd.evaluation.trial_scores import score_trials
from spkd.evaluation.trial_set import TrialSet
from spkd.models.embedding import load_embedding_extractor
from spkd.models.loading import load_bundle
from spkd.scoring.frame_gate import SIGNIFICANCE_LEVEL
from spkd.settings import DecisionConfig

PROBABILITY = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command("eval")
@click.option(
    "--enroll", "enrollment_directory", type=options.DIRECTORY, help="Holds SPEAKER.* or SPEAKER/*."
)
@click.option("--test", "test_directory", type=options.DIRECTORY, help="Holds SPEAKER/*.")
@click.option("--trials", "trials_path", type=options.FILE, help="A VoxCeleb or Kaldi trial list.")
@click.option(
    "--audio", "audio_directory", type=options.DIRECTORY, help="Holds the files that --trials names."
)
@click.option("--scores", "scores_path", type=options.NEW_FILE, help="Write every trial here, tab-separated.")
@click.option(
    "--det", "det_path", type=options.NEW_IMAGE, help="Plot the DET curve: .png, .jpg, .svg or .pdf."
)
@click.option(
    "--target-prior", type=PROBABILITY, default=0.01, show_default=True, help="Of the normalized minimum DCF."
)
@options.false_accept_rate
@options.neural
@options.as_json
@click.option("--frames", help="Papers: all, fixed:N, vfr:X, lbg:N, middle[:X] or edges[:X].")
@click.option("--features", type=click.Choice(("mfcc", "plp")), help="Papers: plp needs --train.")
@click.option(
    "--train", "training_directory", type=options.DIRECTORY, help="Papers: speech for the Mel-PLP UBM."
)
@click.option("--no-tnorm", is_flag=True, help="Papers: disable T-norm.")
@click.option("--no-gate", is_flag=True, help="Papers: disable the P-value gate.")
@click.option("--alpha", type=PROBABILITY, help="Papers: the gate's significance level.")
def evaluate(
    enrollment_directory: Path | None,
    test_directory: Path | None,
    trials_path: Path | None,
    audio_directory: Path | None,
    scores_path: Path | None,
    det_path: Path | None,
    target_prior: float,
    false_accept_rate: float,
    neural: str | bool,
    as_json: bool,
    frames: str | None,
    features: Literal["mfcc", "plp"] | None,
    training_directory: Path | None,
    no_tnorm: bool,
    no_gate: bool,
    alpha: float | None,
) -> None:
    """Measure error rates through the daemon's own pipeline.

    With --enroll and --test, every test clip is scored against every enrolled speaker. With --trials and
    --audio, the listed trials are scored.

    An option marked "Papers" selects one of the papers' systems instead, which scores only whole clips.
    """
    if math.isnan(target_prior):
        raise click.UsageError("--target-prior is nan; expected a probability between 0 and 1.")
    system = None
    if frames or features or no_tnorm or no_gate or alpha:
        if neural:
            raise click.UsageError("--neural does not apply to the papers' systems.")
        if features == "plp" and not training_directory:
            raise click.UsageError("--features plp needs --train DIRECTORY, with speech from other speakers.")
        system = System(
            frames=frames or System.frames,
            use_tnorm=not no_tnorm,
            significance_level=None if no_gate else alpha or SIGNIFICANCE_LEVEL,
        )

    trials = _load_trials(enrollment_directory, test_directory, trials_path, audio_directory)
    bundle = load_bundle()
    if features == "plp" and training_directory:
        bundle = train_plp_bundle(bundle.front_end, training_directory, output.report_progress)
    if system:
        results = score_system(bundle, trials, system, output.report_progress)
    else:
        extractor = load_embedding_extractor(neural, output.report_progress)
        config = DecisionConfig(false_accept_rate=false_accept_rate)
        results = score_trials(bundle, trials, config, extractor, output.report_progress)

    if scores_path:
        write_scores(trials, results, scores_path)
    if det_path:
        plot_det_curve(DetCurve(results.scores, trials.is_target), det_path)
    report = build_report(trials, results, target_prior)
    if as_json:
        output.print_json(report)
    else:
        rows = (_format_row(name, value) for name, value in asdict(report).items() if value is not None)
        output.print_table(("metric", "value", "95% interval"), rows)


def _load_trials(
    enrollment_directory: Path | None,
    test_directory: Path | None,
    trials_path: Path | None,
    audio_directory: Path | None,
) -> TrialList:
    if enrollment_directory and test_directory and not (trials_path or audio_directory):
        return TrialSet(enrollment_directory, test_directory).build_trial_list()
    if trials_path and audio_directory and not (enrollment_directory or test_directory):
        return read_trial_list(trials_path, audio_directory, output.report_progress)
    raise click.UsageError("Give either --enroll and --test, or --trials and --audio.")


def _format_row(field_name: str, value: Estimate | float) -> tuple[str, str, str]:
    label = field_name.replace("_", " ").replace("eer", "EER").replace("dcf", "DCF")
    if not isinstance(value, Estimate):
        return label, str(value), ""
    format_spec = ".4f" if "dcf" in field_name else ".2%"
    return label, f"{value.value:{format_spec}}", f"{value.low:{format_spec}} to {value.high:{format_spec}}"
