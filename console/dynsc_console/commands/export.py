"""`dynsc export`."""

__lazy_modules__ = ["dynsc.api.export", "dynsc.api.run_policy"]

from pathlib import Path
from typing import Annotated

import typer

from dynsc.api.arguments import Dtype, ExportFormat
from dynsc.api.export import export_adapter
from dynsc.api.run_policy import describe_sampler
from dynsc.utils.terminal import print_line
from dynsc_console.commands.options import CheckpointName, StageName


def run_command(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    out: Annotated[Path, typer.Option(help="A new .safetensors file, or a directory.")],
    format: Annotated[
        ExportFormat, typer.Option(help="A LoRA for diffusers or ComfyUI (Wan), or the whole model.")
    ] = "diffusers",
    stage: StageName = None,
    checkpoint: CheckpointName = None,
    dtype: Annotated[Dtype, typer.Option(help="The dtype of a merged model.")] = "float32",
) -> None:
    """Write a run's result for other programs."""
    result = export_adapter(run, out, format=format, stage=stage, checkpoint=checkpoint, dtype=dtype)
    if format == "merged":
        print_line(f"Model: {result.path}")
    else:
        suffix = ", which includes model.frozen_loras" if result.includes_frozen_loras else ""
        print_line(f"Adapter: {result.path}{suffix}")
        if result.low_noise_path:
            print_line(f"Low-noise expert's adapter: {result.low_noise_path}{suffix}")
        print_line(f"Base model: {result.base_model}")
    if result.sampler:
        print_line(f"Sample it with {describe_sampler(result.sampler)}")
