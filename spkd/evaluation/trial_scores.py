"""Scores a trial list through the daemon's pipeline."""

from typing import NamedTuple

import numpy as np

from spkd.evaluation.galleries import iter_trial_groups
from spkd.evaluation.runner import score_file
from spkd.evaluation.trial_list import TrialList
from spkd.models.bundle import ModelBundle
from spkd.models.embedding import EmbeddingExtractor
from spkd.models.loading import load_calibration
from spkd.scoring.context import ScoringContext
from spkd.scoring.embedding_scores import EmbeddingScorer
from spkd.settings import DecisionConfig
from spkd.utils.arrays import FloatArray
from spkd.utils.progress import ProgressReporter, report_no_progress


class TrialScores(NamedTuple):
    """The arrays have one value per trial. Systems that score only whole clips have no decision times."""

    scores: FloatArray  # at the end of the clip
    scored_frame_count: int
    speech_frame_count: int
    accept_seconds: FloatArray | None = None  # the audio time of the first accept, or NaN if there is none
    reject_seconds: FloatArray | None = None


def score_trials(
    bundle: ModelBundle,
    trials: TrialList,
    config: DecisionConfig,
    extractor: EmbeddingExtractor | None = None,
    report_progress: ProgressReporter = report_no_progress,
) -> TrialScores:
    """With an `extractor`, the scores and decisions are those of the neural check."""
    calibration = load_calibration(bundle.model_id)
    neural_calibration = load_calibration(extractor.model_id) if extractor else None
    scores, accept_seconds, reject_seconds = np.empty((3, len(trials.test_indices)))
    scored_frame_count = speech_frame_count = 0
    for group in iter_trial_groups(bundle, trials, extractor, report_progress):
        embedding_scorer = None
        if extractor and neural_calibration:
            embedding_scorer = EmbeddingScorer(extractor, neural_calibration, group.embeddings.__getitem__)
        context = ScoringContext(bundle, calibration, group.gallery, config, embedding_scorer)
        result = score_file(context, group.claims, group.test_path)
        for trial_index, outcome in zip(group.trial_indices, result.outcomes, strict=True):
            scores[trial_index] = outcome.verdict.score
            accept_seconds[trial_index] = outcome.get_first_seconds("accept")
            reject_seconds[trial_index] = outcome.get_first_seconds("reject")
        scored_frame_count += int(result.blocks["scored_frame_count"][0].sum())
        speech_frame_count += result.speech_frame_count
    return TrialScores(scores, scored_frame_count, speech_frame_count, accept_seconds, reject_seconds)
