"""Starting or resuming a recipe in a run directory, one stage after another."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial

from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.config.sft import SftStage
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.protocol import Exchange
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.recipe_paths import make_paths_absolute
from dynsc.runs.stage_results import PolicyFiles, get_stage_directory, restore_default_result
from dynsc.runs.summary import RunSummary, StageSummary
from dynsc.utils.progress import ProgressCallback
from dynsc_trainer.context import StageContext
from dynsc_trainer.distributed import SINGLE_PROCESS, RankGroup
from dynsc_trainer.inputs import RunInputs, check_stored_weights
from dynsc_trainer.loop import StageTrainer, run_stage
from dynsc_trainer.monitoring.monitor import Monitor
from dynsc_trainer.monitoring.options import STATUS_ONLY, MonitoringOptions
from dynsc_trainer.nft.report import evaluate_retention, warn_of_small_reports
from dynsc_trainer.nft.stage import NftStageTrainer
from dynsc_trainer.resuming import ResumeState, reopen_stage, require_same_inputs
from dynsc_trainer.sft.datasets import open_dataset
from dynsc_trainer.sft.trainer import SftTrainer
from dynsc_trainer.worker_pool import WorkerPool


def run_stages(
    recipe: Recipe,
    run: RunDirectory,
    generators: GeneratorCache,
    open_exchange: Callable[[], AbstractContextManager[Exchange | None]],
    on_progress: ProgressCallback,
    ranks: RankGroup = SINGLE_PROCESS,
    monitoring: MonitoringOptions = STATUS_ONLY,
) -> RunSummary:
    """Train the unfinished stages of `recipe`. Nothing is written before its inputs are validated.

    Args:
        open_exchange: Opens this rank's exchange, or gives None on a rank without one.
        on_progress: Receives the number of completed updates over all stages, and a status.
    """
    inputs = RunInputs.from_recipe(recipe, ResumeState.from_run(recipe, run), generators)
    monitor, stored_recipe = Monitor(recipe, run, monitoring), make_paths_absolute(recipe)
    on_main_rank = ranks.run_on_main_rank
    with ExitStack() as stack:
        on_main_rank(lambda: stack.enter_context(monitor.serve_metrics()))
        on_main_rank(lambda: stack.enter_context(run.acquire_lock(stored_recipe, inputs.fingerprints)))
        state = ResumeState.from_run(recipe, run)  # another trainer may have held the lock in between
        on_main_rank(partial(require_same_inputs, run, inputs.used_fingerprints))
        for stage in recipe.stages[: state.finished_count]:
            on_main_rank(partial(restore_default_result, recipe, stage, run))
        if state.is_complete:
            return RunSummary.read(run.summary)
        for stage in recipe.stages:
            on_main_rank(partial(check_stored_weights, recipe, stage, run))
        on_main_rank(lambda: stack.enter_context(monitor.run_heartbeat()))

        workers, server_fingerprints = None, {}
        if recipe.preset:
            exchange = stack.enter_context(open_exchange())
            monitor.watch_exchange(exchange)
            weight_fingerprints = {recipe.model: inputs.fingerprints["weights"]}
            workers = WorkerPool(exchange, ArtifactStore(run.artifacts), ranks, weight_fingerprints)
            workers.validate_server(recipe)
            server_fingerprints = workers.get_server_fingerprints(recipe)
        with monitor.preserve_status_on_error():
            if state.started_count:
                on_main_rank(partial(require_same_inputs, run, server_fingerprints))
            if state.extended_stage:
                on_main_rank(partial(reopen_stage, run, state.extended_stage))
        on_main_rank(partial(run.write_recipe, stored_recipe, inputs.fingerprints | server_fingerprints))

        runner = _StageRunner(recipe, run, ranks, generators, inputs, workers, monitor, on_progress)
        runner.validate_later_datasets(state.finished_count + 1)
        if ranks.is_main_rank:
            warn_of_small_reports(recipe.stages[state.finished_count :])
        summary = RunSummary.from_stages(runner.train_stages())
        on_main_rank(partial(summary.write, run.summary))
        return summary


@dataclass(frozen=True)
class _StageRunner:
    recipe: Recipe
    run: RunDirectory
    ranks: RankGroup
    generators: GeneratorCache
    inputs: RunInputs
    workers: WorkerPool | None
    monitor: Monitor
    on_progress: ProgressCallback

    def validate_later_datasets(self, first_index: int) -> None:
        """Opening a dataset scans its videos, and raises if too few are usable."""
        recipe, policy = self.recipe, PolicyFiles(self.recipe.model, None, None)
        for stage in recipe.stages[first_index:]:
            if isinstance(stage, SftStage):
                context = StageContext(
                    recipe, stage, self.run, self.ranks, policy, self.generators(recipe.model)
                )
                open_dataset(context, stage, self.monitor.set_activity)

    def train_stages(self) -> list[StageSummary]:
        """Train each stage that has no result, until the last stage or a collapse."""
        summaries: list[StageSummary] = []
        for stage in self.recipe.stages:
            result_path = get_stage_directory(self.recipe, stage, self.run).result
            if not self.ranks.run_on_main_rank(result_path.exists):
                summary = self._train_stage(stage, summaries)
                self.ranks.run_on_main_rank(partial(summary.write, result_path))
                if self.workers:
                    self.workers.delete_artifacts()
                if not stage.lora:
                    self.generators.evict_generator()
            summaries.append(StageSummary.read(result_path))
            if summaries[-1].has_collapsed:
                break
        return summaries

    def _train_stage(self, stage: AnyStage, earlier_stages: list[StageSummary]) -> StageSummary:
        recipe, name = self.recipe, get_stage_name(stage)
        context = StageContext.from_recipe(recipe, stage, self.run, self.ranks, self.generators)
        update_offset = sum(map(recipe.get_update_count, recipe.stages[: len(earlier_stages)]))

        def report_progress(update: int, status: str) -> None:
            self.on_progress(
                update_offset + update, f"{name}: {status}" if len(recipe.stages) > 1 else status
            )

        def create_trainer(set_status: Callable[[str], None]) -> StageTrainer:
            if isinstance(stage, NftStage):
                assert self.workers
                return NftStageTrainer(context, stage, self.inputs.prompts[name], self.workers)
            return SftTrainer(context, stage, set_status)

        summary = run_stage(create_trainer, context, earlier_stages, report_progress, self.monitor)
        if self.workers:
            start_time = time.monotonic()
            summary.shorter = list(evaluate_retention(context, self.inputs.prompts, self.workers))
            summary.seconds = round((summary.seconds or 0) + time.monotonic() - start_time, 1)
        return summary
