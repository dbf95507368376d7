"""Small copies of the evaluated videos, in a format that browsers play."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from dynsc.api.arguments import ProgressFactory
from dynsc.api.evaluation.cache import compute_key
from dynsc.api.evaluation.resampling import ResampledVideo
from dynsc.errors import VideoError
from dynsc.perception.trajectory import REFERENCE_FPS
from dynsc.utils.files import write_atomically
from dynsc.video.clip import Frame, limit_frame_rate
from dynsc.video.encode import write_preview

DIRECTORY_NAME = "previews"
MAX_LONG_SIDE = 480
CRF = 28

logger = logging.getLogger(__name__)


def get_preview_name(video: ResampledVideo) -> str:
    return f"{compute_key('preview', video.identity, MAX_LONG_SIDE, CRF)[:24]}.mp4"


def write_previews(videos: Sequence[ResampledVideo], directory: Path, open_progress: ProgressFactory) -> None:
    """Write the previews that `directory` lacks."""
    paths = {directory / get_preview_name(video): video for video in videos}
    missing = {path: video for path, video in paths.items() if not path.exists()}
    if not missing:
        return
    with open_progress(len(missing)) as on_progress:
        for count, (path, video) in enumerate(missing.items(), start=1):
            try:
                with write_atomically(path) as temporary_path:
                    write_preview(temporary_path, _downscale_frames(video), crf=CRF)
            except VideoError as error:  # the file changed after it was scored
                logger.warning("the report has no preview of %s: %s", video.path, error)
            on_progress(count, "previews")


def _downscale_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """H.264 needs even sides."""
    for seconds, pixels in limit_frame_rate(frames, REFERENCE_FPS):
        scale = min(MAX_LONG_SIDE / max(pixels.shape[:2]), 1)
        height, width = (max(2 * round(side * scale / 2), 2) for side in pixels.shape[:2])
        yield Frame(
            seconds, np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.HAMMING))
        )
