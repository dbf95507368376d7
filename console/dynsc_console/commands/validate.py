"""`dynsc validate`."""

__lazy_modules__ = ["dynsc.api.validation", "dynsc_console.formatting.validation"]

from pathlib import Path
from typing import Annotated

import typer

from dynsc.api.validation import FootageValidation, LabelValidation, validate_preset
from dynsc_console.commands.options import PRESET_HELP, Classes, Detector, Device, Embedder, Fps
from dynsc_console.formatting.validation import (
    report_footage_validation,
    report_label_validation,
    report_synthetic_validation,
    require_writable_outputs,
)


def run_command(
    footage: Annotated[
        list[str] | None, typer.Argument(help="Camera footage. Without any, the synthetic experiment runs.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Measure against the clips.tsv and faults.tsv there.")
    ] = None,
    fit: Annotated[
        bool, typer.Option(help="With --labels: refit the preset, and cross-validate it by scene.")
    ] = False,
    perturbed: Annotated[
        int, typer.Option(min=0, help="With --labels: clips to score again mirrored, re-encoded and resized.")
    ] = 12,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path("validation"),
    preset: Annotated[
        str | None, typer.Option(help=PRESET_HELP, show_default="detr for footage and labels, else shapes")
    ] = None,
    detector: Detector = None,
    embedder: Embedder = None,
    classes: Classes = None,
    calibrate: Annotated[
        bool, typer.Option(help="Set thresholds on half of the footage, and write them.")
    ] = True,
    sites: Annotated[int, typer.Option(min=0, help="Injection sites per clip and kind of fault.")] = 3,
    seed: Annotated[int, typer.Option(help="Selects those sites, or the folds of --fit.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, help="Synthetic videos per condition.")] = 3,
    whole_frame: Annotated[
        str, typer.Option(help="The embedder of the whole-frame score.")
    ] = "facebook/dinov2-small",
    fps: Fps = None,
    device: Device = "auto",
) -> None:
    """Check a preset on videos with known faults, and calibrate it."""
    require_writable_outputs(out, has_footage=bool(footage), has_labels=bool(labels))
    result = validate_preset(
        preset,
        out,
        footage=footage,
        labels=labels,
        fit=fit,
        calibrate=calibrate,
        perturbed=perturbed,
        sites=sites,
        seed=seed,
        seeds=seeds,
        whole_frame=whole_frame,
        detector=detector,
        embedder=embedder,
        classes=classes,
        fps=fps,
        device=device,
    )
    if isinstance(result, LabelValidation):
        report_label_validation(result, out, fps)
    elif isinstance(result, FootageValidation):
        report_footage_validation(result)
    else:
        report_synthetic_validation(result, out)
