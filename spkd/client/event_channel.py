"""The client's side of the event socket. Nothing here blocks, so both kinds of subscriber share it."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import msgspec
import zmq

from spkd.address import DEFAULT_ADDRESS, Address
from spkd.client.event_clock import EventClock
from spkd.client.notices import Gap, Notice, Online, Silent, Speaking
from spkd.protocol import (
    HEARTBEAT_INTERVAL_SECONDS,
    DecisionEvent,
    Event,
    Heartbeat,
    StreamEvent,
    build_topic,
)
from spkd.results import validate_name

MAX_EVENT_AGE_SECONDS = 3 * HEARTBEAT_INTERVAL_SECONDS
"""An older event verifies nobody, and a daemon with no newer one is silent."""
POLL_INTERVAL_SECONDS = 0.2
"""The longest wait on the socket, so that a silent daemon is detected."""
MAX_UNREAD_COUNT = 100_000


class _TimedMessage(NamedTuple):
    message: Event | Notice
    publish_time: float  # estimated, on `time.monotonic`


def _is_stale(publish_time: float) -> bool:
    return time.monotonic() - publish_time > MAX_EVENT_AGE_SECONDS


class EventChannel:
    """streams: the names to subscribe to; empty for all. scores: whether to receive `score` events."""

    def __init__(
        self, address: Address = DEFAULT_ADDRESS, streams: Collection[str] = (), scores: bool = True
    ) -> None:
        names = [streams] if isinstance(streams, str) else streams
        self._streams = {validate_name(name, "stream") for name in names}
        self._event_types = ("stream", "decision", "alert", *(["score"] if scores else []))
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.SUB)
        self._socket.set(zmq.SNDHWM, 0)  # ZeroMQ silently drops the subscriptions past this limit
        address.connect_socket(self._socket, address.event_endpoint)
        # After connecting they are sent in order, so the first heartbeat confirms all of them.
        for event_type in self._event_types:
            for stream in self._streams or [None]:
                self._socket.subscribe(build_topic(event_type, stream))
        self._socket.subscribe(build_topic("heartbeat"))
        self._decoder = msgspec.json.Decoder(Event)
        self._unread = deque[_TimedMessage](maxlen=MAX_UNREAD_COUNT)
        self._expected_seqs: dict[tuple[str, str | None], int] = {}  # by event type and stream
        self._accepted_speakers: dict[str, str] = {}  # by stream, after the latest event received
        self._reported_speakers: dict[str, str] = {}  # by stream, after the latest notice yielded
        self._online_instance: str | None = None
        self._is_silent = False
        self._received_publish_time = self._yielded_publish_time = time.monotonic()
        self._clock = EventClock(self._received_publish_time)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    @property
    def is_last_event_stale(self) -> bool:
        """Whether the event last yielded is too old to act on."""
        return _is_stale(self._yielded_publish_time)

    def accepted(self) -> dict[str, str]:
        """The speakers verified now, by stream: none if the daemon is silent. Consumes no events."""
        self._receive_events()
        return dict(self._accepted_speakers)

    def waiting(self) -> Iterator[Event | Notice]:
        """The events and notices received so far, for a program with its own loop."""
        if not self._unread:
            self._receive_events()
        while self._unread:
            message, self._yielded_publish_time = timed_message = self._unread.popleft()
            if isinstance(message, Speaking):
                if notice := self._confirm_notice(message):
                    yield notice
            elif gap := self._detect_gap(message):
                self._unread.appendleft(timed_message)
                yield gap
            else:
                yield message

    def _receive_events(self) -> None:
        while True:
            now = time.monotonic()
            try:
                frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            self._process_event(self._decoder.decode(frames[-1]), now)
        self._clock.record_empty_socket(now)
        if not self._is_silent and _is_stale(self._received_publish_time):
            self._is_silent, self._online_instance = True, None
            self._set_speakers({})
            self._enqueue(Silent())

    def _process_event(self, event: Event, now: float) -> None:
        self._received_publish_time = (
            self._clock.estimate_heartbeat_time(event, now)
            if isinstance(event, Heartbeat)
            else self._clock.estimate_event_time()
        )
        is_fresh = not _is_stale(self._received_publish_time)
        self._is_silent &= not is_fresh
        if isinstance(event, Heartbeat):
            self._process_heartbeat(event, is_fresh)
            return
        self._enqueue(event)
        if isinstance(event, DecisionEvent):
            self._set_speaker(event.stream, event.accepted_speaker if is_fresh else None)
        elif isinstance(event, StreamEvent) and event.state != "resumed":
            self._set_speaker(event.stream, None)

    def _process_heartbeat(self, heartbeat: Heartbeat, is_fresh: bool) -> None:
        self._set_speakers(
            {
                stream: speaker
                for stream, speaker in heartbeat.accepted.items()
                if is_fresh and (stream in self._streams or not self._streams)
            }
        )
        if heartbeat.instance != self._online_instance and not self._is_silent:
            self._online_instance = heartbeat.instance
            self._enqueue(Online(heartbeat.instance))
        self._enqueue(heartbeat)

    def _enqueue(self, message: Event | Notice) -> None:
        self._unread.append(_TimedMessage(message, self._received_publish_time))

    def _set_speakers(self, speakers: dict[str, str]) -> None:
        for stream in self._accepted_speakers | speakers:
            self._set_speaker(stream, speakers.get(stream))

    def _set_speaker(self, stream: str, speaker: str | None) -> None:
        if _update_speaker(self._accepted_speakers, stream, speaker):
            self._enqueue(Speaking(stream, speaker))

    def _confirm_notice(self, notice: Speaking) -> Speaking | None:
        """An accept that became stale while it was unread counts only if it still holds."""
        stream, speaker = notice.stream, notice.speaker
        if speaker is not None and self.is_last_event_stale and self.accepted().get(stream) != speaker:
            speaker = None
        return (
            Speaking(stream, speaker) if _update_speaker(self._reported_speakers, stream, speaker) else None
        )

    def _detect_gap(self, message: Event | Notice) -> Gap | None:
        """Reports each gap in `seq` once."""
        if isinstance(message, Online):
            self._expected_seqs.clear()
        if isinstance(message, Notice):
            return None
        message_type = str(message.__struct_config__.tag)
        stream = None if isinstance(message, Heartbeat) else message.stream
        missed_count = message.seq - self._expected_seqs.get((message_type, stream), message.seq)
        self._expected_seqs[message_type, stream] = message.seq + 1
        if isinstance(message, StreamEvent) and message.state == "started":
            for event_type in self._event_types:
                if event_type != "stream":
                    self._expected_seqs[event_type, stream] = 0
        elif isinstance(message, StreamEvent) and message.state == "ended":
            for event_type in self._event_types:
                self._expected_seqs.pop((event_type, stream), None)
        return Gap(type=message_type, stream=stream, missed=missed_count) if missed_count > 0 else None


def _update_speaker(speakers: dict[str, str], stream: str, speaker: str | None) -> bool:
    """Returns whether `speakers` changed."""
    previous_speaker = speakers.pop(stream, None)
    if speaker is not None:
        speakers[stream] = speaker
    return speaker != previous_speaker
