import json

import numpy as np
import pytest

from dynsc import DynscError, Video
from dynsc.perception.presets import PRESETS, find_preset
from dynsc.results import Metrics
from dynsc.rewards.consistency import compute_paper_costs, compute_paper_reward
from dynsc.validation.degradations import DEGRADATIONS
from tests.support.drawing import create_steady_shapes, create_vanishing_shapes, render_video

SCALES = {"sr": 0.2, "mad": 0.1, "wfd": 0.4, "mrd": 0.2}


def test_paper_reward_matches_the_formula():
    costs = compute_paper_costs(Metrics(sr=0.5, mad=0.05, wfd=0.4, mrd=0.3), track_count=4, prior_sr=0.2)
    assert costs["sr"] == pytest.approx((2 + 0.04) / (4 + 0.04 + 0.16))
    assert compute_paper_reward(costs, SCALES) == pytest.approx(-(2.04 / 4.2 / 0.2 + 0.5 + 1 + 1.5) / 4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scales": SCALES | {"mad": -0.1}}, "reward.scales.mad: .* greater than 0"),
        ({"scales": SCALES | {"ed": 0.1}}, "each of sr, mad, wfd, mrd"),
        ({"scales": {"sr": 0.1}}, "each of sr, mad, wfd, mrd"),
        ({"motion_floor": 0}, "reward.motion_floor"),
    ],
)
def test_preset_that_would_invert_or_break_the_reward_is_refused(tmp_path, change, cause):
    preset = PRESETS["shapes"].model_dump()
    preset["reward"] |= change
    (tmp_path / "preset.json").write_text(json.dumps(preset))
    with pytest.raises(DynscError, match=cause):
        find_preset(str(tmp_path / "preset.json"))


def test_duplicating_subjects_barely_raises_the_reward():
    metrics = Metrics(sr=0, mad=0.1, wfd=0.4, mrd=0.2)
    one, ten = (compute_paper_reward(compute_paper_costs(metrics, tracks, 0.2), SCALES) for tracks in (1, 10))
    assert 0 < ten - one < 0.05


@pytest.mark.parametrize("degrade", DEGRADATIONS)
def test_degradation_lowers_the_reward(shapes, degrade):
    original = render_video(create_vanishing_shapes)
    degraded = shapes.score(Video(DEGRADATIONS[degrade](original.frames), original.fps))
    assert degraded.reward < shapes.score(original).reward - 0.5


def test_cut_cannot_hide_a_fault(shapes):
    faulty = render_video(create_vanishing_shapes)
    hidden = np.concatenate(
        [faulty.frames[:48], render_video(create_vanishing_shapes, background=(120, 120, 120)).frames[48:]]
    )
    score = shapes.score(Video(hidden, 16))
    assert (score.cuts, score.events) == ([3.0], [])
    assert score.reward < shapes.score(faulty).reward


def test_guarded_reward_equals_paper_reward_on_a_clean_video(shapes):
    score = shapes.score(render_video(create_steady_shapes))
    assert score.reward == score.terms["paper"] > -0.1


def test_no_subjects_is_minus_ten_with_null_metrics(shapes):
    score = shapes.score(render_video(lambda t: []))
    assert (score.status, score.reward, score.metrics) == ("no_subjects", -10, Metrics())
