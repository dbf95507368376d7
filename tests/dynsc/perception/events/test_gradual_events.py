import numpy as np
import pytest
from scipy import special

from dynsc import DynscError, Scorer, Video
from dynsc.perception.presets import PRESETS
from tests.support.drawing import BLUE, RED, Shape, create_moving_shape, create_steady_shapes, render_video
from tests.support.gradual import PRESET, blend_color, install_models

BACKGROUND = (20, 22, 30)


@pytest.fixture
def scorer(monkeypatch):
    install_models(monkeypatch)
    # Keep the abrupt event detector from reporting fades.
    monkeypatch.setattr("dynsc.perception.events.event_verification.MIN_DISSOLVE_MISMATCH", 2)
    return Scorer(PRESET, "cpu")


def create_morphing_shapes(t):
    return [create_moving_shape(t, color=blend_color(t, 2))]


def create_fading_shapes(t):
    return [
        create_moving_shape(t, y=0.2, color=BLUE),
        create_moving_shape(t, y=0.7, color=blend_color(t / 3, 0.3, after=BACKGROUND)),
    ]


def create_merging_shapes(t):
    absorbed = [Shape(0.2 + 0.15 * t, color=RED)] * (t < 2.6)
    return [*absorbed, Shape(0.65, radius=0.22, color=BLUE)]


def test_slow_morph_is_one_event_with_its_span_and_box(scorer):
    score = scorer.score(render_video(create_morphing_shapes, fps=8))
    [event] = score.events
    assert (event.kind, event.form, score.metrics.sr) == ("mutation", "morph", 1)
    assert 1 <= event.start <= 2 < event.seconds < 3 <= event.end <= 4
    left, top, right, bottom = event.box
    assert ((left + right) / 2, (top + bottom) / 2) == pytest.approx(
        (create_moving_shape(event.seconds).x, 0.5), abs=0.02
    )
    assert score.reward < scorer.score(render_video(create_steady_shapes, fps=8)).reward - 0.5


@pytest.mark.parametrize(
    ("scene", "step", "expected"),
    [
        (create_fading_shapes, 1, ("disappearance", "fade")),
        (create_fading_shapes, -1, ("appearance", "fade")),
        (create_merging_shapes, 1, ("disappearance", "merge")),
        (create_merging_shapes, -1, ("appearance", "split")),
    ],
)
def test_gradual_start_or_end_has_its_form(scorer, scene, step, expected):
    score = scorer.score(Video(render_video(scene, fps=8).frames[::step], 8))
    [event] = [event for event in score.events if event.kind == expected[0]]
    assert (event.kind, event.form) == expected
    others = {track.id for track in score.tracks} - {event.track}
    assert event.other_track in (others if scene is create_merging_shapes else {None})


def test_moving_turning_and_receding_make_no_event(scorer):
    score = scorer.score(
        render_video(lambda t: [create_moving_shape(t, radius=0.2 - 0.02 * t, corners=4, turn=50 * t)], fps=8)
    )
    assert score.events == [] and score.costs["sr"] < 0.15


def test_reward_is_continuous_at_the_reporting_threshold(scorer):
    video = render_video(create_morphing_shapes, fps=8)
    [trajectory] = scorer.score_frames(video, "").trajectories
    logit = special.logit(trajectory.gradual_probability)
    model = PRESET.event_model
    below, above = (
        Scorer(PRESET.model_copy(update={"event_model": model.model_copy(update={"bias": bias})})).score(
            video
        )
        for bias in model.bias - logit + np.array([-0.2, 0.2])
    )
    assert (below.metrics.sr, above.metrics.sr) == (0, 1)
    assert 0 < above.costs["sr"] - below.costs["sr"] < 0.1


def test_patches_are_not_matched_across_a_cut(scorer):
    other_scene = render_video(
        lambda t: [create_moving_shape(t, color=BLUE)], 2, fps=8, background=(150, 150, 90)
    )
    score = scorer.score(
        np.concatenate([render_video(create_steady_shapes, 2, fps=8).frames, other_scene.frames]), 8
    )
    assert (len(score.cuts), score.events) == (1, [])


def test_event_model_needs_an_embedder_with_patches():
    with pytest.raises(DynscError, match="'outline' has none"):
        Scorer(PRESET.model_copy(update={"detector": "blobs"}))
    assert PRESETS["detr"].event_model and not PRESETS["detr"].apply_overrides(embedder="outline").event_model
