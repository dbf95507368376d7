"""Scores and comparisons as terminal tables."""

from rich import box
from rich.table import Column, Table

from dynsc.metrics.gain import GUARD_BAND, Comparison, Difference
from dynsc.metrics.guards import GUARDS
from dynsc.results import Score
from dynsc.utils.terminal import print_line, stdout_console
from dynsc_console.formatting.text import (
    METRIC_DESCRIPTIONS,
    describe_event,
    format_interval,
    format_metric_name,
    format_number,
    format_relative_change,
    format_signed_percent,
    format_track_name,
)

MIN_RELIABLE_PAIRS = 20
"""With fewer pairs, a percentile bootstrap interval is too narrow."""
VERDICT_STYLES = {
    "valid": "bold green",
    "inconclusive": "bold yellow",
    "worse": "bold red",
    "invalid": "bold red",
}


def create_table(*columns: str | Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)


def create_number_column(header: str) -> Column:
    return Column(header, justify="right")


def print_score(score: Score) -> None:
    print_line(score.video, "bold")
    outcome = "no subject stays long enough to measure" if score.status == "no_subjects" else "scored"
    print_line(f"{outcome}; tracks {len(score.tracks)}, reward {score.reward:.3f}, preset {score.preset}")
    if score.calibrated is False:
        print_line(
            "The preset's thresholds are not calibrated for these models; see dynsc validate.", "yellow"
        )
    table = create_table("Metric", create_number_column("Value"), "Meaning (lower is better)")
    for name, value in score.metrics:
        table.add_row(format_metric_name(name), format_number(value), METRIC_DESCRIPTIONS[name])
    table.add_row("motion", format_number(score.guards.motion), METRIC_DESCRIPTIONS["motion"])
    stdout_console.print(table)

    names = {track.id: format_track_name(track) for track in score.tracks}
    rows = [(event.seconds, describe_event(event), names[event.track]) for event in score.events]
    events = create_table(create_number_column("Seconds"), "Event", "Track")
    for seconds, kind, track in sorted(rows + [(seconds, "cut", "") for seconds in score.cuts]):
        events.add_row(f"{seconds:.2f}", kind, track)
    stdout_console.print("", events if events.rows else "No events.", "", sep="\n")


def print_comparison(comparison: Comparison) -> None:
    table = create_table(
        "", create_number_column("Before"), create_number_column("After"), create_number_column("Change"), ""
    )
    for name, means in comparison.means.items():
        table.add_row(
            format_metric_name(name),
            format_number(means.base),
            format_number(means.trained),
            format_relative_change(means),
            METRIC_DESCRIPTIONS[name],
        )
    stdout_console.print(table)
    _print_verdict(comparison)


def print_differences(comparison: Comparison) -> None:
    """Print the paired differences, B minus A, then the guards and the gain of B over A."""
    table = create_table("", *map(create_number_column, ("A", "B", "B - A", "95% interval", "Pairs")), "B is")
    for name, change in comparison.differences.items():
        if change is None:
            table.add_row(format_metric_name(name), "n/a", "n/a", "", "", "0")
            continue
        cells = (
            format_number(change.base),
            format_number(change.trained),
            f"{change.mean:+z.4f}",
            format_interval(change) or "n/a",
        )
        description = "" if comparison.mismatched_pairs else _describe_difference(name, change)
        table.add_row(format_metric_name(name), *cells, str(change.pairs), description)
    stdout_console.print(table, "", sep="\n")
    guards = [
        f"{name} {format_signed_percent(None if ratio is None else ratio - 1)}"
        for name, ratio in comparison.guards.items()
    ]
    print_line(f"Guards, which must stay within {GUARD_BAND:.0%}: {', '.join(guards)}.")
    _print_verdict(comparison)
    if comparison.videos < MIN_RELIABLE_PAIRS:
        print_line(f"With fewer than {MIN_RELIABLE_PAIRS} pairs the intervals are too narrow.")


def _describe_difference(name: str, change: Difference) -> str:
    """Return a word if the interval excludes zero and the difference is visible at four decimals."""
    if (
        change.low is None
        or change.high is None
        or change.low <= 0 <= change.high
        or not round(change.mean, 4)
    ):
        return ""
    if name in GUARDS:
        return "higher" if change.mean > 0 else "lower"
    return "better" if (change.mean > 0) == (name == "reward") else "worse"


def _print_verdict(comparison: Comparison) -> None:
    print_line(comparison.describe_verdict(), VERDICT_STYLES[comparison.verdict])
    if comparison.left_out:
        names = ", ".join(map(format_metric_name, comparison.left_out))
        print_line(f"Left out, with nothing to reduce in the base: {names}.")
