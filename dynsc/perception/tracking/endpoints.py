"""A subject's state (box, velocity and appearance) at a point where its track starts or ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Self

import numpy as np

from dynsc.perception.boxes import get_centers
from dynsc.perception.detection.observations import Observation
from dynsc.perception.trajectory import REFERENCE_FPS, normalize_embeddings

ObservedTrack = list[Observation]
"""In time order, with at most one observation per frame."""

HISTORY_LENGTH = 2 * REFERENCE_FPS
"""The number of observations that an endpoint keeps."""
RECENT_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class TrackEndpoint:
    history: Sequence[Observation]
    """Ordered from the endpoint into the track."""
    direction: int
    """The direction in time that leads out of the track: 1 at an end, and -1 at a start."""

    @classmethod
    def from_end(cls, track: ObservedTrack, stop: int | None = None) -> Self:
        """Return the end of `track[:stop]`."""
        stop = len(track) if stop is None else stop
        return cls(track[max(0, stop - HISTORY_LENGTH) : stop][::-1], 1)

    @classmethod
    def from_start(cls, track: ObservedTrack, start: int = 0) -> Self:
        """Return the start of `track[start:]`."""
        return cls(track[start : start + HISTORY_LENGTH], -1)

    @property
    def observation(self) -> Observation:
        return self.history[0]

    @cached_property
    def recent_history(self) -> list[Observation]:
        return _select_recent(self.history)

    @cached_property
    def reliable_history(self) -> list[Observation]:
        """The nearest fully visible observations. Occlusion biases both velocity and appearance."""
        visible = _select_recent([each for each in self.history if each.is_fully_visible])
        return visible if len(visible) > 1 else self.recent_history

    @cached_property
    def appearance_embedding(self) -> np.ndarray:
        return normalize_embeddings(np.mean([each.embedding for each in self.reliable_history], axis=0))

    def predict_box(self, seconds: float) -> np.ndarray:
        """Extrapolate the box of the subject's last visible part at constant velocity."""
        return _extrapolate_box(self.recent_history, seconds)

    def predict_amodal_box(self, seconds: float) -> np.ndarray:
        """Extrapolate the box of the whole subject, including any occluded part, at constant velocity."""
        return _extrapolate_box(self.reliable_history, seconds)


def list_endpoints(track: ObservedTrack) -> list[TrackEndpoint]:
    """Return the track's start, its end, and both sides of each gap. Starts come first."""
    gaps = [
        index
        for index, (before, after) in enumerate(pairwise(track), start=1)
        if after.frame_index > before.frame_index + 1
    ]
    starts = [TrackEndpoint.from_start(track, index) for index in [0, *gaps]]
    return starts + [TrackEndpoint.from_end(track, index) for index in [*gaps, len(track)]]


def estimate_box_velocity(history: Sequence[Observation]) -> np.ndarray:
    """Return the change (4,) of a box per second, assuming a constant size."""
    nearest, farthest = history[0], history[-1]
    if nearest is farthest:
        return np.zeros(4)
    velocity = get_centers(nearest.box - farthest.box) / (nearest.seconds - farthest.seconds)
    return np.concatenate([velocity, velocity])


def _select_recent(history: Sequence[Observation]) -> list[Observation]:
    """Return the observations within RECENT_SECONDS of the first, and at least two if there are two."""
    recent = list(
        takewhile(lambda each: abs(each.seconds - history[0].seconds) <= RECENT_SECONDS + 0.005, history)
    )
    return recent if len(recent) > 1 else list(history[:2])


def _extrapolate_box(history: Sequence[Observation], seconds: float) -> np.ndarray:
    return history[0].box + estimate_box_velocity(history) * (seconds - history[0].seconds)
