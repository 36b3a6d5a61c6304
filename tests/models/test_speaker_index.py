"""The index and the cache, against plain dictionaries."""

from concurrent.futures import Future

import numpy as np
import pytest

from spkd.models import speaker_cache, speaker_index
from spkd.models.gallery import SpeakerGallery
from spkd.models.site_cohort import select_site_names
from spkd.models.speaker_cache import SpeakerCache
from spkd.models.speaker_index import SpeakerIndex
from spkd.storage.model_cache import get_cached_speaker_model
from spkd.storage.speaker_store import SpeakerStore
from spkd.utils.arrays import l2_normalize

from helpers.cohorts import build_others


def test_searches_and_the_site_follow_random_changes(bundle, monkeypatch):
    monkeypatch.setattr(speaker_index, "_ROWS_PER_TILE", 7)
    rng, index, speakers = np.random.default_rng(0), SpeakerIndex(bundle), {}
    for _ in range(400):
        name = f"speaker{rng.integers(90)}"
        if speakers.pop(name, None):
            index.remove_speaker(name)
        else:
            embeddings = rng.integers(-127, 128, (2, 160), np.int8)
            embeddings[0] *= rng.random() < 0.8
            speakers[name] = ["listed"] * (rng.random() < 0.2), embeddings
            index.add_speakers([name], [speakers[name][0]], embeddings[None])
        assert index.get_site_names() == select_site_names(speakers)
        tag, band_index, query = [None, "listed"][rng.integers(2)], rng.integers(2), rng.normal(size=160)
        members = {name: entry[1] for name, entry in speakers.items() if tag in (None, *entry[0])}
        cosines = {
            name: l2_normalize(embeddings[band_index] / 127) @ query
            for name, embeddings in members.items()
            if embeddings[band_index].any()
        }
        assert set(index.get_names(tag)) == set(members)
        assert index.find_nearest_speakers(tag, band_index, query[None]) == [
            max(cosines, key=cosines.get, default=None)
        ]


def test_the_cache_is_bounded_and_each_entry_equals_a_fresh_gallery_s(bundle, alice_store_path, monkeypatch):
    def load_model(name):
        (future := Future()).set_result(models[name])
        return future

    monkeypatch.setattr(speaker_cache, "MAX_UNPINNED_COUNT", 3)
    with SpeakerStore(alice_store_path) as store:
        models = build_others(bundle, get_cached_speaker_model(store, bundle, "alice"), 20)
    index, expected = SpeakerIndex(bundle), SpeakerGallery(bundle, models)
    index.add_speakers(list(models), [()] * len(models), np.ones((len(models), 2, 160), np.int8))
    cache, rng, pinned_names = SpeakerCache(bundle, index, load_model), np.random.default_rng(0), []
    for name in rng.choice(list(models), 80).tolist():
        cache.pin_speakers([name])
        pinned_names.append(name)
        cache.unpin_speakers(pinned_names[:-10])
        del pinned_names[:-10]
        cache.collect_models(None)
        gallery = cache.gallery
        assert set(pinned_names) <= set(gallery.names) and len(gallery.names) <= len(set(pinned_names)) + 3
        row, expected_row = gallery.get_index(pinned_names[0]), expected.get_index(pinned_names[0])
        assert np.array_equal(gallery.weights[0][row], expected.weights[0][expected_row])
        for array, expected_array in zip(
            gallery.site_cohorts[1].speaker_arrays, expected.site_cohorts[1].speaker_arrays, strict=True
        ):
            assert array[row] == pytest.approx(expected_array[expected_row], abs=1e-5)
