"""Experiment trackers: TensorBoard and Weights & Biases."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from dynsc.config.recipe import Recipe
from dynsc.errors import get_first_line
from dynsc.runs.directory import RunDirectory
from dynsc.utils.schema import flatten_mapping

CLOSE_TIMEOUT_SECONDS = 60.0
WANDB_PRIVACY_SETTINGS = {"x_disable_meta": True, "console": "off", "disable_git": True, "disable_code": True}
"""W&B would otherwise upload the command line and the output, which may contain a password."""

Scalars = dict[str, float]
ScalarWriter = Callable[[Scalars, int], None]
"""Takes the values by tag, and the step."""

logger = logging.getLogger(__name__)


def flatten_scalars(values: Mapping[str, Any]) -> Scalars:
    """Return the numbers of a nested mapping, under tags such as `evaluation/gain/mean`."""
    return {
        tag: float(value) for tag, value in flatten_mapping(values, "/") if isinstance(value, int | float)
    }


def summarize_comparison(comparison: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tracked values. An invalid gain has its own tag, so that no chart shows it as a result."""
    is_valid = not comparison["faults"]
    return {
        "valid": is_valid,
        "gain" if is_valid else "invalid_gain": comparison["gain"],
        "guards": comparison["guards"],
        "means": {name: change["trained"] for name, change in comparison["means"].items()},
    }


@contextmanager
def open_tensorboard(run_root: Path, purge_step: int | None) -> Iterator[ScalarWriter]:
    """TensorBoard hides the events of earlier starts from `purge_step` on."""
    tensorboard = import_module("torch.utils.tensorboard")
    with tensorboard.SummaryWriter(run_root / "tensorboard", purge_step=purge_step) as writer:

        def write_scalars(scalars: Scalars, step: int) -> None:
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step)
            writer.flush()

        yield write_scalars


@contextmanager
def open_wandb(run_root: Path, recipe: Recipe, *, offline: bool) -> Iterator[ScalarWriter]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    with import_module("wandb").init(
        project=os.environ.get("WANDB_PROJECT", "dynsc"),
        name=os.environ.get("WANDB_NAME", run_root.name),
        group=os.environ.get("WANDB_RUN_GROUP", run_root.name),
        dir=run_root,
        config=recipe.model_dump(mode="json"),
        mode="offline" if offline else None,
        settings=WANDB_PRIVACY_SETTINGS | {"quiet": True, "login_timeout": CLOSE_TIMEOUT_SECONDS},
    ) as wandb_run:
        yield lambda scalars, step: wandb_run.log(scalars, step=step)


class ExperimentTracker:
    """Writes on its own thread, so that a failed or blocked tracker does not affect the run."""

    def __init__(self, name: str, recipe: Recipe, run: RunDirectory) -> None:
        self._name, self._recipe, self._run = name, recipe, run
        self._queue: SimpleQueue[tuple[int, Scalars] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._write_queue, name=name, daemon=True)
        self._thread.start()

    def log_values(self, update: int, values: Mapping[str, Any]) -> None:
        if self._thread.is_alive():
            self._queue.put((update, flatten_scalars(values)))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _write_queue(self) -> None:
        write_scalars = None
        try:
            with ExitStack() as stack:
                while entry := self._queue.get():
                    update, scalars = entry
                    write_scalars = write_scalars or stack.enter_context(self._open_writer(update, scalars))
                    write_scalars(scalars, update)
        except Exception as error:
            logger.warning(
                "The run continues without %s, which failed: %s", self._name, get_first_line(error)
            )

    def _open_writer(self, first_update: int, scalars: Scalars) -> AbstractContextManager[ScalarWriter]:
        root = self._run.root.resolve()
        if self._name != "tensorboard":
            return open_wandb(root, self._recipe, offline=self._name == "wandb-offline")
        # A resumed run repeats the updates since its checkpoint. A report has no `seconds`.
        return open_tensorboard(root, first_update if "seconds" in scalars else None)
