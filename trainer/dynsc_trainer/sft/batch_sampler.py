"""The random choices of an sft stage. Each depends only on the seed and the update number.

A batch is sampled whole and then split, so it is the same for any ranks and micro-batch size.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dynsc.config.model import ClipShape
from dynsc.config.sft import SftStage
from dynsc.config.stage import VideoSize
from dynsc.utils.hashing import derive_seed
from dynsc_trainer.distributed import RankGroup

TIMESTEP_COUNT = 1000
NOISE_CHUNK_VALUES = 2**22
"""Noise is sampled in chunks of clips with at most this many values, each with its own seed."""


@dataclass(frozen=True)
class ClipPool:
    """The training or validation clips of one shape."""

    shape: ClipShape
    is_validation: bool = False


@dataclass(frozen=True, eq=False)
class ClipBatch:
    """An update's clips, or a slice of them. Each array has one row per clip."""

    pool: ClipPool
    size: int
    """The clip count of the whole batch."""
    offset: int
    """The row of the whole batch at which this slice starts."""
    seed: int
    clip_indices: np.ndarray
    frame_orders: np.ndarray | None
    """FluxFlow's frame order (B, T), or None without FluxFlow."""
    is_caption_dropped: np.ndarray
    timestep_indices: np.ndarray
    weight: float = 1.0
    """Of the loss. It is 0 in a slice that only pads a rank's shard, as FSDP requires."""

    def slice_rows(self, start: int, stop: int) -> Self:
        rows = slice(start, stop)
        return replace(
            self,
            offset=self.offset + start,
            clip_indices=self.clip_indices[rows],
            frame_orders=None if self.frame_orders is None else self.frame_orders[rows],
            is_caption_dropped=self.is_caption_dropped[rows],
            timestep_indices=self.timestep_indices[rows],
        )

    def sample_noise(self, x0: Tensor) -> Tensor:
        """Return Gaussian noise of the shape of `x0`: the rows of this slice in the noise of the batch."""
        chunk_size = min(max(1, NOISE_CHUNK_VALUES // x0[0].numel()), self.size)
        skipped_count, chunks = self.offset % chunk_size, []
        for start in range(self.offset - skipped_count, self.offset + len(x0), chunk_size):
            rng = torch.Generator(x0.device).manual_seed(derive_seed(self.seed, "noise", start))
            chunks.append(torch.randn(chunk_size, *x0.shape[1:], generator=rng, device=x0.device))
        return torch.cat(chunks)[skipped_count : skipped_count + len(x0)]


class BatchSampler:
    """Samples the batches of `stage` from pools of `sizes` clips. Updates are numbered from 1."""

    def __init__(
        self, stage: SftStage, video: VideoSize, seed: int, sizes: Mapping[ClipPool, int], keep_first: bool
    ) -> None:
        self._stage, self._seed, self._sizes, self._keep_first = stage, seed, sizes, keep_first
        self._pools = [ClipPool(video.get_clip_shape(seconds)) for seconds in stage.lengths]
        self._micro_batch_sizes = {
            video.get_clip_shape(seconds): stage.get_micro_batch_size(video, seconds)
            for seconds in stage.lengths
        }
        self._get_epoch_order = lru_cache(2 * len(sizes))(self._shuffle_epoch)

    def _shuffle_epoch(self, pool: ClipPool, epoch: int) -> np.ndarray:
        seed = derive_seed(self._seed, "epoch", pool.shape.frames, pool.is_validation, epoch)
        return np.random.default_rng(seed).permutation(self._sizes[pool])

    def _get_clip_indices(self, pool: ClipPool, visited_count: int, count: int) -> np.ndarray:
        """Return the next `count` clips after `visited_count`. They may span several epochs."""
        epochs, positions = np.divmod(np.arange(visited_count, visited_count + count), self._sizes[pool])
        return np.concatenate(
            [
                self._get_epoch_order(pool, epoch)[positions[epochs == epoch]]
                for epoch in np.unique(epochs).tolist()
            ]
        )

    def get_clip_seconds(self, update: int) -> float:
        return self._stage.lengths[(update - 1) % len(self._pools)]

    def _locate_update(self, update: int) -> tuple[ClipPool, int, int]:
        """Return the pool of `update`, the clips visited in it before, and the batch size."""
        cycle_count, pool_index = divmod(update - 1, len(self._pools))
        pool = self._pools[pool_index]
        size = self._stage.scale_clip_count(
            self._stage.batch_size, self._stage.lengths[self._pools.index(pool)]
        )
        return (
            pool,
            (cycle_count * self._pools.count(pool) + self._pools[:pool_index].count(pool)) * size,
            size,
        )

    def count_epochs(self, update: int) -> float:
        """Return the epochs completed over the pool of `update`, after that update."""
        pool, visited_count, size = self._locate_update(update)
        return (visited_count + size) / self._sizes[pool]

    def sample_training_batch(self, update: int) -> ClipBatch:
        (pool, visited_count, size), fluxflow = self._locate_update(update), self._stage.fluxflow
        seed = derive_seed(self._seed, "sft", update)
        rng, fluxflow_seed = np.random.default_rng(seed), derive_seed(seed, "fluxflow")
        return ClipBatch(
            pool=pool,
            size=size,
            offset=0,
            seed=seed,
            clip_indices=self._get_clip_indices(pool, visited_count, size),
            frame_orders=fluxflow.sample_frame_orders(
                size, pool.shape.frames, fluxflow_seed, self._keep_first
            )
            if fluxflow.is_enabled
            else None,
            is_caption_dropped=rng.random(size) < self._stage.caption_dropout,
            timestep_indices=rng.integers(TIMESTEP_COUNT, size=size),
        )

    def sample_validation_batch(self) -> ClipBatch:
        """Return the fixed validation batch: captioned, without FluxFlow, at evenly spaced timesteps."""
        pool, size = ClipPool(self._pools[0].shape, is_validation=True), self._stage.validation_samples
        return ClipBatch(
            pool=pool,
            size=size,
            offset=0,
            seed=derive_seed(self._seed, "validation"),
            clip_indices=self._get_clip_indices(pool, 0, size),
            frame_orders=None,
            is_caption_dropped=np.zeros(size, bool),
            timestep_indices=(2 * np.arange(size) + 1) * TIMESTEP_COUNT // (2 * size),
        )

    def split_micro_batches(self, batch: ClipBatch, ranks: RankGroup) -> list[ClipBatch]:
        """Return this rank's slices of `batch`, one per model call. There may be none."""
        micro_batch_size = self._micro_batch_sizes[batch.pool.shape]
        begin, end = (batch.size * rank // ranks.data_size for rank in (ranks.data_rank, ranks.data_rank + 1))
        slices = [
            batch.slice_rows(start, min(start + micro_batch_size, end))
            for start in range(begin, end, micro_batch_size)
        ]
        if ranks.is_fsdp and len(slices) * micro_batch_size * ranks.data_size < batch.size:
            slices.append(replace(batch.slice_rows(0, 1), weight=0.0))
        return slices
