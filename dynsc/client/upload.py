"""Streaming a video as a lossless request body, and the size limits that a reward server enforces."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from dynsc.errors import VideoTooLargeError
from dynsc.video.clip import Video, VideoLimits
from dynsc.video.decode import VideoFile
from dynsc.video.encode import write_video
from dynsc.video.sources import VideoSource

VIDEO_LIMITS = VideoLimits(frames=4000, frame_pixels=3840 * 2160, total_pixels=4000 * 1280 * 720)
"""Admits a minute of 720p at 60 fps."""
MAX_BODY_BYTES = 2 * 2**30
"""Admits 30 s of raw 720p frames at 24 fps."""
NPY_HEADER_BYTES = 128
CHUNK_BYTES = 2**20


def check_upload_size(frames: int, height: int, width: int) -> None:
    """Raise `VideoTooLargeError` if a server would reject an uncompressed RGB uint8 array of this size."""
    VIDEO_LIMITS.validate_size(frames, height, width)
    frame_bytes = 3 * height * width
    max_frames = (MAX_BODY_BYTES - NPY_HEADER_BYTES) // frame_bytes
    if frames > max_frames:
        raise VideoTooLargeError(
            f"{frames} frames of {width}x{height} exceed the reward server's limit of "
            f"{MAX_BODY_BYTES // 2**30} GiB for one video, which admits {max_frames} frames of that size"
        )


@contextmanager
def open_upload(source: VideoSource) -> Iterator[tuple[int, Callable[[], Iterator[bytes]]]]:
    """Yield the body's size in bytes, and a function that iterates over its chunks from the start.

    A file is sent unchanged, an array as `.npy` without a full copy, and a frame directory as a lossless mp4.
    """
    if isinstance(source, Video):
        header, frames = io.BytesIO(), source.frames
        np.lib.format.write_array_header_1_0(
            header, {"descr": "|u1", "fortran_order": False, "shape": frames.shape}
        )
        yield header.tell() + frames.nbytes, partial(_iterate_array_chunks, header.getvalue(), frames)
    elif isinstance(source, VideoFile):
        yield source.path.stat().st_size, partial(_iterate_file_chunks, source.path)
    else:
        with tempfile.TemporaryDirectory(prefix="dynsc-") as directory:
            path = Path(directory, "frames.mp4")
            write_video(path, (frame.pixels for frame in source), source.fps, lossless=True)
            yield path.stat().st_size, partial(_iterate_file_chunks, path)


def _iterate_array_chunks(header: bytes, frames: np.ndarray) -> Iterator[bytes]:
    step = max(1, CHUNK_BYTES // frames[0].nbytes)
    for start in range(0, len(frames), step):
        yield (b"" if start else header) + np.ascontiguousarray(frames[start : start + step]).data


def _iterate_file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
