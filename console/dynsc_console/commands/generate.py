"""`dynsc generate`."""

__lazy_modules__ = ["dynsc.api.generation", "dynsc.utils.progress"]

from pathlib import Path
from typing import Annotated

import typer

from dynsc.api.arguments import MAX_SEED, Dtype
from dynsc.api.generation import generate_videos
from dynsc.utils.progress import show_progress_bar
from dynsc.utils.terminal import print_line
from dynsc_console.commands.options import CheckpointName, Device, StageName


def run_command(
    source: Annotated[
        str, typer.Argument(help="A run directory, a recipe, or a model's directory or hub name.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory. The same command resumes.")],
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt; repeat it for more.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="A first frame for all prompts, or one each.")
    ] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="txt, csv or jsonl.", show_default="the report's")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first N prompts.")] = None,
    count: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="Videos per prompt.", show_default="1, or 5 for VBench"),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_SEED, help="The first video's seed; each further one increments it."),
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="In pixels, as in 832x480.")] = None,
    seconds: Annotated[float | None, typer.Option(help="A clip has seconds * fps + 1 frames.")] = None,
    chunk_seconds: Annotated[
        float | None, typer.Option(help="Continue an image-to-video model in chunks of this length.")
    ] = None,
    fps: Annotated[float | None, typer.Option(help="The rate that the model was trained at.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, max=1000, help="Sampling steps.")] = None,
    guidance: Annotated[float | None, typer.Option(min=1, help="The guidance scale; 1 disables it.")] = None,
    shift: Annotated[float | None, typer.Option(help="A flow model's timestep shift.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(help="The negative prompt of guidance.")] = None,
    stage: StageName = None,
    checkpoint: CheckpointName = None,
    base: Annotated[bool, typer.Option("--base", help="Sample from what the run started from.")] = False,
    lora: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH[:STRENGTH]", help="A LoRA, in place of the source's adapter; repeat it for more."
        ),
    ] = None,
    vbench: Annotated[bool, typer.Option("--vbench", help="Name the files PROMPT-INDEX.mp4.")] = False,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Exact frames, which browsers can't play.")
    ] = False,
    batch: Annotated[int | None, typer.Option(min=1, help="Videos per model call.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="The dtype of the model's weights.")] = None,
    device: Device = "auto",
) -> None:
    """Generate videos. Defaults come from the run's or the recipe's evaluation."""
    result = generate_videos(
        source,
        out,
        prompts=prompt,
        prompt_file=prompts,
        images=image,
        limit=limit,
        count=count,
        seed=seed,
        size=size,
        seconds=seconds,
        chunk_seconds=chunk_seconds,
        fps=fps,
        steps=steps,
        guidance=guidance,
        shift=shift,
        negative_prompt=negative_prompt,
        dtype=dtype,
        stage=stage,
        checkpoint=checkpoint,
        base=base,
        loras=lora,
        batch=batch,
        vbench=vbench,
        lossless=lossless,
        device=device,
        open_progress=show_progress_bar,
    )
    print_line(f"Videos: {result.video_directory}")
