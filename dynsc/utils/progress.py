"""Progress reporting: a bar on a terminal, and log lines elsewhere."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dynsc.utils.terminal import escape_control_characters, stdout_console

ProgressCallback = Callable[[int, str], None]
"""Takes the number of completed items, and a status."""

MAX_LOG_LINES = 50

logger = logging.getLogger(__name__)


@contextmanager
def _track_progress(total: int, *, show_bar: bool) -> Iterator[ProgressCallback]:
    status_column = TextColumn("left  {task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), status_column
    with Progress(
        *columns, console=stdout_console, speed_estimate_period=math.inf, disable=not show_bar
    ) as bar:
        task_id, has_started = bar.add_task("loading", total=total), False

        def report_progress(completed: int, status: str) -> None:
            nonlocal has_started
            is_status_change = not has_started or completed == bar.tasks[0].completed
            if not has_started:  # items from before a resume must not enter the speed estimate
                bar.reset(task_id, completed=completed)
                has_started = True
            bar.update(task_id, completed=completed, description=escape_control_characters(status))
            if not show_bar and (is_status_change or completed % math.ceil(total / MAX_LOG_LINES) == 0):
                seconds = bar.tasks[0].time_remaining
                remaining = f", {timedelta(seconds=seconds)} left" if seconds else ""
                logger.info("%d/%d %s%s", completed, total, status, remaining)

        yield report_progress


def log_progress(total: int) -> AbstractContextManager[ProgressCallback]:
    """Report progress through `logging`, at about `MAX_LOG_LINES` of the `total` items."""
    return _track_progress(total, show_bar=False)


def show_progress_bar(total: int) -> AbstractContextManager[ProgressCallback]:
    """Show a bar over `total` items if stdout is a terminal, and log otherwise."""
    return _track_progress(total, show_bar=stdout_console.is_terminal)
