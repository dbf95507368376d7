"""The dataset `builtin:shapes`. All of it stays on the device, and batches are vectorized over clips."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dynsc.config.model import ClipShape
from dynsc.config.sft import SftStage, count_clips_in_pixels
from dynsc.generators.protocol import Conditioning, select_conditioning, stack_conditioning
from dynsc.utils.hashing import derive_seed
from dynsc_trainer.builtin.clips import ShapeClips
from dynsc_trainer.context import StageContext
from dynsc_trainer.sft.batch_sampler import ClipBatch, ClipPool

CHUNK_PIXELS = 2**27
"""Clips are sampled, rendered and encoded in chunks of this many pixels."""
CPU_CHUNK_PIXELS = 2**19
"""A CPU renders and encodes fastest in chunks that fit in its cache."""


@dataclass(frozen=True)
class _Scenes:
    """The clips of one pool: caption indices (B,), and subject centers (B, S, T, 2)."""

    captions: Tensor
    centers: Tensor
    x0: Tensor | None
    """None under FluxFlow, which renders and encodes the clip at every visit."""
    images: Conditioning


class SyntheticDataset:
    fingerprint: str | None = None
    content_fingerprint: str | None = None

    def __init__(self, context: StageContext, stage: SftStage) -> None:
        self._generator, self._seed, self._uses_fluxflow = (
            context.generator,
            context.seed,
            stage.fluxflow.is_enabled,
        )
        self._renderer = ShapeClips(context.generator.device)
        get_shape = context.recipe.video.get_clip_shape
        self.sizes = {
            ClipPool(get_shape(seconds)): stage.scale_clip_count(stage.clips, seconds)
            for seconds in stage.lengths
        }
        self.sizes[ClipPool(get_shape(stage.clip_seconds), is_validation=True)] = stage.validation_samples

    def encode_conditioning(self, batches: Iterable[ClipBatch]) -> None:
        generator = self._generator
        self._scenes = {pool: self._sample_scenes(pool) for pool in self.sizes}
        self._used_captions = torch.cat([scenes.captions for scenes in self._scenes.values()]).unique()
        captions = [self._renderer.captions[index] for index in self._used_captions.tolist()]
        texts = stack_conditioning(list(generator.encode_prompts([*captions, ""])))
        self._texts = {key: value.to(generator.device) for key, value in texts.items()}

    def _sample_scenes(self, pool: ClipPool) -> _Scenes:
        shape, count, chunk_size = (
            pool.shape,
            self.sizes[pool],
            count_clips_in_pixels(CHUNK_PIXELS, pool.shape),
        )
        chunks = [
            self._renderer.sample_scenes(
                min(chunk_size, count - start),
                shape,
                derive_seed(self._seed, pool.is_validation, shape.frames, start),
            )
            for start in range(0, count, chunk_size)
        ]
        captions, centers = map(torch.cat, zip(*chunks, strict=True))
        x0 = (
            self._encode_scenes(captions, centers, shape)
            if pool.is_validation or not self._uses_fluxflow
            else None
        )
        images = {}
        if self._generator.needs_image:
            first_frames = (
                self._renderer.render_scenes(indices, paths[:, :, :1], shape)[:, 0]
                for indices, paths in chunks
            )
            images = stack_conditioning(
                list(
                    self._generator.encode_images((frame for chunk in first_frames for frame in chunk), shape)
                )
            )
        return _Scenes(captions, centers, x0, images)

    def _encode_scenes(self, captions: Tensor, centers: Tensor, shape: ClipShape) -> Tensor:
        chunk_size = count_clips_in_pixels(CPU_CHUNK_PIXELS if centers.is_cpu else CHUNK_PIXELS, shape)
        chunks = zip(captions.split(chunk_size), centers.split(chunk_size), strict=True)
        return torch.cat(
            [self._generator.encode(self._renderer.render_scenes(*chunk, shape)).half() for chunk in chunks]
        )

    def load_batches(self, batches: Iterable[ClipBatch]) -> Generator[tuple[Tensor, Conditioning]]:
        device = self._generator.device
        for batch in batches:
            scenes, rows = self._scenes[batch.pool], torch.as_tensor(batch.clip_indices, device=device)
            if scenes.x0 is None:
                # A frame depends on its subjects' centers alone, so shuffling those shuffles the frames.
                frame_orders = torch.as_tensor(batch.frame_orders, device=device)[:, None, :, None]
                centers = scenes.centers[rows].take_along_dim(frame_orders, 2)
                x0 = self._encode_scenes(scenes.captions[rows], centers, batch.pool.shape)
            else:
                x0 = scenes.x0[rows]
            text_rows = torch.searchsorted(self._used_captions, scenes.captions[rows])
            text_rows = text_rows.masked_fill(torch.as_tensor(batch.is_caption_dropped, device=device), -1)
            yield (
                x0.float(),
                select_conditioning(self._texts, text_rows) | select_conditioning(scenes.images, rows),
            )

    def delete_cache(self) -> None:
        """Nothing is on disk."""
