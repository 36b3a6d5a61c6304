"""Measures which voice commands `spkd bridge wyoming --block --claim` passes whole, through a real daemon.

    python benchmarks/wyoming_block.py SPEECH/dev [--neural MODEL]

SPEECH/dev holds enroll/SPEAKER and, from other sessions, cross/SPEAKER/CLIP. A command is 5 s of the enrolled
speaker: alone, or with 1.5 s of an impostor before or after it.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from load_generator import use_temporary_home

from spkd.audio.files import load_waveform
from spkd.audio.format import AudioFormat
from spkd.bridges.wyoming.command import VoiceCommand
from spkd.bridges.wyoming.verification import CommandVerifier
from spkd.client.aio import AsyncClient
from spkd.library import Voices

AUDIO_FORMAT = AudioFormat(16000)
TARGET_SECONDS, IMPOSTOR_SECONDS = 5.0, 1.5
TIMEOUT_SECONDS = 60
FRAME_LENGTH, ONSET_RMS_RATIO = 320, 0.15


def load_speech(path: Path, seconds: float) -> bytes:
    """s16le, from the onset of speech."""
    waveform = load_waveform(path)
    rms = waveform[: len(waveform) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH).std(axis=1)
    onset = np.argmax(rms > ONSET_RMS_RATIO * rms.max()) * FRAME_LENGTH
    samples = (np.clip(waveform[onset:], -1, 1) * 32767).astype("<i2")
    return samples.tobytes()[: AUDIO_FORMAT.count_bytes(seconds)]


async def does_command_pass(client: AsyncClient, speaker: str, samples: bytes, verify_edges: bool) -> bool:
    command = VoiceCommand(start_time=time.monotonic())
    command.append(AUDIO_FORMAT, samples)
    verifier = CommandVerifier(client, "wyoming", speaker, verify_edges, TIMEOUT_SECONDS)
    attribution = await verifier.attribute_command(command)
    return attribution.speaker == speaker and attribution.end_seconds is None


async def print_pass_rates(clips: dict[str, list[Path]]) -> None:
    speakers = list(clips)
    totals, named_counts, passed_counts = Counter[str](), Counter[str](), Counter[str]()
    async with AsyncClient(timeout=TIMEOUT_SECONDS) as client:
        while (await client.status()).deriving:
            await asyncio.sleep(1)
        for speaker_index, speaker in enumerate(speakers):
            for clip_index, path in enumerate(clips[speaker]):
                impostor_path = clips[speakers[(speaker_index + clip_index + 1) % len(speakers)]][0]
                target, impostor = (
                    load_speech(path, TARGET_SECONDS),
                    load_speech(impostor_path, IMPOSTOR_SECONDS),
                )
                commands = {
                    "target": target,
                    "impostor first": impostor + target,
                    "impostor last": target + impostor,
                }
                for kind, samples in commands.items():
                    totals[kind] += 1
                    named_counts[kind] += await does_command_pass(
                        client, speaker, samples, verify_edges=False
                    )
                    passed_counts[kind] += await does_command_pass(
                        client, speaker, samples, verify_edges=True
                    )
    for kind, total in totals.items():
        print(f"{kind}: of {total}, {named_counts[kind]} named, {passed_counts[kind]} pass whole")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--neural", metavar="MODEL")
    parser.add_argument("--clips", type=int, default=3, help="per speaker")
    parser.add_argument("--speakers", type=int, help="at most this many")
    options = parser.parse_args()

    directories = sorted((options.directory / "cross").iterdir())[: options.speakers]
    clips = {path.name: sorted(path.iterdir())[: options.clips] for path in directories}
    with use_temporary_home():
        voices = Voices(neural=options.neural or False)
        for speaker in clips:
            voices.enroll(speaker, *(options.directory / "enroll").glob(f"{speaker}.*"))
        command = [
            sys.executable,
            "-m",
            "spkd",
            "serve",
            *([f"--neural={options.neural}"] if options.neural else []),
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                asyncio.run(print_pass_rates(clips))
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
