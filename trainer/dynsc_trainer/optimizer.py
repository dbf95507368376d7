"""The optimizer step of every kind of stage: AdamW on one rank, and DeepSpeed ZeRO or FSDP2 on several."""

import math
import os
from argparse import Namespace
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.lr_scheduler import LambdaLR

from dynsc.config.stage import OptimizerConfig
from dynsc.errors import DynscError

MAX_CONSECUTIVE_SKIPS = 3
MOMENT_NAMES = ("exp_avg", "exp_avg_sq")


def compute_learning_rate_factor(update: int, update_count: int, config: OptimizerConfig) -> float:
    """Return the multiplier of the peak learning rate at `update`, counted from 1 to `update_count`."""
    warmup = update / max(config.warmup, 1)
    cooldown = (update_count - update + 1) / max(config.cooldown * update_count, 1)
    decay = math.sqrt(min((config.decay_after or update) / update, 1))
    return decay * min(1.0, warmup, cooldown)


class OptimizerWrapper:
    """AdamW with gradient clipping, a learning-rate schedule, and skipping of non-finite gradients.

    With several ranks it steps on the sum of their gradients, and each method is a collective call.
    """

    def __init__(self, model: nn.Module, config: OptimizerConfig, update_count: int) -> None:
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._config, self._update_count = config, update_count
        self._optimizer = self._create_adamw(self._parameters.values())
        self._scheduler = self._create_scheduler(completed_updates=0)
        self._skip_count = 0

    def _create_adamw(self, parameters: Iterable[Tensor]) -> torch.optim.AdamW:
        config = self._config
        return torch.optim.AdamW(
            [{"params": list(parameters), "initial_lr": config.learning_rate}],
            betas=(config.momentum, 0.999),
            weight_decay=config.weight_decay,
            fused=True,
        )

    def _create_scheduler(self, completed_updates: int) -> LambdaLR:
        """The schedule is not checkpointed, because a resumed run may change its configuration."""
        update_count, config = self._update_count, self._config
        return LambdaLR(
            self._optimizer,
            lambda step: compute_learning_rate_factor(step + 1, update_count, config),
            last_epoch=completed_updates - 1,
        )

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step."""
        return float(self._optimizer.param_groups[0]["lr"])

    def step(self) -> float | None:
        """Apply and clear the gradients. Return their norm, or None if it was not finite."""
        grad_norm = self._apply_gradients()
        self._scheduler.step()
        for parameter in self._parameters.values():
            parameter.grad = None
        self._skip_count = 0 if math.isfinite(grad_norm) else self._skip_count + 1
        if self._skip_count >= MAX_CONSECUTIVE_SKIPS:
            raise DynscError(
                f"gradients were not finite in {MAX_CONSECUTIVE_SKIPS} consecutive updates; "
                "lower optimizer.learning_rate"
            )
        return None if self._skip_count else grad_norm

    def _clip_gradients(self) -> Tensor:
        return nn.utils.clip_grad_norm_(self._parameters.values(), self._config.max_grad_norm)

    def _apply_gradients(self) -> float:
        grad_norm = self._clip_gradients()
        if grad_norm.isfinite():
            self._optimizer.step()
        return float(grad_norm)

    def close(self) -> None:
        """Free the optimizer state after the stage's last update."""
        self._optimizer.state.clear()

    def state_dict(self) -> dict[str, Tensor]:
        """Return each trainable parameter as `weight/NAME`, and its AdamW state as `KIND/NAME`.

        The layout is independent of the world size. Only the main rank is guaranteed to hold the values.
        """
        return {
            f"{kind}/{name}": value
            for (name, parameter), state in zip(self._parameters.items(), self._get_states(), strict=True)
            for kind, value in {"weight": parameter.detach(), **state}.items()
        }

    def _get_states(self) -> list[dict[str, Tensor]]:
        return [self._optimizer.state.get(parameter, {}) for parameter in self._parameters.values()]

    def load_state_dict(self, tensors: dict[str, Tensor], completed_updates: int) -> None:
        """Restore the output of `state_dict`, and continue the schedule after `completed_updates`."""
        stored_shapes = {name: value.shape for name, value in tensors.items() if name.startswith("weight/")}
        if stored_shapes != {f"weight/{name}": value.shape for name, value in self._parameters.items()}:
            raise DynscError(
                "the checkpoint was trained with another lora.rank or lora.targets; restore them"
            )
        for name, parameter in self._parameters.items():
            parameter.detach().copy_(self._copy_to_layout(tensors[f"weight/{name}"], parameter))
        kinds = ("step", *MOMENT_NAMES)
        self._load_states(
            [
                {kind: tensors[f"{kind}/{name}"] for kind in kinds if f"step/{name}" in tensors}
                for name in self._parameters
            ]
        )
        self._scheduler = self._create_scheduler(completed_updates)

    def _load_states(self, states: list[dict[str, Tensor]]) -> None:
        for parameter, state in zip(self._parameters.values(), states, strict=True):
            self._optimizer.state[parameter] = {
                kind: self._copy_to_layout(value, parameter)
                if kind in MOMENT_NAMES
                else value.to(parameter.device, copy=True)
                for kind, value in state.items()
            }

    def _copy_to_layout(self, value: Tensor, parameter: Tensor) -> Tensor:
        """Return a copy of the whole tensor `value` in the layout of `parameter`."""
        return value.to(parameter.device, copy=True)


class FsdpOptimizerWrapper(OptimizerWrapper):
    """For a model whose trained weights FSDP2 has sharded. The backward pass has summed their gradients."""

    def __init__(
        self, model: nn.Module, config: OptimizerConfig, update_count: int, unsharded_model: nn.Module
    ) -> None:
        """`close` copies the trained weights to the main rank's `unsharded_model`."""
        super().__init__(model, config, update_count)
        self._unsharded_model = unsharded_model

    def _clip_gradients(self) -> Tensor:
        return _gather_tensor(super()._clip_gradients())

    def state_dict(self) -> dict[str, Tensor]:
        return {name: _gather_to_main_rank(value) for name, value in super().state_dict().items()}

    def _copy_to_layout(self, value: Tensor, parameter: Any) -> Tensor:
        whole = super()._copy_to_layout(value, parameter)
        return distribute_tensor(
            whole, parameter.device_mesh, parameter.placements, src_data_rank=None
        ).clone()

    def close(self) -> None:
        super().close()
        for name, parameter in self._parameters.items():
            if not (weight := _gather_to_main_rank(parameter.detach())).is_meta:
                self._unsharded_model.get_parameter(name).detach().copy_(weight)


def _gather_tensor(value: Tensor) -> Tensor:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _gather_to_main_rank(value: Tensor) -> Tensor:
    """Return the whole tensor: in host memory on the main rank, and on the meta device elsewhere."""
    return _gather_tensor(value).to("meta" if distributed.get_rank() else "cpu")


def import_deepspeed(device: torch.device) -> Any:
    """Import the optional `deepspeed` package, which selects its accelerator at import time."""
    os.environ["DS_ACCELERATOR"] = device.type
    try:
        deepspeed = import_module("deepspeed")
    except ImportError as error:
        raise DynscError(
            "training on several ranks needs the deepspeed extra: pip install '.[deepspeed]'"
        ) from error
    # Otherwise it spends a minute compiling a shared-memory kernel that only inference uses.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


class ZeroOptimizerWrapper(OptimizerWrapper):
    """DeepSpeed receives proxies that share the trainable parameters' storage, and never the model.

    So it casts no weights, ranks may have uneven or empty shards, and gradients are reduced once per update.
    """

    def __init__(self, model: nn.Module, config: OptimizerConfig, update_count: int, zero_stage: int) -> None:
        super().__init__(model, config, update_count)
        self._proxy_parameters = proxies = nn.ParameterList(
            nn.Parameter(parameter.detach()) for parameter in self._parameters.values()
        )
        self._optimizer = self._create_adamw(proxies)
        self._scheduler = self._create_scheduler(completed_updates=0)
        self._deepspeed = import_deepspeed(proxies[0].device)
        engine_config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": config.max_grad_norm,
            "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": 2**24},
            "log_level": "error",
        }
        self._engine, *_ = self._deepspeed.initialize(
            Namespace(device_rank=proxies[0].device.index or 0),
            proxies,
            self._optimizer,
            config=engine_config,
        )
        self._rebind_parameters()

    def _rebind_parameters(self) -> None:
        for parameter, proxy in zip(self._parameters.values(), self._proxy_parameters, strict=True):
            parameter.data = proxy.data

    def _apply_gradients(self) -> float:
        pairs = zip(self._parameters.values(), self._proxy_parameters, strict=True)
        # The gradient of this sum is the locally accumulated one. DeepSpeed averages over the ranks.
        products = [(proxy * (0 if each.grad is None else each.grad)).sum() for each, proxy in pairs]
        self._engine.backward(distributed.get_world_size() * torch.stack(products).sum())
        self._engine.step()
        self._rebind_parameters()
        return float(self._engine.get_global_grad_norm())

    def close(self) -> None:
        self._engine.destroy()  # its hooks would keep the weights alive
        super().close()

    def _get_states(self) -> list[dict[str, Tensor]]:
        flat_state = next(iter(self._optimizer.state.values()), None)
        if not flat_state:
            return [{} for _ in self._proxy_parameters]
        device = "meta" if distributed.get_rank() else "cpu"
        gather_state = self._deepspeed.utils.safe_get_full_optimizer_state
        return [
            {"step": flat_state["step"].clone()}
            | {kind: gather_state(proxy, kind).to(device) for kind in MOMENT_NAMES}
            for proxy in self._proxy_parameters
        ]

    def _load_states(self, states: list[dict[str, Tensor]]) -> None:
        utils = self._deepspeed.utils
        for proxy in self._proxy_parameters:
            utils.safe_set_full_fp32_param(proxy, proxy.detach())
        if not any(states):
            return
        self._optimizer.param_groups[0]["lr"] = 0.0
        self._apply_gradients()  # DeepSpeed allocates its state in the first step, which here is a no-op
        for proxy, state in zip(self._proxy_parameters, states, strict=True):
            for kind in MOMENT_NAMES:
                utils.safe_set_full_optimizer_state(proxy, state[kind].to(proxy.device), kind)
        for flat_state in self._optimizer.state.values():
            flat_state["step"].copy_(states[0]["step"])
