import numpy as np
import pytest
from scipy import ndimage

from dynsc import Video
from dynsc.perception.detection.frame_statistics import FrameStatistics
from dynsc.perception.detection.observations import CUT_JUMP_FRACTION
from dynsc.perception.presets import PRESETS
from tests.support.drawing import BLUE, GREEN, Shape, create_moving_shape, create_steady_shapes, render_video


def measure_frames(frames, fps=16):
    statistics = FrameStatistics(CUT_JUMP_FRACTION)
    for frame in Video(np.clip(frames, 0, 255).astype(np.uint8), fps):
        statistics.add_frame(frame)
    return statistics


def render_pan(seed=0, pixels_per_frame=1, frame_count=32):
    scenery = np.random.default_rng(seed).integers(20, 160, (8, 40, 3)).repeat(12, 0).repeat(12, 1)
    return np.stack([scenery[:, index * pixels_per_frame :][:, :96] for index in range(frame_count)])


@pytest.mark.parametrize("flash_frames", [1, 2, 3])
@pytest.mark.parametrize("levels", [15, 60, 255])
def test_flash_is_not_a_cut(levels, flash_frames):
    for frames in (render_video(create_steady_shapes, seconds=2).frames.astype(int), render_pan()):
        frames[12 : 12 + flash_frames] += levels
        assert measure_frames(frames).cut_detector.cuts == []


def test_flash_does_not_split_tracks(shapes):
    frames = render_video(create_steady_shapes).frames.copy()
    frames[40] += 15
    score = shapes.score(frames, 16)
    assert (score.cuts, len(score.tracks), score.events) == ([], 1, [])


def test_lighting_change_is_not_a_cut_but_another_scene_is():
    frames = render_pan()
    assert measure_frames([*frames[:16], *frames[16:] * [1.6, 0.7, 0.5]]).cut_detector.cuts == []
    assert measure_frames([*frames[:16], *render_pan(seed=1)[16:]]).cut_detector.cuts == [16]


@pytest.mark.parametrize("blur_sigma", [0, 1, 3])
@pytest.mark.parametrize("noise_std", [3, 10])
def test_noise_does_not_raise_sharpness(blur_sigma, noise_std):
    frames = ndimage.gaussian_filter(render_pan(frame_count=8) + 40.0, (0, blur_sigma, blur_sigma, 0))
    noisy = frames + np.random.default_rng(0).normal(0, noise_std, frames.shape)
    assert measure_frames(noisy).quality.sharpness <= measure_frames(frames).quality.sharpness + 0.01


def test_pure_noise_has_no_sharpness():
    assert measure_frames(np.random.default_rng(0).integers(0, 256, (4, 96, 96, 3))).quality.sharpness == 0


def test_loop_is_penalized_when_each_cycle_is_slightly_shifted(shapes):
    def scene(t):
        angle, shift = 2 * np.pi * t / 4, 0.0015 * t
        return [Shape(0.5 + 0.3 * np.cos(angle) + shift, 0.5 + 0.2 * np.sin(angle) + shift)]

    assert shapes.score(render_video(scene, seconds=10)).terms["looping"] < -2
    assert shapes.score(render_video(create_steady_shapes)).terms["looping"] == 0


def test_frame_motion_counts_a_pan_but_not_noise_flicker_or_jitter():
    floor, still = PRESETS["detr"].reward.motion_floor, render_pan(pixels_per_frame=0)
    assert measure_frames(render_pan()).quality.motion > 4 * floor
    noisy = still + np.random.default_rng(0).normal(0, 10, still.shape)
    fading = still * np.linspace(1.4, 0.7, len(still))[:, None, None, None]
    for frames in (still, noisy, fading, render_pan()[np.arange(32) % 2]):
        assert measure_frames(frames).quality.motion < floor / 5


def test_standing_among_moving_subjects_is_not_stillness(shapes):
    standing = [Shape(x, 0.2, 0.07, color=BLUE) for x in (0.2, 0.4, 0.6, 0.8)]
    score = shapes.score(render_video(lambda t: [*standing, create_moving_shape(t / 2, y=0.7, color=GREEN)]))
    assert score.guards.motion < PRESETS["shapes"].reward.motion_floor and score.terms["stillness"] == 0
    assert shapes.score(render_video(lambda t: standing)).terms["stillness"] == -8
