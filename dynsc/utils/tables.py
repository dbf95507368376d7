"""Reading selected columns of a csv, tsv, JSON or Markdown table, or a list, one row at a time."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from dynsc.errors import DynscError, get_first_line
from dynsc.utils import markdown

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
OTHER_TABLES = (".xlsx", ".xls", ".ods", ".parquet")
CAPTION = ("prompt", "caption", "text")
"""Common names of a column that describes a video."""
SEPARATORS = "\x1f,;\t|"
"""The first never occurs in text, so under a header of one column a comma is part of the cell."""
HEADER_LINES = 20
"""The header is among the first `HEADER_LINES` lines. Those above it are a title."""

Columns = Mapping[str, Sequence[str]]
"""Each column's name and its aliases, in lower case."""


class Row(NamedTuple):
    location: str
    """Where the row starts, counting from 1: "line 3", or "item 3" in a JSON document."""
    cells: dict[str, str]
    """Every requested column, without outer spaces. An empty cell, or an absent optional one, is ""."""


def read_table(path: Path, required: Columns, optional: Columns | None = None) -> Iterator[Row]:
    """Yield the `required` and `optional` columns of each non-empty row. Names are case-insensitive.

    With one required column, the file may be a list of its values. With two, it may be a JSON object that
    maps the first to the second.
    """
    if path.suffix.lower() in OTHER_TABLES:
        raise DynscError(f"can't read {path}; save it as csv, or as jsonl with one object on each line")
    schema = _TableSchema(path, required, {**required, **(optional or {})})
    with open_text(path) as file:
        language, lines = markdown.extract_code_blocks(file, path)
        first_lines = list(islice(lines, HEADER_LINES))
        lines = chain(first_lines, lines)
        suffix = f".{language}" if path.suffix.lower() not in TABLE_SUFFIXES and language else path.suffix
        match suffix := suffix.lower():
            case ".json" | ".jsonl" | ".ndjson" if _is_json_document(first_lines, suffix):
                yield from _read_json("".join(lines), schema)
            case ".json" | ".jsonl" | ".ndjson":
                yield from _read_json_lines(lines, schema)
            case _ if any(map(markdown.DELIMITER_ROW.fullmatch, first_lines)):
                yield from _read_separated(markdown.extract_table(lines), schema)
            case ".csv" | ".tsv":
                yield from _read_separated(lines, schema)
            case _ if len(required) > 1 or _starts_with_header(first_lines, schema):
                yield from _read_separated(lines, schema)
            case ".md" | ".markdown":
                yield from _read_list(markdown.extract_list(lines, path), schema)
            case _:
                yield from _read_list(lines, schema)


def resolve_relative_path(table: Path, cell: str) -> Path:
    """Resolve the path in `cell`, with either kind of slash, against the table's directory."""
    return table.parent / Path(cell.replace("\\", "/"))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise DynscError(f"can't read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DynscError(f"{path} is not UTF-8 text; save the file as UTF-8") from error


class _TableSchema(NamedTuple):
    path: Path
    required: Columns
    columns: Columns

    def find_candidates(self, header: Iterable[str]) -> dict[str, list[int]]:
        """Return the indices in `header` that match each column. A column's own name takes precedence."""
        names = [re.sub(r"[\s_-]+", "_", name.strip().strip("*`").casefold()) for name in header]
        candidates = {
            column: [index for index, name in enumerate(names) if name == column]
            or [index for index, name in enumerate(names) if name in aliases]
            for column, aliases in self.columns.items()
        }
        return {column: indices for column, indices in candidates.items() if indices}

    def find_indices(self, header: Sequence[str], location: str) -> dict[str, int]:
        candidates = self.find_candidates(header)
        for column, aliases in self.columns.items():
            if column in self.required and column not in candidates:
                names = " or ".join(f"'{name}'" for name in dict.fromkeys((column, *aliases)))
                raise self.create_error(
                    location, f"no column is named {names}; it has {str(list(header))[:200]}"
                )
            if len(candidates.get(column, ())) > 1:
                names = " and ".join(f"'{header[index]}'" for index in candidates[column])
                raise self.create_error(location, f"{names} could each be the {column}; keep one")
        return {column: index for column, [index] in candidates.items()}

    def create_row(self, location: str, cells: Mapping[str, str]) -> Row:
        if any("\0" in cell for cell in cells.values()):
            raise self.create_error(location, "the text has a NUL character; save the file as UTF-8 text")
        return Row(location, {column: cells.get(column, "").strip() for column in self.columns})

    def create_error(self, location: str, problem: str) -> DynscError:
        return DynscError(f"{self.path}, {location}: {problem}")


def _starts_with_header(lines: Iterable[str], schema: _TableSchema) -> bool:
    """Aliases are excluded, because a line of a list can start with "text, "."""
    first = next((line for line in lines if line.strip()), "")
    names = {name.strip().strip('"').casefold() for name in re.split(f"[{SEPARATORS}]", first)}
    return names.issuperset(schema.required)


def _is_json_document(lines: Iterable[str], suffix: str) -> bool:
    """Distinguish one JSON document from JSON Lines. Both occur under both suffixes."""
    first, second, *_ = *(line.strip() for line in lines if line.strip()), "", ""
    if suffix == ".json":
        return not (first.startswith("{") and first.endswith("}") and second.startswith("{"))
    return first.startswith("[")


def _read_list(lines: Iterable[str], schema: _TableSchema) -> Iterator[Row]:
    [column] = schema.required
    for number, text in enumerate(lines, 1):
        if text.strip():
            yield schema.create_row(f"line {number}", {column: text})


def _parse_json(text: str, first_line_number: int, schema: _TableSchema, hint: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        location = f"line {first_line_number + getattr(error, 'lineno', 1) - 1}"
        problem = getattr(error, "msg", "nested too deeply")
        raise schema.create_error(location, f"not JSON ({problem}); {hint}") from error


def _read_json_lines(lines: Iterable[str], schema: _TableSchema) -> Iterator[Row]:
    for number, text in enumerate(lines, 1):
        if text.strip():
            record = _parse_json(text.rstrip(), number, schema, "put one whole object on each line")
            yield _convert_record(record, f"line {number}", schema)


def _read_json(text: str, schema: _TableSchema) -> Iterator[Row]:
    document = _parse_json(text, 1, schema, "expected a list of objects")
    for number, record in enumerate(_list_records(document, schema), 1):
        if isinstance(record, str) and len(schema.required) == 1:
            record = dict.fromkeys(schema.required, record)
        yield _convert_record(record, f"item {number}", schema)


def _list_records(document: Any, schema: _TableSchema) -> list[Any]:
    """Return the records of a list, an object around one list, or an object keyed by the first column."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        first, *others = schema.required
        if len(lists) == 1 and not (others and any(isinstance(each, str) for each in lists[0])):
            return lists[0]
        if others:
            return [
                value | {first: key} if isinstance(value, dict) else {first: key, others[0]: value}
                for key, value in document.items()
            ]
    raise schema.create_error("line 1", "expected a list of objects, or an object that holds one such list")


def _convert_record(record: Any, location: str, schema: _TableSchema) -> Row:
    if not isinstance(record, dict):
        raise schema.create_error(location, "not an object with named fields")
    keys, cells = list(record), {}
    for column, index in schema.find_indices(keys, location).items():
        value = record[keys[index]]
        if isinstance(value, list) and len(value) == 1:  # caption files often hold a list of alternatives
            [value] = value
        if not isinstance(value, str | None):
            raise schema.create_error(
                location, f"'{keys[index]}' must be text or a finite number, not {json.dumps(value)[:60]}"
            )
        cells[column] = value or ""
    return schema.create_row(location, cells)


def _read_separated(file: Iterator[str], schema: _TableSchema) -> Iterator[Row]:
    first_lines = list(islice(file, HEADER_LINES))
    line = 1
    try:
        header_candidates = [
            (index, separator, next(csv.reader([text], delimiter=separator, skipinitialspace=True)))
            for index, text in enumerate(first_lines)
            if text.strip()
            for separator in SEPARATORS
        ]
        if not header_candidates:
            return
        index, separator, header = max(
            header_candidates, key=lambda candidate: len(schema.find_candidates(candidate[2]))
        )
        indices = schema.find_indices(header, f"line {index + 1}")
        width = max(number for number, name in enumerate(header, 1) if name.strip())
        # Spaces after a closing quote are ignored, like those before an opening one.
        lines = (text.rstrip(" \n") + "\n" for text in chain(first_lines[index + 1 :], file))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        line = index + 2
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise schema.create_error(
                    f"line {line}",
                    f"more cells than the header names; put quotes around text with {separator!r} in it",
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield schema.create_row(
                    f"line {line}",
                    {name: cells[column] for name, column in indices.items() if column < len(cells)},
                )
            line = index + 2 + reader.line_num
    except csv.Error as error:
        problem = get_first_line(error).replace(SEPARATORS[0], ",")
        raise schema.create_error(
            f"line {line}", f'{problem}; close each quote, and write one inside a cell as ""'
        ) from error
