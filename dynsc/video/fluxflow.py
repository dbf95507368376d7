"""FluxFlow: permuting a few frames, or blocks of frames, of a training clip."""

import math
from typing import Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from dynsc.errors import DynscError, list_validation_errors
from dynsc.utils.schema import StrictModel


class FluxFlow(StrictModel):
    count: int = Field(0, ge=0, description="Frames, or blocks, that are permuted in each clip; 0 is off.")
    ratio: float = Field(0.0, ge=0, le=1, description="The fraction that is permuted, instead of a count.")
    block: int = Field(1, gt=0, description="Frames in a block; 1 is frame mode.")

    @model_validator(mode="after")
    def _reject_count_with_ratio(self) -> Self:
        if self.count and self.ratio:
            raise ValueError("give a count or a ratio, not both")
        return self

    @property
    def is_enabled(self) -> bool:
        return bool(self.count or self.ratio)

    def count_moved_blocks(self, frame_count: int, keep_first: bool) -> int:
        """Return the number of permuted blocks in a clip. Raise `DynscError` if it is out of range."""
        blocks = max(frame_count - keep_first, 0) // self.block
        moved_count = self.count or math.floor(self.ratio * blocks + 1e-9)  # 0.29 * 100 is a little under 29
        if self.is_enabled and not 2 <= moved_count <= blocks:
            units = "frames" if self.block == 1 else f"blocks of {self.block} frames"
            raise DynscError(
                f"FluxFlow would shuffle {moved_count} of the {blocks} {units} that can move in a clip of "
                f"{frame_count} frames; it needs at least 2, and no more than there are"
            )
        return moved_count

    def sample_frame_orders(
        self, clip_count: int, frame_count: int, seed: int | None, keep_first: bool
    ) -> np.ndarray:
        """Return source frame indices (clip_count, frame_count), in which every chosen block moves."""
        moved_count, rng = self.count_moved_blocks(frame_count, keep_first), np.random.default_rng(seed)
        orders = np.tile(np.arange(frame_count), (clip_count, 1))
        if not moved_count:
            return orders
        blocks = np.tile(np.arange((frame_count - keep_first) // self.block), (clip_count, 1))
        destinations = rng.permuted(blocks, axis=1)[:, :moved_count]
        sources = destinations.copy()
        while (has_fixed_point := (sources == destinations).any(1)).any():
            sources[has_fixed_point] = rng.permuted(sources[has_fixed_point], axis=1)
        offsets, rows = keep_first + np.arange(self.block), np.arange(clip_count)[:, None, None]
        orders[rows, destinations[..., None] * self.block + offsets] = (
            sources[..., None] * self.block + offsets
        )
        return orders


def shuffle_frames[Array: Any](
    clip: Array,
    *,
    count: int = 0,
    ratio: float = 0.0,
    block: int = 1,
    keep_first: bool = False,
    seed: int | None = None,
    axis: int = 0,
) -> Array:
    """Return a copy of `clip` with FluxFlow applied.

    Args:
        clip: A numpy array or a torch tensor.
        count: The number of blocks to permute.
        ratio: The fraction of blocks to permute, rounded down, instead of `count`.
        block: Frames per block. Remaining frames at the end do not move.
        keep_first: Start the blocks at the second frame.
        seed: Determines the permutation. None gives a new one on each call.
        axis: The time axis of `clip`.
    """
    try:
        config = FluxFlow(count=count, ratio=ratio, block=block)
    except ValidationError as error:
        raise DynscError(f"FluxFlow: {list_validation_errors(error)[0]}") from error
    if not hasattr(clip, "shape"):
        raise DynscError(f"FluxFlow takes a numpy array or a torch tensor, not a {type(clip).__name__}")
    if not -clip.ndim <= axis < clip.ndim:
        raise DynscError(f"a clip of shape {tuple(clip.shape)} has no axis {axis}")
    [order] = config.sample_frame_orders(1, clip.shape[axis], seed, keep_first)
    return clip[(*[slice(None)] * (axis % clip.ndim), order)]
