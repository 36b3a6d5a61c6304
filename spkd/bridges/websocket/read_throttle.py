"""Reads each call's socket a few packets at a time."""

import asyncio

READ_INTERVAL_SECONDS = 0.08
"""Under the interval at which audio is sent to the daemon, so that each send finds some."""


class ReadThrottle:
    """A system call and a task switch for every 20 ms packet cost more than the rest of the bridge."""

    def __init__(self) -> None:
        self._paused_transports: set[asyncio.Transport] = set()

    def pause_reading(self, transport: asyncio.Transport) -> None:
        """For up to READ_INTERVAL_SECONDS, in which the kernel buffers the input."""
        if transport in self._paused_transports or transport.is_closing():
            return
        if not self._paused_transports:
            asyncio.get_running_loop().call_later(READ_INTERVAL_SECONDS, self._resume_reading)
        transport.pause_reading()
        self._paused_transports.add(transport)

    def _resume_reading(self) -> None:
        transports, self._paused_transports = self._paused_transports, set()
        for transport in transports:
            if not transport.is_closing():
                transport.resume_reading()
