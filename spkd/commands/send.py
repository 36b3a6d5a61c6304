import os
import sys
from pathlib import Path
from typing import BinaryIO, get_args

import click
from msgspec.structs import replace

from spkd.audio.files import open_audio, open_raw_audio
from spkd.audio.format import MAX_CHANNEL_COUNT, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, AudioFormat, Encoding
from spkd.audio.pacing import pace_chunks
from spkd.client import Address, Client
from spkd.commands import options, output
from spkd.protocol import Audio
from spkd.results import Verdict, validate_name


@click.command()
@click.argument("audio", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--stream", metavar="ID", help="The stream's name. [default: send-PID]")
@options.claim
@options.searched_tag
@options.watchlist
@click.option("--realtime", is_flag=True, help="Pace a file as if it were live.")
@click.option(
    "--rate", type=click.IntRange(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE), help="AUDIO is raw samples at this rate."
)
@click.option(
    "--encoding", type=click.Choice(get_args(Encoding.__value__)), default="s16le", help="Of raw samples."
)
@click.option("--channels", type=click.IntRange(1, MAX_CHANNEL_COUNT), default=1, help="Of raw samples.")
@options.channel
@options.as_json
@options.address
def send(
    audio: str,
    stream: str | None,
    claim: str | None,
    tag: str | None,
    watchlist: str | None,
    realtime: bool,
    rate: int | None,
    encoding: Encoding,
    channels: int,
    channel: int | None,
    as_json: bool,
    address: Address,
) -> int:
    """Stream the file AUDIO, or with - the standard input, to the daemon, and print the verdict.

    Exits 0 to accept, 1 to reject and 3 if undecided.
    """
    verdict = send_audio(
        address,
        sys.stdin.buffer if audio == "-" else Path(audio),
        claim,
        tag=tag,
        watchlist=watchlist,
        stream=stream,
        channel=channel,
        raw_format=AudioFormat(rate, encoding, channels) if rate else None,
        speed=1.0 if realtime else None,
    )
    return output.print_verdict(verdict, as_json)


def send_audio(
    address: Address,
    source: Path | BinaryIO,
    claim: str | None,
    *,
    tag: str | None = None,
    watchlist: str | None = None,
    stream: str | None = None,
    channel: int | None = None,
    raw_format: AudioFormat | None = None,
    speed: float | None = None,
) -> Verdict:
    """speed: a multiple of real time, or None for no pacing."""
    stream = validate_name(f"send-{os.getpid()}" if stream is None else stream, "stream")
    warnings: list[str] = []
    name = None if isinstance(source, Path) else "the pipe"
    with Client(address) as client:
        client.status()  # fails before a pipe is read, if there is no daemon
        with (
            open_raw_audio(source, raw_format) if raw_format else open_audio(source, name, warnings.append)
        ) as (audio_format, chunks):
            header = Audio(
                stream,
                **audio_format.select_channel(channel)._asdict(),
                claim=claim,
                tag=tag,
                watchlist=watchlist,
            )
            verdict = client.judge(header, pace_chunks(audio_format, chunks, speed) if speed else chunks)
    return replace(verdict, warnings=warnings + verdict.warnings)
