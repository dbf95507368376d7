"""The interface between a model family and the trainer and workers."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from dynsc.config.model import ClipShape, ModelConfig, SamplerConfig
from dynsc.generators.architecture import Architecture

Conditioning = dict[str, Tensor]
"""The transformer's text and image inputs. Every tensor's first dimension is the batch."""


class Generator(Protocol):
    """Latents are float32 (B, C, T, H, W). Normalized timesteps `t` (B,) run from 0 (x0) to 1 (noise).

    A `policy` is `transformer` itself, or a module that shares its weights and adds an adapter.
    """

    spec: ModelConfig
    device: torch.device
    needs_image: bool
    """Whether it is image-to-video."""

    @property
    def transformer(self) -> nn.Module:
        """The frozen base model."""

    @property
    def fingerprint(self) -> str:
        """A hash of the base transformer's weights and `spec.frozen_loras`."""

    @property
    def architecture(self) -> Architecture:
        """The model's sizes, from its configs alone."""

    @property
    def default_sampler(self) -> SamplerConfig:
        """The stock pipeline's default steps and guidance."""

    def validate_shape(self, shape: ClipShape) -> None:
        """Raise a `DynscError` that names the nearest valid shape if the model can't generate `shape`."""

    def encode_prompts(self, prompts: Sequence[str]) -> Iterator[Conditioning]:
        """Yield one conditioning of batch size 1 per prompt, then release the text encoder.

        The empty prompt and `spec.negative_prompt` are encoded as the family encodes a negative prompt.
        """

    def encode_images(self, images: Iterable[Tensor], shape: ClipShape) -> Iterator[Conditioning]:
        """Yield one conditioning of batch size 1 per first frame: RGB uint8 (H, W, 3) at the clip's size.

        Its keys differ from a prompt's, and the transformer takes the union of the two.
        """

    def encode(self, frames: Tensor) -> Tensor:
        """Encode RGB uint8 (B, T, H, W, 3) to latents."""

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents to RGB uint8 (B, T, H, W, 3) on the CPU."""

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
        """Return one x0 per seed.

        Args:
            negative: `conditioning` with the negative prompt's text.
            guidance_interval: At k, the negative forward runs only on steps 0, k, 2k, ..., and the other
                steps reuse the last difference between the two predictions.
        """

    def resolve_shift(self, shift: float | None) -> float | None:
        """Return the timestep shift that applies: `shift`, or else the checkpoint's own, if it has one.

        Raises `DynscError` for a `shift` that the checkpoint's scheduler would ignore.
        """

    def get_timesteps(
        self, steps: int, shift: float | None = None, latent_shape: tuple[int, ...] | None = None
    ) -> Tensor:
        """Return the sampler's normalized timesteps, of shape (steps,), in decreasing order.

        `latent_shape` (C, T, H, W) matters only for a model whose shift depends on the token count.
        """

    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Return x_t, by the forward process."""

    def predict(self, policy: nn.Module, x_t: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        """Return the policy's output without guidance, in float32."""

    def compute_target(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Return the regression target of `predict`."""

    def predict_x0(self, x_t: Tensor, t: Tensor, prediction: Tensor) -> Tensor:
        """Convert an output of `predict` to its estimate of x0."""

    def select_generated_frames(self, latents: Tensor) -> Tensor:
        """Drop the conditioning frames of a latent or a prediction. Losses cover only the rest."""

    def save(self, directory: Path, shift: float | None = None) -> None:
        """Write the whole pipeline, with the transformer's current weights and a scheduler with `shift`."""


def apply_guidance(prediction: Tensor, negative: Tensor, guidance: float) -> Tensor:
    """Apply classifier-free guidance to the predictions for the prompt and for the negative prompt."""
    return negative + guidance * (prediction - negative)


def stack_conditioning(items: Sequence[Conditioning]) -> Conditioning:
    """Concatenate `items` along the batch dimension."""
    return {key: torch.cat([item[key] for item in items]) for key in items[0]}


def select_conditioning(conditioning: Conditioning, rows: Tensor) -> Conditioning:
    """Index the batch dimension with the integer tensor `rows`."""
    return {key: value[rows.to(value.device)] for key, value in conditioning.items()}
