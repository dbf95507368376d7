"""The source that `generate_videos` samples from: a run, a recipe or a model."""

__lazy_modules__ = ["diffusers", "dynsc.generators.pipeline_loader"]

import re
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

import dynsc_configs
from dynsc.api.run_policy import SETTINGS_FILE_NAME, RunPolicy, SamplingSettings, get_sampling_settings
from dynsc.config.model import ModelConfig
from dynsc.config.nft import NftStage
from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError, get_first_line
from dynsc.runs.directory import RunDirectory
from dynsc.runs.recipes import load_recipe, read_trained_recipe

WEIGHTS_SUFFIXES = (".safetensors", ".gguf", ".bin", ".ckpt", ".pt", ".pth")


class GenerationSource(NamedTuple):
    settings: SamplingSettings
    adapter: Path | None = None
    base_fingerprint: str | None = None
    """The fingerprint that a run recorded for `settings.model`."""
    policy: RunPolicy | None = None
    recipe: Recipe | None = None


def open_source(
    name: str, stage: str | None, base: bool, checkpoint: str | int | None = None
) -> GenerationSource:
    """Open a run's result or `checkpoint`, the initial weights of a run (`base`) or a recipe, or a model."""
    run = RunDirectory(Path(name).expanduser())
    if run.manifest.exists() and not base:
        policy = RunPolicy(run.root, stage, checkpoint)
        return GenerationSource(
            policy.settings, policy.adapter_file, policy.base_fingerprint, policy, policy.recipe
        )
    if checkpoint is not None:
        raise DynscError("--checkpoint needs a run directory as the source, and can't be used with --base")
    if run.manifest.exists():
        source = _get_initial_source(read_trained_recipe(run), stage)
        return source._replace(base_fingerprint=run.read_manifest().inputs.get("weights"))
    is_model = _has_model_files(run.root) or name.startswith(dynsc_configs.BUILTIN_PREFIX)
    if not is_model and (run.root.is_file() or name in dynsc_configs.list_recipes()):
        return _get_initial_source(load_recipe(name), stage)
    if not is_model and (run.root.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.yaml)", name)):
        raise DynscError(
            f"'{name}' is not a run directory, a recipe or a model; "
            f"the shipped recipes are {', '.join(dynsc_configs.list_recipes())}"
        )
    if stage or base:
        raise DynscError(f"--stage and --base are for a run or a recipe, and '{name}' is a model")
    return GenerationSource(_read_model_settings(name))


def _has_model_files(path: Path) -> bool:
    """Other layouts than diffusers' count too, so that loading them gives the error that explains them."""
    if path.is_file():
        return path.suffix in WEIGHTS_SUFFIXES
    return any((path / name).exists() for name in ("model_index.json", "config.json"))


def _get_initial_source(recipe: Recipe, stage: str | None) -> GenerationSource:
    settings = get_sampling_settings(recipe, recipe.get_stage(stage))
    return GenerationSource(settings, Path(recipe.start_lora) if recipe.start_lora else None, recipe=recipe)


def _read_model_settings(name: str) -> SamplingSettings:
    """Return a merged model's stored settings, or else those of the shortest shipped stage for the model."""
    stored = Path(name).expanduser() / SETTINGS_FILE_NAME
    if stored.exists():
        try:
            return SamplingSettings.model_validate_json(stored.read_bytes()).replace_model(name)
        except ValidationError as error:
            raise DynscError(
                f"{stored} is damaged, or from a newer dynsc: {get_first_line(error)}"
            ) from error
    shipped = [
        recipe
        for recipe in map(load_recipe, dynsc_configs.list_recipes())
        if Path(recipe.model.path).name == Path(name).name and not recipe.model.pipeline
    ]
    candidates = [
        get_sampling_settings(each, stage)
        for each in shipped
        for stage in each.stages
        if isinstance(stage, NftStage)
    ]
    if not candidates:
        return SamplingSettings(model=ModelConfig(path=name))
    return min(candidates, key=lambda settings: settings.seconds or 0).replace_model(name)
