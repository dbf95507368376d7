"""Tracking under detector errors, simulated by corrupting the blob detector's output."""

from dataclasses import replace

import numpy as np
import pytest

from dynsc import Scorer, Video
from dynsc.perception.backends.blobs import BlobDetector
from dynsc.perception.presets import PRESETS
from dynsc.rewards import scorer as scorer_module
from tests.support.drawing import (
    BLUE,
    RED,
    Shape,
    create_moving_shape,
    create_steady_shapes,
    create_vanishing_shapes,
    render_video,
)


@pytest.fixture
def create_scorer(monkeypatch):
    def create_scorer(corrupt=lambda detections: detections, **changes):
        class NoisyDetector(BlobDetector):
            def detect(self, frames):
                detected_frames.extend(frames)
                return [corrupt([replace(each, mask=None) for each in row]) for row in super().detect(frames)]

        monkeypatch.setattr(scorer_module, "load_detector", lambda *_: NoisyDetector())
        settings = {"detector": "noisy", "detect_seconds": 0.3, "mutation": 0.1, "same_look": 0.1}
        return Scorer(PRESETS["shapes"].model_copy(update=settings | changes))

    detected_frames = create_scorer.detected_frames = []
    return create_scorer


def list_events(score):
    return [(event.kind, round(event.seconds, 2)) for event in score.events]


def test_keyframes_reduce_detector_calls_and_keep_the_event_time(create_scorer):
    def scene(t):
        return [create_moving_shape(t, y=0.25, color=BLUE)] + [create_moving_shape(t, y=0.7)] * (t < 2.9)

    assert list_events(create_scorer().score(render_video(scene))) == [("disappearance", 2.88)]
    assert len(create_scorer.detected_frames) <= 81 / 4 + 2


@pytest.mark.parametrize("missed_range", [(40, 55), (50, 96)])
def test_missed_detection_is_not_an_event(create_scorer, missed_range):
    scorer = create_scorer(
        lambda detections: [
            each for each in detections if not missed_range[0] < each.box[2] < missed_range[1]
        ]
    )
    score = scorer.score(render_video(create_steady_shapes))
    assert (list_events(score), len(score.tracks)) == ([], 1)


def test_change_of_class_keeps_the_track(create_scorer):
    scorer = create_scorer(
        lambda detections: [replace(each, label="cat" if each.box[0] < 40 else "dog") for each in detections]
    )
    score = scorer.score(render_video(create_steady_shapes))
    assert (list_events(score), [track.label for track in score.tracks]) == ([], ["cat"])


def test_occlusion_by_scenery_is_not_an_event(create_scorer):
    frames = render_video(lambda t: [Shape(0.15 + 0.15 * t)]).frames.copy()
    frames[:, :, 60:] = frames[0, 0, 0]
    assert list_events(create_scorer().score(Video(frames, 16))) == []


def test_dissolve_is_a_disappearance(create_scorer):
    def scene(t):
        color = np.add((20, 22, 30), np.subtract(RED, (20, 22, 30)) * np.clip((3.3 - t) / 0.4, 0, 1))
        return [create_moving_shape(t, color=tuple(color.astype(int)))]

    assert "disappearance" in [kind for kind, _ in list_events(create_scorer().score(render_video(scene)))]


def test_shaking_camera_neither_makes_nor_hides_an_event(create_scorer):
    def add_camera_shake(scene):
        return lambda t: [
            replace(each, x=each.x + 0.06 * np.sin(5 * t), y=each.y + 0.05 * np.sin(7 * t))
            for each in scene(t)
        ]

    assert list_events(create_scorer().score(render_video(add_camera_shake(create_steady_shapes)))) == []
    assert list_events(create_scorer().score(render_video(add_camera_shake(create_vanishing_shapes)))) == [
        ("disappearance", 2.94)
    ]


def test_fast_subject_is_one_track(create_scorer):
    score = create_scorer().score(render_video(lambda t: [Shape(-1 + 1.1 * t, radius=0.08)], seconds=3))
    assert (list_events(score), len(score.tracks)) == ([], 1)


def test_missed_detections_are_interpolated_and_invalid(create_scorer):
    scorer = create_scorer(lambda detections: [each for each in detections if not 40 < each.box[2] < 55])
    [trajectory] = scorer.score_frames(render_video(create_steady_shapes), "").trajectories
    assert len(trajectory.times) == 81 and 10 < np.sum(~trajectory.valid_mask) < 40
    assert np.diff(trajectory.observed_times).max() > 1
    np.testing.assert_allclose(trajectory.centers[:, 0] * 2**0.5, 0.2 + 0.12 * trajectory.times, atol=0.02)


def test_low_confidence_track_counts_only_with_an_event(create_scorer):
    scorer = create_scorer(
        lambda detections: [replace(each, confidence=0.6) for each in detections], sure_confidence=0.9
    )
    score = scorer.score(render_video(create_vanishing_shapes))
    assert (list_events(score), len(score.tracks)) == ([("disappearance", 2.94)], 1)


def test_single_confident_detection_does_not_mask_a_disappearance(create_scorer):
    def raise_last_keyframe_confidence(detections):
        return [replace(each, confidence=0.99 if 61 < each.box[2] < 65 else 0.6) for each in detections]

    score = create_scorer(raise_last_keyframe_confidence, sure_confidence=0.9).score(
        render_video(create_vanishing_shapes)
    )
    assert list_events(score) == [("disappearance", 2.94)]


def render_textured_pan(seed, brightness=255, width=96):
    """A second of a slow pan over random tiles, between black bars if it is narrower than the frame."""
    scenery = (
        np.random.default_rng(seed).integers(0, brightness, (6, 7, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    )
    frames = np.zeros((16, 96, 96, 3), np.uint8)
    frames[:, :, 48 - width // 2 :][:, :, :width] = [scenery[:, step : step + width] for step in range(16)]
    return frames


@pytest.mark.parametrize("options", [{}, {"brightness": 24}, {"width": 30}])
def test_cut_is_found_in_the_dark_and_between_bars(create_scorer, options):
    frames = np.concatenate([render_textured_pan(0, **options), render_textured_pan(1, **options)])
    assert create_scorer().score(frames, 16).cuts == [1]


@pytest.mark.parametrize("background", [(0, 0, 0), (20, 22, 30), (200, 200, 200)])
def test_large_subject_that_vanishes_is_an_event_and_not_a_cut(create_scorer, background):
    video = render_video(lambda t: [Shape(0.4 + 0.02 * t, radius=0.18)] * (t < 3), background=background)
    score = create_scorer().score(video)
    assert (list_events(score), score.cuts) == ([("disappearance", 2.94)], [])


def test_step_in_brightness_is_not_a_cut(create_scorer):
    frames = render_video(create_steady_shapes).frames.copy()
    frames[40:] += 5
    assert create_scorer().score(frames, 16).cuts == []


def test_mask_within_one_pixel_of_the_edge_counts_as_truncated(create_scorer):
    def clip_box(detections):
        return replace(detections, box=np.minimum(detections.box, 95), mask=None)

    def add_masks(row):
        return [replace(each, mask=each.estimate_mask()) for each in map(clip_box, row) if each.box[0] < 94]

    video = render_video(lambda t: [Shape(0.5 + 0.15 * t, corners=4)])
    [trajectory] = create_scorer(add_masks, detect_seconds=0).score_frames(video, "").trajectories
    assert trajectory.areas[trajectory.valid_mask].min() > 0.9 * trajectory.areas.max()


def test_ignored_classes_are_subjects_only_on_request(create_scorer):
    def relabel(row):
        return [replace(each, label="traffic light" if each.box[1] < 30 else "car") for each in row]

    ignored = PRESETS["detr"].ignored_classes
    score = create_scorer(relabel, ignored_classes=ignored).score(render_video(create_vanishing_shapes))
    assert [track.label for track in score.tracks] == ["car"]
    assert PRESETS["detr"].apply_overrides(classes=["Traffic light"]).is_subject_class("traffic light")
