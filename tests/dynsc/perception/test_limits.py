import tracemalloc

import numpy as np
import pytest

from dynsc.errors import VideoTooLargeError
from dynsc.perception.backends.protocol import MAX_DETECTIONS
from dynsc.video.clip import Video


def render_dots(dot_count, frame_count=3, scatter=False):
    frames, random = np.zeros((frame_count, 342, 630, 3), np.uint8), np.random.default_rng(0)
    for frame in frames:
        cells = random.choice(38 * 70, dot_count, replace=False) if scatter else np.arange(dot_count)
        for row, column in zip(*np.divmod(cells, 70), strict=True):
            frame[9 * row : 9 * row + 4, 9 * column : 9 * column + 4] = (
                random.integers(90, 255, 3) if scatter else 200
            )
    return Video(frames, 16)


def test_too_many_detections_are_refused(shapes):
    with pytest.raises(VideoTooLargeError, match=f"2,660 detections, and the limit is {MAX_DETECTIONS}"):
        shapes.score_frames(render_dots(2660), "")


def test_association_at_the_limit_needs_little_memory(shapes):
    video = render_dots(MAX_DETECTIONS)
    tracemalloc.start()
    shapes.score_frames(video, "")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 40e6


def test_too_many_tracklets_are_refused(shapes):
    with pytest.raises(VideoTooLargeError, match="tracks start within 3 s"):
        shapes.score_frames(render_dots(MAX_DETECTIONS, 12, scatter=True), "")


def test_overlapping_boxes_beyond_the_limit_are_refused(shapes):
    stripes = np.add.outer(np.arange(300), np.arange(300)) % 5 == 0
    frames = np.broadcast_to(stripes[None, ..., None] * np.uint8(200), (2, 300, 300, 3))
    with pytest.raises(VideoTooLargeError, match="times its area"):
        shapes.score_frames(Video(frames, 16), "")
