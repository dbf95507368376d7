"""Compiled blocks and selective checkpointing, with a compiler backend that generates no kernels."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dynsc.config.model import AdapterConfig
from dynsc.generators.kernels import acceleration, wan_attention
from dynsc.generators.kernels.acceleration import compile_blocks, compile_function
from dynsc.generators.lora.adapters import get_adapter_weights
from dynsc_trainer.nft.policies import Policies
from tests.support.models import perturb_weights
from tests.support.pipelines import SHAPE, load_tiny_generator, prepare_pipeline

LORA = AdapterConfig(rank=4, alpha=12)


@pytest.fixture
def compiler(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    compile_whole_graph = partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, options: compile_whole_graph(function, dynamic=dynamic)
    )
    compile_function.cache_clear()
    yield counter
    compile_function.cache_clear()
    torch.compiler.reset()


def allow_saved_attention(monkeypatch):
    monkeypatch.setattr(wan_attention, "MAX_UNFUSED_KEYS", 0)
    monkeypatch.setattr(acceleration, "_get_memory_bytes", lambda device: 80e9)


def create_policies(name, compiled=False):
    base = load_tiny_generator(name).transformer
    if compiled:
        compile_blocks(base)
    policies = Policies(base, LORA, seed=0, gradient_checkpointing=True)
    for policy, size in (
        (policies.old_policy, 0.05),
        (policies.ema_policy, 0.1),
        (policies.current_policy, 0.2),
    ):
        perturb_weights(get_adapter_weights(policy), size)
    return policies


def run_forward(name, policy):
    generator, conditioning, _ = prepare_pipeline(name)
    size = (1, *generator.geometry.get_latent_shape(SHAPE))
    latents = torch.randn(size, generator=torch.Generator().manual_seed(0))
    return generator.predict(policy, latents, torch.tensor([0.5]), conditioning)


def compute_gradient(name, policy):
    policy.zero_grad()
    run_forward(name, policy).square().sum().backward()
    return torch.cat([weight.grad.flatten() for weight in get_adapter_weights(policy).values()])


def run_update(name, policies):
    """Every policy's prediction and the gradient, after which all adapters change."""
    with torch.no_grad():
        results = [
            run_forward(name, policy)
            for policy in (policies.reference_policy, policies.old_policy, policies.ema_policy)
        ]
    results.append(compute_gradient(name, policies.current_policy))
    perturb_weights(get_adapter_weights(policies.current_policy), 0.1)
    policies.update_old_policy(0.5)
    policies.update_ema_policy(0.9)
    return results


@pytest.mark.slow
def test_compiled_policies_match_eager_ones_and_never_recompile(compiler, monkeypatch):
    eager = create_policies("wan")
    expected_updates = [run_update("wan", eager) for _ in range(3)]
    allow_saved_attention(monkeypatch)
    compiled = create_policies("wan", compiled=True)
    for expected_results in expected_updates:
        for actual, expected in zip(run_update("wan", compiled), expected_results, strict=True):
            assert (actual - expected).norm() < 1e-5 * expected.norm()
        assert compiler.frame_count == 3  # the base, any adapter, and the trained adapter
    reference, old, average, _ = expected_updates[-1]
    assert min((old - other).norm() for other in (reference, average)) > 1e-3 * old.norm()


def test_shapes_beyond_dynamos_default_limit_are_still_compiled(compiler):
    double = compile_function(lambda x: 2 * x)
    for length in range(2, 12):
        double(torch.ones(length))
    assert compiler.frame_count == 10


@pytest.mark.parametrize(("name", "attentions_per_block"), [("wan", 2), ("cogvideox", 1)])
@pytest.mark.slow
def test_saved_self_attention_is_not_recomputed(monkeypatch, name, attentions_per_block):
    def profile_gradient():
        with torch.profiler.profile() as profile:
            gradient = compute_gradient(name, policy)
        kernel = "aten::_scaled_dot_product_flash_attention_for_cpu"
        # A dispatch mode records a call of its own, which encloses the kernel's only if that runs.
        return gradient, sum(
            event.name == kernel and any(child.name == "aten::empty" for child in event.cpu_children)
            for event in profile.events()
        )

    prepare_pipeline(name)  # the text encoder's attention must not be counted
    monkeypatch.setattr(wan_attention, "MAX_UNFUSED_KEYS", 0)
    policy, block_count = create_policies(name).current_policy, 2
    expected, recomputing_count = profile_gradient()
    allow_saved_attention(monkeypatch)
    actual, saving_count = profile_gradient()
    assert recomputing_count == 2 * block_count * attentions_per_block
    assert saving_count == recomputing_count - block_count
    assert torch.equal(actual, expected)
