"""Prometheus metrics. No label takes its value from a request."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dynsc.perception.backends.batching import BatchExecutor
from dynsc_reward_server.admission import AdmissionQueue

LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
ROUTES = ("/v1/score", "/compute", "/score")
EXECUTOR_COUNTERS = {
    "batches": "Batches that a model ran.",
    "shared_batches": "Batches with rows from several videos.",
    "rows": "Frames or crops that a model ran, excluding padding.",
}


class ServerMetrics(Collector):
    def __init__(self, admission_queue: AdmissionQueue, executors: Mapping[str, BatchExecutor]) -> None:
        self._admission_queue, self._executors = admission_queue, executors
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("dynsc_requests", "Responses sent.", ("route", "code"), registry=registry)
        self.request_seconds = Histogram(
            "dynsc_request_seconds",
            "From arrival to response.",
            ("route",),
            registry=registry,
            buckets=LATENCY_BUCKETS,
        )
        self.videos = Counter("dynsc_videos", "Videos by their status.", ("status",), registry=registry)
        self.scoring_seconds = Histogram(
            "dynsc_scoring_seconds",
            "For one video, excluding queue time.",
            registry=registry,
            buckets=LATENCY_BUCKETS,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "dynsc_queue_requests", "Requests in the queue.", self._admission_queue.request_count
        )
        yield GaugeMetricFamily(
            "dynsc_queue_bytes", "The size of their bodies.", self._admission_queue.byte_count
        )
        for count, description in EXECUTOR_COUNTERS.items():
            family = CounterMetricFamily(f"dynsc_model_{count}", description, labels=["model"])
            for model, executor in self._executors.items():
                family.add_metric([model], getattr(executor, count))
            yield family

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        """Return `app` with middleware that measures the scoring routes."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            route, start = scope.get("path"), time.monotonic()

            async def record_and_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.requests.labels(route, message["status"]).inc()
                    self.request_seconds.labels(route).observe(time.monotonic() - start)
                await send(message)

            await app(scope, receive, record_and_send if route in ROUTES else send)

        return handle_request
