"""The steps of `make generator` before and after its supervised training."""

from pathlib import Path

import torch
import typer
from diffusers import WanPipeline

from dynsc.utils.devices import resolve_device
from dynsc_trainer.builtin.pipeline import create_untrained_pipeline
from dynsc_trainer.builtin.subjects import format_caption, split_combinations

app = typer.Typer(add_completion=False)


@app.command("blank")
def save_untrained_pipeline(
    output_directory: Path, codec_steps: int = 10000, codec_clips: int = 32768, device: str = "auto"
) -> None:
    """Fit the codec, and save it in a pipeline with an untrained transformer."""
    create_untrained_pipeline(resolve_device(device), codec_steps, codec_clips).save_pretrained(
        output_directory
    )


@app.command("pack")
def pack_pipeline(input_directory: Path, output_directory: Path) -> None:
    """Save a trained pipeline in float16, which halves its size."""
    pipeline = WanPipeline.from_pretrained(input_directory)
    for name in ("transformer", "vae", "text_encoder"):
        component = getattr(pipeline, name)
        torch.nn.Module.to(component, torch.float16)  # diffusers' own `to` warns of a dtype we only store in
        if name != "text_encoder":
            component.register_to_config(_name_or_path="")
    pipeline.register_to_config(_name_or_path="")
    pipeline.save_pretrained(output_directory)


@app.command("prompts")
def write_prompts(output_directory: Path) -> None:
    """Write the training prompts and the two held-out lists."""
    for name, subject_sets in split_combinations().items():
        (output_directory / f"shapes-{name}.txt").write_text(
            "".join(format_caption(combination) + "\n" for combination in subject_sets)
        )


if __name__ == "__main__":
    app()
