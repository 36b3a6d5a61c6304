"""Fills a speaker store with perturbed copies of real speakers' models, without adapting each one.

    python benchmarks/synthetic_store.py STORE COUNT AUDIO...

Each AUDIO file is one real speaker, who is not stored. A copy takes 200 kB, and costs as much to load, search
and score as a real model, but its scores say nothing about accuracy. Its recording is a stub, so it cannot be
recomputed. The first 25 copies have the tag `first-25`, and the first 1,000 `first-1000`.
"""

import argparse
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from spkd.audio.files import encode_flac, load_waveform
from spkd.enrollment.adaptation import adapt_speaker_model
from spkd.models.bundle import ModelBundle
from spkd.models.loading import load_bundle
from spkd.models.speaker_model import SpeakerModel
from spkd.storage.enroll import encode_speaker_record
from spkd.storage.speaker_store import NOT_ENROLLED, SpeakerStore, StoredRecording
from spkd.utils.arrays import FloatArray, l2_normalize

SOURCE_COSINE = 0.4
"""Between a copy's embedding and its source's. It is low enough for two copies to count as two voices."""
TAGGED_COUNTS = (25, 1000)
TRANSACTION_SPEAKER_COUNT = 250


def format_copy_name(index: int) -> str:
    return f"copy-{index:06}"


def perturb_models(
    bundle: ModelBundle, sources: Sequence[SpeakerModel], directions: FloatArray
) -> list[SpeakerModel]:
    """Moves each source's embedding and scoring weights along its unit direction, (sources, size)."""
    copies = [source._replace(weights={}, profiles={}) for source in sources]
    direction_scale = (1 - SOURCE_COSINE**2) ** 0.5
    for band_model in bundle.band_models:
        band_name = band_model.band.name
        offsets = np.tensordot(directions, band_model.embedder.weights, (1, 2))
        for source, copy, direction, offset in zip(sources, copies, directions, offsets, strict=True):
            if (profile := source.profiles.get(band_name)) is None:
                continue
            copy.weights[band_name] = weights = SOURCE_COSINE * source.weights[band_name]
            mean_terms = weights[:, : offset.shape[1]]
            mean_terms += offset * (
                direction_scale / SOURCE_COSINE * np.linalg.norm(mean_terms) / np.linalg.norm(offset)
            )
            embedding = l2_normalize(SOURCE_COSINE * profile.embedding + direction_scale * direction)
            copy.profiles[band_name] = profile._replace(
                embedding=embedding, cohort_score=band_model.snorm_cohort.compute_top_means(embedding)
            )
    return copies


def fill_store(store: SpeakerStore, bundle: ModelBundle, sources: Sequence[SpeakerModel], count: int) -> None:
    """Adds those of the first `count` copies that `store` lacks."""
    recording = StoredRecording(encode_flac(np.ones(160, np.int16)), speech_seconds=20.0)
    indices = [index for index in range(count) if store.get_revision(format_copy_name(index)) == NOT_ENROLLED]
    for batch in batched(indices, TRANSACTION_SPEAKER_COUNT, strict=False):
        shape = (len(batch), bundle.band_models[0].embedder.size)
        directions = l2_normalize(np.random.default_rng(batch[0]).standard_normal(shape, np.float32))
        models = perturb_models(bundle, [sources[index % len(sources)] for index in batch], directions)
        store.put_speakers(
            encode_speaker_record(bundle, format_copy_name(index), model, [recording], NOT_ENROLLED)._replace(
                tags=[f"first-{limit}" for limit in TAGGED_COUNTS if index < limit]
            )
            for index, model in zip(batch, models, strict=True)
        )


def adapt_source_models(bundle: ModelBundle, paths: Sequence[Path]) -> list[SpeakerModel]:
    return [adapt_speaker_model(bundle, [load_waveform(path)]) for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("audio", type=Path, nargs="+")
    arguments, bundle = parser.parse_args(), load_bundle()
    with SpeakerStore(arguments.store) as store:
        fill_store(store, bundle, adapt_source_models(bundle, arguments.audio), arguments.count)


if __name__ == "__main__":
    main()
