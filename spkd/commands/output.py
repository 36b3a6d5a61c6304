"""Prints results and progress."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from time import monotonic

import click
import msgspec

from spkd.commands import escape_controls
from spkd.protocol import AlertEvent
from spkd.results import Alert, Reason, Verdict

PROGRESS_LOG_INTERVAL_SECONDS = 5
EXIT_STATUSES = {"accept": 0, "reject": 1, "undecided": 3}
DECISION_COLORS = {"accept": "green", "reject": "red", "undecided": "yellow"}
REASON_EXPLANATIONS: dict[Reason, str] = {
    "match": "the voice matches",
    "other_voice": "it is another voice",
    "too_little_speech": "there is too little speech",
    "unsure": "the evidence is not strong enough either way",
    "several_voices": "more than one person speaks",
}


def print_json(value: object) -> None:
    click.echo(msgspec.json.encode(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_warning(message: str) -> None:
    click.echo(f"Warning: {escape_controls(message)}.", err=True)


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print_warning(message)


def print_verdict(verdict: Verdict, as_json: bool, show_speakers: bool = True) -> int:
    """Returns the exit status."""
    print_warnings(verdict.warnings)
    if as_json:
        print_json(verdict)
    else:
        click.echo(_format_verdict(verdict, show_speakers))
        for turn in verdict.turns if len(verdict.turns) > 1 else ():
            speaker = (turn.speaker or turn.label or "") if show_speakers else ""
            click.echo(f"  {turn.start:7.1f} to {turn.end:7.1f} s  {turn.decision} {speaker}".rstrip())
        for alert in verdict.alerts:
            click.secho(format_alert(alert), fg="red", bold=True)
    return EXIT_STATUSES[verdict.decision]


def format_alert(alert: Alert | AlertEvent) -> str:
    return f"alert: matches {alert.speaker} on the watch list (score {alert.score:+.1f})"


def _format_verdict(verdict: Verdict, show_speakers: bool) -> str:
    heading = click.style(verdict.decision, DECISION_COLORS[verdict.decision], bold=True)
    details = [f"score {verdict.score:+.1f}"]
    if verdict.threshold is not None:
        details.append(f"threshold {verdict.threshold:+.1f}")
    details.append(f"{verdict.speech:.1f} s of speech")
    if show_speakers:
        heading += f" {verdict.speaker or '(nobody)'}"
        details += [
            f"{role} {candidate.speaker} at {candidate.score:+.1f}"
            for role, candidate in (("best match", verdict.best_match), ("runner-up", verdict.runner_up))
            if candidate and candidate.speaker != verdict.speaker
        ]
    explanation = REASON_EXPLANATIONS.get(verdict.reason, verdict.reason.replace("_", " "))
    return f"{heading}: {explanation} ({', '.join(details)})"


def report_progress[Item](items: Collection[Item], description: str, /) -> Iterator[Item]:
    """Draws a bar on a terminal, and otherwise logs a line every few seconds."""
    if sys.stderr.isatty():
        with click.progressbar(items, label=description, file=sys.stderr, show_pos=True) as bar:
            yield from bar
        return
    last_report_time = monotonic()
    for completed_count, item in enumerate(items):
        if monotonic() - last_report_time > PROGRESS_LOG_INTERVAL_SECONDS:
            last_report_time = monotonic()
            click.echo(f"{description}: {completed_count} of {len(items)}", err=True)
        yield item
