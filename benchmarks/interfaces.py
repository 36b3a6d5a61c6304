"""Times one recording through each interface that takes a whole one, from its first sample to the result.

    python benchmarks/interfaces.py [--speech FILE]

The recording is repeated to each duration, and is sent as fast as the interface accepts it. Its speaker is
the only one enrolled. The Wyoming proxy's upstream server answers at once.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from uuid import uuid4

import aiohttp
import numpy as np
from load_generator import encode_audio, find_free_port, run_spkd, use_temporary_home
from wyoming.asr import Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import async_read_event, async_write_event

from spkd import paths
from spkd.audio.files import load_waveform
from spkd.audio.format import AudioFormat
from spkd.client import Audio
from spkd.client.aio import AsyncClient
from spkd.library import Voices
from spkd.utils.arrays import FloatArray

RATE, REPEAT_COUNT = 16000, 5
DURATIONS_SECONDS = (3, 30, 300)
WYOMING_CHUNK_LENGTH, CONSOLE_CHUNK_LENGTH = 1024, 64_000  # as satellites and the console's page send them
SPEAKER, TOKEN = "alice", uuid4().hex

type Identify = Callable[[FloatArray], Awaitable[str | None]]
"""From a waveform, (samples,) at RATE, to the accepted speaker."""


def split_waveform(waveform: FloatArray, chunk_length: int) -> list[FloatArray]:
    return np.split(waveform, range(chunk_length, len(waveform), chunk_length))


async def identify_in_library(voices: Voices, waveform: FloatArray) -> str | None:
    return voices.identify(waveform, RATE).accepted_speaker


async def identify_in_stream(voices: Voices, chunk_seconds: float, waveform: FloatArray) -> str | None:
    with voices.open_stream(RATE) as stream:
        for chunk in split_waveform(waveform, round(chunk_seconds * RATE)):
            stream.feed(chunk)
        return stream.finish().accepted_speaker


async def identify_in_daemon(client: AsyncClient, waveform: FloatArray) -> str | None:
    return (await client.judge(Audio("recording", RATE, "f32le"), waveform)).accepted_speaker


async def identify_in_console(session: aiohttp.ClientSession, waveform: FloatArray) -> str | None:
    path = f"/api/streams/{uuid4().hex[:8]}"
    for chunk in split_waveform(waveform, CONSOLE_CHUNK_LENGTH):
        async with session.post(f"{path}/audio?rate={RATE}", data=chunk.tobytes()) as response:
            await response.read()
    async with session.post(f"{path}/end") as response:
        return (await response.json())["accepted_speaker"]


async def identify_in_wyoming(port: int, waveform: FloatArray) -> str | None:
    data, chunk_bytes = encode_audio(waveform, AudioFormat(RATE)), 2 * WYOMING_CHUNK_LENGTH
    async with AsyncTcpClient("127.0.0.1", port) as client:
        await client.write_event(AudioStart(RATE, width=2, channels=1).event())
        for start in range(0, len(data), chunk_bytes):
            chunk = AudioChunk(RATE, width=2, channels=1, audio=data[start : start + chunk_bytes])
            await client.write_event(chunk.event())
        await client.write_event(AudioStop().event())
        transcript = await client.read_event()
        return transcript and transcript.data["speaker"]


async def serve_transcripts(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer):
        while event := await async_read_event(reader):
            if AudioStop.is_type(event.type):
                await async_write_event(Transcript("text").event(), writer)


async def open_interfaces(stack: AsyncExitStack, voices: Voices) -> dict[str, Identify]:
    upstream_port, wyoming_port, console_port = (find_free_port() for _ in range(3))
    await stack.enter_async_context(await asyncio.start_server(serve_transcripts, "127.0.0.1", upstream_port))
    os.environ["SPKD_WEB_TOKEN"] = TOKEN
    stack.enter_context(run_spkd("serve", ready_message="listening"))
    addresses = f"--listen=:{wyoming_port}", f"--upstream=127.0.0.1:{upstream_port}"
    stack.enter_context(run_spkd("bridge", "wyoming", *addresses, ready_message="listening"))
    stack.enter_context(run_spkd("bridge", "web", f"--listen=:{console_port}", ready_message="http://"))
    session = aiohttp.ClientSession(
        f"http://127.0.0.1:{console_port}", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    return {
        "`Voices.identify`": partial(identify_in_library, voices),
        "`Voices.open_stream`, 240 ms chunks": partial(identify_in_stream, voices, 0.24),
        "`Voices.open_stream`, 960 ms chunks": partial(identify_in_stream, voices, 0.96),
        "`AsyncClient.judge`": partial(identify_in_daemon, await stack.enter_async_context(AsyncClient())),
        "The console's upload": partial(identify_in_console, await stack.enter_async_context(session)),
        "The Wyoming proxy": partial(identify_in_wyoming, wyoming_port),
    }


async def measure_milliseconds(identify: Identify, waveform: FloatArray) -> float:
    """The median, on the clock."""
    durations = []
    for _ in range(REPEAT_COUNT):
        await asyncio.sleep(0.1)  # so that each run finds the daemon idle
        start_time = time.perf_counter()
        if (speaker := await identify(waveform)) != SPEAKER:
            raise RuntimeError(f"the result names {speaker!r}, not {SPEAKER!r}")
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


async def print_timings(speech: FloatArray) -> None:
    async with AsyncExitStack() as stack:
        stack.enter_context(use_temporary_home())
        (voices := Voices()).enroll(SPEAKER, speech, rate=RATE)
        print("| Milliseconds for", *(f"{seconds} s" for seconds in DURATIONS_SECONDS), sep=" | ", end=" |\n")
        for name, identify in (await open_interfaces(stack, voices)).items():
            cells = [
                f"{await measure_milliseconds(identify, np.resize(speech, seconds * RATE)):,.0f}"
                for seconds in DURATIONS_SECONDS
            ]
            print(f"| {name}", *cells, sep=" | ", end=" |\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, default=paths.BUNDLED_DIRECTORY / "demo/enroll.flac")
    asyncio.run(print_timings(load_waveform(parser.parse_args().speech)))


if __name__ == "__main__":
    main()
