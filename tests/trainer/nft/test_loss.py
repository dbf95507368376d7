import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynsc.config.nft import ObjectiveConfig
from dynsc_trainer.nft.advantages import standardize_rewards
from dynsc_trainer.nft.loss import LossInputs, compute_nft_loss
from dynsc_trainer.nft.policies import compute_old_policy_decay


def compute_reference_loss(v, v_old, v_ref, x0, noise, t, advantage, beta, weight):
    """One sample's loss and its derivative in v, worked by hand, in float64."""
    r = 0.5 + np.clip(advantage, -5, 5) / 10
    x_t = (1 - t) * x0 + t * noise
    e_plus = x_t - t * (v_old + beta * (v - v_old)) - x0
    e_minus = x_t - t * (v_old - beta * (v - v_old)) - x0
    d_plus, d_minus = max(np.abs(e_plus).mean(), 1e-5), max(np.abs(e_minus).mean(), 1e-5)
    loss = 5 / beta * (r * (e_plus**2).mean() / d_plus + (1 - r) * (e_minus**2).mean() / d_minus)
    slope = 5 * t * ((1 - r) * e_minus / d_minus - r * e_plus / d_plus) + weight * (v - v_ref)
    return loss + weight * ((v - v_ref) ** 2).mean(), 2 * slope / v.size


@given(st.integers(0, 2**32), st.sampled_from([0.1, 1.0]), st.sampled_from([0.0, 1e-4, 1.0]))
def test_loss_and_its_gradient_match_the_formula(seed, beta, weight):
    random = np.random.default_rng(seed)
    arrays = random.normal(size=(5, 4, 2, 3, 4, 4))
    t, advantage = random.uniform(0.05, 1, 4), random.normal(0, 4, 4)
    expected = [compute_reference_loss(*arrays[:, i], t[i], advantage[i], beta, weight) for i in range(4)]

    v, v_old, v_ref, x0, noise = torch.tensor(arrays, dtype=torch.float32)
    sigma = torch.tensor(t, dtype=torch.float32).view(-1, 1, 1, 1, 1)
    x_t = (1 - sigma) * x0 + sigma * noise
    v = v.clone().requires_grad_()
    config = ObjectiveConfig(mix=beta, reference_weight=weight, drift_limit=None)
    loss = compute_nft_loss(
        LossInputs(v, v_old, v_ref, x0, lambda each: x_t - sigma * each, torch.tensor(advantage).float()),
        config,
    ).loss
    loss.sum().backward()
    np.testing.assert_allclose(loss.detach(), [each[0] for each in expected], rtol=1e-4)
    np.testing.assert_allclose(v.grad, [each[1] for each in expected], rtol=1e-3, atol=1e-6)


def test_per_cell_gradient_equals_the_per_video_gradient_at_that_advantage():
    v, old, x0 = torch.randn(3, 2, 4, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    early, late = torch.tensor([1.0, -7.0]), torch.tensor([-2.0, 0.5])

    def compute_gradient(advantage):
        leaf = v.clone().requires_grad_()
        compute_nft_loss(
            LossInputs(leaf, old, old, x0, lambda each: -each, advantage), ObjectiveConfig(mix=0.1)
        ).loss.sum().backward()
        return leaf.grad

    cells = torch.stack([early, early, late], dim=1).view(2, 1, 3, 1, 1).expand(-1, -1, -1, 2, 2)
    torch.testing.assert_close(
        compute_gradient(cells),
        torch.cat([compute_gradient(early)[:, :, :2], compute_gradient(late)[:, :, 2:]], dim=2),
    )


@pytest.mark.parametrize(("distance", "added"), [(0.1, 0), (0.2, 0), (0.4, 0.15 * 0.12**2 / 0.04)])
def test_divergence_penalty_starts_at_the_drift_limit(distance, added):
    v, ones = torch.full((1, 8), distance), torch.ones(1, 8)
    free, penalized = (
        compute_nft_loss(
            LossInputs(v, v, 0 * v, ones, lambda each: each, torch.ones(1)),
            ObjectiveConfig(drift_limit=limit),
        ).loss
        for limit in (None, 0.04)
    )
    assert float(penalized - free) == pytest.approx(added, abs=1e-6)


def test_advantages_are_standardized_within_the_group():
    assert standardize_rewards(torch.tensor([1.0, 3.0])).tolist() == pytest.approx([-1 / 1.0001, 1 / 1.0001])
    assert standardize_rewards(torch.full((8,), -10.0)).tolist() == [0] * 8


def test_old_policy_decay_follows_the_published_schedule():
    assert [compute_old_policy_decay(update, ObjectiveConfig()) for update in (1, 100, 900)] == [
        0.001,
        0.1,
        0.5,
    ]
