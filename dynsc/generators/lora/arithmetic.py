"""Summing LoRAs at their strengths, and adding one to a model's parameters."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from dynsc.config.model import WeightedLora
from dynsc.errors import DynscError
from dynsc.generators.lora.files import Factors, Lora, read_full_lora, split_experts
from dynsc.generators.lora.metadata import EXPERT_NAMES


def read_weighted_lora(spec: WeightedLora) -> Lora:
    return scale_lora(read_full_lora(spec.path), spec.strength)


def scale_lora(lora: Lora, strength: float) -> Lora:
    return Lora(
        lora.name,
        {layer: each._replace(scale=strength * each.scale) for layer, each in lora.factors.items()},
        {name: strength * difference for name, difference in lora.differences.items()},
    )


def sum_loras(loras: Sequence[Lora]) -> Lora:
    """Sum LoRAs of one model. A layer's rank is the sum of its ranks in `loras`."""
    factors: dict[str, Factors] = {}
    differences: dict[str, Tensor] = {}
    for lora in loras:
        for layer, each in lora.factors.items():
            factors[layer] = _concatenate_factors(factors[layer], each) if layer in factors else each
        for name, difference in lora.differences.items():
            differences[name] = differences.get(name, 0) + difference
    return Lora(" + ".join(lora.name for lora in loras), factors, differences)


def _concatenate_factors(first: Factors, second: Factors) -> Factors:
    up = torch.cat([first.scale * first.up, second.scale * second.up], dim=1)
    return Factors(torch.cat([first.down, second.down]), up, 1.0)


def require_matching_shapes(model: nn.Module, lora: Lora) -> None:
    layers = {
        name: layer.weight.shape for name, layer in model.named_modules() if isinstance(layer, nn.Linear)
    }
    parameters = {name: parameter.shape for name, parameter in model.named_parameters()}
    mismatched = [
        *(
            name
            for name, (down, up, _) in lora.factors.items()
            if layers.get(name) != (len(up), down.shape[1])
        ),
        *(name for name, difference in lora.differences.items() if parameters.get(name) != difference.shape),
    ]
    if mismatched and hasattr(model, EXPERT_NAMES[0]) and not split_experts(lora):
        raise DynscError(
            f"the LoRA {lora.name} is for one transformer, and the model has two experts: expected a "
            "directory with two safetensors files, one with 'high' and one with 'low' in its name"
        )
    if mismatched:
        raise DynscError(
            f"the LoRA {lora.name} is for another model: {len(mismatched)} of its "
            f"{len(lora.factors) + len(lora.differences)} layers are absent here or of another size, "
            f"such as {min(mismatched)}"
        )


def add_lora(model: nn.Module, lora: Lora) -> None:
    """Add `lora` to `model` in place. Each sum is taken in float32, then rounded to the parameter's dtype."""
    require_matching_shapes(model, lora)
    for name, delta in _compute_deltas(lora):
        parameter = model.get_parameter(name)
        parameter.data = (parameter.data.float() + delta.to(parameter.device)).to(parameter.dtype)


def _compute_deltas(lora: Lora) -> Iterator[tuple[str, Tensor]]:
    yield from lora.differences.items()
    for layer, (down, up, scale) in lora.factors.items():
        yield f"{layer}.weight", scale * (up @ down)


def list_lora_tensors(lora: Lora) -> Iterator[tuple[str, Tensor]]:
    """Yield every value of `lora` under a distinct name, for `hash_tensors`."""
    for layer, factors in lora.factors.items():
        yield from ((f"{layer}/{part}", torch.as_tensor(value)) for part, value in factors._asdict().items())
    yield from ((f"{name}/difference", difference) for name, difference in lora.differences.items())
