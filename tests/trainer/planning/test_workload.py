"""The plan's counts against real runs of the built-in generator."""

from collections import Counter

import pytest
import torch

from dynsc.generators.families.wan import Wan
from dynsc.runs.stage_results import get_stage_directory
from dynsc_trainer.planning import estimate_recipe
from tests.support.runs import create_curriculum_recipe

pytestmark = pytest.mark.slow

NFT_STAGE = {
    "clip_seconds": 3,
    "groups": 1,
    "group_size": 3,
    "micro_batch": 2,
    "sampler": {"steps": 3, "guidance": 2},
    "objective": {"timesteps": 1, "extremes": 1},
    "steering": {"baseline_videos": 3},
    "evaluation": {"every": 2, "select_videos": 2, "report_videos": 2, "sampler": {"steps": 2}},
}
SFT_STAGE = {
    "kind": "sft",
    "data": "builtin:shapes",
    "clip_seconds": 1,
    "also_seconds": [2],
    "updates": 3,
    "clips": 6,
    "batch_size": 4,
    "validation_samples": 3,
    "checkpoint_every": 2,
    "lora": {},
}


@pytest.fixture
def model_calls(monkeypatch):
    """Counts the clips that go through the transformer and the VAE."""
    counts = Counter()

    def count_calls(method_name, kind):
        method = getattr(Wan, method_name)

        def run_counted(*args):
            output = method(*args)
            counts[kind] += len(output)
            if torch.is_tensor(output) and output.requires_grad:
                output.register_hook(lambda gradient: counts.update(backward=len(gradient)))
            return output

        monkeypatch.setattr(Wan, method_name, run_counted)

    for method_name, kind in (("run_policy", "forward"), ("encode", "encode"), ("decode", "decode")):
        count_calls(method_name, kind)
    return counts


def test_planned_calls_and_file_sizes_match_a_real_run(train_in_process, valid_gains, model_calls):
    on_policy_stage = NFT_STAGE | {
        "clip_seconds": 4,
        "guidance_interval": 2,
        "evaluation": NFT_STAGE["evaluation"] | {"select_with_rollout_sampler": True},
        "objective": NFT_STAGE["objective"]
        | {"old_decay_max": 0, "reference_weight": 0, "drift_limit": None},
    }
    recipe = create_curriculum_recipe(SFT_STAGE, NFT_STAGE | {"updates": 3}, on_policy_stage)
    plan, (run, _) = estimate_recipe(recipe), train_in_process("run", recipe)
    parts = [Counter(calls) for stage in plan.stages for calls in stage.calls_by_part.values()]
    assert model_calls == sum(parts, Counter()) and len(model_calls) == 4

    for stage, planned in zip(recipe.stages, plan.stages, strict=True):
        directory, expected = get_stage_directory(recipe, stage, run), planned.disk_bytes_by_part
        checkpoint_bytes = max(path.stat().st_size for path in directory.checkpoints.iterdir())
        assert 2 * checkpoint_bytes == pytest.approx(expected["checkpoints"], rel=0.05)
        assert directory.adapter.stat().st_size == pytest.approx(expected["weights"], rel=0.05)
    assert sum(path.stat().st_size for path in run.root.rglob("*") if path.is_file()) < plan.disk_bytes
