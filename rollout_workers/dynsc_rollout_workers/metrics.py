"""A worker's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

TASK_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.tasks = Counter("dynsc_worker_tasks", "Completed tasks.", ["outcome"], registry=registry)
        self.busy = Gauge("dynsc_worker_busy", "1 while a task runs.", registry=registry)
        self.seconds = Histogram(
            "dynsc_worker_task_seconds", "Time per task.", buckets=TASK_SECONDS, registry=registry
        )
        for outcome in ("done", "failed"):
            self.tasks.labels(outcome)
