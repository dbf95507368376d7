"""A run's policy (its valid result, or a named checkpoint), and the settings to sample it with."""

__lazy_modules__ = [
    "torch",
    "dynsc.generators.families.registry",
    "dynsc.generators.lora.files",
    "dynsc.generators.protocol",
]

from pathlib import Path
from typing import Literal, Self

import torch

import dynsc_configs
from dynsc.config.model import ModelConfig, SamplerConfig
from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, Recipe
from dynsc.config.stage import VideoSize
from dynsc.errors import DynscError
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.files import Lora, convert_adapter, read_full_lora
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.generators.protocol import Generator
from dynsc.runs.directory import RunDirectory
from dynsc.runs.stage_results import CheckpointPolicy, StageResult, read_checkpoint_policy, read_stage_result
from dynsc.utils.schema import StrictModel

SETTINGS_FILE_NAME = "dynsc_sampling.json"
"""A merged model keeps its run's settings under this name."""


class SamplingSettings(StrictModel):
    """The defaults of `generate_videos`. None means that the source has no value."""

    format: Literal[1] = 1
    model: ModelConfig
    video: VideoSize | None = None
    seconds: float | None = None
    chunk_seconds: float | None = None
    sampler: SamplerConfig | None = None
    prompts: str | None = None
    seed: int = 0
    batch: int = 1

    def replace_model(self, path: str) -> Self:
        """Return these settings for the merged model at `path`. Only a built-in prompt file is kept."""
        prompts = self.prompts if (self.prompts or "").startswith(dynsc_configs.BUILTIN_PREFIX) else None
        return self.model_copy(update={"model": self.model.replace_with_merged(path), "prompts": prompts})


def get_sampling_settings(recipe: Recipe, stage: AnyStage) -> SamplingSettings:
    """Return the stage's evaluation settings. An sft stage has none, and uses the first nft stage's."""
    settings = SamplingSettings(
        model=recipe.model, video=recipe.video, seconds=stage.clip_seconds, seed=recipe.seed
    )
    nft = next((each for each in (stage, *recipe.stages) if isinstance(each, NftStage)), None)
    if nft is None:
        return settings
    batch = nft.micro_batch if nft is stage else 1
    return settings.model_copy(
        update={
            "sampler": nft.evaluation.sampler,
            "prompts": nft.prompts.report,
            "batch": batch,
            "chunk_seconds": nft.chunk_seconds if nft is stage else None,
        }
    )


def describe_sampler(sampler: SamplerConfig) -> str:
    shift = "" if sampler.shift is None else f", shift {sampler.shift:g}"
    return f"{sampler.steps} steps, guidance {sampler.guidance:g}{shift}"


class RunPolicy:
    def __init__(
        self, directory: Path, stage: str | None = None, checkpoint: str | int | None = None
    ) -> None:
        """Without `checkpoint`, raises `DynscError` unless the stage has a valid gain."""
        run = RunDirectory(directory)
        self._result: StageResult | CheckpointPolicy = (
            read_stage_result(run, stage)
            if checkpoint is None
            else read_checkpoint_policy(run, stage, str(checkpoint))
        )
        self._directory, result = directory, self._result
        self.settings: SamplingSettings = get_sampling_settings(result.recipe, result.stage).model_copy(
            update={"model": result.model}
        )
        self.recipe = result.recipe
        self.base_fingerprint = result.base_fingerprint
        self.has_adapter = result.stage.lora is not None
        self.adapter_file = result.adapter if isinstance(result, StageResult) else None

    @property
    def metadata(self) -> AdapterMetadata:
        return AdapterMetadata(
            sampler=self.settings.sampler,
            base_fingerprint=self.base_fingerprint,
            base_dtype=self.settings.model.dtype,
        )

    @property
    def parameters(self) -> "dict[str, torch.Tensor] | None":
        """The transformer's parameters, for a checkpoint of a stage that trains all of the weights."""
        return (
            self._result.weights
            if isinstance(self._result, CheckpointPolicy) and not self.has_adapter
            else None
        )

    def read_lora(self) -> "Lora | None":
        result = self._result
        if isinstance(result, StageResult):
            return read_full_lora(str(result.adapter)) if result.adapter else None
        name = f"update {result.update} of {self._directory}"
        return convert_adapter(name, result.weights, result.lora) if result.lora else None


def compute_fingerprint(model: ModelConfig, generator: "Generator | None" = None) -> str:
    """Return the fingerprint of `model` in its own dtype. `generator` is reused if its weights match."""
    keys = {"path", "dtype", "frozen_loras"}
    if generator is None or generator.spec.model_dump(include=keys) != model.model_dump(include=keys):
        generator = load_generator(model, torch.device("cpu"))
    return generator.fingerprint


def require_recorded_base(
    model: ModelConfig, expected: str | None, generator: "Generator | None" = None
) -> None:
    """Raise `DynscError` if the run recorded the fingerprint `expected`, and `model` has another."""
    if expected and (actual := compute_fingerprint(model, generator)) != expected:
        subject = f"model '{model.path}'" + (" with its frozen_loras" if model.frozen_loras else "")
        raise DynscError(
            f"{subject} has other weights than the run was trained on: "
            f"expected fingerprint {expected[:12]}, got {actual[:12]}; restore the original weights"
        )
