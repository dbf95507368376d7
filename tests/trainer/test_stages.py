"""Recipes of several stages, and what crosses each boundary."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from dynsc import DynscError, RewardClient
from dynsc.client.reward_client import ServerDescription
from dynsc.exchange.messages import RolloutTask
from dynsc.metrics import gain
from dynsc.runs.checkpoints import load_latest_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc.runs.stage_results import get_stage_directory, read_stage_result
from dynsc_trainer import worker_pool
from dynsc_trainer.nft import evaluation
from tests.support.runs import create_curriculum_recipe, dump_stage_summaries, load_short_demo, read_log_rows

pytestmark = pytest.mark.slow

SFT = {"kind": "sft", "data": "builtin:shapes", "clips": 8, "batch_size": 2, "updates": 2}
SFT |= {"optimizer": {"learning_rate": 1e-5}}


def read_initial_weights(directory):
    """The adapter and the optimiser of a two-update stage's first checkpoint."""
    stored = load_file(directory.checkpoints / "00000000.safetensors")
    adapter = {
        name.replace("engine/weight/", "transformer.").replace(".default.", "."): weight
        for name, weight in stored.items()
        if name.startswith("engine/weight/")
    }
    return adapter, [name for name in stored if "exp_avg" in name]


@pytest.mark.usefixtures("valid_gains")
def test_adapter_is_inherited_and_a_kill_between_stages_changes_nothing(train_in_process):
    recipe, tasks = create_curriculum_recipe({}, {"clip_seconds": 6, "group_size": 2}), []
    complete, summary = train_in_process("complete", recipe, on_task=tasks.append)
    first, second = (get_stage_directory(recipe, stage, complete) for stage in recipe.stages)
    assert [(row["update"], row["stage"]) for row in read_log_rows(complete)] == [
        (1, "nft-5s"),
        (2, "nft-5s"),
        (3, "nft-6s"),
        (4, "nft-6s"),
    ]
    adapter, moments = read_initial_weights(second)
    torch.testing.assert_close(adapter, load_file(first.adapter), rtol=0, atol=0)
    assert not moments
    scales = [load_latest_checkpoint(each.checkpoints).state["steerer"]["scales"] for each in (first, second)]
    assert scales[0] != scales[1]
    longer = [task for task in tasks if isinstance(task, RolloutTask) and task.shape.frames == 25]
    assert longer[0].policy is None, "the reference is still the base model"
    assert read_log_rows(complete)[2]["reference_drift"] > 0

    [recheck] = summary.stages[1].shorter
    before, after = summary.stages[0].comparison.means["mad"], recheck.comparison.means["mad"]
    assert (recheck.stage, after.base) == ("nft-5s", before.base)
    assert (after.trained == before.trained) == (summary.stages[1].update == 0)
    assert load_file(second.checkpoints / "00000000.safetensors").keys() > {
        name.replace("transformer.", "best/", 1) for name in adapter
    }

    for moment in ("nft-5s: writing the report", "nft-6s: preparing"):
        with pytest.raises(KeyboardInterrupt):
            train_in_process("interrupted", recipe, stop_after=moment)
    with pytest.raises(DynscError, match="--stage takes an earlier result: nft-5s"):
        read_stage_result(RunDirectory(complete.root.with_name("interrupted")))
    interrupted, resumed = train_in_process("interrupted", recipe)
    assert (read_log_rows(interrupted), dump_stage_summaries(resumed)) == (
        read_log_rows(complete),
        dump_stage_summaries(summary),
    )
    torch.testing.assert_close(load_file(interrupted.adapter), load_file(complete.adapter), rtol=0, atol=0)


@pytest.mark.usefixtures("valid_gains")
def test_workers_follow_new_base_weights_and_a_stage_can_branch(train_in_process):
    recipe, tasks = create_curriculum_recipe(SFT, {}, {"name": "plain", "start": "base"}), []
    run, _ = train_in_process("run", recipe, on_task=tasks.append)
    paths = [task.model.path for task in tasks if isinstance(task, RolloutTask)]
    assert list(dict.fromkeys(paths)) == ["run:stages/sft-5s/model", "builtin:shapes"]
    assert Path(read_stage_result(run, "nft-5s").model.path) == run.root / "stages" / "sft-5s" / "model"
    assert read_stage_result(run).model == recipe.model
    assert [row["reference_drift"] for row in read_log_rows(run) if row["update"] in (3, 5)] == [0, 0]


@pytest.mark.usefixtures("valid_gains")
def test_existing_lora_is_the_start_and_part_of_the_reference(train_in_process, tmp_path):
    first, _ = train_in_process("first", create_curriculum_recipe({}))
    lora, tasks = shutil.copy(first.adapter, tmp_path), []
    recipe = create_curriculum_recipe({}, start_lora=lora)
    second, _ = train_in_process("second", recipe, on_task=tasks.append)
    torch.testing.assert_close(read_initial_weights(second)[0], load_file(lora), rtol=0, atol=0)
    assert (
        read_log_rows(second)[0]["reference_drift"] < 1e-10
    )  # the reference is merged, and the current is not
    assert all(task.policy for task in tasks if isinstance(task, RolloutTask))
    shutil.copy(second.adapter, lora)
    with pytest.raises(DynscError, match="different start_lora"):
        train_in_process("second", recipe)


def test_stage_added_to_a_started_run_is_refused(train_in_process, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_in_process("run", create_curriculum_recipe(SFT), stop_after=1)
    longer = create_curriculum_recipe(SFT, SFT | {"name": "more"})
    RunDirectory(tmp_path / "run").config.write_text(yaml.safe_dump(longer.model_dump(mode="json")))
    with pytest.raises(DynscError, match="number of stages is 1 there and 2 here"):
        train_in_process("run", longer)


def test_stalled_stage_stops_and_no_invalid_adapter_is_inherited(train_in_process, monkeypatch):
    monkeypatch.setattr(gain, "GUARD_BAND", -1)
    impatient = load_short_demo("stages.0.evaluation.every=1", "stages.0.evaluation.patience=1").stages[0]
    run, summary = train_in_process(
        "run", create_curriculum_recipe({"evaluation": impatient.evaluation}, {"name": "next", "updates": 1})
    )
    assert [(stage.updates, stage.stop and stage.stop.kind) for stage in summary.stages] == [
        (1, "stalled"),
        (1, None),
    ]
    assert [row["reference_drift"] for row in read_log_rows(run)] == [0, 0]


@pytest.mark.usefixtures("valid_gains")
def test_collapse_stops_the_run_and_keeps_the_best_checkpoint(train_in_process, monkeypatch):
    signs = iter([[], ["size changed by +80%"], ["size changed by +90%"]])
    monkeypatch.setattr(evaluation, "list_collapse_signs", lambda _: next(signs))
    watchful = load_short_demo("stages.0.evaluation.every=1").stages[0].evaluation
    run, summary = train_in_process(
        "run", create_curriculum_recipe({"evaluation": watchful, "updates": 3}, {"name": "never"})
    )
    [stage] = summary.stages
    assert (stage.updates, stage.stop.kind) == (3, "collapsed")
    assert "size changed by +90%" in str(stage.stop)
    assert read_stage_result(run, "nft-5s").adapter.exists()


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({}, "'nft-5s' is taken"),
        ({"name": "b", "start": "b"}, "can't start from 'b'; choose base, previous, nft-5s"),
        ({"name": "b", "preset": "detr"}, "share one preset"),
        ({"name": "b", "lora": {"rank": 8}}, "at least that adapter's rank"),
        ({"name": "../b"}, "should match pattern"),
    ],
)
def test_incompatible_stages_are_refused(second, cause):
    with pytest.raises(ValueError, match=cause):
        create_curriculum_recipe({}, second)


@pytest.mark.usefixtures("valid_gains")
def test_curriculum_resumes_under_a_new_scoring_version(train_in_process, monkeypatch):
    def rename_preset(scores):
        return [score.model_copy(update={"preset": "shapes@new"}) for score in scores]

    recipe = create_curriculum_recipe({}, {"clip_seconds": 6, "group_size": 2})
    with pytest.raises(KeyboardInterrupt):
        train_in_process("run", recipe, stop_after=3)
    monkeypatch.setattr(
        RewardClient, "describe_server", lambda _: ServerDescription("shapes@new", "", True, ())
    )
    with pytest.raises(DynscError, match="different preset"):
        train_in_process("run", recipe, alter_scores=rename_preset)
    monkeypatch.setattr(worker_pool, "ESTIMATED_VERSION", 99)
    first, second = train_in_process("run", recipe, alter_scores=rename_preset)[1].stages
    assert first.preset != second.preset == "shapes@new"
    assert second.shorter[0].comparison.means["mad"].base == first.comparison.means["mad"].base
