"""The daemon's status, for Prometheus. Anyone who reaches the port can read it, so it names nobody."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from spkd.errors import SpkdError
from spkd.protocol import DaemonStatus
from spkd.results import Decision

SCRAPE_TIMEOUT_SECONDS = 5

type GetStatus = Callable[[], Coroutine[Any, Any, DaemonStatus]]


@contextmanager
def serve_metrics(address: str, get_status: GetStatus) -> Iterator[None]:
    """address: HOST:PORT. `get_status` is called on the running loop."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(get_status))
    try:
        url = urlsplit(f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError("not HOST:PORT")
        server, _ = start_http_server(url.port, url.hostname, registry)
    except (OSError, ValueError) as error:
        raise SpkdError(
            f"cannot serve metrics on {address!r} ({error}); give a free address, such as 127.0.0.1:9464"
        ) from None
    with server:
        try:
            yield
        finally:
            server.shutdown()


class _StatusCollector(Collector):
    def __init__(self, get_status: GetStatus) -> None:
        self._get_status, self._loop = get_status, asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        status = asyncio.run_coroutine_threadsafe(self._get_status(), self._loop).result(
            SCRAPE_TIMEOUT_SECONDS
        )
        streams = status.streams
        yield InfoMetricFamily(
            "spkd", "The version and the model.", {"version": status.version, "model": status.model}
        )
        for name, description, value in (
            ("speakers", "Speakers enrolled.", status.speakers),
            ("speakers_deriving", "Speakers whose model or embeddings are not ready.", status.deriving),
            (
                "streams_stalled",
                "Streams without timely audio.",
                sum(stream.state == "stalled" for stream in streams),
            ),
            (
                "lag_seconds",
                "The longest queue of unscored audio.",
                max((stream.lag for stream in streams), default=0),
            ),
            ("load_ratio", "The fraction of the loop's time that live streams need.", status.load),
            ("overloaded", "1 while new streams are refused.", status.overloaded),
            ("store_current", "0 while the speaker store cannot be read.", status.store_current),
            ("workers", "Scoring processes that answer.", status.workers),
        ):
            yield GaugeMetricFamily(f"spkd_{name}", description, value)
        yield CounterMetricFamily("spkd_audio_seconds", "Audio scored.", status.audio)
        yield CounterMetricFamily("spkd_drops", "Gaps in streams' audio.", status.dropped)
        yield CounterMetricFamily("spkd_worker_restarts", "Workers replaced.", status.worker_restarts)
        decision_counts = Counter(dict.fromkeys(get_args(Decision.__value__), 0))
        decision_counts.update(stream.decision for stream in streams)
        yield _add_counts(
            GaugeMetricFamily("spkd_streams", "Open streams.", labels=["decision"]), decision_counts
        )
        yield _add_counts(
            CounterMetricFamily("spkd_refusals", "Requests refused.", labels=["error"]), status.refused
        )


def _add_counts(family: GaugeMetricFamily | CounterMetricFamily, counts: Mapping[str, int]) -> Metric:
    for label, count in counts.items():
        family.add_metric([label], count)
    return family
