"""The console's snapshot of the open streams."""

import asyncio
from unittest.mock import AsyncMock, Mock

from spkd.bridges.web.live import LiveMonitor
from spkd.client import Address


def test_only_generated_check_streams_are_omitted():
    streams = [Mock(stream=name, alerts=[]) for name in ("check-in", "check-0123abcd")]
    client = Mock(status=AsyncMock(return_value=Mock(streams=streams, speakers=1)))
    snapshot = asyncio.run(LiveMonitor(Address(), client).get_snapshot())
    assert ([view.stream for view in snapshot.streams], snapshot.stream_count) == (["check-in"], 1)
