"""`dynsc worker`."""

__lazy_modules__ = ["dynsc_console.launcher"]

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from dynsc.utils.services import REDIS_VARIABLE, SERVER_VARIABLE
from dynsc.utils.terminal import print_line
from dynsc_console.commands.options import Devices
from dynsc_console.launcher import run_worker
from dynsc_trainer.cli import create_metrics_host_option, create_metrics_port_option


def run_command(
    run_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The trainer's run directory, shared with it.")
    ],
    redis: Annotated[str, typer.Option(metavar="URL", envvar=REDIS_VARIABLE, help="The trainer's Redis.")],
    server: Annotated[str, typer.Option(metavar="URL", envvar=SERVER_VARIABLE, help="The reward server.")],
    device: Devices = "auto",
    metrics_port: Annotated[int | None, create_metrics_port_option()] = None,
    metrics_host: Annotated[str, create_metrics_host_option()] = "127.0.0.1",
) -> None:
    """Sample and score a run's videos until the run has finished."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    run_worker(run_directory, redis, server, device, metrics_host, metrics_port)
    print_line(f"The run in {run_directory} has finished.")
