import pytest
import torch

from dynsc.config.stage import OptimizerConfig
from dynsc.errors import DynscError
from dynsc_trainer.optimizer import OptimizerWrapper


def test_gradients_that_are_not_finite_are_skipped_and_then_stop_the_run():
    model = torch.nn.Linear(2, 2)
    optimizer, before = OptimizerWrapper(model, OptimizerConfig(), update_count=10), model.weight.clone()

    def run_step():
        model(torch.full((2,), torch.nan)).sum().backward()
        return optimizer.step()

    assert (run_step(), run_step()) == (None, None)
    with pytest.raises(DynscError, match="not finite"):
        run_step()
    assert torch.equal(model.weight, before)


def record_learning_rates(update_count, completed_updates=0, **config):
    model = torch.nn.Linear(1, 1)
    optimizer = OptimizerWrapper(model, OptimizerConfig(learning_rate=1, **config), update_count)
    if completed_updates:
        optimizer.load_state_dict(optimizer.state_dict(), completed_updates)
    rates = []
    for _ in range(completed_updates, update_count):
        rates.append(optimizer.learning_rate)
        model(torch.ones(1)).backward()
        optimizer.step()
    return rates


@pytest.mark.parametrize("completed_updates", [0, 1, 6])
def test_learning_rate_warms_up_and_cools_down(completed_updates):
    expected = [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert record_learning_rates(8, completed_updates, warmup=2, cooldown=0.5) == expected[completed_updates:]


def test_learning_rate_decays_as_the_inverse_square_root():
    rates = record_learning_rates(64, decay_after=4)
    assert [rates[update - 1] for update in (1, 4, 16, 64)] == [1, 1, 0.5, 0.25]
