"""Validating a recipe and its input files before any weights are loaded."""

from collections.abc import Container, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import dynsc_configs
from dynsc.client.upload import check_upload_size
from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, Recipe, get_stage_name
from dynsc.config.sft import BUILTIN_SHAPES, SftStage
from dynsc.config.stage import split_into_chunks
from dynsc.errors import DynscError
from dynsc.generators.architecture import Architecture
from dynsc.runs.directory import RunDirectory
from dynsc.runs.stage_results import read_stage_result
from dynsc_trainer.data.listing import list_footage
from dynsc_trainer.nft.prompts import PromptSets
from dynsc_trainer.planning.published import get_architecture


class RecipeInputs(NamedTuple):
    prompts: dict[str, PromptSets]
    """By stage name."""
    missing: list[str]
    """A description of each input that the user must still provide."""


def validate_recipe(
    recipe: Recipe, finished: Container[AnyStage] = (), is_resumed: bool = False
) -> dict[str, PromptSets]:
    """Return the prompts of each nft stage by name. Raise `DynscError` if `recipe` can't be trained.

    The footage of `finished` stages is not required. With `is_resumed`, `start_lora` needs no valid gain.
    """
    prompts, missing = inspect_recipe(recipe, get_architecture(recipe.model), finished, is_resumed)
    if missing:
        raise DynscError("; ".join(missing))
    return prompts


def inspect_recipe(
    recipe: Recipe, model: Architecture, finished: Container[AnyStage] = (), is_resumed: bool = False
) -> RecipeInputs:
    """Raise `DynscError` for invalid inputs, and list the missing ones without raising."""
    inputs, read_prompt_sets = RecipeInputs({}, []), cache(PromptSets.from_files)
    if recipe.start_lora:
        _check_start_lora(Path(recipe.start_lora).expanduser(), is_resumed)
    for index, lora in enumerate(recipe.model.frozen_loras):
        _require_path(f"model.frozen_loras.{index}.path", Path(lora.path).expanduser())
    for index, stage in enumerate(recipe.stages):
        try:
            for seconds in stage.lengths:
                shape = recipe.video.get_clip_shape(seconds)
                if isinstance(stage, SftStage):
                    model.geometry.validate_shape(shape)
                    stage.fluxflow.count_moved_blocks(shape.frames, model.needs_image)
                else:
                    chunk_shape, chunk_count = split_into_chunks(shape, stage.chunk_seconds)
                    if chunk_count > 1 and not model.needs_image:
                        raise DynscError("chunk_seconds needs an image-to-video model")
                    model.geometry.validate_shape(chunk_shape)
                    check_upload_size(shape.frames, shape.height, shape.width)
                    _check_shift(stage, model)
        except DynscError as error:
            raise DynscError(f"stage {get_stage_name(stage)}: {error}") from error
        if isinstance(stage, SftStage):
            inputs.missing.extend(
                () if stage in finished else _describe_missing_footage(stage, f"stages.{index}")
            )
        elif model.needs_image and (tables := _describe_missing_tables(stage, f"stages.{index}")):
            inputs.missing.append(tables)
        else:
            inputs.prompts[get_stage_name(stage)] = read_prompt_sets(stage.prompts, model.needs_image)
    return inputs


def _require_path(key: str, path: Path) -> None:
    if not path.exists():
        raise DynscError(f"{key} is '{path}', which does not exist")


def _check_start_lora(path: Path, is_resumed: bool) -> None:
    _require_path("start_lora", path)
    if RunDirectory(path).exists() and not is_resumed:
        read_stage_result(RunDirectory(path))  # raises unless that run has a valid gain


def _check_shift(stage: NftStage, model: Architecture) -> None:
    for key, sampler in (("sampler", stage.sampler), ("evaluation.sampler", stage.evaluation.sampler)):
        if sampler.shift is not None and model.geometry.family == "CogVideoX":
            raise DynscError(
                f"CogVideoX has no timestep shift: expected {key}.shift=null, got {sampler.shift:g}"
            )


def _describe_missing_tables(stage: NftStage, key: str) -> str | None:
    absent = {
        name: file for name, file in stage.prompts if not dynsc_configs.resolve_path(file, "prompts").exists()
    }
    if not absent:
        return None
    overrides = " ".join(f"{key}.prompts.{name}=FILE" for name in absent)
    return (
        "image-to-video needs your own csv or jsonl tables, with the columns prompt and image: "
        f"write {', '.join(absent.values())}, or give {overrides}"
    )


def _describe_missing_footage(stage: SftStage, key: str) -> Iterator[str]:
    if stage.data == BUILTIN_SHAPES:
        return
    if Path(stage.data).expanduser().exists():
        _require_videos(stage, key)
    else:
        yield f"no data at '{stage.data}': give {key}.data=PATH, a directory of videos or a table of them"


def _require_videos(stage: SftStage, key: str) -> None:
    paths = sorted({entry.path for entry in list_footage(stage.data, stage.footage.default_caption)})
    absent = [path for path in paths if not path.exists()]
    if len(absent) == len(paths) or len(absent) > stage.footage.max_unreadable * len(paths):
        raise DynscError(
            f"{len(absent)} of the {len(paths)} videos in '{stage.data}' do not exist, such as {absent[0]}; "
            f"{key}.footage.max_unreadable is {stage.footage.max_unreadable:g}"
        )
