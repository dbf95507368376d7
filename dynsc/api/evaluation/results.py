"""The result of `evaluate_models`. `evaluation.json` is an `Evaluation`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from dynsc.api.evaluation.records import Problem, VideoRecord
from dynsc.api.evaluation.resampling import CommonFormat
from dynsc.metrics.gain import Comparison

ColumnGroup = Literal["consistency", "guards", "whole_frame"]


class TableColumn(BaseModel):
    name: str
    title: str
    group: ColumnGroup
    better: Literal["lower", "higher"] | None
    """None for a guard, which is not ranked."""


class MeanEstimate(BaseModel):
    mean: float
    low: float | None = None
    high: float | None = None
    """The 95% percentile bootstrap interval, resampling prompts. A single prompt has none."""
    video_count: int
    prompt_count: int


class TableCell(MeanEstimate):
    rank: int | None = None
    """1 plus the number of models that are significantly better."""
    is_tied: bool = False
    """Whether another model has the same rank."""
    difference: MeanEstimate | None = None
    """This model minus the baseline, over the paired videos that both have a value for."""
    is_significant: bool = False
    """Whether `difference` is."""


class TableRow(BaseModel):
    model: str
    scenario: str | None
    """None is all scenarios together."""
    video_count: int
    """The number of videos that any model has."""
    unscored_count: int
    cells: dict[str, TableCell | None]


class LengthSection(BaseModel):
    seconds: float | None
    """The requested length."""
    video_format: CommonFormat | None
    """None if no model has a usable video of this length."""
    rows: list[TableRow]
    comparisons: dict[str, Comparison]
    """Each model's gain over the baseline, if they have a scored pair."""

    @property
    def title(self) -> str:
        prefix = "Videos" if self.seconds is None else f"{self.seconds:g} s videos"
        return (
            f"{prefix}, compared at {self.video_format.describe_format()}"
            if self.video_format
            else f"{prefix}: none"
        )

    def get_row(self, model: str, scenario: str | None = None) -> TableRow:
        return next(row for row in self.rows if (row.model, row.scenario) == (model, scenario))


class UnscoredVideo(BaseModel):
    model: str
    seconds: float | None
    name: str
    problem: Problem
    error: str


class Evaluation(BaseModel):
    format: Literal[1] = 1
    models: dict[str, str]
    """The source of each model, by name."""
    baseline: str
    preset: str | None
    columns: list[TableColumn]
    sections: list[LengthSection]
    unscored: list[UnscoredVideo]


@dataclass(frozen=True)
class EvaluationResult:
    evaluation: Evaluation
    videos: list[VideoRecord]
    output_directory: Path
    generated_count: int
    scored_count: int
    measured_count: int
    """The numbers of videos that this call generated, scored and measured. The rest came from the cache."""
