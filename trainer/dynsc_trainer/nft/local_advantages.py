"""Local credit assignment: an advantage per latent cell, from the positions and times of a video's events.

An event covers few latent cells. A per-video advantage also penalizes all the other cells, which only adds
variance to the gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dynsc.config.model import ClipShape
from dynsc.config.nft import ObjectiveConfig
from dynsc.generators.architecture import Geometry
from dynsc.results import Score, TimedBox

EVENT_STEP_SECONDS = 0.25
"""The interval between the Gaussians along a gradual event."""
BOX_STD_FRACTION = 0.75
"""A Gaussian's spatial standard deviation, as a fraction of its box's side."""
MIN_SPATIAL_STD = 0.16
"""Its lower bound, as a fraction of the frame's side. A fading subject has a very small box at its event."""


@dataclass(frozen=True)
class LatentGrid:
    """The centers of a clip's latent cells: `times` in seconds, the others as fractions of the frame."""

    times: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def from_geometry(cls, geometry: Geometry, shape: ClipShape, chunk_count: int = 1) -> Self:
        """Return the grid of `chunk_count` consecutive chunks of `shape`, concatenated in time."""
        _, frame_count, height, width = geometry.get_latent_shape(shape)
        frames = ((torch.arange(frame_count) - 0.5) * geometry.time_factor + 0.5).clamp(min=0)
        frames = torch.cat([frames + index * (shape.frames - 1) for index in range(chunk_count)])
        return cls(frames / shape.fps, *((torch.arange(size) + 0.5) / size for size in (height, width)))

    def compute_heatmap(self, boxes: Tensor, temporal_std: float) -> Tensor:
        """Return the sum of one Gaussian per box, of shape (frames, height, width).

        Args:
            boxes: Shape (count, 6): seconds, left, top, right, bottom and weight.
            temporal_std: In seconds.
        """
        seconds, top_left, bottom_right, weight = boxes.split([1, 2, 2, 1], dim=1)
        x, y = ((top_left + bottom_right) / 2).split(1, dim=1)
        x_std, y_std = (
            (BOX_STD_FRACTION * (bottom_right - top_left)).clamp(min=MIN_SPATIAL_STD).split(1, dim=1)
        )
        temporal = weight * _evaluate_gaussian(self.times, seconds, temporal_std)
        vertical, horizontal = (
            _evaluate_gaussian(self.rows, y, y_std),
            _evaluate_gaussian(self.columns, x, x_std),
        )
        return torch.tensordot(temporal.T, vertical[:, :, None] * horizontal[:, None], dims=1)


def _evaluate_gaussian(points: Tensor, mean: Tensor, std: Tensor | float) -> Tensor:
    return (-0.5 * ((points - mean) / std).square()).exp()


def compute_local_advantages(
    scores: Sequence[Score], grid: LatentGrid, presence_weight: float, objective: ObjectiveConfig
) -> Tensor:
    """Return expected minus observed event density, standardized: (videos, frames, height, width).

    The expected density is the subjects' presence times the update's mean event rate. So a subject with
    the mean rate has the same advantage as an empty region.

    Args:
        scores: Of all of an update's videos, with their `paths`.
        presence_weight: An added advantage per standard deviation of presence, which controls the number
            of subjects.
    """
    temporal_std = objective.local_credit_seconds
    presence = torch.stack([grid.compute_heatmap(_list_track_boxes(score), temporal_std) for score in scores])
    events = torch.stack([grid.compute_heatmap(_list_event_boxes(score), temporal_std) for score in scores])
    residual = presence * events.sum() / presence.sum().clamp(min=1e-9) - events
    advantages = _standardize_values(residual) + presence_weight * _standardize_values(presence)
    return advantages.clamp(-objective.advantage_clip, objective.advantage_clip)


def _standardize_values(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-9)


def _get_paths(score: Score) -> dict[int, list[TimedBox]]:
    assert score.paths is not None or score.status == "failed", "training rollouts are scored with paths"
    return score.paths or {}


def _list_track_boxes(score: Score) -> Tensor:
    return torch.tensor([(*box, 1.0) for path in _get_paths(score).values() for box in path]).view(-1, 6)


def _list_event_boxes(score: Score) -> Tensor:
    """Each event's probability is divided over its span, at its track's nearest boxes in time."""
    boxes = []
    for event in score.events:
        start, end = event.span
        path = torch.tensor(_get_paths(score)[event.track])
        times = torch.linspace(start, end, 1 + math.ceil((end - start) / EVENT_STEP_SECONDS))
        for seconds in times.tolist():
            _, *box = path[(path[:, 0] - seconds).abs().argmin()].tolist()
            boxes.append([seconds, *box, event.probability / len(times)])
    return torch.tensor(boxes).view(-1, 6)
