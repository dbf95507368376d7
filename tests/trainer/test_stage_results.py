"""Which weights a run exports and hands on, and extending a finished run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import dynsc_configs
from dynsc import DynscError
from dynsc.config.recipe import Recipe
from dynsc.runs.checkpoints import load_latest_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc.runs.recipes import load_recipe
from dynsc.runs.stage_results import read_checkpoint_policy, read_stage_result
from dynsc.runs.summary import RunSummary
from dynsc_trainer.cli import print_training_result, print_verdict
from dynsc_trainer.entry_point import TrainingResult
from dynsc_trainer.nft import report
from tests.support.runs import (
    dump_stage_summaries,
    edit_config,
    load_tiny_demo,
    read_log_rows,
    snapshot_directory,
)


@pytest.fixture(autouse=True)
def small_reports(monkeypatch):
    monkeypatch.setattr(report, "MIN_REPORT_VIDEOS", 4)


def create_level_function(select, report):
    """A `get_level` by which any adapter has these costs, where the base has 1."""
    return lambda task: (
        (report if task.keep_videos and not task.keep_latents else select) if task.policy else 1
    )


IMPROVED = create_level_function(0.5, 0.5)


def add_second_stage(recipe):
    [stage] = recipe.model_dump()["stages"]
    return Recipe.model_validate(recipe.model_dump() | {"stages": [stage, stage | {"name": "second"}]})


@pytest.mark.parametrize(
    ("select", "report", "is_exported"),
    [(0.5, 0.5, True), (1.4, 1.4, False), (0.5, 1.4, False), (1.4, 0.5, False)],
)
@pytest.mark.slow
def test_only_a_positive_valid_gain_is_exported_and_inherited(
    train_with_mock_worker, capsys, select, report, is_exported
):
    recipe = add_second_stage(load_tiny_demo())
    run = train_with_mock_worker("run", recipe, get_level=create_level_function(select, report))
    summary = RunSummary.read(run.summary)
    assert [stage.valid for stage in summary.stages] == [is_exported] * 2
    assert (run.get_stage_directory("nft-1s", last=False).adapter.exists(), run.adapter.exists()) == (
        is_exported,
    ) * 2
    assert (read_log_rows(run)[2]["reference_drift"] > 0) == is_exported
    print_training_result(TrainingResult(recipe, run, summary, is_main_rank=True), print_verdict)
    printed = capsys.readouterr().out
    assert ("Adapter: " in printed, "Valid gain" in printed) == (is_exported,) * 2
    assert ("--checkpoint 2" in printed) != is_exported


def test_any_stored_checkpoint_can_be_read_by_name(train_with_mock_worker):
    run = train_with_mock_worker("run", load_tiny_demo(), get_level=create_level_function(1.4, 1.4))
    with pytest.raises(DynscError, match=r"not positive.*--checkpoint takes best, last, 1, 2"):
        read_stage_result(run)
    with pytest.raises(DynscError, match="no checkpoint '7'; it has best, last, 1, 2"):
        read_checkpoint_policy(run, None, "7")
    first, last = (read_checkpoint_policy(run, None, name) for name in ("1", "last"))
    assert (first.update, last.update, last.lora, last.sampler.steps) == (
        1,
        2,
        load_tiny_demo().stages[0].lora,
        4,
    )
    assert last.base_fingerprint == json.loads(run.manifest.read_text())["inputs"]["weights"]
    torch.testing.assert_close(last.weights, load_latest_checkpoint(run.checkpoints).tensors["average"])
    assert not torch.equal(first.weights["proj_out.lora_B.weight"], last.weights["proj_out.lora_B.weight"])


def test_best_checkpoint_outlives_its_own_file(train_with_mock_worker):
    costs = iter([0.5, 0.9, 0.9, 0.9])

    def get_level(task):
        return (
            next(costs)
            if task.policy and not (task.keep_latents or task.keep_videos)
            else 1 - 0.5 * bool(task.policy)
        )

    run = train_with_mock_worker(
        "run", load_tiny_demo("updates=4", "stages.0.evaluation.every=1"), get_level=get_level
    )
    best = read_checkpoint_policy(run, None, "best")
    assert best.update == 1
    exported = {name.removeprefix("transformer."): each for name, each in load_file(run.adapter).items()}
    torch.testing.assert_close(best.weights, exported, rtol=0, atol=0)


@pytest.mark.parametrize("updates", [2, 3], ids=["scheduled evaluation", "final evaluation"])
def test_moved_adapter_is_restored(train_with_mock_worker, tmp_path, updates):
    costs = iter([0.9, 0.5])

    def get_level(task):
        is_select = task.policy and not (task.keep_latents or task.keep_videos)
        return next(costs) if is_select else IMPROVED(task)

    recipe = load_tiny_demo(f"updates={updates}")
    run = train_with_mock_worker("run", recipe, get_level=get_level)
    assert RunSummary.read(run.summary).stages[0].update == updates
    for restore in (lambda: read_stage_result(run), lambda: train_with_mock_worker("run", recipe)):
        moved = run.adapter.replace(tmp_path / "moved.safetensors")
        restore()
        torch.testing.assert_close(load_file(run.adapter), load_file(moved), rtol=0, atol=0)


def test_next_stage_starts_from_an_adapter_that_was_moved(train_with_mock_worker):
    recipe = add_second_stage(load_tiny_demo())
    run = train_with_mock_worker("run", recipe, stop_after=3, get_level=IMPROVED)
    shutil.rmtree(run.checkpoints)
    run.get_stage_directory("nft-1s", last=False).adapter.unlink()
    train_with_mock_worker("run", recipe, get_level=IMPROVED)
    assert read_log_rows(run)[2]["reference_drift"] > 0


@pytest.mark.parametrize(("first", "lag"), [(2, 0), (3, 1)])
@pytest.mark.slow
def test_extended_run_equals_an_uninterrupted_longer_one(train_with_mock_worker, first, lag):
    short, longer = (load_tiny_demo(f"updates={count}", f"stages.0.lag={lag}") for count in (first, 5))
    train_with_mock_worker("extended", short, get_level=IMPROVED).side_by_side.touch()
    extended, complete = (
        train_with_mock_worker(name, longer, get_level=IMPROVED) for name in ("extended", "complete")
    )
    assert read_log_rows(extended) == read_log_rows(complete) and len(read_log_rows(complete)) == 5
    assert dump_stage_summaries(RunSummary.read(extended.summary)) == dump_stage_summaries(
        RunSummary.read(complete.summary)
    )
    assert (
        load_latest_checkpoint(extended.checkpoints).state
        == load_latest_checkpoint(complete.checkpoints).state
    )
    torch.testing.assert_close(load_file(extended.adapter), load_file(complete.adapter), rtol=0, atol=0)
    assert not extended.side_by_side.exists()
    assert load_recipe(str(extended.config)) == longer


@pytest.mark.slow
def test_extended_sft_stage_equals_an_uninterrupted_longer_one(train_with_mock_worker):
    stage = (
        "stages=[{kind: sft, data: 'builtin:shapes', clips: 2, batch_size: 1, validation_samples: 1, "
        "clip_seconds: 1, lora: {rank: 1, targets: [proj_out]}}]"
    )
    train_with_mock_worker("extended", load_tiny_demo(stage))
    runs = [
        train_with_mock_worker(name, load_tiny_demo(stage, "updates=3")) for name in ("extended", "complete")
    ]
    runs[1].adapter.unlink()
    torch.testing.assert_close(*(load_file(read_stage_result(run).adapter) for run in runs), rtol=0, atol=0)


def test_only_the_latest_stage_can_be_extended(train_with_mock_worker):
    run = train_with_mock_worker("run", add_second_stage(load_tiny_demo("updates=1")))
    before = snapshot_directory(run.root)
    with pytest.raises(DynscError, match=r"stages\.0\.updates is 1 there and 2 here, but a later stage"):
        train_with_mock_worker("run", add_second_stage(load_tiny_demo("updates=2")))
    assert snapshot_directory(run.root) == before
    train_with_mock_worker("run", edit_config(run, "stages.1.updates=2"))
    assert [stage.updates for stage in RunSummary.read(run.summary).stages] == [1, 2]


def test_stalled_stage_is_extended_only_with_a_higher_early_stopping_limit(train_with_mock_worker):
    worse, overrides = create_level_function(1.1, 1.1), ["stages.0.evaluation={every: 1, patience: 1}"]
    run = train_with_mock_worker("run", load_tiny_demo(*overrides), get_level=worse)
    with pytest.raises(DynscError, match=r"raise its evaluation\.patience"):
        train_with_mock_worker("run", load_tiny_demo(*overrides, "updates=3"))
    train_with_mock_worker(
        "run", edit_config(run, "updates=3", "stages.0.evaluation.patience=5"), get_level=worse
    )
    assert RunSummary.read(run.summary).updates == 3


@pytest.fixture
def project(train_with_mock_worker, tmp_path, monkeypatch):
    """A directory with a model, a prompt list and a finished run that names both by relative paths."""
    root = tmp_path / "project"
    shutil.copytree(dynsc_configs.resolve_path("builtin:shapes", "models"), root / "model")
    (root / "train.txt").write_text("a red circle and a red square\n")
    monkeypatch.chdir(root)
    recipe = load_tiny_demo("updates=1", "model.path=model", "stages.0.prompts.train=train.txt")
    train_with_mock_worker("project/run", recipe, get_level=IMPROVED)
    return root


@pytest.mark.slow
def test_stored_paths_work_from_any_directory_and_after_a_move(
    project, train_with_mock_worker, tmp_path, monkeypatch
):
    (tmp_path / "elsewhere" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert read_stage_result(RunDirectory(project / "run")).model.path == str(project / "model")

    run = RunDirectory(project.rename(tmp_path / "moved") / "run")
    assert read_stage_result(run).model.path == str(tmp_path / "moved" / "model")
    train_with_mock_worker("moved/run", load_recipe(str(run.config), ["updates=2"]))
    assert RunSummary.read(run.summary).updates == 2


@pytest.mark.slow
def test_resuming_checks_the_fingerprint_of_a_model_at_a_new_path(project, train_with_mock_worker):
    run = RunDirectory(project / "run")
    weights = (project / "model").rename(
        project / "other"
    ) / "transformer/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    with pytest.raises(DynscError, match=r"different weights \(model\.path"):
        train_with_mock_worker("project/run", edit_config(run, "model.path=other", "updates=2"))


def test_edit_that_was_never_trained_with_does_not_change_the_result(project):
    run = RunDirectory(project / "run")
    edit_config(run, "stages.0.lora.alpha=8", "model.path=builtin:shapes")
    policy = read_checkpoint_policy(run, None, "last")
    assert (policy.lora.alpha, policy.model.path) == (2, str(project / "model"))


def test_optimised_reward_and_the_loss_are_logged_with_their_parts(train_with_mock_worker):
    recipe = load_tiny_demo("stages.0.reward.terms={motion: 1}", "stages.0.objective.drift_limit=1e-12")
    row = read_log_rows(train_with_mock_worker("run", recipe))[-1]
    assert row["training_reward"] == pytest.approx(sum(row["reward_parts"].values()))
    assert row["reward_parts"]["cost_sr"] == pytest.approx(-1 / 4, abs=0.01)
    assert row["reward_parts"]["term_motion"] > 0 and "steering_size" in row["reward_parts"]
    parts = row["loss_parts"]
    assert row["loss"] == pytest.approx(sum(parts.values())) and min(parts.values()) > 0
    assert parts["reference"] == pytest.approx(0.15 * row["reference_drift"], rel=1e-4)


@pytest.mark.parametrize("stage_name", ["nft-1s", "second"], ids=["finished", "unfinished"])
def test_damaged_or_foreign_adapter_is_neither_inherited_nor_replaced(train_with_mock_worker, stage_name):
    recipe = add_second_stage(load_tiny_demo())
    run = train_with_mock_worker("run", recipe, stop_after=3, get_level=IMPROVED)
    adapter = run.get_stage_directory(stage_name, last=stage_name == "second").adapter
    if stage_name == "second":
        save_file({"mine": torch.ones(1)}, adapter)
    else:
        adapter.write_bytes(adapter.read_bytes()[:-64] + bytes(64))
    before = snapshot_directory(run.root)
    with pytest.raises(DynscError, match="is damaged, or dynsc did not write it"):
        train_with_mock_worker("run", recipe)
    assert snapshot_directory(run.root) == before


def test_unusable_footage_of_a_later_stage_is_refused_before_the_first(train_with_mock_worker, tmp_path):
    (tmp_path / "footage").mkdir()
    (tmp_path / "footage" / "a.mp4").write_text("not a video")
    config = load_tiny_demo().model_dump()
    sft = {"kind": "sft", "data": str(tmp_path / "footage"), "footage": {"default_caption": "a road"}}
    with pytest.raises(DynscError, match="1 of 1 videos can't be read"):
        train_with_mock_worker("run", Recipe.model_validate(config | {"stages": [*config["stages"], sft]}))
    assert not (tmp_path / "run" / "stages").exists()
