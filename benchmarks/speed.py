"""Measures spkd and its peers in one run, on one core, on the same speech.

    python benchmarks/speed.py [--speech DIRECTORY] [--plot FILE] [PART...]

DIRECTORY holds SPEAKER/CLIP files of real speech; without it, the demo's synthetic voices are used. Kaldi is
measured if its tools are on the PATH. It needs Linux, two idle cores and the `bench` dependency group.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gc
import shutil
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import click
import load_generator
import numpy as np
import peers
from load_generator import CLI_COMMAND, LiveResult, use_temporary_home
from synthetic_store import adapt_source_models, fill_store

from spkd import paths
from spkd.audio.files import load_waveform
from spkd.audio.format import AudioFormat
from spkd.client import Client
from spkd.evaluation.corpus import group_by_speaker
from spkd.library import Voices
from spkd.models.embedding import EmbeddingExtractor
from spkd.models.loading import load_bundle
from spkd.protocol import Audio
from spkd.storage.speaker_store import SpeakerStore
from spkd.utils.arrays import FloatArray

WIDEBAND = AudioFormat(16000)
SPEAKER_COUNT, CLIP_SECONDS = 10, 12
SMALL_SPEAKER_COUNT, LARGE_SPEAKER_COUNT = 100, 100_000


def use_store(path: Path) -> AbstractContextManager[object]:
    return patch.dict(os.environ, SPKD_STORE=str(path))


class Benchmark:
    def __init__(
        self,
        speech: Path | None,
        directory: Path,
        seconds: float,
        neural: Path | None,
        large_store: Path | None,
    ) -> None:
        self.large_store = large_store
        self.directory, self.seconds, self.neural_model = directory, seconds, neural
        demo = paths.BUNDLED_DIRECTORY / "demo"
        files = group_by_speaker(speech) if speech else {"linda": [demo / "enroll.flac", demo / "owner.flac"]}
        audio = {
            name: np.concatenate([load_waveform(path) for path in speaker_data[:8]])
            for name, speaker_data in files.items()
        }
        self.speech = np.concatenate(list(audio.values()))
        size = CLIP_SECONDS * 16000
        self.clips = list(np.resize(self.speech, (300, size)))
        self.voices = list(audio.items())[:SPEAKER_COUNT]
        self._enroll_voices()
        self.bundle, self.speaker = load_bundle(), self.voices[0][0]
        self.kaldi_speed: float | None = None
        self.results_by_stream_count: dict[int, LiveResult] = {}

    def _report_speed(self, description: str, speed: float, details: str = "") -> None:
        ratio = f" = {speed / self.kaldi_speed:.2f} K" if self.kaldi_speed else ""
        print(f"{description:<58}{speed:8,.0f} s/s{ratio}  {details}".rstrip(), flush=True)

    def _measure_load(
        self,
        description: str,
        stream_count: int,
        audio_format: AudioFormat = WIDEBAND,
        packet_seconds: float = 0.1,
        has_claims: bool = True,
        watchlist: str | None = None,
    ) -> LiveResult:
        voices = [(name if has_claims else None, audio) for name, audio in self.voices]
        result = load_generator.measure_live_streams(
            voices, stream_count, audio_format, packet_seconds, self.seconds, watchlist=watchlist
        )
        latency_text = (
            f"latency {result.median_ms:.0f} ms, p99 {result.p99_ms:.0f} ms, {result.megabytes:.0f} MB"
        )
        self._report_speed(f"{stream_count} live streams, {description}", result.speed, latency_text)
        return result

    def measure_peers(self) -> None:
        self.kaldi_speed = peers.measure_kaldi(self.clips, self.directory)
        if self.kaldi_speed:
            self._report_speed("Kaldi's GMM tools (K), whole files, no cohort", self.kaldi_speed)
        self._report_speed(
            "python_speech_features with scikit-learn, no cohort", peers.measure_scikit_learn(self.clips[:40])
        )
        scored = np.mean(
            [len(self.bundle.front_end.extract_utterance_features(clip).features) for clip in self.clips[:40]]
        )
        self._report_speed(
            "The arithmetic floor",
            peers.measure_arithmetic_floor(self.clips, self.bundle, scored / CLIP_SECONDS),
        )

    def measure_streams(self) -> None:
        self.results_by_stream_count[500] = self._measure_load("16 kHz, 100 ms packets", 500)

    def measure_scaling(self) -> None:
        for multiple in (0.1, 1.0, 1.5, 2.0):
            count = round(multiple * (self.kaldi_speed or 1000))
            self.results_by_stream_count[count] = self._measure_load("16 kHz, 100 ms packets", count)

    def measure_formats(self) -> None:
        self._measure_load(
            "8 kHz mu-law, 20 ms packets",
            round(0.75 * (self.kaldi_speed or 1000)),
            AudioFormat(8000, "mulaw"),
            0.02,
        )
        self._measure_load(
            "48 kHz stereo, 100 ms packets",
            round(0.75 * (self.kaldi_speed or 1000)),
            AudioFormat(48000, channels=2),
        )

    def measure_identification(self) -> None:
        claimed_result = self.results_by_stream_count.get(500) or self._measure_load("claimed", 500)
        result = self._measure_load(f"identified among {len(self.voices)}", 500, has_claims=False)
        print(f"    {claimed_result.speed / result.speed:.2f} times the cost of a claimed stream")

    def measure_large(self) -> None:
        if not self.large_store:
            print("A large store: not measured, as no --large-store was given")
            return
        with use_store(self.directory / "small.db"):
            self._fill_store(SMALL_SPEAKER_COUNT)
            small_costs = self._measure_enrollment_costs()
        with use_store(self.large_store):
            self._fill_store(LARGE_SPEAKER_COUNT)
            for source, small, large in zip(
                ("by a command", "through it"), small_costs, self._measure_enrollment_costs(), strict=True
            ):
                print(
                    f"The daemon's CPU for an enrollment {source}: "
                    f"{small * 1e3:.1f} ms at {SMALL_SPEAKER_COUNT}, "
                    f"{large * 1e3:.1f} ms at {LARGE_SPEAKER_COUNT:,} = {large / small:.2f} times"
                )
            start_time = time.perf_counter()
            with load_generator.run_daemon() as pid:
                seconds, megabytes = (
                    time.perf_counter() - start_time,
                    load_generator.get_resident_megabytes(pid),
                )
            print(f"{LARGE_SPEAKER_COUNT:,} speakers: start-up {seconds:.2f} s, {megabytes:.0f} MB")
            self._enroll_voices()
            try:
                claimed_result = self._measure_load("claimed", 500)
                for description, options in (
                    ("with a watch list of 1,000", {"watchlist": "first-1000"}),
                    (f"identified among {LARGE_SPEAKER_COUNT:,}", {"has_claims": False}),
                ):
                    result = self._measure_load(description, 500, **options)
                    print(f"    {claimed_result.speed / result.speed:.2f} times the cost of a claimed stream")
            finally:
                for name, _ in self.voices:
                    Voices().forget(name)

    def _enroll_voices(self) -> None:
        for name, audio in self.voices:
            Voices().enroll(name, audio[: 30 * 16000], rate=16000, existing="replace")

    def _fill_store(self, count: int) -> None:
        sources = adapt_source_models(self.bundle, [paths.BUNDLED_DIRECTORY / "demo/stranger.flac"])
        with SpeakerStore() as store:
            fill_store(store, self.bundle, sources, count)

    def _measure_enrollment_costs(self) -> FloatArray:
        """The daemon's median CPU seconds when another process enrolls, and when it does so itself."""
        audio, costs = self.voices[0][1][: 30 * 16000], []
        header = Audio("enrollment", 16000, "f32le", enroll="timed", existing="replace")
        with load_generator.run_daemon() as pid, Client(timeout=60) as client:
            for _ in range(11):
                checkpoints = [load_generator.get_cpu_seconds(pid)]
                Voices().enroll("timed", audio, rate=16000, existing="replace")
                client.status()  # makes the daemon read the change
                time.sleep(0.1)
                checkpoints.append(load_generator.get_cpu_seconds(pid))
                client.judge(header, audio.tobytes())
                time.sleep(0.1)
                costs.append(np.diff([*checkpoints, load_generator.get_cpu_seconds(pid)]))
            client.forget("timed")
        return np.median(costs, axis=0)

    def measure_commands(self) -> None:
        def time_cli(*arguments: object) -> float:
            return min(load_generator.time_command((*CLI_COMMAND, *arguments))[0] for _ in range(3))

        def write_speech(seconds: int, repeat_count: int = 1) -> Path:
            return peers.write_wav(
                self.directory / "speech.wav", np.resize(self.speech, seconds * 16000), repeat_count
            )

        def write_conversation() -> Path:
            rng, turns = np.random.default_rng(0), []
            for voice_index in rng.integers(len(self.voices), size=1000):
                audio, length = self.voices[voice_index][1], rng.integers(2 * 16000, 8 * 16000)
                turns.append(audio[rng.integers(len(audio) - length) :][:length])
            return peers.write_wav(self.directory / "speech.wav", np.concatenate(turns)[: 3600 * 16000])

        for hours in (1, 10):
            self._report_speed(
                f"spkd verify on {hours} h of WAV",
                hours * 3600 / time_cli("verify", self.speaker, write_speech(3600, hours)),
            )
        seconds = time_cli("identify", write_conversation(), "--rttm", self.directory / "turns.rttm")
        self._report_speed(f"spkd identify --rttm on 1 h of {len(self.voices)} voices", 3600 / seconds)
        print(f"spkd verify on 10 s: {time_cli('verify', self.speaker, write_speech(10)):.2f} s")
        for seconds in (30, 300):
            print(
                f"spkd enroll on {seconds} s: "
                f"{time_cli('enroll', 'timed', write_speech(seconds), '--replace', '--force'):.2f} s"
            )
        Voices().forget("timed")
        with load_generator.run_daemon():
            print(f"spkd --help: {time_cli('--help'):.2f} s; spkd status: {time_cli('status'):.2f} s")
            print(f"spkd send on 600 s: {time_cli('send', write_speech(600)):.2f} s")

    def _describe_cpu_usage(self, pid: int) -> str:
        time.sleep(load_generator.WARM_UP_SECONDS)
        before = load_generator.get_cpu_seconds(pid)
        time.sleep(self.seconds)
        return f"{(load_generator.get_cpu_seconds(pid) - before) / self.seconds:.2%} of a core"

    def measure_idle(self) -> None:
        with load_generator.run_daemon() as pid, Client(timeout=60) as client:
            print(
                f"No streams: {self._describe_cpu_usage(pid)}, "
                f"{load_generator.get_resident_megabytes(pid):.0f} MB"
            )
            header, memory = Audio("day", 16000, claim=self.speaker), []
            minute = load_generator.encode_audio(np.resize(self.speech, 60 * 16000), WIDEBAND)
            for _ in range(24):
                for _ in range(60):
                    client.send(header, minute)
                    client.sync("day")
                memory.append(load_generator.get_resident_megabytes(pid))
            day = ", ".join(f"{memory[hour - 1]:.1f}" for hour in (1, 12, 24))
            print(f"One stream, after 1, 12 and 24 h of audio: {day} MB")
        if len(self.results_by_stream_count) > 1:
            counts = [count for count, result in self.results_by_stream_count.items() if result.speed > 0]
            slope = np.polyfit(
                counts, [self.results_by_stream_count[count].megabytes for count in counts], 1
            )[0]
            print(f"Memory for each live stream: {1000 * slope:.0f} kB")

    def measure_microphone(self) -> None:
        if not shutil.which("pulseaudio"):
            print("One microphone: not measured, as pulseaudio is not installed")
            return
        sys.path.append(str(Path(__file__).parent.parent / "tests"))
        from helpers.microphone import VirtualMicrophone

        microphone = VirtualMicrophone(self.directory)
        os.environ |= microphone.environment
        player = microphone.play(
            peers.write_wav(self.directory / "speech.wav", np.resize(self.speech, 120 * 16000))
        )
        try:
            with load_generator.run_daemon("--mic") as pid:
                print(f"One microphone, with its capture process: {self._describe_cpu_usage(pid)}")
        finally:
            player.kill()
            microphone.stop()

    def measure_neural(self) -> None:
        if not self.neural_model:
            print("The neural check: not measured, as no --neural was given")
            return

        extractor, windows = EmbeddingExtractor(self.neural_model), np.resize(self.speech, (40, 48000))
        start = time.process_time()
        for window in windows:
            extractor.extract_embedding(window.tobytes(), 16000, True)
        sliding_window_speed = 0.5 * len(windows) / (time.process_time() - start)
        self._report_speed("The neural model on a 3 s window every 0.5 s", sliding_window_speed)
        neural_voices = Voices(neural=self.neural_model)
        for name, audio in self.voices:
            neural_voices.verify(name, audio[:48000], 16000)  # stores the speaker's embeddings
        result = load_generator.measure_live_streams(
            self.voices, 40, WIDEBAND, 0.1, 60, 0, ("--neural", str(self.neural_model))
        )
        self._report_speed(
            "40 live streams, --neural, one turn of 60 s",
            result.speed,
            f"{result.speed / sliding_window_speed:.1f} times that",
        )

    def save_plot(self, file: Path) -> None:
        from matplotlib.figure import Figure

        counts = sorted(self.results_by_stream_count)
        speed, median, p99, _ = np.transpose([self.results_by_stream_count[count] for count in counts])
        left, right = (figure := Figure((9, 3.2), dpi=90, layout="constrained")).subplots(1, 2)
        left.plot(counts, speed, "o-", label="spkd, through its sockets")
        if self.kaldi_speed:
            left.axhline(self.kaldi_speed, color="grey", linestyle="--", label="Kaldi, on files")
        right.plot(counts, p99, "o-", label="99th percentile")
        right.plot(counts, median, "o-", label="median")
        for axes, label in ((left, "Seconds of audio a CPU second"), (right, "From packet to score (ms)")):
            axes.set(xlabel="Live streams on one core", ylabel=label, xlim=0, ylim=0)
            axes.legend()
        figure.savefig(file)


PARTS = (
    "peers",
    "streams",
    "scaling",
    "formats",
    "identification",
    "large",
    "commands",
    "idle",
    "microphone",
    "neural",
)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--speech", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw speed and latency here.")
@click.option("--neural", type=click.Path(exists=True, path_type=Path), help="An ONNX model for that part.")
@click.option(
    "--large-store",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A store for that part: 21 GB, filled once.",
)
@click.option("--seconds", default=10.0, show_default=True, help="How long each live load is measured.")
def main(
    parts: tuple[str, ...],
    speech: Path | None,
    plot: Path | None,
    seconds: float,
    neural: Path | None,
    large_store: Path | None,
) -> None:
    os.sched_setaffinity(0, {load_generator.LOAD_CORE})
    # Two cores are often one core's two threads, so the lighter this process is, the less it slows the other.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()  # this process's own pauses would be counted as the daemon's latency
    with use_temporary_home() as directory:
        benchmark = Benchmark(speech, directory, seconds, neural, large_store)
        for part in parts or PARTS:
            getattr(benchmark, f"measure_{part}")()
        if plot and benchmark.results_by_stream_count:
            benchmark.save_plot(plot)


if __name__ == "__main__":
    main()
