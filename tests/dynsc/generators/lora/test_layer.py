"""dynsc's LoRA layer and Wan attention against those of diffusers and peft."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, attention_backend
from peft import LoraConfig, inject_adapter_in_model

from dynsc.config.model import AdapterConfig
from dynsc.errors import DynscError
from dynsc.generators.kernels import wan_attention
from dynsc.generators.lora.adapters import create_lora_policy, get_adapter_weights, load_adapter
from tests.support.models import perturb_weights
from tests.support.pipelines import SHAPE, load_tiny_generator, prepare_pipeline

LORA = AdapterConfig(rank=4, alpha=12)
RNG = torch.Generator().manual_seed(0)
X_T, TEXT = torch.randn(2, 16, 3, 4, 6, generator=RNG), torch.randn(2, 3, 16, generator=RNG)


def create_policy(dtype="float32", size=0.1):
    policy = create_lora_policy(load_tiny_generator("wan", dtype=dtype).transformer, LORA)
    perturb_weights(get_adapter_weights(policy), size)
    return policy


def create_stock_model(directory, weights):
    model = WanTransformer3DModel.from_pretrained(directory, subfolder="transformer")
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=12, target_modules=list(LORA.targets)), model)
    load_adapter(model, weights)
    return model


def run_forward(model, dtype=torch.float32):
    return model(X_T.to(dtype), torch.tensor([500, 900]), TEXT.to(dtype)).sample.float()


def compute_adapter_gradient(model, dtype=torch.float32):
    (run_forward(model, dtype) * X_T).sum().backward()
    return torch.cat([weight.grad.flatten() for _, weight in sorted(get_adapter_weights(model).items())])


@pytest.mark.parametrize("max_unfused_keys", [0, 256])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.04)])
def test_outputs_and_gradients_match_stock_layers(tiny_wan, monkeypatch, max_unfused_keys, dtype, tolerance):
    monkeypatch.setattr(wan_attention, "MAX_UNFUSED_KEYS", max_unfused_keys)
    policy = create_policy(dtype)
    stock_model = create_stock_model(tiny_wan, get_adapter_weights(policy))
    for compute_result in (run_forward, torch.no_grad()(run_forward), compute_adapter_gradient):
        expected = compute_result(stock_model)
        assert (compute_result(policy, getattr(torch, dtype)) - expected).norm() < tolerance * expected.norm()


@pytest.mark.slow
def test_rotation_is_the_same_when_compiled():
    policy = create_policy()
    torch.testing.assert_close(run_forward(torch.compile(policy, backend="eager")), run_forward(policy))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow
def test_bfloat16_keeps_an_adapter_that_is_too_small_to_merge(dtype):
    layer = create_policy(dtype, size=1e-5).blocks[0].attn1.to_q
    rows, weight = (
        torch.randn(200_000, layer.in_features, generator=RNG).bfloat16(),
        layer.base_layer.weight.bfloat16(),
    )
    layer.base_layer.weight.copy_(weight)
    delta = layer.get_delta_weight("default").detach()
    assert ((weight + delta).bfloat16() == weight).float().mean() > 0.8
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=dtype == "float32"):
        actual = layer(rows).float() - layer.base_layer(rows).float()
    expected = rows.float() @ delta.T
    assert float((actual * expected).sum() / expected.square().sum()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["wan", "sana", "cogvideox"])
def test_adapter_gradients_under_autocast_match_float32(name, dtype):
    def compute_gradient(generator, autocast):
        policy = create_lora_policy(generator.transformer, LORA)
        perturb_weights(get_adapter_weights(policy), 0.1)
        size = (1, *generator.geometry.get_latent_shape(SHAPE))
        latents = torch.randn(size, generator=torch.Generator().manual_seed(0))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            prediction = generator.predict(policy, latents, torch.tensor([0.5]), prepare_pipeline(name)[1])
        (prediction * latents).sum().backward()
        return torch.cat([weight.grad.flatten() for weight in get_adapter_weights(policy).values()])

    expected = compute_gradient(prepare_pipeline(name)[0], autocast=False)
    actual = compute_gradient(load_tiny_generator(name, dtype=dtype), autocast=True)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_autocast_accepts_float32_input_to_a_bfloat16_layer():
    """CUDA autocast runs layer norms in float32, and CogVideoX passes their output to the projections."""
    layer = create_policy("bfloat16").blocks[0].attn1.to_q
    rows = torch.randn(5, layer.in_features, generator=RNG)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(rows)
    assert torch.equal(actual, layer(rows.bfloat16()))


def test_selected_diffusers_backend_is_used_and_refused_if_it_has_no_backward(monkeypatch):
    def attend_without_backward(query, **_):
        return torch.zeros_like(query)

    monkeypatch.setattr(wan_attention, "MAX_UNFUSED_KEYS", 0)
    monkeypatch.setitem(_AttentionBackendRegistry._backends, "_native_math", attend_without_backward)
    policy = create_policy()
    default_output = run_forward(policy)
    with attention_backend("_native_math"):
        assert not torch.allclose(torch.no_grad()(run_forward)(policy), default_output)
        with pytest.raises(DynscError, match="no backward pass"):
            run_forward(policy)
