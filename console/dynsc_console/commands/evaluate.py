"""`dynsc evaluate`."""

__lazy_modules__ = [
    "dynsc.api.evaluation.evaluator",
    "dynsc.utils.progress",
    "dynsc_console.formatting.evaluation",
    "dynsc_console.report.evaluation.page",
]

from pathlib import Path
from typing import Annotated

import typer

from dynsc.api.arguments import MAX_SEED
from dynsc.api.evaluation.evaluator import evaluate_models
from dynsc.errors import DynscError
from dynsc.utils.progress import show_progress_bar
from dynsc.utils.terminal import print_line
from dynsc_console.commands.options import PRESET_HELP, CacheDirectory, Classes, Detector, Embedder, Server
from dynsc_console.formatting.evaluation import print_evaluation
from dynsc_console.report.evaluation.page import write_evaluation_report


def run_command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]MODEL...",
            help="A directory of videos, a score file, a checkpoint, a run, or RUN:base|best|last|N.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory. The same command resumes.")],
    prompts: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="May have a scenario column.", show_default="builtin:dynsc-suite.csv"
        ),
    ] = None,
    seconds: Annotated[str | None, typer.Option(metavar="LIST", help="The lengths, as in 5,15,60.")] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Differences refer to it.", show_default="the first model"),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Generate only the first N prompts.")] = None,
    count: Annotated[int, typer.Option(min=1, max=10_000, help="Generated videos per prompt.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=MAX_SEED, help="The first generated video's seed.")] = 0,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="The size to generate at.")] = None,
    fps: Annotated[
        float | None,
        typer.Option(help="The frame rate to generate at, and of frame directories and .npy files."),
    ] = None,
    lossless: Annotated[bool, typer.Option("--lossless", help="Store generated frames exactly.")] = False,
    measures: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="Whole-frame measures, all or none.",
            show_default="all; for shapes, those without weights",
        ),
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Real videos; adds FVD and IS.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help=PRESET_HELP, show_default="the first run's, or detr")
    ] = None,
    detector: Detector = None,
    embedder: Embedder = None,
    classes: Classes = None,
    server: Server = None,
    device: Annotated[
        str, typer.Option(help="A torch device, or several to use at once: cuda:0,cuda:1.")
    ] = "auto",
    cache: CacheDirectory = None,
    embed_mb: Annotated[
        int, typer.Option(min=0, help="Megabytes of video in the report's file. It links to the rest.")
    ] = 100,
) -> None:
    """Compare models in one table and one report. The exit status is 1 if a video could not be scored."""
    result = evaluate_models(
        models,
        out,
        prompt_file=prompts,
        seconds=None if seconds is None else _parse_seconds(seconds),
        baseline=baseline,
        limit=limit,
        count=count,
        seed=seed,
        size=size,
        fps=fps,
        lossless=lossless,
        measures=measures,
        reference=reference,
        preset=preset,
        detector=detector,
        embedder=embedder,
        classes=classes,
        server=server,
        device=device,
        cache_directory=cache,
        open_progress=show_progress_bar,
    )
    report_path = write_evaluation_report(result, embed_mb * 10**6, show_progress_bar)
    print_evaluation(result.evaluation)
    print_line(
        f"Videos generated {result.generated_count}, scored {result.scored_count}, "
        f"measured {result.measured_count}; unscored {len(result.evaluation.unscored)}."
    )
    print_line(f"Tables: {out / 'table'}.csv, .md and .tex, {out / 'videos.csv'}, {out / 'evaluation.json'}")
    print_line(f"Report: {report_path}")
    if any(video.problem == "failed" for video in result.videos):
        raise typer.Exit(1)


def _parse_seconds(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise DynscError(
            f"--seconds must be numbers separated by commas, as in 5,15,60, not '{text}'"
        ) from None
