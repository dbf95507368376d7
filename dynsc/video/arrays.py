"""Converting in-memory frames, in the forms that pipelines return, to RGB uint8 (T, H, W, 3)."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dynsc.errors import DynscError, VideoError

RANGE_TOLERANCE = 0.05
"""How far floats may overshoot [0, 1], as an unclamped decoder's do."""


class VideoArgumentError(DynscError):
    """A caller's mistake, such as a missing `fps`. Unlike `VideoError`, it never becomes a failed score."""


class Array(Protocol):
    """A numpy array or a torch tensor."""

    def __array__(self) -> np.ndarray: ...


Frames = Array | Sequence[Any]


def get_shape(frames: Any) -> tuple[int, ...]:
    """The shape of an array, a tensor, a PIL image or nested lists of those. Any other value has ()."""
    if isinstance(frames, Image.Image):
        return frames.height, frames.width, 3
    if isinstance(frames, list | tuple):
        return len(frames), *(get_shape(frames[0]) if frames else ())
    return tuple(getattr(frames, "shape", ()))


def get_frame_axes(frames: Any) -> tuple[int, int, int, int]:
    """The indices of the time, height, width and channel axes. A list's items are always frames."""
    shape, is_list = get_shape(frames), isinstance(frames, list | tuple)
    if len(shape) == 4 and 0 not in shape:
        if shape[3] == 3:
            return 0, 1, 2, 3
        if shape[:2] == (3, 3) and not is_list:
            raise VideoArgumentError(
                f"frames of shape {shape} could be (T, 3, H, W) or (3, T, H, W); pass them as (T, H, W, 3)"
            )
        if shape[1] == 3:
            return 0, 2, 3, 1
        if shape[0] == 3 and not is_list:
            return 1, 2, 3, 0
    hint = f"; for a batch of {shape[0]} videos, call score_batch" if len(shape) == 5 and shape[0] > 1 else ""
    raise VideoArgumentError(
        f"frames must have the shape (T, H, W, 3), (T, 3, H, W) or (3, T, H, W), not {shape}{hint}"
    )


def unwrap_frames(frames: Any) -> Any:
    """Check the type of `frames`, and remove a leading batch axis of size 1."""
    shape = get_shape(frames)
    if not shape:
        hint = "; pass its `frames` attribute" if hasattr(frames, "frames") else ""
        raise VideoArgumentError(
            "a video must be a path, an array, a tensor or a list of frames, "
            f"not {type(frames).__name__}{hint}"
        )
    if len(shape) == 1 and shape[0] and isinstance(frames, list | tuple):
        raise VideoArgumentError(
            f"a list of frames must hold PIL images, arrays or tensors, not {type(frames[0]).__name__}; "
            "for a list of videos, call score_batch"
        )
    return frames[0] if len(shape) == 5 and shape[0] == 1 else frames


def convert_frames(frames: Any) -> np.ndarray:
    """RGB uint8 (T, H, W, 3). An array that is already in that form is not copied."""
    shape = get_shape(frames)
    axes = get_frame_axes(frames)
    if not isinstance(frames, list | tuple):
        frames = _convert_to_numpy(frames)
        if frames.dtype == np.uint8 and axes[3] == 3:
            return frames
    converted = np.empty([shape[axis] for axis in axes], np.uint8)
    destination = converted.transpose(np.argsort(axes).tolist())
    for index, frame in enumerate(frames):
        if get_shape(frame) != shape[1:]:
            raise VideoArgumentError(f"frame {index} has the shape {get_shape(frame)}, expected {shape[1:]}")
        destination[index] = _convert_to_uint8(_convert_to_numpy(frame))
    return converted


def convert_image(image: Image.Image) -> np.ndarray:
    """RGB uint8 (H, W, 3)."""
    if image.mode in ("I", "F"):
        raise VideoArgumentError(f"32-bit pixels (mode {image.mode}) have no known range")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _convert_to_numpy(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image):
        return convert_image(value)
    if hasattr(value, "detach"):  # a tensor, recognized without importing torch
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()  # numpy has no bfloat16
    return np.asarray(value)


def _convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """The range is never inferred from the values: a bright video in [-1, 1] has no negative ones."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind != "f":
        raise VideoArgumentError(f"frames must be uint8 in [0, 255] or floats in [0, 1], not {pixels.dtype}")
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        raise VideoError("the frames contain NaN or infinite values")
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        raise VideoArgumentError(
            f"float frames must be in [0, 1], but have values from {low:.3g} to {high:.3g}; "
            "rescale [-1, 1] with (frames + 1) / 2, and [0, 255] with frames / 255"
        )
    return np.rint(pixels.clip(0, 1) * np.float32(255)).astype(np.uint8)
