"""Exporting a trained policy in the formats that other programs load."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from dynsc.config.model import ModelConfig
from dynsc.errors import DynscError
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import pad_factors, save_adapter, write_lora
from dynsc.generators.lora.arithmetic import add_lora
from dynsc.generators.lora.files import Lora, split_experts
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.generators.lora.wan_names import PREFIX, get_native_name

CPU = torch.device("cpu")


def export_diffusers(path: Path, lora: Lora, metadata: AdapterMetadata) -> list[Path]:
    """Write a file, or one per expert, for a stock pipeline's `load_lora_weights`. Return the paths."""
    if lora.differences:
        raise DynscError(
            f"the diffusers format stores only low-rank factors, and model.frozen_loras also changes "
            f"{min(lora.differences)}; choose comfyui or merged"
        )
    files = _assign_paths(path, lora)
    for file_path, each in files.items():
        spec, weights = pad_factors(each.factors)
        save_adapter(file_path, weights, spec, metadata)
    return list(files)


def _assign_paths(path: Path, lora: Lora) -> dict[Path, Lora]:
    """Return `lora` at `path` or, for two experts, their LoRAs at STEM_high_noise and STEM_low_noise."""
    files = {path.with_stem(f"{path.stem}_{expert}"): each for expert, each in split_experts(lora).items()}
    for file_path in files:
        if file_path.exists(follow_symlinks=False):
            raise DynscError(f"{file_path} exists; choose another name")
    return files or {path: lora}


def export_comfyui(path: Path, lora: Lora, metadata: AdapterMetadata) -> list[Path]:
    """Write a file, or one per expert, for ComfyUI's LoRA loader. Return the paths."""
    files = {file_path: _convert_to_comfyui(each) for file_path, each in _assign_paths(path, lora).items()}
    for file_path, tensors in files.items():
        write_lora(file_path, tensors, metadata.to_header())
    return list(files)


def _convert_to_comfyui(lora: Lora) -> dict[str, Tensor]:
    """Use Wan's native layer names, and store each alpha as a tensor, because ComfyUI ignores the header."""
    if not any(name.startswith("blocks.") for name in lora.factors):
        raise DynscError("the comfyui format is for adapters on Wan's blocks; choose diffusers or merged")
    tensors: dict[str, Tensor] = {}
    for name, (down, up, scale) in lora.factors.items():
        parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(scale * len(down))}
        tensors |= {f"{PREFIX}{get_native_name(name)}.{part}": tensor for part, tensor in parts.items()}
    for name, difference in lora.differences.items():
        layer = get_native_name(name.removesuffix(".weight").removesuffix(".bias"))
        tensors[f"{PREFIX}{layer}.{'diff_b' if name.endswith('.bias') else 'diff'}"] = difference
    return tensors


def export_merged(
    directory: Path,
    model: ModelConfig,
    lora: Lora | None,
    dtype: Literal["float32", "bfloat16"] = "float32",
    *,
    shift: float | None = None,
    parameters: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a whole pipeline, whose scheduler has `shift`.

    The sum is taken in float32, from the checkpoint's unrounded weights or from `parameters` if given.
    """
    generator = load_generator(model.model_copy(update={"dtype": dtype}), CPU)
    float32_generator = (
        generator if dtype == "float32" else load_generator(model, CPU, transformer_dtype="float32")
    )
    if parameters:
        load_parameters(float32_generator.transformer, parameters)
    if lora:
        add_lora(float32_generator.transformer, lora)
    generator.transformer.load_state_dict(float32_generator.transformer.state_dict())
    generator.save(directory, shift)


def load_parameters(transformer: torch.nn.Module, parameters: Mapping[str, Tensor]) -> None:
    """Load the parameters of a full fine-tuning checkpoint, which holds no buffers."""
    transformer.load_state_dict(dict(transformer.state_dict()) | dict(parameters))
