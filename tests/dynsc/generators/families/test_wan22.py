"""Wan 2.2 A14B's two experts: routing, and a LoRA file for each."""

import pytest
import torch
from safetensors.torch import load_file

from dynsc.api.export import export_adapter
from dynsc.config.model import AdapterConfig, SamplerConfig
from dynsc.errors import DynscError
from dynsc.generators.exports import export_comfyui, export_diffusers
from dynsc.generators.lora.adapters import (
    attach_lora,
    create_lora_policy,
    get_adapter_weights,
    read_adapter,
    save_adapter,
)
from dynsc.generators.lora.files import hash_lora_files, read_full_lora
from dynsc.generators.lora.metadata import AdapterMetadata, has_expert_layers
from dynsc.generators.protocol import stack_conditioning
from tests.support.footage import write_footage_directory
from tests.support.models import perturb_weights
from tests.support.pipelines import SHAPE, load_stock_pipeline, load_tiny_generator, prepare_pipeline
from tests.support.sft import create_sft_recipe, run_sft

LORA = AdapterConfig(rank=4, alpha=12)


@pytest.fixture(scope="module")
def policy():
    policy = create_lora_policy(prepare_pipeline("wan-a14b")[0].transformer, LORA)
    perturb_weights(get_adapter_weights(policy))
    return policy


@pytest.fixture
def adapter_path(policy, tmp_path):
    save_adapter(tmp_path / "run.safetensors", get_adapter_weights(policy), LORA)
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize(("name", "boundary"), [("wan-a14b", 875), ("wan-a14b-i2v", 900)])
def test_each_sample_of_a_batch_runs_on_the_expert_of_its_timestep(name, boundary):
    generator, conditioning, _ = prepare_pipeline(name)
    pair, t = generator.transformer, torch.tensor([boundary - 1, boundary, 100, 999]) / 1000
    x_t = torch.randn(4, 16, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    batch = stack_conditioning([conditioning] * 4)
    high, low = (generator.predict(expert, x_t, t, batch) for expert in (pair.high_noise, pair.low_noise))
    assert (high - low).abs().amax((1, 2, 3, 4)).min() > 0.1
    expected = torch.stack([low[0], high[1], low[2], high[3]])
    torch.testing.assert_close(generator.predict(pair, x_t, t, batch), expected)


def test_stock_pipeline_refuses_the_unsplit_adapter_file(adapter_path):
    assert has_expert_layers(adapter_path)
    with pytest.raises(ValueError, match="not found in the base model"):
        load_stock_pipeline("wan-a14b").load_lora_weights(adapter_path)


@pytest.mark.parametrize("export_lora", [export_diffusers, export_comfyui])
def test_exported_pair_round_trips_and_is_never_overwritten(policy, adapter_path, tmp_path, export_lora):
    arguments = tmp_path / "pair" / "flow.safetensors", read_full_lora(str(adapter_path)), AdapterMetadata()
    paths = export_lora(*arguments)
    assert [path.name for path in paths] == ["flow_high_noise.safetensors", "flow_low_noise.safetensors"]
    assert not any("_noise" in key for path in paths for key in load_file(path))
    assert hash_lora_files(str(tmp_path / "pair")) == "+".join(hash_lora_files(str(path)) for path in paths)
    base = prepare_pipeline("wan-a14b")[0].transformer
    torch.testing.assert_close(
        read_adapter(str(tmp_path / "pair"), base, LORA, 0), get_adapter_weights(policy)
    )
    with pytest.raises(DynscError, match=r"flow_high_noise\.safetensors exists"):
        export_lora(*arguments)
    with pytest.raises(DynscError, match="the model has two experts: expected a directory"):
        attach_lora(base, read_full_lora(str(paths[1])))


def test_frozen_pair_applies_each_file_to_its_expert(policy, adapter_path, tmp_path):
    export_comfyui(tmp_path / "pair" / "a.safetensors", read_full_lora(str(adapter_path)), AdapterMetadata())
    frozen = load_tiny_generator("wan-a14b", frozen_loras=[{"path": str(tmp_path / "pair")}])
    arguments = *prepare_pipeline("wan-a14b")[1:], [7], SHAPE, SamplerConfig(steps=2)
    latents = frozen.sample(frozen.transformer, *arguments)
    torch.testing.assert_close(latents, frozen.sample(policy, *arguments), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_run_resumes_while_one_expert_has_no_optimizer_state_and_exports_two_files(tmp_path):
    footage = write_footage_directory(tmp_path / "footage")
    recipe = create_sft_recipe(footage, "wan-a14b", 6, lora=LORA, batch_size=1, checkpoint_every=1)
    uninterrupted = run_sft(recipe, tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        run_sft(recipe, tmp_path / "resumed", stop_after=1)
    resumed = run_sft(recipe, tmp_path / "resumed")
    torch.testing.assert_close(load_file(resumed.adapter), load_file(uninterrupted.adapter), atol=0, rtol=0)
    result = export_adapter(resumed.root, tmp_path / "export")
    assert sorted((tmp_path / "export").iterdir()) == [result.path, result.low_noise_path]
    for path in (result.path, result.low_noise_path):
        assert load_file(path)["transformer.blocks.0.attn1.to_v.lora_B.weight"].any()
