"""The four guards: measures that a generator could trade away for consistency."""

from collections.abc import Hashable, Sequence

import numpy as np

from dynsc.perception.trajectory import MOTION_WINDOW_SECONDS, Trajectory, normalize_embeddings
from dynsc.results import Guards, Score

GUARDS = ("subjects", "size", "motion", "diversity")


def compute_video_guards(trajectories: Sequence[Trajectory], frame_count: int) -> Guards:
    """Return the mean subject count per frame, and the mean area and speed over all observations."""
    if not trajectories:
        return Guards()
    speeds = np.concatenate([_compute_speeds(trajectory) for trajectory in trajectories])
    areas = np.concatenate([trajectory.areas for trajectory in trajectories])
    return Guards(
        subjects=len(areas) / frame_count, size=areas.mean(), motion=speeds.mean() if len(speeds) else None
    )


def get_fastest_speed(trajectories: Sequence[Trajectory]) -> float:
    """Return the highest of the subjects' mean speeds, so that static subjects do not lower it."""
    return max(
        (float(speeds.mean()) for speeds in map(_compute_speeds, trajectories) if len(speeds)), default=0.0
    )


def _compute_speeds(trajectory: Trajectory) -> np.ndarray:
    """Return the speeds between the mean positions of consecutive windows, in frame diagonals per second."""
    window_length = max(2, round(MOTION_WINDOW_SECONDS / trajectory.period))
    if len(trajectory.times) < 2 * window_length:
        return np.empty(0)
    samples = np.column_stack([trajectory.times, trajectory.centers])
    smoothed = np.lib.stride_tricks.sliding_window_view(samples, window_length, axis=0).mean(-1)
    steps = smoothed[window_length:] - smoothed[:-window_length]
    return np.linalg.norm(steps[:, 1:], axis=1) / steps[:, 0]


def compute_mean_appearance(trajectories: Sequence[Trajectory]) -> np.ndarray | None:
    """Return the mean (D,) of the subjects' normalized mean embeddings. None if no observation is valid."""
    identities = [
        normalize_embeddings(t.embeddings[t.valid_mask].mean(0)) for t in trajectories if t.valid_mask.any()
    ]
    return np.mean(identities, axis=0) if identities else None


def compute_guard_values(scores: Sequence[Score], prompts: Sequence[Hashable] | None = None) -> np.ndarray:
    """Return the guards (N, 4) of each video in a set, with NaN where one has no value.

    A video's diversity is the mean distance from its subjects to those of the other videos, excluding
    the videos with the same entry in `prompts`.
    """
    values = np.array([[s.guards.subjects, s.guards.size, s.guards.motion, None] for s in scores], float)
    values[[score.status == "failed" for score in scores]] = np.nan
    rows = np.flatnonzero([score.appearance is not None for score in scores])
    group_ids: dict[Hashable, int] = {}
    group_indices = np.array(
        [group_ids.setdefault(prompts[row] if prompts else row, len(group_ids)) for row in rows.tolist()], int
    )
    group_sizes = np.bincount(group_indices)
    if len(group_sizes) > 1:
        embeddings = np.array([scores[row].appearance for row in rows.tolist()])
        sums = np.zeros((len(group_sizes), embeddings.shape[1]))
        np.add.at(sums, group_indices, embeddings)
        other_means = (sums.sum(0) - sums[group_indices]) / (len(rows) - group_sizes[group_indices, None])
        values[rows, -1] = 1 - (embeddings * other_means).sum(1)
    return values


def compute_guard_means(
    scores: Sequence[Score], prompts: Sequence[Hashable] | None = None
) -> dict[str, float]:
    """Return each guard's mean over the videos, or NaN if no video has a value."""
    means = np.ma.masked_invalid(compute_guard_values(scores, prompts)).mean(0).filled(np.nan)
    return dict(zip(GUARDS, means.tolist(), strict=True))
