"""Bringing videos to a common duration, frame rate and size, on all of which the metrics depend."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median_low
from typing import Self

import numpy as np
from PIL import Image
from pydantic import BaseModel

from dynsc.errors import VideoError
from dynsc.perception.trajectory import REFERENCE_FPS
from dynsc.video.clip import MIN_SIDE, Frame, find_first_nearer_tick
from dynsc.video.sources import open_video

FPS_TOLERANCE = 0.002
"""Frame rates that differ by less than this fraction are equal. Containers round timestamps."""
MIN_FRACTION_OF_MEDIAN = 0.5
"""A video under this fraction of the shortest model's median duration does not shorten all the others."""
MIN_FRACTION_OF_LENGTH = 0.95
"""A video of at least this fraction of a requested length counts as having that length."""


@dataclass(frozen=True)
class VideoInfo:
    frame_count: int
    fps: float
    size: tuple[int, int] | None
    """Width and height. A saved score has none."""

    @classmethod
    def from_frames(cls, frames: Iterable[Frame]) -> Self:
        frame_count, last_seconds, size = 0, 0.0, (0, 0)
        for frame in frames:
            frame_count, last_seconds, size = frame_count + 1, frame.seconds, frame.pixels.shape[1::-1]
        if last_seconds <= 0:
            raise VideoError(f"expected at least 2 frames with increasing timestamps, got {frame_count}")
        return cls(frame_count, round((frame_count - 1) / last_seconds, 4), size)

    @property
    def duration_seconds(self) -> float:
        return self.frame_count / self.fps

    def count_frames_at(self, fps: float) -> int:
        """Return the number of ticks at `fps` that have a frame within half a period."""
        return math.floor((self.frame_count - 1) / self.fps * fps + 0.51) + 1


class CommonFormat(BaseModel):
    """What all videos of one length are resampled to."""

    frame_count: int
    fps: float
    size: tuple[int, int] | None
    """The smallest video's. Other videos are scaled to its area, and keep their aspect ratio."""

    @property
    def duration_seconds(self) -> float:
        return self.frame_count / self.fps

    def describe_format(self) -> str:
        size = f", {self.size[0]}x{self.size[1]}" if self.size else ""
        return f"{self.duration_seconds:.2f} s ({self.frame_count} frames at {self.fps:.4g} fps){size}"

    def get_target(self, info: VideoInfo) -> VideoInfo | None:
        """Return what a video must be resampled to. None if it already has this format."""
        size = info.size
        if size and self.size and (scale := math.sqrt(math.prod(self.size) / math.prod(size))) < 1:
            size = max(round(size[0] * scale), MIN_SIDE), max(round(size[1] * scale), MIN_SIDE)
        is_same = (info.frame_count, info.size) == (self.frame_count, size) and _is_same_fps(
            info.fps, self.fps
        )
        return None if is_same else VideoInfo(self.frame_count, self.fps, size)


def select_common_format(models: Sequence[Sequence[VideoInfo]], seconds: float | None) -> CommonFormat | None:
    """Return the largest format that needs no upsampling. None if no video is long enough.

    Args:
        models: The readable videos of each model.
        seconds: The requested length. With None, it is that of the shortest video that is not an outlier.
    """
    if seconds is None:
        medians = [median_low(info.duration_seconds for info in infos) for infos in models if infos]
        min_seconds = MIN_FRACTION_OF_MEDIAN * min(medians, default=0)
    else:
        min_seconds = MIN_FRACTION_OF_LENGTH * seconds
    usable = [info for infos in models for info in infos if info.duration_seconds >= min_seconds]
    if not usable:
        return None
    fps = min(info.fps for info in usable)
    if not all(_is_same_fps(info.fps, fps) for info in usable):
        fps = min(fps, REFERENCE_FPS)  # the scorer would otherwise resample a second time
    frame_count = min(info.count_frames_at(fps) for info in usable)
    if seconds is not None:
        frame_count = min(frame_count, round(seconds * fps) + 1)
    size = min((info.size for info in usable if info.size), key=math.prod, default=None)
    return CommonFormat(frame_count=frame_count, fps=fps, size=size)


def _is_same_fps(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=FPS_TOLERANCE)


@dataclass(frozen=True)
class ResampledVideo:
    """A video file's frames, after resampling. Each iteration decodes the file again."""

    path: Path
    content_hash: str
    input_fps: float | None
    """The frame rate of a directory of frames or a `.npy` file."""
    target: VideoInfo | None = None
    """None leaves the frames unchanged."""

    @property
    def identity(self) -> list[object]:
        """Everything that determines the frames, for cache keys."""
        return [self.content_hash, self.input_fps, self.target and astuple(self.target)]

    def __iter__(self) -> Iterator[Frame]:
        source, target = open_video(self.path, self.input_fps), self.target
        if target is None:
            yield from source
            return
        for index, pixels in zip(
            range(target.frame_count), _sample_nearest(source, target.fps), strict=False
        ):
            if target.size and pixels.shape[1::-1] != target.size:
                pixels = np.asarray(Image.fromarray(pixels).resize(target.size, Image.Resampling.HAMMING))
            yield Frame(index / target.fps, pixels)


def _sample_nearest(frames: Iterable[Frame], fps: float) -> Iterator[np.ndarray]:
    """Yield the frame nearest to each tick at `fps`. The last frame repeats without end."""
    tick, previous = 0, None
    for frame in frames:
        if previous is not None:
            while tick < find_first_nearer_tick(frame.seconds, previous.seconds, fps):
                yield previous.pixels
                tick += 1
        previous = frame
    while previous is not None:
        yield previous.pixels
