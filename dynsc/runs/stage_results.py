"""Resolving the weights that each stage of a run starts from and produces."""

__lazy_modules__ = ["dynsc.generators.lora.adapters"]

from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from dynsc.config.model import AdapterConfig, ModelConfig, SamplerConfig
from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.errors import DynscError
from dynsc.generators.lora.adapters import save_adapter
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.runs.checkpoints import list_checkpoints, read_policy_weights, read_selection
from dynsc.runs.directory import RunDirectory
from dynsc.runs.layout import StageDirectory
from dynsc.runs.recipes import read_trained_recipe
from dynsc.runs.summary import RunSummary, StageSummary

if TYPE_CHECKING:
    from torch import Tensor

RUN_PATH_PREFIX = "run:"
"""Marks a model path as relative to the run directory, which each machine may mount elsewhere."""


def resolve_run_model(model: ModelConfig, run: RunDirectory) -> ModelConfig:
    """Return `model` with a `run:` path resolved against `run`."""
    if not model.path.startswith(RUN_PATH_PREFIX):
        return model
    return model.replace_with_merged(str(run.root / model.path.removeprefix(RUN_PATH_PREFIX)))


@dataclass(frozen=True)
class PolicyFiles:
    model: ModelConfig
    adapter: Path | None
    reference: Path | None
    """The adapter from before any nft stage. With `model`, it is the reference policy."""


def get_stage_directory(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> StageDirectory:
    return run.get_stage_directory(get_stage_name(stage), last=stage == recipe.stages[-1])


def get_initial_policy(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> PolicyFiles:
    """Return the policy that `stage` starts from."""
    if parent := recipe.get_parent_stage(stage):
        return get_final_policy(recipe, parent, run)
    lora_path = Path(recipe.start_lora).expanduser() if recipe.start_lora else None
    return PolicyFiles(recipe.model, lora_path, lora_path)


def get_final_policy(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> PolicyFiles:
    """Return the policy that later stages inherit. Without a valid gain it is the initial policy."""
    initial, directory = get_initial_policy(recipe, stage, run), get_stage_directory(recipe, stage, run)
    if stage.kind == "nft":
        return (
            replace(initial, adapter=directory.adapter) if has_default_result(recipe, stage, run) else initial
        )
    if stage.lora:
        return replace(initial, adapter=directory.adapter, reference=directory.adapter)
    path = RUN_PATH_PREFIX + directory.model.relative_to(run.root).as_posix()
    return PolicyFiles(initial.model.model_copy(update={"path": path}), None, None)


def read_stage_summaries(recipe: Recipe, run: RunDirectory) -> list[StageSummary]:
    """Return the summaries of the finished stages, which are a prefix of `recipe.stages`."""
    if run.summary.exists():
        return RunSummary.read(run.summary).stages
    paths = (get_stage_directory(recipe, stage, run).result for stage in recipe.stages)
    return [StageSummary.read(path) for path in takewhile(Path.exists, paths)]


def read_stage_summary(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> StageSummary | None:
    """Return the summary of `stage`, or None if it has not finished."""
    summaries, index = read_stage_summaries(recipe, run), recipe.stages.index(stage)
    return summaries[index] if index < len(summaries) else None


def has_default_result(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> bool:
    """Return whether `stage` has weights to export: while it runs, the best adapter with a valid gain."""
    summary, directory = read_stage_summary(recipe, stage, run), get_stage_directory(recipe, stage, run)
    if summary:
        return summary.exported
    if not (directory.adapter if stage.lora else directory.model).exists():
        return False
    best_gain = read_selection(directory).get("best_gain")
    return best_gain is None or best_gain > 0


def restore_default_result(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> None:
    """If a finished stage's adapter file is missing, write it again from the checkpoint."""
    summary, directory = read_stage_summary(recipe, stage, run), get_stage_directory(recipe, stage, run)
    if not (summary and summary.exported and stage.lora) or directory.adapter.exists():
        return
    update = get_reported_update(summary)
    if update not in list_checkpoints(directory):
        raise DynscError(
            f"{directory.adapter} is missing, and no checkpoint has update {update}; move it back"
        )
    metadata = AdapterMetadata(sampler=_get_evaluation_sampler(stage))
    save_adapter(directory.adapter, read_policy_weights(directory, update), stage.lora, metadata)


def _get_evaluation_sampler(stage: AnyStage) -> SamplerConfig | None:
    return stage.evaluation.sampler if stage.kind == "nft" else None


def get_reported_update(summary: StageSummary) -> int:
    """Return the update whose weights `summary` describes, counted from the stage's start."""
    return (summary.updates or 0) if summary.update is None else summary.update


@dataclass(frozen=True)
class StageResult:
    recipe: Recipe
    stage: AnyStage
    model: ModelConfig
    """The base model of `adapter`."""
    base_fingerprint: str | None
    """Of that model's transformer when the run was created. None for a model in the run directory."""
    adapter: Path | None
    """None after full-weight training."""


def read_stage_result(run: RunDirectory, stage_name: str | None = None) -> StageResult:
    """Return the default result of a stage, by default the last. The run may still be in progress."""
    recipe = read_trained_recipe(run)
    stage = recipe.get_stage(stage_name)
    available = [get_stage_name(each) for each in recipe.stages if has_default_result(recipe, each, run)]
    if get_stage_name(stage) not in available:
        message = f"stage {get_stage_name(stage)} of the run in {run.root} has no valid checkpoint"
        if (summary := read_stage_summary(recipe, stage, run)) and summary.comparison:
            message += f" ({summary.comparison.describe_verdict().rstrip('.')})"
        if list_checkpoints(get_stage_directory(recipe, stage, run)):
            message += f"; --checkpoint takes {', '.join(_index_checkpoint_names(recipe, stage, run))}"
        if available:
            message += f"; --stage takes an earlier result: {', '.join(available)}"
        raise DynscError(message)
    restore_default_result(recipe, stage, run)
    policy = get_final_policy(recipe, stage, run)
    return StageResult(recipe, stage, *_resolve_base_model(policy.model, run), policy.adapter)


@dataclass(frozen=True)
class CheckpointPolicy:
    recipe: Recipe
    stage: AnyStage
    model: ModelConfig
    """The base model of `weights`."""
    base_fingerprint: str | None
    update: int
    weights: "dict[str, Tensor]"
    """An adapter's weights, or the transformer's parameters if `lora` is None."""
    lora: AdapterConfig | None
    sampler: SamplerConfig | None
    """The stage's evaluation sampler. An sft stage has none."""


def read_checkpoint_policy(run: RunDirectory, stage_name: str | None, checkpoint: str) -> CheckpointPolicy:
    """Return the policy at `checkpoint`, whether or not its gain is valid.

    Args:
        stage_name: By default the last stage.
        checkpoint: `best`, `last`, or an update counted from the stage's start.
    """
    recipe = read_trained_recipe(run)
    stage = recipe.get_stage(stage_name)
    updates = _index_checkpoint_names(recipe, stage, run)
    if checkpoint not in updates:
        raise DynscError(
            f"stage {get_stage_name(stage)} of the run in {run.root} has no checkpoint '{checkpoint}'; "
            f"it has {', '.join(updates) or 'none yet'}"
        )
    return CheckpointPolicy(
        recipe,
        stage,
        *_resolve_base_model(get_initial_policy(recipe, stage, run).model, run),
        updates[checkpoint],
        read_policy_weights(get_stage_directory(recipe, stage, run), updates[checkpoint]),
        stage.lora,
        _get_evaluation_sampler(stage),
    )


def _index_checkpoint_names(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> dict[str, int]:
    """Map each checkpoint name to its update. In a finished stage, `best` is the reported update."""
    directory, summary = get_stage_directory(recipe, stage, run), read_stage_summary(recipe, stage, run)
    updates = list_checkpoints(directory)
    aliases = {
        "best": get_reported_update(summary) if summary else read_selection(directory).get("best_update"),
        "last": max(updates, default=None),
    }
    names = {name: update for name, update in aliases.items() if update is not None and update in updates}
    return names | {str(update): update for update in updates}


def _resolve_base_model(model: ModelConfig, run: RunDirectory) -> tuple[ModelConfig, str | None]:
    """Return the model with its resolved path, and its recorded fingerprint."""
    is_in_run = model.path.startswith(RUN_PATH_PREFIX)
    return resolve_run_model(model, run), None if is_in_run else run.read_manifest().inputs.get("weights")
