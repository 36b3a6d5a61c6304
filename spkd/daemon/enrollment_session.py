"""A stream that collects audio for an enrollment. It has no trial, and only counts speech."""

from spkd.administration import Administrator
from spkd.audio.buffer import AudioBuffer
from spkd.audio.pcm import decode_waveform
from spkd.daemon.liveness import StreamLiveness
from spkd.daemon.stream import LiveStream, StreamIdentity
from spkd.enrollment.channels import ChannelSeparator
from spkd.enrollment_rules import MIN_ENROLLMENT_SPEECH_SECONDS, ExistingPolicy
from spkd.event_stream import LiveDecision, PublishEvent
from spkd.models.bundle import ModelBundle
from spkd.protocol import ScoreEvent, StreamStatus, build_topic
from spkd.results import Verdict
from spkd.scoring.batch_result import BatchResult
from spkd.storage.speaker_store import SpeakerStore
from spkd.utils.arrays import FloatArray


class EnrollmentSession(LiveStream):
    observes_batches = True

    def __init__(
        self,
        identity: StreamIdentity,
        buffer: AudioBuffer,
        liveness: StreamLiveness,
        publish: PublishEvent,
        speaker: str,
        existing: ExistingPolicy,
        force: bool,
        tag: str | None,
    ) -> None:
        super().__init__(identity, buffer, liveness, publish)
        self.speaker, self.existing, self.force, self.tag = speaker, existing, force, tag
        self.audio = bytearray()
        """All of it, in the sender's format."""
        self._speech_seconds = 0.0
        self._score_event_count = 0

    @property
    def queued_bytes(self) -> int:
        return len(self.audio)

    def on_batch(self, batch: BatchResult, stream_index: int, end_seconds: FloatArray) -> None:
        for speech_seconds, peak_db, audio_seconds in zip(
            batch.speech_seconds[stream_index].tolist(),
            batch.features.peak_db[stream_index].tolist(),
            end_seconds.tolist(),
            strict=True,
        ):
            if speech_seconds:
                self._speech_seconds += speech_seconds
                self._publish_progress(peak_db, audio_seconds)

    def get_status(self, now: float) -> StreamStatus:
        live_decision = LiveDecision("undecided", self.speaker, "enrolling")
        return self._build_status(None, live_decision, 0.0, self._speech_seconds)

    def build_progress_verdict(self) -> Verdict:
        return Verdict(
            decision="undecided",
            speaker=self.speaker,
            score=0.0,
            llr=0.0,
            speech=round(self._speech_seconds, 2),
            reason="enrolling",
        )

    def store_enrollment(
        self, bundle: ModelBundle, administrator: Administrator, store: SpeakerStore
    ) -> Verdict:
        """Takes seconds, so it must not run on the loop's thread."""
        from spkd.storage.enroll import enroll_speaker  # loads FFmpeg

        if not self.force:
            separator = ChannelSeparator(self.buffer.audio_format)
            separator.append_audio(self.audio)
            separator.check_single_speaker(bundle)
        waveform = decode_waveform(self.buffer.audio_format, [self.audio])
        with administrator.track_change(store, self.client_key, self.speaker):
            return enroll_speaker(
                store,
                bundle,
                self.speaker,
                [waveform],
                self.existing,
                force=self.force,
                tags=[self.tag] if self.tag else [],
            ).build_verdict()

    def _publish_progress(self, peak_db: float, audio_seconds: float) -> None:
        event = ScoreEvent(
            stream=self.name,
            seq=self._score_event_count,
            t=audio_seconds,
            speaker=self.speaker,
            llr=0.0,
            score=0.0,
            speech=round(self._speech_seconds, 2),
            speech_needed=round(max(0.0, MIN_ENROLLMENT_SPEECH_SECONDS - self._speech_seconds), 2),
            scored=0,
            gated=0,
            level=peak_db // 1,
        )
        self._score_event_count += 1
        self.publish(build_topic("score", self.name), event)
