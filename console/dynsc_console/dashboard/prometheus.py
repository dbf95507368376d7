"""Each run's state as Prometheus metrics. A trainer that has failed or died can't export its own."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dynsc.runs.status import RunState
from dynsc_console.dashboard.run_index import RunIndex


class RunStateCollector(Collector):
    def __init__(self, run_index: RunIndex) -> None:
        self._run_index = run_index

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily("dynsc_run_state", "1 for the run's state.", labels=["run", "state"])
        heartbeat_ages = GaugeMetricFamily(
            "dynsc_run_silent_seconds", "Seconds since the run's last heartbeat.", labels=["run"]
        )
        runs, _ = self._run_index.read_all_runs()
        for run in runs:
            heartbeat_ages.add_metric([run.name], run.heartbeat_age_seconds)
            for state in get_args(RunState):
                states.add_metric([run.name, state], state == run.state)
        yield from (states, heartbeat_ages)
