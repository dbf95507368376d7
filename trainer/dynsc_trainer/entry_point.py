"""The trainer's entry point, shared by `dynsc.run_training`, `dynsc train` and `python -m dynsc_trainer`."""

__lazy_modules__ = [
    "dynsc.exchange.redis.exchange",
    "dynsc.runs.generator_cache",
    "dynsc_trainer.distributed",
    "dynsc_trainer.parallelism",
    "dynsc_trainer.runner",
]

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError
from dynsc.exchange.protocol import Exchange
from dynsc.exchange.redis.exchange import RedisExchange
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.recipes import load_recipe
from dynsc.runs.stage_results import get_stage_directory
from dynsc.runs.summary import RunSummary
from dynsc.utils.progress import ProgressCallback, log_progress
from dynsc.utils.services import SERVER_VARIABLE
from dynsc_trainer.distributed import init_distributed
from dynsc_trainer.monitoring.options import MonitoringOptions
from dynsc_trainer.parallelism import validate_parallelism
from dynsc_trainer.resuming import ResumeState
from dynsc_trainer.runner import run_stages

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    recipe: Recipe
    run: RunDirectory
    summary: RunSummary
    is_main_rank: bool

    @property
    def adapter_path(self) -> Path | None:
        """The last trained stage's adapter. None without a valid gain, or after full-weight training."""
        stage = self.recipe.stages[len(self.summary.stages) - 1]
        if not (stage.lora and self.summary.stages[-1].exported):
            return None
        return get_stage_directory(self.recipe, stage, self.run).adapter


class LocalServices(Protocol):
    """An in-process worker and reward server. The launcher supplies them, as the trainer imports neither."""

    def validate_scorer(self, recipe: Recipe, server: str | None) -> None:
        """Check the recipe's preset and terms against `server` or the in-process scorer, loading no model."""

    def start_worker(
        self, recipe: Recipe, run: RunDirectory, generators: "GeneratorCache", server: str | None
    ) -> AbstractContextManager[tuple[Exchange, str]]:
        """Start a worker on the device of `generators`. Yield its exchange, and its reward server's URL."""


def run_trainer(
    recipe: str | Path,
    output_directory: str | Path,
    overrides: Sequence[str] = (),
    *,
    device: str = "auto",
    server: str | None = None,
    redis: str | None = None,
    track: str = "",
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    open_progress: Callable[[int], AbstractContextManager[ProgressCallback]] = log_progress,
    local_services: LocalServices | None = None,
) -> TrainingResult:
    """Start or resume a run, on one rank or on each rank that torchrun started.

    `dynsc.run_training` documents the other arguments.

    Args:
        open_progress: Takes the total number of updates, and yields the progress callback.
        local_services: Required for an nft stage without `redis`.
    """
    run = RunDirectory(Path(output_directory))
    config = load_recipe(str(recipe), overrides, run)
    state = ResumeState.from_run(config, run)
    if server and redis:
        raise DynscError("with --redis the workers request the scores; give --server to dynsc worker")
    needs_local_worker = config.preset and not redis and not state.is_complete
    if needs_local_worker:
        if local_services is None:
            raise DynscError(
                "an nft stage needs workers: give --redis, or use dynsc train, which starts its own"
            )
        local_services.validate_scorer(config, server)
    monitored_server = os.environ.get(SERVER_VARIABLE) if redis else None
    monitoring = MonitoringOptions(track, metrics_port, metrics_host, monitored_server)

    with ExitStack() as stack:
        ranks, rank_device = stack.enter_context(init_distributed(device))
        generators, local_exchange = GeneratorCache(rank_device, run), None
        if stages := [
            each for each in config.stages[state.finished_count :] if each.fsdp or each.context_parallel > 1
        ]:
            generator, has_local_worker = generators(config.model), bool(needs_local_worker)
            validate_parallelism(
                config, stages, generator, ranks.world_size, has_local_worker=has_local_worker
            )
        if needs_local_worker and local_services:
            local_exchange, url = stack.enter_context(
                local_services.start_worker(config, run, generators, server)
            )
            monitoring = replace(monitoring, server=url)

        def open_exchange() -> AbstractContextManager[Exchange | None]:
            return RedisExchange(redis, run) if redis and ranks.is_main_rank else nullcontext(local_exchange)

        progress = open_progress(config.total_updates) if ranks.is_main_rank else nullcontext(lambda *_: None)
        try:
            with progress as on_progress:
                summary = run_stages(config, run, generators, open_exchange, on_progress, ranks, monitoring)
        except KeyboardInterrupt:
            if ranks.is_main_rank:
                logger.info("Interrupted. The same command resumes from the last checkpoint.")
            raise
    return TrainingResult(config, run, summary, ranks.is_main_rank)
