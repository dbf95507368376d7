"""CogVideoX 2B and 5B, text-to-video and image-to-video.

A variance-preserving diffusion model: x_t = alpha * x0 + sigma * noise, with alpha^2 + sigma^2 = 1.
It predicts v = alpha * noise - sigma * x0. Its transformer and schedulers take (B, T, C, H, W).
"""

from typing import Any

import diffusers
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor, nn
from torch.nn import functional

from dynsc.generators.architecture import COGVIDEOX_BLOCK, Geometry
from dynsc.generators.families.base import BaseGenerator, GuidedPredictor
from dynsc.generators.protocol import Conditioning
from dynsc.generators.vaes import CogVideoXVae


class CogVideoX(BaseGenerator):
    transformer_class = diffusers.CogVideoXTransformer3DModel
    block = COGVIDEOX_BLOCK
    vae_classes = (CogVideoXVae,)

    def find_unsupported_reason(self) -> str | None:
        if self.transformer_config["patch_size_t"] is not None:
            return "is CogVideoX 1.5, which is not supported; use CogVideoX-2b, -5b or -5b-I2V"
        if self.transformer_config["in_channels"] != self.geometry.channels * (1 + self.needs_image):
            return f"does not have the transformer of a {self.loader.pipeline_name}"
        if (prediction_type := self.scheduler.config.get("prediction_type")) != "v_prediction":
            return f"has a scheduler with prediction_type={prediction_type}: expected v_prediction"
        return None

    @property
    def geometry(self) -> Geometry:
        config, time, space = self.transformer_config, self.vae.time_factor, self.vae.space_factor
        learned_shape = (
            config["sample_frames"],
            config["sample_height"] * space,
            config["sample_width"] * space,
        )
        return Geometry(
            family="CogVideoX",
            channels=self.vae.config["latent_channels"],
            time_factor=time,
            space_factor=space,
            patch=config["patch_size"],
            frame_step=2 * time,  # the VAE decodes an even number of latent frames to three frames too many
            size_step=config["patch_size"] * space,
            fixed_shape=learned_shape if config["use_learned_positional_embeddings"] else None,
        )

    @property
    def text_token_limit(self) -> int:
        return self.transformer_config["max_text_seq_length"]

    def get_ffn_width(self, width: int) -> int:
        return 4 * width

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        output = policy(
            x_t.transpose(1, 2),
            conditioning["text"],
            timesteps,
            image_rotary_emb=self._compute_rotary_embedding(x_t),
        )
        return output.sample.transpose(1, 2)

    def _compute_rotary_embedding(self, x_t: Tensor) -> tuple[Tensor, Tensor] | None:
        config, patch = self.transformer_config, self.geometry.patch
        if not config["use_rotary_positional_embeddings"]:
            return None
        frames, height, width = x_t.shape[2:]
        grid = height // patch, width // patch
        crop = get_resize_crop_region_for_grid(
            grid, config["sample_width"] // patch, config["sample_height"] // patch
        )
        return get_3d_rotary_pos_embed(config["attention_head_dim"], crop, grid, frames, device=self.device)

    def run_denoising_loop(
        self,
        predict_guided: GuidedPredictor,
        scheduler: Any,
        latent_shape: tuple[int, ...],
        rngs: list[torch.Generator],
    ) -> Tensor:
        channels, frames, *area = latent_shape
        x_t = self.sample_noise((frames, channels, *area), rngs)
        previous_x0 = previous_timestep = None
        for timestep in scheduler.timesteps:
            v = predict_guided(x_t.transpose(1, 2), timestep).transpose(1, 2)
            if isinstance(scheduler, diffusers.CogVideoXDPMScheduler):
                x_t, previous_x0 = scheduler.step(
                    v, previous_x0, timestep, previous_timestep, x_t, generator=rngs
                )
            else:
                x_t = scheduler.step(v, timestep, x_t).prev_sample
            previous_timestep = timestep
        return x_t.transpose(1, 2).contiguous()

    def get_timesteps(
        self, steps: int, shift: float | None = None, latent_shape: tuple[int, ...] | None = None
    ) -> Tensor:
        return (
            self.prepare_scheduler(steps, shift, latent_shape).timesteps + 1
        ) / self.scheduler.config.num_train_timesteps

    def _get_scheduler_timesteps(self, t: Tensor) -> Tensor:
        return ((t * self.scheduler.config.num_train_timesteps).round().long() - 1).clamp(min=0)

    def _get_alpha_and_sigma(self, t: Tensor) -> tuple[Tensor, Tensor]:
        alphas_cumprod = self.scheduler.alphas_cumprod.float().to(t.device)
        alpha_squared = alphas_cumprod[self._get_scheduler_timesteps(t)].view(-1, 1, 1, 1, 1)
        return alpha_squared.sqrt(), (1 - alpha_squared).sqrt()

    def predict(self, policy: nn.Module, x_t: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        return self.run_policy(policy, x_t, self._get_scheduler_timesteps(t), conditioning)

    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = self._get_alpha_and_sigma(t)
        return alpha * x0 + sigma * noise

    def compute_target(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = self._get_alpha_and_sigma(t)
        return alpha * noise - sigma * x0

    def predict_x0(self, x_t: Tensor, t: Tensor, prediction: Tensor) -> Tensor:
        alpha, sigma = self._get_alpha_and_sigma(t)
        return alpha * x_t - sigma * prediction


class CogVideoXImageToVideo(CogVideoX):
    """The image's latent, zero-padded in time, is concatenated to x_t along the channels."""

    needs_image = True

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        image = functional.pad(conditioning["first_frame"], (0, 0, 0, 0, 0, x_t.shape[2] - 1))
        return super().run_transformer(policy, torch.cat([x_t, image], dim=1), timesteps, conditioning)
