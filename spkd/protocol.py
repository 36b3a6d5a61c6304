"""Every message between the daemon and its clients. Tags and field names are the wire's keys."""

from typing import Annotated, Literal, TypeIs, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from spkd.audio.format import MAX_CHANNEL_COUNT, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, AudioFormat, Encoding
from spkd.enrollment_rules import ExistingPolicy
from spkd.errors import SpkdError
from spkd.results import (
    Alert,
    Decision,
    HistoryRecord,
    ModelKind,
    Reason,
    Recording,
    Speaker,
    Verdict,
    normalize_speaker_name,
    validate_name,
    validate_tags,
)

type StreamEventState = Literal["started", "stalled", "resumed", "lost_audio", "ended"]
type RequestId = Annotated[str, Meta(max_length=64)] | int
type RecordId = Annotated[int, Meta(ge=1, le=2**53)]
type RecordIds = Annotated[list[RecordId], Meta(min_length=1, max_length=300)]

MAX_HISTORY_PAGE_SIZE = 1000
OPERATOR_TIMEOUT_SECONDS = 120.0
"""How long clients wait for a request that adapts a speaker model."""
CLOCK_INTERVAL_SECONDS = 0.25
"""A sender's audio follows its latest `clock` request by no more than this."""


# Requests


class _Request(Struct, tag_field="op", frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)


class Audio(_Request, tag="audio", frozen=True):
    """The header that precedes each packet of samples."""

    stream: str
    rate: Annotated[int, Meta(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)]  # Hz
    encoding: Encoding = "s16le"
    channels: Annotated[int, Meta(ge=1, le=MAX_CHANNEL_COUNT)] = 1
    claim: str | None = None
    enroll: str | None = None
    existing: ExistingPolicy = "refuse"
    channel: int | None = None  # the one to use, from 1; None mixes them
    force: bool = False  # enrolls even a second voice
    tag: str | None = None  # identifies only among the speakers with it or, in an enrollment, assigns it
    watchlist: str | None = None  # a tag whose speakers raise an alert

    @property
    def format(self) -> AudioFormat:
        return AudioFormat(self.rate, self.encoding, self.channels).select_channel(self.channel)


class ClockRequest(_Request, tag="clock", frozen=True):
    """Dates the audio that follows on this connection, so that the daemon can measure its delay. No reply."""

    time: float  # seconds, on any monotonic clock of the sender's


class _AnsweredRequest(_Request, frozen=True, kw_only=True):
    id: RequestId | None = None  # the reply repeats it


class SyncRequest(_AnsweredRequest, tag="sync", frozen=True):
    stream: str


class EndRequest(_AnsweredRequest, tag="end", frozen=True):
    stream: str


class AbortRequest(_AnsweredRequest, tag="abort", frozen=True):
    stream: str


class StatusRequest(_AnsweredRequest, tag="status", frozen=True):
    pass


class SpeakersRequest(_AnsweredRequest, tag="speakers", frozen=True):
    tag: str | None = None  # lists only the speakers with it


class TagRequest(_AnsweredRequest, tag="tag", frozen=True):
    speaker: str
    add: list[str] = []
    remove: list[str] = []


class ForgetRequest(_AnsweredRequest, tag="forget", frozen=True):
    speaker: str


class RenameRequest(_AnsweredRequest, tag="rename", frozen=True):
    speaker: str
    new_name: str


class RecordingsRequest(_AnsweredRequest, tag="recordings", frozen=True):
    speaker: str


class RecordingAudioRequest(_AnsweredRequest, tag="recording_audio", frozen=True):
    speaker: str
    recording: str


class ForgetRecordingRequest(_AnsweredRequest, tag="forget_recording", frozen=True):
    speaker: str
    recording: str


class HistoryRequest(_AnsweredRequest, tag="history", frozen=True):
    stream: str | None = None
    speaker: str | None = None
    decision: Decision | None = None
    before: RecordId | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_HISTORY_PAGE_SIZE)] = 100


class HistoryAudioRequest(_AnsweredRequest, tag="history_audio", frozen=True):
    record: RecordId


class HistoryGroupsRequest(_AnsweredRequest, tag="history_groups", frozen=True):
    pass


class CorrectRequest(_AnsweredRequest, tag="correct", frozen=True):
    records: RecordIds
    speaker: str
    existing: ExistingPolicy = "refuse"
    force: bool = False  # enrolls even a second voice


class UndoCorrectionRequest(_AnsweredRequest, tag="undo_correction", frozen=True):
    records: RecordIds


type OperatorRequest = (
    SpeakersRequest
    | ForgetRequest
    | RenameRequest
    | TagRequest
    | RecordingsRequest
    | RecordingAudioRequest
    | ForgetRecordingRequest
    | HistoryRequest
    | HistoryAudioRequest
    | HistoryGroupsRequest
    | CorrectRequest
    | UndoCorrectionRequest
)
type ControlRequest = SyncRequest | EndRequest | AbortRequest | StatusRequest | OperatorRequest
type Request = Audio | ClockRequest | ControlRequest

_request_decoder = msgspec.json.Decoder(Request)


def is_operator_request(request: Request) -> TypeIs[OperatorRequest]:
    return isinstance(request, get_args(OperatorRequest.__value__))


def parse_request(header: bytes) -> Request:
    try:
        request: Request = _request_decoder.decode(header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SpkdError(f"the header is not a valid request: {str(error)[:200]}", "bad_request") from None
    if isinstance(request, Audio | SyncRequest | EndRequest | AbortRequest):
        validate_name(request.stream, "stream")
    match request:
        case Audio():
            return _validate_audio_header(request)
        case RenameRequest(speaker=name, new_name=new_name):
            return replace(
                request, speaker=normalize_speaker_name(name), new_name=validate_name(new_name, "speaker")
            )
        case SpeakersRequest(tag=str(tag)):
            return replace(request, tag=validate_name(tag, "tag"))
        case TagRequest(speaker=name, add=added_tags, remove=removed_tags):
            return replace(
                request,
                speaker=normalize_speaker_name(name),
                add=validate_tags(added_tags),
                remove=validate_tags(removed_tags),
            )
        case CorrectRequest(speaker=name):
            return replace(request, speaker=validate_name(name, "speaker"))
        case (
            ForgetRequest(speaker=name)
            | RecordingsRequest(speaker=name)
            | RecordingAudioRequest(speaker=name)
            | ForgetRecordingRequest(speaker=name)
            | HistoryRequest(speaker=str(name))
        ):
            return replace(request, speaker=normalize_speaker_name(name))
    return request


def _validate_audio_header(header: Audio) -> Audio:
    for first, second in (("claim", "enroll"), ("claim", "tag"), ("watchlist", "enroll")):
        if getattr(header, first) is not None and getattr(header, second) is not None:
            raise SpkdError(f"give either {first} or {second}, not both", "bad_request")
    return replace(
        header,
        claim=None if header.claim is None else normalize_speaker_name(header.claim),
        enroll=None if header.enroll is None else validate_name(header.enroll, "speaker"),
        tag=None if header.tag is None else validate_name(header.tag, "tag"),
        watchlist=None if header.watchlist is None else validate_name(header.watchlist, "tag"),
    )


# Replies


class SpeakerList(Struct, frozen=True):
    speakers: list[Speaker]


class TagList(Struct, frozen=True):
    tags: list[str]


class RecordingList(Struct, frozen=True):
    recordings: list[Recording]


class AudioReply(Struct, frozen=True):
    flac: bytes  # base64 on the wire; 16 kHz mono


class HistoryPage(Struct, frozen=True):
    records: list[HistoryRecord]  # newest first
    days: float  # the daemon's settings
    audio: bool


class HistoryGroups(Struct, frozen=True):
    groups: list[list[HistoryRecord]]  # one voice each


class StreamStatus(Struct, frozen=True):
    stream: str
    state: str
    claim: str | None
    decision: Decision
    speaker: str | None
    reason: Reason
    score: float
    speech: float  # seconds
    t: float  # seconds of audio scored
    lag: float  # seconds of audio waiting
    dropped: int  # messages refused, or gaps in a microphone's audio
    device: str | None = None
    trouble: str | None = None  # why it is stalled
    threshold: float | None = None  # the score that accept needs now
    reject_threshold: float | None = None
    alerts: list[Alert] = []


class DaemonStatus(Struct, frozen=True):
    version: str
    instance: str
    uptime: float  # seconds
    model: str
    neural: str | None
    false_accept_rate: float
    speakers: int
    load: float  # the fraction of time that the loop is busy
    overloaded: bool
    dropped: int
    streams: list[StreamStatus]
    deriving: int = 0  # speakers whose model is being recomputed
    audio: float = 0.0  # seconds scored
    refused: dict[str, int] = {}  # requests, by error code
    workers: int = 1  # the scoring processes that answered
    worker_restarts: int = 0
    store_current: bool = True  # if not, the store cannot be read, and nobody is accepted


class ErrorReply(Struct, frozen=True):
    error: str  # an ErrorCode
    message: str


def encode_reply(
    body: Struct | None, op: str | None, stream: str | None, request_id: RequestId | None = None
) -> bytes:
    fields = {} if body is None else msgspec.to_builtins(body)
    optional_fields = {"stream": stream, "id": request_id}
    envelope = {"op": op} | {key: value for key, value in optional_fields.items() if value is not None}
    return msgspec.json.encode({"ok": not isinstance(body, ErrorReply), **envelope, **fields})


# Events


class _Event(Struct, tag_field="type", frozen=True, gc=False):
    pass


class _PerStreamEvent(_Event, frozen=True):
    stream: str
    seq: int  # counts from 0, for each stream and type
    t: float  # seconds into the stream's audio


class ScoreEvent(_PerStreamEvent, tag="score", frozen=True, omit_defaults=True):
    speaker: str | None  # the claim, or the best match so far
    llr: float  # nats per frame
    score: float  # nats
    speech: float  # seconds
    speech_needed: float  # seconds
    scored: int  # frames
    gated: int  # frames
    level: float  # dBFS
    segment_llr: float | None = None  # nats; only when every segment is published


class DecisionEvent(_PerStreamEvent, tag="decision", frozen=True):
    decision: Decision
    speaker: str | None
    score: float  # nats
    reason: Reason
    model: ModelKind = "gmm"
    label: str | None = None  # the accepted name, or one unenrolled voice's `unknown-N`
    accepted_speaker: str | None = None  # derived: `speaker` if the decision is accept

    def __post_init__(self) -> None:
        force_setattr(self, "accepted_speaker", self.speaker if self.decision == "accept" else None)


class AlertEvent(_PerStreamEvent, tag="alert", frozen=True):
    speaker: str  # on the stream's watch list
    score: float  # nats


class StreamEvent(_PerStreamEvent, tag="stream", frozen=True):
    state: StreamEventState
    reason: str
    verdict: Verdict | None = None


class Heartbeat(_Event, tag="heartbeat", frozen=True):
    instance: str  # differs after a restart
    seq: int
    uptime: float  # seconds
    streams: int
    overloaded: bool
    accepted: dict[str, str]  # stream to speaker


type Event = ScoreEvent | DecisionEvent | AlertEvent | StreamEvent | Heartbeat

HEARTBEAT_INTERVAL_SECONDS = 1.0


def build_topic(event_type: str, stream: str | None = None) -> bytes:
    """Subscriptions match by prefix, so the closing slash keeps `mic` apart from `mic2`."""
    return (f"{event_type}/" if stream is None else f"{event_type}/{stream}/").encode()
