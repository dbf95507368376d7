"""A plan as tables."""

import shlex

from dynsc.utils.terminal import print_line, stdout_console
from dynsc_console.formatting.tables import create_number_column, create_table
from dynsc_trainer.planning.estimates import Plan, StagePlan

FLOP_UNITS = (("EFLOP", 1e18), ("PFLOP", 1e15), ("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6))
TIME_UNITS = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))
BYTE_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
COUNT_UNITS = (("billion", 1e9), ("million", 1e6))


def print_plan(plan: Plan) -> None:
    print_line(f"{plan.model}: {_format_quantity(plan.parameters, COUNT_UNITS)} parameters", "bold")
    for stage in plan.stages:
        print_line("")
        _print_stage(stage, plan)
    print_line("")
    _print_totals(plan)
    for assumption in plan.assumptions:
        stdout_console.print(assumption, style="dim")
    for missing in plan.missing:
        print_line(f"Before training: {missing}", "yellow")


def _print_stage(stage: StagePlan, plan: Plan) -> None:
    print_line(f"{stage.name}: {stage.updates:,} updates", "bold")
    forward = _format_quantity(stage.forward_flops, FLOP_UNITS)
    print_line(f"A forward has {stage.frames} frames and {stage.tokens:,} tokens, and takes {forward}.")
    table = create_table("Part", *map(create_number_column, ("Memory", "Compute", "Wall time")))

    def add_row(name: str, byte_count: float | None, flops: float | None, seconds: float | None) -> None:
        cells = format_bytes(byte_count), _format_quantity(flops, FLOP_UNITS), format_seconds(seconds)
        table.add_row(name, *cells, style="bold" if name == "stage" else None)

    columns = stage.bytes_by_part, stage.flops_by_part, stage.wall_seconds_by_part
    for part in stage.flops_by_part | stage.bytes_by_part:
        add_row(part, *(column.get(part) for column in columns))
    add_row("stage", stage.peak_bytes, stage.flops, stage.wall_seconds)
    stdout_console.print(table)
    _print_fit(stage, plan.gpu_memory_gb)


def _print_fit(stage: StagePlan, gpu_gb: float) -> None:
    if stage.fits:
        offloading = ", with activations offloaded to host memory" if stage.offloads_activations else ""
        is_smaller = stage.card_gb and stage.card_gb < gpu_gb
        minimum = f" The smallest common size that fits is {stage.card_gb} GB." if is_smaller else ""
        print_line(f"It fits a GPU of {gpu_gb:g} GB{offloading}.{minimum}")
        return
    remedies = [f"use a GPU of {stage.card_gb} GB"] if stage.card_gb else []
    if stage.suggested_overrides:
        remedies.append(f"add {shlex.join(stage.suggested_overrides)}")
    else:
        remedies.append("lower video.height and video.width, if the model allows it")
    print_line(f"It does not fit a GPU of {gpu_gb:g} GB: {', or '.join(remedies)}", "yellow")


def _print_totals(plan: Plan) -> None:
    gpu_time = f" ({plan.seconds / 3600:,.1f} GPU-hours of work)" if plan.gpu_count > 1 else ""
    print_line(f"Wall time on {plan.gpu_count} x H100: {format_seconds(plan.wall_seconds)}{gpu_time}", "bold")
    if video_count := sum(stage.scored_videos for stage in plan.stages):
        duration = (
            "at a speed that is not measured for this preset"
            if plan.scoring_cpu_seconds is None
            else f"{format_seconds(plan.scoring_cpu_seconds)} if on one CPU core"
        )
        print_line(f"Scoring, not included: {video_count:,} videos, {duration}", "bold")
    print_line(f"Disk: {format_bytes(plan.disk_bytes)}", "bold")
    if plan.fits:
        print_line(f"Memory: every stage fits {plan.gpu_memory_gb:g} GB", "bold")
    else:
        names = ", ".join(stage.name for stage in plan.stages if not stage.fits)
        print_line(f"Memory: more than {plan.gpu_memory_gb:g} GB in {names}", "bold yellow")


def format_bytes(byte_count: float | None) -> str:
    return _format_quantity(byte_count, BYTE_UNITS)


def format_seconds(seconds: float | None) -> str:
    return _format_quantity(seconds, TIME_UNITS)


def _format_quantity(value: float | None, units: tuple[tuple[str, float], ...]) -> str:
    """Format `value` in the largest of `units` that it reaches. None gives an empty string."""
    if value is None:
        return ""
    name, size = next((unit for unit in units if value >= unit[1]), units[-1])
    return f"{value / size:,.{1 if value < 100 * size else 0}f} {name}"
