"""The daemon's core in the test's process, on a fake clock."""

import json
from contextlib import ExitStack

import msgspec

from spkd.daemon.core import DaemonCore
from spkd.daemon.history_writer import HistoryWriter
from spkd.daemon.request_handler import RequestHandler
from spkd.daemon.store_watcher import SpeakerStoreWatcher
from spkd.models.loading import load_calibration
from spkd.settings import HistorySettings, Settings

TICK_SECONDS = 0.1


class CoreHarness(ExitStack):
    """Messages wait in a queue until the next tick. Each event gets the `time` of its publication."""

    def __init__(self, bundle, **settings):
        super().__init__()
        self.now = 1000.0
        self.events, self.replies, self._messages = [], [], []
        store_watcher = self.enter_context(SpeakerStoreWatcher(bundle))
        self.core = DaemonCore(
            settings=Settings(**settings),
            calibration=load_calibration(bundle.model_id),
            store_watcher=store_watcher,
            history_writer=HistoryWriter(HistorySettings()),
            publish=lambda _, event: self.events.append(msgspec.to_builtins(event) | {"time": self.now}),
            reply_sink=self,
            get_time=lambda: self.now,
        )
        self._request_handler = RequestHandler(self.core)

    def send_reply(self, routing_id, data):
        self.replies.append(json.loads(data))

    def is_full(self, routing_id):
        return False

    def send_request(self, op, samples=None, sender="sender", **fields):
        self._messages.append((sender, json.dumps({"op": op, **fields}).encode(), samples))

    def send_audio(self, stream, samples, **fields):
        self.send_request("audio", samples, stream=stream, rate=16000, **fields)

    def run_tick(self, elapsed_seconds=TICK_SECONDS):
        self.now += elapsed_seconds
        self.core.start_tick()
        messages, self._messages = self._messages, []
        for sender, header, samples in messages:
            frame_count = 1 if samples is None else 2
            self._request_handler.handle_message((sender.encode(), None), header, samples, frame_count)
        self.core.finish_tick(is_socket_empty=True)

    def run_for(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.run_tick()

    def get_reply(self, op, **fields):
        """Sends a request, and runs until it is answered."""
        self.send_request(op, id="awaited", **fields)
        while not (self.replies and self.replies[-1].get("id") == "awaited"):
            self.run_tick(0.001)
        return self.replies.pop()
