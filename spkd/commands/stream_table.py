"""The display of `spkd watch`: a row for each stream, and the recent verdicts."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from spkd.address import build_no_daemon_error
from spkd.client import Address, Client, Gap, Notice, Online, Silent, Speaking
from spkd.commands import output
from spkd.errors import SpkdError
from spkd.protocol import AlertEvent, DecisionEvent, Event, ScoreEvent, StreamEvent
from spkd.results import Decision, Verdict

SPARKLINE_GLYPHS = "▁▂▃▄▅▆▇█"
SPARKLINE_LENGTH = 10
SPARKLINE_MAX_SCORE = 8.0
"""The sparkline spans plus and minus this score, in nats."""
MIN_LEVEL_DB, LEVEL_METER_WIDTH = -60, 5
LEVEL_HOLD_SECONDS, ENDED_ROW_RETENTION_SECONDS = 0.7, 10.0
RECENT_VERDICT_COUNT = 6


def format_notice(notice: Notice, address: Address) -> str | None:
    match notice:
        case Online():
            return f"watching the daemon at {address.event_endpoint}"
        case Silent():
            return f"nobody is verified: {build_no_daemon_error(address.event_endpoint)}"
        case Gap():
            return f"missed {notice.missed} {notice.type} events" + (
                f" of {notice.stream}" if notice.stream else ""
            )
    return None


def format_decision(verdict: DecisionEvent | Verdict | StreamRow) -> str:
    return " ".join(filter(None, (verdict.decision, verdict.speaker, f"({verdict.reason})")))


@dataclass
class StreamRow:
    state: str = "live"
    decision: Decision = "undecided"
    speaker: str | None = None
    reason: str = "too_little_speech"
    label: str | None = None
    neural_score: float | None = None  # of the latest decision; score events are always the GMM's
    scores: deque[float] = field(default_factory=lambda: deque(maxlen=SPARKLINE_LENGTH))
    score_event: ScoreEvent | None = None
    update_time: float = 0.0

    def render_cells(self) -> tuple[Text, ...]:
        sparkline = Text()
        for score in self.scores:
            height = int((score / SPARKLINE_MAX_SCORE + 1) / 2 * len(SPARKLINE_GLYPHS))
            sparkline.append(
                SPARKLINE_GLYPHS[min(len(SPARKLINE_GLYPHS) - 1, max(0, height))],
                "green" if score > 0 else "red",
            )
        level, gmm_score, verdict = "", "", format_decision(self)
        if score_event := self.score_event:
            gmm_score = f"{score_event.score:+.1f}"
            if self.state == "live" and self.reason == "too_little_speech" and score_event.speech_needed:
                verdict = f"undecided (needs {score_event.speech_needed:.1f} s)"
            # Score events are published only for speech, so their absence is a pause.
            if self.state == "live" and time.monotonic() - self.update_time < LEVEL_HOLD_SECONDS:
                level = "█" * min(
                    LEVEL_METER_WIDTH, math.ceil(LEVEL_METER_WIDTH * (1 - score_event.level / MIN_LEVEL_DB))
                )
        return (
            Text(level),
            sparkline,
            Text(gmm_score),
            Text("" if self.neural_score is None else f"{self.neural_score:+.1f}"),
            Text(self.label or ""),
            Text(verdict, output.DECISION_COLORS[self.decision])
            if self.state == "live"
            else Text(f"{self.state}: {verdict}", "dim"),
        )


class StreamTable:
    """Every stream's row, kept up to date from events."""

    def __init__(self, address: Address, streams: tuple[str, ...]) -> None:
        self._address, self._streams = address, streams
        self._rows: dict[str, StreamRow] = {}
        self._recent_verdicts: deque[tuple[Text, ...]] = deque(maxlen=RECENT_VERDICT_COUNT)
        self._caption = "waiting for the daemon"

    def process_event(self, event: Event | Notice) -> None:
        match event:
            case Online() | Silent():
                self._rows.clear()
                self._caption = format_notice(event, self._address) or ""
                if isinstance(event, Online):
                    self._load_open_streams(event.instance)
            case Speaking(stream=stream, speaker=speaker):
                # It differs from the row only if a decision was missed.
                row = self._rows.setdefault(stream, StreamRow())
                if speaker:
                    row.decision, row.speaker, row.reason = "accept", speaker, "match"
                    row.label = speaker
                elif row.decision == "accept" and row.state != "ended":
                    row.decision, row.reason, row.label = "undecided", "unsure", None
            case StreamEvent(state="started"):
                self._rows[event.stream] = StreamRow()
            case AlertEvent():
                self._add_recent_line(
                    event.stream, event.score, "", "", Text(output.format_alert(event), "bold red")
                )
            case ScoreEvent() | DecisionEvent() | StreamEvent():
                self._update_row(self._rows.setdefault(event.stream, StreamRow()), event)

    def _update_row(self, row: StreamRow, event: ScoreEvent | DecisionEvent | StreamEvent) -> None:
        row.update_time = time.monotonic()
        if isinstance(event, ScoreEvent):
            row.state, row.score_event = "live", event
            row.scores.append(event.score)
            return
        if isinstance(event, StreamEvent):
            row.state = event.state if event.state in ("stalled", "ended") else "live"
        if (verdict := event.verdict if isinstance(event, StreamEvent) else event) is not None:
            row.decision, row.speaker, row.reason = verdict.decision, verdict.speaker, verdict.reason
            row.label = event.label if isinstance(event, DecisionEvent) else verdict.accepted_speaker
            row.neural_score = verdict.score if verdict.model == "neural" else None
            if isinstance(event, StreamEvent) or verdict.decision != "undecided":
                self._record_verdict(event.stream, verdict, row.label)

    def _record_verdict(self, stream: str, verdict: DecisionEvent | Verdict, label: str | None) -> None:
        prefix = "ended: " if isinstance(verdict, Verdict) else ""
        description = Text(prefix + format_decision(verdict), "dim")
        self._add_recent_line(stream, verdict.score, verdict.model, label or "", description)

    def _add_recent_line(self, stream: str, score: float, model: str, label: str, description: Text) -> None:
        cells = stream, time.strftime("%H:%M:%S"), f"{score:+.1f}", model, label
        self._recent_verdicts.appendleft((*map(Text, cells), description))

    def _load_open_streams(self, instance: str) -> None:
        """A silent microphone publishes no events, but belongs in the table."""
        with suppress(SpkdError), Client(self._address, timeout=1) as client:
            status = client.status()
            for stream_status in status.streams if status.instance == instance else ():
                if stream_status.stream in self._streams or not self._streams:
                    self._rows[stream_status.stream] = StreamRow(
                        state=stream_status.state,
                        decision=stream_status.decision,
                        speaker=stream_status.speaker,
                        reason=stream_status.reason,
                        label=stream_status.speaker if stream_status.decision == "accept" else None,
                    )

    def render(self, height: int) -> Group:
        expiry_time = time.monotonic() - ENDED_ROW_RETENTION_SECONDS
        self._rows = {
            name: row
            for name, row in self._rows.items()
            if row.state != "ended" or row.update_time > expiry_time
        }
        # Two headers, a blank line and the caption take four lines, and the streams get most of the rest.
        recent_verdicts = list(self._recent_verdicts)[: max(0, height - 4) // 3]
        visible_rows = list(self._rows.items())[: max(1, height - 4 - len(recent_verdicts))]
        streams = _create_table(
            "stream",
            Column("level", width=LEVEL_METER_WIDTH),
            Column("gmm trace", width=SPARKLINE_LENGTH),
            Column("gmm", width=5, justify="right"),
            Column("neural", width=6, justify="right"),
        )
        for name, row in visible_rows:
            streams.add_row(Text(name), *row.render_cells())
        history = _create_table(
            "recent",
            Column("time", width=LEVEL_METER_WIDTH + 1 + SPARKLINE_LENGTH),
            Column("score", width=5, justify="right"),
            Column("model", width=6, justify="right"),
        )
        for cells in recent_verdicts:
            history.add_row(*cells)
        caption = f"q quits; {len(visible_rows)} of {len(self._rows)} streams; {self._caption}"
        return Group(
            streams,
            Group(Text(), history) if recent_verdicts else Group(),
            Text(caption, "dim", no_wrap=True, overflow="ellipsis"),
        )


def _create_table(stream_header: str, *fixed_columns: Column) -> Table:
    """Every width is a constant or a ratio of the terminal's, so no cell's content moves a column."""
    columns = (
        Column(stream_header, ratio=1),
        *fixed_columns,
        Column("label", ratio=1),
        Column("verdict", ratio=3),
    )
    for column in columns:
        column.no_wrap = True
    return Table(*columns, box=None, padding=(0, 1, 0, 0), expand=True)
