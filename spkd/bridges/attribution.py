"""Attributes a voice command to a speaker."""

import re
import secrets

from spkd.results import Verdict

CHECK_STREAM_PATTERN = re.compile(r"check-[0-9a-f]{8}")
"""The names of the streams on which the Wyoming proxy scores parts of a command again."""


def generate_check_stream_name() -> str:
    return f"check-{secrets.token_hex(4)}"


def get_first_speaker(verdict: Verdict) -> str | None:
    """The speaker accepted in the first turn. Later turns, such as a television's, do not affect it."""
    if not verdict.turns:
        return verdict.accepted_speaker
    return verdict.turns[0].speaker if verdict.turns[0].decision == "accept" else None
