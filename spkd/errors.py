"""The one exception that users see."""

from typing import Literal

type ErrorCode = Literal[
    "bad_request",
    "bad_audio",
    "format_changed",
    "stream_taken",
    "unknown_stream",
    "unknown_speaker",
    "unknown_tag",
    "unknown_record",
    "exists",
    "too_little_speech",
    "second_voice",
    "too_large",
    "too_many_streams",
    "queue_full",
    "overloaded",
    "forbidden",
    "shutdown",
    "busy",
    "store",
    "uncalibrated",
    "no_daemon",
    "failed",
    # These come only from the telephony bridge's control API.
    "conflict",
    "unknown_call",
    "unauthorized",
]


class SpkdError(Exception):
    """A failure that the user can act on: the message names the cause and the remedy.

    Programs receive `code` in an error reply's `error` field.
    """

    def __init__(self, message: str, code: ErrorCode = "failed") -> None:
        super().__init__(message)
        self.code = code
