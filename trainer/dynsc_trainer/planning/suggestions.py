"""Finding the recipe overrides with which a stage fits a GPU's memory."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

from pydantic import ValidationError

from dynsc.config.model import AdapterConfig
from dynsc.config.nft import NftStage
from dynsc.config.recipe import Recipe, get_stage_name
from dynsc.config.sft import SftStage
from dynsc.errors import DynscError
from dynsc_trainer.planning.resources import StageResources
from dynsc_trainer.planning.workload import get_call_shape

WAN_HEAD_SIZE = 128

Changes = dict[str, Any]
"""New values by dotted recipe key."""


def suggest_overrides(resources: StageResources) -> list[str]:
    """Return `key=value` overrides with which the stage fits its GPU, or an empty list if none is found."""
    index = resources.recipe.stages.index(resources.stage)
    for changes in _list_candidates(resources, f"stages.{index}"):
        try:
            recipe = _apply_changes(resources.recipe, changes)
            stage = recipe.stages[index]
            resources.model.geometry.validate_shape(
                get_call_shape(recipe.video, stage, stage.clip_seconds)[0]
            )
        except (ValidationError, DynscError):  # fmt: skip
            continue
        if replace(resources, recipe=recipe, stage=stage).fits:
            return [f"{key}={_format_value(value)}" for key, value in changes.items()]
    return []


def _list_candidates(resources: StageResources, prefix: str) -> Iterator[Changes]:
    """Yield changes in order of their effect on the result: none, then precision, LoRA and clip length."""
    recipe, stage = resources.recipe, resources.stage
    options: Changes = {}
    if not stage.gradient_checkpointing:
        options[f"{prefix}.gradient_checkpointing"] = True
    if stage.micro_batch != 1:
        options[f"{prefix}.micro_batch"] = 1
    options |= {f"{prefix}.{key}": value for key, value in _find_parallelism_options(resources).items()}
    if recipe.model.dtype == "float32":
        options["model.dtype"] = "bfloat16"
    if not stage.lora:
        child_ranks = [
            child.lora.rank
            for child in recipe.stages
            if child.lora and recipe.get_parent_stage(child) == stage
        ]
        options[f"{prefix}.lora.rank"] = min([AdapterConfig().rank, *child_ranks])
    keys = list(options)
    for index, last_key in enumerate(keys):
        for count in range(index + 1):
            for other_keys in combinations(keys[:index], count):
                yield {key: options[key] for key in (*other_keys, last_key)}

    if isinstance(stage, SftStage) and stage.also_seconds:
        options[f"{prefix}.also_seconds"] = []
        yield options
    is_chunked = isinstance(stage, NftStage) and resources.model.needs_image
    if len(recipe.stages) > 1 and not stage.name and not is_chunked:
        options[f"{prefix}.name"] = get_stage_name(stage)  # the default name changes with the length
    length_key = f"{prefix}.{'chunk_seconds' if is_chunked else 'clip_seconds'}"
    shape, _ = get_call_shape(recipe.video, stage, stage.clip_seconds)
    frame_step = resources.model.geometry.frame_step
    for frame_count in range(shape.frames - frame_step, 1, -frame_step):
        yield options | {length_key: round((frame_count - 1) / shape.fps, 4)}


def _find_parallelism_options(resources: StageResources) -> Changes:
    """FSDP is not suggested for an nft stage, where it needs workers that each hold the whole model."""
    stage, model = resources.stage, resources.model
    options: Changes = {}
    if resources.gpu_count == 1 or model.expert_count > 1:
        return options
    if stage.kind == "sft" and not stage.fsdp:
        options["fsdp"] = True
    if model.geometry.family == "Wan" and model.width % WAN_HEAD_SIZE == 0:
        frame_tokens = model.geometry.count_tokens(resources.recipe.video.get_clip_shape(0))
        degree = math.gcd(resources.gpu_count, model.width // WAN_HEAD_SIZE, frame_tokens)
        if degree > stage.context_parallel:
            options["context_parallel"] = degree
    return options


def _apply_changes(recipe: Recipe, changes: Changes) -> Recipe:
    content = recipe.model_dump(mode="json")
    for dotted_key, value in changes.items():
        *parent_keys, key = dotted_key.split(".")
        node = content
        for parent_key in parent_keys:
            index: Any = int(parent_key) if parent_key.isdigit() else parent_key
            node[index] = node[index] or {}
            node = node[index]
        node[key] = value
    return Recipe.model_validate(content)


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
