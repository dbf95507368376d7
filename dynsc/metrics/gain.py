"""The gain: the mean relative reduction of the metrics between two paired sets, and its validity."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, model_validator

from dynsc.errors import DynscError
from dynsc.metrics.guards import GUARDS, compute_guard_values
from dynsc.results import METRICS, Score

GUARD_BAND = 0.10
SAFE_BAND = 0.07
"""Checkpoints whose guards are within this band are preferred. Selection by gain alone favors those at the
edge of GUARD_BAND, which then exceed it on the report's other videos."""
NO_SUBJECTS_RISE = 0.02
MAX_FAILED_FRACTION = 0.05
CUT_RISE_TOLERANCE = 0.02
"""Additional cuts per video that count as sampling noise, however few cuts the base set has."""
CUT_RISE_STDS = 3
DURATION_TOLERANCE_FRAMES = 0.75
"""Less than one frame, but more than resampling to 16 fps changes a duration by."""
FPS_TOLERANCE = 0.03
NOT_POSITIVE = "the gain is not positive"
BOOTSTRAP_SAMPLES = 2000
INTERVAL = (2.5, 97.5)

Pair = tuple[Score, Score]
Verdict = Literal["invalid", "valid", "worse", "inconclusive"]


class Gain(BaseModel):
    """The gain, with its paired bootstrap 95% interval."""

    mean: float
    low: float
    high: float


class MeanChange(BaseModel):
    base: float | None
    trained: float | None

    @property
    def ratio(self) -> float | None:
        return self.trained / self.base if self.base and self.trained is not None else None


class Difference(BaseModel):
    """Trained minus base, over the pairs in which both videos have the value."""

    pairs: int
    base: float
    trained: float
    mean: float
    low: float | None
    high: float | None
    """The paired bootstrap 95% interval. A single pair has none."""


class Comparison(BaseModel):
    videos: int
    gain: Gain | None
    means: dict[str, MeanChange]
    """Of the six metrics, the four guards and the fraction of `no_subjects` videos. Each is over the pairs in
    which both videos have the value."""
    guards: dict[str, float | None]
    """The ratio of trained to base."""
    left_out: list[str]
    """Metrics that are not in the gain, because the base set has nothing to reduce."""
    faults: list[str]
    """Why the gain is not valid. Empty if it is."""
    differences: dict[str, Difference | None] = {}
    """Of the six metrics, the reward and the guards that a single video has. None if no pair has one."""
    mismatched_pairs: int = 0
    """Pairs whose two videos differ in duration or in frame rate."""

    @model_validator(mode="after")
    def _reject_non_positive_gain(self) -> Self:
        """A validator, so that it also applies to stored comparisons that lack this fault."""
        if self.gain and self.gain.mean <= 0 and NOT_POSITIVE not in self.faults:
            self.faults.append(NOT_POSITIVE)
        return self

    @property
    def is_valid(self) -> bool:
        return self.gain is not None and not self.faults

    @property
    def verdict(self) -> Verdict:
        """The outcome of the comparison.

        - `invalid`: no gain was measured, or there is a fault other than a non-positive gain.
        - `valid`: there is no fault, and the gain's interval is above 0.
        - `worse`: the gain's interval is below 0.
        - `inconclusive`: any other case.
        """
        if self.gain is None or any(fault != NOT_POSITIVE for fault in self.faults):
            return "invalid"
        if not self.faults and self.gain.low > 0:
            return "valid"
        return "worse" if self.gain.high < 0 else "inconclusive"

    def get_selection_key(self) -> tuple[bool, float] | None:
        """Return a sort key (within SAFE_BAND, gain) for a valid checkpoint, or None for an invalid one."""
        if self.faults or not self.gain:
            return None
        return all(abs((ratio or 0) - 1) <= SAFE_BAND for ratio in self.guards.values()), self.gain.mean

    def describe_verdict(self) -> str:
        gain, measured = self.gain, "not measured"
        if gain:
            measured = (
                f"{gain.mean:.1%} (95% interval {gain.low:.1%} to {gain.high:.1%}) on {self.videos} videos"
            )
        if self.faults:
            return f"No valid gain: {'; '.join(self.faults)}. For the record, the gain was {measured}."
        if self.verdict == "valid":
            return f"Valid gain: {measured}."
        return f"The guards held, but no gain is proven: {measured}."


def compare_scores(base: Sequence[Score], trained: Sequence[Score]) -> Comparison:
    """Compare two sets in which `base[i]` and `trained[i]` have the same prompt and seed.

    A pair with a failed score is dropped. Raises `DynscError` if no pair remains, or if the presets differ.
    """
    pairs = [(a, b) for a, b in zip(base, trained, strict=True) if "failed" not in (a.status, b.status)]
    if not pairs:
        raise DynscError("no pair of videos was scored, so there is nothing to compare")
    presets = {score.preset for pair in pairs for score in pair}
    if len(presets) > 1:
        raise DynscError(f"scores from different presets can't be compared: {sorted(map(str, presets))}")
    sets = list(zip(*pairs, strict=True))
    values = _mask_unpaired(
        np.array([[[getattr(s.metrics, name) for name in METRICS] for s in side] for side in sets], float)
    )
    columns = np.concatenate([values, _compute_paired_guards(pairs)], axis=-1)
    set_means = _compute_weighted_means(columns, np.ones((1, len(pairs))))[:, 0]
    empty_fractions = [sum(score.status == "no_subjects" for score in side) / len(side) for side in sets]
    means = {
        name: _create_mean_change(*set_means[:, column]) for column, name in enumerate((*METRICS, *GUARDS))
    }
    means["no_subjects"] = _create_mean_change(*empty_fractions)
    ratios = {name: means[name].ratio for name in GUARDS}
    is_used = set_means[0, : len(METRICS)] > 0
    # A metric that only the trained set lacks must not drop out of the gain.
    is_metric_lost = any(
        means[name].base is None and any(getattr(score.metrics, name) for score in sets[0])
        for name in METRICS
    )
    gain = None if is_metric_lost else _compute_gain(values[..., is_used])

    faults = [] if gain else ["the metrics could not be measured on both sets"]
    for name, ratio in ratios.items():
        if ratio is None:
            faults.append(f"{name} could not be compared")
        elif abs(ratio - 1) > GUARD_BAND + 1e-9:
            faults.append(f"{name} changed by {ratio - 1:+.1%}")
    if empty_fractions[1] - empty_fractions[0] > NO_SUBJECTS_RISE + 1e-9:
        faults.append(
            f"videos with no subjects rose from {empty_fractions[0]:.1%} to {empty_fractions[1]:.1%}"
        )
    if len(pairs) < (1 - MAX_FAILED_FRACTION) * len(base):
        faults.append(f"{len(base) - len(pairs)} of {len(base)} pairs could not be scored")
    mismatched = [pair for pair in pairs if not _has_same_timing(*pair)]
    if mismatched:
        example = " against ".join(
            f"{s.duration_seconds:.2f} s at {s.sampled_fps:.3g} fps" for s in mismatched[0]
        )
        faults.append(
            f"{len(mismatched)} of {len(pairs)} pairs differ in duration or frame rate, such as {example}"
        )
    cuts = np.array([[len(score.cuts) for score in side] for side in sets])
    if _has_more_cuts(cuts[1] - cuts[0], values[..., is_used]):
        faults.append(f"cuts rose from {cuts[0].sum()} to {cuts[1].sum()}")
    left_out = [name for name, is_counted in zip(METRICS, is_used, strict=True) if not is_counted]
    return Comparison(
        videos=len(pairs),
        gain=gain,
        means=means,
        guards=ratios,
        left_out=left_out,
        faults=faults,
        differences=_compute_differences(sets),
        mismatched_pairs=len(mismatched),
    )


def _mask_unpaired(values: np.ndarray) -> np.ndarray:
    """Set values (2, N, M) to NaN in both sets wherever either set has NaN."""
    return np.where(np.isnan(values).any(0), np.nan, values)


def _compute_paired_guards(pairs: Sequence[Pair]) -> np.ndarray:
    """Guards (2, N, 4). Diversity is a distance to the other videos, so unpaired embeddings are removed."""
    paired = [
        [score.model_copy(update={"appearance": None}) for score in pair]
        if any(score.appearance is None for score in pair)
        else pair
        for pair in pairs
    ]
    return _mask_unpaired(np.array([compute_guard_values(side) for side in zip(*paired, strict=True)]))


def _has_same_timing(base: Score, trained: Score) -> bool:
    """Stored scores may lack both fields. They come from training, whose two sets have one clip shape."""
    if not (base.duration_seconds and trained.duration_seconds and base.sampled_fps and trained.sampled_fps):
        return True
    frame_difference = abs(base.duration_seconds - trained.duration_seconds) * base.sampled_fps
    return frame_difference <= DURATION_TOLERANCE_FRAMES and math.isclose(
        base.sampled_fps, trained.sampled_fps, rel_tol=FPS_TOLERANCE
    )


def _has_more_cuts(cut_changes: np.ndarray, values: np.ndarray) -> bool:
    """Whether cuts rose by more than sampling noise, or the pairs with more cuts account for the whole gain.

    `cut_changes` (N,) is trained minus base, and `values` (2, N, M) holds the metrics. Noise is symmetric,
    so its variance is estimated from the decreases alone, which a real rise does not inflate.
    """
    rise = cut_changes.sum()
    if rise <= 0:
        return False
    noise_std = math.sqrt(2 * np.square(cut_changes[cut_changes < 0]).sum())
    if rise > max(CUT_RISE_TOLERANCE * len(cut_changes), CUT_RISE_STDS * noise_std):
        return True
    [whole_gain, remaining_gain] = _compute_gains(
        values, np.array([np.ones(len(cut_changes)), cut_changes <= 0])
    )
    return whole_gain > 0 and not remaining_gain > 0


def _compute_differences(sets: Sequence[Sequence[Score]]) -> dict[str, Difference | None]:
    rows = [[dict(s.metrics) | {"reward": s.reward} | dict(s.guards) for s in side] for side in sets]
    return {
        name: _compute_difference(np.array([[row[name] for row in side] for side in rows], float))
        for name in (*METRICS, "reward", "motion", "subjects", "size")
    }


def _compute_difference(values: np.ndarray) -> Difference | None:
    """For one value (2, N) of the base and the trained set, with NaN for a null."""
    base, trained = values[:, ~np.isnan(values).any(0)]
    count, changes = len(base), trained - base
    if not count:
        return None
    low, high = (
        np.percentile(_draw_bootstrap_counts(count) @ changes / count, INTERVAL)
        if count > 1
        else (None, None)
    )
    return Difference(
        pairs=count, base=base.mean(), trained=trained.mean(), mean=changes.mean(), low=low, high=high
    )


def _draw_bootstrap_counts(count: int) -> np.ndarray:
    """Return how often (R, N) each pair is drawn in each bootstrap sample."""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), BOOTSTRAP_SAMPLES)


def _compute_gain(values: np.ndarray) -> Gain | None:
    """For metrics (2, N, M) of the base and the trained set, with NaN for a null. None if M is 0."""
    _, pair_count, metric_count = values.shape
    if not metric_count:
        return None
    gains = _compute_gains(values, np.vstack([np.ones(pair_count), _draw_bootstrap_counts(pair_count)]))
    low, high = np.nanpercentile(gains[1:], INTERVAL)
    return Gain(mean=gains[0], low=low, high=high)


def _compute_gains(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The gain (R,) under each row of pair weights (R, N). NaN where no metric has a positive base mean."""
    base, trained = _compute_weighted_means(values, weights)
    usable = base > 0
    reductions = np.where(usable, 1 - trained / np.where(usable, base, 1), 0)
    with np.errstate(invalid="ignore"):
        return reductions.sum(1) / usable.sum(1)


def _compute_weighted_means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Means (2, R, M) of values (2, N, M) under each row of weights (R, N), over the non-null values."""
    with np.errstate(invalid="ignore"):
        return (weights @ np.nan_to_num(values)) / (weights @ ~np.isnan(values))


def _create_mean_change(base: float, trained: float) -> MeanChange:
    return MeanChange(base=None if np.isnan(base) else base, trained=None if np.isnan(trained) else trained)
