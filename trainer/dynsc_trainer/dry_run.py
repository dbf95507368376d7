"""A dry run: every stage of a recipe at full video size but with minimal batches, in a temporary run.

Each stage makes a warm-up update, which compiles kernels and allocates the optimizer's state, and then a
timed one. The timed update scales the plan's estimate into a projection for the same devices.
"""

import json
import logging
import math
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel

from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.config.sft import BUILTIN_SHAPES, SftStage
from dynsc.generators.families.registry import load_generator
from dynsc.results import Score
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.rollout_previews import PreviewSide, get_preview_video, list_rollout_previews
from dynsc.runs.stage_results import get_stage_directory
from dynsc.runs.summary import VersionedDocument
from dynsc.utils.files import remove_path, write_atomically
from dynsc.utils.progress import ProgressCallback
from dynsc_trainer.distributed import RankGroup, init_distributed
from dynsc_trainer.entry_point import LocalServices
from dynsc_trainer.nft import report as nft_report
from dynsc_trainer.nft.reward_shaping import NoSubjectsError
from dynsc_trainer.parallelism import validate_parallelism
from dynsc_trainer.planning.checks import validate_recipe
from dynsc_trainer.planning.estimates import estimate_recipe, estimate_wall_seconds
from dynsc_trainer.planning.published import get_architecture
from dynsc_trainer.planning.resources import StageResources, get_gpu_memory_bytes
from dynsc_trainer.runner import run_stages

MIN_BASELINE_VIDEOS = 4
"""With fewer, one or two videos without subjects would stop a stage that can train."""
NEVER = 10**6
"""An interval in updates that no dry run reaches."""
PREVIEW_SIDES: tuple[PreviewSide, ...] = ("best", "worst")

logger = logging.getLogger(__name__)


class DryRunRollout(BaseModel):
    update: int
    side: PreviewSide
    """Within its group, by training reward."""
    prompt: str
    score: Score
    """Its `video` is a path relative to the report directory."""


class StageMeasurement(BaseModel):
    name: str
    kind: Literal["nft", "sft"]
    peak_bytes: int
    """The maximum over the ranks: of allocated tensors on a GPU, and otherwise of the process so far."""
    planned_peak_bytes: int | None
    """None without a GPU."""
    timed_clips: int
    timed_seconds: float
    updates: int
    """Of the full stage, which `projected_seconds` is for."""
    projected_seconds: float
    projected_seconds_by_part: dict[str, float]
    warnings: list[str]
    rollouts: list[DryRunRollout]


class DryRunReport(VersionedDocument):
    model: str
    device: str
    rank_count: int
    gpu_bytes: int | None
    planned_disk_bytes: int
    free_disk_bytes: int
    stages: list[StageMeasurement]
    """Those that finished."""
    error: str | None = None
    """What stopped the dry run, and in which stage."""

    @property
    def projected_seconds(self) -> float:
        return sum(stage.projected_seconds for stage in self.stages)


@dataclass(frozen=True)
class DryRunResult:
    directory: Path
    report: DryRunReport
    is_main_rank: bool
    """Only the main rank writes files, and only its `report` has stages."""

    @property
    def json_path(self) -> Path:
        return self.directory / "dry_run.json"

    @property
    def page_path(self) -> Path:
        return self.directory / "dry_run.html"


def reduce_recipe(recipe: Recipe, rank_count: int) -> Recipe:
    """Return `recipe` with the least work that still gives each of `rank_count` ranks its peak memory."""
    stages = [
        _reduce_nft_stage(stage, rank_count)
        if isinstance(stage, NftStage)
        else _reduce_sft_stage(
            stage, stage.get_micro_batch_size(recipe.video, stage.clip_seconds) * rank_count
        )
        for stage in recipe.stages
    ]
    return recipe.model_copy(update={"stages": tuple(stages)})


def _reduce_nft_stage(stage: NftStage, rank_count: int) -> NftStage:
    """Evaluations keep their code path but take one sampling step, as their scores are not used."""
    video_count = min(stage.groups * stage.group_size, max(2, stage.micro_batch * rank_count))
    group_size = min(stage.group_size, video_count)
    evaluation = {
        "every": NEVER,
        "select_with_rollout_sampler": False,
        "select_videos": 2,
        "report_videos": 2,
        "sampler": stage.evaluation.sampler.model_copy(update={"steps": 1}),
    }
    changes = {
        "updates": 2,
        "groups": math.ceil(video_count / group_size),
        "group_size": group_size,
        "lag": 0,  # otherwise the timed update's rollouts would be sampled during the warm-up
        "checkpoint_every": NEVER,
        "preview_every": 1,
        "steering": stage.steering.model_copy(
            update={"baseline_videos": max(MIN_BASELINE_VIDEOS, video_count)}
        ),
        "evaluation": stage.evaluation.model_copy(update=evaluation),
    }
    return stage.model_copy(update=changes)


def _reduce_sft_stage(stage: SftStage, clips_per_call: int) -> SftStage:
    """Each length has a warm-up and a timed update. One more follows, as the last includes validation."""
    batch_size = min(stage.batch_size, 2 * clips_per_call)  # the second call runs with gradients allocated
    changes = {
        "updates": 2 * len(stage.lengths) + 1,
        "batch_size": batch_size,
        "validation_samples": min(stage.validation_samples, clips_per_call),
        "checkpoint_every": NEVER,
    }
    if stage.data == BUILTIN_SHAPES:
        changes["clips"] = min(stage.clips, batch_size)
    return stage.model_copy(update=changes)


class PeakMemoryMeter:
    """Records the peak memory of each stage, as the maximum over the ranks."""

    def __init__(self, device: torch.device, ranks: RankGroup) -> None:
        self._device, self._ranks, self.has_started = device, ranks, False
        self.peak_bytes: list[int] = []
        self._reset_peak()

    def observe_progress(self, status: str) -> None:
        """Every rank reports the status "preparing" once, at the start of each stage."""
        if status.endswith("preparing"):
            if self.has_started:
                self.finish_stage()
            self.has_started = True

    def finish_stage(self) -> None:
        self.peak_bytes.append(max(self._ranks.all_gather(self._read_peak())))
        self._reset_peak()

    def _read_peak(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _reset_peak(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.init()  # the allocator has no statistics before
            torch.cuda.reset_peak_memory_stats(self._device)


def run_dry_run(
    recipe: Recipe,
    report_directory: Path,
    *,
    device: str,
    server: str | None,
    local_services: LocalServices,
    open_progress: Callable[[int], AbstractContextManager[ProgressCallback]],
    write_page: Callable[[DryRunResult], None],
) -> DryRunResult:
    """Run every stage briefly, on one rank or on each that torchrun started, and write the report.

    If a stage raises, the stages before it are still reported. `dynsc.dry_run_training` has the arguments.

    Args:
        write_page: Writes `DryRunResult.page_path`, after the JSON file and the videos.
    """
    local_services.validate_scorer(recipe, server)
    validate_recipe(recipe)
    with ExitStack() as stack:
        ranks, rank_device = stack.enter_context(init_distributed(device))
        if stages := [stage for stage in recipe.stages if stage.fsdp or stage.context_parallel > 1]:
            generator = load_generator(recipe.model, rank_device)
            validate_parallelism(recipe, stages, generator, ranks.world_size, has_local_worker=True)
        planned_disk_bytes = estimate_recipe(recipe, gpu_count=ranks.world_size).disk_bytes
        if ranks.is_main_rank:
            nft_report.warn_of_small_reports(recipe.stages)
        run_root = ranks.run_on_main_rank(lambda: stack.enter_context(_create_run_root(report_directory)))
        run, meter = RunDirectory(Path(run_root)), PeakMemoryMeter(rank_device, ranks)
        reduced, gpu_bytes = reduce_recipe(recipe, ranks.world_size), get_gpu_memory_bytes(rank_device)
        report = DryRunReport(
            model=recipe.model.path,
            device=torch.cuda.get_device_name(rank_device) if gpu_bytes else str(rank_device),
            rank_count=ranks.world_size,
            gpu_bytes=gpu_bytes or None,
            planned_disk_bytes=planned_disk_bytes,
            free_disk_bytes=shutil.disk_usage(report_directory).free,
            stages=[],
        )
        result = DryRunResult(report_directory, report, ranks.is_main_rank)

        def write_report() -> None:
            if ranks.is_main_rank:
                measure_stage = partial(_measure_stage, recipe, reduced, run, result)
                report.stages = [measure_stage(*each) for each in enumerate(meter.peak_bytes)]
                report.write(result.json_path)
                write_page(result)

        progress = (
            open_progress(reduced.total_updates) if ranks.is_main_rank else nullcontext(lambda *_: None)
        )
        try:
            with progress as on_progress:
                generators = GeneratorCache(rank_device, run)
                _train_reduced_recipe(
                    reduced, run, generators, ranks, server, local_services, meter, on_progress
                )
        except Exception as error:
            if not meter.has_started:  # no stage is at fault, and an earlier report should stay
                raise
            stage = reduced.stages[len(meter.peak_bytes)]
            if isinstance(error, NoSubjectsError) and ranks.is_main_rank:
                _keep_no_subject_videos(
                    error, get_stage_directory(reduced, stage, run).no_subject_samples, result
                )
            report.error = f"stage {get_stage_name(stage)}: {error}"
            write_report()
            if ranks.is_main_rank:
                logger.warning(
                    "The dry run stopped in stage %s; see %s", get_stage_name(stage), result.page_path
                )
            raise
        write_report()
    return result


@contextmanager
def _create_run_root(report_directory: Path) -> Iterator[str]:
    """The temporary run is beside the report, so that it uses the real run's file system."""
    report_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".run-", dir=report_directory) as directory:
        yield directory


def _train_reduced_recipe(
    recipe: Recipe,
    run: RunDirectory,
    generators: GeneratorCache,
    ranks: RankGroup,
    server: str | None,
    local_services: LocalServices,
    meter: PeakMemoryMeter,
    on_progress: ProgressCallback,
) -> None:
    def report_progress(completed: int, status: str) -> None:
        meter.observe_progress(status)
        on_progress(completed, status)

    def is_relevant(record: logging.LogRecord) -> bool:
        return record.funcName != nft_report.warn_of_small_reports.__name__

    with ExitStack() as stack:
        nft_report.logger.addFilter(is_relevant)  # the reduced reports are too small by design
        stack.callback(nft_report.logger.removeFilter, is_relevant)
        exchange = None
        if recipe.preset:
            exchange, _ = stack.enter_context(local_services.start_worker(recipe, run, generators, server))
        run_stages(recipe, run, generators, lambda: nullcontext(exchange), report_progress, ranks)
    meter.finish_stage()


def _keep_no_subject_videos(error: NoSubjectsError, source: Path, result: DryRunResult) -> None:
    """Move the videos that `error` refers to out of the temporary run, and update its message."""
    destination = result.directory / "rollouts" / source.name
    remove_path(destination)
    destination.parent.mkdir(exist_ok=True)
    source.rename(destination)
    error.args = (str(error).replace(str(source), str(destination)),)


def _measure_stage(
    recipe: Recipe, reduced: Recipe, run: RunDirectory, result: DryRunResult, index: int, peak_bytes: int
) -> StageMeasurement:
    stage, reduced_stage, report = recipe.stages[index], reduced.stages[index], result.report
    name, model = get_stage_name(stage), get_architecture(recipe.model)
    rows = [row for row in map(json.loads, run.metrics.read_text().splitlines()) if row["stage"] == name]

    def estimate_seconds(source: Recipe, added_updates: int = 0) -> dict[str, float]:
        stages = list(source.stages)
        updates = source.get_update_count(stages[index]) + added_updates
        stages[index] = stages[index].model_copy(update={"updates": updates})
        changed = source.model_copy(update={"stages": tuple(stages)})
        resources = StageResources(changed, stages[index], model, report.gpu_bytes or 0, report.rank_count)
        return estimate_wall_seconds(resources)

    # The plan of the timed updates is what one more update at each length would add.
    before, after = estimate_seconds(reduced), estimate_seconds(reduced, len(stage.lengths))
    timed_plan = {part: after[part] - before[part] for part in after}
    timed_seconds, factors = _compare_timing(stage, rows, timed_plan)
    projection = {part: factors[part] * seconds for part, seconds in estimate_seconds(recipe).items()}
    planned_memory = StageResources(
        recipe, stage, model, report.gpu_bytes or 0, report.rank_count
    ).estimate_memory()
    return StageMeasurement(
        name=name,
        kind=stage.kind,
        peak_bytes=peak_bytes,
        planned_peak_bytes=round(max(planned_memory.values())) if report.gpu_bytes else None,
        timed_clips=_count_timed_clips(reduced_stage),
        timed_seconds=timed_seconds,
        updates=recipe.get_update_count(stage),
        projected_seconds=sum(projection.values()),
        projected_seconds_by_part=projection,
        warnings=list(_list_warnings(rows)),
        rollouts=list(_copy_rollouts(reduced, reduced_stage, run, result.directory)),
    )


def _compare_timing(
    stage: AnyStage, rows: Sequence[dict[str, Any]], timed_plan: dict[str, float]
) -> tuple[float, dict[str, float]]:
    """Return the measured seconds of the timed updates, and their ratio to `timed_plan` for each part."""
    if isinstance(stage, SftStage):
        seconds = rows[-2]["seconds"] - rows[len(stage.lengths) - 1]["seconds"]
        return seconds, dict.fromkeys(timed_plan, seconds / sum(timed_plan.values()))
    timing = rows[-1]["timing"]
    factors = dict.fromkeys(timed_plan, timing["rollouts"] / timed_plan["rollouts"])
    factors["training"] = timing["training"] / timed_plan["training"]
    return timing["rollouts"] + timing["training"], factors


def _count_timed_clips(stage: AnyStage) -> int:
    if isinstance(stage, NftStage):
        return stage.groups * stage.group_size
    return sum(stage.scale_clip_count(stage.batch_size, seconds) for seconds in stage.lengths)


def _list_warnings(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    if skipped_count := sum(row["grad_norm"] is None for row in rows):
        yield f"the gradient was not finite in {skipped_count} of {len(rows)} updates"
    for key, description in (("failed", "could not be scored"), ("no_subjects", "had no subjects")):
        if fraction := sum(row.get(key) or 0 for row in rows) / len(rows):
            yield f"{fraction:.0%} of the rollouts {description}"
    if all(row.get("tied_groups") == 1 for row in rows):
        yield "the rewards within every group were equal, so there was no training signal"


def _copy_rollouts(
    recipe: Recipe, stage: AnyStage, run: RunDirectory, report_directory: Path
) -> Iterator[DryRunRollout]:
    directory = get_stage_directory(recipe, stage, run)
    for preview in list_rollout_previews(directory):
        for side in PREVIEW_SIDES:
            video = f"rollouts/{get_stage_name(stage)}-{preview.update}-{side}.mp4"
            with write_atomically(report_directory / video) as temporary_path:
                shutil.copyfile(get_preview_video(directory, preview.update, side), temporary_path)
            score = getattr(preview, side).model_copy(update={"video": video})
            yield DryRunRollout(update=preview.update, side=side, prompt=preview.prompt, score=score)
