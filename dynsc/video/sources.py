"""Opening any supported video input (a path, a `Video` or in-memory frames) as an iterable of frames."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from dynsc.errors import VideoError, get_first_line
from dynsc.video.arrays import Frames, VideoArgumentError, get_frame_axes, get_shape, unwrap_frames
from dynsc.video.clip import DEFAULT_LIMITS, Video, VideoLimits, check_fps
from dynsc.video.decode import VideoFile
from dynsc.video.images import IMAGE_SUFFIXES, ImageSequence, is_animation, list_images

VideoLike = str | os.PathLike[str] | Video | Frames
VideoSource = Video | VideoFile | ImageSequence


def get_video_name(video: VideoLike) -> str:
    return os.fspath(video) if isinstance(video, str | os.PathLike) else "array"


def open_video(
    video: VideoLike, fps: float | None = None, limits: VideoLimits = DEFAULT_LIMITS
) -> VideoSource:
    """`fps` is for in-memory frames, `.npy` files and directories of frames, which have no frame rate.

    Invalid content raises `VideoError`, and invalid arguments raise `VideoArgumentError`.
    """
    if isinstance(video, str | os.PathLike):
        return _open_path(Path(video), fps, limits)
    if isinstance(video, Video):
        limits.validate_size(*video.frames.shape[:3])
        return video
    frames = unwrap_frames(video)
    return _open_frames(frames, _require_fps(fps, "an array"), limits)


def split_batch(videos: Frames | Iterable[VideoLike]) -> list[VideoLike]:
    """The videos of a 5-D array or tensor, or of an iterable of videos. Nothing is converted or copied."""
    if not isinstance(videos, Iterable) or isinstance(videos, str | bytes | Video | Mapping):
        raise VideoArgumentError(
            f"videos must be a list of videos or a 5-D array or tensor, not {type(videos).__name__}; "
            "put a single video in a list"
        )
    batch: list[VideoLike] = list(videos)
    if 2 <= len(shape := get_shape(batch)) <= 4:
        raise VideoArgumentError(
            f"videos must be a batch with 5 axes, not of shape {shape}; put a single video in a list"
        )
    return batch


def _open_path(path: Path, fps: float | None, limits: VideoLimits) -> VideoSource:
    try:
        if path.is_dir():
            return _open_directory(path, fps, limits)
        if path.is_fifo():
            raise VideoError("a pipe can't be read twice, as scoring requires; save the video to a file")
        with path.open("rb") as file:
            head = file.read(len(np.lib.format.MAGIC_PREFIX))
    except OSError as error:
        raise VideoError(str(error.strerror).lower()) from error
    if not head:
        raise VideoError("the file is empty")
    if path.suffix.lower() in IMAGE_SUFFIXES and not is_animation(path):
        raise VideoError("an image is not a video; for frames, name their directory")
    if head != np.lib.format.MAGIC_PREFIX:
        return VideoFile(path, limits)
    frames, fps = read_array(path), _require_fps(fps, "a .npy array")
    try:
        return _open_frames(unwrap_frames(frames), fps, limits)
    except VideoArgumentError as error:  # the dtype and shape are the file's content
        raise VideoError(str(error)) from error


def _open_frames(frames: Frames, fps: float, limits: VideoLimits) -> Video:
    """`limits` apply before the conversion allocates memory."""
    shape = get_shape(frames)
    limits.validate_size(*(shape[axis] for axis in get_frame_axes(frames)[:3]))
    return Video(frames, fps)


def _require_fps(fps: float | None, description: str) -> float:
    if fps is None:
        raise VideoArgumentError(f"{description} has no frame rate; give fps (--fps on the command line)")
    check_fps(fps)
    return fps


def read_array(npy: Path | bytes) -> np.ndarray:
    """Return a read-only array. A file is memory-mapped."""
    try:
        if isinstance(npy, Path):
            return np.load(npy, mmap_mode="r", allow_pickle=False)
        array = np.lib.format.read_array(io.BytesIO(npy), allow_pickle=False)
    except Exception as error:  # numpy's header parser raises several exception types
        raise VideoError(f"truncated or not a plain .npy array ({get_first_line(error)})") from error
    array.flags.writeable = False
    return array


def _open_directory(directory: Path, fps: float | None, limits: VideoLimits) -> ImageSequence:
    files = list_images(directory)
    if not files:
        raise VideoError(f"the directory has no frames ({', '.join(IMAGE_SUFFIXES)})")
    return ImageSequence(files, _require_fps(fps, "a directory of frames"), limits)


def check_prompt_count(prompts: Sequence[str | None] | None, video_count: int) -> None:
    if prompts is not None and (isinstance(prompts, str) or len(prompts) != video_count):
        raise VideoArgumentError(f"give a list of {video_count} prompts, one for each video")
