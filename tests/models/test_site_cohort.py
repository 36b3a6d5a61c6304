"""Which enrolled speakers count as a claim's site cohort, and what they do to its score."""

import numpy as np
import pytest

from spkd.audio.format import AudioFormat
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.evaluation.runner import score_clip
from spkd.models.calibration_features import CALIBRATION_FEATURES
from spkd.models.gallery import SpeakerGallery
from spkd.models.loading import load_calibration
from spkd.models.site_cohort import MAX_MEMBER_COUNT, select_site_names
from spkd.scoring.context import ScoringContext

from helpers.cohorts import build_others
from helpers.resources import ENROLLMENT_CLIP, TARGET_CLIP, load_samples


@pytest.fixture(scope="module")
def alice(bundle):
    return adapt_speaker_model(bundle, [load_samples(ENROLLMENT_CLIP, "float32")])


def get_reliability(bundle, models):
    return SpeakerGallery(bundle, models).site_cohorts[0].reliabilities[0]


def score_target(bundle, models, claims):
    context = ScoringContext(bundle, load_calibration(bundle.model_id), SpeakerGallery(bundle, models))
    return score_clip(
        context, claims, AudioFormat(16000), [load_samples(TARGET_CLIP, "int16")[:32000].tobytes()]
    )


def test_the_site_counts_from_two_other_speakers_and_more_with_more(bundle, alice):
    reliabilities = [
        get_reliability(bundle, {"alice": alice} | build_others(bundle, alice, n)) for n in (0, 1, 2, 20)
    ]
    assert reliabilities[0] == reliabilities[1] == 0 < reliabilities[2] < reliabilities[3] < 1


def test_second_names_do_not_count(bundle, alice):
    (other,) = build_others(bundle, alice, 1).values()
    assert get_reliability(bundle, {"alice": alice, "a2": alice, "a3": alice, "bob": other, "b2": other}) == 0


def test_speakers_on_an_unrelated_channel_do_not_change_the_score(bundle, alice):
    others = build_others(bundle, alice, 5, channel_offset=2)
    alone, with_others = (score_target(bundle, {"alice": alice} | site, ["alice"]) for site in ({}, others))
    np.testing.assert_allclose(with_others.blocks["score"], alone.blocks["score"], atol=1e-3)


def test_the_site_score_is_the_mean_score_of_the_other_speakers(bundle, alice):
    similar_others = {
        name: model._replace(
            weights={band: weights + 0.5 * alice.weights[band] for band, weights in model.weights.items()}
        )
        for name, model in build_others(bundle, alice, 3).items()
    }
    models = {"alice": alice} | similar_others
    result = score_target(bundle, models, list(models))
    features = dict(zip(CALIBRATION_FEATURES, result.calibration_features[0, -1], strict=True))
    expected = result.blocks["normalized_score"][1:, -1].mean()
    assert expected > 1
    assert features["site_score"] / features["site_reliability"] == pytest.approx(expected, rel=0.1)


def test_the_sample_is_bounded_and_stable_as_the_store_grows():
    names = [f"speaker{index}" for index in range(5000)]
    selected = select_site_names(names)
    assert len(selected) == MAX_MEMBER_COUNT
    assert select_site_names([names[0], *reversed(selected)][names[0] in selected :]) == selected
    assert len(set(select_site_names([*names, "new"])) - set(selected)) <= 1
