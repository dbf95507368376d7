"""The in-memory video types, size limits, and subsampling by timestamp."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dynsc.errors import VideoError, VideoTooLargeError
from dynsc.video.arrays import Frames, VideoArgumentError, convert_frames, unwrap_frames

MIN_SIDE = 16
MAX_ASPECT_RATIO = 32
MIN_FPS = 1e-6


class Frame(NamedTuple):
    seconds: float
    pixels: np.ndarray
    """RGB uint8 (H, W, 3)."""


@dataclass(frozen=True)
class VideoLimits:
    frames: float = math.inf
    frame_pixels: float = 8192 * 4320
    total_pixels: float = math.inf

    def validate_size(self, frame_count: int, height: int, width: int) -> None:
        """Raise `VideoError` for a degenerate shape, or `VideoTooLargeError` for one over a limit."""
        if min(height, width) < MIN_SIDE:
            raise VideoError(f"frames of {width}x{height} are too small; each side needs {MIN_SIDE} px")
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise VideoError(
                f"frames of {width}x{height} exceed the aspect ratio limit of {MAX_ASPECT_RATIO}:1"
            )
        for unit, amount, limit in (
            ("frames", frame_count, self.frames),
            ("pixels in a frame", height * width, self.frame_pixels),
            ("pixels in all", frame_count * height * width, self.total_pixels),
        ):
            if amount > limit:
                raise VideoTooLargeError(f"the video has more than {limit:,.0f} {unit}")


DEFAULT_LIMITS = VideoLimits()


def check_fps(fps: float) -> None:
    if isinstance(fps, bool) or not hasattr(fps, "__float__") or not 0 < fps < math.inf:
        raise VideoArgumentError(f"fps must be a positive number, not {fps!r}")
    if fps < MIN_FPS:
        raise VideoArgumentError(f"fps must be at least {MIN_FPS:g}, not {fps}")


@dataclass(frozen=True, init=False)
class Video:
    """RGB uint8 frames (T, H, W, 3) at a constant frame rate."""

    frames: np.ndarray
    fps: float

    def __init__(self, frames: Frames, fps: float) -> None:
        """`frames` is an array, a tensor or a list of frames, as uint8 or as floats in [0, 1].

        Its shape is (T, H, W, 3), (T, 3, H, W) or (3, T, H, W), after an optional batch axis of size 1.
        """
        check_fps(fps)
        object.__setattr__(self, "frames", convert_frames(unwrap_frames(frames)))
        object.__setattr__(self, "fps", float(fps))
        DEFAULT_LIMITS.validate_size(*self.frames.shape[:3])

    def __iter__(self) -> Iterator[Frame]:
        return (Frame(index / self.fps, pixels) for index, pixels in enumerate(self.frames))


def find_first_nearer_tick(seconds: float, earlier: float, fps: float) -> int:
    """Return the first tick of a clock at `fps` that is nearer to `seconds` than to `earlier`."""
    # The 0.01 tolerance breaks ties identically for all containers, which round timestamps differently.
    return math.floor((earlier + seconds) / 2 * fps + 0.01) + 1


def limit_frame_rate(frames: Iterable[Frame], fps: float) -> Iterator[Frame]:
    """Keep the frame nearest to each tick of a clock at `fps`. A slower clip keeps all its frames."""
    tick, previous = 0, None
    for frame in frames:
        if previous is not None and tick < (
            later := find_first_nearer_tick(frame.seconds, previous.seconds, fps)
        ):
            yield previous
            tick = later
        previous = frame
    if previous is not None and tick <= previous.seconds * fps + 0.5:
        yield previous
