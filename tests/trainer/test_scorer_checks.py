"""The checks of a reward server that only the workers can reach."""

import pytest

from dynsc import DynscError
from dynsc.perception.presets import PRESETS
from tests.support.runs import create_curriculum_recipe, load_tiny_demo

SFT = {"kind": "sft", "data": "builtin:shapes"}


def test_uncalibrated_preset_trains_only_if_the_recipe_allows_it(train_with_mock_worker):
    uncalibrated = PRESETS["shapes"].model_copy(update={"calibrated": False})
    with pytest.raises(DynscError, match="is not calibrated"):
        train_with_mock_worker("run", load_tiny_demo(), preset=uncalibrated)
    run = train_with_mock_worker("run", load_tiny_demo("allow_uncalibrated_preset=true"), preset=uncalibrated)
    assert run.summary.exists()


@pytest.mark.slow
def test_unknown_term_of_a_later_stage_is_refused_before_the_first(train_in_process, tmp_path):
    with pytest.raises(DynscError, match="no term 'red'"):
        train_in_process(
            "run", create_curriculum_recipe(SFT, {"clip_seconds": 1, "reward": {"terms": {"red": 1}}})
        )
    assert not (tmp_path / "run" / "stages").exists()
