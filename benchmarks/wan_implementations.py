"""The parts of an update for one Wan video, in dynsc and in plain diffusers with peft."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from diffusers import WanPipeline
from diffusers.training_utils import cast_training_params
from peft import LoraConfig
from torch import Tensor, nn

from dynsc.config.model import ClipShape, ModelConfig
from dynsc.config.nft import NftStage
from dynsc.generators.families.registry import load_generator
from dynsc.generators.families.wan import TEXT_TOKENS
from dynsc.video.clip import Video
from dynsc_trainer.nft.loss import LossInputs, RolloutGroup, accumulate_gradients, compute_nft_loss
from dynsc_trainer.nft.policies import Policies
from dynsc_trainer.optimizer import OptimizerWrapper


class Implementation(ABC):
    def __init__(self, spec: ModelConfig, device: torch.device, stage: NftStage, shape: ClipShape) -> None:
        self.device, self.stage, self.shape = device, stage, shape
        transformer = self._load_transformer(spec)
        size, rng = (2, 1, TEXT_TOKENS, transformer.config.text_dim), torch.Generator().manual_seed(0)
        self.text, self.negative = torch.randn(size, generator=rng).to(device, getattr(torch, spec.dtype))

    @abstractmethod
    def _load_transformer(self, spec: ModelConfig) -> nn.Module:
        """Set up the policies and the optimizer, and return the transformer."""

    @abstractmethod
    def sample_step(self) -> Tensor:
        """Run one step of the old policy from noise: a forward, or two with guidance."""

    @abstractmethod
    def decode_latents(self, latents: Tensor) -> Tensor:
        """Return uint8 frames (1, T, H, W, 3) on the CPU."""

    @abstractmethod
    def compute_gradient(self, latents: Tensor) -> None:
        """Backpropagate the loss at one timestep, for a video whose advantage is 1."""

    @abstractmethod
    def _step_optimizer(self) -> float | None:
        """Step the optimizer, refresh the old policy, and return the gradient's norm."""

    def train_timestep(self, latents: Tensor) -> None:
        """An update steps only once. Stepping here is cheap, and makes the policies differ as in a run."""
        self.compute_gradient(latents)
        if not 0 < (self._step_optimizer() or 0) < torch.inf:
            raise ArithmeticError("the gradient is zero or not finite")

    def generate_video(self) -> Video:
        return Video(self.decode_latents(self.sample_step())[0].numpy(), self.shape.fps)


class DynscImplementation(Implementation):
    def _load_transformer(self, spec: ModelConfig) -> nn.Module:
        stage, self.wan = self.stage, load_generator(spec, self.device)
        self.policies = Policies(
            self.wan.transformer, stage.lora, 0, stage.gradient_checkpointing, lag=stage.lag
        )
        self._optimizer = OptimizerWrapper(self.policies.current_policy, stage.optimizer, update_count=1)
        return self.wan.transformer

    def sample_step(self) -> Tensor:
        sampler = self.stage.sampler.model_copy(update={"steps": 1})
        texts = {"text": self.text}, {"text": self.negative}
        return self.wan.sample(self.policies.old_policy, *texts, [0], self.shape, sampler)

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self.wan.decode(latents)

    def compute_gradient(self, latents: Tensor) -> None:
        objective = self.stage.objective.model_copy(update={"timesteps": 1})
        group = RolloutGroup({"text": self.text}, {"text": self.negative}, latents, torch.ones(1), seed=0)
        accumulate_gradients(
            self.wan, self.policies, [group], self.stage.model_copy(update={"objective": objective})
        )

    def _step_optimizer(self) -> float | None:
        norm = self._optimizer.step()
        self.policies.update_old_policy(self.stage.objective.old_decay_max)
        return norm


class DiffusersImplementation(Implementation):
    """The stock pipeline, with two float32 peft adapters that are activated in turn under autocast."""

    def _load_transformer(self, spec: ModelConfig) -> nn.Module:
        lora, dtype = self.stage.lora, getattr(torch, spec.dtype)
        self._autocast = partial(torch.autocast, self.device.type, dtype, enabled=dtype != torch.float32)
        self.pipeline = WanPipeline.from_pretrained(
            spec.path, tokenizer=None, text_encoder=None, dtype={"default": dtype, "vae": torch.float32}
        ).to(self.device)
        self.pipeline.set_progress_bar_config(disable=True)
        model = self.pipeline.transformer.requires_grad_(False)
        self.adapters: dict[str, list[Tensor]] = {}
        for name in ("old", "current"):
            settings = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets))
            model.add_adapter(settings, name)
            cast_training_params(model)
            self.adapters[name] = [weight for weight in model.parameters() if weight.requires_grad]
        if self.stage.gradient_checkpointing:
            model.enable_gradient_checkpointing()
        self._optimizer = torch.optim.AdamW(self.adapters["current"], self.stage.optimizer.learning_rate)
        return model

    def sample_step(self) -> Tensor:
        self.pipeline.transformer.set_adapter("old")
        with self._autocast():
            return self.pipeline(
                prompt_embeds=self.text,
                negative_prompt_embeds=self.negative,
                height=self.shape.height,
                width=self.shape.width,
                num_frames=self.shape.frames,
                num_inference_steps=1,
                guidance_scale=self.stage.sampler.guidance,
                generator=torch.Generator().manual_seed(0),
                output_type="latent",
            ).frames.float()

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> Tensor:
        vae = self.pipeline.vae
        mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std]).view(2, -1, 1, 1, 1)
        pixels = vae.decode(latents * std + mean).sample
        return ((pixels + 1) * 127.5).round().byte().permute(0, 2, 3, 4, 1).cpu()

    def compute_gradient(self, latents: Tensor, noise: Tensor | None = None, t: float = 0.8) -> None:
        model, objective = self.pipeline.transformer, self.stage.objective
        x_t = latents.lerp(torch.randn_like(latents) if noise is None else noise, t)
        with torch.no_grad():
            model.set_adapter("old")
            old = reference = self._predict_guided(x_t, t)
            if objective.needs_reference:
                model.disable_adapters()
                reference = self._predict_guided(x_t, t)
                model.enable_adapters()
        model.set_adapter("current")
        current, advantage = self._predict_guided(x_t, t), latents.new_ones(1)
        inputs = LossInputs(current, old, reference, latents, lambda v: x_t - t * v, advantage)
        compute_nft_loss(inputs, objective).loss.mean().backward()

    def _predict_guided(self, x_t: Tensor, t: float) -> Tensor:
        timestep = x_t.new_full([1], t * self.pipeline.scheduler.config.num_train_timesteps)

        def predict_with_text(text: Tensor) -> Tensor:
            with self._autocast():
                return self.pipeline.transformer(x_t.to(text.dtype), timestep, text).sample.float()

        guidance = self.stage.sampler.guidance
        return (
            predict_with_text(self.negative).lerp(predict_with_text(self.text), guidance)
            if guidance > 1
            else predict_with_text(self.text)
        )

    @torch.no_grad()
    def _step_optimizer(self) -> float:
        norm = nn.utils.clip_grad_norm_(self.adapters["current"], self.stage.optimizer.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for old, current in zip(self.adapters["old"], self.adapters["current"], strict=True):
            old.lerp_(current, 1 - self.stage.objective.old_decay_max)
        return float(norm)
