"""spkd knows who is talking now. `Client` and `Subscriber` talk to a daemon; `Voices` works without one.

Each name is imported at its first use, so that a client loads no numpy and the library no ZeroMQ.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spkd.client import Address, Audio, Client, Subscriber
    from spkd.client.aio import AsyncClient, AsyncSubscriber
    from spkd.errors import SpkdError
    from spkd.library import Voices
    from spkd.protocol import AlertEvent, DecisionEvent, ScoreEvent, StreamEvent
    from spkd.results import Speaker, Turn, Verdict

__version__ = "0.1.0"

__all__ = [
    "Address",
    "AlertEvent",
    "AsyncClient",
    "AsyncSubscriber",
    "Audio",
    "Client",
    "DecisionEvent",
    "ScoreEvent",
    "Speaker",
    "SpkdError",
    "StreamEvent",
    "Subscriber",
    "Turn",
    "Verdict",
    "Voices",
]

_NAMES_BY_MODULE = {
    "client": ("Address", "Audio", "Client", "Subscriber"),
    "client.aio": ("AsyncClient", "AsyncSubscriber"),
    "errors": ("SpkdError",),
    "library": ("Voices",),
    "protocol": ("AlertEvent", "DecisionEvent", "ScoreEvent", "StreamEvent"),
    "results": ("Speaker", "Turn", "Verdict"),
}


def __getattr__(name: str) -> object:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
