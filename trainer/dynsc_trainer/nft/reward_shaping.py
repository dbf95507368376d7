"""Reward shaping: normalized consistency costs, further terms, and a PI controller on the guards."""

from collections.abc import Hashable, Sequence
from statistics import fmean, pstdev
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from dynsc.config.nft import RewardConfig, SteeringConfig
from dynsc.errors import DynscError
from dynsc.metrics.guards import GUARDS, compute_guard_means, compute_guard_values
from dynsc.results import Score
from dynsc.rewards.consistency import COSTS, compute_guarded_reward

MIN_COST_SCALE = 1e-4
MIN_RELATIVE_STD = 0.1
"""Lower bound of a guard's std over its mean. The controller would otherwise amplify a constant's noise."""
MAX_Z_SCORE = 3.0
"""A video's deviation from a guard's target is clipped to this many standard deviations."""
DEFAULT_REWARD = RewardConfig()

GroupKeys = Sequence[Hashable] | None
"""Each video's prompt. Diversity is measured between videos of different prompts."""


class NoSubjectsError(DynscError):
    """Most videos of the base model have no subjects."""


class ConstraintController(BaseModel):
    """Computes training rewards, with a PI controller that holds each guard at the base model's mean.

    The fields are its whole state. Their aliases are the keys in a checkpoint.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    cost_scales: dict[str, float] = Field(alias="scales")
    """The base model's mean of each cost."""
    targets: dict[str, tuple[float, float]]
    """The base model's mean of each guard, and its standard deviation over videos."""
    constraint_error: dict[str, float] = Field(dict.fromkeys(GUARDS, 0.0), alias="drift")
    """EMA of each guard's relative deviation from its target."""
    integral_error: dict[str, float] = Field(dict.fromkeys(GUARDS, 0.0), alias="backlog")
    reward: RewardConfig = DEFAULT_REWARD
    term_scales: dict[str, float] = Field({}, alias="factors")
    """At weight 1, a further term has the same std on the base model as the consistency reward."""

    @classmethod
    def from_baseline(
        cls, scores: Sequence[Score], prompts: GroupKeys = None, reward: RewardConfig = DEFAULT_REWARD
    ) -> Self:
        """Set the cost scales and the targets from the `scores` of the base model's rollouts."""
        usable_count = sum(score.status != "failed" for score in scores)
        scored = [score for score in scores if score.status == "scored"]
        if len(scored) < usable_count / 2:
            raise NoSubjectsError(
                f"{usable_count - len(scored)} of {usable_count} videos from the base model have no "
                "subjects, so there is no training signal; check the preset and the prompts, "
                "or raise sampler.steps or sampler.guidance"
            )
        scales = {name: max(fmean(score.costs[name] for score in scored), MIN_COST_SCALE) for name in COSTS}
        values = dict(zip(GUARDS, compute_guard_values(scores, prompts).T, strict=True))
        targets = {
            name: (mean, max(float(np.nanstd(values[name])), MIN_RELATIVE_STD * mean))
            for name, mean in compute_guard_means(scores, prompts).items()
            if mean > 0
        }
        controller = cls.model_validate({"cost_scales": scales, "targets": targets, "reward": reward})
        consistency_std = pstdev(sum(controller._compute_parts(score).values()) for score in scored)
        for name, weight in reward.terms.items():
            term_std = pstdev(score.rewards[name] for score in scored)
            ratio = consistency_std / term_std if consistency_std and term_std else 1
            controller.term_scales[name] = weight * ratio
        return controller

    def update_errors(self, scores: Sequence[Score], prompts: GroupKeys, config: SteeringConfig) -> None:
        """Advance the controller by one update, whose rollouts have `scores`."""
        means, errors = compute_guard_means(scores, prompts), self.constraint_error
        for name, (target, _) in self.targets.items():
            if not np.isnan(means[name]):
                errors[name] += (1 - config.memory) * (means[name] / target - 1 - errors[name])
                self.integral_error[name] += config.persistence * self._apply_deadband(name, config)

    def _apply_deadband(self, name: str, config: SteeringConfig) -> float:
        error = self.constraint_error[name]
        return error - float(np.clip(error, -config.tolerance, config.tolerance))

    def get_control_signal(self, name: str, config: SteeringConfig) -> float:
        """Return the requested change of the guard `name`, relative to its target."""
        return -(self._apply_deadband(name, config) + self.integral_error[name])

    def compute_rewards(
        self, scores: Sequence[Score], prompts: GroupKeys, config: SteeringConfig
    ) -> np.ndarray:
        """Return the training rewards, of shape (videos,). Only a video with status `scored` has one."""
        rewards = [
            sum(self._compute_parts(score).values()) if score.status == "scored" else np.nan
            for score in scores
        ]
        return np.array(rewards) + self._compute_constraint_terms(scores, prompts, config).sum(1)

    def compute_mean_parts(
        self, scores: Sequence[Score], prompts: GroupKeys, config: SteeringConfig
    ) -> dict[str, float]:
        """Return the addends of `compute_rewards`, each averaged over the scored videos."""
        constraint_terms = self._compute_constraint_terms(scores, prompts, config)
        rows = [
            self._compute_parts(score)
            | {f"steering_{name}": term for name, term in zip(GUARDS, terms, strict=True)}
            for score, terms in zip(scores, constraint_terms, strict=True)
            if score.status == "scored"
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: fmean(row.get(name, 0.0) for row in rows) for name in names}

    def _compute_constraint_terms(
        self, scores: Sequence[Score], prompts: GroupKeys, config: SteeringConfig
    ) -> np.ndarray:
        """Shape (videos, guards). A guard whose mean is above its target is penalized, and below rewarded."""
        targets, stds = np.array([self.targets.get(name, (np.nan, np.nan)) for name in GUARDS]).T
        signals = [self.get_control_signal(name, config) for name in GUARDS] * targets
        # A guard with a high variance responds quickly, and would oscillate at a low-variance guard's gain.
        weights = config.strength * np.nan_to_num(signals / stds)
        z_scores = np.nan_to_num((compute_guard_values(scores, prompts) - targets) / stds)
        return z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE) * weights

    def _compute_parts(self, score: Score) -> dict[str, float]:
        """The part `clipping` is the correction from the guarded reward's lower bound."""
        compression = self.reward.log_compression
        divisor = len(self.reward.costs) * np.log1p(compression)
        parts: dict[str, float] = {
            f"cost_{name}": -np.log1p(compression * score.costs[name] / self.cost_scales[name]) / divisor
            for name in self.reward.costs
        }
        parts |= {name: value for name, value in score.terms.items() if name != "paper"}
        parts["clipping"] = compute_guarded_reward(parts) - sum(parts.values())
        return parts | {
            f"term_{name}": scale * score.rewards[name] for name, scale in self.term_scales.items()
        }
