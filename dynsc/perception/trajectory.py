"""The outputs of perception, which the metrics and rewards read, and distances between embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dynsc.results import Event, EventKind, TimedBox

REFERENCE_FPS = 16
"""Faster videos are subsampled to this rate. The paper's frame counts are converted to seconds at it."""
BOUNDARY_SECONDS = 4 / REFERENCE_FPS
"""The duration of the boundary segment at each end of a track or a shot."""
MOTION_WINDOW_SECONDS = 0.5
"""Positions are averaged over this window before speeds are measured, so that jitter cancels."""

AbruptEvents = tuple[tuple[EventKind, float], ...]
"""The kind and the time in seconds of each of a track's abrupt events."""


class FrameQuality(NamedTuple):
    """A video's whole-frame statistics. The first three range from 0 (worst) to about 1 (best)."""

    sharpness: float
    brightness: float
    novelty: float
    """The fraction of frames that do not repeat an earlier one."""
    motion: float = 0.0
    """The speed of the frames' content, in frame diagonals per second."""


@dataclass(frozen=True)
class Trajectory:
    """One subject's N observations, in time order."""

    id: int
    label: str
    period: float
    """Seconds between the video's sampled frames."""
    times: np.ndarray
    """(N,) seconds."""
    embeddings: np.ndarray
    """(N, D) unit vectors."""
    valid_mask: np.ndarray
    """(N,) whether enough of the subject is visible for its embedding to be compared."""
    centers: np.ndarray
    """(N, 2) in frame diagonals."""
    boxes: np.ndarray
    """(N, 4) left, top, right and bottom, as fractions of the frame's width and height."""
    areas: np.ndarray
    """(N,) fractions of the frame."""
    abrupt_events: AbruptEvents = ()
    interpolated_indices: tuple[int, ...] = ()
    """The observations in which the subject was not detected, and whose boxes are interpolated."""
    weight: float = 1.0
    """The probability that the track is a subject and not a false positive."""
    reference_seconds: float = BOUNDARY_SECONDS
    """The duration of the identity reference, and of the final segment that is compared with it."""
    identity_embeddings: np.ndarray | None = None
    """(N, D) unit vectors that replace `embeddings` in the four distance metrics."""
    gradual_events: tuple[Event, ...] = ()
    gradual_probability: float = 0.0
    """The highest probability of a gradual event, even if it is below the reporting threshold."""
    fallback_mask: np.ndarray | None = None
    """(N,) the observations to compare in a crowded video, where `valid_mask` selects too few."""

    @property
    def observed_times(self) -> np.ndarray:
        return np.delete(self.times, list(self.interpolated_indices))

    @property
    def path(self) -> list[TimedBox]:
        return list(map(tuple, np.column_stack([self.times, self.boxes]).round(3).tolist()))

    @property
    def duration_seconds(self) -> float:
        return float(self.times[-1] - self.times[0]) + self.period

    def interpolate_box(self, seconds: float | np.ndarray) -> np.ndarray:
        """Return the box (4,), or boxes (4, K), at `seconds`. It is constant outside the track's span."""
        return np.array([np.interp(seconds, self.times, coordinates) for coordinates in self.boxes.T])


def is_near_boundary(seconds: float, boundary_seconds: float) -> bool:
    """Whether a time is within BOUNDARY_SECONDS of a boundary, with a tolerance for rounded timestamps."""
    return abs(seconds - boundary_seconds) < BOUNDARY_SECONDS - 0.005


def normalize_embeddings(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def compute_cosine_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return one minus the cosine similarity along the last axis. Arguments broadcast."""
    return np.maximum(1 - (normalize_embeddings(first) * normalize_embeddings(second)).sum(-1), 0)


def compute_distance_matrix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine distances (N, M) between the rows of (N, D) and (M, D)."""
    return np.maximum(1 - normalize_embeddings(first) @ normalize_embeddings(second).T, 0)
