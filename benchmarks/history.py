"""Measures the daemon's CPU time for 500 live streams with the history and its audio on, against off.

    python benchmarks/history.py [--seconds N]

Two daemons receive the same 100 ms packets in turn, so other load affects both alike. The sender
keeps real time, or waits for the slower daemon.
"""

import argparse
import os
import sys
import time
from contextlib import ExitStack

import load_generator
import msgspec
import numpy as np
import zmq
from load_generator import use_temporary_home

from spkd import paths, protocol
from spkd.audio.files import load_waveform
from spkd.audio.format import AudioFormat
from spkd.client import Audio
from spkd.daemon.liveness import STALL_TIMEOUT_SECONDS
from spkd.history.store import MAX_AUDIO_BYTES, AudioClip, HistoryEntry, HistoryStore, format_record_time
from spkd.library import Voices
from spkd.results import HistoryRecord
from spkd.settings import HistorySettings
from spkd.storage.speaker_store import SpeakerStore

STREAM_COUNT, PACKET_SECONDS = 500, 0.1
AUDIO_FORMAT = AudioFormat(16000)
CLIP_DIRECTORY = paths.BUNDLED_DIRECTORY / "demo"
CLI_COMMAND = (
    sys.executable,
    "-c",
    "import spkd.commands, spkd.daemon.load_monitor as m; m.OVERLOAD_THRESHOLD = 2; spkd.commands.main()",
)
"""Never refuses a stream as overloaded, which a daemon would on a busy machine."""
WARM_UP_ROUND_COUNT = 100
CALL_SECONDS = (60, 10)
"""All of a 10 s call's audio is written, so that is the most that 500 streams can write."""


def fill_history() -> None:
    """To its bound, so that each new clip also erases an old one, as in a daemon that has run for a while."""
    record = HistoryRecord(
        time=format_record_time(time.time()),
        kind="stream",
        stream="earlier",
        decision="undecided",
        speaker=None,
        score=0.0,
        llr=0.0,
        speech=0.0,
        reason="unsure",
    )
    clip = AudioClip(AUDIO_FORMAT, os.urandom(AUDIO_FORMAT.count_bytes(10)))
    with SpeakerStore() as store, HistoryStore(store) as history:
        history.apply_settings(HistorySettings(days=1, audio=True))
        history.add_entries([HistoryEntry(record, clip)] * (MAX_AUDIO_BYTES // len(clip.data)))


def start_daemon(stack: ExitStack, has_history: bool) -> tuple[int, zmq.Socket[bytes]]:
    stack.enter_context(use_temporary_home())
    Voices().enroll("linda", CLIP_DIRECTORY / "enroll.flac")
    if has_history:
        paths.get_config_path().write_text("[history]\ndays = 1\naudio = true\n")
        fill_history()
    pid = stack.enter_context(load_generator.run_daemon(is_pinned=False, cli_command=CLI_COMMAND))
    dealer = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
    dealer.connect(paths.get_default_endpoint("requests"))
    return pid, dealer


def send_round(
    dealer: zmq.Socket[bytes], packets: list[bytes], round_index: int, call_round_count: int
) -> None:
    """One packet on each stream, then a request that marks the round's end. Calls end at even intervals."""
    for stream_index in range(STREAM_COUNT):
        call_index, position = divmod(
            round_index + stream_index * call_round_count // STREAM_COUNT, call_round_count
        )
        stream = f"{stream_index}-{call_index}"
        dealer.send(msgspec.json.encode(Audio(stream, rate=AUDIO_FORMAT.rate, claim="linda")), zmq.SNDMORE)
        dealer.send(packets[(position + stream_index) % len(packets)])
        if position == call_round_count - 1:
            dealer.send(msgspec.json.encode(protocol.EndRequest(stream)))
    dealer.send(msgspec.json.encode(protocol.SpeakersRequest()))


def wait_for_round(dealer: zmq.Socket[bytes]) -> None:
    while (reply := dealer.recv_json())["op"] != "speakers":
        if not reply["ok"]:
            raise RuntimeError(reply)


def measure_calls(call_seconds: int, seconds: float) -> None:
    data = load_generator.encode_audio(load_waveform(CLIP_DIRECTORY / "enroll.flac"), AUDIO_FORMAT)
    size = AUDIO_FORMAT.count_bytes(PACKET_SECONDS)
    packets = [data[start : start + size] for start in range(0, len(data) - size, size)]
    with ExitStack() as stack:
        pids, dealers = zip(*(start_daemon(stack, has_history) for has_history in (False, True)), strict=True)
        for round_index in range(WARM_UP_ROUND_COUNT + round(seconds / PACKET_SECONDS)):
            if round_index == WARM_UP_ROUND_COUNT:
                start_cpu_seconds, start_time = (
                    np.array([*map(load_generator.get_cpu_seconds, pids)]),
                    time.time(),
                )
            round_start_time = time.monotonic()
            for dealer in dealers:
                send_round(dealer, packets, round_index, round(call_seconds / PACKET_SECONDS))
                wait_for_round(dealer)
            elapsed_seconds = time.monotonic() - round_start_time
            if elapsed_seconds > STALL_TIMEOUT_SECONDS:
                # Each stall would end a turn on every stream, and so add 500 records.
                sys.exit(
                    f"a round took {elapsed_seconds:.1f} s, so the streams stalled; use an idler machine"
                )
            time.sleep(max(0, PACKET_SECONDS - elapsed_seconds))
        off_seconds, on_seconds = np.array([*map(load_generator.get_cpu_seconds, pids)]) - start_cpu_seconds
        off_megabytes, on_megabytes = map(load_generator.get_resident_megabytes, pids)
        with SpeakerStore() as store, HistoryStore(store) as history:
            records = [
                record
                for record in history.list_records(limit=10**6)
                if record.time > format_record_time(start_time)
            ]
        print(
            f"{call_seconds} s calls: {off_seconds:.2f} CPU s off, {on_seconds:.2f} on: "
            f"{on_seconds / off_seconds:.2f} times; "
            f"{off_megabytes:.0f} and {on_megabytes:.0f} MB; {len(records)} records with "
            f"{sum(record.audio for record in records):.0f} s of audio; "
            f"{seconds:g} s took {time.time() - start_time:.0f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of audio on each stream")
    parser.add_argument("--call-seconds", type=int, nargs="+", default=CALL_SECONDS)
    options = parser.parse_args()
    for call_seconds in options.call_seconds:
        measure_calls(call_seconds, options.seconds)


if __name__ == "__main__":
    main()
