"""Decides which streams are devices in Home Assistant."""

import math
import re
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass

from spkd.bridges.mqtt.home_assistant import TopicLayout, build_slug

MAX_REMOVED_NAME_COUNT = 10_000
_EPHEMERAL_STREAM = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|send-\d+|(enroll|console|check)-[0-9a-f]{8}"
)
"""Names that are generated for one call or file."""


@dataclass(kw_only=True)
class Device:
    slug: str
    discovery_payload: bytes
    is_permanent: bool
    removal_time: float = math.inf


class DeviceRegistry:
    """A device is provisional until its stream's name is used again: its discovery payload is not retained,
    and it is removed once its stream has ended and its sensors have expired.

    permanent_streams: the names that are devices from the start.
    """

    def __init__(self, layout: TopicLayout, permanent_streams: Collection[str]) -> None:
        self._layout = layout
        self._removed_slugs = OrderedDict[str, None]()
        self.devices: dict[str, Device] = {}  # by slug
        for stream in permanent_streams:
            self.add_permanent_device(build_slug(stream), layout.build_discovery_payload(stream))

    def add_permanent_device(self, slug: str, discovery_payload: bytes) -> None:
        self.devices[slug] = Device(slug=slug, discovery_payload=discovery_payload, is_permanent=True)

    def register_stream(self, stream: str, is_start: bool) -> Device | None:
        """Returns the stream's device, if it is new or has changed."""
        if _EPHEMERAL_STREAM.fullmatch(stream):
            return None
        slug, payload = build_slug(stream), self._layout.build_discovery_payload(stream)
        known = self.devices.get(slug)
        is_permanent = (is_start or known.is_permanent) if known else slug in self._removed_slugs
        if known and (known.discovery_payload, known.is_permanent) == (payload, is_permanent):
            return None
        self.devices[slug] = Device(slug=slug, discovery_payload=payload, is_permanent=is_permanent)
        return self.devices[slug]

    def schedule_removal(self, stream: str, now: float) -> None:
        if (device := self.devices.get(build_slug(stream))) and not device.is_permanent:
            device.removal_time = now + self._layout.last_speaker_seconds

    def remove_expired_devices(self, now: float) -> list[str]:
        """Returns their slugs."""
        slugs = [slug for slug, device in self.devices.items() if device.removal_time <= now]
        for slug in slugs:
            del self.devices[slug]
            self._removed_slugs[slug] = None
        while len(self._removed_slugs) > MAX_REMOVED_NAME_COUNT:
            self._removed_slugs.popitem(last=False)
        return slugs
