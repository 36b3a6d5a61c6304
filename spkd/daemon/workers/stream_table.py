"""The open streams of all workers, as their events describe them. It publishes those events."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from spkd.daemon.admission import check_stream_counts
from spkd.daemon.replies import Sender
from spkd.protocol import (
    DecisionEvent,
    Event,
    Heartbeat,
    ScoreEvent,
    StreamEvent,
    StreamStatus,
    build_topic,
)
from spkd.results import Reason
from spkd.settings import LimitSettings

_decode_event = msgspec.json.Decoder(Event).decode


@dataclass(slots=True)
class _StreamRow:
    worker_index: int
    sender: Sender | None  # None for a microphone
    open_count: int = 0
    """0 until the worker has admitted it. An enrollment can end after its name's next stream has started."""
    state_event: StreamEvent | None = None
    decided_event: DecisionEvent | None = None  # the worker's latest
    published_event: DecisionEvent | None = None  # differs while an accept is withheld
    seq_offset: int = 0  # the number of decision events that the parent has added


class StreamTable:
    def __init__(self, limits: LimitSettings, send_event: Callable[[bytes, bytes], None]) -> None:
        self.rows: dict[str, _StreamRow] = {}
        self.accepted_speakers: dict[str, str] = {}
        """By stream, as subscribers know them."""
        self.overloaded_workers: set[int] = set()
        self._limits, self._send_event = limits, send_event
        self._stream_counts: Counter[Sender | None] = Counter()
        self._latest_scores: dict[bytes, bytes] = {}  # by topic; decoded only if the worker fails
        self._withheld_workers: set[int] = set()

    def count_open_streams(self) -> int:
        return sum(row.open_count > 0 or row.sender is None for row in self.rows.values())

    def reserve_stream(self, name: str, worker_index: int, sender: Sender) -> None:
        """For a name that is not in `rows`. Raises SpkdError at a limit."""
        check_stream_counts(self._limits, len(self.rows), self._stream_counts[sender])
        self.add_row(name, worker_index, sender)

    def add_row(self, name: str, worker_index: int, sender: Sender | None) -> _StreamRow:
        row = self.rows[name] = _StreamRow(worker_index, sender)
        self._stream_counts[sender] += 1
        return row

    def cancel_reservation(self, name: str) -> None:
        """For a stream whose audio was refused. It does nothing if the stream is open."""
        if (row := self.rows.get(name)) and row.sender and not row.open_count:
            self._remove_row(name)

    def publish_events(
        self, worker_index: int, events: Iterable[tuple[bytes, bytes]], is_current: bool
    ) -> None:
        """is_current: whether their tick is recent enough to confirm the worker's accepts."""
        was_withheld = worker_index in self._withheld_workers
        if is_current:
            self._withheld_workers.discard(worker_index)
        else:
            self.withhold_accepts(worker_index)
        send_event, latest_scores = self._send_event, self._latest_scores
        for topic, data in events:
            if topic.startswith(b"score/"):
                latest_scores[topic] = data
                send_event(topic, data)
                continue
            match event := _decode_event(data):
                case Heartbeat(overloaded=True):
                    self.overloaded_workers.add(worker_index)
                case Heartbeat():
                    self.overloaded_workers.discard(worker_index)
                case DecisionEvent():
                    self._record_decision(self._get_row(event.stream, worker_index), event)
                case StreamEvent():
                    self._record_state(worker_index, event)
                    send_event(topic, data)
                case _:
                    send_event(topic, data)
        if was_withheld and is_current:
            self._restore_accepts(worker_index)

    def withhold_accepts(self, worker_index: int) -> None:
        """Until the worker confirms them in a current tick."""
        if worker_index not in self._withheld_workers:
            self._withheld_workers.add(worker_index)
            for name, row in self._get_worker_rows(worker_index):
                if name in self.accepted_speakers:
                    self._withdraw_decision(name, row, "stalled")

    def end_streams(self, worker_index: int) -> None:
        """For a worker that has exited."""
        self.overloaded_workers.discard(worker_index)
        self._withheld_workers.discard(worker_index)
        for name, row in self._get_worker_rows(worker_index):
            self._withdraw_decision(name, row, "ended")
            if row.state_event:
                event = StreamEvent(
                    stream=name,
                    seq=row.state_event.seq + 1,
                    t=self._get_audio_seconds(name, row),
                    state="ended",
                    reason="failed",
                )
                self._send_event(build_topic("stream", name), msgspec.json.encode(event))
            self._remove_row(name)

    def merge_statuses(self, statuses: Iterable[StreamStatus]) -> list[StreamStatus]:
        """In the order opened, without the streams that have ended since their worker answered."""
        statuses_by_name = {status.stream: status for status in statuses}
        return [
            self._correct_status(status, row)
            for name, row in self.rows.items()
            if (status := statuses_by_name.get(name))
        ]

    def _correct_status(self, status: StreamStatus, row: _StreamRow) -> StreamStatus:
        """An accept may have been withdrawn while the parent waited for the other workers' status."""
        if status.decision != "accept" or self.accepted_speakers.get(status.stream) == status.speaker:
            return status
        if (event := row.published_event) is None:
            return replace(status, decision="undecided", speaker=status.claim, reason="ended")
        return replace(status, decision=event.decision, speaker=event.speaker, reason=event.reason)

    def _restore_accepts(self, worker_index: int) -> None:
        for name, row in self._get_worker_rows(worker_index):
            event = row.decided_event
            if event and event.accepted_speaker and name not in self.accepted_speakers:
                self._add_decision(row, replace(event, t=self._get_audio_seconds(name, row)))

    def _get_row(self, name: str, worker_index: int) -> _StreamRow:
        # A row is absent if the audio that reopened a name was forwarded before its `ended` event came back.
        return self.rows.get(name) or self.add_row(name, worker_index, sender=None)

    def _get_worker_rows(self, worker_index: int) -> list[tuple[str, _StreamRow]]:
        return [(name, row) for name, row in self.rows.items() if row.worker_index == worker_index]

    def _get_audio_seconds(self, name: str, row: _StreamRow) -> float:
        data = self._latest_scores.get(build_topic("score", name))
        score_event = msgspec.json.decode(data, type=ScoreEvent) if data else None
        events = (score_event, row.state_event, row.published_event)
        return max(event.t for event in events if event is not None)

    def _record_state(self, worker_index: int, event: StreamEvent) -> None:
        if event.state == "ended" and not event.seq:  # the abort of a stream that was not open
            return
        row = self._get_row(event.stream, worker_index)
        if event.state != "ended":
            row.state_event = event
            if not event.seq:
                row.open_count, row.seq_offset = row.open_count + 1, 0
        elif row.open_count > 1:
            row.open_count -= 1
        else:
            self._remove_row(event.stream)

    def _record_decision(self, row: _StreamRow, event: DecisionEvent) -> None:
        row.decided_event = event
        if event.decision == "accept" and row.worker_index in self._withheld_workers:
            event = _build_withdrawal(event, "stalled")
        self._publish_decision(row, replace(event, seq=event.seq + row.seq_offset))

    def _withdraw_decision(self, name: str, row: _StreamRow, reason: Reason) -> None:
        if row.published_event and row.published_event.decision != "undecided":
            event = replace(row.published_event, t=self._get_audio_seconds(name, row))
            self._add_decision(row, _build_withdrawal(event, reason))

    def _add_decision(self, row: _StreamRow, event: DecisionEvent) -> None:
        assert row.published_event
        row.seq_offset += 1
        self._publish_decision(row, replace(event, seq=row.published_event.seq + 1))

    def _publish_decision(self, row: _StreamRow, event: DecisionEvent) -> None:
        row.published_event = event
        if event.accepted_speaker is None:
            self.accepted_speakers.pop(event.stream, None)
        else:
            self.accepted_speakers[event.stream] = event.accepted_speaker
        self._send_event(build_topic("decision", event.stream), msgspec.json.encode(event))

    def _remove_row(self, name: str) -> None:
        sender = self.rows.pop(name).sender
        self._latest_scores.pop(build_topic("score", name), None)
        self._stream_counts[sender] -= 1
        if not self._stream_counts[sender]:
            del self._stream_counts[sender]


def _build_withdrawal(event: DecisionEvent, reason: Reason) -> DecisionEvent:
    return replace(event, decision="undecided", reason=reason, label=None, accepted_speaker=None)
