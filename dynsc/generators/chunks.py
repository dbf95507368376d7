"""Long videos by chunks: an image-to-video model continues from the last frame of each chunk.

Device memory is that of one chunk, and time is linear in the number of chunks.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.generators.protocol import Conditioning, Generator
from dynsc.generators.sampling import sample_videos
from dynsc.utils.hashing import derive_seed
from dynsc.video.clip import Video

LATENTS_KEY = "latents"


def _get_key_prefix(chunk_index: int) -> str:
    return f"chunk{chunk_index}/" if chunk_index else ""


def sample_chunked_videos(
    generator: Generator,
    policy: nn.Module,
    conditioning: Sequence[Conditioning],
    negative: Conditioning,
    seeds: Sequence[int],
    chunk_shape: ClipShape,
    sampler: SamplerConfig,
    *,
    chunk_count: int = 1,
    guidance_interval: int = 1,
) -> tuple[list[dict[str, Tensor]], list[Video]]:
    """Sample videos of `chunk_count * (chunk_shape.frames - 1) + 1` frames.

    The other arguments are those of `sample_videos`, whose result is the first chunk.

    Returns:
        For each video, the CPU tensors that `select_chunk` reads; and the videos.
    """
    tensors: list[dict[str, Tensor]] = [{} for _ in seeds]
    segments: list[list[np.ndarray]] = [[] for _ in seeds]
    for chunk_index in range(chunk_count):
        histories: list[Conditioning] = [{} for _ in seeds]
        if chunk_index:
            last_frames = [torch.from_numpy(each[-1][-1]) for each in segments]
            histories = list(generator.encode_images(last_frames, chunk_shape))
        latents, videos = sample_videos(
            generator,
            policy,
            [prompt | history for prompt, history in zip(conditioning, histories, strict=True)],
            negative,
            [derive_seed(seed, "chunk", chunk_index) if chunk_index else seed for seed in seeds],
            chunk_shape,
            sampler,
            guidance_interval=guidance_interval,
        )
        prefix = _get_key_prefix(chunk_index)
        for index, (x0, video, history) in enumerate(zip(latents.cpu(), videos, histories, strict=True)):
            tensors[index] |= {prefix + key: value for key, value in {LATENTS_KEY: x0, **history}.items()}
            # A later chunk's first frame reproduces its condition, which the video already has.
            segments[index].append(video.frames[1:] if chunk_index else video.frames)
    return tensors, [
        Video(np.concatenate(each) if len(each) > 1 else each[0], chunk_shape.fps) for each in segments
    ]


def select_chunk(tensors: Mapping[str, Tensor], chunk_index: int) -> tuple[Tensor, Conditioning]:
    """Return a chunk's x0 of shape (C, T, H, W), and its image conditioning, which is empty for chunk 0."""
    prefix = _get_key_prefix(chunk_index)
    history = {
        key.removeprefix(prefix): value for key, value in tensors.items() if prefix and key.startswith(prefix)
    }
    history.pop(LATENTS_KEY, None)
    return tensors[prefix + LATENTS_KEY], history
