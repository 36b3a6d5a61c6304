"""Measures how often a household's voice commands are named, through a real daemon and its history.

    python benchmarks/household.py SPEECH/dev [--neural MODEL] [--households N] [--commands N]

Each household of four has a room. Its members give twelve commands each, which are labelled in the history.
Their commands from another session are then named as the Wyoming proxy names them. A command is 1.5 to 3 s of
read speech with long pauses shortened, from a random position in the room, with noise 15 to 25 dB down.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import load_generator
import numpy as np
from scipy import ndimage, signal

from spkd import paths, protocol
from spkd.audio.files import load_waveform
from spkd.bridges.attribution import get_first_speaker
from spkd.client import Audio, Client, Verdict
from spkd.results import HistoryRecord
from spkd.utils.arrays import FloatArray

SAMPLE_RATE, FRAME_LENGTH = 16000, 320
MEMBER_COUNT, ENROLLMENT_COMMAND_COUNT = 4, 12
COMMAND_SECONDS, SNR_DB, INTERFERER_DB = (1.5, 3.0), (15, 25), -10
PADDING_SAMPLE_COUNTS = (4000, 8000)
"""Of noise, before and after a command: a satellite stops only once the speaker has."""
SPEECH_RMS_RATIO, MAX_PAUSE_FRAME_COUNT = 0.05, 15
TIMEOUT_SECONDS = 600


def load_speech(clip_paths: Sequence[Path]) -> FloatArray:
    """Returns (samples,), with long pauses shortened."""
    waveform = np.concatenate([load_waveform(path) for path in clip_paths])
    frames = waveform[: len(waveform) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH)
    rms = frames.std(axis=1)
    is_speech = rms > SPEECH_RMS_RATIO * np.quantile(rms, 0.95)
    return frames[ndimage.maximum_filter1d(is_speech, MAX_PAUSE_FRAME_COUNT)].ravel()


class Room:
    def __init__(self, directory: Path, noises: Sequence[FloatArray], rng: np.random.Generator) -> None:
        self._responses = [load_waveform(path) for path in sorted(directory.iterdir())]
        self._noises, self._rng = noises, rng

    def record_commands(
        self, speech: FloatArray, count: int, interferer: FloatArray | None = None
    ) -> list[bytes]:
        """Cuts commands from evenly spaced positions in `speech`. Returns each as f32le."""
        rng, commands = self._rng, []
        for index in range(count):
            length = int(rng.uniform(*COMMAND_SECONDS) * SAMPLE_RATE)
            start = index * (len(speech) - length) // (count - 1)
            padded = np.pad(speech[start : start + length], PADDING_SAMPLE_COUNTS)
            mixture = self._reverberate(padded)
            mixture /= mixture[PADDING_SAMPLE_COUNTS[0] :][:length].std()
            noise = self._cut_excerpt(self._noises[rng.integers(len(self._noises))], len(mixture))
            mixture += noise / noise.std() * 10 ** (-rng.uniform(*SNR_DB) / 20)
            if interferer is not None:
                other = self._reverberate(self._cut_excerpt(interferer, len(mixture)))
                mixture += other / other.std() * 10 ** (INTERFERER_DB / 20)
            commands.append((0.03 * mixture).astype("<f4").tobytes())
        return commands

    def _cut_excerpt(self, waveform: FloatArray, length: int) -> FloatArray:
        return np.resize(np.roll(waveform, self._rng.integers(len(waveform))), length)

    def _reverberate(self, waveform: FloatArray) -> FloatArray:
        response = self._responses[self._rng.integers(len(self._responses))]
        return signal.fftconvolve(waveform, response)[: len(waveform)]


def judge_command(client: Client, stream: str, command: bytes) -> Verdict:
    return client.judge(Audio(stream, rate=SAMPLE_RATE, encoding="f32le"), command)


def wait_for_records(client: Client, stream: str, count: int) -> list[HistoryRecord]:
    request = protocol.HistoryRequest(stream=stream)
    while len(records := client.send_request(request, protocol.HistoryPage).records) < count:
        time.sleep(0.2)
    return records


def enroll_household(client: Client, commands: dict[str, list[bytes]]) -> Counter[str]:
    """Each member's commands have a stream of their own, which gives the true labels. Counts the grouping."""
    for name, member_commands in commands.items():
        for command in member_commands:
            judge_command(client, name, command)
    records = {name: wait_for_records(client, name, ENROLLMENT_COMMAND_COUNT) for name in commands}
    groups = client.send_request(protocol.HistoryGroupsRequest(), protocol.HistoryGroups).groups
    group_sizes = [Counter(record.stream for record in group) for group in groups]
    for name, member_records in records.items():
        request = protocol.CorrectRequest(records=[record.id for record in member_records], speaker=name)
        client.send_request(request, Verdict)
    while client.status().deriving:
        time.sleep(0.5)
    largest_count = sum(
        max((sizes[name] for sizes in group_sizes if sizes.most_common(1)[0][0] == name), default=0)
        for name in commands
    )
    mixed_count = sum(sizes.total() - max(sizes.values()) for sizes in group_sizes)
    return Counter(
        {
            "in the speaker's largest group": largest_count,
            "in another speaker's group": mixed_count,
            "in neither": len(commands) * ENROLLMENT_COMMAND_COUNT - largest_count - mixed_count,
        }
    )


def count_names(client: Client, speaker: str, commands: Sequence[bytes]) -> Counter[str]:
    names = [get_first_speaker(judge_command(client, "wyoming", command)) for command in commands]
    return Counter(
        "unnamed" if name is None else "named rightly" if name == speaker else "named wrongly"
        for name in names
    )


def measure_household(
    directory: Path, members: Sequence[str], outsiders: Sequence[str], room: Room, options: argparse.Namespace
) -> dict[str, Counter[str]]:
    """outsiders: the interfering talker and the guest."""

    def load_enrollment_session(name: str) -> FloatArray:
        return load_speech(sorted(directory.glob(f"enroll/{name}.*")))

    interferer, guest = map(load_enrollment_session, outsiders)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with load_generator.use_temporary_home():
        paths.get_config_path().write_text("[history]\ndays = 1\naudio = true\n")
        arguments = [f"--neural={options.neural}"] if options.neural else []
        with (
            load_generator.run_daemon(*arguments, is_pinned=False),
            Client(timeout=TIMEOUT_SECONDS) as client,
        ):
            commands = {
                name: room.record_commands(load_enrollment_session(name), ENROLLMENT_COMMAND_COUNT)
                for name in members
            }
            counts["Grouping of the labelled commands"] = enroll_household(client, commands)
            for name in members:
                speech = load_speech(sorted(directory.glob(f"cross/{name}/*")))
                counts["One talker"] += count_names(
                    client, name, room.record_commands(speech, options.commands)
                )
                counts["Another talker 10 dB down"] += count_names(
                    client, name, room.record_commands(speech, options.commands, interferer)
                )
            counts["A guest"] = count_names(client, "", room.record_commands(guest, options.commands))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--neural", metavar="MODEL")
    parser.add_argument("--households", type=int, default=10)
    parser.add_argument("--commands", type=int, default=10, help="for each member and condition")
    options = parser.parse_args()

    directory, rng = options.directory, np.random.default_rng(0)
    speakers = rng.permutation(sorted(path.name for path in directory.glob("cross/*"))).tolist()
    noises = [load_waveform(path) for path in sorted(directory.glob("noise/steady/*"))]
    rooms = sorted(directory.glob("rooms/*"))
    households = list(
        batched(speakers[: len(speakers) // MEMBER_COUNT * MEMBER_COUNT], MEMBER_COUNT, strict=True)
    )
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for index, members in enumerate(households[: options.households]):
        outsiders = rng.choice([name for name in speakers if name not in members], 2, replace=False).tolist()
        room = Room(rooms[index % len(rooms)], noises, rng)
        print(f"After household {index + 1}:")
        for condition, counts in measure_household(directory, members, outsiders, room, options).items():
            (total := totals[condition]).update(counts)
            outcomes = (
                f"{count} {outcome} ({count / total.total():.1%})" for outcome, count in total.most_common()
            )
            print(f"  {condition}: {', '.join(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
