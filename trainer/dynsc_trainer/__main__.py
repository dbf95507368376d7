"""The trainer alone, for workers that join through Redis: `python -m dynsc_trainer`, or under torchrun."""

import typer

from dynsc.utils.services import REDIS_VARIABLE
from dynsc.utils.terminal import run_program
from dynsc_trainer.cli import create_train_command
from dynsc_trainer.entry_point import run_trainer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(create_train_command(run_trainer, redis_variable=REDIS_VARIABLE))

if __name__ == "__main__":
    run_program(app, "python -m dynsc_trainer")
