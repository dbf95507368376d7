"""DiffusionNFT's policies: LoRA adapters that share one frozen base."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from dynsc.config.model import AdapterConfig
from dynsc.config.nft import ObjectiveConfig
from dynsc.generators.kernels.acceleration import enable_checkpointing
from dynsc.generators.lora.adapters import create_lora_policy, get_adapter_weights, load_adapter


def compute_old_policy_decay(update: int, config: ObjectiveConfig) -> float:
    """Return the old policy's EMA decay after `update`, counted from 1."""
    return min(config.old_decay_rate * update, config.old_decay_max)


class Policies:
    def __init__(
        self,
        base: nn.Module,
        lora: AdapterConfig,
        seed: int,
        gradient_checkpointing: bool,
        *,
        initial_weights: Mapping[str, Tensor] | None = None,
        reference_weights: Mapping[str, Tensor] | None = None,
        lag: int = 0,
    ) -> None:
        """Create the policies.

        Args:
            seed: Initializes a new adapter, if there are no `initial_weights`.
            reference_weights: The reference policy's adapter. Without one it is `base`.
            lag: At 1, the behavior policy is the old policy of the previous update.
        """
        create_policy = partial(create_lora_policy, base, lora, seed)

        def create_frozen_policy(weights: Mapping[str, Tensor] | None) -> nn.Module:
            return create_policy(weights).requires_grad_(False)

        self.reference_policy = create_frozen_policy(reference_weights) if reference_weights else base
        self.old_policy = create_frozen_policy(initial_weights)
        self.behavior_policy = create_frozen_policy(initial_weights) if lag else self.old_policy
        """The policy that sampled the rollouts of the current update."""
        self.ema_policy = create_frozen_policy(initial_weights)
        """The policy that is evaluated and exported."""
        self.current_policy = create_policy(initial_weights)
        if gradient_checkpointing:
            enable_checkpointing(self.current_policy)

    @property
    def is_on_policy(self) -> bool:
        """Whether the current policy equals the behavior policy, so that one forward serves both."""
        current = get_adapter_weights(self.current_policy)
        behavior = get_adapter_weights(self.behavior_policy)
        return all(torch.equal(weight, current[name]) for name, weight in behavior.items())

    def update_old_policy(self, decay: float) -> None:
        if self.behavior_policy is not self.old_policy:
            load_adapter(self.behavior_policy, get_adapter_weights(self.old_policy))
        self._update_ema(self.old_policy, decay)

    def update_ema_policy(self, decay: float) -> None:
        self._update_ema(self.ema_policy, decay)

    @torch.no_grad()
    def _update_ema(self, policy: nn.Module, decay: float) -> None:
        current = get_adapter_weights(self.current_policy)
        for name, weight in get_adapter_weights(policy).items():
            weight.lerp_(current[name], 1 - decay)
