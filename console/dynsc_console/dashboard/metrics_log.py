"""Incremental reading of `metrics.jsonl` into NumPy record arrays."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from dynsc.metrics.gain import Comparison
from dynsc.metrics.guards import GUARDS
from dynsc.results import METRICS
from dynsc.runs.migrations import migrate_log_row

CHUNK_BYTES = 2**21
PHASES = ("rollouts", "training", "evaluation")
ESTIMATES = ("mean", "low", "high")
SCALAR_KEYS = (
    *("update", "seconds", "reward", "training_reward", "failed", "grad_norm", "reference_drift"),
    *("loss", "validation_loss", "initial_validation_loss"),
)
ROW_DTYPE = np.dtype([(name, float) for name in (*SCALAR_KEYS, *GUARDS, *PHASES)])
"""One update. A guard's column is its relative change in the rollouts, and a phase's column its seconds.
A missing value is NaN."""
EVALUATION_DTYPE = np.dtype(
    [(name, float) for name in ("update", "valid", *GUARDS, "no_subjects")]
    + [(f"{name}_{estimate}", float) for name in ("gain", *METRICS) for estimate in ESTIMATES]
)
"""One evaluation. Guards and metrics are relative changes from the base; `no_subjects` is an absolute one."""

Record = tuple[float | None, ...]


class LoggedEvaluation(NamedTuple):
    update: int
    comparison: Comparison

    def to_record(self) -> Record:
        """Return the values of `EVALUATION_DTYPE`."""
        comparison, no_subjects = self.comparison, self.comparison.means["no_subjects"]
        values: list[float | None] = [self.update, comparison.is_valid]
        values += [None if ratio is None else ratio - 1 for ratio in map(comparison.guards.get, GUARDS)]
        values.append((no_subjects.trained or 0) - (no_subjects.base or 0))
        values += [getattr(comparison.gain, estimate, None) for estimate in ESTIMATES]
        for difference in map(comparison.differences.get, METRICS):
            base = difference and difference.base
            changes = [getattr(difference, estimate, None) for estimate in ESTIMATES]
            values += [change / base if base and change is not None else None for change in changes]
        return tuple(values)


@dataclass
class _ParsedRows:
    rows: list[Record] = field(default_factory=list)
    evaluation_records: list[Record] = field(default_factory=list)
    evaluations: list[LoggedEvaluation] = field(default_factory=list)

    def add_row(self, row: dict[str, Any]) -> None:
        update, guards, timing = int(row["update"]), row.get("drift", {}), row.get("timing", {})
        record = (*map(row.get, SCALAR_KEYS), *map(guards.get, GUARDS), *map(timing.get, PHASES))
        if "evaluation" in row:
            evaluation = LoggedEvaluation(update, Comparison.model_validate(row["evaluation"]))
            self.evaluation_records.append(evaluation.to_record())
            self.evaluations.append(evaluation)
        self.rows.append(record)


@dataclass(frozen=True)
class StageLog:
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, ROW_DTYPE))
    evaluations: np.ndarray = field(default_factory=lambda: np.empty(0, EVALUATION_DTYPE))
    latest: LoggedEvaluation | None = None
    best: LoggedEvaluation | None = None
    """The evaluation whose checkpoint the trainer selects."""

    def append_rows(self, parsed: _ParsedRows) -> "StageLog":
        """Return a new log, as other threads may be reading this one."""
        return StageLog(
            np.concatenate([self.rows, np.array(parsed.rows, ROW_DTYPE)]),
            np.concatenate([self.evaluations, np.array(parsed.evaluation_records, EVALUATION_DTYPE)]),
            latest=parsed.evaluations[-1] if parsed.evaluations else self.latest,
            best=_select_best([self.best, *parsed.evaluations]),
        )


def _select_best(evaluations: Sequence[LoggedEvaluation | None]) -> LoggedEvaluation | None:
    valid = [evaluation for evaluation in evaluations if evaluation and evaluation.comparison.is_valid]
    return max(valid, key=lambda evaluation: evaluation.comparison.get_selection_key() or (), default=None)


class MetricsLogReader:
    """Parses only the lines that were appended since the previous call."""

    def __init__(self) -> None:
        self._reset_state()

    def _reset_state(self) -> None:
        self.stages: dict[str, StageLog] = {}
        self.damaged_line_count = 0
        self._offset, self._last_line = 0, b""

    def read_new_rows(self, path: Path, first_stage_name: str) -> None:
        """Update `stages`. Start over if the last line read has changed, as a resume truncates the log."""
        if not path.exists():
            self._reset_state()
            return
        with path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._reset_state()
                file.seek(0)
            is_complete = True
            while is_complete and (lines := file.readlines(CHUNK_BYTES)):
                if not (is_complete := lines[-1].endswith(b"\n")):
                    lines.pop()
                if lines:
                    self._parse_lines(lines, first_stage_name)
                    self._offset, self._last_line = self._offset + sum(map(len, lines)), lines[-1]

    def _parse_lines(self, lines: Iterable[bytes], first_stage_name: str) -> None:
        parsed: defaultdict[str, _ParsedRows] = defaultdict(_ParsedRows)
        for line in lines:
            try:
                row = migrate_log_row(from_json(line), first_stage_name)
                parsed[row["stage"]].add_row(row)
            except (ValueError, KeyError, TypeError, AttributeError):  # fmt: skip
                self.damaged_line_count += bool(line.strip())
        self.stages = self.stages | {
            name: self.stages.get(name, StageLog()).append_rows(rows) for name, rows in parsed.items()
        }
