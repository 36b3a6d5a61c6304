"""How a microphone's packets map to blocks, on a fake clock."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

from spkd.audio.capture_process import PERIOD_SECONDS
from spkd.audio.format import AudioFormat
from spkd.audio.microphone import MicrophoneSource
from spkd.daemon.microphones import MicrophoneCapture
from spkd.settings import MicrophoneSettings

from helpers.core import CoreHarness


@pytest.mark.parametrize(
    "audio_format",
    [AudioFormat(16000), AudioFormat(16000, channels=2), AudioFormat(44100, channels=2)],
    ids=str,
)
def test_every_packet_completes_a_block(bundle, spkd_home, monkeypatch, audio_format):
    packet, block_counts = np.random.default_rng(0).bytes(audio_format.count_bytes(PERIOD_SECONDS)), []

    async def iter_packets():
        for _ in range(5):
            yield packet, False
            harness.run_tick(PERIOD_SECONDS)
            block_counts.append(harness.core.registry.streams_by_name["mic"].buffer.consumed_block_count)
        raise asyncio.CancelledError

    @asynccontextmanager
    async def listen(device):
        yield MicrophoneSource("fake", audio_format, iter_packets())

    monkeypatch.setattr("spkd.daemon.microphones.listen", listen)
    with CoreHarness(bundle) as harness, pytest.raises(asyncio.CancelledError):
        asyncio.run(MicrophoneCapture("mic", MicrophoneSettings(), harness.core, lambda: None).run())
    assert block_counts == [1, 2, 3, 4, 5]
