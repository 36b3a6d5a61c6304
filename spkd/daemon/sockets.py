"""Binds the daemon's two sockets, and decides who may use them."""

import fcntl
import logging
import os
import stat
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import msgspec
import zmq

from spkd.curve_keys import load_key_pair, load_public_key
from spkd.daemon.admission import Samples
from spkd.daemon.local_access import LocalAccessPolicy
from spkd.daemon.replies import Replier, Sender, parse_reply_address
from spkd.daemon.reply_socket import ReplySocket
from spkd.errors import SpkdError
from spkd.event_stream import PublishEvent
from spkd.settings import Settings

log = logging.getLogger(__name__)

MAX_OUTGOING_MESSAGE_COUNT = 50_000
"""For each peer that is slow to read. Past it, that peer alone misses messages."""
MAX_INCOMING_MESSAGE_COUNT = 8000
"""For each sender. One that carries thousands of streams sends this many in a tick."""
MAX_SUBSCRIPTION_BYTES = 4096
MAX_DRAIN_MESSAGE_COUNT, MAX_DRAIN_SECONDS = 8000, 0.1
"""In one tick, so that a flood of requests cannot prevent scoring."""

type HandleMessage = Callable[[Sender, bytes, Samples, int], None]
"""Receives a message's sender, header, last frame and frame count."""


class Sockets(ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._access = settings.access
        self.operator_keys: set[str] = set()
        requests, events = endpoints = settings.request_endpoint, settings.event_endpoint
        if requests == events:
            raise SpkdError(f"requests and events cannot share {requests}; give each its own endpoint")
        self._context = zmq.Context()
        self.callback(self._context.term)
        try:
            # Without an authenticator ZeroMQ admits every key, so it must outlive the sockets.
            if tcp_endpoints := [endpoint for endpoint in endpoints if endpoint.startswith("tcp://")]:
                self._start_authenticator(tcp_endpoints[0])
            self.requests = self._create_socket(zmq.ROUTER)
            # A sender that reconnects under its own routing id keeps its streams.
            self.requests.router_handover = True
            self.requests.rcvhwm = MAX_INCOMING_MESSAGE_COUNT
            # ZeroMQ disconnects on a larger frame. The margin lets most oversized ones get an error reply.
            self.requests.maxmsgsize = 4 * settings.limits.message_bytes
            self.has_curve_senders = self._bind(self.requests, requests)
            is_shared = self._access.group and not self.has_curve_senders
            self._local_access = LocalAccessPolicy(self._access.operator_group) if is_shared else None
            self.events = self._create_socket(zmq.PUB)
            self.events.maxmsgsize = MAX_SUBSCRIPTION_BYTES
            self._bind(self.events, events)
        except BaseException:
            self.close()
            raise

    def create_publisher(self) -> PublishEvent:
        send_event, encode = self.create_event_sender(), msgspec.json.Encoder().encode
        return lambda topic, event: send_event(topic, encode(event))

    def create_event_sender(self) -> Callable[[bytes, bytes], None]:
        """For a topic, and an event that is already encoded."""
        # The backend's own method, and a plain int: pyzmq's wrapper and enums cost more than the send.
        send, more_flag = super(zmq.Socket, self.events).send, int(zmq.SNDMORE)

        def send_event(topic: bytes, data: bytes) -> None:
            send(topic, more_flag)
            send(data)

        return send_event

    def read_requests(self, handle_message: HandleMessage, deadline: float) -> bool:
        """Returns whether the socket is empty."""
        receive = self.requests.recv
        has_curve_senders, no_block_flag = self.has_curve_senders, int(zmq.NOBLOCK)
        for _ in range(MAX_DRAIN_MESSAGE_COUNT):
            try:
                routing_id = receive(no_block_flag)
            except zmq.Again:
                return True
            # A Frame tells whether more follow, at a third of the cost of asking the socket.
            header = last_frame = receive(0, False)
            frame_count = 1
            while last_frame.more:
                last_frame = receive(0, False)
                frame_count += 1
            key = str(header.get("User-Id")) if has_curve_senders else None
            if frame_count > 1 or self._authorize_local_request(routing_id, header):
                handle_message((routing_id, key), header.bytes, last_frame, frame_count)  # type: ignore[arg-type]
            if time.monotonic() > deadline:
                break
        return False

    def has_requests(self) -> bool:
        """The socket's descriptor is edge-triggered, so call this before waiting on it."""
        return bool(int(self.requests.get(zmq.EVENTS)) & zmq.POLLIN)

    def _authorize_local_request(self, routing_id: bytes, header: zmq.Frame) -> bool:
        """Replies to a request that it refuses. Only this socket has the peer's credentials."""
        if self._local_access is None:
            return True
        if error := self._local_access.find_error(header):
            address = parse_reply_address((routing_id, None), header.bytes)
            Replier(ReplySocket(self.requests)).send_reply(address, error)
        return error is None

    def _create_socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm = MAX_OUTGOING_MESSAGE_COUNT
        socket.backlog = 4096  # after a restart, every client reconnects at once
        self.callback(socket.close, linger=500)  # time for the last withdrawals to be sent
        return socket

    def _bind(self, socket: zmq.Socket[bytes], endpoint: str) -> bool:
        """Returns whether the endpoint uses CURVE."""
        scheme, _, address = endpoint.partition("://")
        try:
            if scheme == "ipc" and address and not address.startswith(("@", "*")):
                self._bind_file(socket, Path(address))
            elif scheme == "tcp":
                socket.curve_publickey, socket.curve_secretkey = self._key_pair
                socket.curve_server = socket.tcp_keepalive = True
                socket.ipv6 = address.startswith("[")
                socket.bind(endpoint)
            else:
                raise SpkdError(f"cannot listen on {endpoint!r}; give ipc:///PATH or tcp://ADDRESS:PORT")
        except (zmq.ZMQError, OSError) as error:
            raise SpkdError(
                f"cannot listen on {endpoint} ({error.strerror}); choose another endpoint"
            ) from None
        return scheme == "tcp"

    def _bind_file(self, socket: zmq.Socket[bytes], path: Path) -> None:
        if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
            raise SpkdError(
                f"{path} is too long for a socket ({zmq.IPC_PATH_MAX_LEN} bytes); choose a shorter path"
            )
        path.parent.mkdir(0o750 if self._access.group else 0o700, parents=True, exist_ok=True)
        # Binding replaces whatever is at the path, even another daemon's socket or someone's file.
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        self.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SpkdError(
                f"a daemon is already listening on {path}; stop it, or choose other endpoints"
            ) from None
        if path.exists() and not stat.S_ISSOCK(path.stat().st_mode):
            raise SpkdError(f"{path} exists and is not a socket; choose another endpoint")
        umask = os.umask(0o117 if self._access.group else 0o177)
        try:
            socket.bind(f"ipc://{path}")
        finally:
            os.umask(umask)
        self.callback(path.unlink, missing_ok=True)

    def _start_authenticator(self, endpoint: str) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        access = self._access
        if not (access.secret_key and (access.clients or access.operators)):
            raise SpkdError(
                f"{endpoint} needs CURVE keys; make them with `spkd keygen`, "
                "then set secret_key and clients under [access] in the configuration"
            )
        self._key_pair = load_key_pair(Path(access.secret_key))
        operators = {load_public_key(Path(file)) for file in access.operators}
        clients = {load_public_key(Path(file)) for file in access.clients}
        self.operator_keys = {key.decode() for key in operators}
        authenticator = ThreadAuthenticator(self._context)
        authenticator.configure_curve_callback(credentials_provider=_KeyAllowlist(clients | operators))
        authenticator.start()
        self.callback(authenticator.stop)


class _KeyAllowlist:
    def __init__(self, allowed_keys: set[bytes]) -> None:
        self._allowed_keys = allowed_keys

    def callback(self, _domain: str, key: bytes) -> bool:
        if not (is_listed := key in self._allowed_keys):
            _log_refused_key(key)
        return is_listed


@lru_cache(1024)  # once for each key, however often it reconnects
def _log_refused_key(key: bytes) -> None:
    log.warning("refused the client key %s, which is not listed under [access]", key.decode())
