"""The definitions and the data of the charts. `static/figure.js` draws them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dynsc.metrics.gain import GUARD_BAND, NO_SUBJECTS_RISE
from dynsc.metrics.guards import GUARDS
from dynsc.results import METRICS
from dynsc_console.dashboard.downsampling import downsample_evaluations, downsample_line, to_json_numbers
from dynsc_console.dashboard.metrics_log import EVALUATION_DTYPE, LoggedEvaluation
from dynsc_console.dashboard.runs import RunSnapshot, StageSnapshot
from dynsc_console.formatting.text import METRIC_DESCRIPTIONS

ValueRange = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    group: str
    title: str
    note: str
    column: str | None = None
    """The column of `ROW_DTYPE` that is charts as a line."""
    evaluation_column: str | None = None
    """The column of `EVALUATION_DTYPE` that is charts as markers. Such a chart is in percent."""
    kind: str = "nft"
    band: ValueRange | None = None
    """The range within which a guard is satisfied."""


CHARTS = (
    Chart(
        "progress", "Training reward", "of each update's videos, with its trend; higher is better", "reward"
    ),
    Chart(
        "progress",
        "Gain",
        "mean reduction of the six metrics; higher is better",
        evaluation_column="gain_mean",
    ),
    Chart("progress", "Fine-tuning loss", "of each update, with its trend", "loss", kind="sft"),
    Chart("progress", "Validation loss", "on held-out clips", "validation_loss", kind="sft"),
    *(
        Chart("metrics", name.upper(), METRIC_DESCRIPTIONS[name], evaluation_column=f"{name}_mean")
        for name in METRICS
    ),
    *(
        Chart(
            "guards",
            name.title(),
            METRIC_DESCRIPTIONS[name].removeprefix("guard: "),
            name,
            name,
            band=(-GUARD_BAND, GUARD_BAND),
        )
        for name in GUARDS
    ),
    Chart(
        "guards",
        "No subjects",
        "videos with none, in points",
        evaluation_column="no_subjects",
        band=(-1, NO_SUBJECTS_RISE),
    ),
    Chart(
        "optimizer",
        "Optimized reward",
        "after rescaling, other terms and constraints, over the videos with subjects",
        "training_reward",
    ),
    Chart("optimizer", "Gradient norm", "before clipping", "grad_norm", kind="any"),
    Chart("optimizer", "Distance from the reference", "mean square, of the predictions", "reference_drift"),
)
SMOOTHED_COLUMNS = ("reward", "training_reward", "loss")


def build_charts(runs: Sequence[RunSnapshot], update_range: ValueRange) -> dict[str, Any]:
    """Return every chart's series within `update_range`, as JSON values."""
    charts = []
    for chart in CHARTS:
        stages = [
            (index, stage)
            for index, run in enumerate(runs)
            for stage in run.stages
            if chart.kind in ("any", stage.config.kind)
        ]
        series = [
            trace | {"run": index}
            for index, stage in stages
            for trace in _build_series(chart, stage, update_range)
            if trace["x"]
        ]
        charts.append(
            asdict(chart)
            | {"series": series, "has_data": any(_has_data(chart, stage) for _, stage in stages)}
        )
    started_stages = (
        [stage for stage in runs[0].stages if stage.completed_updates]
        if len(runs) == 1 < len(runs[0].stages)
        else []
    )
    return {
        "runs": [run.name for run in runs],
        "updates": max(run.completed_updates for run in runs),
        "stages": [{"name": stage.name, "offset": stage.update_offset} for stage in started_stages],
        "charts": charts,
    }


def _has_data(chart: Chart, stage: StageSnapshot) -> bool:
    """Return whether the chart has a point at any update, so that zooming never hides it."""
    if chart.column and np.isfinite(stage.log.rows[chart.column]).any():
        return True
    if not chart.evaluation_column:
        return False
    tables = stage.log.evaluations, _get_report_records(stage)
    return any(np.isfinite(table[chart.evaluation_column]).any() for table in tables)


def _get_report_records(stage: StageSnapshot) -> np.ndarray:
    """Return the final report as an array of `EVALUATION_DTYPE`, which is empty until there is one."""
    report = stage.result.comparison if stage.result else None
    records = [LoggedEvaluation(stage.reported_update, report).to_record()] if report else []
    return np.array(records, EVALUATION_DTYPE)


def _select_updates(table: np.ndarray, update_range: ValueRange) -> np.ndarray:
    return table[slice(*np.searchsorted(table["update"], (update_range[0], update_range[1] + 0.5)))]


def _build_series(chart: Chart, stage: StageSnapshot, update_range: ValueRange) -> Iterator[dict[str, Any]]:
    if chart.column:
        rows = _select_updates(stage.log.rows, update_range)
        yield {"kind": "line"} | downsample_line(
            rows["update"], rows[chart.column], smooth=chart.column in SMOOTHED_COLUMNS
        )
    if chart.evaluation_column:
        yield {"kind": "evaluation"} | _build_markers(
            downsample_evaluations(_select_updates(stage.log.evaluations, update_range)), chart
        )
        report = _select_updates(_get_report_records(stage), update_range)
        yield {"kind": "report"} | _build_markers(report, chart)


def _build_markers(evaluations: np.ndarray, chart: Chart) -> dict[str, list]:
    """On a guard's chart, an evaluation is marked invalid only if it violates that guard."""
    column = str(chart.evaluation_column)
    evaluations = evaluations[np.isfinite(evaluations[column])]
    values, valid = evaluations[column], evaluations["valid"] > 0
    if chart.band:
        valid |= (chart.band[0] <= values) & (values <= chart.band[1])
    points = {"x": evaluations["update"].tolist(), "y": to_json_numbers(values), "valid": valid.tolist()}
    if not chart.band:
        points |= {end: to_json_numbers(evaluations[column.replace("mean", end)]) for end in ("low", "high")}
    return points
