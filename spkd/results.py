"""What spkd reports to its users. The field names are public: they are also the JSON keys."""

import unicodedata
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from spkd.errors import SpkdError

MAX_NAME_LENGTH = 64

type Decision = Literal["accept", "reject", "undecided"]
type Reason = Literal[
    "match",
    "other_voice",
    "too_little_speech",
    "unsure",
    "several_voices",
    "talker_changed",
    "claim_changed",
    "nobody_enrolled",
    "checking",
    "silence",
    "stalled",
    "ended",
    "forgotten",
    "enrolling",
    "enrolled",
]
type RecordKind = Literal["stream", "turn", "alert", "enrollment", "erasure", "rename"]
type ModelKind = Literal["gmm", "neural"]


def format_unknown_label(number: int) -> str:
    """number: from 1, in order of appearance within a stream."""
    return f"unknown-{number}"


def normalize_speaker_name(name: str) -> str:
    """Keyboards and file systems encode an accented name in different Unicode forms."""
    return unicodedata.normalize("NFC", name)


def validate_name(name: str, kind: Literal["stream", "speaker", "tag"]) -> str:
    """Names appear unescaped in topics, logs and terminals, so separators and controls are refused.

    Returns the name to use from here on.
    """
    if kind != "stream":
        name = normalize_speaker_name(name)
    has_reserved_character = any(
        character == "/" or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name
    )
    if has_reserved_character or not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise SpkdError(
            f"{name[:80]!r} cannot name a {kind}: use 1 to {MAX_NAME_LENGTH} characters, "
            "without '/' or control characters",
            "bad_request",
        )
    return name


def validate_tags(tags: Iterable[str]) -> list[str]:
    if isinstance(tags, str):
        raise SpkdError(f"tags cannot be the string {tags[:80]!r}; give a list of tags", "bad_request")
    return [validate_name(tag, "tag") for tag in tags]


class Turn(Struct, frozen=True):
    """An interval of a stream with one speaker."""

    start: float  # seconds
    end: float  # seconds
    decision: Decision
    speaker: str | None
    score: float
    speech: float  # seconds
    label: str | None = None  # the accepted name, or one unenrolled voice's `unknown-N`


class Candidate(Struct, frozen=True):
    """An enrolled speaker's score, which implies no decision."""

    speaker: str
    score: float


class Alert(Struct, frozen=True):
    """A speaker on the stream's watch list has matched."""

    speaker: str
    score: float
    t: float  # seconds into the stream's audio


def merge_alerts(*alerts: Alert) -> list[Alert]:
    """Keeps the first for each speaker, in order."""
    first_alerts: dict[str, Alert] = {}
    for alert in alerts:
        first_alerts.setdefault(alert.speaker, alert)
    return list(first_alerts.values())


class Verdict(Struct, frozen=True):
    """The result for all of a stream's speech so far."""

    decision: Decision
    speaker: str | None  # the claim, even if rejected; without a claim, the accepted speaker
    score: float  # a calibrated log-likelihood ratio, in nats
    llr: float  # nats per frame
    speech: float  # seconds
    reason: Reason
    runner_up: Candidate | None = None
    turns: list[Turn] = []
    model: ModelKind = "gmm"
    warnings: list[str] = []
    best_match: Candidate | None = None  # the highest-scoring speaker, accepted or not
    threshold: float | None = None  # the score that accept needed
    accepted_speaker: str | None = None  # derived: `speaker` if the decision is accept
    alerts: list[Alert] = []

    def __post_init__(self) -> None:
        force_setattr(self, "accepted_speaker", self.speaker if self.decision == "accept" else None)

    def __bool__(self) -> bool:
        """True only for accept, so that `if voices.verify(...)` is safe."""
        return self.decision == "accept"


class Speaker(Struct, frozen=True):
    name: str
    speech: float  # seconds
    recordings: int
    band: Literal["wide", "telephone"]
    enrolled: str  # ISO 8601, UTC
    tags: list[str] = []


class Recording(Struct, frozen=True):
    """One of a speaker's enrollment recordings."""

    id: str
    speech: float  # seconds


class HistoryRecord(Verdict, frozen=True, kw_only=True):
    """A past verdict, or a change of the speakers. Like any verdict, it is true only for accept."""

    id: int = 0
    time: str  # ISO 8601, UTC
    kind: RecordKind
    stream: str | None = None
    client: str | None = None  # its CURVE public key
    model_id: str | None = None
    audio: float = 0.0  # seconds kept
    corrected: str | None = None  # the speaker whom an operator has labelled the audio with
    previous_name: str | None = None  # of a rename
