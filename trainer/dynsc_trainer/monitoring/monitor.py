"""The training loop's single interface to the status file, Prometheus and the experiment trackers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx

from dynsc.client.load_balancer import LoadBalancer, Replica
from dynsc.config.recipe import Recipe
from dynsc.exchange.protocol import Exchange
from dynsc.runs.directory import RunDirectory
from dynsc.runs.status import HEARTBEAT_SECONDS, QueueStatus, Readiness, RunStatus
from dynsc.runs.summary import StageSummary
from dynsc.utils.files import write_text
from dynsc.utils.services import run_periodically, serve_metrics
from dynsc.utils.terminal import describe_error, escape_control_characters
from dynsc_trainer.monitoring.options import MonitoringOptions
from dynsc_trainer.monitoring.prometheus import TrainerMetrics
from dynsc_trainer.monitoring.stall_detection import StallDetector
from dynsc_trainer.monitoring.trackers import ExperimentTracker, summarize_comparison

PROBE_SECONDS = 5.0
READINESS_BY_STATUS: dict[int, Readiness] = {HTTPStatus.OK: "ready", HTTPStatus.SERVICE_UNAVAILABLE: "full"}


class Monitor:
    """Every rank reports to one. Only the main rank enters `serve_metrics` and `run_heartbeat`."""

    def __init__(self, recipe: Recipe, run: RunDirectory, options: MonitoringOptions) -> None:
        self._recipe, self._run, self._options = recipe, run, options
        self._stall_detector, self._update, self._activity = StallDetector(), 0, "starting"
        self._exchange: Exchange | None = None
        self._queue: QueueStatus | None = None
        self._servers: dict[str, Readiness] = {}
        self._trackers: list[ExperimentTracker] = []
        self._metrics, self._preserves_status = TrainerMetrics(self._get_status), False

    @contextmanager
    def serve_metrics(self) -> Iterator[None]:
        """Serve the Prometheus metrics, and probe the reward servers. It writes no file."""
        options = self._options
        with ExitStack() as stack:
            stack.enter_context(
                serve_metrics(self._metrics.registry, options.metrics_host, options.metrics_port)
            )
            if options.server:
                servers = LoadBalancer(options.server, None, PROBE_SECONDS)
                stack.callback(servers.close)
                stack.enter_context(run_periodically(lambda: self._probe_servers(servers), PROBE_SECONDS))
            yield

    @contextmanager
    def run_heartbeat(self) -> Iterator[None]:
        """Write the status file periodically, and run the trackers. Requires the run's lock."""
        path, options = self._run.status, self._options
        previous_status = path.read_text("utf-8", "replace") if path.exists() else None
        self._trackers = [ExperimentTracker(name, self._recipe, self._run) for name in options.trackers]
        final_fields: dict[str, Any] = {"state": "finished"}
        try:
            with run_periodically(self._write_heartbeat, HEARTBEAT_SECONDS):
                yield
        except (KeyboardInterrupt, SystemExit):  # fmt: skip
            final_fields = {"state": "interrupted"}
            raise
        except BaseException as error:
            final_fields = {"state": "failed", "error": escape_control_characters(describe_error(error))}
            raise
        finally:
            if self._preserves_status and previous_status:
                write_text(path, previous_status)
            else:
                self._write_heartbeat(**final_fields)
            for tracker in self._trackers:
                tracker.close()

    @contextmanager
    def preserve_status_on_error(self) -> Iterator[None]:
        """An error in this block rejects this start of the run, and restores the previous start's status."""
        self._preserves_status = True
        yield
        self._preserves_status = False

    def watch_exchange(self, exchange: Exchange | None) -> None:
        self._exchange, self._activity = exchange, "waiting for a worker"

    def begin_stage(self, update: int) -> None:
        self._update, self._activity = update, "preparing"
        self._stall_detector.begin_stage()
        self._metrics.begin_stage()

    def set_activity(self, activity: str) -> None:
        self._activity = activity
        self._stall_detector.record_progress()

    def log_update(self, row: dict[str, Any]) -> None:
        self._update = row["update"]
        self._stall_detector.record_progress(is_update=True)
        self._metrics.record_update(row)
        values = row | {"update": None}
        if "evaluation" in row:
            values["evaluation"] = summarize_comparison(row["evaluation"])
        for tracker in self._trackers:
            tracker.log_values(row["update"], values)

    def log_report(self, summary: StageSummary) -> None:
        for tracker in self._trackers if summary.comparison else ():
            tracker.log_values(
                self._update, {"report": summarize_comparison(summary.model_dump()["comparison"])}
            )

    def _probe_servers(self, servers: LoadBalancer) -> None:
        self._servers = {replica.name: _get_readiness(replica) for replica in servers.list_replicas()}

    def _get_status(self, **final_fields: Any) -> RunStatus:
        return RunStatus(
            activity=self._activity,
            update=self._update,
            updates=self._recipe.total_updates,
            beat=time.time(),
            progressed=self._stall_detector.progress_time,
            patience=self._stall_detector.timeout,
            queue=self._queue,
            servers=self._servers,
            **final_fields,
        )

    def _write_heartbeat(self, **final_fields: Any) -> None:
        if self._exchange:
            previous_queue, self._queue = self._queue, self._exchange.get_queue_status()
            if previous_queue and previous_queue.unfinished != self._queue.unfinished:
                self._stall_detector.record_progress()
        with suppress(OSError):  # the next checkpoint reports a full disk
            self._get_status(**final_fields).write(self._run.status)


def _get_readiness(replica: Replica) -> Readiness:
    try:
        return READINESS_BY_STATUS.get(replica.http.get(f"{replica.url}/ready").status_code, "down")
    except httpx.HTTPError:
        return "down"
