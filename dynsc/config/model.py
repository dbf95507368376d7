"""The configuration of a generator, its adapter and its sampler, in recipes and in tasks."""

from typing import Literal, Self

from pydantic import Field

from dynsc.utils.schema import StrictModel


class WeightedLora(StrictModel):
    path: str
    strength: float = 1.0


class ModelConfig(StrictModel):
    path: str = Field(description="A diffusers pipeline: a directory, a hub name or `builtin:shapes`.")
    dtype: Literal["float32", "bfloat16"] = Field("float32", description="The frozen weights' dtype.")
    negative_prompt: str = Field("", description="The negative prompt of classifier-free guidance.")
    prompt_suffix: str = Field("", description="Appended to each positive prompt, for the text encoder only.")
    pipeline: str | None = Field(
        None, description="Overrides the pipeline class, for a checkpoint that supports two."
    )
    frozen_loras: tuple[WeightedLora, ...] = Field(
        (), description="LoRAs that are merged into the frozen base, each as `{path: FILE, strength: 1.0}`."
    )

    def replace_with_merged(self, path: str) -> Self:
        """Return the config of this model's saved copy at `path`, whose weights contain `frozen_loras`."""
        return self.model_copy(update={"path": path, "frozen_loras": ()})


class AdapterConfig(StrictModel):
    rank: int = Field(32, gt=0, description="The LoRA's rank.")
    alpha: int = Field(64, gt=0, description="The LoRA's output is scaled by alpha / rank.")
    targets: tuple[str, ...] = Field(
        ("to_q", "to_k", "to_v", "to_out.0"),
        min_length=1,
        description="Name suffixes of the adapted linear layers, as in peft's `target_modules`.",
    )


class SamplerConfig(StrictModel):
    steps: int = Field(10, gt=0, description="Denoising steps of the checkpoint's scheduler.")
    guidance: float = Field(1.0, ge=1, description="The classifier-free guidance scale; 1 disables it.")
    shift: float | None = Field(
        None, gt=0, description="A flow model's timestep shift; null keeps the checkpoint's."
    )


class ClipShape(StrictModel):
    frames: int
    height: int
    width: int
    fps: float
