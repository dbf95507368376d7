"""Reading, validating and fingerprinting the files that a recipe names, before training writes anything."""

from dataclasses import dataclass
from typing import Self

import torch
from safetensors import SafetensorError, safe_open

from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.errors import DynscError
from dynsc.generators.lora.adapters import create_lora_policy, pad_factors, read_adapter
from dynsc.generators.lora.files import read_lora
from dynsc.generators.protocol import Generator
from dynsc.runs.checkpoints import list_checkpoints, read_policy_weights
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.stage_results import get_reported_update, get_stage_directory, read_stage_summary
from dynsc.utils.hashing import hash_tensors
from dynsc_trainer.nft.prompts import PromptSets
from dynsc_trainer.planning.checks import validate_recipe
from dynsc_trainer.resuming import ResumeState


@dataclass(frozen=True)
class RunInputs:
    prompts: dict[str, PromptSets]
    """By stage name."""
    fingerprints: dict[str, str]
    used_fingerprints: dict[str, str]
    """Those of the inputs that training has already used. A run resumes only if they are unchanged."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, state: ResumeState, generators: GeneratorCache) -> Self:
        """Raise `DynscError` if any stage of `recipe` can't be trained."""
        finished_stages = recipe.stages[: state.finished_count]
        prompts = validate_recipe(recipe, finished_stages, is_resumed=state.started_count > 0)
        prompt_keys = ["prompts", *(f"prompts for {get_stage_name(stage)}" for stage in recipe.stages[1:])]
        fingerprints = {
            key: prompts[get_stage_name(stage)].fingerprint
            for key, stage in zip(prompt_keys, recipe.stages, strict=True)
            if get_stage_name(stage) in prompts
        }
        # The last stage owns the checkpoints in the run's root, so it must remain the last.
        fingerprints["number of stages"] = str(len(recipe.stages))
        generator = generators(recipe.model)
        fingerprints["weights"] = generator.fingerprint
        for stage in recipe.stages:
            _check_stage_against_model(recipe, stage, generator)
        if recipe.start_lora:
            fingerprints["start_lora"] = hash_tensors(
                (f"{name}/{index}", torch.as_tensor(value))
                for name, factors in read_lora(recipe.start_lora).items()
                for index, value in enumerate(factors)
            )
        unused_keys = prompt_keys[state.started_count :]
        used_fingerprints = {key: value for key, value in fingerprints.items() if key not in unused_keys}
        return cls(prompts, fingerprints, used_fingerprints)


def _check_stage_against_model(recipe: Recipe, stage: AnyStage, generator: Generator) -> None:
    """These checks need the loaded model. They run now, so that a late stage does not fail after days."""
    if recipe.start_lora and not recipe.get_parent_stage(stage):
        lora = stage.lora or pad_factors(read_lora(recipe.start_lora))[0]
        read_adapter(recipe.start_lora, generator.transformer, lora, seed=0)
    elif stage.lora:
        create_lora_policy(generator.transformer, stage.lora)
    if stage.kind == "nft":
        for sampler in (stage.sampler, stage.evaluation.sampler):
            generator.resolve_shift(sampler.shift)


def check_stored_weights(recipe: Recipe, stage: AnyStage, run: RunDirectory) -> None:
    """Raise `DynscError` for weights that dynsc did not write, or a finished stage's modified adapter."""
    directory, summary = get_stage_directory(recipe, stage, run), read_stage_summary(recipe, stage, run)
    if not stage.lora:
        if directory.model.exists() and not (directory.model / "model_index.json").exists():
            raise DynscError(f"{directory.model} is not a model that dynsc wrote; move it away")
        return
    if not directory.adapter.exists():
        return
    try:
        with safe_open(directory.adapter, "pt") as file:
            is_intact = "dynsc_format" in (file.metadata() or {})
            if (
                is_intact
                and summary
                and (update := get_reported_update(summary)) in list_checkpoints(directory)
            ):
                is_intact = all(
                    torch.equal(weight, file.get_tensor(f"transformer.{name}"))
                    for name, weight in read_policy_weights(directory, update).items()
                )
    except SafetensorError:
        is_intact = False
    if not is_intact:
        raise DynscError(
            f"{directory.adapter} is damaged, or dynsc did not write it; "
            "move it away, and it is restored from the checkpoint"
        )
