"""Estimates when audio was captured, from the daemon's own reads and from senders' clocks.

Times are seconds on the daemon's clock. A name that ends in `_seconds` is a duration or an audio time.
"""

import math
from bisect import bisect_left
from operator import itemgetter
from typing import NamedTuple

from spkd.protocol import HEARTBEAT_INTERVAL_SECONDS

MIN_PAUSE_SECONDS = HEARTBEAT_INTERVAL_SECONDS + 0.5
"""The loop runs at least once per heartbeat, so a longer interval means that the process was suspended."""
PAUSE_RECOVERY_SECONDS = 0.5
"""After a pause the socket can look empty, until ZeroMQ's thread has read what the kernel buffered."""
MAX_CLOCK_DRIFT = 5e-4
"""Seconds per second: NTP's maximum slew rate."""
MIN_BURST_SECONDS = 0.6
"""Audio in excess of real time that counts as a burst. It is too short to be accepted."""
PACE_WINDOW_SECONDS, MAX_REAL_TIME_PACE = 1.0, 1.3


class ArrivalWindow:
    """Bounds the arrival time of the messages that are being read."""

    def __init__(self, now: float) -> None:
        self.now = self.earliest_time = self.latest_time = now
        self.is_recovering = False
        """Whether messages may date from a pause. They are all dated at its start."""
        self._recovery_end_time = now

    def advance(self, now: float) -> None:
        if now - self.now > MIN_PAUSE_SECONDS:
            self.is_recovering, self._recovery_end_time = True, now + PAUSE_RECOVERY_SECONDS
        self.now = now
        if not self.is_recovering:
            self.latest_time = now

    def backdate(self, start_time: float) -> None:
        """For a worker whose messages have been queued since `start_time`, before it could read them."""
        self.now = self.earliest_time = self.latest_time = start_time

    def record_empty_socket(self) -> None:
        if self.now >= self._recovery_end_time:
            self.is_recovering = False
            self.earliest_time = self.latest_time = self.now


class SenderClock:
    """Maps a sender's clock to the daemon's, on the premise that its fastest message had no delay."""

    def __init__(self, now: float) -> None:
        self.offset_seconds = math.inf
        self._update_time = now

    def update(self, sender_time: float, now: float) -> ClockReading:
        drift_seconds = MAX_CLOCK_DRIFT * (now - self._update_time)
        self.offset_seconds = min(self.offset_seconds + drift_seconds, now - sender_time)
        self._update_time = now
        return ClockReading(self, sender_time)


class ClockReading(NamedTuple):
    """Converted when it is used, so that a later, faster message still reveals this one's delay."""

    clock: SenderClock
    sender_time: float


# (audio time at its end, capture time of audio time 0, latest arrival time, sender's clock).
# A plain tuple, since one is built for every block.
type _Span = tuple[float, float, float, ClockReading | None]

_get_end_seconds = itemgetter(0)


class CaptureTimeline:
    """Maps one stream's audio time to capture time.

    Audio is taken to continue in real time from the audio before it, but to be no later than its arrival or
    its sender's clock. If that is earlier than it can have arrived, the sender skipped some time, unless
    it is a burst after a stall: that is a backlog, which was captured during the stall.
    """

    def __init__(self, start_time: float) -> None:
        self._spans: list[_Span] = []
        self._origin_time = start_time  # the capture time of audio time 0, if the next audio is contiguous
        self._end_seconds = 0.0
        self._stall_origin_time: float | None = None  # set while a burst may follow
        self._is_burst = False
        self._window_start_time: float | None = None
        self._window_start_seconds = 0.0

    def append_audio(self, end_seconds: float, arrival: ArrivalWindow, reading: ClockReading | None) -> None:
        """Dates the audio from the previous call's `end_seconds` up to this one."""
        # This runs for every block, so it compares where it could call min and max.
        origin_time, latest_time = self._origin_time, arrival.latest_time
        if self._stall_origin_time is not None and self._detect_burst(end_seconds, arrival.now):
            origin_time = self._stall_origin_time
        elif origin_time + end_seconds < arrival.earliest_time:
            origin_time = arrival.earliest_time - end_seconds
        self._spans.append((end_seconds, origin_time, latest_time, reading))
        if origin_time + end_seconds > latest_time:
            origin_time = latest_time - end_seconds
        self._origin_time, self._end_seconds = origin_time, end_seconds
        if arrival.is_recovering:
            self.record_stall()

    def record_stall(self) -> None:
        self._stall_origin_time, self._is_burst, self._window_start_time = self._origin_time, False, None

    def create_continuation(self) -> CaptureTimeline:
        """For the stream that this one's sender starts if its audio resumes after the timeout."""
        timeline = CaptureTimeline(self._origin_time + self._end_seconds)
        timeline.record_stall()
        return timeline

    def get_capture_time(self, audio_seconds: float) -> float:
        if not self._spans:
            return math.inf
        index = min(bisect_left(self._spans, audio_seconds, key=_get_end_seconds), len(self._spans) - 1)
        _, origin_time, latest_time, reading = self._spans[index]
        sender_time = reading.sender_time + reading.clock.offset_seconds if reading else math.inf
        return min(origin_time + audio_seconds, latest_time, sender_time)

    def discard_before(self, audio_seconds: float) -> None:
        del self._spans[
            : min(bisect_left(self._spans, audio_seconds, key=_get_end_seconds), len(self._spans) - 1)
        ]

    def _detect_burst(self, end_seconds: float, now: float) -> bool:
        """Stops watching after a whole window at no more than real time."""
        if self._window_start_time is None:
            self._window_start_time, self._window_start_seconds = now, self._end_seconds
        elapsed_seconds = now - self._window_start_time
        received_seconds = end_seconds - self._window_start_seconds
        self._is_burst |= received_seconds - elapsed_seconds > MIN_BURST_SECONDS
        if elapsed_seconds >= PACE_WINDOW_SECONDS:
            if received_seconds <= MAX_REAL_TIME_PACE * elapsed_seconds:
                self._stall_origin_time = None
                return False
            self._window_start_time, self._window_start_seconds = now, end_seconds
        return self._is_burst
