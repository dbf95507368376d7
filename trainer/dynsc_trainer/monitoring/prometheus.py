"""The trainer's Prometheus metrics: its status, and the latest of each value in its log."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dynsc.metrics.gain import Comparison
from dynsc.results import METRICS
from dynsc.runs.status import Readiness, RunStatus

PREFIX = "dynsc_trainer_"
LOGGED_GAUGES = {
    "reward": "The mean reward of the last update's rollouts.",
    "training_reward": "The mean of the reward that is optimized, over those that had subjects.",
    "no_subjects": "The fraction of the rollouts that had no subjects.",
    "failed": "The fraction of the rollouts that could not be scored.",
    "loss": "Of the last update.",
    "grad_norm": "Of the last update, before clipping.",
    "validation_loss": "The latest of an sft stage.",
}


class TrainerMetrics(Collector):
    def __init__(self, get_status: Callable[[], RunStatus]) -> None:
        self._get_status = get_status
        self._latest: dict[str, Any] = {}
        self._seconds: dict[str, float] = {}
        self._skipped_count = 0
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def begin_stage(self) -> None:
        self._latest = {}

    def record_update(self, row: dict[str, Any]) -> None:
        """Replaces each mapping whole, as a scrape reads them from another thread."""
        self._latest = self._latest | row
        timing = row.get("timing", {})
        self._seconds = self._seconds | {name: self._seconds.get(name, 0) + timing[name] for name in timing}
        self._skipped_count += row["grad_norm"] is None

    def collect(self) -> Iterator[Metric]:
        yield from _collect_status(self._get_status())
        latest = self._latest
        for name, description in LOGGED_GAUGES.items():
            if latest.get(name) is not None:
                yield _create_gauge(name, description, latest[name])
        drift = latest.get("drift", {})
        yield _create_labeled_gauge(
            "drift", "Of the rollouts from the base model's, relative.", "guard", drift
        )
        for name in ("reward_parts", "loss_parts"):
            yield _create_labeled_gauge(
                name.removesuffix("s"), "Of the last update.", "part", latest.get(name) or {}
            )
        if "evaluation" in latest:
            yield from _collect_evaluation(Comparison.model_validate(latest["evaluation"]))
        yield CounterMetricFamily(
            f"{PREFIX}skipped_updates", "Their gradient was not finite.", self._skipped_count
        )
        phase_seconds = CounterMetricFamily(
            f"{PREFIX}seconds", "Time in the updates of nft stages.", labels=["phase"]
        )
        for phase, seconds in self._seconds.items():
            phase_seconds.add_metric([phase], seconds)
        yield phase_seconds


def _collect_status(status: RunStatus) -> Iterator[Metric]:
    yield _create_gauge("update", "Updates done, over all stages.", status.update)
    yield _create_gauge("planned_updates", "Updates in the recipe.", status.updates)
    yield _create_gauge(
        "idle_seconds", "Since the last finished update or task.", status.beat - status.progressed
    )
    if status.queue:
        yield _create_gauge("workers", "Living workers.", status.queue.workers)
        yield _create_labeled_gauge(
            "tasks", "Unfinished tasks.", "state", status.queue.model_dump(exclude={"workers"})
        )
    if status.servers:
        counts = Counter(status.servers.values())
        states = {state: counts[state] for state in get_args(Readiness)}
        yield _create_labeled_gauge("reward_servers", "By their response to /ready.", "state", states)


def _collect_evaluation(comparison: Comparison) -> Iterator[Metric]:
    gain = comparison.gain.model_dump() if comparison.gain else {}
    yield _create_labeled_gauge("gain", "Of the last evaluation, with its 95% interval.", "estimate", gain)
    yield _create_gauge("gain_valid", "1 if that gain is positive and kept the guards.", comparison.is_valid)
    yield _create_labeled_gauge(
        "guard_ratio", "Trained over base, in that evaluation.", "guard", comparison.guards
    )
    ratios = {name: comparison.means[name].ratio for name in METRICS}
    yield _create_labeled_gauge("metric_ratio", "Trained over base, in that evaluation.", "metric", ratios)


def _create_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, description, value)


def _create_labeled_gauge(
    name: str, description: str, label: str, values: Mapping[str, float | None]
) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, description, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family
