"""Scores whole clips under any number of the papers' systems at once."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from spkd.ablations.clustering import train_lbg_codebook
from spkd.ablations.decimation import select_segment_frames, select_variable_rate_frames
from spkd.ablations.system import FrameSelection, System
from spkd.audio.files import load_waveform
from spkd.evaluation.galleries import iter_trial_groups
from spkd.evaluation.trial_list import TrialList
from spkd.evaluation.trial_scores import TrialScores
from spkd.features.frontend import FrameFeatures
from spkd.features.mfcc import WIDEBAND
from spkd.models.bundle import BandModel, ModelBundle
from spkd.models.cohort import TNormCohort
from spkd.models.gallery import SpeakerGallery
from spkd.models.linear_scoring import score_all_models
from spkd.scoring import frame_gate
from spkd.scoring.band_selection import select_bands
from spkd.scoring.tnorm import TNorm
from spkd.utils.arrays import FloatArray, IntArray
from spkd.utils.progress import ProgressReporter, report_no_progress


class FrameLlrs(NamedTuple):
    speakers: FloatArray  # (frames, speakers)
    embeddings: FloatArray  # (frames, embedding size), which give the cohort's LLRs


def score_system(
    bundle: ModelBundle,
    trials: TrialList,
    system: System,
    report_progress: ProgressReporter = report_no_progress,
) -> TrialScores:
    scores = np.empty(len(trials.test_indices))
    scored_frame_count = speech_frame_count = 0
    for group in iter_trial_groups(bundle, trials, report_progress=report_progress):
        result = score_waveform(bundle, group.gallery, [system], load_waveform(group.test_path))[system]
        scores[group.trial_indices] = result.scores[[group.gallery.indices[claim] for claim in group.claims]]
        scored_frame_count += result.scored_frame_count
        speech_frame_count += result.speech_frame_count
    return TrialScores(scores, scored_frame_count, speech_frame_count)


def score_waveform(
    bundle: ModelBundle, gallery: SpeakerGallery, systems: Collection[System], samples: FloatArray
) -> dict[System, TrialScores]:
    """samples: (samples,) at 16 kHz. Returns a score for each speaker in `gallery`: 0 without speech."""
    clip = bundle.front_end.extract_waveform_features(samples)
    selections = {system.frame_selection for system in systems}
    scores = {system: np.zeros(len(gallery.names)) for system in systems}
    scored_frame_counts: dict[FrameSelection, int] = {}
    for band_index, speaker_indices in _iter_speakers_by_band(bundle, gallery, clip):
        speaker_weights = gallery.weights[band_index][speaker_indices].transpose(1, 2, 0)
        scorer = _FrameScorer(clip, bundle.band_models[band_index], speaker_weights)
        llrs = {selection: scorer.score_selection(selection) for selection in selections}
        cohort = bundle.band_models[band_index].tnorm_cohort
        for system in systems:
            scores[system][speaker_indices] = compute_clip_scores(
                cohort, llrs[system.frame_selection], system
            )
        # A frame that is scored in both bands counts once.
        for selection in selections:
            scored_frame_counts.setdefault(selection, len(llrs[selection].embeddings))
    return {
        system: TrialScores(
            scores=scores[system],
            scored_frame_count=scored_frame_counts.get(system.frame_selection, 0),
            speech_frame_count=int(clip.is_speech.sum()),
        )
        for system in systems
    }


def compute_clip_scores(cohort: TNormCohort, llrs: FrameLlrs, system: System) -> FloatArray:
    """Returns (speakers,): the mean LLR of the frames that pass the gate, T-normed on the same frames."""
    frame_weights = np.ones_like(llrs.speakers)
    if system.significance_level is not None:
        frame_count, cohort_size = len(llrs.speakers), int(cohort.sample_size)
        frame_weights -= frame_gate.compute_drop_mask(
            t_statistics=frame_gate.compute_t_statistics(cohort, llrs.speakers, llrs.embeddings)[None],
            critical_t=frame_gate.compute_critical_t(system.significance_level, cohort_size),
            quotas=frame_gate.compute_drop_quotas(np.full((1, 1), frame_count, int), np.zeros(1, int))[0],
        )[0]
    llr_sums = (frame_weights * llrs.speakers).sum(axis=0)
    if system.use_tnorm:
        return TNorm(cohort, frame_weights.T @ llrs.embeddings).normalize(llr_sums)
    return llr_sums / frame_weights.sum(axis=0)


def _iter_speakers_by_band(
    bundle: ModelBundle, gallery: SpeakerGallery, clip: FrameFeatures
) -> Iterator[tuple[int, IntArray]]:
    """Yields each band's index in `bundle`, which may lack the wideband, and the speakers scored in it."""
    if not clip.is_speech.any():
        return
    is_enrolled = gallery.is_enrolled[:, : len(gallery.names)]
    in_wideband, in_narrowband = select_bands(
        is_test_wideband=clip.is_wideband[0, -1],
        has_wideband_model=is_enrolled[0] & (bundle.band_models[0].band is WIDEBAND),
        has_model=is_enrolled.any(axis=0),
    )
    for band_index, band_model in enumerate(bundle.band_models):
        is_in_band = in_wideband if band_model.band is WIDEBAND else in_narrowband
        if is_in_band.any():
            yield band_index, np.flatnonzero(is_in_band)


class _FrameScorer:
    """Scores a clip's speech frames in one band, once for all decimation methods."""

    def __init__(self, clip: FrameFeatures, band_model: BandModel, speaker_weights: FloatArray) -> None:
        """speaker_weights: (components, terms, speakers)."""
        self._clip, self._band_model = clip, band_model
        self._speaker_weights = np.ascontiguousarray(speaker_weights)
        # The other band's features must not count in distances between frames.
        is_column_in_band = band_model.ubm.projection.any(axis=1)
        self._frames = clip.features[clip.is_speech.reshape(1, -1)] * is_column_in_band
        self._llrs = self._score_frames(self._frames)

    def score_selection(self, selection: FrameSelection) -> FrameLlrs:
        match selection.method:
            case "lbg":
                return self._score_frames(train_lbg_codebook(self._frames, int(selection.parameter)))
            case "fixed":
                indices: IntArray = np.arange(0, len(self._frames), int(selection.parameter))
            case "vfr":
                indices = select_variable_rate_frames(self._frames, selection.parameter)
            case representative:
                indices = select_segment_frames(self._clip, representative, selection.parameter)
        return FrameLlrs(speakers=self._llrs.speakers[indices], embeddings=self._llrs.embeddings[indices])

    def _score_frames(self, frames: FloatArray) -> FrameLlrs:
        alignment = self._band_model.ubm.align_frames(frames)
        return FrameLlrs(
            speakers=score_all_models(alignment, self._speaker_weights),
            embeddings=self._band_model.embedder.embed_frames(alignment),
        )
