"""Decodes audio files and pipes with FFmpeg's libraries, and encodes FLAC."""

import io
import logging
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from spkd.audio.format import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.pcm import decode_waveform, validate_samples
from spkd.errors import SpkdError
from spkd.utils.arrays import FloatArray

log = logging.getLogger(__name__)

HEADERLESS_FORMATS = {
    **dict.fromkeys((".ulaw", ".ul", ".mu", ".ulw"), ("mulaw", 8000)),
    **dict.fromkeys((".alaw", ".al", ".alw"), ("alaw", 8000)),
    **{f".sln{kilohertz}": ("s16le", 1000 * kilohertz) for kilohertz in (12, 16, 24, 32, 48, 96, 192)},
    ".sln": ("s16le", 8000),
    ".sln44": ("s16le", 44100),
}
"""Asterisk's suffixes, with FFmpeg's demuxer and the sample rate."""
CONTAINER_SIGNATURE = re.compile(rb"RIFF....WAVE|....ftyp|FORM....AIF|fLaC|OggS|ID3|\x1aE\xdf\xa3", re.DOTALL)
FILE_CHUNK_SAMPLE_COUNT = 1 << 16
MIN_GAP_SECONDS, MIN_TRUNCATION_SECONDS = 0.05, 0.25
"""Smaller differences come from rounded timestamps and from codec padding."""

_JOINED_FILE_SIGNATURE = re.compile(rb"RIFF....WAVEfmt |\0\0\0.ftyp|\x1aE\xdf\xa3.{1,8}B\x86", re.DOTALL)
_JOINED_FILE_SEARCH_BYTES = 1 << 20
_MIN_PLACEHOLDER_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe state about 2 or 4 GB
# A playlist with an audio file's name must not make FFmpeg open other files or URLs.
_COMMON_OPTIONS = {"protocol_whitelist": "none"}
_SEEKABLE_OPTIONS = {"max_size": str(1 << 17)}  # bytes per WAV packet
# FFmpeg searches the first 32 packets of a WAV file for a compressed stream, at 7 ms each.
_SEEKABLE_WAV_OPTIONS = {"max_probe_packets": "1"}
_PIPE_OPTIONS = {"probesize": "32"}  # for low latency
warnings.filterwarnings("ignore", "The demuxer did not use these options: {'max_size'")

type WarningReporter = Callable[[str], object]


class AudioSource(NamedTuple):
    format: AudioFormat
    chunks: Iterator[bytes]

    def select_channel(self, channel: int | None) -> AudioSource:
        return self._replace(format=self.format.select_channel(channel))


@contextmanager
def open_audio(
    source: Path | BinaryIO, name: str | None = None, report_warning: WarningReporter = log.warning
) -> Iterator[AudioSource]:
    """Decodes incrementally. A file object is read from its position, and is left open.

    Errors, also during iteration, are SpkdErrors that name the file. Damage is skipped, and reported after
    the last chunk.
    """
    name = name or str(source)
    with (
        _open_file(source) as file,
        closing(_FileDecoder(file, name, report_warning).decode_frames()) as frames,
    ):
        yield _convert_frames(frames, name, FILE_CHUNK_SAMPLE_COUNT if file.seekable() else None)


@contextmanager
def open_raw_audio(source: Path | BinaryIO, audio_format: AudioFormat) -> Iterator[AudioSource]:
    """The chunks may end within a PCM frame."""
    with _open_file(source) as file:
        yield AudioSource(audio_format, iter(partial(_FileView(file).read, FILE_CHUNK_SAMPLE_COUNT), b""))


def load_waveform(source: Path | BinaryIO) -> FloatArray:
    """Returns (samples,) mono at 16 kHz."""
    with open_audio(source) as (audio_format, chunks):
        return decode_waveform(audio_format, chunks)


def encode_flac(samples: NDArray[np.int16]) -> bytes:
    """samples: (samples,) at 16 kHz."""
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", rate=WIDEBAND_SAMPLE_RATE, layout="mono", format="s16")
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.rate = WIDEBAND_SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def _open_file(source: Path | BinaryIO) -> AbstractContextManager[BinaryIO]:
    # Given a path, FFmpeg would take "a:b.wav" for a protocol.
    return source.open("rb") if isinstance(source, Path) else nullcontext(source)


class _FileView:
    """A file from its current position on. It has no name, so that FFmpeg goes by the content alone."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start = file, file.tell() if file.seekable() else 0
        self.read, self.seekable = getattr(file, "read1", file.read), file.seekable

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Returns -1 on failure, since PyAV would print an exception that FFmpeg recovers from."""
        try:
            return self._file.seek(offset + self._start * (whence == os.SEEK_SET), whence) - self._start
        except OSError, ValueError:
            return -1

    def peek(self, size: int) -> bytes:
        """Returns nothing for a pipe."""
        if not self.seekable():
            return b""
        data = self._file.read(size)
        self._file.seek(-len(data), os.SEEK_CUR)
        return data


class _FileDecoder:
    """Yields every frame that can be decoded, and keeps account of what is missing."""

    def __init__(self, file: BinaryIO, name: str, report_warning: WarningReporter) -> None:
        self._file, self._name, self._report_warning = file, name, report_warning
        self._decoded_seconds = self._gap_seconds = 0.0
        self._damage_times: list[float] = []  # of each skipped packet or gap, in decoded seconds
        self._is_truncated = False
        self._end_offset = 0  # of the current container's last packet

    def decode_frames(self) -> Generator[av.AudioFrame]:
        view: _FileView | None = _FileView(self._file)
        while view:
            header = view.peek(12)
            if view.seekable() and not header:
                remedy = "rewind it with seek(0)" if self._file.tell() else "record it again"
                raise SpkdError(f"{self._name} is empty; {remedy}", "bad_audio")
            try:
                with self._open_container(view, header) as container:
                    yield from self._decode_container(container, header)
            except av.FFmpegError as error:
                if not self._decoded_seconds:
                    raise self._build_decode_error(error, header) from None
                self._is_truncated = True
                break
            view = self._find_joined_file(view)
        self._report_damage()

    def _open_container(self, view: _FileView, header: bytes) -> InputContainer:
        options = _COMMON_OPTIONS | (_SEEKABLE_OPTIONS if view.seekable() else _PIPE_OPTIONS)
        if view.seekable() and header[8:12] == b"WAVE":
            options |= _SEEKABLE_WAV_OPTIONS
        suffix = Path(self._name).suffix.lower()
        if suffix not in HEADERLESS_FORMATS or CONTAINER_SIGNATURE.match(header):
            return av.open(view, "r", container_options=options)
        demuxer, rate = HEADERLESS_FORMATS[suffix]
        return av.open(view, "r", demuxer, container_options=options | {"sample_rate": str(rate)})

    def _decode_container(self, container: InputContainer, header: bytes) -> Iterator[av.AudioFrame]:
        if not container.streams.audio:
            raise SpkdError(f"{self._name} has no audio track; give an audio file", "bad_audio")
        if container.format.name == "flac":  # by default, a frame with a wrong CRC is decoded as noise
            container.streams.audio[0].codec_context.options = {"err_detect": "crccheck+explode"}
        initial_seconds = self._decoded_seconds + self._gap_seconds
        expected_time = None
        for packet in container.demux(audio=0):
            if packet.size:
                self._end_offset = (packet.pos or 0) + packet.size
            self._is_truncated |= packet.is_corrupt and _states_wav_size(header)  # a short read
            for frame in self._decode_packet(packet):
                if frame.time is not None:
                    if expected_time is not None and frame.time - expected_time > MIN_GAP_SECONDS:
                        self._gap_seconds += frame.time - expected_time
                        self._damage_times.append(self._decoded_seconds)
                    expected_time = frame.time + frame.samples / frame.rate
                self._decoded_seconds += frame.samples / frame.rate
                yield frame
        covered_seconds = self._decoded_seconds + self._gap_seconds - initial_seconds
        self._is_truncated |= _get_stated_seconds(container) - covered_seconds > MIN_TRUNCATION_SECONDS

    def _decode_packet(self, packet: av.Packet[av.AudioStream]) -> list[av.AudioFrame]:
        try:
            return packet.decode()
        except av.FFmpegError:
            self._damage_times.append(self._decoded_seconds)
            return []

    def _find_joined_file(self, view: _FileView) -> _FileView | None:
        """FFmpeg stops at the end of a WAV, MP4 or WebM file, even if another was concatenated to it."""
        if not (self._end_offset and view.seekable()):
            return None
        view.seek(self._end_offset)
        if not (match := _JOINED_FILE_SIGNATURE.search(view.peek(_JOINED_FILE_SEARCH_BYTES))):
            return None
        view.seek(self._end_offset + match.start())
        self._end_offset = 0
        return _FileView(self._file)

    def _report_damage(self) -> None:
        if not self._decoded_seconds:
            return
        if times := self._damage_times:
            first, last = f"{times[0]:.1f}", f"{times[-1]:.1f}"
            location = f"at {first} s" if first == last else f"between {first} and {last} s"
            amount = f"{self._gap_seconds:.1f} s of audio" if self._gap_seconds else "data"
            self._report_warning(f"{self._name}: skipped {amount} that cannot be decoded, {location}")
        if self._is_truncated:
            self._report_warning(f"{self._name} is truncated: only {self._decoded_seconds:.1f} s was decoded")

    def _build_decode_error(self, error: av.FFmpegError, header: bytes) -> SpkdError:
        if header[4:8] == b"ftyp":
            remedy = "it is an MP4 file whose index is damaged or truncated; copy or record it again"
        else:
            remedy = (
                "give WAV, FLAC, Ogg, Opus, MP3, M4A or WebM; for headerless audio, name the file .ulaw, "
                ".alaw, .sln or .sln16, or use `spkd send` with --rate and --encoding"
            )
        return SpkdError(f"cannot decode {self._name} ({error.strerror}); {remedy}", "bad_audio")


def _states_wav_size(header: bytes) -> bool:
    return (
        header.startswith(b"RIFF") and 36 < int.from_bytes(header[4:8], "little") < _MIN_PLACEHOLDER_WAV_SIZE
    )


def _get_stated_seconds(container: InputContainer) -> float:
    """The duration in the header, or 0 where FFmpeg only estimates one from the bit rate."""
    stream, demuxer = container.streams.audio[0], container.format.name
    has_xing_header = demuxer == "mp3" and stream.start_time
    if not (has_xing_header or demuxer.startswith(("flac", "mov", "matroska"))):
        return 0.0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0.0


def _convert_frames(
    frames: Iterator[av.AudioFrame], name: str, chunk_sample_count: int | None
) -> AudioSource:
    """Converts to the first frame's rate and layout. Without `chunk_sample_count`, each frame is a chunk."""
    if (first_frame := next(frames, None)) is None:
        raise SpkdError(f"{name} holds no audio; record it again", "bad_audio")
    rate, layout, is_int16 = first_frame.rate, first_frame.layout, first_frame.format.name == "s16"
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise SpkdError(
            f"{name} has a rate of {rate} Hz; give {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz", "bad_audio"
        )
    audio_format = AudioFormat(rate, "s16le" if is_int16 else "f32le", layout.nb_channels)

    def iter_chunks() -> Iterator[bytes]:
        # Concatenated recordings may differ in format, so each run of frames gets its own resampler.
        for _, run in groupby(chain([first_frame], frames), _get_frame_format):
            resampler = av.AudioResampler("s16" if is_int16 else "flt", layout, rate, chunk_sample_count)
            for frame in chain.from_iterable(map(resampler.resample, chain(run, [None]))):
                data = bytes(memoryview(frame.planes[0])[: frame.samples * audio_format.bytes_per_pcm_frame])
                if not is_int16:
                    validate_samples(data, name)
                yield data

    return AudioSource(audio_format, iter_chunks())


def _get_frame_format(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.rate, frame.format.name, frame.layout.name
