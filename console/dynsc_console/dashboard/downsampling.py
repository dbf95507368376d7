"""Downsampling of long series for charts, which preserves spikes and invalid evaluations."""

import numpy as np

MAX_LINE_POINTS = 300
EVALUATION_BUCKET_COUNT = 40
SMOOTHING_DIVISOR = 12
"""The half-width of a moving average is the series' length divided by this."""


def to_json_numbers(values: np.ndarray) -> list[float | None]:
    """Round to five digits, and replace NaN and infinity, which JSON lacks, with None."""
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values.tolist()]


def downsample_line(x: np.ndarray, y: np.ndarray, *, smooth: bool) -> dict[str, list]:
    """Return the series (N,) as lists.

    Above `MAX_LINE_POINTS`, `y` holds the means of buckets, and `low` and `high` their extremes.
    Otherwise, with `smooth`, `y` is a moving average and `raw` the original.
    """
    is_finite = np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(x) > MAX_LINE_POINTS:
        starts = np.linspace(0, len(x), MAX_LINE_POINTS, endpoint=False).astype(int)
        ends = np.append(starts[1:], len(x))
        return {
            "x": x[(starts + ends) // 2].tolist(),
            "y": to_json_numbers(np.add.reduceat(y, starts) / (ends - starts)),
            "low": to_json_numbers(np.minimum.reduceat(y, starts)),
            "high": to_json_numbers(np.maximum.reduceat(y, starts)),
        }
    if not smooth or len(x) < SMOOTHING_DIVISOR:
        return {"x": x.tolist(), "y": to_json_numbers(y)}
    window = np.ones(2 * (len(x) // SMOOTHING_DIVISOR) + 1)
    trend = np.convolve(y, window, "same") / np.convolve(np.ones(len(y)), window, "same")
    return {"x": x.tolist(), "y": to_json_numbers(trend), "raw": to_json_numbers(y)}


def downsample_evaluations(evaluations: np.ndarray) -> np.ndarray:
    """Keep the last valid and the last invalid record of each bucket."""
    group_ids = (
        2 * (np.arange(len(evaluations)) * EVALUATION_BUCKET_COUNT // max(len(evaluations), 1))
        + evaluations["valid"]
    )
    _, reversed_indices = np.unique(group_ids[::-1], return_index=True)
    return evaluations[np.sort(len(evaluations) - 1 - reversed_indices)]
