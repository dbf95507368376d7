"""Terminal output with control characters escaped, and a program's logging and error handling."""

import logging
import os
import sys
import traceback
import warnings
from importlib import import_module

import typer
from rich.console import Console

from dynsc.errors import DynscError, get_first_line

stdout_console = Console(markup=False, highlight=False, emoji=False)


def escape_control_characters(text: str) -> str:
    """Escape line breaks and terminal control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_line(text: str, style: str | None = None) -> None:
    """Print one line without wrapping, so that a path in it can be copied."""
    stdout_console.print(escape_control_characters(text), style=style, soft_wrap=True)


def print_error(text: str) -> None:
    print(f"error: {escape_control_characters(text)}", file=sys.stderr)


def print_warning(text: str) -> None:
    print(f"warning: {escape_control_characters(text)}", file=sys.stderr)


PACKAGE_NAMES = ("dynsc", "dynsc_console", "dynsc_reward_server", "dynsc_rollout_workers", "dynsc_trainer")
USER_ERRORS = (DynscError, OSError)
"""Reported without a traceback. Any other error is a bug in dynsc or in a library."""


def describe_error(error: BaseException) -> str:
    """Return a one-line description, which names the type unless it is one of `USER_ERRORS`."""
    return ("" if isinstance(error, USER_ERRORS) else f"{type(error).__name__}: ") + get_first_line(error)


class TerminalHandler(logging.Handler):
    """Prints INFO records to stdout, and warnings and errors to stderr, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            print_error(record.getMessage())
        elif record.levelno >= logging.WARNING:
            print_warning(record.getMessage())
        else:
            print_line(record.getMessage())
        if record.exc_info and record.exc_info[1]:
            traceback.print_exception(record.exc_info[1])


def configure_logging() -> None:
    """Send the log records of dynsc's packages to the terminal. Only programs call this."""
    for name in PACKAGE_NAMES:
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers = [TerminalHandler()]


def configure_library_output() -> None:
    """Hide the model libraries' notices and progress bars, except the bars of hub downloads on stderr."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # diffusers passes that deprecated argument on every hub request.
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument", UserWarning)
    # This only changes the default of tqdm's `disable`, which the hub client's download bars pass explicitly.
    os.environ.setdefault("TQDM_DISABLE", "1")
    os.environ.setdefault("TQDM_MININTERVAL", "1")
    # The hub client writes its bars to a pipe or a log file only if TQDM_POSITION is -1. tqdm reads its
    # variables on import, and would take that one as a line offset, so it is imported first.
    import_module("tqdm.std")
    os.environ.setdefault("TQDM_POSITION", "-1")


def run_program(app: typer.Typer, name: str) -> None:
    configure_library_output()
    configure_logging()
    try:
        app(prog_name=name)
    except USER_ERRORS as error:
        print_error(str(error))
        sys.exit(1)
