"""The `dynsc` command."""

from importlib import import_module
from typing import Annotated

import typer

from dynsc import __version__
from dynsc.utils.terminal import run_program

COMMANDS = (
    "train",
    "plan",
    "generate",
    "export",
    "score",
    "compare",
    "evaluate",
    "validate",
    "serve",
    "worker",
    "dashboard",
)

app = typer.Typer(
    help="Post-train video generators for subject consistency, and score any video for it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in COMMANDS:
    app.command(name)(import_module(f"dynsc_console.commands.{name}").run_command)


def print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dynsc {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    run_program(app, "dynsc")
