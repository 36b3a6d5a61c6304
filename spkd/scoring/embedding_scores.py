"""The neural check's back end: calibrated, normalised cosines between test and enrollment embeddings."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from spkd.features.mfcc import BANDS, WIDEBAND
from spkd.models.calibration import UNCALIBRATED, Calibration
from spkd.models.calibration_features import TrialMeasures, compute_calibration_features
from spkd.models.cohort import NEAREST_COHORT_FRACTION, SNormCohort
from spkd.models.embedding import EmbeddingExtractor, EmbeddingInput
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_neural_cohorts
from spkd.models.speaker_model import SpeakerModel
from spkd.scoring.band_selection import select_bands
from spkd.scoring.block_scores import SHORTLIST_SIZE
from spkd.utils.arrays import FloatArray, IntArray, l2_normalize

COSINE_SCALE = 10.0
"""Brings cosines to about the range of T-normed scores."""
MAX_SITE_MARGIN = 3.0
"""A larger lead over the closest other enrolled speaker is no further evidence."""
UNCALIBRATED_NEURAL = replace(UNCALIBRATED, thresholds=replace(UNCALIBRATED.thresholds, early_margin=0.0))
"""Rescoring requests are few and short commands matter, so the first ones need no early margin."""


class RescoreRequest(NamedTuple):
    samples: bytes  # float32: the latest speech, with its short pauses
    sample_rate: int
    speech_seconds: float
    is_wideband: bool
    snr_db: float
    claim: str | None
    # The GMM confuses other voices than the neural model does, so its calibrated scores are fused in.
    gmm_top_speaker: str | None = None
    gmm_top_score: float = 0.0
    gmm_runner_up_score: float = 0.0  # stands for every other speaker


class SpeakerScore(NamedTuple):
    score: float  # calibrated
    normalized_score: float  # before calibration
    speaker: str
    is_wideband: bool
    is_calibrated: bool = True
    calibration_features: FloatArray | None = None  # (features,)


type RescoreResult = list[SpeakerScore]
"""The best speaker and the runner-up, as far as there are any."""


class _BandCandidates(NamedTuple):
    """The speakers that one request compares in one band."""

    band_index: int
    speakers: IntArray  # (candidates,): gallery indices
    embeddings: FloatArray  # (candidates, dimensions)


class _CenteredCohort:
    """Noise, reverberation and short audio move all embeddings towards the mean of the cohort's.

    That shared direction raises an impostor's cosine, so it is subtracted from both sides of a trial.
    """

    def __init__(self, cohort: SNormCohort, is_centered: bool) -> None:
        has_mean = is_centered and len(cohort.embeddings)
        self._mean = cohort.embeddings.mean(axis=0) if has_mean else np.zeros((), np.float32)
        self.snorm = SNormCohort(self.center_embeddings(cohort.embeddings)) if has_mean else cohort

    def center_embeddings(self, embeddings: FloatArray) -> FloatArray:
        """embeddings: (..., dimensions). Returns unit vectors."""
        return l2_normalize(embeddings - self._mean)


class EmbeddingScorer:
    """Requests run on the caller's thread."""

    def __init__(
        self,
        extractor: EmbeddingExtractor,
        calibration: Calibration,
        load_embeddings: Callable[[str], Mapping[str, FloatArray]],
    ) -> None:
        """load_embeddings: from a speaker's name to their enrollment embedding in each band."""
        self.extractor, self.calibration, self.load_embeddings = extractor, calibration, load_embeddings
        self._cohorts = {
            band_name: _CenteredCohort(cohort, calibration.expects_centered_embeddings)
            for band_name, cohort in load_neural_cohorts(extractor.model_id).items()
        }
        self._cache: dict[str, tuple[SpeakerModel, Mapping[str, FloatArray]]] = {}

    def submit_request(self, request: RescoreRequest, gallery: SpeakerGallery) -> Future[RescoreResult]:
        future: Future[RescoreResult] = Future()
        future.set_result(self.score_request(request, gallery))
        return future

    def get_enrollment_embeddings(self, name: str, gallery: SpeakerGallery) -> Mapping[str, FloatArray]:
        """By band name; empty for a speaker who has just been forgotten."""
        speaker_model = gallery.speaker_models.get(name) or gallery.site_models[name]
        if name not in self._cache or self._cache[name][0] is not speaker_model:
            self._cache[name] = speaker_model, self.load_embeddings(name)
        return self._cache[name][1]

    def score_request(self, request: RescoreRequest, gallery: SpeakerGallery) -> RescoreResult:
        return self.score_requests([(request, gallery)])[0]

    def score_requests(self, jobs: Sequence[tuple[RescoreRequest, SpeakerGallery]]) -> list[RescoreResult]:
        """Runs the model on all of the requests together. Each result is that of its request alone."""
        trials = [
            (index, request, gallery, candidates)
            for index, (request, gallery) in enumerate(jobs)
            for candidates in self._select_candidates(request, gallery)
        ]
        inputs = [
            EmbeddingInput(request.samples, request.sample_rate, BANDS[candidates.band_index] is WIDEBAND)
            for _, request, _, candidates in trials
        ]
        results: list[RescoreResult] = [[] for _ in jobs]
        tests = self.extractor.extract_embeddings(inputs)
        for (index, request, gallery, candidates), test in zip(trials, tests, strict=True):
            results[index] += self._score_candidates(request, gallery, candidates, test)
        return [sorted(scores, key=lambda entry: -entry.score)[:2] for scores in results]

    def _select_candidates(self, request: RescoreRequest, gallery: SpeakerGallery) -> list[_BandCandidates]:
        if len(self._cache) > len(gallery.names) + len(gallery.site_models):
            self._cache = {name: entry for name, entry in self._cache.items() if name in gallery.indices}
        candidates = gallery.names if request.claim is None else {request.claim} & gallery.indices.keys()
        embeddings = {name: self.get_enrollment_embeddings(name, gallery) for name in candidates}
        indices = np.array([gallery.indices[name] for name in embeddings], int)
        has_embeddings = np.array([bool(by_band) for by_band in embeddings.values()], bool)
        band_masks = select_bands(
            request.is_wideband, gallery.is_enrolled[0, indices] & has_embeddings, has_embeddings
        )
        return [
            _BandCandidates(
                band_index=band_index,
                speakers=indices[is_in_band],
                embeddings=np.array(
                    [embeddings[gallery.names[index]][band.name] for index in indices[is_in_band]]
                ),
            )
            for band_index, (band, is_in_band) in enumerate(zip(BANDS, band_masks, strict=True))
            if is_in_band.any()
        ]

    def _score_candidates(
        self, request: RescoreRequest, gallery: SpeakerGallery, candidates: _BandCandidates, test: FloatArray
    ) -> RescoreResult:
        band = BANDS[candidates.band_index]
        test, vectors = map(self._cohorts[band.name].center_embeddings, (test, candidates.embeddings))
        shortlist = np.argsort(-(vectors @ test))[:SHORTLIST_SIZE]
        speakers, vectors = candidates.speakers[shortlist], vectors[shortlist]
        measures = self._gather_measures(request, gallery, candidates.band_index, speakers, vectors, test)
        features = compute_calibration_features(measures)
        is_calibrated = self.calibration.covers_band(band) & gallery.is_in_domain[speakers]
        calibrated_scores = features @ self.calibration.get_weight_vector(band) * is_calibrated
        return [
            SpeakerScore(
                score=float(calibrated_scores[row]),
                normalized_score=float(measures.score[row]),
                speaker=gallery.names[speakers[row]],
                is_wideband=band is WIDEBAND,
                is_calibrated=bool(is_calibrated[row]),
                calibration_features=features[row],
            )
            for row in np.argsort(-calibrated_scores)[:2]
        ]

    def _gather_measures(
        self,
        request: RescoreRequest,
        gallery: SpeakerGallery,
        band_index: int,
        speakers: IntArray,
        embeddings: FloatArray,
        test: FloatArray,
    ) -> TrialMeasures:
        """speakers: gallery indices; embeddings: theirs, centered. The GMM's site cohort selects members."""
        band_name, site = BANDS[band_index].name, gallery.site_cohorts[band_index]
        cohort, center_embeddings = self._cohorts[band_name].snorm, self._cohorts[band_name].center_embeddings
        members = [self.get_enrollment_embeddings(name, gallery) for name in site.member_names]
        is_site_ready = all(members)  # the daemon computes embeddings in the background
        member_embeddings = np.reshape(
            [center_embeddings(member[band_name]) if band_name in member else 0 * test for member in members],
            (-1, len(test)),
        )
        averaging_weights = site.averaging_weights[speakers]
        site_embeddings = averaging_weights @ member_embeddings
        scores = embeddings @ test * COSINE_SCALE
        member_scores = member_embeddings @ test * COSINE_SCALE * (averaging_weights > 0)
        is_gmm_top = speakers == gallery.get_index(request.gmm_top_speaker)
        return TrialMeasures(
            score=scores,
            speech_seconds=np.array(request.speech_seconds),
            test_snr_db=np.array(request.snr_db),
            enrollment_snr_db=gallery.snr_db[speakers],
            test_cohort_score=cohort.compute_top_means(test),
            enrollment_cohort_score=cohort.compute_top_means(embeddings),
            enrollment_nearest_cohort_score=cohort.compute_top_means(embeddings, NEAREST_COHORT_FRACTION),
            occupancy_divergence=gallery.profiles[band_index].occupancy_divergence[speakers],
            gmm_score=np.where(is_gmm_top, request.gmm_top_score, request.gmm_runner_up_score),
            site_reliability=site.reliabilities[speakers] * is_site_ready,
            site_score=site_embeddings @ test * COSINE_SCALE,
            site_enrollment_cosine=np.vecdot(site_embeddings, embeddings) / cohort.cosine_std,
            site_margin=np.minimum(scores - member_scores.max(axis=1, initial=0), MAX_SITE_MARGIN),
        )
