"""HunyuanVideo 1.5, text-to-video and image-to-video."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.generators.architecture import HUNYUAN_BLOCK, HUNYUAN_VAE, Architecture, Geometry
from dynsc.generators.families.base import FlowMatchingGenerator, move_to_cpu
from dynsc.generators.protocol import Conditioning
from dynsc.generators.shift import EULER_SCHEDULER
from dynsc.generators.vaes import Vae

GLYPH_TOKENS = 256
"""ByT5's tokens, for the quoted text in a prompt."""
IMAGE_TOKENS = 729
"""SigLIP's tokens. The transformer masks them if they are all zero, so text-to-video passes just one."""
GUIDER_CONFIG = {"guidance_rescale": 0.0, "use_original_formulation": False, "start": 0.0, "stop": 1.0}
"""The values with which the pipeline's guider is `apply_guidance`."""


class HunyuanVae(Vae):
    """It attends across frames, so it takes a whole clip, in diffusers' spatial tiles."""

    model_class = diffusers.AutoencoderKLHunyuanVideo15
    cost = HUNYUAN_VAE

    def get_compression_factors(self) -> tuple[int, int]:
        return self.config["temporal_compression_ratio"], self.config["spatial_compression_ratio"]

    def get_latent_statistics(self) -> tuple[Any, Any]:
        return 0.0, 1 / self.config["scaling_factor"]

    def _enable_tiles(self) -> None:
        self.model.enable_tiling()
        self.model.enable_slicing()  # diffusers' attention mask has the wrong shape for a batch of several

    def encode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        self._enable_tiles()
        return super().encode_chunks(chunks)

    def decode_chunks(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        self._enable_tiles()
        return super().decode_chunks(chunks)


class KeyMaskAttention:
    """The stock processor masks queries too, with a (tokens, tokens) matrix: 2.6 GB for a 5 s clip.

    Masking only the keys changes the outputs of padding tokens alone, and nothing attends to those.
    """

    _attention_backend: str | None = None

    def __call__(
        self,
        layer: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        def project_heads(states: Tensor, *projections: nn.Module) -> list[Tensor]:
            return [projection(states).unflatten(2, (layer.heads, -1)) for projection in projections]

        query, key, value = project_heads(hidden_states, layer.to_q, layer.to_k, layer.to_v)
        query = apply_rotary_emb(layer.norm_q(query), image_rotary_emb, sequence_dim=1)
        key = apply_rotary_emb(layer.norm_k(key), image_rotary_emb, sequence_dim=1)
        text_query, text_key, text_value = project_heads(
            encoder_hidden_states, layer.add_q_proj, layer.add_k_proj, layer.add_v_proj
        )
        video_tokens = hidden_states.shape[1]
        output = dispatch_attention_fn(
            torch.cat([query, layer.norm_added_q(text_query)], dim=1).type_as(value),
            torch.cat([key, layer.norm_added_k(text_key)], dim=1).type_as(value),
            torch.cat([value, text_value], dim=1),
            attn_mask=functional.pad(attention_mask.bool(), (video_tokens, 0), value=True)[:, None, None],
            backend=self._attention_backend,
        ).flatten(2)
        return layer.to_out[0](output[:, :video_tokens]), layer.to_add_out(output[:, video_tokens:])


class HunyuanVideo15(FlowMatchingGenerator):
    """The transformer's input is x_t, a conditioning latent and its mask. Here the last two are zero."""

    transformer_class = diffusers.HunyuanVideo15Transformer3DModel
    block = HUNYUAN_BLOCK
    vae_classes = (HunyuanVae,)
    text_encoder_names = ("text_encoder", "text_encoder_2")
    text_token_limit = 1000

    @cached_property
    def _guider_config(self) -> dict[str, Any]:
        self.loader.get_class_name("guider", "ClassifierFreeGuidance")
        return self.loader.read_config("guider", diffusers.ClassifierFreeGuidance)

    def find_unsupported_reason(self) -> str | None:
        config, expected_channels = self.transformer_config, 2 * self.geometry.channels + 1
        if config["use_meanflow"]:
            return "is step-distilled (use_meanflow=true), which is not supported"
        if config["in_channels"] != expected_channels or config["patch_size_t"] != 1:
            return (
                f"has in_channels={config['in_channels']} and patch_size_t={config['patch_size_t']}: "
                f"expected {expected_channels} and 1. Super-resolution models are not supported"
            )
        for key, expected in GUIDER_CONFIG.items():
            if (actual := self._guider_config[key]) != expected:
                return f"has a guider with {key}={actual}: expected {expected}"
        self.loader.get_class_name("scheduler", EULER_SCHEDULER)
        return super().find_unsupported_reason()

    @property
    def default_sampler(self) -> SamplerConfig:
        config = self._guider_config
        return SamplerConfig(steps=50, guidance=config["guidance_scale"] if config["enabled"] else 1)

    @property
    def geometry(self) -> Geometry:
        patch = self.transformer_config["patch_size"]
        return Geometry(
            family="HunyuanVideo 1.5",
            channels=self.vae.config["latent_channels"],
            time_factor=self.vae.time_factor,
            space_factor=self.vae.space_factor,
            patch=patch,
            frame_step=self.vae.time_factor,
            size_step=patch * self.vae.space_factor,
        )

    @property
    def architecture(self) -> Architecture:
        text_tokens = self.text_token_limit + GLYPH_TOKENS + (IMAGE_TOKENS if self.needs_image else 1)
        return replace(super().architecture, text_tokens=text_tokens)

    def get_ffn_width(self, width: int) -> int:
        return int(self.transformer_config["mlp_ratio"] * width)

    def load_transformer(self, component: str = "transformer") -> nn.Module:
        model: Any = super().load_transformer(component)
        for block in model.transformer_blocks:
            block.attn.set_processor(KeyMaskAttention())
        return model

    def get_required_components(self) -> dict[str, Any]:
        return {"vae": self.vae.model}

    def encode_text(self, pipeline: Any, prompt: str, is_negative: bool) -> Conditioning:
        keys = "text", "text_mask", "glyphs", "glyph_mask"
        return dict(zip(keys, pipeline.encode_prompt(prompt, device=self.device), strict=True))

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: tuple[int, ...] | None) -> None:
        scheduler.set_timesteps(sigmas=np.linspace(1, 0, steps + 1)[:-1], device=self.device)

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        batch_size, channels, frames, height, width = x_t.shape
        image_channels = x_t.new_zeros(batch_size, channels + 1, frames, height, width)
        if self.needs_image:
            image_channels[:, :channels, :1], image_channels[:, channels, 0] = conditioning["first_frame"], 1
            image_tokens = conditioning["image"]
        else:
            image_tokens = x_t.new_zeros(batch_size, 1, self.transformer_config["image_embed_dim"])
        return policy(
            hidden_states=torch.cat([x_t, image_channels], dim=1),
            timestep=timesteps.to(x_t.dtype),  # the time embedding is computed in this tensor's dtype
            encoder_hidden_states=conditioning["text"],
            encoder_attention_mask=conditioning["text_mask"],
            encoder_hidden_states_2=conditioning["glyphs"],
            encoder_attention_mask_2=conditioning["glyph_mask"],
            image_embeds=image_tokens,
            return_dict=False,
        )[0]


class HunyuanVideo15ImageToVideo(HunyuanVideo15):
    """The image is input as SigLIP tokens, and as the first frame of the conditioning latent."""

    needs_image = True

    @torch.no_grad()
    def encode_images(self, images: Iterable[Tensor], shape: ClipShape) -> Iterator[Conditioning]:
        with self.open_encoders("image_encoder") as pipeline:
            for image in images:
                tokens = pipeline.encode_image(
                    Image.fromarray(image.cpu().numpy()), 1, self.device, torch.float32
                )
                yield move_to_cpu({"first_frame": self.encode(image[None, None]), "image": tokens})
