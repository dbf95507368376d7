"""The rollout cache: an interrupted run samples no video twice."""

from collections import Counter
from functools import partial

import pytest

from dynsc import Score
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.local import LocalExchange
from dynsc.exchange.messages import (
    DescribeServerResult,
    DescribeServerTask,
    Rollout,
    RolloutResult,
    RolloutTask,
)
from dynsc.runs.directory import RunDirectory
from dynsc_trainer.distributed import SINGLE_PROCESS
from dynsc_trainer.optimizer import OptimizerWrapper
from dynsc_trainer.worker_pool import WorkerPool
from tests.support.processes import Breakpoint, Program
from tests.support.runs import (
    SHORT,
    create_curriculum_recipe,
    dump_stage_summaries,
    load_short_demo,
    read_log_rows,
    snapshot_directory,
)


@pytest.mark.slow
@pytest.mark.usefixtures("valid_gains")
def test_repeatedly_interrupted_run_repeats_no_evaluation_or_step(train_in_process, monkeypatch):
    keys = {"lag": 1, "micro_batch": 3, "checkpoint_every": 99}
    recipe = create_curriculum_recipe(keys, keys | {"clip_seconds": 6, "updates": 1})
    needed, done, steps, step = [], [], [], OptimizerWrapper.step

    def is_evaluation_task(task):
        return isinstance(task, RolloutTask) and not task.keep_latents

    def on_task(task):
        if is_evaluation_task(task):
            if len(done) == allowed:
                raise KeyboardInterrupt
            done.append(task)

    complete, summary = train_in_process("complete", recipe, on_task=needed.append)
    needed = list(filter(is_evaluation_task, needed))
    monkeypatch.setattr(
        OptimizerWrapper,
        "step",
        lambda optimizer: steps.append(optimizer._scheduler.last_epoch + 1) or step(optimizer),
    )
    for allowed in range(1, len(needed), 2):  # noqa: B007 (`on_task` reads it)
        with pytest.raises(KeyboardInterrupt):
            train_in_process("interrupted", recipe, on_task=on_task)
    allowed = None
    interrupted, resumed = train_in_process("interrupted", recipe, on_task=on_task)

    assert (Counter(done), steps) == (Counter(needed), [1, 2, 1])
    assert (read_log_rows(interrupted), dump_stage_summaries(resumed)) == (
        read_log_rows(complete),
        dump_stage_summaries(summary),
    )
    assert summary.stages[1].shorter
    videos = [sorted(snapshot_directory(run.best_samples).values()) for run in (interrupted, complete)]
    assert videos[0] == videos[1] != []
    assert snapshot_directory(interrupted.artifacts) == {}


@pytest.mark.slow
def test_killed_run_repeats_only_the_running_task(tmp_path):
    """The baseline, the base's select scores, an update, an evaluation and the report's two sides."""
    trap, run = (
        Breakpoint(tmp_path, "dynsc_rollout_workers.worker.RolloutWorker._score_rollouts", 4),
        RunDirectory(tmp_path / "run"),
    )
    command = "train", "demo", *SHORT, "updates=1", "stages.0.micro_batch=3", "--out", run.root
    trainer = Program(tmp_path / "log", "dynsc_console", *command, "--device=cpu", trap=trap)
    try:
        trap.wait_until_hit([trainer]).kill()
        assert not run.checkpoints.exists()
        trainer.start()
        assert trainer.wait() == 0, trainer.output
    finally:
        trainer.kill()
    assert len((tmp_path / "calls").read_bytes()) == 6 * 2 + 1


SCORED = Score(video="v", status="scored", preset="shapes@1")


@pytest.mark.parametrize(
    ("last", "preset", "expected_task_count"),
    [
        (Rollout(score=SCORED), "shapes@1", 1),
        (Rollout(score=SCORED), "shapes@2", 2),
        (Rollout(score=SCORED.model_copy(update={"preset": "shapes@2"})), "shapes@1", 2),
        (Rollout(score=Score.from_error("v", "out of memory", "shapes@1")), "shapes@1", 2),
        (Rollout(score=SCORED, video="deleted.mp4"), "shapes@1", 2),
    ],
    ids=["clean", "new preset", "wrong preset", "failed score", "no video"],
)
def test_only_a_valid_cached_result_is_reused(tmp_path, last, preset, expected_task_count):
    recipe, result, tasks = load_short_demo(), RolloutResult(items=(Rollout(score=SCORED), last)), []
    shape, sampler = recipe.video.get_clip_shape(5), recipe.stages[0].sampler
    task = RolloutTask(model=recipe.model, policy=None, samples=(), negative="", shape=shape, sampler=sampler)

    def handle_task(fingerprint, task):
        if isinstance(task, DescribeServerTask):
            return DescribeServerResult(fingerprint=fingerprint)
        tasks.append(task)
        return result

    for fingerprint in ("shapes@1", preset):
        exchange = LocalExchange(partial(handle_task, fingerprint))
        assert WorkerPool(exchange, ArtifactStore(tmp_path), SINGLE_PROCESS, {}).run_task(task) == result
    assert len(tasks) == expected_task_count
