"""`dynsc compare`."""

__lazy_modules__ = ["dynsc.api.comparison", "dynsc_console.formatting.tables", "rich.progress"]

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from dynsc.api.comparison import compare_videos
from dynsc.utils.terminal import print_line
from dynsc_console.commands.options import (
    CacheDirectory,
    Classes,
    Detector,
    Device,
    Embedder,
    Fps,
    JsonObject,
    PresetName,
    Server,
)
from dynsc_console.formatting.tables import print_differences


def run_command(
    a: Annotated[Path, typer.Argument(help="A directory of videos, or a score file.")],
    b: Annotated[Path, typer.Argument(help="Another one, with the same video names.")],
    preset: PresetName = None,
    detector: Detector = None,
    embedder: Embedder = None,
    classes: Classes = None,
    as_json: JsonObject = False,
    fps: Fps = None,
    server: Server = None,
    device: Device = "auto",
    cache: CacheDirectory = None,
) -> None:
    """Compare two sets of videos, paired by name. The exit status is 1 if any could not be scored."""
    result = compare_videos(
        a,
        b,
        preset=preset,
        detector=detector,
        embedder=embedder,
        classes=classes,
        fps=fps,
        server=server,
        device=device,
        cache_directory=cache,
        open_progress=_show_progress_on_stderr,
    )
    comparison = result.comparison
    if as_json:
        header = {"a": str(a), "b": str(b), "preset": result.preset, "valid": comparison.is_valid}
        omitted = {"only_a": result.only_a, "only_b": result.only_b, "failed": result.failed}
        print(json.dumps(header | comparison.model_dump() | omitted))
    else:
        print_line(f"A: {a}", "bold")
        print_line(f"B: {b}", "bold")
        print_line(
            f"Pairs {comparison.videos}, preset {result.preset}. "
            "Lower is better for SR to WFD, higher for reward."
        )
        print_differences(comparison)
    if result.failed:
        raise typer.Exit(1)


@contextmanager
def _show_progress_on_stderr(total: int) -> Iterator[Callable[[int, str], None]]:
    """Stdout holds only the result, which may be JSON."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task_id = bar.add_task("Scoring", total=total)
        yield lambda completed, _: bar.update(task_id, completed=completed)
