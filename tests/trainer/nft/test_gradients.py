from dataclasses import replace

import pytest
import torch

from dynsc.config.model import AdapterConfig, ModelConfig
from dynsc.config.stage import OptimizerConfig
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import get_adapter_weights
from dynsc_trainer.nft.loss import RolloutGroup, accumulate_gradients
from dynsc_trainer.nft.policies import Policies
from dynsc_trainer.optimizer import OptimizerWrapper
from tests.support.models import perturb_weights
from tests.support.runs import load_short_demo

ADVANTAGES = torch.tensor([1.5, -0.5, -1.0])


@pytest.fixture(scope="module")
def wan(tiny_wan):
    return load_generator(ModelConfig(path=str(tiny_wan)), torch.device("cpu"))


@pytest.fixture(scope="module")
def group(wan):
    conditioning, negative = wan.encode_prompts(["a cat", ""])
    latents = torch.randn(3, 16, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    return lambda advantages=ADVANTAGES: RolloutGroup(conditioning, negative, latents, advantages, seed=5)


def create_policies(wan, checkpointing=False):
    return Policies(wan.transformer, AdapterConfig(rank=4), seed=0, gradient_checkpointing=checkpointing)


def compute_gradient(wan, policies, group, *overrides):
    accumulate_gradients(wan, policies, [group], load_short_demo(*overrides).stages[0])
    return torch.cat(
        [weight.grad.flatten() for weight in get_adapter_weights(policies.current_policy).values()]
    )


def test_negating_the_rewards_reverses_the_update(wan, group):
    forward, backward = (
        compute_gradient(wan, create_policies(wan), group(sign * ADVANTAGES)) for sign in (1, -1)
    )
    assert forward.norm() > 1e-3
    torch.testing.assert_close(backward, -forward, atol=1e-6, rtol=1e-3)


def test_gradient_is_independent_of_micro_batch_and_checkpointing(wan, group):
    def compute_result(checkpointing, size):
        policies = create_policies(wan, checkpointing)
        perturb_weights(get_adapter_weights(policies.current_policy))
        return compute_gradient(wan, policies, group(), f"stages.0.micro_batch={size}")

    torch.testing.assert_close(compute_result(True, 2), compute_result(False, 8), atol=1e-5, rtol=1e-3)


def test_only_redundant_forwards_are_skipped(wan, group, monkeypatch):
    calls, predict = [], wan.predict
    monkeypatch.setattr(wan, "predict", lambda *arguments: calls.append(arguments) or predict(*arguments))

    def compute_result(*overrides):
        policies = create_policies(wan)
        perturb_weights(get_adapter_weights(policies.current_policy))
        policies.update_old_policy(0)
        calls.clear()
        weight = "stages.0.objective.reference_weight=0.06"
        return compute_gradient(wan, policies, group(), weight, *overrides), len(calls)

    short, passes = compute_result()
    assert (passes, compute_result("stages.0.objective={reference_weight: 0, drift_limit: null}")[1]) == (
        2,
        1,
    )
    monkeypatch.setattr(Policies, "is_on_policy", False)
    full, passes = compute_result()
    assert passes == 3
    torch.testing.assert_close(short, full)


def test_loss_is_on_the_guided_prediction(wan, group):
    sample = group()

    def compute_result(guidance, conditioning, negative):
        policies = create_policies(wan)
        perturb_weights(get_adapter_weights(policies.current_policy))
        changed = replace(sample, conditioning=conditioning, negative_conditioning=negative)
        return compute_gradient(wan, policies, changed, f"stages.0.sampler.guidance={guidance}")

    text, negative = sample.conditioning, sample.negative_conditioning
    plain = compute_result(1, text, negative)
    torch.testing.assert_close(compute_result(3, text, text), plain, atol=1e-5, rtol=1e-3)
    assert not torch.allclose(compute_result(3, text, negative), plain, atol=1e-4)


def test_steps_fit_the_better_sample_and_keep_the_base_frozen(wan, group):
    policies, stage, sample = create_policies(wan), load_short_demo().stages[0], group()
    optimizer = OptimizerWrapper(
        policies.current_policy, OptimizerConfig(learning_rate=3e-3), update_count=10
    )
    base = {name: weight.clone() for name, weight in wan.transformer.state_dict().items()}
    noise, t = (
        torch.randn(sample.latents.shape, generator=torch.Generator().manual_seed(9)),
        torch.full((3,), 0.9),
    )

    @torch.no_grad()
    def compute_errors(policy):
        text = {"text": sample.conditioning["text"].expand(3, -1, -1)}
        prediction = wan.predict(policy, wan.add_noise(sample.latents, noise, t), t, text)
        return (prediction - wan.compute_target(sample.latents, noise, t)).square().flatten(1).mean(1)

    for _ in range(10):
        accumulate_gradients(wan, policies, [sample], stage)
        optimizer.step()
        policies.update_old_policy(0)
    assert (
        compute_errors(policies.current_policy) - compute_errors(policies.reference_policy)
    ) @ ADVANTAGES < 0
    assert all(torch.equal(weight, base[name]) for name, weight in wan.transformer.state_dict().items())


def test_old_policy_is_an_ema_of_the_current(wan):
    policies = create_policies(wan)
    start = {name: weight.clone() for name, weight in get_adapter_weights(policies.old_policy).items()}
    perturb_weights(get_adapter_weights(policies.current_policy))
    policies.update_old_policy(0.25)
    for name, weight in get_adapter_weights(policies.old_policy).items():
        torch.testing.assert_close(
            weight, 0.25 * start[name] + 0.75 * get_adapter_weights(policies.current_policy)[name]
        )


def test_ema_policy_update_does_not_change_the_old_policy(wan):
    policies = create_policies(wan)
    perturb_weights(get_adapter_weights(policies.current_policy))
    policies.update_ema_policy(0.75)
    start, current = get_adapter_weights(policies.old_policy), get_adapter_weights(policies.current_policy)
    expected = {name: 0.75 * start[name] + 0.25 * current[name] for name in start}
    torch.testing.assert_close(get_adapter_weights(policies.ema_policy), expected)
