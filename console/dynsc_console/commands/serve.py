"""`dynsc serve`."""

__lazy_modules__ = ["dynsc.api.scoring", "dynsc_console.launcher", "dynsc_reward_server.settings"]

from typing import Annotated

import typer

from dynsc.api.scoring import ScorerOptions
from dynsc.errors import DynscError
from dynsc_console.commands.options import PRESET_HELP, Classes, Detector, Devices, Embedder, Host, Port
from dynsc_console.launcher import serve_rewards
from dynsc_reward_server.settings import ServerSettings
from dynsc_trainer.cli import Overrides


def run_command(
    overrides: Overrides = None,
    preset: Annotated[str | None, typer.Option(help=PRESET_HELP, show_default="detr")] = None,
    recipe: Annotated[
        str | None,
        typer.Option(help="Use this recipe's preset and scorer keys, after any key=value overrides."),
    ] = None,
    detector: Detector = None,
    embedder: Embedder = None,
    classes: Classes = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    device: Devices = "auto",
    clip: Annotated[
        str | None,
        typer.Option(metavar="ARCH/WEIGHTS", help="An open_clip model; adds the term prompt_match."),
    ] = None,
    videoalign: Annotated[
        str | None, typer.Option(metavar="DIR", help="A VideoAlign checkpoint; adds the videoalign terms.")
    ] = None,
    function: Annotated[
        list[str] | None,
        typer.Option(metavar="TERM=FILE.py:FUNCTION", help="Adds a term of your own. Give it once for each."),
    ] = None,
    terms: Annotated[str, typer.Option(help="For /compute requests that give no terms.")] = "dynsc",
    fps: Annotated[float | None, typer.Option(help="For /compute requests that give no frame rate.")] = None,
    queue: Annotated[int, typer.Option(min=1, help="Requests held at once; the next gets 429.")] = 128,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Videos scored at once.", show_default="4, or 1 for shapes")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=0, help="Frames in a batch that videos share.", show_default="8 on a GPU; 0, none, on a CPU"
        ),
    ] = None,
) -> None:
    """Start the reward server."""
    serve_rewards(
        ScorerOptions(preset, device=device, detector=detector, embedder=embedder, classes=classes),
        ServerSettings(queue, threads, terms, fps),
        host=host,
        port=port,
        recipe=recipe,
        overrides=overrides or (),
        clip=clip,
        videoalign=videoalign,
        functions=_parse_functions(function or []),
        batch_size=batch,
    )


def _parse_functions(arguments: list[str]) -> dict[str, str]:
    functions: dict[str, str] = {}
    for argument in arguments:
        name, _, location = (part.strip() for part in argument.partition("="))
        if not location or name.lower() in functions:
            raise DynscError(
                f"--function {argument}: give each term a name of its own, as in mine=file.py:score"
            )
        functions[name.lower()] = location
    return functions
