"""The ONNX embedding extractor and its features."""

import hashlib
import json

import numpy as np
import pytest
import soxr

from spkd.features.fbank import compute_fbank
from spkd.library import Voices
from spkd.models.embedding import TARGET_RMS, EmbeddingExtractor, EmbeddingInput, detect_feature_config

from helpers.processes import run_cli
from helpers.resources import (
    HAS_ONNXRUNTIME,
    IMPOSTOR_CLIP,
    NEURAL_MODEL_PATH,
    TARGET_CLIP,
    load_samples,
    needs_neural_model,
)

pytestmark = pytest.mark.usefixtures("enrolled_alice")


def compute_kaldi_fbank(waveform, window_type):
    kaldi = pytest.importorskip("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = 0, window_type, 80
    fbank = kaldi.OnlineFbank(options)
    fbank.accept_waveform(16000, waveform.tolist())
    return np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)], np.float32)


@pytest.mark.parametrize(("window_type", "scale"), [("povey", 1), ("hamming", 32768)])
def test_fbank_equals_kaldis(window_type, scale):
    waveform = load_samples(TARGET_CLIP, "float32") * scale
    expected = compute_kaldi_fbank(waveform, window_type)
    np.testing.assert_allclose(compute_fbank(waveform, window_type), expected, atol=0.01)


@pytest.mark.parametrize(
    ("input_name", "metadata", "expected"),
    [
        ("x", {}, ("povey", 1)),
        ("feats", {}, ("hamming", 32768)),
        ("x", {"framework": "wespeaker", "normalize_samples": "0"}, ("hamming", 32768)),
        ("feats", {"framework": "3d-speaker", "normalize_samples": "1"}, ("povey", 1)),
    ],
)
def test_the_feature_config_follows_the_export(input_name, metadata, expected):
    assert detect_feature_config(input_name, metadata) == expected


@needs_neural_model
def test_a_wespeaker_export_receives_wespeakers_features(spkd_home):
    # Appended protobuf fields are merged. These are two metadata_props entries, each a key and a value.
    model_data = NEURAL_MODEL_PATH.read_bytes() + b"\x72\x16\x0a\x09framework\x12\x09wespeaker"
    model_data += b"\x72\x16\x0a\x11normalize_samples\x12\x010"
    (spkd_home / "model.onnx").write_bytes(model_data)
    extractor = EmbeddingExtractor(spkd_home / "model.onnx")
    waveform = np.pad(load_samples(TARGET_CLIP, "float32")[:32000], 4000)  # silence reaches the log floor
    waveform *= TARGET_RMS / waveform.std()
    fbank = compute_kaldi_fbank(waveform * 32768, "hamming")
    expected = extractor._run_model((fbank - fbank.mean(axis=0))[None])[0]
    assert extractor.extract_embedding(waveform.tobytes(), 16000, True) @ expected > 0.9999
    assert extractor.model_id != f"neural-{hashlib.sha256(model_data).hexdigest()[:12]}"


@needs_neural_model
def test_batching_does_not_change_an_embedding():
    extractor, waveform = EmbeddingExtractor(NEURAL_MODEL_PATH), load_samples(TARGET_CLIP, "float32")
    inputs = [
        EmbeddingInput(waveform[start : start + length].tobytes(), 16000, is_wideband)
        for start, length, is_wideband in ((0, 19200, True), (9000, 23040, True), (30000, 19200, False))
    ]
    expected = [extractor.extract_embedding(*entry) for entry in inputs]
    np.testing.assert_array_equal(extractor.extract_embeddings(inputs), expected)


@pytest.mark.skipif(HAS_ONNXRUNTIME, reason="onnxruntime is installed")
def test_without_the_extra_the_option_says_what_to_install():
    result = run_cli("verify", "alice", TARGET_CLIP, "--neural")
    assert (result.returncode, "spkd[neural]" in result.stderr, "3.14" in result.stderr) == (2, True, True)


@needs_neural_model
def test_earlier_enrollments_work_in_both_bands_and_no_telemetry_is_stored(spkd_home, monkeypatch):
    monkeypatch.setenv("HOME", str(spkd_home))
    verdict = json.loads(
        run_cli("verify", "alice", TARGET_CLIP, "--json", "--neural", NEURAL_MODEL_PATH).stdout
    )
    assert (verdict["decision"], verdict["model"]) == ("accept", "neural")
    assert not (spkd_home / ".cache").exists()
    voices = Voices(neural=NEURAL_MODEL_PATH)
    for clip, decision in ((TARGET_CLIP, "accept"), (IMPOSTOR_CLIP, "reject")):
        assert voices.identify(clip).decision == decision
        assert (
            voices.verify("alice", soxr.resample(load_samples(clip), 16000, 8000), 8000).decision == decision
        )


@needs_neural_model
def test_other_files_are_refused_until_they_are_calibrated_models(spkd_home):
    (spkd_home / "junk.onnx").write_text("junk")
    # An unknown field is valid ONNX with another hash.
    (spkd_home / "other.onnx").write_bytes(NEURAL_MODEL_PATH.read_bytes() + b"\xf8\x07\x01")
    for file_name, cause in (
        ("junk.onnx", "not a speaker-embedding model"),
        ("other.onnx", "spkd calibrate"),
    ):
        result = run_cli("verify", "alice", TARGET_CLIP, "--neural", spkd_home / file_name)
        assert (result.returncode, cause in result.stderr) == (2, True)
