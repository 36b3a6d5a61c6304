from pathlib import Path

import click

from spkd.commands import options, output
from spkd.errors import SpkdError
from spkd.evaluation.galleries import build_gallery
from spkd.evaluation.trial_set import TrialSet
from spkd.features.mfcc import BANDS
from spkd.models.calibration import UNCALIBRATED
from spkd.models.embedding import load_embedding_extractor
from spkd.models.loading import get_calibration_path, load_bundle, load_calibration, save_calibration
from spkd.scoring.context import ScoringContext
from spkd.scoring.embedding_scores import UNCALIBRATED_NEURAL
from spkd.training.calibration import fit_calibration, validate_trial_counts
from spkd.training.calibration_trials import load_clips, record_trials


@click.command()
@click.option(
    "--enroll", type=options.DIRECTORY, multiple=True, required=True, help="Holds SPEAKER.* or SPEAKER/*."
)
@click.option("--test", type=options.DIRECTORY, multiple=True, required=True, help="Holds SPEAKER/*.")
@options.false_accept_rate
@options.neural
@click.option("--output", "file", type=options.NEW_FILE, help="Write the calibration here; install nothing.")
def calibrate(
    enroll: tuple[Path, ...],
    test: tuple[Path, ...],
    false_accept_rate: float,
    neural: str | bool,
    file: Path | None,
) -> None:
    """Fit scores and thresholds to your own trials, and install them.

    Test clips should last about 12 s and come from other days than the enrollments. Repeat --enroll and
    --test for each condition. With --neural, it is the neural model that is calibrated.
    """
    if len(enroll) != len(test):
        raise click.UsageError("Give one --test for each --enroll.")
    trial_sets = [TrialSet(*directories) for directories in zip(enroll, test, strict=True)]
    clip_speakers = [(trials.enrollments, [clip.speaker for clip in trials.clips]) for trials in trial_sets]
    validate_trial_counts(clip_speakers, false_accept_rate)
    bundle, conditions = load_bundle(), []
    extractor = load_embedding_extractor(neural, output.report_progress)
    gmm_calibration = load_calibration(bundle.model_id) if extractor else UNCALIBRATED
    for trials in trial_sets:
        scorer = trials.create_embedding_scorer(extractor, bundle, UNCALIBRATED_NEURAL) if extractor else None
        gallery = build_gallery(bundle, trials.enrollments, output.report_progress)
        context = ScoringContext(bundle, gmm_calibration, gallery, embedding_scorer=scorer)
        clips = load_clips(output.report_progress(trials.clips, "Scoring"))
        conditions.append(record_trials(context, clips))

    model_id = extractor.model_id if extractor else bundle.model_id
    try:
        current_calibration = load_calibration(model_id)
    except SpkdError:
        current_calibration = UNCALIBRATED_NEURAL if extractor else UNCALIBRATED
    calibration = fit_calibration(conditions, current_calibration, is_neural=extractor is not None)
    save_calibration(calibration, path := file or get_calibration_path(model_id))
    thresholds = calibration.thresholds
    click.echo(
        f"Calibrated model {model_id}: at a false-accept rate of {false_accept_rate:g}, accept from "
        f"{thresholds.get_accept_threshold(false_accept_rate):+.2f} and reject from "
        f"{thresholds.reject_score:+.2f}. Rates down to {thresholds.false_accept_rates[-1]:g} were measured."
    )
    for band in BANDS:
        if not calibration.covers_band(band):
            click.echo(f"Too few trials were in the {band.name} band, so such audio will stay undecided.")
    click.echo(f"Wrote {path}")
    if not file:
        click.echo("Restart the daemon to use it. Delete the file to undo it.")
