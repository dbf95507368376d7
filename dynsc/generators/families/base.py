"""The base classes of a model family: loading, prompt encoding and the sampling loop."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import torch
from torch import Tensor, nn

from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.generators.architecture import Architecture, Block, Geometry
from dynsc.generators.kernels.acceleration import compile_blocks, should_compile
from dynsc.generators.lora.arithmetic import (
    add_lora,
    list_lora_tensors,
    read_weighted_lora,
    require_matching_shapes,
    sum_loras,
)
from dynsc.generators.pipeline_loader import PipelineLoader
from dynsc.generators.protocol import Conditioning, apply_guidance
from dynsc.generators.shift import EULER_SCHEDULER, get_shift_key
from dynsc.generators.vaes import Vae
from dynsc.utils.hashing import hash_tensors

logger = logging.getLogger(__name__)

GuidedPredictor = Callable[[Tensor, Tensor], Tensor]
"""Maps x_t and one scalar timestep of the scheduler to the prediction after classifier-free guidance."""


class BaseGenerator(ABC):
    """Implements `Generator`, which documents the methods that have no docstring here.

    The constructor reads configs only. Each component's weights load on first use.
    """

    needs_image = False
    transformer_class: ClassVar[Any]
    block: ClassVar[Block]
    vae_classes: ClassVar[tuple[type[Vae], ...]]
    """The wrappers of the VAE classes that a checkpoint may have."""
    text_encoder_names: ClassVar[tuple[str, ...]] = ("text_encoder",)
    """The components that `encode_text` runs."""

    def __init__(self, loader: PipelineLoader, device: torch.device) -> None:
        self.spec, self.device = loader.spec, device
        self.loader, self.dtype = loader, loader.transformer_dtype
        loader.get_class_name("transformer", self.transformer_class.__name__)
        self.transformer_config = loader.read_config("transformer", self.transformer_class)
        vae_classes = {each.model_class.__name__: each for each in self.vae_classes}
        self.vae = vae_classes[loader.get_class_name("vae", *vae_classes)](loader, device)
        self.scheduler = loader.load_component("scheduler", loader.get_class("scheduler"))
        self._shift_key = get_shift_key(type(self.scheduler).__name__, self.scheduler.config)
        if reason := self.find_unsupported_reason():
            raise loader.create_error(reason)

    @classmethod
    def matches_checkpoint(cls, loader: PipelineLoader) -> bool:
        """Return whether this family is the checkpoint's, where several families share a pipeline class."""
        return True

    @property
    def pipeline_class(self) -> Any:
        """The stock pipeline class. A family whose pipeline is not part of diffusers overrides it."""
        return getattr(diffusers, self.loader.pipeline_name)

    @property
    def default_sampler(self) -> SamplerConfig:
        parameters = inspect.signature(self.pipeline_class.__call__).parameters
        return SamplerConfig(
            steps=parameters["num_inference_steps"].default, guidance=parameters["guidance_scale"].default
        )

    @abstractmethod
    def find_unsupported_reason(self) -> str | None:
        """Return why the checkpoint is refused, as the rest of the sentence "model 'PATH' ...", or None."""

    @property
    @abstractmethod
    def geometry(self) -> Geometry:
        """The valid clip shapes, and their latent shapes."""

    @property
    @abstractmethod
    def text_token_limit(self) -> int:
        """The length to which the text encoder pads and truncates a prompt."""

    @abstractmethod
    def get_ffn_width(self, width: int) -> int:
        """Return the hidden size of a block's feed-forward network, for a model of hidden size `width`."""

    def encode_text(self, pipeline: Any, prompt: str, is_negative: bool) -> Conditioning:
        """Encode one prompt with the stock `pipeline`, of which only `text_encoder_names` are loaded."""
        text, _ = pipeline.encode_prompt(
            prompt,
            do_classifier_free_guidance=False,
            max_sequence_length=self.text_token_limit,
            device=self.device,
        )
        return {"text": text}

    @abstractmethod
    def run_transformer(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Call `policy` as the stock pipeline calls its transformer, and return a tensor shaped like `x_t`.

        Args:
            x_t: (B, C, T, H, W), in the transformer's dtype, as is `conditioning`.
            timesteps: (B,), on the scheduler's own scale.
        """

    @abstractmethod
    def get_timesteps(
        self, steps: int, shift: float | None = None, latent_shape: tuple[int, ...] | None = None
    ) -> Tensor: ...

    @abstractmethod
    def predict(self, policy: nn.Module, x_t: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor: ...

    @abstractmethod
    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_target(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor: ...

    @abstractmethod
    def predict_x0(self, x_t: Tensor, t: Tensor, prediction: Tensor) -> Tensor: ...

    def load_transformer(self, component: str = "transformer") -> nn.Module:
        """Read the model that policies adapt, on the CPU."""
        return self.loader.load_component(component, self.transformer_class, dtype=self.dtype)

    def get_transformer_components(self) -> dict[str, Any]:
        """Return `transformer` as components of the stock pipeline."""
        return {"transformer": self.transformer}

    def get_required_components(self) -> dict[str, Any]:
        """Return the components without which the stock pipeline's constructor fails."""
        return {}

    def open_encoders(self, *names: str) -> AbstractContextManager[Any]:
        """Return a context of the stock pipeline, with only the components `names` loaded, on the device."""
        return self.loader.open_encoders(
            self.pipeline_class, names, self.device, **self.get_required_components()
        )

    @cached_property
    def _transformer_and_fingerprint(self) -> tuple[nn.Module, str | None]:
        """The transformer plus `spec.frozen_loras` and, if there are any, the fingerprint of the summands.

        The rounding of the sum depends on the machine, and workers must agree with the trainer.
        """
        loras = [read_weighted_lora(each) for each in self.spec.frozen_loras]
        model = self.load_transformer()
        if not loras:
            return model, None
        for lora in loras:
            require_matching_shapes(model, lora)
        total = sum_loras(loras)
        fingerprint = hash_tensors([*model.named_parameters(), *list_lora_tensors(total)])
        add_lora(model, total)
        return model, fingerprint

    @cached_property
    def transformer(self) -> nn.Module:
        model = self._transformer_and_fingerprint[0].requires_grad_(False).to(self.device)
        if should_compile(model):
            compile_blocks(model)
        return model

    @cached_property
    def fingerprint(self) -> str:
        return self._transformer_and_fingerprint[1] or hash_tensors(self.transformer.named_parameters())

    @property
    def architecture(self) -> Architecture:
        config = self.transformer_config
        width = config["num_attention_heads"] * config["attention_head_dim"]
        return Architecture(
            geometry=self.geometry,
            block=self.block,
            vae=self.vae.cost,
            layers=config["num_layers"],
            width=width,
            ffn_width=self.get_ffn_width(width),
            text_tokens=self.text_token_limit,
            parameters=self.loader.count_parameters("transformer"),
            text_encoder_parameters=sum(map(self.loader.count_parameters, self.text_encoder_names)),
            needs_image=self.needs_image,
        )

    def validate_shape(self, shape: ClipShape) -> None:
        self.geometry.validate_shape(shape)

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Iterator[Conditioning]:
        has_warned = False
        with self.open_encoders(*self.text_encoder_names) as pipeline:
            for prompt in prompts:
                is_negative = prompt in (self.spec.negative_prompt, "")
                text = prompt if is_negative else prompt + self.spec.prompt_suffix
                token_count = len(pipeline.tokenizer(text).input_ids)
                if token_count > self.text_token_limit and not has_warned:
                    has_warned = True
                    logger.warning(
                        "the text encoder truncates prompts to %d tokens; the first longer one has %d: %s",
                        self.text_token_limit,
                        token_count,
                        text[:80],
                    )
                yield move_to_cpu(self.encode_text(pipeline, text, is_negative))

    def encode_images(self, images: Iterable[Tensor], shape: ClipShape) -> Iterator[Conditioning]:
        if not self.needs_image:
            raise self.loader.create_error("is text-to-video, so it takes no images")
        return (move_to_cpu({"first_frame": self.encode(image[None, None])}) for image in images)

    def encode(self, frames: Tensor) -> Tensor:
        return self.vae.encode(frames)

    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents)

    @torch.no_grad()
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
        conditioning, negative = self._move_to_device(conditioning), self._move_to_device(negative)
        step_indices, difference = count(), torch.zeros(())

        def predict_guided(x_t: Tensor, timestep: Tensor) -> Tensor:
            nonlocal difference
            timesteps = timestep.expand(len(seeds))
            prediction = self.run_policy(policy, x_t, timesteps, conditioning)
            if sampler.guidance == 1:
                return prediction
            if next(step_indices) % guidance_interval:
                return prediction + (sampler.guidance - 1) * difference
            negative_prediction = self.run_policy(policy, x_t, timesteps, negative)
            difference = prediction - negative_prediction
            return apply_guidance(prediction, negative_prediction, sampler.guidance)

        # One CPU generator per video, so that its noise depends on neither the batch nor the device.
        rngs = [torch.Generator().manual_seed(seed) for seed in seeds]
        latent_shape = self.geometry.get_latent_shape(shape)
        scheduler = self.prepare_scheduler(sampler.steps, sampler.shift, latent_shape)
        return self.run_denoising_loop(predict_guided, scheduler, latent_shape, rngs)

    def run_denoising_loop(
        self,
        predict_guided: GuidedPredictor,
        scheduler: Any,
        latent_shape: tuple[int, ...],
        rngs: list[torch.Generator],
    ) -> Tensor:
        """Return x0 of shape (len(rngs), *latent_shape), from noise drawn with `rngs`."""
        x_t = self.sample_noise(latent_shape, rngs)
        options = {"generator": rngs} if "generator" in inspect.signature(scheduler.step).parameters else {}
        for timestep in scheduler.timesteps:
            x_t = scheduler.step(predict_guided(x_t, timestep), timestep, x_t, **options).prev_sample
        return x_t

    def sample_noise(self, latent_shape: tuple[int, ...], rngs: list[torch.Generator]) -> Tensor:
        return torch.stack([torch.randn(latent_shape, generator=rng) for rng in rngs]).to(self.device)

    def resolve_shift(self, shift: float | None) -> float | None:
        if self._shift_key:
            return self.scheduler.config[self._shift_key] if shift is None else shift
        if shift is not None:
            raise self.loader.create_error(
                f"has a {type(self.scheduler).__name__} that applies no fixed timestep shift: "
                f"expected sampler.shift=null, got {shift:g}"
            )
        return None

    def create_scheduler(self, shift: float | None) -> Any:
        """Return a new copy of the checkpoint's scheduler, with `shift` unless it is None."""
        shift = self.resolve_shift(shift)
        overrides = {self._shift_key: shift} if self._shift_key else {}
        return self.scheduler.from_config(self.scheduler.config, **overrides)

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: tuple[int, ...] | None) -> None:
        """Call `scheduler.set_timesteps` as the stock pipeline does. An sft stage gives no `latent_shape`."""
        scheduler.set_timesteps(steps, device=self.device)

    def prepare_scheduler(self, steps: int, shift: float | None, latent_shape: tuple[int, ...] | None) -> Any:
        """Return a new scheduler at the first of `steps` steps."""
        scheduler = self.create_scheduler(shift)
        self.set_timesteps(scheduler, steps, latent_shape)
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
        return scheduler

    def _move_to_device(self, conditioning: Conditioning) -> Conditioning:
        if self.needs_image and "first_frame" not in conditioning:
            raise self.loader.create_error("is image-to-video, so each prompt needs an image")
        return {key: value.to(self.device, self.dtype) for key, value in conditioning.items()}

    def run_policy(
        self, policy: nn.Module, x_t: Tensor, timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Call `run_transformer` with its inputs cast to the transformer's dtype, and return float32."""
        conditioning = self._move_to_device(conditioning)
        return self.run_transformer(policy, x_t.to(self.dtype), timesteps, conditioning).float()

    def select_generated_frames(self, latents: Tensor) -> Tensor:
        return latents

    def save(self, directory: Path, shift: float | None = None) -> None:
        components = self.get_required_components() | self.get_transformer_components()
        components |= {"vae": self.vae.model, "scheduler": self.create_scheduler(shift)}
        self.loader.load_pipeline(self.pipeline_class, **components).save_pretrained(directory)


def move_to_cpu(conditioning: Conditioning) -> Conditioning:
    """Return contiguous CPU tensors, which safetensors can store."""
    return {key: value.cpu().contiguous() for key, value in conditioning.items()}


class FlowMatchingGenerator(BaseGenerator):
    """x_t = (1 - t) * x0 + t * noise, and the model predicts the velocity noise - x0."""

    def find_unsupported_reason(self) -> str | None:
        name, config = type(self.scheduler).__name__, self.scheduler.config
        if name == EULER_SCHEDULER and config.use_dynamic_shifting:
            return f"has a {name} with use_dynamic_shifting=true: expected false"
        is_flow = config.get("prediction_type") == "flow_prediction" and config.get("use_flow_sigmas")
        if is_flow or name == EULER_SCHEDULER:
            return None
        return (
            f"has a {name} that is not configured for flow matching: "
            "expected prediction_type=flow_prediction and use_flow_sigmas=true"
        )

    def get_timesteps(
        self, steps: int, shift: float | None = None, latent_shape: tuple[int, ...] | None = None
    ) -> Tensor:
        return (
            self.prepare_scheduler(steps, shift, latent_shape).timesteps
            / self.scheduler.config.num_train_timesteps
        )

    def predict(self, policy: nn.Module, x_t: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        return self.run_policy(policy, x_t, t * self.scheduler.config.num_train_timesteps, conditioning)

    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        return torch.lerp(x0, noise, t.view(-1, 1, 1, 1, 1))

    def compute_target(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        return noise - x0

    def predict_x0(self, x_t: Tensor, t: Tensor, prediction: Tensor) -> Tensor:
        return x_t - t.view(-1, 1, 1, 1, 1) * prediction


class FirstFrameGenerator(FlowMatchingGenerator):
    """Image-to-video whose first latent frame is the image's, and is never noised or predicted.

    `run_transformer` calls `replace_first_frame` on x_t.
    """

    needs_image = True

    def replace_first_frame(self, latents: Tensor, conditioning: Conditioning) -> Tensor:
        first_frame = conditioning["first_frame"].to(latents)
        return torch.cat([first_frame, self.select_generated_frames(latents)], dim=2)

    def expand_timesteps(self, timesteps: Tensor, x_t: Tensor) -> Tensor:
        """Return a timestep per token, (B, T, H / patch, W / patch), which is 0 in the first frame."""
        patch, (frames, height, width) = self.geometry.patch, x_t.shape[2:]
        expanded = timesteps.float().view(-1, 1, 1, 1).repeat(1, frames, height // patch, width // patch)
        expanded[:, 0] = 0
        return expanded

    def select_generated_frames(self, latents: Tensor) -> Tensor:
        return latents[:, :, 1:]

    def sample(self, policy: nn.Module, conditioning: Conditioning, *args: Any, **kwargs: Any) -> Tensor:
        return self.replace_first_frame(super().sample(policy, conditioning, *args, **kwargs), conditioning)
