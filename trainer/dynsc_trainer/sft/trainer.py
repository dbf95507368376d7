"""Supervised fine-tuning with the family's denoising loss, of all transformer weights or of a LoRA."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu

from dynsc.config.sft import SftStage
from dynsc.errors import DynscError
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.generators.kernels.acceleration import compile_blocks, enable_checkpointing
from dynsc.generators.lora.adapters import create_lora_policy, get_adapter_weights, merge_lora, save_adapter
from dynsc.generators.protocol import Conditioning
from dynsc.runs.checkpoints import Checkpoint
from dynsc.runs.summary import StageSummary
from dynsc.utils.files import remove_path, write_atomically
from dynsc_trainer.context import StageContext
from dynsc_trainer.parallelism import parallelize_policies
from dynsc_trainer.planning.resources import StageResources, get_gpu_memory_bytes
from dynsc_trainer.sft.batch_sampler import TIMESTEP_COUNT, BatchSampler, ClipBatch
from dynsc_trainer.sft.datasets import open_dataset

logger = logging.getLogger(__name__)


def should_offload_activations(context: StageContext) -> bool:
    """Return whether the stage's checkpointed activations exceed its GPU, by the rule of `dynsc plan`."""
    generator = context.generator
    gpu_bytes = get_gpu_memory_bytes(generator.device)
    resources = StageResources(
        context.recipe, context.stage, generator.architecture, gpu_bytes, context.ranks.world_size
    )
    return gpu_bytes > 0 and resources.offloads_activations


def create_trainable_policy(context: StageContext, stage: SftStage) -> nn.Module:
    """Return the module to train, initialized from the stage's initial policy and its adapter."""
    policy: Any = context.generator.transformer
    if stage.lora:
        policy = create_lora_policy(
            policy,
            stage.lora,
            context.adapter_seed,
            context.read_adapter(context.initial_policy.adapter, stage.lora),
        )
    else:
        if context.initial_policy.adapter:
            policy.load_state_dict(merge_lora(policy, context.initial_policy.adapter))
        policy.requires_grad_(True)
    if stage.gradient_checkpointing:
        enable_checkpointing(policy)
    if stage.compile:
        compile_blocks(policy)
    return policy


def save_result(context: StageContext, stage: SftStage, policy: nn.Module) -> None:
    """Atomically write the adapter, or the whole pipeline if all weights were trained."""
    if stage.lora:
        save_adapter(context.directory.adapter, get_adapter_weights(policy), stage.lora)
        return
    with write_atomically(context.directory.model) as temporary_path:
        context.generator.save(temporary_path)
        remove_path(context.directory.model)


class SftTrainer:
    early_stop = None

    def __init__(
        self, context: StageContext, stage: SftStage, set_status: Callable[[str], None] = lambda _: None
    ) -> None:
        """`set_status` receives the progress of scanning and encoding the dataset."""
        self._context, self._stage, self._generator = context, stage, context.generator
        self._dataset = open_dataset(context, stage, set_status)
        self._sampler = BatchSampler(
            stage, context.recipe.video, context.seed, self._dataset.sizes, context.generator.needs_image
        )
        [self._policy] = parallelize_policies(
            context.generator, [create_trainable_policy(context, stage)], context.ranks
        )
        self._offloads_activations = should_offload_activations(context)
        if self._offloads_activations:
            logger.info("Offloading checkpointed activations to host memory, because they exceed the GPU's.")
        self._optimizer = context.create_optimizer(self._policy)
        self._timesteps = context.generator.get_timesteps(TIMESTEP_COUNT)
        self._validation_loss: float | None = None
        """The validation loss of the current weights, or None if it has not been computed."""

    def start_stage(self) -> None:
        self._start_loading(0)

    def _start_loading(self, completed_updates: int) -> None:
        sampler, updates = self._sampler, range(completed_updates + 1, self._context.updates + 1)
        if updates:  # tasks name this model by its path, so cached rollouts would outlive its weights
            self._context.ranks.run_on_main_rank(
                lambda: ArtifactStore(self._context.run.artifacts).delete_all_except(())
            )
        self._dataset.encode_conditioning(
            chain([sampler.sample_validation_batch()], map(sampler.sample_training_batch, updates))
        )
        self._batch_loader = self._dataset.load_batches(
            micro_batch for update in updates for micro_batch in self._get_micro_batches(update)
        )

    def _get_micro_batches(self, update: int) -> list[ClipBatch]:
        return self._sampler.split_micro_batches(
            self._sampler.sample_training_batch(update), self._context.ranks
        )

    def _compute_loss(self, micro_batch: ClipBatch, x0: Tensor, conditioning: Conditioning) -> Tensor:
        """Return the contribution of `micro_batch` to the whole batch's mean squared error."""
        generator, device = self._generator, self._generator.device
        timesteps = self._timesteps[torch.as_tensor(micro_batch.timestep_indices, device=device)]
        noise = micro_batch.sample_noise(x0)
        noisy_latents = generator.add_noise(x0, noise, timesteps)
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"),
            save_on_cpu() if self._offloads_activations else nullcontext(),
        ):
            prediction = generator.predict(self._policy, noisy_latents, timesteps, conditioning)
        error = generator.select_generated_frames(prediction - generator.compute_target(x0, noise, timesteps))
        return error.square().mean() * (micro_batch.weight * len(x0) / micro_batch.size)

    def _run_batch(
        self, micro_batches: list[ClipBatch], loader: Iterator[tuple[Tensor, Conditioning]]
    ) -> float:
        """Return the batch's loss over all ranks, and accumulate this rank's gradients if enabled."""
        total = torch.zeros((), device=self._generator.device)
        for micro_batch in micro_batches:
            loss = self._compute_loss(micro_batch, *next(loader))
            if loss.requires_grad:
                loss.backward()
            total += loss.detach()
        return self._context.ranks.all_reduce_sum({"loss": float(total)})["loss"]

    @torch.no_grad()
    def _compute_validation_loss(self) -> float:
        if self._validation_loss is None:
            micro_batches = self._sampler.split_micro_batches(
                self._sampler.sample_validation_batch(), self._context.ranks
            )
            self._validation_loss = self._run_batch(micro_batches, self._dataset.load_batches(micro_batches))
        if not math.isfinite(self._validation_loss):
            raise DynscError("the validation loss is not finite; check the model, or lower the learning rate")
        return self._validation_loss

    def train_step(self, update: int) -> dict[str, Any]:
        row: dict[str, Any] = {
            "clip_seconds": self._sampler.get_clip_seconds(update),
            "epochs": self._sampler.count_epochs(update),
        }
        if update == 1:
            row["initial_validation_loss"] = self._compute_validation_loss()
        loss = self._run_batch(self._get_micro_batches(update), self._batch_loader)
        grad_norm, self._validation_loss = self._optimizer.step(), None
        row |= {"loss": None if grad_norm is None else loss, "grad_norm": grad_norm}
        if update % self._stage.checkpoint_every == 0 or update == self._context.updates:
            row["validation_loss"] = self._compute_validation_loss()
        return row

    def get_due_evaluation(self, update: int) -> None:
        """Validation is part of `train_step`, so there is no separate evaluation."""

    def is_evaluation_scheduled(self, update: int) -> bool:
        return False

    def describe_row(self, row: dict[str, Any]) -> str:
        return "skipped" if row["loss"] is None else f"loss {row['loss']:.4f}"

    def state_dict(self) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
        return {"engine": self._optimizer.state_dict()}, self._get_data_fingerprints()

    def _get_data_fingerprints(self) -> dict[str, str | None]:
        return {"data": self._dataset.fingerprint, "data_content": self._dataset.content_fingerprint}

    def load_checkpoint(self, checkpoint: Checkpoint) -> bool:
        current = self._get_data_fingerprints()
        if current | checkpoint.state != current:
            raise DynscError(
                f"the videos or captions of '{self._stage.data}' have changed since the run in "
                f"{self._context.run.root} was started; restore them or choose another directory"
            )
        self._optimizer.load_state_dict(checkpoint.tensors["engine"], checkpoint.update)
        self._start_loading(checkpoint.update)
        return False

    def finish_stage(self) -> StageSummary:
        loss = self._compute_validation_loss()
        self._batch_loader.close()
        self._optimizer.close()
        self._context.ranks.run_on_main_rank(lambda: save_result(self._context, self._stage, self._policy))
        self._context.ranks.run_on_main_rank(self._dataset.delete_cache)
        return StageSummary(
            kind="sft", clip_seconds=self._stage.clip_seconds, exported=True, validation_loss=loss
        )
