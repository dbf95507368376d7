"""An evaluation as terminal tables."""

from collections.abc import Sequence

from rich.table import Column
from rich.text import Text

from dynsc.api.evaluation.results import Evaluation, LengthSection, TableColumn, TableRow
from dynsc.api.evaluation.tables import (
    describe_gains,
    describe_setup,
    format_cell,
    format_column_title,
    group_columns,
)
from dynsc.utils.terminal import escape_control_characters, print_line, stdout_console
from dynsc_console.formatting.tables import create_number_column, create_table

CELL_WIDTH = 22
MAX_NAME_WIDTH = 24
CHANGE_STYLES = {"better": "green", "worse": "red", "": ""}


def print_evaluation(evaluation: Evaluation) -> None:
    """Print every column for all scenarios together, and the reward for each scenario."""
    for section in evaluation.sections:
        print_line("")
        print_line(section.title, "bold underline")
        rows = [row for row in section.rows if row.scenario is None]
        counts = (f"{row.model} {row.video_count - row.unscored_count}" for row in rows)
        print_line(f"Scored, of {rows[0].video_count} each: {', '.join(counts)}")
        for columns in group_columns(evaluation).values():
            _print_grid(section, {format_column_title(column): (rows, column) for column in columns})
        reward = next(column for column in evaluation.columns if column.name == "reward")
        scenarios = dict.fromkeys(row.scenario for row in section.rows if row.scenario)
        scenario_rows = {name: [row for row in section.rows if row.scenario == name] for name in scenarios}
        _print_grid(section, {f"Reward, {name}": (each, reward) for name, each in scenario_rows.items()})
        print_line("")
        for line in describe_gains(evaluation, section):
            print_line(line)
    print_line("")
    stdout_console.print(escape_control_characters(describe_setup(evaluation)), style="dim")


def _print_grid(section: LengthSection, columns: dict[str, tuple[Sequence[TableRow], TableColumn]]) -> None:
    """Print a row per model, in as many tables as the terminal's width requires."""
    models = list(dict.fromkeys(row.model for row in section.rows))
    name_width = min(max(map(len, models)), MAX_NAME_WIDTH)
    titles, step = list(columns), max(1, (stdout_console.width - name_width - 2) // CELL_WIDTH)
    for start in range(0, len(titles), step):
        selected = titles[start : start + step]
        headers = (create_number_column(escape_control_characters(title)) for title in selected)
        table = create_table(Column("Model", overflow="fold", max_width=MAX_NAME_WIDTH), *headers)
        for index, model in enumerate(models):
            cells = [format_cell(section, columns[title][0][index], columns[title][1]) for title in selected]
            means = (
                Text.assemble(f"{each.mean} {each.rank}".strip(), (f"\n{each.interval}", "dim"))
                for each in cells
            )
            table.add_row(escape_control_characters(model), *means)
            if any(each.difference for each in cells):
                differences = (
                    Text.assemble(
                        (each.difference, CHANGE_STYLES[each.change]),
                        (f"\n{each.difference_interval}", "dim"),
                    )
                    for each in cells
                )
                table.add_row("  Δ", *differences)
        stdout_console.print("", table, sep="\n")
