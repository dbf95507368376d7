"""SANA-Video at 480p, text-to-video and image-to-video."""

import inspect
from typing import Any

import diffusers
from torch import Tensor, nn

from dynsc.generators.architecture import SANA_BLOCK, SANA_IMAGE_BLOCK, Geometry
from dynsc.generators.families.base import FirstFrameGenerator, FlowMatchingGenerator
from dynsc.generators.protocol import Conditioning
from dynsc.generators.vaes import WanVae


class Sana(FlowMatchingGenerator):
    transformer_class = diffusers.SanaVideoTransformer3DModel
    block = SANA_BLOCK
    vae_classes = (WanVae,)
    text_token_limit = 300

    @property
    def geometry(self) -> Geometry:
        return Geometry(
            family="SANA-Video",
            channels=self.transformer_config["in_channels"],
            time_factor=self.vae.time_factor,
            space_factor=self.vae.space_factor,
            patch=self.transformer_config["patch_size"][-1],
            frame_step=self.vae.time_factor,
            size_step=32,
            max_positions=self.transformer_config["rope_max_seq_len"],
        )

    def get_ffn_width(self, width: int) -> int:
        return int(self.transformer_config["mlp_ratio"] * width)

    def encode_text(self, pipeline: Any, prompt: str, is_negative: bool) -> Conditioning:
        # The stock pipeline prepends an instruction to a prompt, but not to a negative prompt.
        instruction = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        text, mask, _, _ = pipeline.encode_prompt(
            prompt,
            do_classifier_free_guidance=False,
            max_sequence_length=self.text_token_limit,
            complex_human_instruction=None if is_negative else instruction,
            device=self.device,
        )
        return {"text": text, "text_mask": mask}

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        output = policy(
            x_t, conditioning["text"], timesteps, encoder_attention_mask=conditioning["text_mask"]
        ).sample
        return output[:, : x_t.shape[1]]  # any remaining channels are a predicted variance


class SanaImageToVideo(FirstFrameGenerator, Sana):
    block = SANA_IMAGE_BLOCK

    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        token_timesteps = self.expand_timesteps(timesteps, x_t)[:, None]
        x_t = self.replace_first_frame(x_t, conditioning)
        return super().run_transformer(policy, x_t, token_timesteps, conditioning)
