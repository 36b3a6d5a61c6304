"""A daemon's endpoints and keys, and the assignment of streams to several daemons."""

from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from spkd.curve_keys import load_key_pair, load_public_key
from spkd.errors import SpkdError
from spkd.paths import get_default_endpoint

if TYPE_CHECKING:
    import zmq


@dataclass(frozen=True)
class Address:
    """Endpoints default to the local daemon's. TCP needs both keys, which are files from `spkd keygen`."""

    requests: str | None = None
    events: str | None = None
    server_key: Path | str | None = None
    client_key: Path | str | None = None

    @property
    def request_endpoint(self) -> str:
        return self.requests or get_default_endpoint("requests")

    @property
    def event_endpoint(self) -> str:
        return self.events or get_default_endpoint("events")

    def connect_socket(self, socket: zmq.Socket[bytes], endpoint: str) -> None:
        import zmq  # commands that use the local store take an Address too, and need no ZeroMQ

        socket.linger = 0
        if endpoint.startswith("tcp://"):
            if not (self.server_key and self.client_key):
                raise SpkdError(f"{endpoint} needs keys; give --server-key and --client-key")
            socket.curve_serverkey = load_public_key(Path(self.server_key))
            socket.curve_publickey, socket.curve_secretkey = load_key_pair(Path(self.client_key))
            socket.ipv6 = "[" in endpoint
            # A host that loses power sends no FIN, and a subscriber sends nothing that would detect it.
            socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 2
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise SpkdError(
                f"cannot use {endpoint!r} ({error.strerror}); give ipc:///PATH or tcp://HOST:PORT"
            ) from None


DEFAULT_ADDRESS = Address()


def build_no_daemon_error(endpoint: str) -> SpkdError:
    key_hint = ", and check that it lists this client's key" if endpoint.startswith("tcp://") else ""
    return SpkdError(f"no daemon answers at {endpoint}; start one with `spkd serve`{key_hint}", "no_daemon")


def pick(addresses: Collection[Address], stream: str) -> Address:
    """The daemon for a stream, by rendezvous hashing: the same in every process, in any order of the list.

    Adding or removing a daemon moves only the streams that it gains or loses.
    """
    if not addresses:
        raise SpkdError("addresses is empty; give at least one daemon's address")
    return max(
        addresses, key=lambda address: sha256(f"{address.request_endpoint}\n{stream}".encode()).digest()
    )
