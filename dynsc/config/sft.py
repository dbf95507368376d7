"""The keys of an sft stage."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dynsc.config.model import AdapterConfig, ClipShape
from dynsc.config.stage import StageConfig, VideoSize
from dynsc.utils.schema import StrictModel
from dynsc.video.fluxflow import FluxFlow

BUILTIN_SHAPES = "builtin:shapes"
DEFAULT_CLIP_COUNT = 1024
MICRO_BATCH_PIXELS = 50_000_000


def count_clips_in_pixels(pixel_count: int, shape: ClipShape) -> int:
    """Return how many clips of `shape` fit in `pixel_count` pixels, and at least 1."""
    return max(1, pixel_count // (shape.frames * shape.height * shape.width))


class FootageConfig(StrictModel):
    default_caption: str | None = Field(
        None, description="The caption of videos that have none, which are otherwise an error."
    )
    validation_share: float = Field(
        0.05, gt=0, lt=1, description="The fraction of source videos that is held out."
    )
    max_unreadable: float = Field(
        0.1, ge=0, le=1, description="The run stops if a larger fraction of the files is unreadable."
    )
    readers: int = Field(4, gt=0, description="Decoding threads per rank.")
    scans: str | None = Field(None, description="A cache directory for cut detection, which runs can share.")


class SftStage(StageConfig):
    kind: Literal["sft"]
    data: str = Field(description="A directory of videos, a csv, tsv or jsonl table, or `builtin:shapes`.")
    footage: FootageConfig = FootageConfig()
    clips: int = Field(
        DEFAULT_CLIP_COUNT,
        gt=0,
        description="Training clips that `builtin:shapes` renders at `clip_seconds`.",
    )
    batch_size: int = Field(32, gt=0, description="Clips per update at `clip_seconds`, over all ranks.")
    micro_batch: int | None = Field(
        None, gt=0, description="Clips per model call; by default as many as fit in 50 million pixels."
    )
    also_seconds: tuple[Annotated[float, Field(gt=0)], ...] = Field(
        (), description="Further clip lengths, which alternate by update at the same frames per batch."
    )
    lora: AdapterConfig | None = Field(None, description="Train this adapter instead of all weights.")
    fluxflow: FluxFlow = FluxFlow()
    caption_dropout: float = Field(
        0.1, ge=0, le=1, description="The fraction of clips that is trained with an empty prompt."
    )
    validation_samples: int = Field(
        64, gt=0, description="Held-out clips in the validation loss, which is computed at each checkpoint."
    )
    compile: bool = Field(
        False, description="Also compile the blocks of small models and on a CPU. Otherwise only on a GPU."
    )

    @model_validator(mode="after")
    def _reject_ignored_keys(self) -> Self:
        if self.data == BUILTIN_SHAPES and self.footage != FootageConfig():
            raise ValueError(f"the footage keys apply to video files, and not to {BUILTIN_SHAPES}")
        if self.data != BUILTIN_SHAPES and self.clips != DEFAULT_CLIP_COUNT:
            raise ValueError(f"clips applies only to {BUILTIN_SHAPES}; all clips of video files are used")
        return self

    @property
    def lengths(self) -> tuple[float, ...]:
        return (self.clip_seconds, *self.also_seconds)

    def scale_clip_count(self, clip_count: int, seconds: float) -> int:
        """Return the number of `seconds`-long clips with the duration of `clip_count` at `clip_seconds`."""
        return max(1, round(clip_count * (self.clip_seconds / seconds)))

    def get_micro_batch_size(self, video: VideoSize, seconds: float) -> int:
        """Return the clips per model call at the length `seconds`."""
        if self.micro_batch:
            return self.scale_clip_count(min(self.micro_batch, self.batch_size), seconds)
        default_size = count_clips_in_pixels(MICRO_BATCH_PIXELS, video.get_clip_shape(seconds))
        return min(default_size, self.scale_clip_count(self.batch_size, seconds))
