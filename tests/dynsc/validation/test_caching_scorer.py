import pytest

from dynsc import Scorer
from dynsc.validation.caching_scorer import CachingScorer
from tests.support.drawing import create_vanishing_shapes, render_video
from tests.support.models import create_tiny_detr_preset


@pytest.mark.slow
def test_set_preset_matches_a_new_scorer_without_running_the_models(tmp_path):
    preset, video = create_tiny_detr_preset(tmp_path), render_video(create_vanishing_shapes, fps=4)
    reward = preset.reward.model_copy(update={"scales": preset.reward.scales | {"sr": 0.1, "wfd": 0.01}})
    stricter = preset.model_copy(update={"mutation": 0.4, "reward": reward})
    scorer = CachingScorer(preset, "cpu")
    scorer.score(video)
    rows = [executor.rows for executor in scorer.executors.values()]
    scorer.set_preset(stricter)
    again, fresh = scorer.score(video), Scorer(stricter, "cpu").score(video)
    assert [executor.rows for executor in scorer.executors.values()] == rows and min(rows) > 0
    assert (again.preset, again.tracks, again.status) == (fresh.preset, fresh.tracks, "scored")
    assert again.terms == pytest.approx(fresh.terms, abs=0.05)
