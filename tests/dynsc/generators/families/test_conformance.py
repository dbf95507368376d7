"""Every model family against its stock pipeline, and the checks against faulty families."""

from functools import cache

import pytest
import torch

from dynsc.generators.families.conformance import ConformanceError, ConformanceSuite
from dynsc.generators.families.wan import Wan
from tests.support.pipelines import ALL_PIPELINES, PIPELINES, SHAPE, load_stock_pipeline, prepare_pipeline

FAST_CHECKS = ("check_decoding", "check_training_inputs", "check_batch_independence")


@cache
def get_suite(name):
    return ALL_PIPELINES[name].create_suite(prepare_pipeline(name)[0].spec)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        pytest.param(
            name, check, marks=() if check in FAST_CHECKS and name in PIPELINES else pytest.mark.slow
        )
        for name in ALL_PIPELINES
        for check in ConformanceSuite.list_checks()
    ],
)
def test_family_conforms(name, check):
    getattr(get_suite(name), check)()


@pytest.mark.parametrize("name", PIPELINES)
def test_forward_process_and_target_match_the_stock_scheduler(name):
    generator = prepare_pipeline(name)[0]
    x0, noise = torch.randn(2, 1, 16, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    scheduler = load_stock_pipeline(name).scheduler
    scheduler.set_timesteps(4)
    t = generator.get_timesteps(4)
    assert t[0] == pytest.approx(1, abs=2e-3) and (t.diff() < 0).all()
    x_t, target = generator.add_noise(x0, noise, t[1:2]), generator.compute_target(x0, noise, t[1:2])
    torch.testing.assert_close(generator.predict_x0(x_t, t[1:2], target), x0)
    timestep = scheduler.timesteps[1:2]
    rounding = 1e-3 * (noise - x0).abs() + 1e-6  # timesteps are whole thousandths, and sigmas are not
    assert ((x_t - scheduler.add_noise(x0, noise, timestep)).abs() <= rounding).all()
    if "cogvideox" in name:
        torch.testing.assert_close(target, scheduler.get_velocity(x0, noise, timestep))
    else:
        torch.testing.assert_close(target, noise - x0)


@pytest.mark.parametrize(
    ("check", "method", "wrap_method", "cause"),
    [
        (
            "check_sampling",
            "run_transformer",
            lambda run: lambda *args: 1.01 * run(*args),
            "unguided latents",
        ),
        (
            "check_gradients",
            "run_transformer",
            lambda run: lambda *args: run(*args).detach(),
            "is zero in blocks",
        ),
        ("check_forward_process", "compute_target", lambda run: lambda *args: -run(*args), "predict_x0"),
        ("check_training_inputs", "get_timesteps", lambda run: lambda *args: run(*args) ** 2, "predict and"),
        ("check_encoding", "encode", lambda run: lambda *args: 2 * run(*args), "encoded latents"),
        ("check_decoding", "decode", lambda run: lambda *args: run(*args).flip(-1), "decoded frames"),
    ],
)
def test_faulty_family_fails_the_corresponding_check(monkeypatch, check, method, wrap_method, cause):
    suite = ConformanceSuite(prepare_pipeline("wan")[0].spec, SHAPE)
    monkeypatch.setattr(Wan, method, wrap_method(getattr(Wan, method)))
    monkeypatch.setattr(suite, "list_checks", lambda: [check, "check_architecture"])
    with pytest.raises(ConformanceError, match=f"^Wan does not conform:\n{check}: .*{cause}.*$"):
        suite.run_checks()
