"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

from dynsc.utils.services import TOKEN_VARIABLE

PRESET_HELP = "detr or yolo for real footage, shapes for a plain background, or a preset file."
PresetName = Annotated[str | None, typer.Option(help=PRESET_HELP, show_default="detr, or the server's")]
Fps = Annotated[
    float | None, typer.Option(help="The frame rate of directories of frames and of .npy arrays.")
]
Device = Annotated[str, typer.Option(help="A torch device; auto is the first GPU, or else the CPU.")]
Devices = Annotated[
    str, typer.Option(help="A torch device, or a list such as cuda:2,cuda:3, whose least used one is taken.")
]
Server = Annotated[str | None, typer.Option(metavar="URL", help="Use a running reward server.")]
Detector = Annotated[
    str | None,
    typer.Option(help="Replaces the preset's: a transformers name or directory, or yolo:WEIGHTS.pt."),
]
Embedder = Annotated[
    str | None,
    typer.Option(help="Replaces the preset's: a transformers name or directory, or open_clip:ARCH/WEIGHTS."),
]
Classes = Annotated[str | None, typer.Option(help="Only these classes are subjects, as in person,car.")]
Host = Annotated[str, typer.Option(help=f"Any address but loopback needs {TOKEN_VARIABLE}.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
JsonObject = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
CacheDirectory = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A score cache that several commands can share.")
]
StageName = Annotated[
    str | None, typer.Option(help="A stage's name, such as nft-5s.", show_default="the last")
]
CheckpointName = Annotated[
    str | None,
    typer.Option(
        metavar="best|last|N",
        help="A stored checkpoint of the stage, whether or not its gain is valid.",
        show_default="the result with a valid gain",
    ),
]
