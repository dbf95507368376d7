"""Sampling and decoding videos, for both training and `dynsc generate`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators.protocol import Conditioning, Generator, stack_conditioning
from dynsc.video.clip import Video


def sample_videos(
    generator: Generator,
    policy: nn.Module,
    conditioning: Sequence[Conditioning],
    negative: Conditioning,
    seeds: Sequence[int],
    shape: ClipShape,
    sampler: SamplerConfig,
    guidance_interval: int = 1,
) -> tuple[Tensor, list[Video]]:
    """Return x0 of shape (len(seeds), C, T, H, W), and the decoded videos.

    Args:
        conditioning: One of batch size 1 per seed.
        negative: The negative prompt's text conditioning, of batch size 1.
        guidance_interval: See `Generator.sample`.
    """
    negatives = stack_conditioning([each | negative for each in conditioning])
    latents = generator.sample(
        policy, stack_conditioning(conditioning), negatives, seeds, shape, sampler, guidance_interval
    )
    if not torch.isfinite(latents).all():
        raise DynscError("the policy's samples are not finite; lower the learning rate or check the weights")
    return latents, [Video(frames.numpy(), shape.fps) for frames in generator.decode(latents)]
