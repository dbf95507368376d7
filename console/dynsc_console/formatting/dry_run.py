"""The result of a dry run as a table."""

from typing import TYPE_CHECKING

from dynsc.utils.terminal import print_line, stdout_console
from dynsc_console.formatting.plan import format_bytes, format_seconds
from dynsc_console.formatting.tables import create_number_column, create_table
from dynsc_console.formatting.text import format_count

if TYPE_CHECKING:
    from dynsc_trainer.dry_run import DryRunResult


def print_dry_run(result: "DryRunResult") -> None:
    report = result.report
    memory_header = "Peak GPU memory" if report.gpu_bytes else "Peak process memory"
    table = create_table("Stage", *map(create_number_column, (memory_header, "Timed", "Projected")))
    for stage in report.stages:
        timed = f"{format_count(stage.timed_clips, 'clip')} in {format_seconds(stage.timed_seconds)}"
        table.add_row(
            stage.name, format_bytes(stage.peak_bytes), timed, format_seconds(stage.projected_seconds)
        )
    stdout_console.print(table)
    devices = f"{report.rank_count} x {report.device}"
    print_line(f"Projected time on {devices}: {format_seconds(report.projected_seconds)}", "bold")
    needed_bytes, free_bytes = report.planned_disk_bytes, report.free_disk_bytes
    style = "yellow" if needed_bytes > free_bytes else None
    print_line(f"Disk: about {format_bytes(needed_bytes)}, of {format_bytes(free_bytes)} free", style)
    for stage in report.stages:
        for warning in stage.warnings:
            print_line(f"Stage {stage.name}: {warning}", "yellow")
    print_line(f"Report: {result.page_path}")
