"""Tasks and results. They reference tensors and videos by artifact name."""

from typing import Annotated, Literal

from pydantic import Field

from dynsc.config.model import AdapterConfig, ClipShape, ModelConfig, SamplerConfig
from dynsc.results import Score
from dynsc.utils.schema import StrictModel


class PublishedAdapter(StrictModel):
    adapter: str
    """An artifact name. It is a content hash, and so also the policy's version."""
    lora: AdapterConfig


class DescribeServerTask(StrictModel):
    """Requests the preset and terms of the worker's reward server."""

    kind: Literal["preset"] = "preset"


class DescribeServerResult(StrictModel):
    kind: Literal["preset"] = "preset"
    fingerprint: str
    terms: str = ""
    calibrated: bool = False
    term_names: tuple[str, ...] = ()


class EncodePromptsTask(StrictModel):
    kind: Literal["encode"] = "encode"
    model: ModelConfig
    prompts: tuple[str, ...]


class EncodeImagesTask(StrictModel):
    kind: Literal["images"] = "images"
    model: ModelConfig
    images: tuple[str, ...]
    """Artifacts that hold `pixels` at the clip's size."""
    shape: ClipShape


class EncodeResult(StrictModel):
    kind: Literal["encode"] = "encode"
    conditioning: tuple[str, ...]
    """An artifact per prompt or image."""


class SampleSpec(StrictModel):
    conditioning: tuple[str, ...]
    """Artifacts that are merged: the prompt's text, and its image if it has one."""
    seed: int
    prompt: str = ""
    """For the reward terms that need it."""


class RolloutTask(StrictModel):
    """A micro-batch. It fully determines its videos, so every worker returns the same result."""

    kind: Literal["rollout"] = "rollout"
    model: ModelConfig
    weights: str | None = None
    """The expected fingerprint of the transformer. None for a model in the run directory."""
    policy: PublishedAdapter | None
    """None is the model without an adapter."""
    samples: tuple[SampleSpec, ...]
    negative: str
    shape: ClipShape
    """Of one chunk."""
    chunk_count: int = 1
    sampler: SamplerConfig
    guidance_interval: int = 1
    """See `Generator.sample`."""
    terms: tuple[str, ...] = ()
    """Additional reward terms, which are measured but excluded from a score's `reward`."""
    keep_latents: bool = False
    keep_videos: bool = False


class Rollout(StrictModel):
    score: Score
    latents: str | None = None
    video: str | None = None


class RolloutResult(StrictModel):
    kind: Literal["rollout"] = "rollout"
    items: tuple[Rollout, ...]


Task = Annotated[
    DescribeServerTask | EncodePromptsTask | EncodeImagesTask | RolloutTask, Field(discriminator="kind")
]
Result = Annotated[DescribeServerResult | EncodeResult | RolloutResult, Field(discriminator="kind")]
