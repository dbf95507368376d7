import pytest
import transformers

from dynsc import DynscError, Scorer
from dynsc.perception.presets import PRESETS
from tests.support.drawing import create_steady_shapes, render_video
from tests.support.models import create_tiny_detr_preset


@pytest.fixture(scope="module")
def detr(clips):
    return Scorer("detr")


@pytest.fixture(scope="module")
def cats(detr, clips):
    return detr.score(clips / "gen_wan13b_cats_a.mp4")


@pytest.mark.slow
def test_generated_cats_are_found_and_measured(cats):
    assert cats.status == "scored"
    assert sum(track.end - track.start for track in cats.tracks if track.label == "cat") > 9
    assert 0 < cats.metrics.mad < cats.metrics.wfd < 1


def test_two_boxing_cats_are_tracked_throughout(cats):
    assert sum(track.end - track.start > 4.5 for track in cats.tracks) >= 2


@pytest.mark.slow
def test_real_cars_make_no_events(detr, clips):
    score = detr.score(clips / "real_highway_two_cars.mp4")
    assert sum(track.label == "car" and track.end - track.start > 1.3 for track in score.tracks) >= 2
    assert score.events == []


def test_local_weights_load_and_score(tmp_path):
    score = Scorer(create_tiny_detr_preset(tmp_path), "cpu").score(render_video(create_steady_shapes))
    assert (score.status, score.tracks[0].end) == ("scored", 5)


def test_missing_weights_raise_without_a_fallback(tmp_path):
    with pytest.raises(DynscError, match="can't load"):
        Scorer(PRESETS["detr"].model_copy(update={"detector": str(tmp_path)}))


def test_detector_with_missing_head_weights_is_rejected(tmp_path):
    preset = create_tiny_detr_preset(tmp_path)
    transformers.DetrModel.from_pretrained(preset.detector).save_pretrained(preset.detector)
    with pytest.raises(DynscError, match="it has no weights for"):
        Scorer(preset, "cpu")


def test_changed_threshold_changes_the_fingerprint():
    assert PRESETS["detr"].model_copy(update={"mutation": 0.9}).fingerprint != PRESETS["detr"].fingerprint


def test_fingerprint_differs_from_those_of_earlier_algorithms():
    assert PRESETS["detr"].fingerprint not in ("detr@b1782629", "detr@260dfe64")
    assert PRESETS["yolo"].fingerprint not in ("yolo@5c6da706", "yolo@e31226d5")
