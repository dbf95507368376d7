import re

import pytest
import torch

from benchmarks import schedules
from dynsc.config.nft import ObjectiveConfig
from dynsc.config.stage import OptimizerConfig
from dynsc.metrics import gain
from dynsc.runs.recipes import load_recipe
from tests.support.runs import SHORT


def test_reference_recipe_has_the_published_schedule_and_the_same_controller():
    reference, demo = (load_recipe(name).stages[0] for name in ("demo-reference", "demo-long"))
    assert (reference.objective, reference.optimizer, reference.sampler.steps) == (
        ObjectiveConfig(drift_limit=None),
        OptimizerConfig(),
        10,
    )
    assert (reference.steering, reference.evaluation.average) == (demo.steering, demo.evaluation.average)


@pytest.mark.slow
def test_only_a_valid_gain_ends_a_run(monkeypatch, capsys):
    def run_benchmark(band):
        monkeypatch.setattr(gain, "GUARD_BAND", band)
        schedules.main(
            [*SHORT, "stages.0.objective.timesteps=1", "--seeds=0", "--rates=1e-3", "--max-updates=3"]
        )
        return capsys.readouterr().out

    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(schedules, "TARGET_GAIN", -99)
    monkeypatch.setattr(gain, "NO_SUBJECTS_RISE", 1)
    assert len(re.findall(r"a valid \S+, 2 updates", run_benchmark(band=9))) == 2
    refused = run_benchmark(band=-1)
    assert refused.count("missed the target, 3 updates") == 2 and "reference at 0.001: over " in refused
