"""spkd without a daemon, on files and arrays.

    voices = Voices()
    voices.enroll("alice", samples, rate=16000)
    print(voices.verify("alice", "call.wav").accepted_speaker)

It shares its store, its settings and its pipeline with the commands and the daemon.
"""

import logging
import os
from collections.abc import Iterable
from copy import copy
from functools import cached_property, partial
from os import PathLike
from typing import Self

from msgspec.structs import replace

from spkd.administration import Administrator
from spkd.audio.buffer import AudioBuffer
from spkd.audio.files import WarningReporter
from spkd.audio.format import AudioFormat
from spkd.audio.framing import WIDEBAND_SAMPLE_RATE
from spkd.audio.inputs import AudioInput, Samples, build_sample_format, encode_chunk, iter_sources, open_input
from spkd.diarization.identification import identify_source
from spkd.engine import Engine, Stream, score_stream
from spkd.enrollment.channels import ChannelSeparator, check_channel_speakers
from spkd.enrollment_rules import ExistingPolicy, validate_existing_policy
from spkd.errors import SpkdError
from spkd.event_stream import EventStream, LiveDecision
from spkd.models.embedding import EmbeddingExtractor, load_embedding_extractor
from spkd.models.loading import load_bundle, load_calibration
from spkd.paths import parse_store_location
from spkd.protocol import AlertEvent, DecisionEvent, Event, ForgetRequest, ScoreEvent
from spkd.results import Speaker, Verdict, validate_name, validate_tags
from spkd.scoring.context import NO_TAGS, ScoringContext, SearchScope
from spkd.settings import MAX_FALSE_ACCEPT_RATE, MIN_FALSE_ACCEPT_RATE, DecisionConfig, load_settings
from spkd.storage.enroll import EnrollmentResult, analyze_recording, decode_enrollment_audio, enroll_speaker
from spkd.storage.enrollment_recorder import EnrollmentProgress, EnrollmentRecorder
from spkd.storage.gallery_loading import GalleryLoader
from spkd.storage.model_cache import build_embedding_scorer
from spkd.storage.speaker_store import (
    NOT_ENROLLED,
    SpeakerStore,
    StoreLocation,
    check_name_available,
)
from spkd.storage.sqlite import MemoryDatabase
from spkd.utils.progress import ProgressReporter, report_no_progress

log = logging.getLogger(__name__)

type VoiceEvent = ScoreEvent | DecisionEvent | AlertEvent


class Voices:
    """The enrolled speakers. Failures are SpkdErrors; a file that cannot be opened is an OSError."""

    def __init__(
        self,
        store: str | PathLike[str] | None = None,
        false_accept_rate: float | None = None,
        report_progress: ProgressReporter = report_no_progress,
        neural: bool | str | PathLike[str] | None = None,
    ) -> None:
        """store: a file, a PostgreSQL URL, ":memory:", or None for the one that the commands use.

        neural: whether to use the neural check, or the path of its ONNX model. If it or `false_accept_rate`
        is None, spkd.toml decides.
        """
        settings = load_settings()
        self._location: StoreLocation = (
            None
            if store is None
            else MemoryDatabase()
            if store == ":memory:"
            else parse_store_location(os.fspath(store))
        )
        self._config = _override_false_accept_rate(settings, false_accept_rate)
        neural = settings.neural if neural is None else neural
        self._neural = os.fspath(neural) if isinstance(neural, str | PathLike) else bool(neural)
        self._report_progress = report_progress
        self.bundle = load_bundle()

    def enroll(
        self,
        name: str,
        *audio: AudioInput,
        rate: int | None = None,
        existing: ExistingPolicy = "refuse",
        channel: int | None = None,
        force: bool = False,
        tags: Iterable[str] = (),
    ) -> EnrollmentResult:
        """existing: what to do if `name` is enrolled already: "refuse", "add" or "replace".

        force: stores audio that the check for a second voice would refuse.
        tags: added to those that the speaker has.
        """
        tags = validate_tags(tags)
        self._check_enrollment(name, existing)
        warnings: list[str] = []
        inputs = self._report_progress(audio, "Decoding")
        sources = iter_sources(inputs, rate, warnings.append, channel)
        waveforms = decode_enrollment_audio(
            sources if force else check_channel_speakers(self.bundle, sources)
        )
        with SpeakerStore(self._location) as store:
            result = enroll_speaker(
                store, self.bundle, name, waveforms, existing, self._report_progress, force=force, tags=tags
            )
        return result._replace(warnings=warnings + result.warnings)

    def open_enrollment(
        self,
        name: str,
        *,
        rate: int,
        channels: int = 1,
        existing: ExistingPolicy = "refuse",
        channel: int | None = None,
        force: bool = False,
        tags: Iterable[str] = (),
    ) -> EnrollmentSession:
        """Enrolls from live audio, with progress."""
        tags = validate_tags(tags)
        self._check_enrollment(name, existing)
        audio_format = build_sample_format(rate, channels).select_channel(channel)
        return EnrollmentSession(self, name, audio_format, existing, force, tags)

    def speakers(self, tag: str | None = None) -> list[Speaker]:
        with SpeakerStore(self._location) as store:
            return store.list_speakers(None if tag is None else validate_name(tag, "tag"))

    def update_tags(self, name: str, *, add: Iterable[str] = (), remove: Iterable[str] = ()) -> list[str]:
        """Returns the speaker's tags."""
        with SpeakerStore(self._location) as store:
            return store.update_tags(
                validate_name(name, "speaker"), validate_tags(add), validate_tags(remove)
            )

    def forget(self, name: str) -> None:
        with SpeakerStore(self._location) as store:
            Administrator().execute_request(ForgetRequest(validate_name(name, "speaker")), store)

    def verify(
        self,
        name: str,
        audio: AudioInput,
        rate: int | None = None,
        *,
        channel: int | None = None,
        watchlist: str | None = None,
    ) -> Verdict:
        """watchlist: a tag. Its speakers who match are the verdict's `alerts`."""
        return self._score_audio(
            validate_name(name, "speaker"), audio, rate, channel, SearchScope(watchlist=watchlist)
        )

    def identify(
        self,
        audio: AudioInput,
        rate: int | None = None,
        *,
        channel: int | None = None,
        tag: str | None = None,
    ) -> Verdict:
        """`turns` says who spoke when. tag: considers only the speakers with it."""
        return self._score_audio(None, audio, rate, channel, SearchScope(tag))

    def diarize(
        self,
        audio: AudioInput,
        rate: int | None = None,
        *,
        channel: int | None = None,
        tag: str | None = None,
    ) -> Verdict:
        """`identify`, but also with nobody enrolled."""
        return self._score_audio(None, audio, rate, channel, SearchScope(tag), allow_empty=True)

    def open_stream(
        self,
        rate: int,
        claim: str | None = None,
        *,
        channels: int = 1,
        channel: int | None = None,
        stream: str = "stream",
        tag: str | None = None,
        watchlist: str | None = None,
    ) -> VoiceStream:
        """Verifies `claim` on live audio or, without one, identifies. stream: the name in its events."""
        audio_format, warnings = build_sample_format(rate, channels).select_channel(channel), list[str]()
        claim = None if claim is None else validate_name(claim, "speaker")
        context = self.create_context(
            claim, warnings.append, allow_empty=True, scope=SearchScope(tag, watchlist)
        )
        return VoiceStream(context, validate_name(stream, "stream"), audio_format, claim, warnings)

    def compare(self, first: AudioInput, second: AudioInput, rate: int | None = None) -> Verdict:
        """Whether two recordings are of one speaker. Nothing is stored.

        The one with more speech is the reference, which `speaker` names as "first" or "second". The other
        is verified against it.
        """
        warnings: list[str] = []
        recordings = {}
        for name, audio in (("first", first), ("second", second)):
            (waveform,) = decode_enrollment_audio(iter_sources([audio], rate, warnings.append))
            recordings[name] = analyze_recording(self.bundle, waveform)
        reference_name = max(recordings, key=lambda name: recordings[name].speech_seconds)
        reference = recordings.pop(reference_name)
        (test,) = recordings.values()
        scratch_voices = copy(self)
        scratch_voices._location, scratch_voices._extractor = MemoryDatabase(), self._extractor
        try:
            scratch_voices.enroll(reference_name, reference.waveform, rate=WIDEBAND_SAMPLE_RATE, force=True)
        except SpkdError as error:
            return Verdict(
                decision="undecided",
                speaker=None,
                score=0.0,
                llr=0.0,
                speech=round(test.speech_seconds, 2),
                reason="too_little_speech",
                warnings=[*warnings, f"neither recording can be the reference: {error}"],
            )
        if reference.has_two_speakers(self.bundle):
            warnings.append(f"the {reference_name} recording seems to hold two voices")
        verdict = scratch_voices.verify(reference_name, test.waveform, WIDEBAND_SAMPLE_RATE)
        return replace(verdict, warnings=warnings + verdict.warnings)

    def create_context(
        self,
        claim: str | None,
        report_warning: WarningReporter = log.warning,
        allow_empty: bool = False,
        scope: SearchScope = NO_TAGS,
    ) -> ScoringContext:
        """For one claim with its site cohort or, with None, for everyone."""
        if claim is not None and scope.tag is not None:
            raise SpkdError("give either claim or tag, not both", "bad_request")
        scope = SearchScope(*(None if tag is None else validate_name(tag, "tag") for tag in scope))
        loader = GalleryLoader(self._location, self.bundle, self._report_progress, report_warning)
        gallery, cache = loader.load_speakers(claim, scope)
        if not (gallery.indices or cache or allow_empty):
            raise SpkdError("nobody is enrolled; enroll someone with `spkd enroll`", "unknown_speaker")
        extractor = self._extractor
        return ScoringContext(
            bundle=self.bundle,
            calibration=load_calibration(self.bundle.model_id),
            gallery=gallery,
            cache=cache,
            scope=scope,
            config=self._config,
            embedding_scorer=build_embedding_scorer(extractor, self.bundle, self._location)
            if extractor
            else None,
        )

    @cached_property
    def _extractor(self) -> EmbeddingExtractor | None:
        """Loaded for the first verdict, since enrolling and listing do not need it."""
        return load_embedding_extractor(self._neural, self._report_progress)

    def _score_audio(
        self,
        claim: str | None,
        audio: AudioInput,
        rate: int | None,
        channel: int | None,
        scope: SearchScope,
        allow_empty: bool = False,
    ) -> Verdict:
        warnings: list[str] = []
        context = self.create_context(claim, warnings.append, allow_empty, scope)
        with open_input(audio, rate, warnings.append) as all_channels:
            source = all_channels.select_channel(channel)
            if claim is None:
                verdict = identify_source(context, source)
            else:
                (verdict,) = score_stream(context, Stream(AudioBuffer(source.format)), [claim], source.chunks)
        return replace(verdict, warnings=warnings + verdict.warnings)

    def _check_enrollment(self, name: str, existing: ExistingPolicy) -> None:
        """Fails before any audio is read or recorded."""
        name = validate_name(name, "speaker")
        validate_existing_policy(existing)
        with SpeakerStore(self._location) as store:
            check_name_available(name, store.get_revision(name) != NOT_ENROLLED, existing)


class VoiceStream:
    """Scores against the speakers who were enrolled when it was opened. One thread may use it at a time."""

    def __init__(
        self,
        context: ScoringContext,
        name: str,
        audio_format: AudioFormat,
        claim: str | None,
        warnings: list[str],
    ) -> None:
        self.final_events: list[VoiceEvent] = []
        """Set by `finish`: the events of the last partial block, and the withdrawal of the live decision."""
        self._events: list[VoiceEvent] = []
        self._warnings, self._is_closed = warnings, False
        self._stream = EventStream(name, AudioBuffer(audio_format), partial(_collect_event, self._events))
        self._engine = Engine(context)
        self._engine.open_stream(self._stream, [claim], context.scope)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True

    def feed(self, chunk: Samples) -> list[VoiceEvent]:
        """Returns the events of every block that `chunk` completes."""
        self._check_open()
        buffer = self._stream.buffer
        if buffer.append(encode_chunk(chunk, buffer.audio_format.channels)):
            self._engine.drain_stream(self._stream)
        return self._take_events()

    def finish(self) -> Verdict:
        """Ends the stream, and returns the verdict on all of it."""
        self._check_open()
        self._is_closed = True
        stream = self._stream
        self._engine.finish_streams([stream])
        verdict = stream.attach_alerts(stream.trial.decider.build_verdict())
        if stream.trial.decider.decision != "undecided":
            stream.trial.interrupt("ended")
            withdrawal = LiveDecision("undecided", stream.trial.claim, "ended")
            stream.publish_decision(withdrawal, stream.buffer.total_seconds)
        self.final_events = self._take_events()
        return replace(verdict, warnings=self._warnings + verdict.warnings)

    def _check_open(self) -> None:
        if self._is_closed:
            raise SpkdError(f"stream {self._stream.name!r} has ended; open another", "unknown_stream")

    def _take_events(self) -> list[VoiceEvent]:
        events = self._events.copy()
        self._events.clear()
        return events


def _collect_event(events: list[VoiceEvent], topic: bytes, event: Event) -> None:
    assert isinstance(event, ScoreEvent | DecisionEvent | AlertEvent)
    events.append(event)


class EnrollmentSession:
    """Nothing is stored until `finish`."""

    def __init__(
        self,
        voices: Voices,
        name: str,
        audio_format: AudioFormat,
        existing: ExistingPolicy,
        force: bool,
        tags: list[str],
    ) -> None:
        self._channel_count = audio_format.channels
        self._force = force
        self._separator, self._bundle = ChannelSeparator(audio_format), voices.bundle
        self._recorder = EnrollmentRecorder(voices.bundle, audio_format)
        self._enroll = partial(
            voices.enroll, name, rate=WIDEBAND_SAMPLE_RATE, existing=existing, force=force, tags=tags
        )

    def feed(self, chunk: Samples) -> EnrollmentProgress:
        self._recorder.append_audio(data := encode_chunk(chunk, self._channel_count))
        self._separator.append_audio(data)
        return self._recorder.progress

    def finish(self) -> EnrollmentResult:
        """After a `too_little_speech` error, feed more audio and call it again."""
        if not self._force:
            self._separator.check_single_speaker(self._bundle)
        return self._enroll(self._recorder.get_waveform())


def _override_false_accept_rate(config: DecisionConfig, false_accept_rate: float | None) -> DecisionConfig:
    if false_accept_rate is None:
        return config
    if not MIN_FALSE_ACCEPT_RATE <= false_accept_rate <= MAX_FALSE_ACCEPT_RATE:
        raise SpkdError(
            f"false_accept_rate cannot be {false_accept_rate!r}; "
            f"give a number from {MIN_FALSE_ACCEPT_RATE:g} to {MAX_FALSE_ACCEPT_RATE:g}"
        )
    return replace(config, false_accept_rate=false_accept_rate)
