"""Keeps the history and stored audio from the group that shares an ipc socket, except for its operators.

Every bridge is in that group, including those that listen on the network.
"""

import grp
import os
import pwd
from contextlib import suppress

import zmq

from spkd import protocol
from spkd.errors import SpkdError

OPERATOR_ONLY_REQUESTS = (
    protocol.RecordingAudioRequest,
    protocol.HistoryRequest,
    protocol.HistoryAudioRequest,
    protocol.HistoryGroupsRequest,
    protocol.CorrectRequest,
    protocol.UndoCorrectionRequest,
)


def _get_peer_ids(frame: zmq.Frame) -> tuple[int, int] | tuple[None, None]:
    """The sender's user and primary group. Over ipc, ZeroMQ's peer address is HOST:UID:GID:PID."""
    try:
        _, user_id, group_id, *_ = str(frame.get("Peer-Address")).split(":")
        return int(user_id), int(group_id)
    except zmq.ZMQError, ValueError:  # the kernel gave no credentials
        return None, None


class LocalAccessPolicy:
    """Reads the user database once, since a lookup can block."""

    def __init__(self, operator_group: str) -> None:
        self._group_name = operator_group
        # Root and the daemon's own user can read the store's files anyway.
        self._user_ids, self._group_ids = {0, os.geteuid()}, set[int]()
        with suppress(KeyError):  # without the group, there are no other operators
            group = grp.getgrnam(operator_group)
            self._group_ids.add(group.gr_gid)
            for name in group.gr_mem:
                with suppress(KeyError):
                    self._user_ids.add(pwd.getpwnam(name).pw_uid)

    def find_error(self, header: zmq.Frame) -> SpkdError | None:
        user_id, group_id = _get_peer_ids(header)
        if user_id in self._user_ids or group_id in self._group_ids:
            return None
        with suppress(SpkdError):  # the request handler reports an invalid header
            if isinstance(request := protocol.parse_request(header.bytes), OPERATOR_ONLY_REQUESTS):
                return SpkdError(
                    f"user {user_id} may not send {request.op}; add it to the group {self._group_name!r} "
                    "(access.operator_group), and restart the daemon",
                    "forbidden",
                )
        return None
