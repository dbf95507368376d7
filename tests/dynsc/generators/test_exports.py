"""The comfyui format and merging. `ConformanceSuite` checks each family's other exports."""

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file

from dynsc.config.model import AdapterConfig, SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators.exports import export_comfyui, export_merged
from dynsc.generators.lora.adapters import (
    attach_lora,
    create_lora_policy,
    get_adapter_weights,
    read_adapter,
    save_adapter,
)
from dynsc.generators.lora.files import read_full_lora
from dynsc.generators.lora.metadata import AdapterMetadata
from tests.support.models import perturb_weights
from tests.support.pipelines import (
    SHAPE,
    load_stock_pipeline,
    load_tiny_generator,
    prepare_pipeline,
    sample_stock_pipeline,
)

LORA = AdapterConfig(rank=4, alpha=12)
SAMPLER = SamplerConfig(steps=2, guidance=3)


def sample_latents(name, policy):
    generator, *inputs = prepare_pipeline(name)
    return generator.sample(policy, *inputs, [7], SHAPE, SAMPLER)


def save_perturbed_adapter(name, directory, lora=LORA):
    policy, path = (
        create_lora_policy(prepare_pipeline(name)[0].transformer, lora),
        directory / "adapter.safetensors",
    )
    perturb_weights(get_adapter_weights(policy))
    save_adapter(path, get_adapter_weights(policy), lora)
    return policy, path


def write_comfyui_file(destination, adapter_path):
    export_comfyui(destination, read_full_lora(str(adapter_path)), AdapterMetadata())


def assert_pipeline_matches_policy(name, pipeline, policy):
    expected = sample_latents(name, policy)
    torch.testing.assert_close(sample_stock_pipeline(pipeline, 7, SAMPLER), expected, atol=2e-5, rtol=1e-5)
    assert (expected - sample_latents(name, prepare_pipeline(name)[0].transformer)).abs().max() > 0.01


@pytest.mark.parametrize("name", ["wan", "wan-i2v"])
@pytest.mark.slow
def test_stock_pipeline_with_comfyui_lora_matches_the_policy(name, tmp_path):
    policy, adapter_path = save_perturbed_adapter(name, tmp_path)
    write_comfyui_file(path := tmp_path / "comfy.safetensors", adapter_path)
    pipeline = load_stock_pipeline(name)
    pipeline.load_lora_weights(path)
    assert_pipeline_matches_policy(name, pipeline, policy)
    assert torch.equal(
        sample_latents(name, attach_lora(prepare_pipeline(name)[0].transformer, read_full_lora(str(path)))),
        sample_latents(name, policy),
    )


def test_run_in_bfloat16_is_merged_in_float32_and_rounded_only_on_request(tmp_path):
    spec, (_, path) = (
        load_tiny_generator("wan", dtype="bfloat16").spec,
        save_perturbed_adapter("wan", tmp_path),
    )
    export_merged(tmp_path / "default", spec, read_full_lora(str(path)))
    export_merged(tmp_path / "small", spec, read_full_lora(str(path)), "bfloat16")
    default, small = (
        load_file(tmp_path / each / "transformer" / "diffusion_pytorch_model.safetensors")
        for each in ("default", "small")
    )
    name = "blocks.0.attn1.to_q.weight"
    assert {tensor.dtype for tensor in default.values()} == {torch.float32}
    torch.testing.assert_close(small[name], default[name].bfloat16(), atol=0, rtol=0)


def test_comfyui_export_uses_native_names_for_every_layer(tmp_path):
    base = prepare_pipeline("wan-i2v")[0].transformer
    layers = tuple(name for name, layer in base.named_modules() if isinstance(layer, torch.nn.Linear))
    lora = AdapterConfig(rank=4, alpha=12, targets=layers)
    policy, path = save_perturbed_adapter("wan-i2v", tmp_path, lora)
    write_comfyui_file(tmp_path / "comfy.safetensors", path)
    tensors, weights = load_file(tmp_path / "comfy.safetensors"), get_adapter_weights(policy)
    assert [float(tensor) for key, tensor in tensors.items() if key.endswith(".alpha")] == [12] * len(layers)
    assert "diffusion_model.blocks.1.cross_attn.k_img.lora_up.weight" in tensors
    as_checkpoint = {
        f"model.{key.replace('.lora_up', '')}": tensor for key, tensor in tensors.items() if "lora_up" in key
    }
    torch.testing.assert_close(
        convert_wan_transformer_to_diffusers(as_checkpoint),
        {f"{layer}.weight": weights[f"{layer}.lora_B.weight"] for layer in layers},
    )
    torch.testing.assert_close(read_adapter(str(tmp_path / "comfy.safetensors"), base, lora, 0), weights)


def test_comfyui_export_refuses_other_families(tmp_path):
    with pytest.raises(DynscError, match="choose diffusers or merged"):
        write_comfyui_file(tmp_path / "comfy.safetensors", save_perturbed_adapter("sana", tmp_path)[1])
