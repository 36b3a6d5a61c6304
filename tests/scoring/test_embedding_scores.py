"""The neural check's back end, on given embeddings."""

import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from spkd.daemon.background_scorer import BackgroundEmbeddingScorer
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration, load_neural_cohorts
from spkd.scoring.embedding_scores import EmbeddingScorer, RescoreRequest
from spkd.utils.arrays import l2_normalize

from helpers.cohorts import build_others
from helpers.processes import wait_until
from helpers.resources import ENROLLMENT_CLIP, load_samples

REQUEST = RescoreRequest(
    samples=b"", sample_rate=16000, speech_seconds=4.0, is_wideband=True, snr_db=30.0, claim="alice"
)


@pytest.fixture(scope="module")
def alice(bundle):
    return adapt_speaker_model(bundle, [load_samples(ENROLLMENT_CLIP, "float32")])


def create_scorer(extract_embeddings, embeddings, calibration=None):
    def load_embeddings(name):
        return {"wide": embeddings[name]} if name in embeddings else {}

    extractor = SimpleNamespace(model_id="campplus", extract_embeddings=extract_embeddings)
    return EmbeddingScorer(extractor, calibration or load_calibration("campplus"), load_embeddings)


def compute_score(gallery, test, embeddings):
    scorer = create_scorer(lambda _: [test], embeddings)
    return scorer.score_request(REQUEST, gallery)[0].score


def test_what_the_site_shares_with_a_trial_does_not_count(bundle, alice):
    shared, *voices = l2_normalize(np.random.default_rng(0).normal(size=(6, 192)))
    test, *enrolled = (l2_normalize(shared + voice) for voice in voices)
    others, alone = build_others(bundle, alice, 3), SpeakerGallery(bundle, {"alice": alice})
    site = alone.replace_site(others)
    alike = dict(zip(["alice", *others], enrolled, strict=True))
    unlike = alike | dict(zip(others, voices[2:], strict=True))
    assert compute_score(site, test, alike) < compute_score(site, test, unlike) - 2
    # Until the site's embeddings are computed, it earns nothing.
    assert compute_score(site, test, {"alice": enrolled[0]}) == compute_score(alone, test, alike)


def test_a_cosine_counts_less_between_voices_like_the_cohorts(bundle, alice):
    cohort, gallery = load_neural_cohorts("campplus")["wide"], SpeakerGallery(bundle, {"alice": alice})
    common = l2_normalize(cohort.embeddings[:3].sum(axis=0))
    rare = l2_normalize(np.random.default_rng(0).normal(size=192))
    assert (
        compute_score(gallery, common, {"alice": common}) < compute_score(gallery, rare, {"alice": rare}) - 2
    )


@pytest.mark.parametrize(("is_centered", "low", "high"), [(True, -1.5, 1.5), (False, 2.5, 5)])
def test_the_cohort_mean_counts_only_under_a_format_1_calibration(bundle, alice, is_centered, low, high):
    cohort_mean = load_neural_cohorts("campplus")["wide"].embeddings.mean(axis=0)
    voices = 0.8 * l2_normalize(np.random.default_rng(0).normal(size=(2, 192)))
    test, enrolled = l2_normalize(cohort_mean + voices)
    calibration = replace(load_calibration("campplus"), expects_centered_embeddings=is_centered)
    scorer = create_scorer(lambda _: [test], {"alice": enrolled}, calibration)
    (result,) = scorer.score_request(REQUEST, SpeakerGallery(bundle, {"alice": alice}))
    assert low < result.normalized_score < high


@pytest.mark.parametrize("thread_count", [1, 3])
def test_waiting_requests_are_batched_by_length_with_unchanged_results(bundle, alice, thread_count):
    def extract_embeddings(inputs):
        batches.append((threading.get_ident(), [len(entry.samples) for entry in inputs]))
        assert may_run.wait(60)
        return [vectors[entry.samples[0]] for entry in inputs]

    vectors, batches = l2_normalize(np.random.default_rng(0).normal(size=(25, 192))), []
    gallery, may_run = SpeakerGallery(bundle, {"alice": alice}), threading.Event()
    requests = [REQUEST._replace(samples=bytes([index]) * (4 + index % 2 * 4)) for index in range(24)]
    scorer = create_scorer(extract_embeddings, {"alice": vectors[24]})
    with closing(BackgroundEmbeddingScorer(scorer, thread_count)) as background_scorer:
        background_scorer.add_speaker("alice")
        wait_until(lambda: background_scorer.is_ready("alice"))
        futures = [background_scorer.submit_request(request, gallery) for request in requests]
        wait_until(lambda: len({thread_id for thread_id, _ in batches}) == thread_count)
        may_run.set()
        scores = [future.result(60)[0].score for future in futures]
    assert max(len(lengths) for _, lengths in batches) > 1
    assert all(len(set(lengths)) <= 1 for _, lengths in batches)
    assert scores == [scorer.score_request(request, gallery)[0].score for request in requests]
