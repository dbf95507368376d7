"""LoRAs with full differences, several LoRAs at once, and frozen LoRAs."""

import copy
import json

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file, save_file

from dynsc.config.model import ModelConfig, SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators.exports import export_comfyui
from dynsc.generators.lora.adapters import attach_lora
from dynsc.generators.lora.arithmetic import add_lora, scale_lora, sum_loras
from dynsc.generators.lora.files import Factors, Lora, read_full_lora, read_lora
from dynsc.generators.lora.metadata import AdapterMetadata
from dynsc.runs.directory import RunDirectory
from dynsc.runs.stage_results import resolve_run_model
from tests.support.pipelines import (
    SHAPE,
    load_stock_pipeline,
    load_tiny_generator,
    prepare_pipeline,
    sample_stock_pipeline,
)

SAMPLER = SamplerConfig(steps=2, guidance=3)
QUERY = "diffusion_model.blocks.0.self_attn.q"
VALUE = "diffusion_model.blocks.0.self_attn.v"


def write_lora_file(path, layers, seed=0, rank=2, with_biases=False, **extra_tensors):
    rng, tensors = torch.Generator().manual_seed(seed), dict(extra_tensors)
    for layer in layers:
        tensors[f"{layer}.lora_A.weight"] = 0.3 * torch.randn(rank, 24, generator=rng)
        tensors[f"{layer}.lora_B.weight"] = 0.3 * torch.randn(24, rank, generator=rng)
        if with_biases:
            tensors[f"{layer}.diff_b"] = torch.randn(24, generator=rng)
    save_file(tensors, path)
    return str(path)


def sample_latents(policy):
    generator, *inputs = prepare_pipeline("wan")
    return generator.sample(policy, *inputs, [7], SHAPE, SAMPLER)


@pytest.mark.parametrize("with_biases", [False, True])
def test_weighted_loras_match_the_stock_pipeline(tmp_path, with_biases):
    paths = [
        write_lora_file(tmp_path / "a.safetensors", [QUERY, VALUE], with_biases=with_biases),
        write_lora_file(tmp_path / "b.safetensors", [VALUE], seed=1, rank=3),
    ]
    strengths, pipeline, base = (
        [0.6, -1.5],
        load_stock_pipeline("wan"),
        prepare_pipeline("wan")[0].transformer,
    )
    for name, path in zip("ab", paths, strict=True):
        pipeline.load_lora_weights(path, adapter_name=name)
    pipeline.set_adapters(["a", "b"], strengths)
    expected, base_latents = sample_stock_pipeline(pipeline, 7, SAMPLER), sample_latents(base)
    assert (expected - base_latents).abs().max() > 0.01

    lora = sum_loras([scale_lora(read_full_lora(p), s) for p, s in zip(paths, strengths, strict=True)])
    frozen = load_tiny_generator(
        "wan", frozen_loras=[{"path": p, "strength": s} for p, s in zip(paths, strengths, strict=True)]
    )
    for policy in (attach_lora(base, lora), frozen.transformer):
        torch.testing.assert_close(sample_latents(policy), expected, atol=5e-5, rtol=0)
    assert sample_latents(base).equal(base_latents)


def test_every_parameter_maps_to_its_native_name(tmp_path):
    base = prepare_pipeline("wan-i2v")[0].transformer
    differences = {name: torch.rand_like(parameter) + 1 for name, parameter in base.named_parameters()}
    factors = {"blocks.0.attn1.to_q": Factors(torch.zeros(1, 24), torch.zeros(24, 1), 1.0)}
    export_comfyui(tmp_path / "a.safetensors", Lora("a", factors, differences), AdapterMetadata())
    native = {
        key.replace("modulation.diff", "modulation")
        .replace(".diff_b", ".bias")
        .replace(".diff", ".weight"): tensor
        for key, tensor in load_file(tmp_path / "a.safetensors").items()
        if ".diff" in key
    }
    converted = convert_wan_transformer_to_diffusers({f"model.{key}": each for key, each in native.items()})
    torch.testing.assert_close(converted, differences)
    torch.testing.assert_close(read_full_lora(str(tmp_path)).differences, differences)


@pytest.mark.parametrize(
    ("key", "parameter"),
    [
        ("diffusion_model.blocks.1.diff_m", "blocks.1.scale_shift_table"),
        ("diffusion_model.head.diff_m", "scale_shift_table"),
        ("lora_unet_blocks_1_self_attn_norm_k.diff", "blocks.1.attn1.norm_k.weight"),
        ("transformer.blocks.1.norm2.diff_b", "blocks.1.norm2.bias"),
    ],
)
def test_difference_changes_only_its_parameter(tmp_path, key, parameter):
    model = copy.deepcopy(prepare_pipeline("wan")[0].transformer)
    expected = copy.deepcopy(model.state_dict())
    expected[parameter] += 0.5
    path = write_lora_file(tmp_path / "a.safetensors", [], **{key: torch.ones_like(expected[parameter])})
    add_lora(model, scale_lora(read_full_lora(path), 0.5))
    torch.testing.assert_close(model.state_dict(), expected)


def test_bias_of_a_peft_lora_is_scaled_by_its_alpha(tmp_path):
    layer = "transformer.blocks.0.attn1.to_q"
    extra = {f"{layer}.lora_B.bias": torch.ones(24), f"{layer}.alpha": torch.tensor(6.0)}
    lora = read_full_lora(write_lora_file(tmp_path / "a.safetensors", [layer], **extra))
    torch.testing.assert_close(lora.differences, {"blocks.0.attn1.to_q.bias": torch.full((24,), 3.0)})


@pytest.mark.parametrize("key", [f"{QUERY}.diff_b", "diffusion_model.blocks.9.diff_m"])
def test_difference_that_fits_no_parameter_is_an_error(tmp_path, key):
    lora = read_full_lora(write_lora_file(tmp_path / "a.safetensors", [QUERY], **{key: torch.ones(1)}))
    with pytest.raises(DynscError, match="for another model: 1 of its 2"):
        attach_lora(prepare_pipeline("wan")[0].transformer, lora)


def test_training_starts_from_a_lora_whose_differences_are_zero(tmp_path):
    path = write_lora_file(tmp_path / "a.safetensors", [QUERY], **{f"{QUERY}.diff_b": torch.zeros(24)})
    assert list(read_lora(path)) == ["blocks.0.attn1.to_q"]


PEFT_LAYER = "base_model.model.blocks.0.attn1.to_q"


@pytest.mark.parametrize(
    ("stem", "layer", "rank", "has_other_adapter", "scale"),
    [
        ("adapter_model", PEFT_LAYER, 2, False, 4),
        ("renamed", PEFT_LAYER, 2, False, 4),
        ("renamed", PEFT_LAYER, 2, True, 1),
        ("renamed", PEFT_LAYER, 3, False, 1),
        ("style", QUERY, 2, False, 1),
    ],
)
def test_adapter_config_applies_only_to_its_own_file(tmp_path, stem, layer, rank, has_other_adapter, scale):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 8}))
    if has_other_adapter:
        write_lora_file(tmp_path / "adapter_model.safetensors", [PEFT_LAYER])
    [factors] = read_lora(write_lora_file(tmp_path / f"{stem}.safetensors", [layer], rank=rank)).values()
    assert factors.scale == scale


def test_fingerprint_covers_frozen_loras_but_not_their_paths(tmp_path):
    def compute_fingerprint(name, seed, strength):
        path = write_lora_file(tmp_path / f"{name}.safetensors", [QUERY], seed)
        return load_tiny_generator("wan", frozen_loras=[{"path": path, "strength": strength}]).fingerprint

    first = compute_fingerprint("a", 0, 1)
    assert first == compute_fingerprint("b", 0, 1)
    others = (
        compute_fingerprint("a", 1, 1),
        compute_fingerprint("a", 0, 0.5),
        prepare_pipeline("wan")[0].fingerprint,
    )
    assert len({first, *others}) == 4


def test_model_that_a_run_saved_does_not_get_its_frozen_loras_twice(tmp_path):
    spec = ModelConfig(path="run:model", frozen_loras=[{"path": "a.safetensors"}])
    assert resolve_run_model(spec, RunDirectory(tmp_path)) == ModelConfig(path=str(tmp_path / "model"))
