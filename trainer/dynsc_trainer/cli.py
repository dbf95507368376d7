"""The `train` command, and the arguments that other commands share with it."""

__lazy_modules__ = ["dynsc.config.recipe", "dynsc.runs.stage_results", "dynsc.utils.progress"]

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dynsc.config.recipe import get_stage_name
from dynsc.errors import DynscError
from dynsc.runs.stage_results import get_stage_directory
from dynsc.utils.progress import show_progress_bar
from dynsc.utils.terminal import print_line

if TYPE_CHECKING:
    from dynsc.metrics.gain import Comparison
    from dynsc_trainer.dry_run import DryRunResult
    from dynsc_trainer.entry_point import TrainingResult

RecipeName = Annotated[
    str, typer.Argument(help="A YAML file, or a shipped recipe such as demo or wan-1.3b-5s.")
]
Overrides = Annotated[list[str] | None, typer.Argument(help="Recipe keys to override, as key=value.")]
TRACK_OPTION = typer.Option(
    metavar="LIST",
    envvar="DYNSC_TRACK",
    help="Also log to tensorboard, wandb (which uploads) or wandb-offline.",
    show_default=False,
)


def create_metrics_port_option(variable: str | None = None) -> Any:
    description = "Serve Prometheus metrics on this port; 0 selects a free one."
    return typer.Option(min=0, max=65535, envvar=variable, help=description)


def create_metrics_host_option(variable: str | None = None) -> Any:
    return typer.Option(envvar=variable, help="The address that the metrics endpoint binds to.")


def print_verdict(comparison: "Comparison") -> None:
    print_line(comparison.describe_verdict())


def get_dry_run_directory(recipe: str, run_directory: Path | None) -> Path:
    """Return a sibling of `run_directory`, so that the same command can later start the run there."""
    if run_directory is None:
        run_directory = Path("runs", Path(recipe).name.removesuffix(".yaml").removesuffix(".yml"))
    elif run_directory.name in ("", ".."):
        run_directory = run_directory.resolve()
    return run_directory.parent / f"{run_directory.name}-dry-run"


def create_train_command(
    run_training: "Callable[..., TrainingResult]",
    print_comparison: "Callable[[Comparison], None]" = print_verdict,
    redis_variable: str | None = None,
    dry_run_training: "Callable[..., DryRunResult] | None" = None,
    print_dry_run: "Callable[[DryRunResult], None] | None" = None,
) -> Callable[..., None]:
    """Return the typer command.

    Args:
        run_training: Has the signature of `run_trainer`.
        print_comparison: Prints the report of an nft stage.
        redis_variable: The environment variable that supplies `--redis`, if any.
        dry_run_training: Has the signature of `dynsc.dry_run_training`. Without it `--dry-run` is an error.
        print_dry_run: Prints its result.
    """
    dry_run_option = typer.Option(
        "--dry-run",
        help="Run every stage briefly, and report memory, projected time and rollouts in DIR-dry-run.",
        hidden=dry_run_training is None,
    )
    redis_option = typer.Option(
        metavar="URL", envvar=redis_variable, help="Send the rollouts to workers that join through Redis."
    )

    def train(
        recipe: RecipeName,
        overrides: Overrides = None,
        out: Annotated[
            Path | None, typer.Option(metavar="DIR", help="The run directory. The same command resumes.")
        ] = None,
        dry_run: Annotated[bool, dry_run_option] = False,
        server: Annotated[
            str | None, typer.Option(metavar="URL", help="Use a running reward server.")
        ] = None,
        redis: Annotated[str | None, redis_option] = None,
        device: Annotated[str, typer.Option(help="A torch device, or one per rank: cuda:0,cuda:1.")] = "auto",
        track: Annotated[str, TRACK_OPTION] = "",
        # Only the trainer reads these variables, or a worker started from the same shell would bind its port.
        metrics_port: Annotated[int | None, create_metrics_port_option("DYNSC_METRICS_PORT")] = None,
        metrics_host: Annotated[str, create_metrics_host_option("DYNSC_METRICS_HOST")] = "127.0.0.1",
    ) -> None:
        """Train a recipe, on one rank or on all that torchrun started."""
        if dry_run:
            if redis or not (dry_run_training and print_dry_run):
                raise DynscError("--dry-run starts its own workers: use dynsc train, without --redis")
            directory = get_dry_run_directory(recipe, out)
            measurement = dry_run_training(
                recipe,
                directory,
                overrides or (),
                device=device,
                server=server,
                open_progress=show_progress_bar,
            )
            if measurement.is_main_rank:
                print_dry_run(measurement)
            return
        if out is None:
            raise typer.BadParameter("it is required, except with --dry-run", param_hint="'--out'")
        result = run_training(
            recipe,
            out,
            overrides or (),
            device=device,
            server=server,
            redis=redis,
            track=track,
            metrics_port=metrics_port,
            metrics_host=metrics_host,
            open_progress=show_progress_bar,
        )
        if result.is_main_rank:
            print_training_result(result, print_comparison)

    return train


def print_training_result(result: "TrainingResult", print_comparison: "Callable[[Comparison], None]") -> None:
    """Print each finished stage's report and the paths of its outputs."""
    for stage, summary in zip(result.recipe.stages, result.summary.stages, strict=False):
        name, directory = get_stage_name(stage), get_stage_directory(result.recipe, stage, result.run)
        if len(result.recipe.stages) > 1:
            print_line("")
            print_line(f"Stage {name}", "bold underline")
        if summary.stop:
            print_line(str(summary.stop), "bold red" if summary.has_collapsed else None)
        if summary.comparison:
            title = (
                f"Update {summary.update} of {summary.updates} against the base model, on held-out prompts:"
            )
            print_line(title, "bold")
            print_comparison(summary.comparison)
        else:
            print_line(f"Validation loss: {summary.validation_loss:.4f}")
        for retention in summary.shorter:
            print_line(
                f"Retention at {retention.clip_seconds:g} s, on the report of {retention.stage}:", "bold"
            )
            print_verdict(retention.comparison)
        if summary.exported:
            print_line(f"Adapter: {directory.adapter}" if stage.lora else f"Model: {directory.model}")
        else:
            options = f"--stage {name} --checkpoint {summary.update}"
            print_line(
                f"No adapter was exported. To use these weights anyway, give export or generate {options}"
            )
        if directory.side_by_side.exists():
            print_line(f"Side-by-side video: {directory.side_by_side}")
    print_line(f"Summary: {result.run.summary}")
