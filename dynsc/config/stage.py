"""The recipe keys that every kind of stage has."""

from pydantic import Field

from dynsc.config.model import ClipShape
from dynsc.errors import DynscError
from dynsc.utils.schema import StrictModel


class VideoSize(StrictModel):
    height: int = Field(gt=0, description="Frame height in pixels.")
    width: int = Field(gt=0, description="Frame width in pixels.")
    fps: float = Field(gt=0, description="The frame rate that the model was trained at.")

    def get_clip_shape(self, seconds: float) -> ClipShape:
        """Return the shape of a clip of `seconds * fps + 1` frames."""
        return ClipShape(frames=round(seconds * self.fps) + 1, **self.model_dump())


def split_into_chunks(shape: ClipShape, chunk_seconds: float | None) -> tuple[ClipShape, int]:
    """Return the shape of one chunk of the clip `shape`, and the number of chunks, which share end frames."""
    step = max(round((chunk_seconds or 0) * shape.fps), 1)
    if chunk_seconds is None or step >= shape.frames - 1:
        return shape, 1
    chunk_count, remainder = divmod(shape.frames - 1, step)
    if remainder:
        nearest = " or ".join(f"{count * step / shape.fps:g}" for count in (chunk_count, chunk_count + 1))
        raise DynscError(
            f"a clip of {(shape.frames - 1) / shape.fps:g} s is not a whole number of chunks with "
            f"chunk_seconds={chunk_seconds:g}; use {nearest} s"
        )
    return shape.model_copy(update={"frames": step + 1}), chunk_count


class OptimizerConfig(StrictModel):
    learning_rate: float = Field(3e-4, gt=0, description="AdamW's peak learning rate.")
    momentum: float = Field(
        0.9, ge=0, lt=1, description="AdamW's beta1. A lower value reduces the constraint controller's lag."
    )
    weight_decay: float = Field(1e-4, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this global norm.")
    warmup: int = Field(0, ge=0, description="Updates of linear learning-rate warmup.")
    decay_after: int | None = Field(
        None, gt=0, description="The update after which the learning rate decays as 1/sqrt(update)."
    )
    cooldown: float = Field(
        0.0, ge=0, le=1, description="The final fraction of updates over which the rate decays to zero."
    )


class StageConfig(StrictModel):
    name: str | None = Field(
        None,
        pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$",
        description="By default the kind and clip length, as in `nft-5s`.",
    )
    start: str = Field(
        "previous", description="The initial weights: `previous`, `base`, or an earlier stage's name."
    )
    updates: int | None = Field(None, gt=0, description="Optimizer steps; overrides the top-level key.")
    clip_seconds: float = Field(5.0, gt=0, description="A clip has `clip_seconds * fps + 1` frames.")
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint_every: int = Field(
        5, gt=0, description="Updates between checkpoints. Each evaluation also saves one."
    )
    gradient_checkpointing: bool = Field(
        True,
        description="Recompute activations to save memory. Attention outputs are stored if they fit.",
    )
    fsdp: bool = Field(
        False, description="With several ranks, [shard the weights](deployment.md#large-models)."
    )
    context_parallel: int = Field(1, gt=0, description="The ranks over which each clip's tokens are split.")

    @property
    def lengths(self) -> tuple[float, ...]:
        """The clip lengths that the stage trains on, in seconds."""
        return (self.clip_seconds,)
