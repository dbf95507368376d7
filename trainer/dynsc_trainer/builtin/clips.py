"""Rendering the built-in generator's training clips."""

import math

import torch
from torch import Tensor

from dynsc.config.model import ClipShape
from dynsc_trainer.builtin.motion import RADIUS, sample_motion
from dynsc_trainer.builtin.subjects import (
    COLORS,
    MAX_SUBJECTS,
    SHAPES,
    SUBJECTS,
    format_caption,
    list_training_combinations,
)

BACKGROUND = (22, 24, 34)


class ShapeClips:
    """Samples captioned clips of moving shapes, without any consistency fault."""

    def __init__(self, device: torch.device) -> None:
        subject_sets = list_training_combinations()
        self.captions = [format_caption(combination) for combination in subject_sets]
        self._subject_sets = torch.tensor(
            [combination + (-1,) * (MAX_SUBJECTS - len(combination)) for combination in subject_sets],
            device=device,
        )
        # Each subject count gets a fixed fraction of the clips, whatever its number of combinations.
        sizes = (self._subject_sets >= 0).sum(1)
        self._probabilities = (
            torch.tensor([0, 0.05, 0.3, 0.65], device=device)[sizes] / sizes.bincount()[sizes]
        )
        self._colors = torch.tensor([COLORS[color] for color, _ in SUBJECTS], device=device).float()
        self._shapes = torch.tensor([SHAPES.index(shape) for _, shape in SUBJECTS], device=device)

    def sample_clips(self, count: int, shape: ClipShape, seed: int) -> tuple[Tensor, Tensor]:
        """Return RGB uint8 clips (B, T, H, W, 3), and their indices into `captions` (B,)."""
        captions, centers = self.sample_scenes(count, shape, seed)
        return self.render_scenes(captions, centers, shape), captions

    def sample_scenes(self, count: int, shape: ClipShape, seed: int) -> tuple[Tensor, Tensor]:
        """Return indices into `captions` (B,), and subject centers (B, S, T, 2)."""
        device = self._subject_sets.device
        rng = torch.Generator(device).manual_seed(seed)
        captions = torch.multinomial(self._probabilities, count, replacement=True, generator=rng)
        times = torch.arange(shape.frames, device=device) / shape.fps
        return captions, sample_motion(self._subject_sets[captions] >= 0, times, rng).nan_to_num(-1.0)

    def render_scenes(self, captions: Tensor, centers: Tensor, shape: ClipShape) -> Tensor:
        """Render the output of `sample_scenes` as RGB uint8 clips (B, T, H, W, 3)."""
        return self.render_subjects(self._subject_sets[captions], centers, shape)

    def render_subjects(self, subject_sets: Tensor, centers: Tensor, shape: ClipShape) -> Tensor:
        """Render `subject_sets` (B, S) at `centers` (B, S, T, 2) as RGB uint8 (B, T, H, W, 3)."""
        device = subject_sets.device
        xs = (torch.arange(shape.width, device=device) + 0.5) / shape.width
        ys = (torch.arange(shape.height, device=device)[:, None] + 0.5) / shape.height
        frames = torch.tensor(BACKGROUND, device=device).float()
        for subjects, path in zip(subject_sets.T, centers.transpose(0, 1), strict=True):
            x, y = xs - path[..., 0, None, None], ys - path[..., 1, None, None]
            distance = _compute_signed_distance(self._shapes[subjects], x, y)
            coverage = (0.5 - distance * shape.width).clamp(0, 1)
            frames = torch.lerp(frames, self._colors[subjects][:, None, None, None], coverage[..., None])
        return frames.round().byte()


def _compute_signed_distance(shapes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the distance outside each clip's shape (B,), at offsets `x` and `y` from its center."""
    area = math.pi * RADIUS**2
    circle = torch.hypot(x, y) - RADIUS
    square = torch.maximum(x.abs(), y.abs()) - math.sqrt(area / 4)
    triangle = torch.maximum(y, (math.sqrt(3) * x.abs() - y) / 2) - math.sqrt(area / math.sqrt(27))
    shapes = shapes.view(-1, 1, 1, 1)
    return torch.where(shapes == 0, circle, torch.where(shapes == 1, square, triangle))
