"""The six DynSC metrics: SR and ER from the events, and MAD, ED, MRD and WFD from the embeddings.

In this module, `last_seconds` is the time of the video's last sampled frame.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dynsc.perception.trajectory import (
    BOUNDARY_SECONDS,
    REFERENCE_FPS,
    Trajectory,
    compute_cosine_distance,
    is_near_boundary,
)
from dynsc.results import Event, Metrics

MIN_GLOBAL_SECONDS = 16 / REFERENCE_FPS
"""The minimum duration of a trajectory that counts in ED, MRD and WFD."""
REFERENCE_OBSERVATIONS = 4
"""The length of an identity reference of BOUNDARY_SECONDS at the reference frame rate."""
MIN_OBSERVATIONS = 2 * REFERENCE_OBSERVATIONS
MIN_CROWDED_OBSERVATIONS = 4


class IdentityDrift(NamedTuple):
    """The cosine distance of each pooled observation from the identity reference."""

    times: np.ndarray
    distances: np.ndarray


def select_observations(trajectories: Sequence[Trajectory], last_seconds: float) -> list[Trajectory]:
    """Set `fallback_mask` if no trajectory has enough valid observations, so a crowded video is measured.

    Each long trajectory then uses its few valid observations or, failing that, all its detected ones.
    """
    if any(compute_identity_drift(trajectory, last_seconds) for trajectory in trajectories):
        return list(trajectories)

    def relax_selection(trajectory: Trajectory) -> Trajectory:
        is_observed = np.isin(trajectory.times, trajectory.observed_times)
        has_enough_valid = trajectory.valid_mask.sum() >= MIN_CROWDED_OBSERVATIONS
        return replace(trajectory, fallback_mask=trajectory.valid_mask if has_enough_valid else is_observed)

    return [relax_selection(each) if len(each.times) >= MIN_OBSERVATIONS else each for each in trajectories]


def compute_metrics(
    trajectories: Sequence[Trajectory], events: Sequence[Event], last_seconds: float
) -> Metrics:
    """Return the six metrics as the paper defines them, with equal weight for every trajectory."""
    if not trajectories:
        return Metrics()
    return Metrics(
        sr=len({event.track for event in events}) / len(trajectories),
        er=100 * len(events) / sum(trajectory.duration_seconds for trajectory in trajectories),
        **_average_distances(trajectories, [1.0] * len(trajectories), last_seconds),
    )


def compute_expected_metrics(
    trajectories: Sequence[Trajectory], events: Sequence[Event], last_seconds: float
) -> tuple[Metrics, float]:
    """Return SR and the distances with tracks and events weighted by probability, and the total weight."""
    if not trajectories:
        return Metrics(), 0.0
    abrupt_tracks = {event.track for event in events if event.form == "abrupt"}
    weights = [each.weight for each in trajectories]
    probabilities = [1.0 if each.id in abrupt_tracks else each.gradual_probability for each in trajectories]
    sr = float(np.average(probabilities, weights=weights))
    return Metrics(sr=sr, **_average_distances(trajectories, weights, last_seconds)), sum(weights)


def compute_distances(trajectory: Trajectory, last_seconds: float) -> dict[str, float]:
    """Return those of `mad`, `ed`, `mrd` and `wfd` that the trajectory is long enough for."""
    embeddings = _get_identity_embeddings(trajectory)[_get_comparison_mask(trajectory, last_seconds)]
    pooled = _pool_pairs(embeddings)
    distances = {}
    if len(pooled) > 1:
        distances["mad"] = compute_cosine_distance(pooled[:-1], pooled[1:]).mean()
    if drift := compute_identity_drift(trajectory, last_seconds):
        reference_length = _get_reference_length(trajectory, len(embeddings))
        distances["ed"] = compute_end_to_end_distance(embeddings, reference_length)
        distances |= {"mrd": drift.distances.mean(), "wfd": drift.distances.max()}
    return distances


def compute_end_to_end_distance(embeddings: np.ndarray, length: int = REFERENCE_OBSERVATIONS) -> float:
    """Return the distance between the means of the first and the last `length` embeddings (N, D)."""
    return float(compute_cosine_distance(embeddings[:length].mean(0), embeddings[-length:].mean(0)))


def compute_identity_drift(trajectory: Trajectory, last_seconds: float) -> IdentityDrift | None:
    """Return the curve whose mean is MRD and whose maximum is WFD. None if the trajectory is too short."""
    mask = _get_comparison_mask(trajectory, last_seconds)
    min_count = MIN_OBSERVATIONS if trajectory.fallback_mask is None else MIN_CROWDED_OBSERVATIONS
    if mask.sum() < min_count or trajectory.duration_seconds <= MIN_GLOBAL_SECONDS - trajectory.period / 2:
        return None
    embeddings = _get_identity_embeddings(trajectory)[mask]
    reference = embeddings[: _get_reference_length(trajectory, len(embeddings))].mean(0)
    distances = compute_cosine_distance(_pool_pairs(embeddings), reference)
    return IdentityDrift(_pool_pairs(trajectory.times[mask]), distances)


def _average_distances(
    trajectories: Sequence[Trajectory], weights: Sequence[float], last_seconds: float
) -> dict[str, float]:
    rows = [
        (compute_distances(trajectory, last_seconds), weight)
        for trajectory, weight in zip(trajectories, weights, strict=True)
    ]
    averages = {}
    for name in {name for row, _ in rows for name in row}:
        values, row_weights = np.transpose([(row[name], weight) for row, weight in rows if name in row])
        averages[name] = float(np.average(values, weights=row_weights))
    return averages


def _get_identity_embeddings(trajectory: Trajectory) -> np.ndarray:
    return trajectory.embeddings if trajectory.identity_embeddings is None else trajectory.identity_embeddings


def _get_reference_length(trajectory: Trajectory, observation_count: int) -> int:
    """A fixed duration, for frame rate invariance, capped so that the two ends never overlap."""
    return min(max(round(trajectory.reference_seconds / trajectory.period), 1), observation_count // 2)


def _pool_pairs(values: np.ndarray) -> np.ndarray:
    return (values[:-1:2] + values[1::2]) / 2


def _get_comparison_mask(trajectory: Trajectory, last_seconds: float) -> np.ndarray:
    """Select (N,) the valid observations, except at a track boundary that is not also the video's."""
    if trajectory.fallback_mask is not None:
        return trajectory.fallback_mask
    mask, trim_count = trajectory.valid_mask.copy(), round(BOUNDARY_SECONDS / trajectory.period)
    if not is_near_boundary(trajectory.times[0], 0):
        mask[:trim_count] = False
    if not is_near_boundary(trajectory.times[-1], last_seconds):
        mask[::-1][:trim_count] = False
    return mask
