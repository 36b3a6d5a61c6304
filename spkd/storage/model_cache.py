"""Speaker models and neural embeddings: cached in the store, and recomputed from its recordings."""

import io
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from spkd.audio.pcm import decode_waveform
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.enrollment.embeddings import compute_enrollment_embeddings
from spkd.models.bundle import ModelBundle
from spkd.models.embedding import EmbeddingExtractor, load_embedding_extractor
from spkd.models.loading import load_calibration
from spkd.models.serialization import (
    decode_speaker_data,
    decode_speaker_model,
    encode_speaker_data,
    encode_speaker_model,
)
from spkd.models.speaker_model import SpeakerModel
from spkd.scoring.embedding_scores import EmbeddingScorer
from spkd.settings import NeuralSetting
from spkd.storage.change_feed import encode_search_data
from spkd.storage.speaker_store import (
    DamagedSpeakerError,
    SpeakerStore,
    StoredRecording,
    StoreLocation,
    build_unknown_speaker_error,
)
from spkd.utils.arrays import FloatArray
from spkd.utils.progress import ProgressReporter, report_no_progress


class CachedSpeakerModel(NamedTuple):
    revision: int  # NOT_ENROLLED if the name is unknown
    model: SpeakerModel | None  # None until it is recomputed


def decode_recordings(recordings: Sequence[StoredRecording]) -> list[FloatArray]:
    """Returns each as (samples,) at 16 kHz."""
    from spkd.audio.files import open_audio  # FFmpeg costs the daemon 20 MB that it rarely needs

    waveforms = []
    for recording in recordings:
        with open_audio(io.BytesIO(recording.flac), "a speaker's recording") as (audio_format, chunks):
            waveforms.append(decode_waveform(audio_format, chunks))
    return waveforms


def read_cached_speaker_model(store: SpeakerStore, bundle: ModelBundle, name: str) -> CachedSpeakerModel:
    """The revision and the model are from one snapshot."""
    revision, data = store.get_model_data(name, bundle.model_id)
    return CachedSpeakerModel(revision, decode_speaker_model(data))


def get_cached_speaker_model(store: SpeakerStore, bundle: ModelBundle, name: str) -> SpeakerModel | None:
    return read_cached_speaker_model(store, bundle, name).model


def recompute_speaker_model(store: SpeakerStore, bundle: ModelBundle, name: str) -> SpeakerModel:
    revision, recordings = store.get_recordings(name)
    if not recordings:
        raise build_unknown_speaker_error(name)
    speaker_model = adapt_speaker_model(bundle, decode_recordings(recordings))
    store.put_model_data(
        name,
        bundle.model_id,
        encode_speaker_model(speaker_model),
        revision,
        encode_search_data(bundle, speaker_model),
    )
    return speaker_model


def load_speaker_models(
    store: SpeakerStore,
    bundle: ModelBundle,
    names: Collection[str],
    report_progress: ProgressReporter = report_no_progress,
) -> tuple[dict[str, SpeakerModel], list[DamagedSpeakerError]]:
    """Returns the models by name, and an error for each speaker whose model cannot be recomputed."""
    errors = []
    models = {name: model for name in names if (model := get_cached_speaker_model(store, bundle, name))}
    if missing_names := [name for name in names if name not in models]:
        for name in report_progress(missing_names, "Recomputing speaker models"):
            try:
                models[name] = recompute_speaker_model(store, bundle, name)
            except DamagedSpeakerError as error:
                errors.append(error)
    return {name: models[name] for name in names if name in models}, errors


def load_enrollment_embeddings(
    store_location: StoreLocation, extractor: EmbeddingExtractor, bundle: ModelBundle, name: str
) -> dict[str, FloatArray]:
    """Returns a unit vector for each band's name, or none if the speaker has been forgotten."""
    with SpeakerStore(store_location) as store:
        embeddings = decode_speaker_data(store.get_model_data(name, extractor.model_id).data)
        if embeddings is None:
            revision, recordings = store.get_recordings(name)
            embeddings = compute_enrollment_embeddings(
                extractor, bundle.front_end, decode_recordings(recordings)
            )
            store.put_model_data(name, extractor.model_id, encode_speaker_data(embeddings), revision)
        return embeddings


def create_embedding_scorer(
    neural: NeuralSetting,
    bundle: ModelBundle,
    store_location: StoreLocation,
    report_progress: ProgressReporter,
) -> EmbeddingScorer | None:
    """The calibrated neural check on the store's speakers, or None if it is off."""
    if (extractor := load_embedding_extractor(neural, report_progress)) is None:
        return None
    return build_embedding_scorer(extractor, bundle, store_location)


def build_embedding_scorer(
    extractor: EmbeddingExtractor, bundle: ModelBundle, store_location: StoreLocation
) -> EmbeddingScorer:
    load_embeddings = partial(load_enrollment_embeddings, store_location, extractor, bundle)
    return EmbeddingScorer(extractor, load_calibration(extractor.model_id), load_embeddings)
