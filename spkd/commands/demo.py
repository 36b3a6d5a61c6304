import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import click

from spkd import paths
from spkd.client import Address, Subscriber
from spkd.commands import output
from spkd.commands.send import send_audio
from spkd.errors import SpkdError
from spkd.library import Voices
from spkd.protocol import DecisionEvent, ScoreEvent, StreamEvent

CLIP_DIRECTORY = paths.BUNDLED_DIRECTORY / "demo"
TARGET_SPEAKER = "linda"
CAPTIONS_BY_CLIP = {
    "owner": "The enrolled voice says something new.",
    "stranger": "Another voice claims to be her.",
    "handover": "She starts, and the other voice takes over.",
}
PLAYBACK_SPEED = 2.5
START_TIMEOUT_SECONDS, EVENT_TIMEOUT_SECONDS = 20, 5
BAR_WIDTH, BAR_CHARACTERS_PER_NAT = 20, 1.5


@click.command()
@click.option("--web", is_flag=True, help="Show them in the browser console, until Ctrl-C.")
def demo(web: bool) -> None:
    """Run a real daemon, sender and subscriber on bundled, synthetic voices.

    It needs no microphone or network, and does not use your own speakers.
    """
    with TemporaryDirectory(prefix="spkd-") as home_directory:
        os.environ["SPKD_HOME"] = home_directory
        os.environ.pop("SPKD_STORE", None)
        click.echo("These voices are synthetic, and the model was not trained on them.")
        if web:
            _run_web_demo()
            return
        with _start_daemon() as subscriber, ThreadPoolExecutor(1) as executor:
            speaker, _ = Voices().enroll(TARGET_SPEAKER, CLIP_DIRECTORY / "enroll.flac")
            click.echo(f"Enrolled {TARGET_SPEAKER} from {speaker.speech:.0f} s of speech.")
            for clip, caption in CAPTIONS_BY_CLIP.items():
                click.secho(f"\n{caption}", bold=True)
                path = CLIP_DIRECTORY / f"{clip}.flac"
                future = executor.submit(
                    send_audio, Address(), path, TARGET_SPEAKER, stream=clip, speed=PLAYBACK_SPEED
                )
                _print_stream_events(subscriber)
                output.print_verdict(future.result(), as_json=False)
    click.echo("\nNow with your own voice:\n  spkd enroll me --mic\n  spkd serve --mic &\n  spkd watch")


def _run_web_demo() -> None:
    from spkd.commands.bridge import run_until_signal
    from spkd.commands.web_demo import run_web_demo

    paths.get_config_path().write_text("[history]\ndays = 1\naudio = true\n")
    Voices().enroll(TARGET_SPEAKER, CLIP_DIRECTORY / "enroll.flac")
    with _start_daemon():
        run_until_signal(run_web_demo(CLIP_DIRECTORY))


@contextmanager
def _start_daemon() -> Iterator[Subscriber]:
    environment = {
        key: value for key, value in os.environ.items() if key not in ("SPKD_REQUESTS", "SPKD_EVENTS")
    }
    command = (sys.executable, "-P", "-m", "spkd", "serve")
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as daemon,
        Subscriber() as subscriber,
    ):
        try:
            # The first heartbeat shows that the subscription is active.
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while subscriber.receive(0.1) is None:
                if daemon.poll() is not None or time.monotonic() > deadline:
                    daemon.kill()
                    raise SpkdError(f"the demo's daemon did not start: {daemon.communicate()[1].strip()}")
            yield subscriber
        finally:
            daemon.terminate()


def _print_stream_events(subscriber: Subscriber) -> None:
    """Returns when a stream ends."""
    while (event := subscriber.receive(EVENT_TIMEOUT_SECONDS)) is not None:
        match event:
            case ScoreEvent() if event.seq % 3 == 0:
                bar = "#" * min(BAR_WIDTH, round(abs(event.score) * BAR_CHARACTERS_PER_NAT))
                left, right = (bar, "") if event.score < 0 else ("", bar)
                click.echo(f"{event.t:5.1f} s  score {event.score:+5.1f}  {left:>{BAR_WIDTH}}|{right}")
            case DecisionEvent() if event.reason not in ("ended", "unsure"):
                line = f"{event.t:5.1f} s  {event.decision} ({event.reason})"
                click.secho(line, fg=output.DECISION_COLORS[event.decision], bold=True)
            case StreamEvent(state="ended"):
                return
