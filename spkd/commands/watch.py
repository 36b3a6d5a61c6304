"""`spkd watch`: a live table of streams, or one line per event."""

import os
import select
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich.live import Live

from spkd.client import Address, Notice, Subscriber
from spkd.commands import options, output
from spkd.commands.stream_table import StreamTable, format_decision, format_notice
from spkd.protocol import AlertEvent, DecisionEvent, Heartbeat, ScoreEvent, StreamEvent

REFRESH_INTERVAL_SECONDS = 0.1


@click.command()
@click.option("--stream", "streams", multiple=True, metavar="ID", help="Show only these streams.")
@options.as_json
@options.address
def watch(streams: tuple[str, ...], as_json: bool, address: Address) -> None:
    """Show the daemon's streams, live: a table on a terminal (q quits), and a line per event in a pipe."""
    with Subscriber(address, streams) as subscriber:
        if sys.stdout.isatty() and not as_json:
            _run_live_table(subscriber, StreamTable(address, streams))
            return
        for event in subscriber:
            if isinstance(event, Notice):
                if description := format_notice(event, address):
                    click.echo(description, err=as_json)
            elif as_json:
                output.print_json(event)
            elif not isinstance(event, Heartbeat):
                click.echo(f"{event.stream}  {event.t:.2f} s  {_format_event(event)}")


def _format_event(event: ScoreEvent | DecisionEvent | AlertEvent | StreamEvent) -> str:
    if isinstance(event, ScoreEvent):
        needed = f", {event.speech_needed:.1f} s more needed" if event.speech_needed else ""
        speech = f"{event.speech:.1f} s of speech{needed}"
        return f"score {event.score:+.1f} (gmm) for {event.speaker or 'nobody'}, {speech}"
    if isinstance(event, DecisionEvent):
        label = f", label {event.label}" if event.label else ""
        return f"{format_decision(event)}, score {event.score:+.1f} ({event.model}){label}"
    if isinstance(event, AlertEvent):
        return output.format_alert(event)
    return f"{event.state}: {format_decision(event.verdict) if event.verdict is not None else event.reason}"


def _run_live_table(subscriber: Subscriber, stream_table: StreamTable) -> None:
    """Returns when the user presses q."""
    with _open_keyboard() as descriptors, Live(auto_refresh=False) as live:
        while True:
            for event in subscriber.waiting():
                stream_table.process_event(event)
            live.update(stream_table.render(live.console.height), refresh=True)
            for descriptor in select.select(descriptors, [], [], REFRESH_INTERVAL_SECONDS)[0]:
                keys = os.read(descriptor, 64)
                if not keys or b"q" in keys.lower():
                    return


@contextmanager
def _open_keyboard() -> Iterator[list[int]]:
    """Yields stdin's descriptor in cbreak mode, or none if stdin is not a terminal."""
    if not sys.stdin.isatty():
        yield []
        return
    attributes = tty.setcbreak(sys.stdin)
    try:
        yield [sys.stdin.fileno()]
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, attributes)
