from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dynsc import DynscError
from dynsc.video.encode import write_video
from tests.support.drawing import (
    BLUE,
    CIRCLE,
    GREEN,
    RED,
    Shape,
    create_moving_shape,
    create_steady_shapes,
    create_vanishing_shapes,
    render_video,
)

FRAMINGS = {
    "32px 4fps": {"size": (32, 32), "fps": 4},
    "white": {"background": (255, 255, 255)},
    "gray portrait odd": {"size": (75, 131), "background": (128, 128, 128), "fps": 24},
    "720p": {"size": (1280, 720), "fps": 8, "background": (10, 70, 90)},
}
FAULTS = {
    "none": (create_steady_shapes, []),
    "vanish": (create_vanishing_shapes, ["disappearance"]),
    "pop in": (lambda t: [create_moving_shape(t)] * (t >= 3), ["appearance"]),
    "color": (lambda t: [create_moving_shape(t, color=RED if t < 3 else BLUE)], ["mutation"]),
    "shape": (lambda t: [create_moving_shape(t, radius=0.15, corners=CIRCLE if t < 3 else 4)], ["mutation"]),
}


def test_shapes_fingerprint_matches_stored_runs(shapes):
    assert shapes.fingerprint == "shapes@965e0449"


def test_paths_follow_the_subjects_and_change_nothing_else(shapes):
    video = render_video(create_vanishing_shapes, size=(192, 96))
    score = shapes.score(video, paths=True)
    assert score.model_copy(update={"paths": None}) == shapes.score(video)
    seconds, left, top, right, bottom = score.paths[score.events[0].track][-1]
    assert (seconds, (left + right) / 2, (top + bottom) / 2) == pytest.approx((2.94, 0.55, 0.7), abs=0.01)


def list_event_kinds(score):
    return [event.kind for event in score.events]


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_each_fault_is_one_event_at_its_time(shapes, framing, fault):
    scene, expected = FAULTS[fault]
    score = shapes.score(render_video(scene, **FRAMINGS[framing]))
    assert list_event_kinds(score) == expected
    assert [event.seconds for event in score.events] == pytest.approx([3] * len(expected), abs=0.26)
    assert len(score.tracks) == len(scene(0) or scene(5))


def create_crossing_shapes(t, back=RED, front=BLUE):
    return [create_moving_shape(t, color=back), Shape(0.8 - 0.12 * t, 0.52, 0.15, 4, front)]


EVENT_FREE_SCENES = {
    "through the frame": (lambda t: [Shape(-0.4 + 0.35 * t, corners=3)], 1),
    "quickly through": (lambda t: [create_moving_shape(t, y=0.2, color=BLUE), Shape(-2 + 1.5 * t, 0.7)], 2),
    "out by a corner": (lambda t: [Shape(0.4 + 0.18 * t, 0.4 + 0.18 * t, corners=4)], 1),
    "along the edge": (lambda t: [create_moving_shape(t, y=0.03)], 1),
    "behind another": (create_crossing_shapes, 2),
    "behind its own color": (lambda t: create_crossing_shapes(t, RED, RED), 2),
    "into the distance": (lambda t: [create_moving_shape(t, radius=0.15 - 0.035 * t)] if t < 4.2 else [], 1),
    "turning": (lambda t: [create_moving_shape(t, radius=0.15, corners=3, turn=90 * t)], 1),
    "bouncing": (lambda t: [Shape(0.15 + abs(0.5 * t % 1.4 - 0.7))], 1),
    "side by side": (lambda t: [create_moving_shape(t, y=0.35), create_moving_shape(t, y=0.65)], 2),
}


@pytest.mark.parametrize("fps", [4, 16])
@pytest.mark.parametrize("name", EVENT_FREE_SCENES)
@pytest.mark.slow
def test_entries_exits_and_occlusions_are_not_events(shapes, name, fps):
    scene, subjects = EVENT_FREE_SCENES[name]
    score = shapes.score(render_video(scene, fps=fps))
    assert (list_event_kinds(score), len(score.tracks)) == ([], subjects)


def test_disappearance_at_the_frame_edge_is_an_event(shapes):
    assert list_event_kinds(
        shapes.score(render_video(lambda t: [create_moving_shape(t, y=0.1)] * (t < 3)))
    ) == ["disappearance"]


def test_short_gap_is_one_track_with_two_events(shapes):
    score = shapes.score(render_video(lambda t: [] if 2 <= t < 2.5 else [create_moving_shape(t)]))
    assert (list_event_kinds(score), len(score.tracks)) == (["disappearance", "appearance"], 1)


def test_slow_drift_is_global_and_not_an_event(shapes):
    fading = shapes.score(
        render_video(
            lambda t: [
                create_moving_shape(
                    t, color=tuple(np.rint(np.add(RED, np.subtract(GREEN, RED) * t / 5)).astype(int))
                )
            ]
        )
    )
    assert fading.events == []
    assert fading.metrics.ed > 0.1 > 100 * shapes.score(render_video(create_steady_shapes)).metrics.ed


def test_score_is_nearly_invariant_to_frame_rate(shapes):
    first, *others = (shapes.score(render_video(create_vanishing_shapes, fps=fps)) for fps in (16, 24, 30))
    for other in others:
        assert (other.metrics.sr, other.metrics.er, other.reward) == pytest.approx(
            (first.metrics.sr, first.metrics.er, first.reward), rel=0.03
        )


def test_compression_makes_no_events(shapes, tmp_path):
    video = render_video(lambda t: create_crossing_shapes(t, RED, GREEN), size=(256, 192))
    write_video(tmp_path / "a.mp4", video.frames, video.fps, lossless=False)
    score = shapes.score(tmp_path / "a.mp4")
    assert (list_event_kinds(score), len(score.tracks)) == ([], 2)


def test_scorer_is_stateless_and_thread_safe(shapes):
    videos = [render_video(create_vanishing_shapes), render_video(create_crossing_shapes)] * 3
    alone = [shapes.score(video) for video in videos[:2]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(shapes.score, videos)) == alone * 3


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_clip_of_a_few_frames_has_no_subjects(shapes, frames):
    assert shapes.score(render_video(create_steady_shapes).frames[:frames], 16).status == "no_subjects"


def test_dropping_every_second_frame_keeps_the_global_metrics(shapes):
    video = render_video(lambda t: [create_moving_shape(t, color=(230, round(50 + 25 * t), 50))], seconds=4)
    full, halved = (shapes.score(video.frames[::step], 16 / step).metrics for step in (1, 2))
    assert (halved.ed, halved.mrd, halved.wfd) == pytest.approx((full.ed, full.mrd, full.wfd), rel=0.05)


def test_batch_gives_each_videos_own_score(shapes):
    videos = np.stack(
        [render_video(scene, fps=4).frames for scene in (create_vanishing_shapes, create_steady_shapes)]
    )
    assert shapes.score_batch(videos / np.float32(255), 4) == [shapes.score(video, 4) for video in videos]
    with pytest.raises(DynscError, match="fps"):
        shapes.score_batch(videos)
    with pytest.raises(DynscError, match="2 prompts"):
        shapes.score_batch(videos, 4, prompts=["one"])
