"""Writing mp4 files."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from dynsc.utils.files import write_atomically
from dynsc.video.clip import Frame

TIME_BASE = Fraction(1, 90_000)
BT709_PRIMARIES, SRGB_TRANSFER = 1, 13
"""FFmpeg's enum values. Browsers guess the color space of a file that lacks these tags."""


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float, *, lossless: bool) -> None:
    """Write RGB uint8 frames (H, W, 3) atomically. Without `lossless`, it is yuv420p and needs even sides."""
    codec, pixel_format, options = (
        ("libx264rgb", "rgb24", {"qp": "0", "preset": "veryfast"})
        if lossless
        else ("libx264", "yuv420p", {"crf": "16"})
    )
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", format="mp4") as container,
    ):
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.pix_fmt = pixel_format
        for index, pixels in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))


def write_preview(path: Path, frames: Iterable[Frame], *, crf: int = 24, speed: str = "veryfast") -> None:
    """Write a small file for browsers, keeping each frame's timestamp. The sides must be even.

    `crf` and `speed` are x264's constant rate factor and preset.
    """
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        # Without B-frames, the file's length is right however uneven the times are.
        stream = container.add_stream(
            "libx264", options={"crf": str(crf), "preset": speed, "bf": "0", "g": "60"}
        )
        stream.cctx.pix_fmt, stream.cctx.time_base = "yuv420p", TIME_BASE
        stream.cctx.colorspace = Colorspace.ITU709
        stream.cctx.color_range = ColorRange.MPEG
        stream.cctx.color_primaries, stream.cctx.color_trc = BT709_PRIMARIES, SRGB_TRANSFER
        pts = -1
        for index, (seconds, pixels) in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            pts = max(round(seconds / TIME_BASE), pts + 1)  # some files repeat a timestamp
            frame.pts, frame.time_base = pts, TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
