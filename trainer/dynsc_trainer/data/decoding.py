"""Decoding part of a long file: seek to it, and convert only the frames that are used."""

import math
from collections.abc import Generator
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
from av.video.reformatter import VideoReformatter

from dynsc.config.model import ClipShape
from dynsc.errors import VideoError
from dynsc.video.clip import find_first_nearer_tick
from dynsc.video.decode import EXACT_INTERPOLATION, DecodedFrame, decode_frames, open_container

TOLERANCE_SECONDS = 1e-6
REWIND_SECONDS = (0, 2, 30, math.inf)
"""A seek can land after its target, and is then retried this many seconds earlier."""


def read_clip(path: Path, start: float, stop: float, shape: ClipShape) -> np.ndarray:
    """Return RGB uint8 frames (T, H, W, 3) of `shape`.

    Output frame i is the frame nearest to `start + i / shape.fps`, among the frames before `stop`.
    """
    clip, filled_count = np.empty((shape.frames, shape.height, shape.width, 3), np.uint8), 0
    reformatter = VideoReformatter()
    with closing(_decode_from(path, start)) as frames:
        current = next(frames)
        for next_frame in chain(frames, [None]):
            end_index = shape.frames
            if next_frame and next_frame.seconds < stop - TOLERANCE_SECONDS:
                end_index = min(
                    find_first_nearer_tick(next_frame.seconds - start, current.seconds - start, shape.fps),
                    end_index,
                )
            if end_index > filled_count:
                clip[filled_count:end_index], filled_count = (
                    _resize_and_crop(current, shape, reformatter),
                    end_index,
                )
            if next_frame is None or filled_count == shape.frames:
                break
            current = next_frame
    return clip


def _decode_from(path: Path, start: float) -> Generator[DecodedFrame]:
    """Yield the frames of `path`, beginning at or before `start`."""
    for rewind in REWIND_SECONDS:
        with open_container(path) as (container, stream):
            # Each frame of an animated image is composited over the previous one.
            should_seek = container.format.name not in ("gif", "webp_anim", "apng") and start > rewind
            if should_seek and stream.time_base:
                container.seek(round((start - rewind) / stream.time_base), stream=stream)
            frames = decode_frames(container.demux(stream), stream)
            first = next(frames, None)
            if first and (first.seconds <= start + TOLERANCE_SECONDS or not should_seek):
                yield from chain([first], frames)
                return
    raise VideoError("the file has no frames")


def _resize_and_crop(decoded: DecodedFrame, shape: ClipShape, reformatter: VideoReformatter) -> np.ndarray:
    """Rotate the frame upright, scale it to cover `shape` at its aspect ratio, and crop the center."""
    _, frame, pixel_aspect = decoded
    quarter_turns = round(frame.rotation / 90)
    height, width = (shape.width, shape.height) if quarter_turns % 2 else (shape.height, shape.width)
    scale = max(height / frame.height, width / (frame.width * pixel_aspect))
    size = round(frame.width * pixel_aspect * scale), round(frame.height * scale)
    pixels = reformatter.reformat(
        frame, *size, "rgb24", interpolation=EXACT_INTERPOLATION, threads=1
    ).to_ndarray()
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return np.rot90(pixels[top : top + height, left : left + width], quarter_turns)
