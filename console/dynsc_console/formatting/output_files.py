"""The output files of `dynsc score`, which replace only an earlier output of the same kind."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from dynsc.api.evaluation.tables import COUNTS, escape_csv_cell
from dynsc.errors import DynscError
from dynsc.results import METRICS, Score
from dynsc.utils.files import require_replaceable, write_atomically
from dynsc.video.images import IMAGE_SUFFIXES
from dynsc.video.search import VIDEO_SUFFIXES

SIGNATURES = {
    "--csv": (
        rb'"video","status","reward","sr","er","mad","ed","mrd","wfd","motion","subjects","size",'
        rb'"tracks","events","cuts","preset","calibrated","error"\r\n'
    ),
    "--report": rb"<!doctype html>\n.*?<title>Subject consistency: .*?</title>\n<style>",
}
"""How each option's file begins, in every release."""
GUARDS = ("motion", "subjects", "size")
COLUMNS = ("video", "status", "reward", *METRICS, *GUARDS, *COUNTS, "preset", "calibrated", "error")


@contextmanager
def open_output(path: Path, option: str, inputs: Sequence[str]) -> Iterator[TextIO]:
    """Yield a temporary file that replaces `path` if the block succeeds. An invalid `path` fails on entry."""
    target = path.resolve()
    # In `--csv *.mp4` the shell makes the first video the output, and it is then not among the inputs.
    if target.suffix.lower() in VIDEO_SUFFIXES + IMAGE_SUFFIXES:
        raise DynscError(f"{option} {path} is the name of a video or a frame; choose another")
    if path.exists():
        if not path.is_file():
            raise DynscError(f"{option} {path} is not a plain file")
        if any(Path(video).exists() and path.samefile(video) for video in inputs):
            raise DynscError(f"{option} {path} is one of the videos to score; choose another name")
    require_replaceable(target, SIGNATURES[option])
    with ExitStack() as stack:
        try:
            temporary_path = stack.enter_context(write_atomically(target))
            file = stack.enter_context(
                temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            )
        except OSError as error:
            raise DynscError(f"{option} {path} can't be written: {str(error.strerror).lower()}") from error
        yield file
        require_replaceable(target, SIGNATURES[option])  # scoring can take hours


def write_scores_csv(file: TextIO, scores: Iterable[Score]) -> None:
    # All text is quoted, so that a semicolon in a name starts no cell where that is the separator.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    for score in scores:
        cells = dict(score)
        cells |= dict(score.metrics) | dict(score.guards) | {name: len(cells[name]) for name in COUNTS}
        if score.status == "failed":
            cells |= dict.fromkeys(GUARDS + COUNTS)
        writer.writerow(escape_csv_cell(cells[name]) for name in COLUMNS)
