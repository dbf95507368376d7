"""VAE wrappers: frames to normalized latents and back. They run in float32, except Wan's decoder on a GPU.

A causal VAE processes a clip in chunks of a few frames, with the result of a single pass. Only one chunk is
on the device at a time, so device memory does not grow with the clip's length.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import diffusers
import torch
from torch import Tensor

from dynsc.generators.architecture import COGVIDEOX_VAE, WAN_VAE, VaeCost
from dynsc.generators.codec import ClipCodec
from dynsc.generators.kernels.acceleration import supports_bfloat16
from dynsc.generators.kernels.wan_decoder import ChunkDecoder
from dynsc.generators.pipeline_loader import PipelineLoader

BATCH_PIXELS = 2**25
"""The maximum pixel count of a batch of several clips."""


class Vae:
    """Wraps the built-in codec, which takes a whole clip. Subclasses override `model_class` and the hooks."""

    model_class: Any = ClipCodec
    cost = VaeCost()

    def __init__(self, loader: PipelineLoader, device: torch.device) -> None:
        self._loader, self.device = loader, device
        self.config = loader.read_config("vae", self.model_class)
        self.time_factor, self.space_factor = self.get_compression_factors()

    def get_compression_factors(self) -> tuple[int, int]:
        """Return the temporal and the spatial factor."""
        return self.config["scale_factor_temporal"], self.config["scale_factor_spatial"]

    def get_latent_statistics(self) -> tuple[Any, Any]:
        """Return the mean and the standard deviation that normalize latents: scalars, or per channel."""
        return self.config["latents_mean"], self.config["latents_std"]

    def encode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Map consecutive chunks (B, 3, T, H, W) in [-1, 1] to the means of their unnormalized latents."""
        return (self.model.encode(chunk).latent_dist.mode() for chunk in chunks)

    def decode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Map consecutive chunks of unnormalized latents to pixels (B, 3, T, H, W) in [-1, 1]."""
        return (self.model.decode(chunk).sample for chunk in chunks)

    def get_split_indices(self, frame_count: int, factor: int) -> list[int]:
        """Return where chunks start, in a clip with `factor` frames per latent frame."""
        return []

    def _get_batch_size(self, frame_count: int, area: int) -> int:
        return min(max(1, BATCH_PIXELS // (frame_count * area)), self.cost.get_batch_size(frame_count, area))

    @cached_property
    def model(self) -> Any:
        return self._loader.load_component("vae", self.model_class, dtype=torch.float32).to(self.device)

    @cached_property
    def _latent_statistics(self) -> list[Tensor]:
        return [
            torch.as_tensor(each, device=self.device).view(-1, 1, 1, 1)
            for each in self.get_latent_statistics()
        ]

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        """Encode (B, T, H, W, 3) in [0, 255] to the mean of the latent distribution, normalized."""
        mean, std = self._latent_statistics
        latents = []
        for batch in frames.split(self._get_batch_size(frames.shape[1], frames[0, 0, ..., 0].numel())):
            chunks = batch.tensor_split(self.get_split_indices(batch.shape[1], self.time_factor), dim=1)
            pixels = (chunk.to(self.device).permute(0, 4, 1, 2, 3).float() / 127.5 - 1 for chunk in chunks)
            latents.append((torch.cat(list(self.encode_chunks(pixels)), dim=2) - mean) / std)
        return torch.cat(latents)

    def denormalize_latents(self, latents: Tensor) -> Tensor:
        """Return the VAE's own latents, on its device."""
        mean, std = self._latent_statistics
        return latents.to(self.device) * std + mean

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decode normalized latents to uint8 (B, T, H, W, 3) on the CPU."""
        clip_count, _, length, height, width = latents.shape
        size = ((length - 1) * self.time_factor + 1, height * self.space_factor, width * self.space_factor)
        frames = torch.empty(clip_count, *size, 3, dtype=torch.uint8)
        batch_size = self._get_batch_size(length * self.time_factor, size[1] * size[2])
        for batch, remaining_frames in zip(latents.split(batch_size), frames.split(batch_size), strict=True):
            chunks = batch.tensor_split(self.get_split_indices(length, 1), dim=2)
            for pixels in self.decode_chunks(map(self.denormalize_latents, chunks)):
                decoded = pixels.add_(1).mul_(127.5).round_().clamp_(0, 255).byte().permute(0, 2, 3, 4, 1)
                remaining_frames[:, : decoded.shape[1]] = decoded
                remaining_frames = remaining_frames[:, decoded.shape[1] :]
        return frames


class WanVae(Vae):
    model_class = diffusers.AutoencoderKLWan
    cost = WAN_VAE

    def get_split_indices(self, frame_count: int, factor: int) -> list[int]:
        return list(range(1, frame_count, factor))

    def encode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        cache: dict[int, Any] = defaultdict(lambda: None)
        for chunk in chunks:
            moments = self.model.quant_conv(self.model.encoder(chunk, feat_cache=cache, feat_idx=[0]))
            yield moments.chunk(2, dim=1)[0]

    @cached_property
    def _bfloat16_model(self) -> Any:
        """A channels-last copy without the encoder. The float32 model still encodes, and is what is saved."""
        model = copy.deepcopy(self.model, {id(self.model.encoder): None}).requires_grad_(False)
        for weight in model.parameters():
            layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
            layout = layouts.get(weight.ndim, torch.contiguous_format)
            weight.data = weight.data.to(torch.bfloat16, memory_format=layout)
        return model

    def decode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        if supports_bfloat16(self.device):
            decoder = ChunkDecoder(self._bfloat16_model)
            yield from (decoder.decode(chunk.bfloat16()) for chunk in chunks)
            return
        cache: dict[int, Any] = defaultdict(lambda: None)
        for chunk in chunks:
            features = self.model.post_quant_conv(chunk)
            yield self.model.decoder(features, feat_cache=cache, feat_idx=[0], first_chunk=not cache)


class CogVideoXVae(Vae):
    """Its group norms span a chunk, so the chunks must be diffusers' own: 3 latent frames, then 2 each."""

    model_class = diffusers.AutoencoderKLCogVideoX
    cost = COGVIDEOX_VAE

    def get_compression_factors(self) -> tuple[int, int]:
        return int(self.config["temporal_compression_ratio"]), 2 ** (
            len(self.config["block_out_channels"]) - 1
        )

    def get_latent_statistics(self) -> tuple[Any, Any]:
        return 0.0, 1 / self.config["scaling_factor"]

    def get_split_indices(self, frame_count: int, factor: int) -> list[int]:
        return list(range(1 + 2 * factor, frame_count, 2 * factor))

    def encode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        cache = None
        for chunk in chunks:
            moments, cache = self.model.encoder(chunk, conv_cache=cache)
            yield (self.model.quant_conv or torch.nn.Identity())(moments).chunk(2, dim=1)[0]

    def decode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        cache = None
        for chunk in chunks:
            features = (self.model.post_quant_conv or torch.nn.Identity())(chunk)
            pixels, cache = self.model.decoder(features, conv_cache=cache)
            yield pixels
