"""Checks that a model family agrees with its stock pipeline and can be trained.

Run them on a tiny random model of the real classes: they sample about twenty videos in float32 on the CPU.
"""

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from safetensors.torch import load, save
from torch import Tensor, nn

from dynsc.config.model import AdapterConfig, ClipShape, ModelConfig, SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators.exports import export_diffusers, export_merged
from dynsc.generators.families.base import BaseGenerator
from dynsc.generators.families.registry import load_generator
from dynsc.generators.kernels.acceleration import enable_checkpointing
from dynsc.generators.lora.adapters import attach_lora, create_lora_policy, get_adapter_weights
from dynsc.generators.lora.files import Lora, convert_adapter, read_full_lora
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.generators.protocol import Conditioning, stack_conditioning

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
SEED = 7
BLOCK_PATTERN = re.compile(r"(\w+_noise\.)?\w*blocks\.\d+\.")
GUIDED = SamplerConfig(steps=4, guidance=5)
UNGUIDED = SamplerConfig(steps=4, guidance=1)


class ConformanceError(DynscError):
    """A model family failed one or more checks."""


class StockPipeline:
    """Runs a diffusers pipeline with the usual arguments. Subclass it for a pipeline that differs."""

    def load_pipeline(self, pipeline_class: Any, path: str) -> Any:
        return pipeline_class.from_pretrained(path)

    def load_adapter(self, pipeline: Any, paths: Sequence[Path]) -> None:
        """Load the files that `dynsc export` writes: one, or one for each of two experts."""
        pipeline.load_lora_weights(paths[0])
        for path in paths[1:]:
            pipeline.load_lora_weights(path, adapter_name="low_noise", load_into_transformer_2=True)

    def run_pipeline(self, pipeline: Any, **arguments: Any) -> Tensor:
        """Return normalized latents (1, C, T, H, W) or, for `output_type="pt"`, frames (1, T, 3, H, W).

        Args:
            arguments: `prompt`, `negative_prompt`, `num_frames`, `height`, `width`, `num_inference_steps`,
                `guidance_scale`, `generator` and `output_type`, and `image` for image-to-video.
        """
        return pipeline(**arguments).frames

    def sample_video(
        self,
        pipeline: Any,
        prompts: Sequence[str],
        image: Tensor | None,
        shape: ClipShape,
        sampler: SamplerConfig,
        seed: int = SEED,
        output_type: str = "latent",
    ) -> Tensor:
        """Call `run_pipeline` with a prompt, a negative prompt, and an RGB uint8 (H, W, 3) `image` if any."""
        pipeline.set_progress_bar_config(disable=True)
        return self.run_pipeline(
            pipeline,
            prompt=prompts[0],
            negative_prompt=prompts[1],
            num_frames=shape.frames,
            height=shape.height,
            width=shape.width,
            num_inference_steps=sampler.steps,
            guidance_scale=sampler.guidance,
            generator=torch.Generator().manual_seed(seed),
            output_type=output_type,
            **({} if image is None else {"image": Image.fromarray(image.numpy())}),
        )


class ConformanceSuite:
    """Each `check_*` method raises `ConformanceError` if the model family of `model` fails it."""

    def __init__(
        self,
        model: ModelConfig,
        shape: ClipShape,
        stock: StockPipeline | None = None,
        *,
        prompts: tuple[str, str] = ("a cat runs", "a dog"),
        adapter: AdapterConfig | None = None,
        tolerance: float = 2e-5,
    ) -> None:
        """Load the generator.

        Args:
            shape: A small valid clip shape, of at least two latent frames.
            prompts: Two that the tokenizer distinguishes from each other and from the negative prompt.
            adapter: By default, rank 4 on the attention projections.
            tolerance: The largest accepted absolute difference from the stock pipeline's latents.
        """
        self.model = model.model_copy(update={"dtype": "float32"})
        self.shape, self.stock, self.prompts = shape, stock or StockPipeline(), prompts
        self.adapter, self.tolerance = adapter or AdapterConfig(rank=4, alpha=12), tolerance
        self.generator = load_generator(self.model, CPU)
        self.generator.validate_shape(shape)
        rng = torch.Generator().manual_seed(0)
        self._images = torch.randint(256, (2, shape.height, shape.width, 3), generator=rng, dtype=torch.uint8)

    @classmethod
    def list_checks(cls) -> list[str]:
        return [name for name in dir(cls) if name.startswith("check_")]

    def run_checks(self) -> None:
        """Run every check, and raise one `ConformanceError` that lists those that fail."""
        failures = []
        for name in self.list_checks():
            try:
                getattr(self, name)()
            except DynscError as error:
                failures.append(f"{name}: {error}")
            else:
                logger.info("%s passed", name)
        if failures:
            raise ConformanceError(
                "\n".join([f"{type(self.generator).__name__} does not conform:", *failures])
            )

    def check_sampling(self) -> None:
        """The same noise gives the stock pipeline's latents, with and without guidance."""
        unguided = self._sample_latents(sampler=UNGUIDED)
        self._require_stock_latents("unguided latents", unguided, self._pipeline, UNGUIDED)
        self._require_stock_latents("guided latents", self._base_latents, self._pipeline)
        _require_different("latents with and without guidance", self._base_latents, unguided, 2e-3)

    def check_batch_independence(self) -> None:
        """A video depends on neither the seeds nor the prompts of the rest of its batch."""
        (texts, images), negative = self._encoded_pairs, self._inputs[1]
        batch = stack_conditioning([texts[1] | images[1], texts[0] | images[0]])
        latents = self.generator.sample(
            self.generator.transformer,
            batch,
            stack_conditioning([negative] * 2),
            [3, SEED],
            self.shape,
            GUIDED,
        )
        _require_close("latents in a batch and alone", latents[1:], self._base_latents, 5 * self.tolerance)

    def check_decoding(self) -> None:
        """The decoded frames are the stock pipeline's, rounded to uint8, also within a batch."""
        frames = self.generator.decode(torch.cat([-self._base_latents, self._base_latents]))[1:]
        _require_dtype("decode", frames, torch.uint8)
        expected = 255 * self._sample_stock(self._pipeline, GUIDED, "pt").permute(0, 1, 3, 4, 2)
        _require_close("decoded frames", frames.float(), expected, 0.52)

    @torch.no_grad()
    def check_encoding(self) -> None:
        """The encoded latents are the stock VAE's, after the denormalization that `decode` applies."""
        frames = self._images[torch.arange(self.shape.frames) % 2][None]
        latents = self.generator.encode(torch.cat([255 - frames, frames]))[1:]
        _require_dtype("encode", latents, torch.float32)
        expected = self._pipeline.vae.encode(frames.permute(0, 4, 1, 2, 3) / 127.5 - 1).latent_dist.mode()
        actual = self.generator.vae.denormalize_latents(latents)
        _require_close("encoded latents", actual, expected, self.tolerance)

    def check_conditioning(self) -> None:
        """Conditioning is deterministic, depends on its inputs, and can be stored and stacked."""
        texts, images = self._encoded_pairs
        if shared_keys := texts[0].keys() & images[0].keys():
            raise ConformanceError(f"encode_prompts and encode_images both return the key {min(shared_keys)}")
        first, second = (load(save(text | image)) for text, image in zip(texts, images, strict=True))
        for key, value in first.items():
            _require_close(f"'{key}' of two encodings", value.float(), self._inputs[0][key].float(), 0)
            if len(value) != 1 or value.shape != second[key].shape:
                raise ConformanceError(
                    f"'{key}' has the shapes {tuple(value.shape)} and {tuple(second[key].shape)} for two "
                    "inputs: expected one shape, of batch size 1"
                )
        for key in images[0]:
            _require_different(f"'{key}' of two images", first[key], second[key], 0)
        if all(first[key].equal(second[key]) for key in texts[0]):
            raise ConformanceError(f"the prompts {self.prompts} have the same conditioning")

    @torch.no_grad()
    def check_training_inputs(self) -> None:
        """At `get_timesteps`, `predict` gives the policy the inputs that the sampler gives it."""
        generator, timesteps = self.generator, self._get_timesteps(UNGUIDED.steps)
        if not (timesteps[0] > 0.99 and timesteps[-1] > 0 and (timesteps.diff() < 0).all()):
            raise ConformanceError(f"get_timesteps gives {timesteps.tolist()}: expected a decrease from 1")
        with patch.object(generator, "run_policy", wraps=generator.run_policy) as run_policy:
            self._sample_latents(sampler=UNGUIDED)
        for t, call in zip(timesteps, run_policy.call_args_list, strict=True):
            prediction = generator.predict(generator.transformer, call.args[1], t[None], self._inputs[0])
            expected = generator.run_policy(*call.args)
            _require_close(f"predict and the sampler at t={t:.4f}", prediction, expected, self.tolerance)

    def check_forward_process(self) -> None:
        """`predict_x0` inverts `add_noise`, and sampling with `compute_target` as the prediction gives x0."""
        generator, x0 = self.generator, self._base_latents
        zeros, timesteps = torch.zeros_like(x0), iter(self._get_timesteps(UNGUIDED.steps)[:, None])

        def predict_target(policy: nn.Module, x_t: Tensor, *_: Any) -> Tensor:
            t = next(timesteps)
            noise = (x_t - generator.add_noise(x0, zeros, t)) / generator.add_noise(zeros, zeros + 1, t)
            target = generator.compute_target(x0, noise, t)
            _require_close("predict_x0 of the target, and x0", generator.predict_x0(x_t, t, target), x0, 1e-4)
            return target

        with patch.object(generator, "run_policy", predict_target):
            latents = self._sample_latents(sampler=UNGUIDED)
        # A scheduler rounds its timesteps to integers, and its last one may be above zero.
        _require_close("a sample from the targets, and x0", latents, x0, 0.05 * float(x0.abs().max()))

    def check_gradients(self) -> None:
        """The denoising loss has a gradient in each adapted block, and checkpointing does not change it."""
        gradients = self._compute_gradients(gradient_checkpointing=False)
        for name, gradient in self._compute_gradients(gradient_checkpointing=True).items():
            _require_close(f"{name}'s gradient with checkpointing", gradient, gradients[name], self.tolerance)
        blocks = {match[0] for name in gradients if (match := BLOCK_PATTERN.match(name))}
        for block in blocks or {""}:
            if not any(each.any() for name, each in gradients.items() if name.startswith(block)):
                raise ConformanceError(
                    f"the adapter's gradient is zero in {block.rstrip('.') or 'every layer'}"
                )

    def check_bfloat16(self) -> None:
        """A bfloat16 transformer gives float32 latents within 5% of the float32 transformer's."""
        generator = load_generator(self.model.model_copy(update={"dtype": "bfloat16"}), CPU)
        inputs = self._encode_sampler_inputs(generator)
        latents = generator.sample(generator.transformer, *inputs, [SEED], self.shape, GUIDED)
        _require_dtype("sample", latents, torch.float32)
        _require_dtype("encode", generator.encode(generator.decode(latents)), torch.float32)
        if not 0 < (error := (latents - self._base_latents).norm() / latents.norm()) < 0.05:
            raise ConformanceError(f"bfloat16 changes the latents by {error:.2%}: expected between 0 and 5%")

    def check_adapter_export(self) -> None:
        """The stock pipeline and dynsc both load an exported adapter to the policy's output."""
        pipeline = self._load_pipeline(self.model.path)
        with TemporaryDirectory() as directory:
            paths = export_diffusers(Path(directory, "adapter.safetensors"), self._lora, AdapterMetadata())
            self.stock.load_adapter(pipeline, paths)
            policy = attach_lora(self.generator.transformer, read_full_lora(directory))
        _require_different(
            "latents with and without an adapter", self._policy_latents, self._base_latents, 0.01
        )
        self._require_stock_latents("latents with an adapter", self._policy_latents, pipeline)
        _require_close(
            "latents with a reloaded adapter", self._sample_latents(policy), self._policy_latents, 0
        )

    def check_merged_export(self) -> None:
        """A saved model is a stock pipeline with the transformer's current weights."""
        with TemporaryDirectory() as directory:
            export_merged(Path(directory), self.model, self._lora)
            pipeline = self._load_pipeline(directory)
            self._require_stock_latents("latents of a merged model", self._policy_latents, pipeline)

    def check_architecture(self) -> None:
        """The sizes that `dynsc plan` reads from the configs are those of the loaded model."""
        architecture = self.generator.architecture
        parameter_count = sum(weight.numel() for weight in self.generator.transformer.parameters())
        actual = architecture.parameters, architecture.geometry.get_latent_shape(self.shape)
        expected = parameter_count, tuple(self._base_latents.shape[1:])
        if actual != expected:
            raise ConformanceError(f"the parameter count and latent shape are {actual}: expected {expected}")

    def _encode_images(self, generator: BaseGenerator, count: int) -> list[Conditioning]:
        if not generator.needs_image:
            return [{}] * count
        return list(generator.encode_images(self._images[:count], self.shape))

    def _encode_sampler_inputs(self, generator: BaseGenerator) -> tuple[Conditioning, Conditioning]:
        text, negative = generator.encode_prompts([self.prompts[0], self.model.negative_prompt])
        [image] = self._encode_images(generator, 1)
        return text | image, negative | image

    @cached_property
    def _inputs(self) -> tuple[Conditioning, Conditioning]:
        return self._encode_sampler_inputs(self.generator)

    @cached_property
    def _encoded_pairs(self) -> tuple[list[Conditioning], list[Conditioning]]:
        """Two prompts from one call of `encode_prompts`, and two images from one of `encode_images`."""
        return list(self.generator.encode_prompts(self.prompts)), self._encode_images(self.generator, 2)

    def _get_timesteps(self, steps: int) -> Tensor:
        return self.generator.get_timesteps(steps, None, self.generator.geometry.get_latent_shape(self.shape))

    def _sample_latents(self, policy: nn.Module | None = None, sampler: SamplerConfig = GUIDED) -> Tensor:
        policy = self.generator.transformer if policy is None else policy
        return self.generator.sample(policy, *self._inputs, [SEED], self.shape, sampler)

    @cached_property
    def _base_latents(self) -> Tensor:
        return self._sample_latents()

    def _create_policy(self) -> nn.Module:
        """Return a policy whose B matrices are random, so that it differs from the base."""
        policy, rng = (
            create_lora_policy(self.generator.transformer, self.adapter),
            torch.Generator().manual_seed(0),
        )
        for weight in get_adapter_weights(policy).values():
            weight.data += 0.05 * torch.randn(weight.shape, generator=rng)
        return policy

    @cached_property
    def _lora(self) -> Lora:
        weights = {name: each.detach() for name, each in get_adapter_weights(self._create_policy()).items()}
        return convert_adapter("the check's adapter", weights, self.adapter)

    @cached_property
    def _policy_latents(self) -> Tensor:
        return self._sample_latents(self._create_policy())

    def _compute_gradients(self, gradient_checkpointing: bool) -> dict[str, Tensor]:
        """Use one batch of the highest and the lowest timestep, which reaches both of two experts."""
        generator, policy = self.generator, self._create_policy()
        if gradient_checkpointing:
            enable_checkpointing(policy)
        x0, t = self._base_latents.repeat(2, 1, 1, 1, 1), self._get_timesteps(GUIDED.steps)[[0, -1]]
        noise = torch.randn(x0.shape, generator=torch.Generator().manual_seed(0))
        conditioning = stack_conditioning([self._inputs[0]] * 2)
        prediction = generator.predict(policy, generator.add_noise(x0, noise, t), t, conditioning)
        error = generator.select_generated_frames(prediction - generator.compute_target(x0, noise, t))
        if error.requires_grad:
            error.square().mean().backward()
        weights = get_adapter_weights(policy)
        return {
            name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in weights.items()
        }

    def _load_pipeline(self, path: str) -> Any:
        return self.stock.load_pipeline(self.generator.pipeline_class, path)

    @cached_property
    def _pipeline(self) -> Any:
        return self._load_pipeline(self.model.path)

    def _sample_stock(self, pipeline: Any, sampler: SamplerConfig, output_type: str = "latent") -> Tensor:
        prompts = self.prompts[0] + self.model.prompt_suffix, self.model.negative_prompt
        image = self._images[0] if self.generator.needs_image else None
        return self.stock.sample_video(pipeline, prompts, image, self.shape, sampler, SEED, output_type)

    def _require_stock_latents(
        self, subject: str, latents: Tensor, pipeline: Any, sampler: SamplerConfig = GUIDED
    ) -> None:
        expected = self._sample_stock(pipeline, sampler)
        _require_close(f"{subject} of dynsc and the stock pipeline", latents, expected, self.tolerance)


def _require_close(subject: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise ConformanceError(
            f"{subject}: expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
        )
    if not (difference := (actual - expected).abs().max()) <= tolerance:
        raise ConformanceError(
            f"{subject}: expected a difference of at most {tolerance:g}, got {difference:.3g}"
        )


def _require_different(subject: str, first: Tensor, second: Tensor, minimum: float) -> None:
    if not (difference := (first.float() - second.float()).abs().max()) > minimum:
        raise ConformanceError(f"{subject}: expected a difference above {minimum:g}, got {difference:.3g}")


def _require_dtype(method: str, result: Tensor, dtype: torch.dtype) -> None:
    if result.dtype != dtype:
        raise ConformanceError(f"{method} returns {result.dtype}: expected {dtype}")
