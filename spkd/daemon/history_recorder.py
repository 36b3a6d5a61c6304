"""Turns finished streams, and the turns of long ones, into history entries. It never touches the disk."""

import time
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from spkd.daemon.audio_capture import MAX_CLIP_SECONDS, AudioCapture
from spkd.daemon.history_writer import HistoryWriter
from spkd.daemon.scored_stream import ScoredStream
from spkd.engine import Engine
from spkd.history.store import AudioClip, HistoryEntry, format_record_time
from spkd.results import Alert, HistoryRecord, RecordKind, Verdict

MIN_LONG_STREAM_SECONDS = 3.0
"""On the clock. A stream that is this old, and has more audio than one clip holds, is recorded by turns."""
PRE_ROLL_SECONDS, TURN_MARGIN_SECONDS = 2.0, 0.25
MAX_UNSCORED_PAUSE_SECONDS = 2.0
"""With nobody enrolled there are no turns, so a pause this long ends an utterance."""
MAX_CAPTURE_COUNT = 1000
"""Of streams at once. It bounds memory; further streams are recorded without audio."""
MAX_LISTED_TURN_COUNT = 50


class _StreamState:
    def __init__(self, stream: ScoredStream, capture: AudioCapture | None, now: float) -> None:
        self.trial, self.capture, self.open_time = stream.trial, capture, now
        self.has_recorded_turns = False
        self.recorded_alerts: Sequence[Alert] = ()
        self.recorded_turn_count = 0  # of `trial`
        # The trial's speech: as of the latest record, and as of the latest check.
        self.recorded_speech_seconds = self.speech_seconds = 0.0
        self.speech_end_seconds = 0.0  # audio time


class HistoryRecorder:
    def __init__(self, writer: HistoryWriter, engine: Engine) -> None:
        self._writer, self._engine = writer, engine
        self._states: dict[ScoredStream, _StreamState] = {}
        self._capture_count = 0

    def open_stream(self, stream: ScoredStream, now: float) -> None:
        if not self._writer.settings.days:
            return
        capture = None
        if self._writer.settings.audio and self._capture_count < MAX_CAPTURE_COUNT:
            capture = AudioCapture()
            stream.buffer.on_consume = capture.append_blocks
            self._capture_count += 1
        self._states[stream] = _StreamState(stream, capture, now)

    def check_streams(self, now: float) -> None:
        for stream, state in self._states.items():
            if stream.alerts:
                self._record_alerts(stream, state)
            trial = stream.trial
            if trial is not state.trial:
                self._switch_trial(stream, state)
            decider = trial.decider
            if not decider.speaker_names:
                self._check_unscored_speech(stream, state, now)
            elif decider.turn_history.turn_count > state.recorded_turn_count:
                if self._is_long_stream(stream, state, now):
                    self._record_turns(stream, state)
            elif state.capture and not (decider.turn_speech_seconds or trial.is_rescore_pending):
                state.capture.discard_before(stream.scored_seconds - PRE_ROLL_SECONDS)

    def close_stream(self, stream: ScoredStream, verdict: Verdict | None) -> None:
        """Follows the end of the stream's last turn. An aborted stream has no verdict, and no record."""
        if (state := self._states.pop(stream, None)) is None:
            return
        self._capture_count -= state.capture is not None
        self._record_alerts(stream, state)
        if verdict is None:
            return
        if stream.trial is not state.trial:
            self._switch_trial(stream, state)
        stream.buffer.report_tail()
        audio = None
        if state.has_recorded_turns:
            self._record_turns(stream, state)
        elif state.capture:
            start_seconds = verdict.turns[0].start - PRE_ROLL_SECONDS if verdict.turns else 0.0
            audio = state.capture.extract_clip(start_seconds, stream.scored_seconds)
        self._submit_record("stream", stream, verdict, audio)

    def report_store_change(self, has_removals: bool) -> None:
        self._writer.report_store_change()
        if has_removals:
            # Open streams may hold the forgotten speaker's voice, which their records would no longer name.
            for stream, state in self._states.items():
                state.recorded_speech_seconds = state.speech_seconds = stream.trial.decider.speech_seconds
                if state.capture:
                    state.capture.discard_before(stream.scored_seconds)

    def _record_alerts(self, stream: ScoredStream, state: _StreamState) -> None:
        decider = stream.trial.decider
        for alert in stream.alerts:
            if alert not in state.recorded_alerts:
                verdict = replace(decider.build_verdict(), turns=[], alerts=[alert])
                self._submit_record("alert", stream, verdict, None)
        state.recorded_alerts = stream.alerts

    def _is_long_stream(self, stream: ScoredStream, state: _StreamState, now: float) -> bool:
        return stream.scored_seconds > MAX_CLIP_SECONDS and now - state.open_time > MIN_LONG_STREAM_SECONDS

    def _switch_trial(self, stream: ScoredStream, state: _StreamState) -> None:
        """After a change of claim. The stream's verdict will not cover the earlier claim's turns."""
        self._record_turns(stream, state)
        state.trial, state.recorded_turn_count = stream.trial, 0
        state.recorded_speech_seconds = state.speech_seconds = 0.0

    def _record_turns(self, stream: ScoredStream, state: _StreamState) -> None:
        decider = state.trial.decider
        history = decider.turn_history
        new_turn_count = history.turn_count - state.recorded_turn_count
        state.recorded_turn_count = history.turn_count
        for turn in history.turns[-new_turn_count:] if new_turn_count else ():
            verdict = turn.build_verdict(decider.model_kind)
            self._record_interval(stream, state, verdict, turn.start_seconds, turn.end_seconds)

    def _check_unscored_speech(self, stream: ScoredStream, state: _StreamState, now: float) -> None:
        decider = stream.trial.decider
        if decider.speech_seconds > state.speech_seconds:
            state.speech_seconds, state.speech_end_seconds = decider.speech_seconds, stream.scored_seconds
        speech_seconds = state.speech_seconds - state.recorded_speech_seconds
        if not speech_seconds and state.capture:
            state.capture.discard_before(stream.scored_seconds - PRE_ROLL_SECONDS)
        is_paused = stream.scored_seconds - state.speech_end_seconds > MAX_UNSCORED_PAUSE_SECONDS
        if speech_seconds and is_paused and self._is_long_stream(stream, state, now):
            state.recorded_speech_seconds = state.speech_seconds
            verdict = Verdict(
                decision="undecided",
                speaker=None,
                score=0.0,
                llr=0.0,
                speech=round(speech_seconds, 2),
                reason="nobody_enrolled",
                model=decider.model_kind,
            )
            self._record_interval(stream, state, verdict, 0.0, state.speech_end_seconds)

    def _record_interval(
        self,
        stream: ScoredStream,
        state: _StreamState,
        verdict: Verdict,
        start_seconds: float,
        end_seconds: float,
    ) -> None:
        audio = None
        if state.capture:
            # No margin at the end of a turn, where the next speaker may have begun.
            audio = state.capture.extract_clip(start_seconds - TURN_MARGIN_SECONDS, end_seconds)
            state.capture.discard_before(end_seconds)
        state.has_recorded_turns = True
        self._submit_record("turn", stream, verdict, audio, age_seconds=stream.scored_seconds - end_seconds)

    def _submit_record(
        self,
        kind: RecordKind,
        stream: ScoredStream,
        verdict: Verdict,
        audio: AudioClip | None,
        age_seconds: float = 0.0,
    ) -> None:
        context = self._engine.context
        scorer = context.embedding_scorer
        record = HistoryRecord(
            **asdict(replace(verdict, turns=verdict.turns[:MAX_LISTED_TURN_COUNT])),
            time=format_record_time(time.time() - age_seconds),
            kind=kind,
            stream=stream.name,
            client=stream.client_key,
            model_id=scorer.extractor.model_id if scorer else context.bundle.model_id,
        )
        self._writer.submit_entry(HistoryEntry(record, audio))
