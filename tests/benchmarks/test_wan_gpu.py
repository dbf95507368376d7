import re
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel

from benchmarks import wan_gpu, wan_kernels
from benchmarks.random_models import SIZES
from benchmarks.wan_gpu import STAGE, create_schedules, estimate_update_cost
from benchmarks.wan_implementations import DiffusersImplementation, DynscImplementation
from dynsc.config.model import ClipShape, ModelConfig, SamplerConfig
from dynsc.config.nft import ObjectiveConfig
from dynsc.generators.lora.adapters import get_adapter_weights
from tests.support.models import perturb_weights
from tests.support.pipelines import get_tiny_model_directory, load_tiny_generator

TINY = {
    "wan": {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 8, "text_dim": 8},
    "vae": {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4},
    "detr": {"num_queries": 3, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
    "dino": {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2},
}


def create_implementation(implementation, **changes):
    spec, shape = (
        ModelConfig(path=str(get_tiny_model_directory("wan"))),
        ClipShape(frames=5, height=32, width=32, fps=4),
    )
    return implementation(spec, torch.device("cpu"), STAGE.model_copy(update=changes), shape)


@pytest.mark.slow
def test_command_reports_every_part_of_every_schedule(capsys):
    keys = ["video.height=32", "video.width=32", "video.fps=4", "stages.0.clip_seconds=1"]
    with mock.patch.dict(SIZES, TINY):
        wan_gpu.main(["wan-1.3b-5s", *keys, "stages.0.sampler.guidance=5", "--device=cpu", "--repeats=1"])
    printed = capsys.readouterr().out
    assert "32x32x5 on cpu" in printed
    assert re.search(r"subjects tracked: [1-9]", printed)
    assert re.search(r"[\d.]+ s with the event model, and [\d.]+ s without it", printed)
    for part in ("decode", "sampling step", "trained timestep", "scoring", "whole update, derived"):
        assert len(re.findall(rf"^{part}( +[\d.]+ +nan){{2}} +[\d.]+$", printed, re.MULTILINE)) == 3
    assert "\nreference: 4 x 8 videos, 10 steps at guidance 1, 9 trained timesteps" in printed
    assert re.search(r"guided reference: [\d.]+ in dynsc, [\d.]+ plain", printed)


@pytest.mark.parametrize("guidance", [1, 3])
@pytest.mark.slow
def test_implementations_compute_the_same_results(guidance):
    settings = {
        "sampler": SamplerConfig(guidance=guidance),
        "objective": ObjectiveConfig(reference_weight=1, drift_limit=None),
    }
    dynsc, plain = (
        create_implementation(DynscImplementation, **settings),
        create_implementation(DiffusersImplementation, **settings),
    )
    for name, size in (("old", 0.05), ("current", 0.1)):
        weights = get_adapter_weights(getattr(dynsc.policies, f"{name}_policy"))
        perturb_weights(weights, size)
        for peft_weight, weight in zip(plain.adapters[name], weights.values(), strict=True):
            peft_weight.data.copy_(weight)

    latents = dynsc.sample_step()
    torch.testing.assert_close(plain.sample_step(), latents, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(plain.decode_latents(latents), dynsc.decode_latents(latents), atol=1, rtol=0)

    with mock.patch.object(dynsc.wan, "add_noise", wraps=dynsc.wan.add_noise) as add_noise:
        dynsc.compute_gradient(latents)
    _, noise, t = add_noise.call_args.args
    plain.compute_gradient(latents, noise, float(t))
    expected, actual = (
        torch.cat([weight.grad.flatten() for weight in weights])
        for weights in (
            get_adapter_weights(dynsc.policies.current_policy).values(),
            plain.adapters["current"],
        )
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("implementation", "objective", "forwards"),
    [
        (DynscImplementation, create_schedules(STAGE)["reference"].objective, 3),
        (DiffusersImplementation, create_schedules(STAGE)["reference"].objective, 3),
        (DynscImplementation, ObjectiveConfig(old_decay_max=0, reference_weight=0, drift_limit=None), 1),
        (DiffusersImplementation, ObjectiveConfig(old_decay_max=0, reference_weight=0, drift_limit=None), 2),
    ],
)
@pytest.mark.slow
def test_trained_timestep_makes_as_many_forwards_as_in_a_run(implementation, objective, forwards):
    instance = create_implementation(implementation, objective=objective)
    latents = instance.sample_step()
    instance.train_timestep(latents)
    stock = WanTransformer3DModel.forward
    with mock.patch.object(WanTransformer3DModel, "forward", autospec=True, side_effect=stock) as forward:
        instance.train_timestep(latents)
    assert forward.call_count == forwards


def test_whole_update_counts_each_part_as_often_as_it_runs():
    costs = {
        "sampling step": (1, 4),
        "trained timestep": (100, 10),
        "decode": (0.5, 12),
        "scoring": (0.25, 1),
    }
    assert estimate_update_cost(costs, create_schedules(STAGE)["reference"]) == (32 * (10 + 900 + 0.75), 12)
    cheap_stage = STAGE.model_copy(update={"objective": ObjectiveConfig(timesteps=2, extremes=1)})
    assert estimate_update_cost(costs, cheap_stage) == (32 * (10 + 0.75) + 8 * 200, 12)


def test_full_size_is_that_of_wan_1_3b():
    with torch.device("meta"):
        assert WanTransformer3DModel(**SIZES["wan"]).num_parameters() == pytest.approx(1.42e9, rel=0.005)


@pytest.mark.parametrize("section", wan_kernels.SECTIONS)
def test_every_kernel_variant_runs(monkeypatch, section):
    monkeypatch.setattr(wan_kernels, "SHAPE", ClipShape(frames=5, height=16, width=16, fps=4))
    monkeypatch.setattr(wan_kernels, "BACKENDS", ("native",))
    variants = wan_kernels.SECTIONS[section](load_tiny_generator("wan"))
    results = [variant() for variant in variants.values()]
    outputs = [result for result in results if torch.is_tensor(result)]
    assert outputs
    for output in outputs:
        torch.testing.assert_close(output, outputs[0])
