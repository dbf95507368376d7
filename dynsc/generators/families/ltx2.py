"""LTX-2, text-to-video without audio.

The transformer has a video and an audio stream. Here it runs with `isolate_modalities`, which disables the
attention between them, so the video does not depend on the audio inputs.
"""

from typing import Any

import diffusers
import numpy as np
from diffusers.pipelines.ltx2.pipeline_ltx2 import calculate_shift
from torch import Tensor, nn

from dynsc.generators.architecture import LTX2_BLOCK, LTX2_VAE, Geometry
from dynsc.generators.families.base import FlowMatchingGenerator
from dynsc.generators.protocol import Conditioning
from dynsc.generators.shift import EULER_SCHEDULER
from dynsc.generators.vaes import Vae

FPS = 24
"""The frame rate that the position embeddings are computed for."""
TRANSFORMER_CONFIG = {
    "patch_size": 1,
    "patch_size_t": 1,
    "gated_attn": False,
    "cross_attn_mod": False,
    "use_prompt_embeddings": True,
}
"""LTX-2's values of the keys that distinguish it from LTX-2.3 and later."""


class Ltx2Vae(Vae):
    """Its decoder is not causal, so it takes a whole clip."""

    model_class = diffusers.AutoencoderKLLTX2Video
    cost = LTX2_VAE

    def get_compression_factors(self) -> tuple[int, int]:
        config, factor = self.config, 2 ** sum(self.config["spatio_temporal_scaling"])
        return (
            config["temporal_compression_ratio"] or config["patch_size_t"] * factor,
            config["spatial_compression_ratio"] or config["patch_size"] * factor,
        )

    def get_latent_statistics(self) -> tuple[Any, Any]:
        return self.model.latents_mean, self.model.latents_std / self.config["scaling_factor"]


class Ltx2(FlowMatchingGenerator):
    transformer_class = diffusers.LTX2VideoTransformer3DModel
    block = LTX2_BLOCK
    vae_classes = (Ltx2Vae,)
    text_encoder_names = ("text_encoder", "connectors")
    text_token_limit = 1024

    def find_unsupported_reason(self) -> str | None:
        for key, expected in TRANSFORMER_CONFIG.items():
            if (actual := self.transformer_config[key]) != expected:
                return f"has {key}={actual}: expected {expected}. LTX-2.3 and later are not supported"
        if self.vae.config["timestep_conditioning"] or np.any(self.vae.config["decoder_inject_noise"]):
            return "has a VAE with timestep_conditioning or decoder_inject_noise, which is not supported"
        self.loader.get_class_name("scheduler", EULER_SCHEDULER)
        return None

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            family="LTX-2",
            channels=self.transformer_config["in_channels"],
            time_factor=self.vae.time_factor,
            space_factor=self.vae.space_factor,
            patch=1,
            frame_step=self.vae.time_factor,
            size_step=32,
            fixed_fps=FPS,
        )

    def get_ffn_width(self, width: int) -> int:
        return 4 * width

    def encode_text(self, pipeline: Any, prompt: str, is_negative: bool) -> Conditioning:
        hidden_states, mask, _, _ = pipeline.encode_prompt(
            prompt,
            do_classifier_free_guidance=False,
            max_sequence_length=self.text_token_limit,
            device=self.device,
        )
        text, _, mask = pipeline.connectors(hidden_states, mask, padding_side=pipeline.tokenizer.padding_side)
        return {"text": text, "text_mask": mask}

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: tuple[int, ...] | None) -> None:
        """The shift depends on the token count. Without `latent_shape` it is the scheduler's `max_shift`."""
        config = scheduler.config
        token_count = np.prod(latent_shape[1:]) if latent_shape else config.max_image_seq_len
        mu = calculate_shift(
            token_count,
            config.base_image_seq_len,
            config.max_image_seq_len,
            config.base_shift,
            config.max_shift,
        )
        if steps == 1 and config.shift_terminal:
            raise self.loader.create_error(
                "has a scheduler with shift_terminal: expected at least 2 steps, got 1"
            )
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=float(mu), device=self.device)

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        batch_size, _, frames, height, width = x_t.shape
        tokens, _ = policy(
            hidden_states=x_t.flatten(2).transpose(1, 2),
            encoder_hidden_states=conditioning["text"],
            encoder_attention_mask=conditioning["text_mask"],
            timestep=timesteps,
            num_frames=frames,
            height=height,
            width=width,
            fps=FPS,
            isolate_modalities=True,
            # The audio stream can't be omitted, so it gets one token.
            audio_hidden_states=x_t.new_zeros(batch_size, 1, self.transformer_config["audio_in_channels"]),
            audio_encoder_hidden_states=conditioning["text"][:, :1],
            audio_num_frames=1,
            return_dict=False,
        )
        return tokens.transpose(1, 2).unflatten(2, (frames, height, width))
