"""Means, paired differences and ranks, with bootstrap intervals that resample prompts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from dynsc.api.evaluation.records import VideoRecord
from dynsc.api.evaluation.results import MeanEstimate, TableCell, TableColumn, TableRow
from dynsc.metrics.gain import BOOTSTRAP_SAMPLES, INTERVAL, Comparison, compare_scores
from dynsc.metrics.guards import GUARDS, compute_guard_values
from dynsc.results import METRICS, Score

MIN_SIGNIFICANT_PROMPTS = 6
"""With fewer prompts, even differences that all have one sign have a chance above 5%: 2 / 2**5."""
MIN_DIFFERENCE = 1e-9
"""A smaller difference is rounding error."""
SCORE_COLUMNS = (
    *(TableColumn(name=name, title=name.upper(), group="consistency", better="lower") for name in METRICS),
    TableColumn(name="reward", title="Reward", group="consistency", better="higher"),
    *(TableColumn(name=name, title=name.capitalize(), group="guards", better=None) for name in GUARDS),
    TableColumn(name="no_subjects", title="No subjects", group="guards", better=None),
)


@lru_cache(4)
def _draw_weights(prompt_count: int) -> np.ndarray:
    """Return how often (R, P) each prompt is drawn in each resample."""
    probabilities = np.full(prompt_count, 1 / prompt_count)
    return np.random.default_rng(0).multinomial(prompt_count, probabilities, BOOTSTRAP_SAMPLES).astype(float)


def estimate_mean(values: np.ndarray, clusters: np.ndarray) -> MeanEstimate | None:
    """Return the mean of `values` (N,), ignoring NaN. `clusters` (N,) identifies each value's prompt."""
    is_present = ~np.isnan(values)
    if not is_present.any():
        return None
    _, indices = np.unique(clusters[is_present], return_inverse=True)
    sums, counts = np.bincount(indices, values[is_present]), np.bincount(indices)
    estimate = MeanEstimate(
        mean=sums.sum() / counts.sum(), video_count=len(indices), prompt_count=len(counts)
    )
    if len(counts) > 1:
        weights = _draw_weights(len(counts))
        estimate.low, estimate.high = np.percentile(weights @ sums / (weights @ counts), INTERVAL).tolist()
    return estimate


def get_significant_sign(difference: MeanEstimate | None) -> int:
    """Return 1 or -1 if the interval is above or below zero and has enough prompts, and otherwise 0."""
    if difference is None or difference.low is None or difference.high is None:
        return 0
    if difference.prompt_count < MIN_SIGNIFICANT_PROMPTS:
        return 0
    return (difference.low > MIN_DIFFERENCE) - (difference.high < -MIN_DIFFERENCE)


def compare_pairs(pairs: Sequence[tuple[VideoRecord, VideoRecord]]) -> Comparison:
    """Return the gain of each pair's second video over its first. An unscored video counts as failed."""
    scores = [[each.score or Score.from_error(each.name, str(each.error)) for each in pair] for pair in pairs]
    return compare_scores([base for base, _ in scores], [other for _, other in scores])


def estimate_identity_drift(records: Sequence[VideoRecord]) -> dict[float, MeanEstimate]:
    """Return the videos' mean identity distance at each time that any of them has a value for."""
    points = defaultdict(list)
    for record in records:
        for seconds, distance in record.details.identity_drift if record.score else ():
            points[seconds].append((distance, record.cluster))
    estimates = {
        seconds: estimate_mean(*map(np.array, zip(*points[seconds], strict=True)))
        for seconds in sorted(points)
    }
    return {seconds: estimate for seconds, estimate in estimates.items() if estimate}


def build_rows(
    models: Mapping[str, Sequence[VideoRecord]],
    columns: Sequence[TableColumn],
    baseline: str,
    scenario: str | None,
) -> list[TableRow]:
    """Return one row per model. The records of all models have the same keys, in the same order."""
    clusters = np.unique([record.cluster for record in models[baseline]], return_inverse=True)[1]
    values = {model: _collect_values(records, columns) for model, records in models.items()}
    cells = {
        column.name: _build_cells(
            {model: values[model][:, index] for model in models}, clusters, column, baseline
        )
        for index, column in enumerate(columns)
    }
    return [
        TableRow(
            model=model,
            scenario=scenario,
            video_count=len(records),
            unscored_count=sum(record.score is None for record in records),
            cells={name: column_cells.get(model) for name, column_cells in cells.items()},
        )
        for model, records in models.items()
    ]


def _collect_values(records: Sequence[VideoRecord], columns: Sequence[TableColumn]) -> np.ndarray:
    """Return the values (N, len(columns)) of each video, with NaN where it has none."""
    values = np.full((len(records), len(columns)), np.nan)
    scores = {index: record.score for index, record in enumerate(records) if record.score}
    if scores:
        guards = compute_guard_values(list(scores.values()), [records[index].cluster for index in scores])
        # Diversity is a mean over pairs of videos, so each video moves it by twice its own deviation.
        # Without this linearization, resampling the per-video values gives half of the true interval.
        diversity = guards[:, GUARDS.index("diversity")]
        if not np.isnan(diversity).all():
            diversity += diversity - np.nanmean(diversity)
        for (index, score), guard_values in zip(scores.items(), guards, strict=True):
            named = (
                records[index].measures | dict(score.metrics) | dict(zip(GUARDS, guard_values, strict=True))
            )
            named |= {"reward": score.reward, "no_subjects": score.status == "no_subjects"}
            values[index] = [named.get(column.name) for column in columns]
    return values


def _build_cells(
    values: Mapping[str, np.ndarray], clusters: np.ndarray, column: TableColumn, baseline: str
) -> dict[str, TableCell]:
    estimates = {model: estimate_mean(model_values, clusters) for model, model_values in values.items()}
    cells = {model: TableCell(**dict(estimate)) for model, estimate in estimates.items() if estimate}
    for model, cell in cells.items():
        differences = {
            other: estimate_mean(values[model] - values[other], clusters) for other in cells if other != model
        }
        cell.difference = differences.get(baseline)
        cell.is_significant = get_significant_sign(cell.difference) != 0
        if column.better and differences:
            worse_sign = 1 if column.better == "lower" else -1
            cell.rank = 1 + sum(get_significant_sign(each) == worse_sign for each in differences.values())
    rank_counts = Counter(cell.rank for cell in cells.values())
    for cell in cells.values():
        cell.is_tied = cell.rank is not None and rank_counts[cell.rank] > 1
    return cells
