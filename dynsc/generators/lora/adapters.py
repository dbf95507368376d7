"""LoRA policies that share one frozen base model.

Each policy is its own module tree over the same weight tensors. No adapter is switched or merged in
place, so one policy never affects another.
"""

import copy
import json
import re
from collections.abc import Container, Mapping
from itertools import chain
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import save
from torch import Tensor, nn

from dynsc.config.model import AdapterConfig
from dynsc.errors import DynscError
from dynsc.generators.lora.arithmetic import add_lora, require_matching_shapes
from dynsc.generators.lora.files import Factors, Lora, read_lora
from dynsc.generators.lora.layer import LoraLinear
from dynsc.generators.lora.metadata import EXPERT_NAMES, AdapterMetadata
from dynsc.utils.files import write_atomically

ADAPTER_FORMAT = 1


def create_lora_policy(
    base: nn.Module, lora: AdapterConfig, seed: int = 0, weights: Mapping[str, Tensor] | None = None
) -> nn.Module:
    """Return a policy over the weights of `base`, of which only the float32 adapter is trainable.

    Args:
        seed: Initializes the A matrices. The B matrices are zero, so a new policy equals `base`.
        weights: Replace that initialization. Named as by `get_adapter_weights`.
    """
    _find_target_layers(base, lora)
    config = LoraConfig(**_get_peft_settings(lora))
    config._register_custom_module({nn.Linear: LoraLinear})
    policy = inject_adapter_in_model(config, copy_modules(base))
    rng = torch.Generator().manual_seed(seed)
    for name, weight in get_adapter_weights(policy).items():
        initial_value = (
            torch.randn(weight.shape, generator=rng) / lora.rank
            if "lora_A" in name
            else torch.zeros(weight.shape)
        )
        weight.data = initial_value.to(weight.device)
    if weights:
        load_adapter(policy, weights)
    return policy


def get_adapter_weights(policy: nn.Module) -> dict[str, Tensor]:
    """Return the adapter's parameters, not copies, under diffusers' names."""
    return {
        name.replace(".default.", "."): weight
        for name, weight in policy.named_parameters()
        if ".lora_" in name
    }


@torch.no_grad()
def load_adapter(policy: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy `weights`, which must have exactly the adapter's names and shapes, into `policy`."""
    expected = get_adapter_weights(policy)
    _require_matching_weights(expected, weights)
    for name, weight in expected.items():
        weight.copy_(weights[name])


def read_adapter(path: str, base: nn.Module, lora: AdapterConfig, seed: int) -> dict[str, Tensor]:
    """Read a LoRA file as weights for `create_lora_policy(base, lora)`, with the same effect on each layer.

    Unused ranks and layers are initialized as in a new adapter: A is random and B is zero.
    """
    factors = read_lora(path)
    require_matching_shapes(base, Lora(path, factors, {}))
    _require_capacity(path, factors, base, lora)
    return _copy_factors(factors, _create_initial_weights(base, lora, seed), lora)


def attach_lora(base: nn.Module, lora: Lora) -> nn.Module:
    """Return a policy to sample from. It has its own copies of the parameters in `lora.differences`."""
    require_matching_shapes(base, lora)
    policy = copy_modules(base, unshared_parameters=lora.differences)
    add_lora(policy, lora._replace(factors={}))
    if not lora.factors:
        return policy
    spec, weights = pad_factors(lora.factors)
    return create_lora_policy(policy, spec, weights=weights).requires_grad_(False)


def pad_factors(factors: Mapping[str, Factors]) -> tuple[AdapterConfig, dict[str, Tensor]]:
    """Return the smallest adapter that holds `factors`, with their scale as its alpha where possible."""
    highest_rank = max(factors.values(), key=lambda each: len(each.down))
    rank = len(highest_rank.down)
    lora = AdapterConfig(rank=rank, alpha=max(1, round(highest_rank.scale * rank)), targets=tuple(factors))
    zeros = {}
    for layer, (down, up, _) in factors.items():
        zeros[f"{layer}.lora_A.weight"] = torch.zeros(rank, down.shape[1])
        zeros[f"{layer}.lora_B.weight"] = torch.zeros(len(up), rank)
    return lora, _copy_factors(factors, zeros, lora)


def _copy_factors(
    factors: Mapping[str, Factors], weights: dict[str, Tensor], lora: AdapterConfig
) -> dict[str, Tensor]:
    for name, (down, up, scale) in factors.items():
        weights[f"{name}.lora_A.weight"][: len(down)] = down
        weights[f"{name}.lora_B.weight"][:, : len(down)] = up * (scale / (lora.alpha / lora.rank))
    return weights


def copy_modules(base: nn.Module, unshared_parameters: Container[str] = ()) -> nn.Module:
    tensors = chain(base.named_parameters(), base.named_buffers())
    return copy.deepcopy(
        base, {id(tensor): tensor for name, tensor in tensors if name not in unshared_parameters}
    )


def merge_lora(base: nn.Module, path: Path) -> dict[str, Tensor]:
    """Apply `merge_adapter` to a LoRA file of any rank and layers."""
    factors = read_lora(str(path))
    require_matching_shapes(base, Lora(str(path), factors, {}))
    lora, weights = pad_factors(factors)
    return merge_adapter(base, weights, lora)


def merge_adapter(base: nn.Module, weights: Mapping[str, Tensor], lora: AdapterConfig) -> dict[str, Tensor]:
    """Return the merged state dict in float32 on the CPU. Unadapted layers may share memory with `base`."""
    _require_matching_weights(_create_initial_weights(base, lora), weights)
    merged = {
        name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in base.state_dict().items()
    }
    for name in _find_target_layers(base, lora):
        down, up = (weights[f"{name}.lora_{side}.weight"].detach().cpu().float() for side in "AB")
        merged[f"{name}.weight"] = merged[f"{name}.weight"] + lora.alpha / lora.rank * (up @ down)
    return merged


def save_adapter(
    path: Path, weights: Mapping[str, Tensor], lora: AdapterConfig, metadata: AdapterMetadata | None = None
) -> None:
    """Write a file for a stock pipeline's `load_lora_weights`, which reads alpha from the header.

    With two experts the header names each layer, so that a stock pipeline refuses the file instead of
    ignoring its tensors. `export_diffusers` splits it.
    """
    if any(name.startswith(EXPERT_NAMES) for name in weights):
        layers = dict.fromkeys(name.partition(".lora_")[0] for name in weights)
        lora = lora.model_copy(update={"targets": tuple(sorted(layers))})
    settings = {f"transformer.{key}": value for key, value in _get_peft_settings(lora).items()}
    tensors = {f"transformer.{name}": weight for name, weight in weights.items()}
    header = {"lora_adapter_metadata": json.dumps(settings)} | (metadata.to_header() if metadata else {})
    write_lora(path, tensors, header)


def write_lora(path: Path, tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    # Not `save_file`, whose files only their owner can read.
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            save(tensors, {"format": "pt", "dynsc_format": str(ADAPTER_FORMAT)} | header)
        )


def _get_peft_settings(lora: AdapterConfig) -> dict[str, object]:
    return {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": list(lora.targets)}


def _create_initial_weights(base: nn.Module, lora: AdapterConfig, seed: int = 0) -> dict[str, Tensor]:
    weights = get_adapter_weights(create_lora_policy(base, lora, seed))
    return {name: weight.detach().cpu() for name, weight in weights.items()}


def _find_target_layers(base: nn.Module, lora: AdapterConfig) -> set[str]:
    """Return the layers that peft will adapt. Unlike peft, refuse a target that matches no layer."""
    modules, names = dict(base.named_modules()), set()
    for target in lora.targets:
        matches = {name for name in modules if f".{name}".endswith(f".{target}")}
        if not matches or not all(isinstance(modules[name], nn.Linear) for name in matches):
            linear_layers = {
                _strip_block_prefix(name) for name, module in modules.items() if isinstance(module, nn.Linear)
            }
            raise DynscError(
                f"lora.targets has '{target}', which is not one of the model's linear layers: "
                f"{', '.join(sorted(linear_layers))}"
            )
        names |= matches
    return names


def _strip_block_prefix(layer: str) -> str:
    """Return the name within the block. As a target, it matches that layer in every block."""
    return re.sub(r"^(\w+_noise\.)?\w*blocks\.\d+\.", "", layer)


def _require_matching_weights(expected: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    mismatched = expected.keys() ^ weights.keys() or {
        name for name in expected if expected[name].shape != weights[name].shape
    }
    if mismatched:
        raise DynscError(
            f"the adapter does not fit the model: {len(mismatched)} tensors differ, such as {min(mismatched)}"
        )


def _require_capacity(
    path: str, stored_factors: Mapping[str, Factors], base: nn.Module, lora: AdapterConfig
) -> None:
    changes = []
    rank = max(len(factors.down) for factors in stored_factors.values())
    if rank > lora.rank:
        changes.append(f"lora.rank={rank}")
    untargeted = sorted(
        {_strip_block_prefix(name) for name in stored_factors.keys() - _find_target_layers(base, lora)}
    )
    if untargeted:
        changes.append(f"lora.targets=[{','.join([*lora.targets, *untargeted])}]")
    if changes:
        raise DynscError(f"the LoRA {path} is larger than the adapter to train; set {' and '.join(changes)}")
