"""Snapshots of a run, read from its directory."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.errors import DynscError, get_first_line
from dynsc.runs.directory import RunDirectory
from dynsc.runs.layout import StageDirectory
from dynsc.runs.stage_results import get_stage_directory
from dynsc.runs.status import RunState, RunStatus
from dynsc.runs.summary import RunSummary, StageSummary, VersionedDocument
from dynsc_console.dashboard.metrics_log import MetricsLogReader, StageLog

DocumentT = TypeVar("DocumentT", bound=VersionedDocument)


def require_inside_run(run: RunDirectory, path: Path) -> Path:
    """Return `path`. Every file is opened through this, as a stored name or a symlink can point anywhere."""
    if not path.resolve().is_relative_to(run.root.resolve()):
        raise DynscError(f"{path} resolves outside the run directory")
    return path


@dataclass(frozen=True)
class StageSnapshot:
    name: str
    config: AnyStage
    directory: StageDirectory
    update_offset: int
    """The number of updates in earlier stages."""
    planned_updates: int
    log: StageLog
    result: StageSummary | None

    @property
    def completed_updates(self) -> int:
        return int(self.log.rows["update"][-1]) - self.update_offset if len(self.log.rows) else 0

    @property
    def reported_update(self) -> int:
        """The update that `result` reports on, counted from the run's start."""
        return self.update_offset + ((self.result.update or 0) if self.result else 0)


@dataclass(frozen=True)
class RunSnapshot:
    name: str
    directory: RunDirectory
    recipe: Recipe
    stages: list[StageSnapshot]
    summary: RunSummary | None
    status: RunStatus | None
    read_time: float
    log_mtime: float
    """Unix times. A run without a log has the modification time of its recipe."""
    damaged_line_count: int

    @property
    def is_finished(self) -> bool:
        return self.summary is not None

    @property
    def state(self) -> RunState | None:
        """None for an unfinished run without `status.json`."""
        if self.is_finished:
            return "finished"
        return self.status.get_state(self.read_time) if self.status else None

    @property
    def heartbeat_age_seconds(self) -> float:
        return self.read_time - (self.status.beat if self.status else self.log_mtime)

    @property
    def current_stage(self) -> StageSnapshot:
        """The stage in progress, or the one that the run ended in."""
        finished_count = sum(stage.result is not None for stage in self.stages)
        return self.stages[min(finished_count - self.is_finished, len(self.stages) - 1)]

    @property
    def completed_updates(self) -> int:
        return sum(stage.completed_updates for stage in self.stages)

    @property
    def planned_updates(self) -> int:
        """Excludes the updates that a stage skipped by stopping early."""
        return sum(
            stage.completed_updates if stage.result else stage.planned_updates for stage in self.stages
        )


class RunReader:
    """Caches the recipe and the log of one run directory. Thread-safe."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory, self._log_reader, self._lock = directory, MetricsLogReader(), threading.Lock()
        self._cached_recipe: tuple[int, Recipe] | None = None

    def read_snapshot(self, name: str) -> RunSnapshot:
        try:
            with self._lock:
                return self._read_files(name)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            message = f"the run in {self.directory.root} can't be read: {get_first_line(error)}"
            raise DynscError(message) from error

    def _read_files(self, name: str) -> RunSnapshot:
        """Results are read before the log, so that none is newer than the log."""
        run, recipe, log_reader = self.directory, self._read_recipe(), self._log_reader
        status = self._read_document(RunStatus, run.status)
        summary = self._read_document(RunSummary, run.summary)
        directories = [get_stage_directory(recipe, config, run) for config in recipe.stages]
        results = [self._read_document(StageSummary, directory.result) for directory in directories]
        if summary:
            results[: len(summary.stages)] = summary.stages
        log_reader.read_new_rows(require_inside_run(run, run.metrics), get_stage_name(recipe.stages[0]))
        stages: list[StageSnapshot] = []
        for config, directory, result in zip(recipe.stages, directories, results, strict=True):
            stage = StageSnapshot(
                name=get_stage_name(config),
                config=config,
                directory=directory,
                update_offset=sum(earlier.completed_updates for earlier in stages),
                planned_updates=recipe.get_update_count(config),
                log=log_reader.stages.get(get_stage_name(config), StageLog()),
                result=result,
            )
            stages.append(stage)
        log_mtime = (run.metrics if run.metrics.exists() else run.config).stat().st_mtime
        return RunSnapshot(
            name, run, recipe, stages, summary, status, time.time(), log_mtime, log_reader.damaged_line_count
        )

    def _read_recipe(self) -> Recipe:
        run = self.directory
        require_inside_run(run, run.manifest)
        mtime_ns = require_inside_run(run, run.config).stat().st_mtime_ns
        if not self._cached_recipe or self._cached_recipe[0] != mtime_ns:
            self._cached_recipe = mtime_ns, run.read_recipe()
        return self._cached_recipe[1]

    def _read_document(self, document_type: type[DocumentT], path: Path) -> DocumentT | None:
        return document_type.read(require_inside_run(self.directory, path)) if path.exists() else None
