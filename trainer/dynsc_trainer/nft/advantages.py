"""Group-relative advantages, and the selection of the rollouts that enter the loss."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dynsc.config.nft import NftStage, ObjectiveConfig
from dynsc.results import Score
from dynsc_trainer.nft.local_advantages import LatentGrid, compute_local_advantages

DEFAULT_OBJECTIVE = ObjectiveConfig()


class GroupAdvantages(NamedTuple):
    member_indices: np.ndarray
    """The trained rollouts' indices within the group, in ascending order."""
    advantages: Tensor
    """Per video (members,), or per latent cell (members, 1, frames, height, width). Their mean is 0."""


def compute_advantages(
    scores: Sequence[Score], rewards: np.ndarray, subject_signal: float, grid: LatentGrid, stage: NftStage
) -> dict[int, GroupAdvantages]:
    """Compute the advantages of an update's rollouts.

    Args:
        scores: Of all rollouts, group after group.
        rewards: Their shaped rewards, (groups * group_size,). Only those of scored videos are read.
        subject_signal: The constraint controller's control signal for the `subjects` guard.
        grid: The latent cells, for `objective.local_credit`.

    Returns:
        By group index, for each group with at least two usable rollouts.
    """
    group_size, objective = stage.group_size, stage.objective
    statuses = np.array([score.status for score in scores]).reshape(-1, group_size)
    local_advantages: Sequence[Tensor | None] = [None] * len(statuses)
    if objective.local_credit:
        steering = stage.steering
        presence_weight = objective.presence_bias + steering.local_gain * steering.strength * subject_signal
        local_advantages = compute_local_advantages(scores, grid, presence_weight, objective).split(
            group_size
        )
    groups = (
        compute_group_advantages(
            group_rewards,
            objective,
            failed_mask=status == "failed",
            no_subject_mask=status == "no_subjects",
            local_advantages=local,
        )
        for group_rewards, status, local in zip(
            rewards.reshape(-1, group_size), statuses, local_advantages, strict=True
        )
    )
    return {index: group for index, group in enumerate(groups) if len(group.member_indices) > 1}


def standardize_rewards(rewards: Tensor) -> Tensor:
    """Return the z-scores of one group's rewards, of shape (group,)."""
    return (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)


def compute_group_advantages(
    rewards: np.ndarray,
    objective: ObjectiveConfig = DEFAULT_OBJECTIVE,
    *,
    failed_mask: np.ndarray | None = None,
    no_subject_mask: np.ndarray | None = None,
    local_advantages: Tensor | None = None,
) -> GroupAdvantages:
    """Compute one group's advantages, and keep only `objective.extremes` of each sign if that is set.

    Args:
        rewards: Shape (group,).
        failed_mask: Rollouts that could not be scored. They are excluded.
        no_subject_mask: Rollouts without subjects. They rank last, and are left out of the standardization,
            which would otherwise compress the others' ranking.
        local_advantages: Shape (group, frames, height, width), mixed in by `objective.local_credit`. With
            these, the extremes are the rollouts whose advantages have the largest norm.
    """
    members = np.arange(len(rewards)) if failed_mask is None else np.flatnonzero(~failed_mask)
    is_scored = torch.from_numpy(
        np.ones(len(members), bool) if no_subject_mask is None else ~no_subject_mask[members]
    )
    member_rewards = torch.from_numpy(rewards[members])
    advantages = torch.zeros_like(member_rewards)
    if is_scored.any():
        advantages[is_scored] = standardize_rewards(member_rewards[is_scored])
        advantages[~is_scored] = min(-objective.no_subject_penalty, float(advantages.min()) - 1)

    if local_advantages is not None:
        local = local_advantages[torch.from_numpy(members), None]
        centered = (advantages - advantages.mean()).float().view(-1, 1, 1, 1, 1)
        advantages = torch.lerp(centered, local - local.mean(0), objective.local_credit)
    if objective.extremes and len(members) > 2 * objective.extremes:
        selected = _select_extremes(advantages, objective.extremes)
        members, advantages = members[selected.numpy()], advantages[selected]
    return GroupAdvantages(members, (advantages - advantages.mean(0)).float())


def _select_extremes(advantages: Tensor, count: int) -> Tensor:
    if advantages.ndim > 1:
        return advantages.flatten(1).norm(dim=1).topk(2 * count).indices.sort().values
    order = advantages.argsort(stable=True)
    return torch.cat([order[:count], order[-count:]]).sort().values


def select_trained_chunks(
    advantages: Tensor, chunk_count: int, trained_count: int, seed: int
) -> dict[int, Tensor]:
    """Return the advantages of `trained_count` chunks of a group, by chunk index in ascending order.

    With per-cell `advantages` these are the chunks with the largest norm, and otherwise a draw from `seed`.
    """
    trained_count = min(trained_count, chunk_count)
    if advantages.ndim == 1:
        return dict.fromkeys(
            sorted(random.Random(seed).sample(range(chunk_count), trained_count)), advantages
        )
    chunks = advantages.chunk(chunk_count, dim=2)
    indices = torch.stack([chunk.norm() for chunk in chunks]).topk(trained_count).indices
    return {index: chunks[index] for index in sorted(indices.tolist())}
