"""Collects live audio for an enrollment, and measures its speech as it arrives."""

from typing import NamedTuple

from spkd.audio.buffer import AudioBuffer
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.pcm import MonoConverter, decode_waveform
from spkd.audio.resampling import create_storage_resampler
from spkd.engine import Engine, Stream
from spkd.enrollment_rules import RECOMMENDED_ENROLLMENT_SPEECH_SECONDS, check_enrollment_duration
from spkd.models.bundle import ModelBundle
from spkd.models.calibration import UNCALIBRATED
from spkd.models.gallery import SpeakerGallery
from spkd.scoring.batch_result import BatchResult
from spkd.scoring.context import ScoringContext
from spkd.utils.arrays import FloatArray

_MONO_FORMAT = AudioFormat(WIDEBAND_SAMPLE_RATE, "f32le")


class EnrollmentProgress(NamedTuple):
    """In seconds. The first two are named as in a `score` event."""

    speech: float
    speech_needed: float  # until the recommended duration
    audio: float
    silence: float  # since the last speech


class EnrollmentRecorder:
    def __init__(self, bundle: ModelBundle, audio_format: AudioFormat) -> None:
        self._converter = MonoConverter(audio_format, create_storage_resampler)
        self._data = bytearray()
        self._stream = _SpeechCountingStream(AudioBuffer(_MONO_FORMAT))
        self._engine = Engine(ScoringContext(bundle, UNCALIBRATED, SpeakerGallery(bundle, {})))
        self._engine.open_stream(self._stream, claims=[])

    @property
    def progress(self) -> EnrollmentProgress:
        speech_seconds, audio_seconds = self._stream.speech_seconds, self._stream.buffer.total_seconds
        return EnrollmentProgress(
            speech=round(speech_seconds, 2),
            speech_needed=round(max(0.0, RECOMMENDED_ENROLLMENT_SPEECH_SECONDS - speech_seconds), 2),
            audio=audio_seconds,
            silence=round(max(0.0, audio_seconds - self._stream.last_speech_seconds), 3),
        )

    def append_audio(self, data: bytes) -> None:
        """data: whole PCM frames."""
        mono_data = self._converter.convert_chunk(data).tobytes()
        check_enrollment_duration((len(self._data) + len(mono_data)) / _MONO_FORMAT.bytes_per_second)
        self._data += mono_data
        self._stream.buffer.append(mono_data)
        self._engine.drain_stream(self._stream)

    def get_waveform(self) -> FloatArray:
        """Returns (samples,) at 16 kHz: the audio so far, less the resampler's delay."""
        return decode_waveform(_MONO_FORMAT, [self._data])


class _SpeechCountingStream(Stream):
    observes_batches = True
    speech_seconds = last_speech_seconds = 0.0

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        speech_seconds = batch.speech_seconds[stream_index]
        self.speech_seconds += float(speech_seconds.sum())
        self.last_speech_seconds = float(
            end_seconds[speech_seconds > 0].max(initial=self.last_speech_seconds)
        )
