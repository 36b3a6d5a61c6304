"""Runs an operator's request: with --requests at that daemon, and otherwise on the local stores."""

from typing import cast

import msgspec

from spkd.address import Address
from spkd.administration import Administrator
from spkd.protocol import OPERATOR_TIMEOUT_SECONDS, OperatorRequest, parse_request
from spkd.storage.speaker_store import SpeakerStore


def execute_request[Reply](address: Address, request: OperatorRequest, reply_type: type[Reply]) -> Reply:
    """Give `object` as the type of a reply that has no fields."""
    request = cast("OperatorRequest", parse_request(msgspec.json.encode(request)))  # validates and normalises
    if address.requests:
        from spkd.client import Client  # loads ZeroMQ

        with Client(address) as client:
            return client.send_request(request, reply_type, OPERATOR_TIMEOUT_SECONDS)
    with SpeakerStore() as store:
        return cast("Reply", Administrator().execute_request(request, store))
