"""An evaluation as CSV, JSON, Markdown and LaTeX, and the cell texts that all displays share."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dynsc.api.evaluation.records import VideoRecord
from dynsc.api.evaluation.results import (
    Evaluation,
    LengthSection,
    MeanEstimate,
    TableColumn,
    TableRow,
)
from dynsc.api.evaluation.statistics import MIN_SIGNIFICANT_PROMPTS
from dynsc.utils.files import write_atomically, write_text
from dynsc.utils.terminal import escape_control_characters

GROUP_TITLES = {
    "consistency": "Subject consistency",
    "guards": "Guards",
    "whole_frame": "Whole-frame measures",
}
ARROWS = {"lower": " ↓", "higher": " ↑", None: ""}
LEGEND = (
    "Each mean has its 95% bootstrap interval over prompts. Rank is 1 plus the number of significantly "
    "better models; = marks a tie. Δ is the paired difference from the baseline; * marks a significant one: "
    f"its interval excludes 0, on at least {MIN_SIGNIFICANT_PROMPTS} prompts. "
    "With fewer than 20 prompts the intervals are too narrow."
)
SET_COLUMNS = ("diversity", "no_subjects", "fvd", "inception_score")
"""The columns that a single video has no value for."""
COUNTS = ("tracks", "events", "cuts")
FORMULA_PREFIXES = ("=", "+", "-", "@")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"↓": r"$\downarrow$", "↑": r"$\uparrow$", "Δ": r"$\Delta$"}
)


@dataclass(frozen=True)
class CellText:
    mean: str = "n/a"
    interval: str = ""
    rank: str = ""
    difference: str = ""
    difference_interval: str = ""
    change: str = ""
    """`better` or `worse`, for a significant difference in a ranked column."""


def format_cell(section: LengthSection, row: TableRow, column: TableColumn) -> CellText:
    """All cells of a column have the same decimals: about 3 significant digits of its largest mean."""
    cell = row.cells[column.name]
    if cell is None:
        return CellText()
    largest = max(abs(other.mean) for each in section.rows if (other := each.cells[column.name]))
    decimals = min(max(2 - math.floor(math.log10(largest or 1)), 0), 5)
    if column.group == "whole_frame" and largest <= 1:
        decimals = 4  # these measures differ in the third or fourth decimal

    def format_interval(estimate: MeanEstimate | None, sign: str = "") -> str:
        if estimate is None or estimate.low is None:
            return ""
        return f"[{estimate.low:{sign}z.{decimals}f}, {estimate.high:{sign}z.{decimals}f}]"

    rank = "" if cell.rank is None else f"#{cell.rank}{'=' * cell.is_tied}"
    difference = change = ""
    if cell.difference:
        difference = f"{cell.difference.mean:+z.{decimals}f}{'*' * cell.is_significant}"
        if cell.is_significant and column.better:
            change = "better" if (cell.difference.mean > 0) == (column.better == "higher") else "worse"
    mean = f"{cell.mean:z.{decimals}f}"
    return CellText(
        mean, format_interval(cell), rank, difference, format_interval(cell.difference, "+"), change
    )


def format_column_title(column: TableColumn) -> str:
    return column.title + ARROWS[column.better]


def group_columns(evaluation: Evaluation) -> dict[str, list[TableColumn]]:
    """Return the columns of each non-empty group, by its title."""
    groups = {
        title: [each for each in evaluation.columns if each.group == name]
        for name, title in GROUP_TITLES.items()
    }
    return {title: columns for title, columns in groups.items() if columns}


def describe_setup(evaluation: Evaluation) -> str:
    return f"Preset {evaluation.preset}, baseline {evaluation.baseline}. {LEGEND}"


def describe_gains(evaluation: Evaluation, section: LengthSection) -> list[str]:
    return [
        f"{model} against {evaluation.baseline}: {comparison.describe_verdict()}"
        for model, comparison in section.comparisons.items()
    ]


def write_tables(evaluation: Evaluation, videos: Sequence[VideoRecord], directory: Path) -> None:
    write_text(directory / "evaluation.json", evaluation.model_dump_json(indent=2, ensure_ascii=True))
    write_text(directory / "table.md", format_markdown(evaluation))
    write_text(directory / "table.tex", format_latex(evaluation))
    _write_csv(directory / "table.csv", _list_table_rows(evaluation))
    _write_csv(directory / "videos.csv", _list_video_rows(evaluation, videos))


def _list_text_rows(section: LengthSection, columns: Sequence[TableColumn]) -> Iterator[list[str]]:
    """Yield the header, and for each model its means and then its differences from the baseline."""
    yield ["Scenario", "Model", "Videos", "Unscored", *map(format_column_title, columns)]
    for row in section.rows:
        cells = [format_cell(section, row, column) for column in columns]
        counts = str(row.video_count), str(row.unscored_count)
        means = (" ".join(filter(None, (each.mean, each.interval, each.rank))) for each in cells)
        yield [row.scenario or "all", row.model, *counts, *means]
        if any(each.difference for each in cells):
            yield [
                "",
                "Δ",
                "",
                "",
                *(f"{each.difference} {each.difference_interval}".strip() for each in cells),
            ]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!]", r"\\\g<0>", escape_control_characters(text))


def format_markdown(evaluation: Evaluation) -> str:
    lines = [
        "# Evaluation",
        "",
        _escape_markdown(describe_setup(evaluation)),
    ]
    for section in evaluation.sections:
        lines += ["", f"## {section.title}"]
        for title, columns in group_columns(evaluation).items():
            header, *rows = (
                f"| {' | '.join(map(_escape_markdown, row))} |" for row in _list_text_rows(section, columns)
            )
            lines += ["", f"### {title}", "", header, "|---|---|" + "---:|" * (len(columns) + 2), *rows]
        lines += [
            line
            for text in describe_gains(evaluation, section)
            for line in ("", f"Gain of {_escape_markdown(text)}")
        ]
    if evaluation.unscored:
        lines += ["", "## Unscored videos", "", "| Model | Seconds | Video | Reason |", "|---|---|---|---|"]
        for video in evaluation.unscored:
            cells = video.model, f"{video.seconds:g}" if video.seconds else "", video.name, video.error
            lines.append(f"| {' | '.join(map(_escape_markdown, cells))} |")
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(LATEX_ESCAPES)


def format_latex(evaluation: Evaluation) -> str:
    lines = [r"% Requires \usepackage{booktabs,graphicx}."]
    for section in evaluation.sections:
        for title, columns in group_columns(evaluation).items():
            header, *rows = (
                " & ".join(map(_escape_latex, row)) + r" \\" for row in _list_text_rows(section, columns)
            )
            caption = f"{title}. {section.title}. {describe_setup(evaluation)}"
            lines += ["", r"\begin{table*}", r"\centering", rf"\caption{{{_escape_latex(caption)}}}"]
            lines += [r"\resizebox{\linewidth}{!}{%", rf"\begin{{tabular}}{{ll{'r' * (len(columns) + 2)}}}"]
            lines += [
                r"\toprule",
                header,
                r"\midrule",
                *rows,
                r"\bottomrule",
                r"\end{tabular}}",
                r"\end{table*}",
            ]
    return "\n".join(lines) + "\n"


def escape_csv_cell(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(cell, str) and (cell[:1].isspace() or cell.startswith(FORMULA_PREFIXES)):
        return f"'{cell}"
    return cell


def _write_csv(path: Path, rows: Iterable[dict[str, object]]) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for index, row in enumerate(rows):
            if index == 0:
                writer.writerow(row)
            writer.writerow(map(escape_csv_cell, row.values()))


def _get_format_fields(section: LengthSection) -> dict[str, object]:
    common = section.video_format
    width, height = common.size if common and common.size else (None, None)
    duration, fps = (round(common.duration_seconds, 3), common.fps) if common else (None, None)
    return {
        "seconds": section.seconds,
        "duration_seconds": duration,
        "fps": fps,
        "width": width,
        "height": height,
    }


def _list_table_rows(evaluation: Evaluation) -> Iterator[dict[str, object]]:
    for section in evaluation.sections:
        for row in section.rows:
            for name, cell in row.cells.items():
                fields = {
                    "model": row.model,
                    "scenario": row.scenario or "all",
                    **_get_format_fields(section),
                }
                fields |= {"videos": row.video_count, "unscored": row.unscored_count, "measure": name}
                fields |= {
                    key: getattr(cell, key, None) for key in (*MeanEstimate.model_fields, "rank", "is_tied")
                }
                difference = cell.difference if cell else None
                fields |= {
                    f"difference_{key}": getattr(difference, key, None) for key in MeanEstimate.model_fields
                }
                yield fields | {"is_significant": cell.is_significant if cell and difference else None}


def _list_video_rows(evaluation: Evaluation, videos: Sequence[VideoRecord]) -> Iterator[dict[str, object]]:
    formats = {section.seconds: _get_format_fields(section) for section in evaluation.sections}
    names = [column.name for column in evaluation.columns if column.name not in SET_COLUMNS]
    for video in videos:
        score, values = video.score, {}
        if score:
            values = video.measures | dict(score.metrics) | dict(score.guards) | {"reward": score.reward}
            values |= {name: len(getattr(score, name)) for name in COUNTS}
        fields: dict[str, object] = {
            "model": video.model,
            "video": video.name,
            "prompt": video.prompt,
            "scenario": video.scenario,
        }
        fields |= formats[video.seconds] | {"status": video.status}
        yield fields | {name: values.get(name) for name in (*names, *COUNTS)} | {"error": video.error}
