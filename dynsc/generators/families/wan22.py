"""Wan 2.2, text-to-video and image-to-video: TI2V-5B, and A14B with its two experts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from torch import Tensor, nn

from dynsc.generators.architecture import WAN22_VAE, WAN_TOKEN_TIMESTEP_BLOCK, Architecture
from dynsc.generators.families.base import FirstFrameGenerator
from dynsc.generators.families.wan import Wan, WanImageToVideo
from dynsc.generators.pipeline_loader import PipelineLoader
from dynsc.generators.protocol import Conditioning
from dynsc.generators.vaes import WanVae


class Wan22Vae(WanVae):
    """TI2V-5B's VAE. It decodes in float32, because `ChunkDecoder` lacks its residual shortcuts."""

    cost = WAN22_VAE

    def encode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        patch_size = self.config["patch_size"] or 1
        return super().encode_chunks(patchify(chunk.contiguous(), patch_size) for chunk in chunks)

    def decode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        cache: dict[int, Any] = defaultdict(lambda: None)
        for chunk in chunks:
            features = self.model.post_quant_conv(chunk)
            patches = self.model.decoder(features, feat_cache=cache, feat_idx=[0], first_chunk=not cache)
            yield unpatchify(patches, self.config["patch_size"] or 1)


class WanTi2v(Wan):
    """The stock pipeline repeats the timestep for each token. One per video gives the same in less memory."""

    vae_classes = (Wan22Vae,)

    @classmethod
    def matches_checkpoint(cls, loader: PipelineLoader) -> bool:
        return bool(loader.index.get("expand_timesteps"))


class WanTi2vImageToVideo(FirstFrameGenerator, WanTi2v):
    """Each token has its own timestep, which is 0 in the first latent frame."""

    block = WAN_TOKEN_TIMESTEP_BLOCK

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        token_timesteps = self.expand_timesteps(timesteps, x_t).flatten(1)
        x_t = self.replace_first_frame(x_t, conditioning)
        return super().run_transformer(policy, x_t, token_timesteps, conditioning)


class ExpertPair(nn.Module):
    """A14B's two transformers as one model, so that one adapter holds a LoRA for each.

    The attribute names are `EXPERT_NAMES`, and prefix the layer names in adapter files and checkpoints.
    """

    def __init__(self, high_noise: Any, low_noise: Any, boundary_timestep: float) -> None:
        super().__init__()
        self.high_noise, self.low_noise, self.boundary_timestep = high_noise, low_noise, boundary_timestep

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.high_noise.blocks, *self.low_noise.blocks]

    def enable_gradient_checkpointing(self, function: Callable[..., Any]) -> None:
        for expert in (self.high_noise, self.low_noise):
            expert.enable_gradient_checkpointing(function)

    def forward(
        self, x_t: Tensor, timesteps: Tensor, text: Tensor, image: None, return_dict: bool
    ) -> tuple[Tensor]:
        """Route each sample by its timestep. A training batch can have samples for both experts."""
        is_high_noise = (timesteps >= self.boundary_timestep).tolist()
        high_rows = [row for row, flag in enumerate(is_high_noise) if flag]
        low_rows = [row for row, flag in enumerate(is_high_noise) if not flag]
        outputs = [
            expert(x_t[rows], timesteps[rows], text[rows], return_dict=False)[0]
            for expert, rows in ((self.high_noise, high_rows), (self.low_noise, low_rows))
            if rows
        ]
        return (torch.cat(outputs)[torch.tensor(high_rows + low_rows).argsort()],)


class WanA14B(Wan):
    """`transformer` denoises at and above the boundary timestep, and `transformer_2` below it."""

    @classmethod
    def matches_checkpoint(cls, loader: PipelineLoader) -> bool:
        return loader.index.get("boundary_ratio") is not None

    def find_unsupported_reason(self) -> str | None:
        if self.loader.index.get("expand_timesteps"):
            return "has both boundary_ratio and expand_timesteps: expected Wan 2.2 A14B or TI2V-5B"
        if not self.loader.has_component("transformer_2"):
            return "has a boundary_ratio but no transformer_2: expected both experts of Wan 2.2 A14B"
        second_config = self.loader.read_config("transformer_2", self.transformer_class)
        for key, value in self.transformer_config.items():
            if not key.startswith("_") and second_config.get(key, value) != value:
                return f"has experts that differ in {key}: {value} and {second_config[key]}"
        if self.transformer_config["image_dim"] is not None:
            return "has two experts and CLIP image tokens: expected image_dim=null, as in Wan 2.2 A14B"
        return super().find_unsupported_reason()

    def load_transformer(self, component: str = "transformer") -> nn.Module:
        boundary_timestep = self.loader.index["boundary_ratio"] * self.scheduler.config.num_train_timesteps
        high_noise, low_noise = map(super().load_transformer, ("transformer", "transformer_2"))
        return ExpertPair(high_noise, low_noise, boundary_timestep)

    def get_transformer_components(self) -> dict[str, Any]:
        return {"transformer": self.transformer.high_noise, "transformer_2": self.transformer.low_noise}

    @property
    def architecture(self) -> Architecture:
        expert = super().architecture
        return replace(expert, parameters=2 * expert.parameters, expert_count=2)


class WanA14BImageToVideo(WanA14B, WanImageToVideo):
    """The image is input as channels, as in Wan 2.1, and there are no CLIP tokens."""
