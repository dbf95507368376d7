"""`dynsc plan`."""

__lazy_modules__ = ["dynsc_console.formatting.plan", "dynsc_console.launcher"]

from typing import Annotated

import typer

from dynsc_console.commands.options import JsonObject, Server
from dynsc_console.formatting.plan import print_plan
from dynsc_console.launcher import plan_recipe
from dynsc_trainer.cli import Overrides, RecipeName


def run_command(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, metavar="N", help="The number of GPUs.")] = 1,
    gpu_memory: Annotated[float, typer.Option(min=1, metavar="GB", help="The memory of each GPU.")] = 80,
    server: Server = None,
    as_json: JsonObject = False,
) -> None:
    """Check a recipe, and estimate its time, memory and disk. It reads no weights."""
    plan = plan_recipe(recipe, overrides or (), gpus=gpus, gpu_memory_gb=gpu_memory, server=server)
    if as_json:
        print(plan.model_dump_json(ensure_ascii=True))
    else:
        print_plan(plan)
