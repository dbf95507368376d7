"""The subject motion in the built-in generator's training clips.

Each subject crosses the frame in a straight line at a steady speed, leaves, and comes in again
somewhere else. Subjects never touch. Lengths are in frame widths and times in seconds.
"""

import math

import torch
from torch import Tensor

from dynsc_trainer.builtin.subjects import MAX_SUBJECTS

RADIUS = 0.11
"""The radius of the circle. The other shapes have the same area."""
MAX_EXTENT = 1.56 * RADIUS
"""The distance from a subject's center to its farthest point, which is a triangle's corner."""
MIN_DISTANCE = 2 * MAX_EXTENT
SPEED_RANGE = (0.15, 0.22)
MAX_DELAY_SECONDS = 1.0
MAX_WARMUP_SECONDS = 6.0
"""The scene runs for up to this long before the clip starts."""
MIN_CROSSING_SECONDS = 4.0
CANDIDATE_COUNT = 24
MIN_SECONDS_IN_VIEW = 1.5


def sample_motion(present: Tensor, times: Tensor, rng: torch.Generator) -> Tensor:
    """Return the centers (B, S, T, 2) of the subjects that are `present` (B, S); NaN while out of view.

    Every present subject is in full view for a while, so that a caption naming them all is true.
    """
    centers = _sample_paths(present, times, rng)
    while True:
        visible_fraction = ((centers - 0.5).abs().amax(-1) < 0.5 - RADIUS).float().mean(-1)
        min_fraction = min(MIN_SECONDS_IN_VIEW / float(times[-1]), 0.5)
        is_rejected = (present & (visible_fraction < min_fraction)).any(1)
        if not is_rejected.any():
            return centers
        centers[is_rejected] = _sample_paths(present[is_rejected], times, rng)


def _sample_paths(present: Tensor, times: Tensor, rng: torch.Generator) -> Tensor:
    count = len(present)

    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(count, *shape, generator=rng, device=times.device)

    centers = times.new_full((count, MAX_SUBJECTS, len(times), 2), math.nan)
    next_start = -sample_uniform(0, MAX_WARMUP_SECONDS, MAX_SUBJECTS)
    rows = torch.arange(count, device=times.device)
    for _ in range(math.ceil((float(times[-1]) + MAX_WARMUP_SECONDS) / MIN_CROSSING_SECONDS)):
        for slot in range(MAX_SUBJECTS):
            angle = sample_uniform(0, 2 * math.pi, CANDIDATE_COUNT)
            speed = sample_uniform(*SPEED_RANGE, CANDIDATE_COUNT, 1)
            velocity = torch.stack([angle.cos(), angle.sin()], -1) * speed
            anchor = sample_uniform(0.2, 0.8, CANDIDATE_COUNT, 2)
            # When the path is inside the frame padded by MAX_EXTENT, relative to passing the anchor.
            border_times = torch.stack([-MAX_EXTENT - anchor, 1 + MAX_EXTENT - anchor]) / velocity
            entry_time, exit_time = border_times.amin(0).amax(-1), border_times.amax(0).amin(-1)
            start = next_start[:, slot, None] + sample_uniform(0, MAX_DELAY_SECONDS, CANDIDATE_COUNT)
            relative_times = times - (start - entry_time)[..., None]
            path = anchor[:, :, None] + velocity[:, :, None] * relative_times[..., None]
            is_outside = (relative_times < entry_time[..., None]) | (relative_times > exit_time[..., None])
            path[is_outside] = math.nan

            collides = ((path[:, :, None] - centers[:, None]).norm(dim=-1) < MIN_DISTANCE).flatten(2).any(2)
            choice = collides.byte().argmin(1)
            is_accepted = present[:, slot] & ~collides[rows, choice]
            write_mask = is_accepted[:, None, None] & centers[:, slot].isnan()
            centers[:, slot] = torch.where(write_mask, path[rows, choice], centers[:, slot])
            end_time = (start + exit_time - entry_time)[rows, choice]
            next_start[:, slot] = torch.where(is_accepted, end_time, next_start[:, slot] + MAX_DELAY_SECONDS)
    return centers
