"""One DiffusionNFT update: rollouts, advantages, an optimizer step, and the EMA policies."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dynsc.config.nft import NftStage
from dynsc.exchange.messages import Rollout
from dynsc.generators.chunks import select_chunk
from dynsc.generators.lora.adapters import get_adapter_weights
from dynsc.generators.protocol import stack_conditioning
from dynsc.prompts import Prompt
from dynsc.utils.hashing import derive_seed
from dynsc_trainer.context import StageContext
from dynsc_trainer.nft.advantages import compute_advantages, select_trained_chunks
from dynsc_trainer.nft.local_advantages import LatentGrid
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies, compute_old_policy_decay
from dynsc_trainer.nft.previews import save_group_preview
from dynsc_trainer.nft.prompts import PromptSampler, PromptSets
from dynsc_trainer.nft.reward_shaping import ConstraintController
from dynsc_trainer.nft.rollouts import RolloutCollector, compute_mean, get_scores, summarize_scores
from dynsc_trainer.parallelism import parallelize_policies
from dynsc_trainer.worker_pool import PendingTasks, WorkerPool


class NftTrainer:
    controller: ConstraintController
    """Must be set, from a baseline or a checkpoint, before the first update."""

    def __init__(
        self, context: StageContext, stage: NftStage, prompts: PromptSets, workers: WorkerPool
    ) -> None:
        self._context, self._stage, self._workers = context, stage, workers
        initial, shape = context.initial_policy, context.recipe.video.get_clip_shape(stage.clip_seconds)
        self.prompt_sampler = PromptSampler(context.recipe, stage, prompts)
        self.collector = RolloutCollector(
            workers, initial.model, shape, stage, self.prompt_sampler.list_used_prompts()
        )
        geometry = context.generator.architecture.geometry
        self._grid = LatentGrid.from_geometry(
            geometry, self.collector.chunk_shape, self.collector.chunk_count
        )
        initial_weights = context.read_adapter(initial.adapter, stage.lora)
        reference_weights = context.read_adapter(initial.reference, stage.lora)
        self.policies = Policies(
            context.generator.transformer,
            stage.lora,
            context.adapter_seed,
            stage.gradient_checkpointing,
            initial_weights=initial_weights,
            reference_weights=reference_weights,
            lag=stage.lag,
        )
        policies = self.policies
        *_, policies.reference_policy = parallelize_policies(
            context.generator,
            [policies.current_policy, policies.behavior_policy, policies.reference_policy],
            context.ranks,
        )
        self.optimizer = context.create_optimizer(self.policies.current_policy)
        self.reference_adapter = (
            workers.publish_adapter(reference_weights, stage.lora) if reference_weights else None
        )
        self._prefetched: PendingTasks | None = None

    def train_step(self, update: int) -> dict[str, Any]:
        """Run `update`, counted from 1, and return its log row."""
        start_time = time.monotonic()
        prompts, rollouts = self._collect_rollouts(update)
        rewards = self._compute_rewards(prompts, rollouts)
        groups = self._compute_advantages(update, prompts, rollouts, rewards)
        self._save_preview(update, prompts, rollouts, rewards)
        self._delete_used_artifacts()
        self._prefetch_rollouts(update + 1)

        rollout_end_time = time.monotonic()
        optimizer_metrics = self._optimize_policy(groups)
        self._update_ema(update)

        timing = {
            "rollouts": round(rollout_end_time - start_time, 3),
            "training": round(time.monotonic() - rollout_end_time, 3),
            "evaluation": 0.0,
        }
        return self._summarize_rollouts(prompts, rollouts, groups) | optimizer_metrics | {"timing": timing}

    def _submit_rollouts(self, update: int, policy: nn.Module) -> PendingTasks:
        adapter = self._workers.publish_adapter(get_adapter_weights(policy), self._stage.lora)
        requests = self.prompt_sampler.get_training_requests(update)
        video_count = self._stage.group_size if self._is_preview_due(update) else 0
        return self.collector.submit_rollouts(requests, adapter, "train", video_count=video_count)

    def _is_preview_due(self, update: int) -> bool:
        interval = self._stage.preview_every
        return interval > 0 and (update == 1 or update % interval == 0)

    def _save_preview(
        self, update: int, prompts: Sequence[Prompt], rollouts: Sequence[Rollout], rewards: np.ndarray
    ) -> None:
        """The preview is of the update's first group."""
        if not self._is_preview_due(update):
            return
        context, size = self._context, self._stage.group_size
        arguments = self._workers.artifacts, update, prompts[0], rollouts[:size], rewards[:size]
        context.ranks.run_on_main_rank(lambda: save_group_preview(context.directory, *arguments))

    def _collect_rollouts(self, update: int) -> tuple[list[Prompt], list[Rollout]]:
        pending = self._prefetched or self._submit_rollouts(update, self.policies.behavior_policy)
        self._prefetched = None
        prompts = [request.prompt for request in self.prompt_sampler.get_training_requests(update)]
        return prompts, self.collector.collect_rollouts(pending)

    def _prefetch_rollouts(self, update: int) -> None:
        """With a policy lag, the workers sample `update` while the previous one trains."""
        if self._stage.lag and update <= self._context.updates:
            self._prefetched = self._submit_rollouts(update, self.policies.old_policy)

    def _compute_rewards(self, prompts: Sequence[Prompt], rollouts: Sequence[Rollout]) -> np.ndarray:
        """Advance the constraint controller, and return the shaped rewards, of shape (rollouts,)."""
        scores = get_scores(rollouts)
        self.controller.update_errors(scores, prompts, self._stage.steering)
        return self.controller.compute_rewards(scores, prompts, self._stage.steering)

    def _compute_advantages(
        self, update: int, prompts: Sequence[Prompt], rollouts: Sequence[Rollout], rewards: np.ndarray
    ) -> list[RolloutGroup]:
        stage, scores, load_tensors = self._stage, get_scores(rollouts), self._workers.artifacts.load_tensors
        subject_signal = self.controller.get_control_signal("subjects", stage.steering)
        groups: list[RolloutGroup] = []
        for index, group in compute_advantages(scores, rewards, subject_signal, self._grid, stage).items():
            offset = index * stage.group_size
            members = [load_tensors(str(rollouts[offset + each].latents)) for each in group.member_indices]
            seed = derive_seed(self._context.seed, "noise", update, index)
            groups += self._create_chunk_groups(prompts[offset], members, group.advantages, seed)
        return groups

    def _create_chunk_groups(
        self, prompt: Prompt, members: Sequence[dict[str, Tensor]], advantages: Tensor, seed: int
    ) -> Iterator[RolloutGroup]:
        """Yield one group per trained chunk. After chunk 0, each member has its own image conditioning."""
        conditioning, negative = self.collector.load_conditioning(prompt)
        chunks = select_trained_chunks(
            advantages, self.collector.chunk_count, self._stage.objective.chunks, seed
        )
        for index, chunk_advantages in chunks.items():
            latents, histories = zip(*(select_chunk(tensors, index) for tensors in members), strict=True)
            history = stack_conditioning(histories)
            chunk_seed = derive_seed(seed, "chunk", index) if index else seed
            yield RolloutGroup(
                conditioning | history, negative | history, torch.stack(latents), chunk_advantages, chunk_seed
            )

    def _delete_used_artifacts(self) -> None:
        reference = {self.reference_adapter.adapter} if self.reference_adapter else set()
        self._workers.delete_artifacts(keep=self.collector.conditioning_artifacts | reference)

    def _optimize_policy(self, groups: Sequence[RolloutGroup]) -> dict[str, Any]:
        """The losses of a skipped step are not finite, so they are logged as None."""
        context = self._context
        losses = accumulate_gradients(context.generator, self.policies, groups, self._stage, context.ranks)
        grad_norm = self.optimizer.step()
        return {"grad_norm": grad_norm} | (dict.fromkeys(losses) if grad_norm is None else losses)

    def _update_ema(self, update: int) -> None:
        self.policies.update_old_policy(compute_old_policy_decay(update, self._stage.objective))
        self.policies.update_ema_policy(min(self._stage.evaluation.average, 1 - 1 / update))

    def _summarize_rollouts(
        self, prompts: Sequence[Prompt], rollouts: Sequence[Rollout], groups: Sequence[RolloutGroup]
    ) -> dict[str, Any]:
        scores = get_scores(rollouts)
        reward_parts = self.controller.compute_mean_parts(scores, prompts, self._stage.steering)
        return summarize_scores(scores, self._stage.reward.terms) | {
            "tied_groups": compute_mean(bool(group.advantages.abs().max() < 1e-6) for group in groups),
            "training_reward": sum(reward_parts.values()) if reward_parts else None,
            "reward_parts": reward_parts,
            "drift": dict(self.controller.constraint_error),
        }

    def close(self) -> None:
        """Free the optimizer state. Wait for prefetched rollouts, which still need their artifacts."""
        self.optimizer.close()
        if self._prefetched:
            self.collector.collect_rollouts(self._prefetched)
