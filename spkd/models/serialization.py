"""The stored forms of model bundles, calibrations and speaker models.

Every stored key is spelled out here, so that renaming an attribute cannot change a format. Earlier format
versions are migrated when they are read.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from spkd.features.frontend import FrontEnd
from spkd.features.mfcc import BANDS, MfccExtractor
from spkd.features.speech_classifier import SpeechClassifier
from spkd.models.bundle import BandModel, ChangeDetectorModel, ModelBundle
from spkd.models.calibration import Calibration
from spkd.models.cohort import SNormCohort, TNormCohort
from spkd.models.compact_embedding import CompactEmbedder
from spkd.models.migration import migrate_format_1_bundle, migrate_format_1_weights
from spkd.models.speaker_model import SpeakerModel
from spkd.models.speaker_profile import SpeakerProfile
from spkd.models.supervector import SupervectorTransform
from spkd.models.ubm import Ubm
from spkd.utils.arrays import FloatArray

BUNDLE_FORMAT = CALIBRATION_FORMAT = SPEAKER_DATA_FORMAT = 2

# Model bundles: an .npz file whose keys are PREFIX.KEY, where PREFIX is "front" or a band's name.

_BUNDLE_KEYS: dict[type, dict[str, str]] = {  # attribute to stored key
    MfccExtractor: {"filter_bank": "filters", "floor_matrix": "floor", "dct_matrix": "transform"},
    SpeechClassifier: {
        "hidden_weights": "hidden",
        "hidden_bias": "hidden_bias",
        "output_weights": "output",
        "output_bias": "output_bias",
    },
    Ubm: {
        "projection": "projection",
        "weights": "weights",
        "means": "means",
        "variances": "variances",
        "stats_means": "stats_means",
        "stats_variances": "stats_variances",
    },
    CompactEmbedder: {"weights": "embedding", "channel_projection": "channel"},
    TNormCohort: {"mean": "tnorm_mean", "mean_square": "tnorm_mean_square", "sample_size": "tnorm_size"},
    SNormCohort: {"embeddings": "snorm_cohort"},
    ChangeDetectorModel: {
        "lda_projection": "anchors",
        "between_class_variance": "anchor_spread",
    },
    SupervectorTransform: {
        "mean": "centre",
        "nap_basis": "nuisance",
        "nap_weights": "shrink",
        "speaker_basis": "voices",
        "speaker_gains": "boost",
        "znorm_cohort": "impostors",
        "znorm_isotropic_variance": "znorm_variance",
    },
}
_MAX_UNQUANTIZED_SIZE = 100_000
"""Larger arrays are stored as int8, with each row's scale under PREFIX.KEY.scale."""


def encode_bundle(front_end: FrontEnd, band_models: Sequence[BandModel]) -> dict[str, Any]:
    arrays = encode_stage("front", front_end.mfcc) | encode_stage("front", front_end.speech_classifier)
    for model in band_models:
        cohorts, transform = (model.tnorm_cohort, model.snorm_cohort), model.load_supervector_transform()
        for stage in (model.ubm, model.embedder, *cohorts, model.change_detector, transform):
            arrays |= encode_stage(model.band.name, stage)
    digest = sha256(b"".join(arrays[key].tobytes() for key in sorted(arrays)))
    return arrays | {"name": np.array(digest.hexdigest()[:12]), "format": np.array(BUNDLE_FORMAT)}


def encode_stage(prefix: str, stage: object) -> dict[str, Any]:
    arrays = {}
    for attribute, key in _BUNDLE_KEYS[type(stage)].items():
        values = getattr(stage, attribute).astype(np.float32)
        if values.size > _MAX_UNQUANTIZED_SIZE:
            scale = np.abs(values).max(axis=-1, keepdims=True, initial=1e-20) / 127
            arrays[f"{prefix}.{key}.scale"], values = scale, np.round(values / scale).astype(np.int8)
        arrays[f"{prefix}.{key}"] = values
    return arrays


def decode_stage[Stage](stage_type: type[Stage], prefix: str, read: Callable[[str], Any]) -> Stage:
    """read: from a stored key to its array."""

    def read_values(key: str) -> FloatArray:
        values = read(key)
        return values * read(f"{key}.scale") if values.dtype == np.int8 else values

    keys = _BUNDLE_KEYS[stage_type]
    return stage_type(**{attribute: read_values(f"{prefix}.{key}") for attribute, key in keys.items()})


def decode_bundle(arrays: Mapping[str, Any]) -> ModelBundle:
    """Raises KeyError or ValueError if `arrays` is not a model bundle."""
    if _check_version(int(arrays.get("format", 1)), BUNDLE_FORMAT) == 1:
        arrays = migrate_format_1_bundle(arrays)
    read = arrays.__getitem__
    band_models = tuple(
        BandModel(
            band=band,
            ubm=decode_stage(Ubm, band.name, read),
            embedder=decode_stage(CompactEmbedder, band.name, read),
            tnorm_cohort=decode_stage(TNormCohort, band.name, read),
            snorm_cohort=decode_stage(SNormCohort, band.name, read),
            change_detector=decode_stage(ChangeDetectorModel, band.name, read),
            # Cached as int8 between enrollments, in a quarter of the memory.
            load_supervector_transform=partial(decode_stage, SupervectorTransform, band.name, cache(read)),
        )
        for band in BANDS
    )
    front_end = FrontEnd(
        decode_stage(MfccExtractor, "front", read), decode_stage(SpeechClassifier, "front", read)
    )
    return ModelBundle(str(arrays["name"]), front_end, band_models)


# Calibrations: JSON, with each band's weights by feature name.

_THRESHOLD_KEYS = {  # attribute to stored key
    "false_accept_rates": "rates",
    "accept_scores": "accept",
    "reject_score": "reject",
    "early_margin": "early",
    "narrowband_offset": "telephone",
}


def encode_calibration(calibration: Calibration) -> bytes:
    thresholds = {
        key: getattr(calibration.thresholds, attribute) for attribute, key in _THRESHOLD_KEYS.items()
    }
    document = {"format": CALIBRATION_FORMAT, "weights": calibration.weights, "thresholds": thresholds}
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def decode_calibration(data: bytes) -> Calibration:
    """Raises KeyError, TypeError or ValueError if `data` is not a calibration."""
    document = msgspec.json.decode(data, type=dict[str, Any])
    weights = dict(document["weights"])
    if is_format_1 := _check_version(document.get("format", 1), CALIBRATION_FORMAT) == 1:
        weights = migrate_format_1_weights(weights)
    attributes = {key: attribute for attribute, key in _THRESHOLD_KEYS.items()}
    thresholds = {attributes[key]: value for key, value in dict(document["thresholds"]).items()}
    fields = {"weights": weights, "thresholds": thresholds, "expects_centered_embeddings": not is_format_1}
    return msgspec.convert(fields, Calibration)


def _check_version(version: int, supported_version: int) -> int:
    if version > supported_version:
        raise ValueError(
            f"format {version} is from a newer release, and this one reads up to {supported_version}"
        )
    return version


# Speaker data: named float32 arrays in MessagePack. It is a cache of what the store's recordings give, so
# data in another format decodes to None and is recomputed.


_SPEAKER_DATA_HEADER = b"spkd" + bytes([SPEAKER_DATA_FORMAT])


class _StoredArray(Struct, array_like=True):
    shape: list[int]
    data: bytes  # little-endian float32


def encode_speaker_data(arrays: Mapping[str, FloatArray]) -> bytes:
    stored = {
        key: _StoredArray(list(values.shape), values.astype("<f4").tobytes())
        for key, values in arrays.items()
    }
    return _SPEAKER_DATA_HEADER + msgspec.msgpack.encode(stored)


def decode_speaker_data(data: bytes | None) -> dict[str, FloatArray] | None:
    if data is None or not data.startswith(_SPEAKER_DATA_HEADER):
        return None
    stored = msgspec.msgpack.decode(data[len(_SPEAKER_DATA_HEADER) :], type=dict[str, _StoredArray])
    return {key: np.frombuffer(array.data, "<f4").reshape(array.shape) for key, array in stored.items()}


_PROFILE_KEYS = {  # attribute to stored key
    "embedding": "embedding",
    "channel": "channel",
    "cohort_score": "cohort_score",
    "nearest_cohort_score": "nearest_cohort_score",
    "occupancy_divergence": "occupancy_divergence",
}


def encode_speaker_model(speaker_model: SpeakerModel) -> bytes:
    arrays = {f"{band_name}.weights": values for band_name, values in speaker_model.weights.items()}
    for band_name, profile in speaker_model.profiles.items():
        arrays |= {f"{band_name}.{key}": getattr(profile, name) for name, key in _PROFILE_KEYS.items()}
    if not speaker_model.is_in_domain:
        arrays["out_of_domain"] = np.ones(())
    return encode_speaker_data({"snr_db": np.array(speaker_model.snr_db), **arrays})


def decode_speaker_model(data: bytes | None) -> SpeakerModel | None:
    if (arrays := decode_speaker_data(data)) is None:
        return None
    weights = {band.name: arrays[key] for band in BANDS if (key := f"{band.name}.weights") in arrays}
    profiles = {
        band.name: SpeakerProfile(
            **{name: arrays[f"{band.name}.{key}"] for name, key in _PROFILE_KEYS.items()}
        )
        for band in BANDS
        if f"{band.name}.embedding" in arrays
    }
    return SpeakerModel(
        weights, float(arrays["snr_db"]), profiles, is_in_domain="out_of_domain" not in arrays
    )
