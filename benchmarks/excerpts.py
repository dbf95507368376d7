"""Cutting a video file into excerpts."""

from collections.abc import Iterator
from itertools import groupby

from dynsc.video.clip import Frame
from dynsc.video.sources import open_video


def split_into_excerpts(path: str, seconds: float) -> Iterator[list[Frame]]:
    """Yield consecutive excerpts of `seconds`, each timed from zero."""
    for _, part in groupby(open_video(path), lambda frame: int(frame.seconds / seconds)):
        frames = list(part)
        yield [Frame(frame.seconds - frames[0].seconds, frame.pixels) for frame in frames]
