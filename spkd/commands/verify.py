from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from spkd.address import Address
from spkd.commands import options, output
from spkd.diarization.formats import format_rttm, format_vtt
from spkd.library import Voices
from spkd.results import validate_name
from spkd.scoring.context import SearchScope
from spkd.settings import NeuralSetting


def _add_decision_options(command: Callable[..., int]) -> Callable[..., int]:
    false_accept_rate = options.build_false_accept_rate_option(default=None)
    no_neural = click.option("--no-neural", is_flag=True, help="Use the GMM, even if spkd.toml sets neural.")
    return false_accept_rate(options.neural(no_neural(options.as_json(command))))


def _add_file_options(command: Callable[..., int]) -> Callable[..., int]:
    audio = click.argument("audio_path", metavar="AUDIO", type=options.FILE)
    plot = click.option(
        "--plot",
        "plot_path",
        type=options.NEW_IMAGE,
        help="Plot the scores and decisions: .png, .jpg, .svg or .pdf.",
    )
    return audio(_add_decision_options(plot(options.channel(options.address(command)))))


@click.command()
@click.argument("name")
@_add_file_options
@options.watchlist
def verify(name: str, **arguments: Any) -> int:
    """Say whether NAME speaks in the file AUDIO. Exits 0 to accept, 1 to reject and 3 if undecided.

    With --requests, that daemon's speakers and settings decide.
    """
    return _score_file(validate_name(name, "speaker"), **arguments)


@click.command()
@_add_file_options
@options.searched_tag
@click.option("--rttm", "rttm_path", type=options.NEW_FILE, help="Write who spoke when, as RTTM.")
@click.option("--vtt", "vtt_path", type=options.NEW_FILE, help="Write who spoke when, as WebVTT.")
def identify(**arguments: Any) -> int:
    """Say who speaks in the file AUDIO. Exits 0 with a name, 1 for an unknown speaker and 3 if undecided.

    With --requests, that daemon's speakers and settings decide.
    """
    return _score_file(None, **arguments)


@click.command()
@click.argument("paths", metavar="AUDIO AUDIO", nargs=2, type=options.FILE)
@_add_decision_options
def compare(
    paths: tuple[Path, Path],
    false_accept_rate: float | None,
    neural: NeuralSetting,
    no_neural: bool,
    as_json: bool,
) -> int:
    """Say whether two recordings are of one speaker. Exits 0 if so, 1 if not and 3 if undecided.

    One of them needs 3 seconds of speech. Nothing is stored.
    """
    verdict = _create_voices(false_accept_rate, neural, no_neural).compare(*paths)
    return output.print_verdict(verdict, as_json, show_speakers=False)


def _score_file(
    claim: str | None,
    audio_path: Path,
    false_accept_rate: float | None,
    neural: NeuralSetting,
    no_neural: bool,
    plot_path: Path | None,
    channel: int | None,
    as_json: bool,
    address: Address,
    rttm_path: Path | None = None,
    vtt_path: Path | None = None,
    tag: str | None = None,
    watchlist: str | None = None,
) -> int:
    if address.requests:
        local_options = {
            "--false-accept-rate": false_accept_rate,
            "--neural": neural,
            "--no-neural": no_neural,
            "--plot": plot_path,
            "--rttm": rttm_path,
            "--vtt": vtt_path,
        }
        if given_flags := [flag for flag, value in local_options.items() if value]:
            raise options.build_local_only_error(given_flags[0], address.requests)
        from spkd.commands.send import send_audio  # loads ZeroMQ

        verdict = send_audio(address, audio_path, claim, channel=channel, tag=tag, watchlist=watchlist)
        return output.print_verdict(verdict, as_json)
    voices = _create_voices(false_accept_rate, neural, no_neural)
    if plot_path:
        from spkd.plotting import plot_verdict  # loads matplotlib

        context = voices.create_context(
            claim, output.print_warning, allow_empty=True, scope=SearchScope(tag, watchlist)
        )
        verdict = plot_verdict(context, claim, audio_path, plot_path, channel)
    elif rttm_path or vtt_path:
        verdict = voices.diarize(audio_path, channel=channel, tag=tag)
    elif claim is None:
        verdict = voices.identify(audio_path, channel=channel, tag=tag)
    else:
        verdict = voices.verify(claim, audio_path, channel=channel, watchlist=watchlist)
    if rttm_path:
        rttm_path.write_text(format_rttm(verdict.turns, audio_path.stem), encoding="utf-8")
    if vtt_path:
        vtt_path.write_text(format_vtt(verdict.turns), encoding="utf-8")
    return output.print_verdict(verdict, as_json)


def _create_voices(false_accept_rate: float | None, neural: NeuralSetting, no_neural: bool) -> Voices:
    if neural and no_neural:
        raise click.UsageError("Give --neural or --no-neural, not both.")
    return Voices(
        false_accept_rate=false_accept_rate,
        report_progress=output.report_progress,
        neural=False if no_neural else neural or None,
    )
