"""Subsampling and downscaling a video to the frames that perception processes."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from dynsc.errors import VideoError
from dynsc.perception.trajectory import REFERENCE_FPS
from dynsc.video.clip import Frame, limit_frame_rate

MAX_CACHE_BYTES = 64 * 2**20


def sample_frames(video: Iterable[Frame], max_pixels: int) -> Iterator[Frame]:
    """Yield at most REFERENCE_FPS frames per second, downscaled to about `max_pixels` if they are larger."""
    previous_seconds = -math.inf
    for seconds, pixels in limit_frame_rate(video, REFERENCE_FPS):
        if seconds <= previous_seconds:
            raise VideoError(f"the timestamps go backwards at {previous_seconds:.2f} s")
        previous_seconds = seconds
        height, width = pixels.shape[:2]
        scale = math.sqrt(max_pixels / (height * width))
        if scale < 1:
            size = (math.ceil(width * scale), math.ceil(height * scale))
            pixels = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.HAMMING))
        yield Frame(seconds, pixels)


class SampledFrames:
    """A re-iterable `sample_frames`. A video within MAX_CACHE_BYTES is decoded only once."""

    def __init__(self, video: Iterable[Frame], max_pixels: int) -> None:
        self._video, self._max_pixels = video, max_pixels
        self._cache: list[Frame] | None = None

    def __iter__(self) -> Iterator[Frame]:
        if self._cache is not None:
            yield from self._cache
            return
        cache, byte_count = [], 0
        for frame in sample_frames(self._video, self._max_pixels):
            byte_count += frame.pixels.nbytes
            if byte_count <= MAX_CACHE_BYTES:
                cache.append(frame)
            else:
                cache.clear()
            yield frame
        self._cache = cache or None
