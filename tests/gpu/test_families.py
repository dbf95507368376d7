import gc

import pytest
import torch

from benchmarks.random_models import create_full_size_wan
from dynsc.config.model import SamplerConfig
from dynsc.generators.kernels import acceleration
from dynsc.runs.recipes import load_recipe
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies
from dynsc_trainer.optimizer import OptimizerWrapper
from dynsc_trainer.planning import estimate_recipe
from dynsc_trainer.planning.estimates import H100_BYTES
from tests.support.learning import run_short_training
from tests.support.pipelines import ALL_PIPELINES, PIPELINES, encode_conditioning, load_tiny_generator

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ALL_PIPELINES)
def test_gpu_and_cpu_sample_the_same_latents(name):
    shape = ALL_PIPELINES[name].shape
    cpu, gpu = (
        each.sample(
            each.transformer,
            *encode_conditioning(each, shape=shape),
            [7],
            shape,
            SamplerConfig(steps=4, guidance=3),
        ).cpu()
        for each in (load_tiny_generator(name), load_tiny_generator(name, device="cuda"))
    )
    assert (gpu - cpu).norm() < 0.01 * cpu.norm()


@pytest.mark.parametrize("name", PIPELINES)
def test_bfloat16_base_learns(name):
    before, after = run_short_training(load_tiny_generator(name, device="cuda", dtype="bfloat16"))
    assert after.mean() > before.mean()


@pytest.mark.parametrize(("seconds", "card_gb"), [(5, 24), (10, 48), (30, 80)])
def test_wans_recipe_takes_the_planned_memory(tmp_path, seconds, card_gb, monkeypatch, record_property):
    # A larger GPU would store the attention outputs of 30 s clips, and so exceed `card_gb` by design.
    gpu_bytes = min(torch.cuda.get_device_properties(0).total_memory, H100_BYTES)
    monkeypatch.setattr(acceleration, "_get_memory_bytes", lambda device: gpu_bytes)
    if gpu_bytes < card_gb * 1e9:
        pytest.skip(f"needs a card of {card_gb} GB")
    gc.collect()  # an earlier test's models are in reference cycles, and would count towards the peak
    recipe = load_recipe(
        "wan-1.3b-5s", [f"stages.0.clip_seconds={seconds}", "stages.0.objective.timesteps=1"]
    )
    [stage], wan, text = recipe.stages, create_full_size_wan(tmp_path), {"text": torch.randn(1, 512, 4096)}
    policies = Policies(wan.transformer, stage.lora, 0, stage.gradient_checkpointing)
    optimizer = OptimizerWrapper(policies.current_policy, stage.optimizer, update_count=1)
    torch.cuda.reset_peak_memory_stats()

    latents = wan.sample(
        policies.old_policy, text, text, [0], recipe.video.get_clip_shape(seconds), SamplerConfig(steps=1)
    )
    wan.decode(latents)
    accumulate_gradients(wan, policies, [RolloutGroup(text, text, latents, torch.ones(1), seed=0)], stage)
    assert optimizer.step()

    peak = torch.cuda.max_memory_allocated()
    record_property(torch.cuda.get_device_name(), peak)
    assert peak == pytest.approx(estimate_recipe(recipe, gpu_bytes).stages[0].peak_bytes, rel=0.1)
    assert peak < card_gb * 1e9
