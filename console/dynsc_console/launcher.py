"""Starting services. This is the only module that combines the trainer, the workers and the reward server."""

__lazy_modules__ = [
    "dynsc.exchange.artifacts",
    "dynsc.exchange.local",
    "dynsc.exchange.protocol",
    "dynsc.rewards.scorer",
    "dynsc.runs.generator_cache",
    "dynsc.utils.devices",
    "dynsc_console.report.dry_run_page",
    "dynsc_console.report.side_by_side",
    "dynsc_reward_server.app",
    "dynsc_reward_server.http_server",
    "dynsc_reward_server.settings",
    "dynsc_rollout_workers.consumer",
    "dynsc_rollout_workers.metrics",
    "dynsc_rollout_workers.worker",
    "dynsc_trainer.dry_run",
    "dynsc_trainer.entry_point",
    "dynsc_trainer.planning",
    "dynsc_trainer.planning.resources",
]

import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from dynsc.api.arguments import ProgressFactory, convert_to_strings
from dynsc.api.scoring import ScorerOptions
from dynsc.client import RewardClient
from dynsc.config.recipe import Recipe, require_suitable_scorer
from dynsc.errors import DynscError
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.local import LocalExchange
from dynsc.exchange.protocol import Exchange, TaskHandler
from dynsc.generators.architecture import require_pipeline_layout
from dynsc.perception.presets import Preset, find_preset, require_preset
from dynsc.rewards.registry import RewardContext, RewardRegistry
from dynsc.rewards.scorer import Scorer
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.recipes import load_recipe
from dynsc.runs.stage_results import get_stage_directory
from dynsc.utils.devices import claim_device
from dynsc.utils.progress import log_progress
from dynsc.utils.services import TOKEN_VARIABLE, serve_metrics
from dynsc_console.report.dry_run_page import write_dry_run_page
from dynsc_console.report.side_by_side import write_side_by_side
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import bind_socket, get_url, serve_app, serve_in_background
from dynsc_reward_server.settings import ServerSettings
from dynsc_rollout_workers.consumer import TaskConsumer
from dynsc_rollout_workers.metrics import WorkerMetrics
from dynsc_rollout_workers.worker import SERVER_TIMEOUT_SECONDS, RolloutWorker
from dynsc_trainer.dry_run import DryRunResult, run_dry_run
from dynsc_trainer.entry_point import TrainingResult, run_trainer
from dynsc_trainer.planning import Plan, estimate_recipe
from dynsc_trainer.planning.resources import BYTES_PER_GPU_GB

WEIGHTLESS_PRESET = "shapes"
"""The preset of a recipe that has only sft stages, and so scores nothing."""

logger = logging.getLogger(__name__)


def run_training(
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
    open_progress: ProgressFactory = log_progress,
) -> "TrainingResult":
    """Train a recipe, or resume its run. By default each rank starts a worker and a reward server.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        output_directory: The run directory.
        overrides: Strings of the form `dotted.key=value`.
        device: A torch device, `auto`, or under torchrun a comma-separated device per local rank.
        server: The URL of a running reward server, which replaces the in-process one.
        redis: A Redis URL. The rollouts then go to the workers that join through it.
        track: Comma-separated experiment trackers: `tensorboard`, `wandb` or `wandb-offline`.
        metrics_port: The port of the Prometheus endpoint. None disables it.
        metrics_host: The address that this endpoint binds to.
        open_progress: Takes the total number of updates, and yields a progress callback.
    """
    result = run_trainer(
        recipe,
        output_directory,
        convert_to_strings(overrides),
        device=device,
        server=server,
        redis=redis,
        track=track,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
        open_progress=open_progress,
        local_services=InProcessServices(),
    )
    for stage, summary in zip(result.recipe.stages, result.summary.stages, strict=False):
        directory = get_stage_directory(result.recipe, stage, result.run)
        if result.is_main_rank and summary.comparison and not directory.side_by_side.exists():
            write_side_by_side(directory, result.recipe.video.fps)
    return result


def dry_run_training(
    recipe: str | Path,
    report_directory: str | Path,
    overrides: Sequence[str] = (),
    *,
    device: str = "auto",
    server: str | None = None,
    open_progress: ProgressFactory = log_progress,
) -> "DryRunResult":
    """Run every stage briefly at full video size, measure its memory and speed, and leave no run behind.

    `run_training` documents the other arguments.

    Args:
        report_directory: Receives `dry_run.html`, `dry_run.json` and `rollouts/`.
    """
    config = load_recipe(str(recipe), convert_to_strings(overrides))
    require_pipeline_layout(config.model)
    return run_dry_run(
        config,
        Path(report_directory),
        device=device,
        server=server,
        local_services=InProcessServices(),
        open_progress=open_progress,
        write_page=write_dry_run_page,
    )


def plan_recipe(
    recipe: str | Path,
    overrides: Sequence[str] = (),
    *,
    gpus: int = 1,
    gpu_memory_gb: float = 80,
    server: str | None = None,
) -> "Plan":
    """Check a recipe, and estimate its time, memory and disk space without reading weights.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Strings of the form `dotted.key=value`.
        gpus: The number of GPUs, each of which samples and trains.
        gpu_memory_gb: The nominal memory of each.
        server: The URL of a running reward server, whose preset and terms must suit the recipe.
    """
    config = load_recipe(str(recipe), convert_to_strings(overrides))
    require_pipeline_layout(config.model)
    InProcessServices().validate_scorer(config, server)
    return estimate_recipe(config, gpu_memory_gb * BYTES_PER_GPU_GB, gpus)


def get_recipe_preset(recipe: Recipe) -> Preset:
    """Return the recipe's preset with its classes."""
    return find_preset(recipe.preset or WEIGHTLESS_PRESET).apply_overrides(classes=recipe.scorer.classes)


class InProcessServices:
    """Implements the trainer's `LocalServices`."""

    def validate_scorer(self, recipe: Recipe, server: str | None) -> None:
        if recipe.preset and server:
            with RewardClient(server) as client:
                description = client.describe_server()
                subject = f"the server at {client.url}"
            require_preset(subject, description.fingerprint, recipe.preset, recipe.scorer.classes)
            require_suitable_scorer(recipe, description.calibrated, description.term_names)
        elif recipe.preset:
            preset, scorer = get_recipe_preset(recipe), recipe.scorer
            names = RewardRegistry(RewardContext(preset, "cpu", functions=scorer.functions)).names
            require_suitable_scorer(recipe, preset.calibrated, names + scorer.model_term_names)

    @contextmanager
    def start_worker(
        self, recipe: Recipe, run: RunDirectory, generators: "GeneratorCache", server: str | None
    ) -> "Iterator[tuple[Exchange, str]]":
        with ExitStack() as stack:
            token = None
            if server is None:
                token, options = secrets.token_urlsafe(), recipe.scorer
                scorer = Scorer(
                    get_recipe_preset(recipe),
                    str(generators.device),
                    clip=options.clip,
                    functions=options.functions,
                    videoalign=options.videoalign,
                )
                server = stack.enter_context(serve_in_background(create_app(scorer, token)))
            client = stack.enter_context(RewardClient(server, token, patience=SERVER_TIMEOUT_SECONDS))
            yield (
                LocalExchange(RolloutWorker(generators, ArtifactStore(run.artifacts), client).start_task),
                client.url,
            )


def run_worker(
    run_directory: Path, redis: str, server: str, devices: str, metrics_host: str, metrics_port: int | None
) -> None:
    """Run one rollout worker, joined to the run through Redis, until the run has finished."""
    if run_directory.is_file():
        raise DynscError(f"{run_directory} is a file; a worker needs the trainer's run directory")
    run = RunDirectory(run_directory)
    if run.summary.exists():
        return
    metrics = WorkerMetrics()
    consumer = TaskConsumer(redis, run, metrics)
    with (
        serve_metrics(metrics.registry, metrics_host, metrics_port),
        claim_device(devices, "worker") as device,
    ):
        logger.info("Sampling on %s.", device)
        # With a wrong address or token, the worker would otherwise hold a task that it can't finish.
        with RewardClient(server, patience=SERVER_TIMEOUT_SECONDS) as client:
            client.wait_until_ready(should_stop=run.summary.exists)
        generators = GeneratorCache(device, run)

        @contextmanager
        def open_worker() -> "Iterator[TaskHandler]":
            generators.evict_generator()
            with RewardClient(server, patience=SERVER_TIMEOUT_SECONDS) as rewards:
                yield RolloutWorker(generators, ArtifactStore(run.artifacts), rewards).start_task

        consumer.consume_tasks(open_worker)


def serve_rewards(
    options: ScorerOptions,
    settings: "ServerSettings",
    *,
    host: str,
    port: int,
    recipe: str | None = None,
    overrides: Sequence[str] = (),
    clip: str | None = None,
    videoalign: str | None = None,
    functions: Mapping[str, str] | None = None,
    batch_size: int | None = None,
) -> None:
    """Run a reward server until it is stopped.

    `recipe` supplies the preset, and the defaults of the classes, `clip`, `videoalign` and `functions`.
    """
    if recipe and options.preset:
        raise DynscError("give --preset or --recipe, not both")
    if overrides and not recipe:
        raise DynscError(f"unexpected argument '{overrides[0]}': key=value overrides need --recipe")
    if recipe:
        config = load_recipe(recipe, overrides)
        classes = options.classes or config.scorer.classes
        options = replace(options, preset=config.preset or WEIGHTLESS_PRESET, classes=classes)
        clip, functions = clip or config.scorer.clip, {**config.scorer.functions, **(functions or {})}
        videoalign = videoalign or config.scorer.videoalign
    preset, token = options.resolve_preset(), os.environ.get(TOKEN_VARIABLE)
    needs_torch = (
        clip or videoalign or functions or (preset.detector, preset.embedder) != ("blobs", "outline")
    )
    with bind_socket(host, port, token) as listener, ExitStack() as stack:
        device = str(stack.enter_context(claim_device(options.device, "reward"))) if needs_torch else "cpu"
        scorer = Scorer(
            preset, device, clip=clip, functions=functions, videoalign=videoalign, batch=batch_size
        )
        app = create_app(scorer, token, settings)
        logger.info("Serving %s on %s at %s", scorer.fingerprint, device, get_url(listener))
        serve_app(app, listener)
