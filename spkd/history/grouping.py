"""Groups the history's unlabelled audio by voice."""

import numpy as np

from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.diarization.clustering import CosineCost, cluster_items
from spkd.diarization.statistics import Statistics
from spkd.history.corrections import load_record_waveform
from spkd.history.store import HistoryStore
from spkd.models.bundle import ModelBundle
from spkd.models.embedding import EmbeddingExtractor
from spkd.results import HistoryRecord
from spkd.utils.arrays import FloatArray, l2_normalize

MIN_SPEECH_SECONDS, MAX_RECORD_COUNT = 0.8, 200
# One click enrolls a whole group, so these prefer splitting a voice to mixing two (benchmarks/household.py).
GMM_COST = CosineCost(noise_seconds=3.0, max_cost=0.45)
NEURAL_COST = CosineCost(noise_seconds=1.0, max_cost=0.2)


def group_records(
    history: HistoryStore, bundle: ModelBundle, extractor: EmbeddingExtractor | None
) -> list[list[HistoryRecord]]:
    """Of the latest records. The largest group is first; a record that matches no other is left out."""
    records = history.list_unlabelled_records(MIN_SPEECH_SECONDS, MAX_RECORD_COUNT)
    if len(records) < 2:
        return []
    weights = np.array([min(record.speech, record.audio) for record in records], np.float32)
    items = Statistics(_load_embeddings(history, bundle, extractor, records) * weights[:, None], weights)
    cost = NEURAL_COST if extractor else GMM_COST
    labels = cluster_items(items, cost.compute_costs, cost.max_cost)
    groups = [[records[index] for index in np.flatnonzero(labels == label)] for label in np.unique(labels)]
    return sorted((group for group in groups if len(group) > 1), key=len, reverse=True)


def _load_embeddings(
    history: HistoryStore,
    bundle: ModelBundle,
    extractor: EmbeddingExtractor | None,
    records: list[HistoryRecord],
) -> FloatArray:
    """Returns (records, dimensions), and caches them in the history."""
    model_id = extractor.model_id if extractor else bundle.model_id
    cached = {record.id: data for record in records if (data := history.get_embedding(record.id, model_id))}
    computed = {
        record.id: _compute_embedding(bundle, extractor, load_record_waveform(history, record.id)).tobytes()
        for record in records
        if record.id not in cached
    }
    history.put_embeddings(model_id, computed)
    embeddings = cached | computed
    return np.array([np.frombuffer(embeddings[record.id], np.float32) for record in records])


def _compute_embedding(
    bundle: ModelBundle, extractor: EmbeddingExtractor | None, waveform: FloatArray
) -> FloatArray:
    """Returns a float32 unit vector."""
    utterance = bundle.front_end.extract_utterance_features(waveform)
    if extractor:
        embedding = extractor.extract_embedding(
            waveform.tobytes(), WIDEBAND_SAMPLE_RATE, utterance.is_wideband
        )
        return embedding.astype(np.float32)
    # The bands' embeddings are not comparable, so each has dimensions of its own.
    parts = [np.zeros(band_model.embedder.size, np.float32) for band_model in bundle.band_models]
    band_index = 0 if utterance.is_wideband else 1
    band_model = bundle.band_models[band_index]
    if len(utterance.features):
        frame_embeddings = band_model.embedder.embed_frames(band_model.ubm.align_frames(utterance.features))
        parts[band_index][:] = l2_normalize(frame_embeddings.sum(axis=0))
    return np.concatenate(parts)
