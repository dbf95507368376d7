import pytest

from dynsc.exchange.messages import RolloutTask
from tests.support.runs import load_tiny_demo


@pytest.mark.parametrize(("select_with_rollout_sampler", "select_sampler"), [(False, (9, 1)), (True, (4, 3))])
def test_only_the_report_always_uses_the_exact_sampler(
    train_with_mock_worker, select_with_rollout_sampler, select_sampler
):
    evaluation = f"{{select_with_rollout_sampler: {select_with_rollout_sampler}, sampler: {{steps: 9}}}}"
    recipe = load_tiny_demo("updates=1", f"stages.0={{guidance_interval: 3, evaluation: {evaluation}}}")
    tasks = []
    train_with_mock_worker("run", recipe, on_task=tasks.append)
    samplers = [
        (task.sampler.steps, task.guidance_interval) for task in tasks if isinstance(task, RolloutTask)
    ]
    baseline, base_select, training, select, *report = samplers
    assert baseline == training == (4, 3)
    assert base_select == select == select_sampler
    assert report == [(9, 1), (9, 1)]
