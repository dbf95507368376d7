"""Validating a recipe against the run that it resumes, and reopening a finished stage that it extends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from dynsc.config.changes import MUTABLE_STAGE_KEYS, MUTABLE_TOP_LEVEL_KEYS, RecipeChange, list_changes
from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError
from dynsc.runs.checkpoints import (
    list_checkpoint_files,
    load_latest_checkpoint,
)
from dynsc.runs.directory import RunDirectory
from dynsc.runs.layout import StageDirectory
from dynsc.runs.recipe_paths import follow_moved_paths, make_paths_absolute
from dynsc.runs.recipes import read_configured_recipe, read_trained_recipe
from dynsc.runs.stage_results import (
    get_stage_directory,
    read_stage_summaries,
)
from dynsc.runs.summary import StageSummary

MAX_LISTED_CHANGES = 8


@dataclass(frozen=True)
class ResumeState:
    """The progress of a run, relative to the recipe that resumes it."""

    started_count: int = 0
    finished_count: int = 0
    """An extended stage is not finished."""
    extended_stage: StageDirectory | None = None
    """Of the stage that has a result, and whose `updates` the recipe raises."""
    is_complete: bool = False
    """Whether nothing is left to train."""

    @classmethod
    def from_run(cls, recipe: Recipe, run: RunDirectory) -> Self:
        """Raise a `DynscError` that names each key whose change is not allowed. Writes nothing."""
        run.require_run_or_empty()
        if not run.exists():
            return cls()
        recipe = make_paths_absolute(recipe)
        trained = follow_moved_paths(read_trained_recipe(run), recipe, run)
        state, changes = _StoredRun.from_run(trained, run), list_changes(trained, recipe)
        is_extended = len(recipe.stages) == len(trained.stages) and state.check_extension(recipe)
        finished_count = len(state.results) - is_extended
        refused = [
            f"{change}, but {reason}"
            for change in changes
            if (reason := state.explain_refusal(change, finished_count))
        ]
        if refused:
            raise DynscError(
                f"{run.root} holds a run of a different recipe ({_format_changes(refused)}); choose another "
                "directory, or resume it with the stored values"
                + ("" if state.is_edited else f" in {run.config}")
            )
        if state.started_count:
            _require_configured_recipe(recipe, run)
        extended = get_stage_directory(trained, trained.stages[finished_count], run) if is_extended else None
        return cls(state.started_count, finished_count, extended, run.summary.exists() and not is_extended)


@dataclass(frozen=True)
class _StoredRun:
    run: RunDirectory
    trained: Recipe
    results: list[StageSummary]
    checkpoint_updates: dict[int, int]
    """Of the latest checkpoint, by the stage's index."""

    @classmethod
    def from_run(cls, trained: Recipe, run: RunDirectory) -> Self:
        updates = {
            index: int(path.stem)
            for index, stage in enumerate(trained.stages)
            for path in list_checkpoint_files(get_stage_directory(trained, stage, run).checkpoints)
        }
        return cls(run, trained, read_stage_summaries(trained, run), updates)

    @property
    def started_count(self) -> int:
        return max([len(self.results), *(index + 1 for index in self.checkpoint_updates)])

    @property
    def is_edited(self) -> bool:
        return bool(list_changes(self.trained, read_configured_recipe(self.run)))

    def check_extension(self, recipe: Recipe) -> bool:
        """Whether `recipe` raises the `updates` of a finished stage. Raises if it can't be extended."""
        is_extended = False
        for index, (result, stage) in enumerate(zip(self.results, recipe.stages, strict=False)):
            planned = (
                self.trained.get_update_count(self.trained.stages[index]) if result.stop else result.updates
            )
            if recipe.get_update_count(stage) <= (planned or 0):
                continue
            if obstacle := self._find_extension_obstacle(index, recipe):
                change = RecipeChange(index, "updates", planned, recipe.get_update_count(stage))
                raise DynscError(f"the run in {self.run.root} can't be extended: {change}, but {obstacle}")
            is_extended = True
        return is_extended

    def _find_extension_obstacle(self, index: int, recipe: Recipe) -> str | None:
        stop = self.results[index].stop
        if index + 1 < self.started_count:
            return f"a later stage has started; raise only stages.{self.started_count - 1}.updates or later"
        if index not in self.checkpoint_updates:
            return "that stage's checkpoints are missing"
        if stop and stop.kind == "collapsed":
            return f"that stage collapsed ({stop.reason})"
        changed_keys = {each.key for each in list_changes(self.trained, recipe) if each.stage_index == index}
        if stop and "evaluation.patience" not in changed_keys:
            return f"that stage stopped early; raise its evaluation.patience in {self.run.config} too"
        return None

    def explain_refusal(self, change: RecipeChange, finished_count: int) -> str | None:
        """None if the change can be applied."""
        index = change.stage_index
        if index is None:
            return (
                None if change.matches_keys(MUTABLE_TOP_LEVEL_KEYS) else "it is fixed once a run is started"
            )
        if index < finished_count:
            return "that stage has finished"
        if any(result.has_collapsed for result in self.results):
            return "the run ended in a collapse"
        if index >= self.started_count:
            return None
        if not change.matches_keys(MUTABLE_STAGE_KEYS[self.trained.stages[index].kind]):
            return "it is fixed once its stage has started"
        if change.key == "updates" and change.given < self.checkpoint_updates[index]:
            return f"{self.checkpoint_updates[index]} updates are done"
        return None


def _require_configured_recipe(recipe: Recipe, run: RunDirectory) -> None:
    """A command line with a forgotten override, or a wrong `--out`, must not alter a run that has started."""
    configured = follow_moved_paths(read_configured_recipe(run), recipe, run)
    changes = [
        str(change)
        for change in list_changes(configured, recipe)
        if not (change.key == "updates" and change.given > change.stored)
    ]
    if changes:
        raise DynscError(
            f"{run.root} holds a run of a different recipe ({_format_changes(changes)}); choose another "
            f"directory, or resume it with {run.config} as the recipe, after making any changes in that file"
        )


def _format_changes(changes: list[str]) -> str:
    return "; ".join(changes[:MAX_LISTED_CHANGES]) + ("; ..." if len(changes) > MAX_LISTED_CHANGES else "")


def require_same_inputs(run: RunDirectory, fingerprints: Mapping[str, str]) -> None:
    stored = run.read_manifest().inputs
    changed = [name for name, value in fingerprints.items() if stored.get(name, value) != value]
    if changed:
        keys = " (model.path or model.frozen_loras)" if "weights" in changed else ""
        raise DynscError(
            f"the run in {run.root} was started with different {' and '.join(changed)}{keys}; "
            "restore them or choose another directory"
        )


def reopen_stage(run: RunDirectory, stage: StageDirectory) -> None:
    """Remove the report of a finished stage, once its checkpoint is known to load."""
    load_latest_checkpoint(stage.checkpoints)
    videos = [
        path
        for directory in (stage.base_samples, stage.best_samples)
        for path in directory.glob("[0-9]" * 4 + ".mp4")
    ]
    for path in (run.summary, stage.result, stage.sample_scores, stage.side_by_side, *videos):
        path.unlink(missing_ok=True)
