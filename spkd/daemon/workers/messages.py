"""What a worker and its parent send over their socket pair: MessagePack, each after its length.

A worker pulls: each tick starts with a `Pull`, which blocks until the parent has read the request socket and
answered with a `Batch`. So a worker dates its audio as if it read that socket, and it is suspended whenever
its parent is. Times are on `time.monotonic`, which the processes share.
"""

import struct

from msgspec import Struct

from spkd.daemon.replies import Sender
from spkd.errors import ErrorCode
from spkd.protocol import DaemonStatus
from spkd.settings import Settings

LENGTH_PREFIX = struct.Struct("<Q")


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


# The items of a batch


class ClientMessage(_Message):
    sender: Sender
    header: bytes
    last_frame: bytes
    frame_count: int


class RefusedMessage(_Message):
    """Audio that the parent has refused or lost. The worker replies, and applies the loss to the stream."""

    sender: Sender
    header: bytes
    error_code: ErrorCode
    error_message: str


class StatusQuery(_Message):
    pass


class RefreshQuery(_Message):
    """Answered once the worker has applied every committed change of the speaker store."""


type BatchItem = ClientMessage | RefusedMessage | StatusQuery | RefreshQuery


# From the parent


class Setup(_Message):
    settings: Settings
    operator_keys: set[str]


class Wake(_Message):
    """Items are queued."""


class Batch(_Message):
    items: list[BatchItem]
    has_more_items: bool  # in the parent's queue for this worker
    is_socket_empty: bool
    other_workers_bytes: int  # their part of limits.queued_bytes
    backlog_time: float | None  # in a worker's first batch: when the first item was queued


type ParentMessage = Setup | Wake | Batch


# From a worker


class Ready(_Message):
    status: DaemonStatus


class Failure(_Message):
    error_code: ErrorCode
    error_message: str


class Pull(_Message):
    has_unhandled_items: bool  # if so, the batch is empty


class TickReport(_Message):
    start_time: float
    reserved_bytes: int  # its part of limits.queued_bytes
    events: list[tuple[bytes, bytes]]  # topic and JSON
    replies: list[tuple[bytes, bytes]]  # routing id and JSON
    answers: list[DaemonStatus | None]  # to the queries, in order


type WorkerMessage = Ready | Failure | Pull | TickReport
