"""The results of a finished stage and of a finished run: `stage.json` and `summary.json`."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from dynsc.metrics.gain import Comparison, Gain
from dynsc.results import Score
from dynsc.runs.migrations import (
    DOCUMENT_FORMAT,
    migrate_stage_summary,
    migrate_summary,
    report_parse_errors,
    require_format,
)
from dynsc.utils.files import write_text


class VersionedDocument(BaseModel):
    """A JSON file with a format version."""

    format: int = DOCUMENT_FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        with report_parse_errors(path):
            stored = json.loads(path.read_bytes())
            require_format(stored, path)
            return cls.model_validate(cls.migrate_document(stored))

    @staticmethod
    def migrate_document(stored: dict[str, Any]) -> dict[str, Any]:
        return stored

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2))


class Baseline(VersionedDocument):
    """The scores that an nft stage's gain is measured against."""

    scores: list[Score]


class RetentionResult(BaseModel):
    """A stage's result, evaluated on the report of an earlier stage with shorter clips."""

    stage: str
    clip_seconds: float
    comparison: Comparison


class EarlyStop(BaseModel):
    """The reason that a stage ended before its last update."""

    kind: Literal["stalled", "collapsed"]
    reason: str

    def __str__(self) -> str:
        return f"Stopped, as the policy {self.kind}: {self.reason}."


class StageSummary(VersionedDocument):
    kind: Literal["nft", "sft"]
    clip_seconds: float
    valid: bool = False
    exported: bool = False
    """Whether its weights are the default result, which `export` writes and the next stage starts from."""
    gain: Gain | None = None
    name: str | None = None
    updates: int | None = None
    seconds: float | None = None
    stop: EarlyStop | None = None
    update: int | None = None
    """The update whose adapter is reported, counted from the stage's start."""
    preset: str | None = None
    comparison: Comparison | None = None
    validation_loss: float | None = None
    shorter: list[RetentionResult] = []

    @property
    def has_collapsed(self) -> bool:
        return self.stop is not None and self.stop.kind == "collapsed"

    @staticmethod
    def migrate_document(stored: dict[str, Any]) -> dict[str, Any]:
        return migrate_stage_summary(stored)


class RunSummary(VersionedDocument):
    updates: int
    seconds: float
    valid: bool
    gain: Gain | None
    guards: dict[str, float | None]
    stages: list[StageSummary]

    @staticmethod
    def migrate_document(stored: dict[str, Any]) -> dict[str, Any]:
        return migrate_summary(stored)

    @classmethod
    def from_stages(cls, stages: list[StageSummary]) -> Self:
        last_stage = stages[-1]
        return cls(
            updates=sum(stage.updates or 0 for stage in stages),
            seconds=round(sum(stage.seconds or 0 for stage in stages), 1),
            valid=last_stage.valid,
            gain=last_stage.gain,
            guards=last_stage.comparison.guards if last_stage.comparison else {},
            stages=stages,
        )
