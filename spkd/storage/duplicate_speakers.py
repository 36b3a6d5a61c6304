"""Finds other names under which a voice is already enrolled."""

import heapq
from collections.abc import Sequence

import numpy as np

from spkd.features.mfcc import BANDS, NARROWBAND
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import Calibration
from spkd.storage.model_cache import get_cached_speaker_model
from spkd.storage.speaker_store import SpeakerStore
from spkd.storage.voice_comparison import score_waveforms, select_excerpt
from spkd.utils.arrays import FloatArray

SHORTLIST_SIZE = 3
FALSE_WARNING_RATE = 0.01


def find_duplicate_speakers(
    store: SpeakerStore,
    bundle: ModelBundle,
    calibration: Calibration,
    name: str,
    waveforms: Sequence[FloatArray],
) -> list[str]:
    """Returns who else would be accepted on `waveforms`, the enrolled `name`'s audio at 16 kHz.

    Reads every speaker's embedding and SHORTLIST_SIZE models, and no audio.
    """
    speaker_model = get_cached_speaker_model(store, bundle, name)
    if speaker_model is None or NARROWBAND.name not in speaker_model.profiles:
        return []
    embedding = speaker_model.profiles[NARROWBAND.name].embedding
    nearest_names, speaker_count = _find_nearest_speakers(store, bundle, embedding, SHORTLIST_SIZE + 1)
    models = {
        other: model
        for other in nearest_names
        if other != name and (model := get_cached_speaker_model(store, bundle, other))
    }
    if not models:
        return []
    (scores,) = score_waveforms(
        bundle, calibration, models, [np.concatenate(select_excerpt(bundle, waveforms))]
    )
    threshold = calibration.thresholds.get_accept_threshold(FALSE_WARNING_RATE / max(1, speaker_count - 1))
    return [other for other, score in zip(models, scores, strict=True) if score > threshold]


def _find_nearest_speakers(
    store: SpeakerStore, bundle: ModelBundle, embedding: FloatArray, count: int
) -> tuple[list[str], int]:
    """Returns the `count` names nearest to a narrowband `embedding`, and how many were searched."""
    candidates, speaker_count = [], 0
    for names, search_data in store.iter_search_data(bundle.model_id):
        all_bands = np.frombuffer(search_data, np.int8).reshape(len(names), len(BANDS), -1)
        embeddings = all_bands[:, BANDS.index(NARROWBAND), : len(embedding)].astype(np.float32)
        cosines = embeddings @ embedding / np.sqrt(np.maximum(np.vecdot(embeddings, embeddings), 1))
        candidates += [(cosines[index], names[index]) for index in np.argsort(cosines)[-count:]]
        speaker_count += len(names)
    return [name for _, name in heapq.nlargest(count, candidates)], speaker_count
