"""The inputs of a stage's trainer."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from dynsc.config.model import AdapterConfig
from dynsc.config.recipe import AnyStage, Recipe
from dynsc.generators.lora.adapters import read_adapter
from dynsc.generators.protocol import Generator
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.layout import StageDirectory
from dynsc.runs.stage_results import PolicyFiles, get_initial_policy, get_stage_directory
from dynsc.utils.hashing import derive_seed
from dynsc_trainer.distributed import RankGroup
from dynsc_trainer.optimizer import FsdpOptimizerWrapper, OptimizerWrapper, ZeroOptimizerWrapper


@dataclass(frozen=True)
class StageContext:
    recipe: Recipe
    stage: AnyStage
    run: RunDirectory
    ranks: RankGroup
    initial_policy: PolicyFiles
    generator: Generator
    """The generator of `initial_policy.model`."""

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, stage: AnyStage, run: RunDirectory, ranks: RankGroup, generators: GeneratorCache
    ) -> Self:
        """Load the generator that `stage` starts from: in float32 if all of its weights are trained."""
        policy = get_initial_policy(recipe, stage, run)
        is_fsdp = stage.fsdp and ranks.world_size > 1
        ranks = replace(ranks, context_size=stage.context_parallel, is_fsdp=is_fsdp)
        gc.collect()  # an earlier stage's FSDP shards are in reference cycles
        generator = generators(policy.model, None if stage.lora else "float32")
        if is_fsdp:  # it will move to host memory, so no worker or later stage may get it from the cache
            generators.evict_generator()
        return cls(recipe, stage, run, ranks, policy, generator)

    @property
    def seed(self) -> int:
        return self.recipe.get_stage_seed(self.stage)

    @property
    def adapter_seed(self) -> int:
        return derive_seed(self.seed, "adapter")

    @property
    def updates(self) -> int:
        return self.recipe.get_update_count(self.stage)

    @property
    def directory(self) -> StageDirectory:
        """Only the main rank may write there."""
        return get_stage_directory(self.recipe, self.stage, self.run)

    def read_adapter(self, path: Path | None, lora: AdapterConfig) -> dict[str, Tensor] | None:
        """Return the adapter at `path`, padded to the rank and targets of `lora`. None gives None."""
        return read_adapter(str(path), self.generator.transformer, lora, self.adapter_seed) if path else None

    def create_optimizer(self, model: nn.Module) -> OptimizerWrapper:
        """Return the stage's optimizer over the trainable parameters of `model`."""
        if self.ranks.world_size == 1:
            return OptimizerWrapper(model, self.stage.optimizer, self.updates)
        if self.ranks.is_fsdp and not self.stage.lora:
            return FsdpOptimizerWrapper(model, self.stage.optimizer, self.updates, self.generator.transformer)
        return ZeroOptimizerWrapper(model, self.stage.optimizer, self.updates, self.recipe.zero)
