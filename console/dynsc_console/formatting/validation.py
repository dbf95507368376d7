"""The results of `dynsc validate`, in the terminal and as a plot or a page."""

__lazy_modules__ = ["dynsc_console.report.label_page", "dynsc_console.report.plots"]

import shlex
from pathlib import Path

from rich.table import Column

from dynsc.api.validation import FootageValidation, LabelValidation, SyntheticValidation, require_absent
from dynsc.utils.files import require_replaceable
from dynsc.utils.terminal import escape_control_characters, print_line, stdout_console
from dynsc.validation.fault_injection import FAULT_KINDS
from dynsc.validation.label_evaluation import FOLD_COUNT
from dynsc_console.formatting.tables import create_number_column, create_table
from dynsc_console.report.label_page import MEASURE_TITLES, write_label_page
from dynsc_console.report.plots import plot_experiment

PLOT_NAME = "synthetic.png"
LABEL_PAGE_NAME = "labels.html"
LABEL_PAGE_SIGNATURE = rb"<!doctype html>.*<title>Agreement with labels</title>"


def require_writable_outputs(directory: Path, *, has_footage: bool, has_labels: bool) -> None:
    """Fail before the validation starts if its plot or page would replace another file."""
    if has_labels:
        require_replaceable(directory / LABEL_PAGE_NAME, LABEL_PAGE_SIGNATURE)
    elif not has_footage:
        require_absent(directory, PLOT_NAME)


def report_synthetic_validation(result: SyntheticValidation, directory: Path) -> None:
    experiment = result.experiment
    titles = ["Fraction", *(name.upper().replace("_", " ") for name in experiment.rows[0].values)]
    table = create_table("Faults", *map(create_number_column, titles))
    for row in experiment.rows:
        table.add_row(row.faults, f"{row.share:.2f}", *(f"{value:.4f}" for value in row.values.values()))
    stdout_console.print(table)
    print_line(
        f"SR follows the fraction of local faults "
        f"with R² = {experiment.sr_r_squared:.4f} ({experiment.preset})"
    )
    plot_experiment(experiment, directory / PLOT_NAME)
    print_line(f"Plot: {directory / PLOT_NAME}")


def report_footage_validation(result: FootageValidation) -> None:
    table = create_table(
        Column("Clip", overflow="fold"), *map(create_number_column, ("Tracks", "False", *FAULT_KINDS))
    )
    for row in filter(None, (*result.clips, result.total, result.held_out)):
        recalls = (f"{row.found[kind]}/{row.injected[kind]}" for kind in FAULT_KINDS)
        name = escape_control_characters(Path(row.name).name)
        table.add_row(name, str(row.tracks), str(row.tracks_with_events), *recalls)
    stdout_console.print(table)
    total, preset = result.held_out or result.total, result.preset
    print_line(
        f"{total.name}: pooled SR {total.sr:.3f}; removals, insertions and swaps found: {total.recall:.1%}"
    )
    if result.preset_path:
        print_line(
            f"Thresholds: mutation {preset.mutation}, abrupt {preset.abrupt}, same_look {preset.same_look}"
        )
        print_line(f"Use them with --preset {shlex.quote(str(result.preset_path))}")


def report_label_validation(result: LabelValidation, directory: Path, fps: float | None) -> None:
    if result.preset_path:
        summary = f"{len(result.clips)} clips, cross-validated in {FOLD_COUNT} folds of scenes."
    else:
        summary = f"{len(result.clips)} clips, scored with {result.fingerprint}."
    if result.fitted_clip_count:
        summary += (
            f" It was fitted on the scenes of {result.fitted_clip_count}, so use --fit for held-out figures."
        )
    write_label_page(directory / LABEL_PAGE_NAME, summary, result.estimates, result.clips, fps)

    table = create_table("Measure", *map(create_number_column, ("Value", "95% interval", "Of")))
    for name, estimate in result.estimates.items():
        title, unit = MEASURE_TITLES[name]
        if estimate:
            interval = f"{estimate.low:.2f} to {estimate.high:.2f}"
            table.add_row(title, f"{estimate.value:.2f}", interval, f"{estimate.count} {unit}")
        else:
            table.add_row(title, "n/a")
    stdout_console.print(table)
    print_line(summary)
    print_line(f"Misses and false events: {directory / LABEL_PAGE_NAME}")
    if result.preset_path:
        print_line(f"Use the fit on all clips with --preset {shlex.quote(str(result.preset_path))}")
