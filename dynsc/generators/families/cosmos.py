"""Cosmos-Predict2.5, conditioned on an image.

The stock pipeline requires NVIDIA's guardrail, and cites the model's license for it. So the guardrail checks
every prompt and every decoded video here too.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import diffusers
import torch
from diffusers.pipelines.cosmos import pipeline_cosmos2_5_predict
from torch import Tensor, nn

from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.errors import DynscError, get_first_line
from dynsc.generators.architecture import COSMOS_BLOCK, Geometry
from dynsc.generators.families.base import FirstFrameGenerator, GuidedPredictor
from dynsc.generators.protocol import Conditioning
from dynsc.generators.vaes import WanVae

logger = logging.getLogger(__name__)

FIRST_FRAME_SIGMA = 1e-4
"""The pipeline's default `conditional_frame_timestep`."""


class CosmosImageToVideo(FirstFrameGenerator):
    """The transformer takes the scheduler's sigma, one per latent frame, in place of its rounded timestep."""

    transformer_class = diffusers.CosmosTransformer3DModel
    block = COSMOS_BLOCK
    vae_classes = (WanVae,)
    text_token_limit = 512

    def find_unsupported_reason(self) -> str | None:
        config, expected_channels = self.transformer_config, self.geometry.channels + 1
        if config["img_context_dim_in"] or config["controlnet_block_every_n"]:
            return "has the transformer of Cosmos-Transfer2.5, which is not supported"
        if config["in_channels"] != expected_channels or config["patch_size"][0] != 1:
            return (
                f"is not Cosmos-Predict2.5: expected in_channels={expected_channels} and no temporal patches"
            )
        self.loader.get_class_name("scheduler", "UniPCMultistepScheduler")
        return super().find_unsupported_reason()

    @property
    def default_sampler(self) -> SamplerConfig:
        """The pipeline's `guidance_scale` is the usual scale minus 1."""
        sampler = super().default_sampler
        return sampler.model_copy(update={"guidance": sampler.guidance + 1})

    @property
    def geometry(self) -> Geometry:
        config = self.transformer_config
        patch = config["patch_size"][-1]
        return Geometry(
            family="Cosmos-Predict2.5",
            channels=self.vae.config["z_dim"],
            time_factor=self.vae.time_factor,
            space_factor=self.vae.space_factor,
            patch=patch,
            frame_step=self.vae.time_factor,
            size_step=patch * self.vae.space_factor,
            max_positions=min(
                size // each for size, each in zip(config["max_size"], config["patch_size"], strict=True)
            ),
        )

    def get_ffn_width(self, width: int) -> int:
        return int(self.transformer_config["mlp_ratio"] * width)

    @cached_property
    def _guardrail(self) -> Any:
        try:
            guardrail = pipeline_cosmos2_5_predict.CosmosSafetyChecker()
        except (ImportError, OSError) as error:
            raise self.loader.create_error(f"requires NVIDIA's guardrail: {get_first_line(error)}") from error
        guardrail.to(self.device)
        return guardrail

    def get_required_components(self) -> dict[str, Any]:
        return {"safety_checker": self._guardrail, "vae": self.vae.model}

    def encode_prompts(self, prompts: Sequence[str]) -> Iterator[Conditioning]:
        for prompt in prompts:
            is_negative = prompt in (self.spec.negative_prompt, "")
            if not is_negative and not self._guardrail.check_text_safety(prompt + self.spec.prompt_suffix):
                raise DynscError(f"the Cosmos guardrail blocks the prompt '{prompt[:80]}'; remove it")
        return super().encode_prompts(prompts)

    def decode(self, latents: Tensor) -> Tensor:
        """The guardrail blurs faces. A video that it blocks becomes black, so that training continues."""
        videos = super().decode(latents)
        for video in videos:
            checked_frames = self._guardrail.check_video_safety(video.numpy())
            if checked_frames is None:
                logger.warning("the Cosmos guardrail blocked a video, which is replaced by black frames")
                video.zero_()
            else:
                video.copy_(torch.as_tensor(checked_frames))
        return videos

    def get_timesteps(
        self, steps: int, shift: float | None = None, latent_shape: tuple[int, ...] | None = None
    ) -> Tensor:
        return self.prepare_scheduler(steps, shift, latent_shape).sigmas[:-1].to(self.device)

    def sample(
        self,
        policy: nn.Module,
        conditioning: Conditioning,
        negative: Conditioning,
        seeds: Sequence[int],
        shape: ClipShape,
        sampler: SamplerConfig,
        guidance_interval: int = 1,
    ) -> Tensor:
        """As in the stock pipeline, the first frame keeps 1 - sigma_max (0.5%) of its initial noise."""
        latents = super().sample(policy, conditioning, negative, seeds, shape, sampler, guidance_interval)
        noise = self.sample_noise(latents.shape[1:], [torch.Generator().manual_seed(seed) for seed in seeds])
        sigmas = self.prepare_scheduler(sampler.steps, sampler.shift, None).sigmas
        latents[:, :, 0].lerp_(noise[:, :, 0], float(1 - sigmas[0] + sigmas[-1]))
        return latents

    def run_denoising_loop(
        self,
        predict_guided: GuidedPredictor,
        scheduler: Any,
        latent_shape: tuple[int, ...],
        rngs: list[torch.Generator],
    ) -> Tensor:
        timesteps = iter(scheduler.sigmas.to(self.device) * scheduler.config.num_train_timesteps)
        return super().run_denoising_loop(
            lambda x_t, _: predict_guided(x_t, next(timesteps)), scheduler, latent_shape, rngs
        )

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        sigmas = timesteps / self.scheduler.config.num_train_timesteps
        frame_sigmas = sigmas.view(-1, 1, 1, 1, 1).repeat(1, 1, x_t.shape[2], 1, 1)
        condition_mask = torch.zeros_like(x_t[:, :1])
        frame_sigmas[:, :, 0], condition_mask[:, :, 0] = FIRST_FRAME_SIGMA, 1
        return policy(
            hidden_states=self.replace_first_frame(x_t, conditioning),
            timestep=frame_sigmas,
            encoder_hidden_states=conditioning["text"],
            condition_mask=condition_mask,
            padding_mask=x_t.new_zeros(1, 1, *x_t.shape[3:]),
            return_dict=False,
        )[0]
