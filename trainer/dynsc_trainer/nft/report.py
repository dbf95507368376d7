"""A stage's final report on the held-out `report` prompts: at its own clip length, and at earlier ones."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dynsc.config.model import AdapterConfig, ModelConfig
from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, get_stage_name
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.messages import PublishedAdapter, Rollout
from dynsc.metrics.gain import Comparison, compare_scores
from dynsc.results import Score
from dynsc.runs.layout import StageDirectory
from dynsc.runs.stage_results import get_final_policy, get_initial_policy, get_stage_directory
from dynsc.runs.summary import Baseline, RetentionResult, StageSummary
from dynsc.utils.files import write_text
from dynsc_trainer.context import StageContext
from dynsc_trainer.nft.prompts import PromptSampler, PromptSets, RolloutRequest
from dynsc_trainer.nft.rollouts import RolloutCollector, get_scores
from dynsc_trainer.worker_pool import WorkerPool

MIN_REPORT_VIDEOS = 100

logger = logging.getLogger(__name__)


def compare_for_report(base: Sequence[Score], trained: Sequence[Score]) -> Comparison:
    """Compare paired scores, and invalidate the gain if there are fewer than `MIN_REPORT_VIDEOS` pairs."""
    comparison = compare_scores(base, trained)
    if len(base) < MIN_REPORT_VIDEOS:  # `compare_scores` bounds the fraction that failed
        comparison.faults.append(f"the report has {len(base)} videos, and needs {MIN_REPORT_VIDEOS}")
    return comparison


def warn_of_small_reports(stages: Sequence[AnyStage]) -> None:
    for stage in stages:
        if isinstance(stage, NftStage) and stage.evaluation.report_videos < MIN_REPORT_VIDEOS:
            logger.warning(
                "stage %s has evaluation.report_videos=%d and a valid gain needs %d, "
                "so its adapter will not be exported or inherited",
                get_stage_name(stage),
                stage.evaluation.report_videos,
                MIN_REPORT_VIDEOS,
            )


def write_report(
    stage: NftStage,
    requests: Sequence[RolloutRequest],
    collector: RolloutCollector,
    reference_adapter: PublishedAdapter | None,
    trained_adapter: PublishedAdapter,
    directory: StageDirectory,
    *,
    is_selected: bool,
) -> StageSummary:
    """Sample `requests` from both policies, and store the videos. Only a valid gain keeps its adapter file.

    Args:
        is_selected: Whether `trained_adapter` had a valid gain on the `select` prompts.
    """
    workers = collector.workers
    pending = [
        collector.submit_rollouts(requests, adapter, "report", video_count=len(requests))
        for adapter in (reference_adapter, trained_adapter)
    ]
    base, trained = map(collector.collect_rollouts, pending)
    workers.ranks.run_on_main_rank(
        lambda: _save_samples(directory, workers.artifacts, requests, base, trained)
    )
    comparison = compare_for_report(get_scores(base), get_scores(trained))
    if not is_selected:
        comparison.faults.append("no checkpoint had a valid gain on the select prompts")
    if not comparison.is_valid:
        workers.ranks.run_on_main_rank(lambda: directory.adapter.unlink(missing_ok=True))
    return StageSummary(
        kind="nft",
        clip_seconds=stage.clip_seconds,
        valid=comparison.is_valid,
        exported=comparison.is_valid,
        gain=comparison.gain,
        preset=workers.server.fingerprint,
        comparison=comparison,
    )


def _save_samples(
    directory: StageDirectory,
    artifacts: ArtifactStore,
    requests: Sequence[RolloutRequest],
    base: Sequence[Rollout],
    trained: Sequence[Rollout],
) -> None:
    lines, video_directories = [], (directory.base_samples, directory.best_samples)
    for index, ((prompt, seed), *pair) in enumerate(zip(requests, base, trained, strict=True)):
        file_name = f"{index:04d}.mp4"
        row: dict[str, object] = {"video": file_name, "prompt": prompt.text, "seed": seed}
        if prompt.image:
            row["image"] = str(prompt.image)
        for video_directory, rollout in zip(video_directories, pair, strict=True):
            assert rollout.video
            artifacts.copy_artifact(rollout.video, video_directory / file_name)
            row[video_directory.name] = rollout.score.model_dump(exclude={"video", "appearance", "paths"})
        lines.append(json.dumps(row) + "\n")
    write_text(directory.sample_scores, "".join(lines))
    Baseline(scores=get_scores(base)).write(directory.baseline)


def evaluate_retention(
    context: StageContext, prompts: Mapping[str, PromptSets], workers: WorkerPool
) -> Iterator[RetentionResult]:
    """Evaluate a finished stage at each shorter clip length that came before it, to detect forgetting.

    Each length uses the report prompts, seeds, sampler and baseline of its latest nft stage.

    Args:
        prompts: By stage name.
    """
    recipe, run = context.recipe, context.run
    if not (shorter_stages := recipe.list_shorter_stages(context.stage)):
        return

    def publish_adapter(path: Path | None, lora: AdapterConfig | None) -> PublishedAdapter | None:
        weights = context.read_adapter(path, lora) if lora else None
        return workers.publish_adapter(weights, lora) if weights and lora else None

    def collect_scores(stage: NftStage, model: ModelConfig, adapter: PublishedAdapter | None) -> list[Score]:
        requests = PromptSampler(recipe, stage, prompts[get_stage_name(stage)]).get_held_out_requests(
            "report"
        )
        shape = recipe.video.get_clip_shape(stage.clip_seconds)
        collector = RolloutCollector(workers, model, shape, stage, [request.prompt for request in requests])
        return collector.collect_scores(requests, adapter, "report")

    final = get_final_policy(recipe, context.stage, run)
    trained_adapter = publish_adapter(final.adapter, context.stage.lora)
    for stage in shorter_stages:
        trained = collect_scores(stage, final.model, trained_adapter)
        base = Baseline.read(get_stage_directory(recipe, stage, run).baseline).scores
        if workers.has_stale_scores(base):
            initial = get_initial_policy(recipe, stage, run)
            base = collect_scores(stage, initial.model, publish_adapter(initial.reference, stage.lora))
        comparison = compare_for_report(base, trained)
        yield RetentionResult(
            stage=get_stage_name(stage), clip_seconds=stage.clip_seconds, comparison=comparison
        )
