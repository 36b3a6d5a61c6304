"""Extracts speaker embeddings with an ONNX model."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
import soxr

from spkd.audio.framing import NARROWBAND_SAMPLE_RATE, WIDEBAND_SAMPLE_RATE
from spkd.errors import SpkdError
from spkd.features.fbank import MEL_BIN_COUNT, WindowType, compute_fbank
from spkd.models.download import MODEL_SHA256, fetch_default_model
from spkd.settings import NeuralSetting
from spkd.utils.arrays import FloatArray, l2_normalize
from spkd.utils.progress import ProgressReporter

DEFAULT_MODEL_ID = "campplus"
DEFAULT_MODEL_DIGESTS = {MODEL_SHA256, "18e4c315c639170a48f86e6c6f5305199c315b013ebecc2bf51cb52f501890c3"}
"""Two exports of the same weights."""
MIN_SAMPLE_COUNT = 3200
"""Shorter audio is tiled, since the model needs several frames."""
TARGET_RMS = 0.05
"""Keeps a quiet recording above the fbank's log floor."""
PAUSE_BLOCK_COUNT = 2
"""Non-speech blocks kept before speech. The model was trained with pauses, and the VAD misses weak onsets."""


class FeatureConfig(NamedTuple):
    """How the toolkit that trained a model computes its input."""

    window_type: WindowType
    sample_scale: float  # the value of a full-scale sample


class EmbeddingInput(NamedTuple):
    samples: bytes  # float32
    sample_rate: int
    is_wideband: bool  # if not, the audio is low-passed first


DEFAULT_FEATURE_CONFIG = FeatureConfig(window_type="povey", sample_scale=1)


def detect_feature_config(input_name: str, metadata: Mapping[str, str]) -> FeatureConfig:
    """sherpa-onnx's exports state their toolkit in the metadata. WeSpeaker's own have the input `feats`."""
    is_wespeaker = metadata.get("framework", "wespeaker" if input_name == "feats" else "") == "wespeaker"
    is_normalized = metadata.get("normalize_samples", "0" if is_wespeaker else "1") != "0"
    return FeatureConfig(
        window_type="hamming" if is_wespeaker else "povey", sample_scale=1 if is_normalized else 32768
    )


def load_embedding_extractor(
    neural: NeuralSetting, report_progress: ProgressReporter
) -> EmbeddingExtractor | None:
    """Returns None if the neural check is off."""
    return EmbeddingExtractor(get_neural_model_path(neural, report_progress)) if neural else None


def get_neural_model_path(neural: Literal[True] | str, report_progress: ProgressReporter) -> Path:
    """Downloads the default model if it is absent."""
    _import_onnxruntime()  # fails before a download that would be useless
    return fetch_default_model(report_progress) if neural is True else Path(neural)


def _import_onnxruntime() -> ModuleType:
    # The import alone would otherwise store a device id, and queue events for upload.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError:
        raise SpkdError(
            "the neural check needs the extra spkd[neural], and Python 3.14 while onnxruntime has no 3.15 "
            "build; in a clone, run `python3.14 -m pip install '.[neural]'`"
        ) from None
    return onnxruntime


class EmbeddingExtractor:
    def __init__(self, path: Path) -> None:
        onnxruntime = _import_onnxruntime()
        model_data = path.read_bytes()
        digest = hashlib.sha256(model_data).hexdigest()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self._session = onnxruntime.InferenceSession(
                model_data, options, providers=["CPUExecutionProvider"]
            )
            model_input = self._session.get_inputs()[0]
            self._input_name, self._has_batch_axis = model_input.name, model_input.shape[0] != 1
            self._run_model(np.zeros((1, 100, MEL_BIN_COUNT), np.float32))
        except Exception as error:  # onnxruntime's errors have no common base class
            raise SpkdError(
                f"{path} is not a speaker-embedding model for {MEL_BIN_COUNT} Kaldi filter banks "
                f"({' '.join(str(error).split())[:160]}); give such an ONNX file"
            ) from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.feature_config = detect_feature_config(self._input_name, metadata)
        if self.feature_config != DEFAULT_FEATURE_CONFIG:
            # Embeddings and calibrations are stored by id, and are valid only for their own features.
            digest = hashlib.sha256(f"{digest} {tuple(self.feature_config)}".encode()).hexdigest()
        self.model_id = DEFAULT_MODEL_ID if digest in DEFAULT_MODEL_DIGESTS else f"neural-{digest[:12]}"
        # In an evaluation, every claim requests the embedding of the same audio.
        self.extract_embedding = lru_cache(maxsize=16)(self._extract_embedding)

    def extract_embeddings(self, inputs: Sequence[EmbeddingInput]) -> list[FloatArray]:
        """Equal to `extract_embedding` on each. Padding would change results, so a batch has one length."""
        if len(inputs) == 1 or not self._has_batch_axis:
            return [self.extract_embedding(*entry) for entry in inputs]
        fbanks = [self._compute_features(*entry) for entry in inputs]
        indices_by_length = defaultdict(list)
        for index, fbank in enumerate(fbanks):
            indices_by_length[len(fbank)].append(index)
        embeddings: dict[int, FloatArray] = {}
        for indices in indices_by_length.values():
            batch = np.stack([fbanks[index] for index in indices])
            embeddings.update(zip(indices, self._run_model(batch), strict=True))
        return [embeddings[index] for index in range(len(inputs))]

    def _extract_embedding(self, samples: bytes, sample_rate: int, is_wideband: bool) -> FloatArray:
        """The parameters are those of `EmbeddingInput`. Returns (dimensions,), of unit length."""
        return self._run_model(self._compute_features(samples, sample_rate, is_wideband)[None])[0]

    def _run_model(self, fbanks: FloatArray) -> list[FloatArray]:
        """fbanks: (batch, frames, MEL_BIN_COUNT). Returns a unit vector for each."""
        outputs = self._session.run(None, {self._input_name: fbanks})[0]
        return [l2_normalize(output) for output in outputs.reshape(len(fbanks), -1)]

    def _compute_features(self, samples: bytes, sample_rate: int, is_wideband: bool) -> FloatArray:
        waveform = np.frombuffer(samples, np.float32)
        waveform = np.resize(waveform, max(len(waveform), MIN_SAMPLE_COUNT))
        if not is_wideband:
            waveform = soxr.resample(waveform, sample_rate, NARROWBAND_SAMPLE_RATE)
            waveform = soxr.resample(waveform, NARROWBAND_SAMPLE_RATE, WIDEBAND_SAMPLE_RATE)
        gain = self.feature_config.sample_scale * TARGET_RMS / (waveform.std() + 1e-12)
        fbank = compute_fbank(waveform * np.float32(gain), self.feature_config.window_type)
        return fbank - fbank.mean(axis=0)
