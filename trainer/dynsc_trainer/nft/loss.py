"""The DiffusionNFT loss, and its gradient over an update's groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from dynsc.config.nft import NftStage, ObjectiveConfig
from dynsc.generators.protocol import Conditioning, Generator, apply_guidance
from dynsc_trainer.distributed import SINGLE_PROCESS, RankGroup
from dynsc_trainer.nft.policies import Policies

LOSS_PART_NAMES = ("positive", "negative", "reference", "drift_limit")


@dataclass(frozen=True)
class LossInputs:
    """The three predictions and `x0` have the shape (batch, channels, frames, height, width)."""

    current_prediction: Tensor
    old_prediction: Tensor
    reference_prediction: Tensor
    x0: Tensor
    predict_x0: Callable[[Tensor], Tensor]
    """Converts a prediction to its estimate of `x0`."""
    advantages: Tensor
    """Per video (batch,), or per latent cell (batch, 1, frames, height, width)."""


@dataclass(frozen=True)
class LossOutputs:
    parts: Tensor
    """Each of `LOSS_PART_NAMES` for each sample: (4, batch)."""

    @property
    def loss(self) -> Tensor:
        """Per sample: (batch,)."""
        return self.parts.sum(0)


def compute_optimality_probability(advantages: Tensor, advantage_clip: float) -> Tensor:
    """Map advantages of any shape to probabilities in [0, 1] that the sample is a positive one."""
    return 0.5 + advantages.clamp(-advantage_clip, advantage_clip) / (2 * advantage_clip)


def compute_nft_loss(inputs: LossInputs, config: ObjectiveConfig) -> LossOutputs:
    """Compute the implicit positive and negative policies' x0 losses, and the reference penalties.

    Only the penalties constrain a prediction where the reward does not depend on it, and there it diverges
    until the samples degrade. The penalty above `drift_limit` prevents that and leaves small changes free.
    """
    current, old, x0, advantages = (
        inputs.current_prediction,
        inputs.old_prediction,
        inputs.x0,
        inputs.advantages,
    )
    beta, limit = config.mix, config.drift_limit
    optimality = compute_optimality_probability(advantages, config.advantage_clip)
    optimality = optimality.view(*advantages.shape, *[1] * (x0.ndim - advantages.ndim))
    positive = optimality * _normalize_squared_error(inputs.predict_x0(old + beta * (current - old)) - x0)
    negative = (1 - optimality) * _normalize_squared_error(
        inputs.predict_x0(old - beta * (current - old)) - x0
    )
    divergence = (current - inputs.reference_prediction).square().flatten(1).mean(1)
    parts = [config.advantage_clip / beta * each.flatten(1).mean(1) for each in (positive, negative)]
    parts.append(config.reference_weight * divergence)
    if limit is None:
        parts.append(torch.zeros_like(divergence))
    else:
        parts.append(config.divergence_penalty_weight * (divergence - limit).relu().square() / limit)
    return LossOutputs(torch.stack(parts))


def _normalize_squared_error(error: Tensor) -> Tensor:
    """DiffusionNFT's adaptive weighting: divide by each sample's detached mean absolute error."""
    scale = error.detach().abs().mean(tuple(range(1, error.ndim)), keepdim=True)
    return error.square() / scale.clamp(min=1e-5)


@dataclass(frozen=True)
class RolloutGroup:
    """The trained rollouts of one prompt."""

    conditioning: Conditioning
    negative_conditioning: Conditioning
    """In both, a tensor's batch size is 1 if the group shares it, and otherwise the group's size."""
    latents: Tensor
    """Each rollout's x0: (group, channels, frames, height, width)."""
    advantages: Tensor
    """Per video (group,), or per latent cell (group, 1, frames, height, width)."""
    seed: int
    """Of the group's noise and timesteps."""


def accumulate_gradients(
    generator: Generator,
    policies: Policies,
    groups: Sequence[RolloutGroup],
    stage: NftStage,
    ranks: RankGroup = SINGLE_PROCESS,
) -> dict[str, Any]:
    """Backpropagate this rank's shard of the mean loss over all rollouts and trained timesteps.

    A group shares its noise and timesteps. Its advantages sum to zero, so most of the noise's contribution
    to the gradient cancels.

    Returns:
        The log entries `loss` and `loss_parts`, and `reference_drift` if the reference policy ran.
    """
    device, config, timestep_count = generator.device, stage.objective, stage.objective.timesteps
    latent_shape = tuple(groups[0].latents.shape[1:]) if groups else None
    schedule = generator.get_timesteps(stage.sampler.steps, stage.sampler.shift, latent_shape)
    schedule = schedule[config.skip_noisiest :]
    sample_count = timestep_count * sum(len(group.latents) for group in groups)
    is_on_policy = policies.is_on_policy
    micro_batches = [
        (group_index, indices)
        for group_index, group in enumerate(groups)
        for indices in torch.cartesian_prod(
            torch.arange(timestep_count), torch.arange(len(group.latents))
        ).split(stage.micro_batch)
    ]

    @lru_cache(maxsize=1)
    def sample_group_noise(group_index: int) -> tuple[Tensor, Tensor]:
        group = groups[group_index]
        rng = torch.Generator().manual_seed(group.seed)
        timesteps = schedule[torch.randperm(len(schedule), generator=rng)[:timestep_count]]
        return timesteps, torch.randn(timestep_count, *group.latents.shape[1:], generator=rng)

    totals = torch.zeros(len(LOSS_PART_NAMES) + 1, device=device)
    for (group_index, indices), weight in ranks.shard_micro_batches(micro_batches):
        group, (timesteps, noise) = groups[group_index], sample_group_noise(group_index)
        timestep_indices, member_indices = indices.T
        x0, t = group.latents[member_indices].to(device), timesteps[timestep_indices]
        x_t = generator.add_noise(x0, noise[timestep_indices].to(device), t)
        predict = partial(_predict_guided, generator, x_t, t, group, member_indices, stage.sampler.guidance)
        with torch.no_grad():
            old = None if is_on_policy else predict(policies.behavior_policy)
            reference = predict(policies.reference_policy) if config.needs_reference else None
        current = predict(policies.current_policy)
        old, reference = (current.detach() if each is None else each for each in (old, reference))
        advantages = group.advantages[member_indices].to(device)
        inputs = LossInputs(
            current_prediction=current,
            old_prediction=old,
            reference_prediction=reference,
            x0=generator.select_generated_frames(x0),
            predict_x0=partial(generator.predict_x0, generator.select_generated_frames(x_t), t),
            advantages=generator.select_generated_frames(advantages) if advantages.ndim > 1 else advantages,
        )
        parts = compute_nft_loss(inputs, config).parts
        (weight * parts.sum() / sample_count).backward()
        divergence = (current.detach() - reference).square().mean() * len(indices)
        totals += weight * torch.cat([parts.detach().sum(1), divergence[None]]) / sample_count
    means = ranks.all_reduce_sum(dict(zip((*LOSS_PART_NAMES, "divergence"), totals.tolist(), strict=True)))
    mean_divergence = means.pop("divergence")
    metrics = {"loss": sum(means.values()), "loss_parts": means}
    return metrics | ({"reference_drift": mean_divergence} if config.needs_reference else {})


def _predict_guided(
    generator: Generator,
    x_t: Tensor,
    t: Tensor,
    group: RolloutGroup,
    member_indices: Tensor,
    guidance: float,
    policy: nn.Module,
) -> Tensor:
    """Return the prediction that the sampler follows, on the generated frames only."""

    def select_rows(conditioning: Conditioning) -> Conditioning:
        return {key: value[member_indices.clamp(max=len(value) - 1)] for key, value in conditioning.items()}

    prediction = generator.predict(policy, x_t, t, select_rows(group.conditioning))
    if guidance > 1:
        negative = generator.predict(policy, x_t, t, select_rows(group.negative_conditioning))
        prediction = apply_guidance(prediction, negative, guidance)
    return generator.select_generated_frames(prediction)
