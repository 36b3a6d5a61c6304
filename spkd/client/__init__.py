"""The daemon's clients. `spkd.client.aio` has the same for asyncio.

    with Client() as client:
        verdict = client.judge(Audio("door", rate=16000, claim="alice"), samples)
    print(verdict.accepted_speaker)

Clients reconnect automatically, and each belongs to one thread. Failures are SpkdErrors.
"""

from spkd.address import Address, pick
from spkd.client.blocking import Client, Subscriber
from spkd.client.notices import Gap, Notice, Online, Silent, Speaking
from spkd.errors import SpkdError
from spkd.protocol import AlertEvent, Audio, DecisionEvent, Event, Heartbeat, ScoreEvent, StreamEvent
from spkd.results import Verdict

__all__ = [
    "Address",
    "AlertEvent",
    "Audio",
    "Client",
    "DecisionEvent",
    "Event",
    "Gap",
    "Heartbeat",
    "Notice",
    "Online",
    "ScoreEvent",
    "Silent",
    "Speaking",
    "SpkdError",
    "StreamEvent",
    "Subscriber",
    "Verdict",
    "pick",
]
