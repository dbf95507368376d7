import numpy as np
import pytest
from scipy import ndimage

from dynsc import Video
from dynsc.whole_frame.scorer import WholeFrameScorer

NOISE = np.random.default_rng(0).normal(128, 250, (128, 260, 3))
TEXTURE = ndimage.gaussian_filter(NOISE, (2, 2, 0)).clip(0, 255).astype(np.uint8)


def render_pan(offsets):
    return np.stack([TEXTURE[:, x : x + 160] for x in offsets])


def measure_video(name, frames, fps=8):
    return WholeFrameScorer([name]).score_frames(Video(frames, fps))[name]


def test_temporal_flickering_is_one_minus_the_mean_absolute_difference():
    frames = np.broadcast_to(np.uint8([200, 149, 149, 251])[:, None, None, None], (4, 16, 16, 3))
    assert measure_video("temporal_flickering", frames) == pytest.approx(1 - (51 + 0 + 102) / 3 / 255)


def test_motion_smoothness_penalizes_jitter_and_not_uniform_motion():
    uniform, jittery = render_pan([0, 3, 6, 9, 12]), render_pan([0, 6, 6, 6, 12])
    uniform_error, jitter_error = (
        1 - measure_video("motion_smoothness", each) for each in (uniform, jittery)
    )
    assert uniform_error < jitter_error / 10
    assert measure_video("motion_smoothness", render_pan([0] * 3)) == 1


@pytest.mark.parametrize(
    ("offsets", "fps", "expected"),
    [
        (range(0, 20, 4), 8, 1),  # 8 px per transition at a shorter side of 256, and the threshold is 6
        (range(0, 10, 2), 8, 0),
        (range(0, 18, 2), 16, 1),  # every second frame is compared
        ([0] * 7 + [4], 8, 0),  # 8 frames need 2 dynamic transitions
        ([0] * 6 + [4, 8], 8, 1),
    ],
)
def test_dynamic_degree_applies_the_vbench_thresholds(offsets, fps, expected):
    assert measure_video("dynamic_degree", render_pan(offsets), fps) == expected


def test_noise_and_flicker_are_not_dynamic():
    still, rng = render_pan([0] * 6), np.random.default_rng(0)
    for frames in (still + rng.normal(0, 10, still.shape), still * rng.uniform(0.6, 1, (6, 1, 1, 1))):
        assert measure_video("dynamic_degree", frames.clip(0, 255).astype(np.uint8)) == 0


@pytest.mark.parametrize("shape", [(16, 16), (17, 131), (131, 17)])
def test_small_odd_and_rotated_frames_are_measured(shape):
    frames = np.rot90(np.full((3, *shape, 3), 90, np.uint8), axes=(1, 2))
    assert (measure_video("motion_smoothness", frames), measure_video("dynamic_degree", frames)) == (1, 0)


@pytest.mark.parametrize(
    ("name", "frame_count"), [("temporal_flickering", 1), ("dynamic_degree", 1), ("motion_smoothness", 2)]
)
def test_measure_is_undefined_for_too_few_frames(name, frame_count):
    assert measure_video(name, render_pan([0] * frame_count)) is None
