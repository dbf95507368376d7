"""Wan 2.1, text-to-video and image-to-video."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import diffusers
import torch
from PIL import Image
from torch import Tensor, nn

from dynsc.config.model import ClipShape
from dynsc.generators.architecture import WAN_14B_BLOCK, WAN_BLOCK, Architecture, Geometry
from dynsc.generators.families.base import FlowMatchingGenerator, move_to_cpu
from dynsc.generators.kernels.wan_attention import TEXT_TOKENS, WanAttention
from dynsc.generators.protocol import Conditioning
from dynsc.generators.vaes import Vae, WanVae


class Wan(FlowMatchingGenerator):
    transformer_class = diffusers.WanTransformer3DModel
    block = WAN_BLOCK
    vae_classes: ClassVar[tuple[type[Vae], ...]] = (WanVae, Vae)
    has_image_channels = False

    def find_unsupported_reason(self) -> str | None:
        config, channels = self.transformer_config, self.geometry.channels
        if config["pos_embed_seq_len"]:
            return "takes a first and a last frame, which is not supported"
        if self.vae.config.get("is_residual") and not self.loader.index.get("expand_timesteps"):
            return "has Wan 2.2's VAE: expected expand_timesteps=true in its model_index.json"
        has_wrong_tokens = config["image_dim"] is not None and not self.has_image_channels
        expected_channels = 2 * channels + self.vae.time_factor if self.has_image_channels else channels
        if has_wrong_tokens or config["in_channels"] != expected_channels:
            return f"does not have the transformer of a {self.loader.pipeline_name}"
        return super().find_unsupported_reason()

    def load_transformer(self, component: str = "transformer") -> nn.Module:
        model: Any = super().load_transformer(component)
        model.set_attn_processor(WanAttention())
        return model

    @property
    def geometry(self) -> Geometry:
        patch = self.transformer_config["patch_size"][-1]
        return Geometry(
            family="Wan",
            channels=self.vae.config["z_dim"],
            time_factor=self.vae.time_factor,
            space_factor=self.vae.space_factor,
            patch=patch,
            frame_step=self.vae.time_factor,
            size_step=patch * self.vae.space_factor,
            max_positions=self.transformer_config["rope_max_seq_len"],
        )

    @cached_property
    def text_token_limit(self) -> int:
        if self.transformer_config[
            "image_dim"
        ]:  # the transformer then takes the last 512 tokens to be the text
            return TEXT_TOKENS
        tokenizer = self.loader.load_component("tokenizer", self.loader.get_class("tokenizer"))
        return min(TEXT_TOKENS, tokenizer.model_max_length)

    @property
    def architecture(self) -> Architecture:
        """The 14B models' feed-forward networks are narrower for their width, and take less memory."""
        sizes = super().architecture
        is_narrow = sizes.block is WAN_BLOCK and sizes.ffn_width < 3 * sizes.width
        return replace(sizes, block=WAN_14B_BLOCK) if is_narrow else sizes

    def get_ffn_width(self, width: int) -> int:
        return self.transformer_config["ffn_dim"]

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        return policy(x_t, timesteps, conditioning["text"], conditioning.get("image"), return_dict=False)[0]


class WanImageToVideo(Wan):
    """The image is input as CLIP tokens, and as channels: a mask and the latent of the gray-padded clip."""

    needs_image = True
    has_image_channels = True

    @torch.no_grad()
    def encode_images(self, images: Iterable[Tensor], shape: ClipShape) -> Iterator[Conditioning]:
        has_clip_tokens = self.transformer_config["image_dim"] is not None
        with self.open_encoders("image_encoder") if has_clip_tokens else nullcontext() as pipeline:
            for image in images:
                frames = torch.full((1, shape.frames, *image.shape), 127.5, dtype=torch.float16)
                frames[0, 0] = image
                latents = self.encode(frames)
                mask = torch.zeros_like(latents[:, :1]).repeat(1, self.vae.time_factor, 1, 1, 1)
                mask[:, :, 0] = 1
                conditioning = {"first_frame": torch.cat([mask, latents], dim=1)}
                if pipeline is not None:
                    pil_image = Image.fromarray(image.cpu().numpy())
                    conditioning["image"] = pipeline.encode_image(pil_image, self.device)
                yield move_to_cpu(conditioning)

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        return super().run_transformer(
            policy, torch.cat([x_t, conditioning["first_frame"]], dim=1), timesteps, conditioning
        )
