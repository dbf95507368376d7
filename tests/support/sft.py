"""Small sft runs on footage."""

from contextlib import nullcontext

import torch

from dynsc.config.recipe import Recipe
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc_trainer.context import StageContext
from dynsc_trainer.distributed import SINGLE_PROCESS
from dynsc_trainer.runner import run_stages
from tests.support.pipelines import NEGATIVE, SHAPE, get_tiny_model_directory

CPU = torch.device("cpu")


def create_sft_recipe(data, family="wan", updates=4, then=(), dtype="float32", **overrides):
    """`then` holds further stages, each as its differences from the first."""
    stage = {
        "kind": "sft",
        "data": str(data),
        "clip_seconds": 1,
        "batch_size": 3,
        "validation_samples": 2,
        "checkpoint_every": 2,
        "optimizer": {"learning_rate": 0.003},
    } | overrides
    return Recipe(
        updates=updates,
        model={"path": str(get_tiny_model_directory(family)), "negative_prompt": NEGATIVE, "dtype": dtype},
        video=SHAPE.model_dump(exclude={"frames"}),
        stages=[stage, *(stage | changes for changes in then)],
    )


def run_sft(recipe, directory, stop_after=None):
    def report_progress(completed_updates, status):
        if completed_updates == stop_after:
            raise KeyboardInterrupt

    run = RunDirectory(directory)
    run_stages(recipe, run, GeneratorCache(CPU, run), nullcontext, report_progress)
    return run


def create_stage_context(recipe, directory, ranks=SINGLE_PROCESS):
    run, [stage] = RunDirectory(directory), recipe.stages
    return StageContext.from_recipe(recipe, stage, run, ranks, GeneratorCache(CPU, run))
