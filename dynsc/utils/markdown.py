"""Markdown around a list or a table, as language models write it."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from dynsc.errors import DynscError

PREAMBLE_LINES = 20
"""The opening fence is among the first `PREAMBLE_LINES` lines."""
FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\s*([\w+-]*)\s*")
DELIMITER_ROW = re.compile(r"(?=.*\|)(?=.*-)[\s|:-]+")
LIST_ITEM = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+(\S.*)", re.DOTALL)
HEADING_OR_RULE = re.compile(r"\s*(?:#{1,6}\s.*|[-=*_\s]+)", re.DOTALL)


def extract_code_blocks(file: Iterator[str], path: Path) -> tuple[str, Iterator[str]]:
    """Return the first fence's language and the lines, of which those outside any fences are blanked."""
    first_lines = list(islice(file, PREAMBLE_LINES))
    quote_count = 0
    for line in first_lines:
        # After an odd number of quotes, the line is part of a CSV cell.
        if (fence := FENCE.fullmatch(line)) and quote_count % 2 == 0:
            return fence[1].lower(), _blank_outside_fences(chain(first_lines, file), path)
        quote_count += line.count('"')
    return "", chain(first_lines, file)


def _blank_outside_fences(lines: Iterable[str], path: Path) -> Iterator[str]:
    opening_line, ignored_count = None, 0
    for number, line in enumerate(lines, 1):
        if FENCE.fullmatch(line):
            opening_line = None if opening_line else number
            yield "\n"
        elif opening_line:
            yield line
        else:
            ignored_count += bool(line.strip())
            yield "\n"
    if opening_line:
        raise DynscError(f"{path}, line {opening_line}: the code fence is not closed; close or remove it")
    _warn_of_ignored_lines(path, ignored_count, "code fences")


def _warn_of_ignored_lines(path: Path, line_count: int, container: str) -> None:
    if line_count:
        logging.getLogger(__name__).warning("%s: ignored %d line(s) outside %s.", path, line_count, container)


def extract_table(lines: Iterable[str]) -> Iterator[str]:
    """Return the header and rows of a pipe table. Every other line becomes blank."""
    return (line if "|" in line and not DELIMITER_ROW.fullmatch(line) else "\n" for line in lines)


def extract_list(lines: Iterable[str], path: Path) -> list[str]:
    """Return the text of the list items or, if there are none, every line but headings."""
    content = ["" if HEADING_OR_RULE.fullmatch(line) else line for line in lines]
    if not any(map(LIST_ITEM.fullmatch, content)):
        return content
    items, item_index, ignored_count = [""] * len(content), None, 0
    for index, line in enumerate(content):
        if item := LIST_ITEM.fullmatch(line):
            items[index], item_index = item[1], index
        elif line.strip() and item_index is not None:
            items[item_index] += " " + line  # a wrapped item
        else:
            item_index = None
            ignored_count += bool(line.strip())
    _warn_of_ignored_lines(path, ignored_count, "list items")
    return items
