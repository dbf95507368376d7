"""The dataset of video files. Memory holds only the clip index and the clips that are being decoded."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynsc.config.model import ClipShape
from dynsc.config.sft import SftStage
from dynsc.errors import DynscError
from dynsc.generators.protocol import Conditioning, stack_conditioning
from dynsc.utils.files import remove_path, write_text
from dynsc_trainer.context import StageContext
from dynsc_trainer.data.clips import ClipSplit, FootageClip
from dynsc_trainer.data.listing import list_footage
from dynsc_trainer.data.prefetch import order_shard_first, prefetch, report_progress
from dynsc_trainer.data.scanning import scan_files
from dynsc_trainer.sft.batch_sampler import ClipBatch, ClipPool
from dynsc_trainer.sft.tensor_cache import CacheKey, TensorCache

WARNING_DESCRIPTIONS = {
    "unreadable": "unreadable, and skipped",
    "too_short": "with no shot long enough, and skipped",
    "slower": "slower than video.fps, so that frames repeat",
}

logger = logging.getLogger(__name__)


class _ClipSample(NamedTuple):
    clip: FootageClip
    shape: ClipShape
    caption: str
    frame_order: np.ndarray | None


class VideoDataset:
    def __init__(self, context: StageContext, stage: SftStage, set_status: Callable[[str], None]) -> None:
        self._job, self._generator, self._config, self._set_status = (
            context,
            context.generator,
            stage.footage,
            set_status,
        )
        config = stage.footage
        shapes = [context.recipe.video.get_clip_shape(seconds) for seconds in stage.lengths]
        entries = list_footage(stage.data, config.default_caption)
        paths = order_shard_first(
            sorted({entry.path for entry in entries}), context.ranks.rank, context.ranks.world_size
        )
        scan_directory = Path(config.scans).expanduser() if config.scans else context.run.scans
        scans = scan_files(paths, config, scan_directory, set_status)
        self._split = ClipSplit.from_entries(entries, scans, shapes, config.validation_share)
        self._pools = {ClipPool(shape): clips for shape, clips in self._split.training.items()}
        self._pools[ClipPool(shapes[0], is_validation=True)] = self._split.validation
        self.sizes = {pool: len(clips) for pool, clips in self._pools.items()}
        self.fingerprint: str | None = self._split.fingerprint
        self.content_fingerprint: str | None = self._split.content_fingerprint
        if len(set(context.ranks.all_gather(f"{self.fingerprint} {self.content_fingerprint}"))) > 1:
            raise DynscError(f"the ranks could not all read the same videos of '{stage.data}'; try again")
        self._cache = TensorCache(context.directory.cache)
        self._prefetch_depth = max(
            config.readers, stage.get_micro_batch_size(context.recipe.video, stage.clip_seconds)
        )

    def _list_samples(self, batch: ClipBatch) -> Iterator[_ClipSample]:
        for row, index in enumerate(batch.clip_indices):
            clip = self._pools[batch.pool][index]
            caption = "" if batch.is_caption_dropped[row] else clip.caption
            yield _ClipSample(
                clip,
                batch.pool.shape,
                caption,
                None if batch.frame_orders is None else batch.frame_orders[row],
            )

    def encode_conditioning(self, batches: Iterable[ClipBatch]) -> None:
        if self._job.ranks.is_main_rank:
            self._write_report(self._job.directory.footage)
        captions: set[str] = set()
        clips: dict[ClipShape, set[FootageClip]] = {pool.shape: set() for pool in self._pools}
        use_counts: Counter[CacheKey] = Counter()
        for batch in batches:
            for sample in self._list_samples(batch):
                captions.add(sample.caption)
                clips[sample.shape].add(sample.clip)
                use_counts[_get_cache_key("latent", sample.clip, sample.shape)] += (
                    1 + batch.pool.is_validation
                )
        self._reused_keys = {key for key, count in use_counts.items() if count > 1}

        missing = [
            text
            for text in self._job.ranks.shard_items(sorted(captions))
            if not self._cache.has_tensors(("text", text))
        ]
        self._cache_encodings(
            "captions", [("text", text) for text in missing], self._generator.encode_prompts(missing)
        )
        for shape in clips if self._generator.needs_image else ():
            self._encode_first_frames(self._job.ranks.shard_items(sorted(clips[shape])), shape)
        self._job.ranks.all_gather(None)

    def _write_report(self, path: Path) -> None:
        report = self._split.create_report(self._config.default_caption)
        write_text(path, json.dumps(report, indent=2))
        if warnings := [
            f"{len(report[kind])} {description}"
            for kind, description in WARNING_DESCRIPTIONS.items()
            if report[kind]
        ]:
            logger.warning("Of the videos: %s. %s lists them.", "; ".join(warnings), path)

    def _encode_first_frames(self, clips: Sequence[FootageClip], shape: ClipShape) -> None:
        missing = [
            clip for clip in clips if not self._cache.has_tensors(_get_cache_key("image", clip, shape))
        ]
        image_shape = shape.model_copy(update={"frames": 1})
        with closing(
            prefetch(
                lambda clip: clip.read_frames(image_shape)[0],
                missing,
                self._config.readers,
                self._prefetch_depth,
            )
        ) as results:
            encoded = self._generator.encode_images(map(torch.from_numpy, results), shape)
            self._cache_encodings(
                "first frames", [_get_cache_key("image", clip, shape) for clip in missing], encoded
            )

    def _cache_encodings(
        self, input_name: str, keys: list[CacheKey], encoded: Iterator[Conditioning]
    ) -> None:
        """Cache `encoded` under `keys`. Exhausting it releases the encoder; with no keys, none is loaded."""
        if keys:
            for key, tensors in zip(
                report_progress(keys, f"encoding {input_name}", self._set_status), encoded, strict=True
            ):
                self._cache.save_tensors(key, tensors, compress=True)

    def load_batches(self, batches: Iterable[ClipBatch]) -> Generator[tuple[Tensor, Conditioning]]:
        batches, prefetched_batches = tee(batches)
        samples = (sample for batch in prefetched_batches for sample in self._list_samples(batch))
        with closing(
            prefetch(self._read_sample, samples, self._config.readers, self._prefetch_depth)
        ) as results:
            for batch in batches:
                latents, conditioning = zip(
                    *(self._encode_sample(*next(results)) for _ in batch.clip_indices), strict=True
                )
                yield torch.cat(latents).to(self._generator.device).float(), stack_conditioning(conditioning)

    def _read_sample(self, sample: _ClipSample) -> tuple[_ClipSample, Tensor | np.ndarray, Conditioning]:
        """Return the clip's cached latent, or else its frames. It runs in a prefetch thread."""
        clip, shape, caption, frame_order = sample
        conditioning = self._cache.load_tensors(("text", caption))
        if self._generator.needs_image:
            conditioning |= self._cache.load_tensors(_get_cache_key("image", clip, shape))
        if frame_order is None and self._cache.has_tensors(key := _get_cache_key("latent", clip, shape)):
            return sample, self._cache.load_tensors(key)["latent"], conditioning
        frames = clip.read_frames(shape)
        return sample, frames if frame_order is None else frames[frame_order], conditioning

    def _encode_sample(
        self, sample: _ClipSample, content: Tensor | np.ndarray, conditioning: Conditioning
    ) -> tuple[Tensor, Conditioning]:
        """Encode one clip and round it to float16, so its latent is the same in any batch and if cached."""
        if isinstance(content, np.ndarray):
            content = self._generator.encode(torch.from_numpy(content)[None]).half().cpu()
            if (
                sample.frame_order is None
                and (key := _get_cache_key("latent", sample.clip, sample.shape)) in self._reused_keys
            ):
                self._cache.save_tensors(key, {"latent": content}, compress=False)
        return content, conditioning

    def delete_cache(self) -> None:
        remove_path(self._job.directory.cache)


def _get_cache_key(kind: str, clip: FootageClip, shape: ClipShape) -> CacheKey:
    return kind, clip.identity.digest, clip.start, clip.stop, shape.frames
