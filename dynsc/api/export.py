"""`export_adapter`: writing a run's result for other programs. Copying an adapter imports no torch."""

__lazy_modules__ = ["dynsc.generators.exports", "dynsc.generators.lora.arithmetic"]

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from dynsc.api.arguments import Dtype, ExportFormat, require_choice
from dynsc.api.run_policy import SETTINGS_FILE_NAME, RunPolicy, require_recorded_base
from dynsc.config.model import SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators.exports import export_comfyui, export_diffusers, export_merged
from dynsc.generators.lora.arithmetic import read_weighted_lora, sum_loras
from dynsc.generators.lora.metadata import copy_adapter, has_expert_layers
from dynsc.generators.shift import read_default_shift
from dynsc.runs.directory import RunDirectory
from dynsc.utils.files import write_atomically

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    path: Path
    """The adapter's file, or the merged model's directory."""
    format: ExportFormat
    base_model: str
    """The model that the adapter applies to, or was merged into."""
    includes_frozen_loras: bool
    sampler: SamplerConfig | None
    """The sampler of the run's evaluation. None if the recipe has no nft stage."""
    low_noise_path: Path | None = None
    """For a model with two experts, the second adapter file. `path` is then the high-noise expert's."""


def export_adapter(
    run_directory: str | Path,
    output_path: str | Path,
    *,
    format: ExportFormat = "diffusers",
    stage: str | None = None,
    checkpoint: str | int | None = None,
    dtype: Dtype = "float32",
) -> ExportResult:
    """Export a run's adapter, or the model with the adapter merged in. No existing file is replaced.

    Args:
        run_directory: The output directory of `run_training`.
        output_path: A new `.safetensors` file, or a directory.
        format: `diffusers` or `comfyui` for a LoRA file, or `merged` for a diffusers pipeline.
        stage: A stage's name. By default, the last stage.
        checkpoint: `best`, `last` or an update number. By default, the result with a valid gain.
        dtype: The dtype of a merged model.
    """
    require_choice("format", format, ExportFormat)
    require_choice("dtype", dtype, Dtype)
    run, path = RunDirectory(Path(run_directory)), Path(output_path)
    policy = RunPolicy(run.root, stage, checkpoint)
    model, sampler = policy.settings.model, policy.settings.sampler
    if sampler and sampler.shift is None:
        sampler = sampler.model_copy(update={"shift": read_default_shift(model)})
    other_paths: list[Path] = []
    if format == "merged":
        _write_merged_model(policy, sampler, path, dtype)
    else:
        if not policy.has_adapter:
            raise DynscError("that stage trained all of the weights and has no adapter; use --format merged")
        if dtype != "float32":
            raise DynscError("--dtype is for --format merged; an adapter is always float32")
        path = _resolve_adapter_path(path, format, run.adapter.name)
        path, *other_paths = _write_adapter(policy, sampler, path, format)
    return ExportResult(path, format, model.path, bool(model.frozen_loras), sampler, *other_paths)


def _resolve_adapter_path(path: Path, format: ExportFormat, default_name: str) -> Path:
    if path.suffix != ".safetensors":
        if format == "comfyui" or (path.suffix and not path.is_dir() and path.suffix[1:].isalpha()):
            raise DynscError(f"--out {path} must end in .safetensors")
        path /= default_name
    if os.path.lexists(path):
        raise DynscError(f"{path} exists; choose another name")
    return path


def _write_adapter(
    policy: RunPolicy, sampler: SamplerConfig | None, path: Path, format: ExportFormat
) -> list[Path]:
    model, metadata = policy.settings.model, policy.metadata.model_copy(update={"sampler": sampler})
    source, paths = policy.adapter_file, [path]
    if format == "diffusers" and source and not model.frozen_loras and not has_expert_layers(source):
        copy_adapter(source, path, metadata)
    else:
        if model.frozen_loras:
            require_recorded_base(model, policy.base_fingerprint)
            metadata = metadata.model_copy(update={"base_fingerprint": None, "includes_frozen_loras": True})
        adapter = policy.read_lora()
        assert adapter
        lora = sum_loras([*map(read_weighted_lora, model.frozen_loras), adapter])
        paths = (export_comfyui if format == "comfyui" else export_diffusers)(path, lora, metadata)
    if model.path != policy.recipe.model.path:
        logger.warning(
            "the run fine-tuned its base model, so the adapter is wrong on %s itself",
            policy.recipe.model.path,
        )
    return paths


def _write_merged_model(policy: RunPolicy, sampler: SamplerConfig | None, path: Path, dtype: Dtype) -> None:
    if path.suffix == ".safetensors":
        raise DynscError(f"a merged model is a directory, so --out can't be {path}")
    if path.is_file() or any(path.glob("*")):
        raise DynscError(f"{path} exists; choose a new or empty directory")
    settings = policy.settings.model_copy(update={"sampler": sampler})
    require_recorded_base(settings.model, policy.base_fingerprint)
    with write_atomically(path.resolve()) as directory:
        shift = sampler.shift if sampler else None
        export_merged(
            directory, settings.model, policy.read_lora(), dtype, shift=shift, parameters=policy.parameters
        )
        stored_settings = settings.replace_model(".").model_dump_json(indent=2)
        (directory / SETTINGS_FILE_NAME).write_text(stored_settings, encoding="utf-8")
    if policy.has_adapter and dtype == "bfloat16":
        logger.warning(
            "bfloat16 rounds away the adapter's smallest changes, so the model only approximates the policy"
        )
