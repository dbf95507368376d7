"""`dynsc dashboard`."""

__lazy_modules__ = ["dynsc_console.dashboard.app", "dynsc_reward_server.http_server"]

import os
from pathlib import Path
from typing import Annotated

import typer

from dynsc.utils.services import TOKEN_VARIABLE
from dynsc.utils.terminal import print_line
from dynsc_console.commands.options import Host, Port
from dynsc_console.dashboard.app import create_app
from dynsc_reward_server.http_server import bind_socket, get_url, serve_app


def run_command(
    directories: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Run directories, or directories that contain them."),
    ],
    host: Host = "127.0.0.1",
    port: Port = 8080,
    preset: Annotated[
        str | None, typer.Option(help="The preset that finds the tracks to draw.", show_default="each run's")
    ] = None,
    device: Annotated[str, typer.Option(help="The device of that preset's models.")] = "cpu",
) -> None:
    """Watch and compare runs in a browser."""
    token = os.environ.get(TOKEN_VARIABLE)
    app = create_app(directories, token, preset, device)
    with bind_socket(host, port, token) as listener:
        print_line(f"Dashboard at {get_url(listener)}")
        if token:
            print_line(f"Sign in with any name, and {TOKEN_VARIABLE} as the password.")
        serve_app(app, listener)
