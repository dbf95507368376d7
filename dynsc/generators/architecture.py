"""What is known of a model without torch: its layout, valid clip shapes, and sizes for FLOPs and memory."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import dynsc_configs
from dynsc.config.model import ClipShape, ModelConfig
from dynsc.errors import DynscError

NOT_A_PIPELINE = (
    "is not a diffusers pipeline: expected a directory with a model_index.json. For a checkpoint in its "
    "original layout, or a single weights file, use the model's diffusers release, such as "
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers, or convert it with diffusers' conversion script"
)


def require_pipeline_layout(spec: ModelConfig) -> None:
    """Raise `DynscError` if `spec.path` exists locally and has no `model_index.json`."""
    directory = dynsc_configs.resolve_path(spec.path, "models")
    if directory.exists() and not (directory / "model_index.json").exists():
        raise DynscError(f"model '{spec.path}' {NOT_A_PIPELINE}")


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The VAE's compression factors, the spatial patch size, and the strides of valid clip shapes."""

    family: str
    channels: int = 16
    time_factor: int = 4
    space_factor: int = 8
    patch: int = 2
    frame_step: int = 4
    size_step: int = 16
    max_positions: int | None = None
    """The maximum token count along any axis, if the model has a position table."""
    fixed_shape: tuple[int, int, int] | None = None
    """Frames, height and width, if the model has learned position embeddings for one shape."""
    fixed_fps: float | None = None
    """The only frame rate, if the frame rate is an input of the model."""

    def get_latent_shape(self, shape: ClipShape) -> tuple[int, int, int, int]:
        """Return (channels, frames, height, width)."""
        frames = (shape.frames - 1) // self.time_factor + 1
        return self.channels, frames, shape.height // self.space_factor, shape.width // self.space_factor

    def count_tokens(self, shape: ClipShape) -> int:
        _, frames, height, width = self.get_latent_shape(shape)
        return frames * height * width // self.patch**2

    def validate_shape(self, shape: ClipShape) -> None:
        if self.fixed_fps and shape.fps != self.fixed_fps:
            raise DynscError(
                f"{self.family} has one frame rate: expected fps={self.fixed_fps:g}, got {shape.fps:g}"
            )
        if self.fixed_shape and (shape.frames, shape.height, shape.width) != self.fixed_shape:
            frames, height, width = self.fixed_shape
            raise DynscError(
                f"this {self.family} model makes one shape, not {shape.frames} frames of {shape.width}x"
                f"{shape.height}; the nearest is {frames} frames of {width}x{height}, "
                f"or clip_seconds={(frames - 1) / shape.fps:g}"
            )
        step, maximum = self.frame_step, self.max_positions and (self.max_positions - 1) * self.time_factor
        nearest = _round_to_multiple(shape.frames - 1, step, maximum)
        if shape.frames != nearest + 1:
            limit = f" up to {maximum + 1}" if maximum and shape.frames > maximum else ""
            raise DynscError(
                f"{self.family} makes {step}k + 1 frames{limit}, not {shape.frames}; "
                f"the nearest is {nearest + 1}, or clip_seconds={nearest / shape.fps:g}"
            )
        step, maximum = (
            self.size_step,
            self.max_positions and self.max_positions * self.patch * self.space_factor,
        )
        for name, size in (("height", shape.height), ("width", shape.width)):
            if size != (nearest := _round_to_multiple(size, step, maximum)):
                limit = f" up to {maximum}" if maximum and size > maximum else ""
                raise DynscError(
                    f"{name} must be a multiple of {step}{limit}, not {size}; the nearest is {nearest}"
                )


def _round_to_multiple(value: int, step: int, maximum: int | None) -> int:
    steps = max(1, round(value / step))
    return step * (min(steps, maximum // step) if maximum else steps)


VAE_BYTES = 8e9
SAVED_ATTENTION_FACTOR = 8
"""The memory to reserve, in units of one forward's block inputs. Two guided forwards store two units of
inputs and two of attention outputs, one block's backward takes under two, and the rest is headroom."""


def can_save_attention(block_input_bytes: float, state_bytes: float, memory_bytes: float) -> bool:
    """Whether a GPU with `memory_bytes` can store attention outputs instead of recomputing them.

    `block_input_bytes` is the sum over one forward's blocks, and `state_bytes` counts the transformer's
    weights and the optimizer's state.
    """
    return state_bytes + SAVED_ATTENTION_FACTOR * block_input_bytes <= memory_bytes


@dataclass(frozen=True, kw_only=True)
class Block:
    """A family's transformer block."""

    attention: Literal["dense", "linear", "joint"]
    """Among the video tokens. Joint attention includes the text tokens; the others add cross-attention."""
    square_matrices: int
    ffn_matrices: int
    """The number of (width, width) and of (width, ffn_width) matrices applied to each video token."""
    sampling_bytes: float
    training_bytes: float
    saved_bytes: float
    """Per token and unit of width, traced in bfloat16 with an adapter: the peak of a forward, the peak of
    one block's forward and backward, and each block's saved activations without checkpointing."""


@dataclass(frozen=True, kw_only=True)
class VaeCost:
    """Traced in float32. Bytes are per pixel of `count_live_pixels`, and FLOPs per pixel of the clip."""

    parameters: float = 0
    encode_bytes: float = 0
    decode_bytes: float = 0
    encode_flops: float = 0
    decode_flops: float = 0
    is_chunked: bool = True
    """Whether it processes a few frames at a time, so that its memory does not depend on their count."""
    tile_area: float = math.inf
    """The pixel count of one spatial tile."""

    def count_live_pixels(self, frame_count: int, area: int) -> float:
        """Return the pixel count that one clip's memory is proportional to. `area` is that of a frame."""
        return min(area, self.tile_area) * (1 if self.is_chunked else frame_count)

    def get_batch_size(self, frame_count: int, area: int) -> int:
        """Return how many clips fit in VAE_BYTES, and at least 1."""
        return max(1, int(VAE_BYTES / max(1, self.decode_bytes * self.count_live_pixels(frame_count, area))))


WAN_BLOCK = Block(
    attention="dense", square_matrices=6, ffn_matrices=2, sampling_bytes=32, training_bytes=81, saved_bytes=53
)
WAN_14B_BLOCK = replace(WAN_BLOCK, sampling_bytes=23, training_bytes=71, saved_bytes=46)
WAN_TOKEN_TIMESTEP_BLOCK = replace(WAN_BLOCK, sampling_bytes=65, training_bytes=121, saved_bytes=82)
SANA_BLOCK = Block(
    attention="linear",
    square_matrices=9,
    ffn_matrices=3,
    sampling_bytes=33,
    training_bytes=117,
    saved_bytes=104,
)
SANA_IMAGE_BLOCK = replace(SANA_BLOCK, sampling_bytes=59, training_bytes=159, saved_bytes=118)
COGVIDEOX_BLOCK = Block(
    attention="joint", square_matrices=4, ffn_matrices=2, sampling_bytes=27, training_bytes=50, saved_bytes=29
)
LTX2_BLOCK = Block(
    attention="dense", square_matrices=6, ffn_matrices=2, sampling_bytes=33, training_bytes=83, saved_bytes=60
)
HUNYUAN_BLOCK = Block(
    attention="joint", square_matrices=4, ffn_matrices=2, sampling_bytes=27, training_bytes=59, saved_bytes=35
)
COSMOS_BLOCK = Block(
    attention="dense", square_matrices=6, ffn_matrices=2, sampling_bytes=39, training_bytes=99, saved_bytes=72
)
LTX2_VAE = VaeCost(
    parameters=1.222e9,
    encode_bytes=173,
    decode_bytes=171,
    encode_flops=2.94e6,
    decode_flops=1.27e6,
    is_chunked=False,
)
HUNYUAN_VAE = VaeCost(
    parameters=1.261e9,
    encode_bytes=3_150,
    decode_bytes=3_160,
    encode_flops=23.4e6,
    decode_flops=41.8e6,
    is_chunked=False,
    tile_area=256 * 256,
)
WAN_VAE = VaeCost(
    parameters=127e6, encode_bytes=14_200, decode_bytes=19_600, encode_flops=5.1e6, decode_flops=8.5e6
)
WAN22_VAE = VaeCost(
    parameters=705e6, encode_bytes=7_270, decode_bytes=21_600, encode_flops=3.54e6, decode_flops=18.5e6
)
COGVIDEOX_VAE = VaeCost(
    parameters=216e6, encode_bytes=38_300, decode_bytes=91_600, encode_flops=8.8e6, decode_flops=18.6e6
)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    geometry: Geometry
    block: Block
    vae: VaeCost
    layers: int
    width: int
    ffn_width: int
    text_tokens: int
    parameters: float
    text_encoder_parameters: float
    needs_image: bool = False
    expert_count: int = 1
    """Transformers of these sizes, of which a forward runs one. `parameters` counts them all."""
