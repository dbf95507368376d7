"""Transformations under which the reward should be invariant. Each result can be iterated repeatedly."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dynsc.video.clip import Frame
from dynsc.video.encode import write_preview
from dynsc.video.sources import open_video

SCALE = 0.75
CRF = 23


@dataclass(frozen=True)
class _MappedVideo:
    video: Iterable[Frame]
    transform: Callable[[np.ndarray], np.ndarray]

    def __iter__(self) -> Iterator[Frame]:
        return (Frame(seconds, self.transform(pixels)) for seconds, pixels in self.video)


def _resize_frame(pixels: np.ndarray) -> np.ndarray:
    height, width = (round(side * SCALE) for side in pixels.shape[:2])
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


def _crop_to_even_sides(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels[: pixels.shape[0] // 2 * 2, : pixels.shape[1] // 2 * 2])


@contextmanager
def _reencode_video(video: Iterable[Frame]) -> Iterator[Iterable[Frame]]:
    with tempfile.TemporaryDirectory(prefix="dynsc-") as directory:
        path = Path(directory, "video.mp4")
        write_preview(path, _MappedVideo(video, _crop_to_even_sides), crf=CRF, speed="medium")
        yield open_video(path)


PERTURBATIONS: dict[str, Callable[[Iterable[Frame]], AbstractContextManager[Iterable[Frame]]]] = {
    "mirrored": lambda video: nullcontext(_MappedVideo(video, np.fliplr)),
    "reencoded": _reencode_video,
    "resized": lambda video: nullcontext(_MappedVideo(video, _resize_frame)),
}
