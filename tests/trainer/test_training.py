"""The trainer, a worker and a reward server together."""

import json
import re
import shutil

import pytest
import torch
from diffusers import WanPipeline
from PIL import Image
from safetensors.torch import load_file

from dynsc import DynscError, Score, Scorer
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.generators.lora.adapters import get_adapter_weights
from dynsc.metrics import gain
from dynsc.runs.checkpoints import load_latest_checkpoint
from dynsc.runs.recipes import load_recipe
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from dynsc_trainer.nft import trainer
from tests.support.pipelines import SHAPE, create_first_frame, get_tiny_model_directory
from tests.support.runs import (
    GAIN_OFFSET,
    dump_stage_summaries,
    load_short_demo,
    read_log_rows,
    snapshot_directory,
)
from tests.support.scores import create_score

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("valid_gains")
@pytest.mark.parametrize("lag", [0, 1])
def test_resumed_run_equals_an_uninterrupted_one(train_in_process, lag):
    recipe = load_short_demo(f"stages.0.lag={lag}", f"stages.0.evaluation.average={lag / 2}")
    complete, summary = train_in_process("complete", recipe)
    for stop_after in (1, 3):
        with pytest.raises(KeyboardInterrupt):
            train_in_process("interrupted", recipe, stop_after)
    interrupted, resumed = train_in_process("interrupted", recipe)
    assert [row["update"] for row in read_log_rows(interrupted)] == [1, 2, 3, 4]
    assert read_log_rows(interrupted) == read_log_rows(complete)
    assert dump_stage_summaries(resumed) == dump_stage_summaries(summary)
    torch.testing.assert_close(
        *(load_latest_checkpoint(run.checkpoints).tensors for run in (interrupted, complete)), rtol=0, atol=0
    )
    torch.testing.assert_close(load_file(interrupted.adapter), load_file(complete.adapter), rtol=0, atol=0)

    before = snapshot_directory(complete.root)
    assert train_in_process("complete", recipe)[1] == summary
    assert snapshot_directory(complete.root) == before


@pytest.mark.usefixtures("valid_gains")
def test_report_is_of_the_best_checkpoint_and_can_be_scored_again(train_in_process, shapes):
    run, summary = train_in_process("run", load_short_demo())
    gains = {
        row["update"]: gain.Comparison(**row["evaluation"]).get_selection_key()
        for row in read_log_rows(run)
        if "evaluation" in row
    }
    assert summary.stages[0].update == max(gains, key=gains.get)
    again = [
        [shapes.score(path, embeddings=True) for path in sorted(directory.iterdir())]
        for directory in (run.base_samples, run.best_samples)
    ]
    reported = {name: value - GAIN_OFFSET for name, value in summary.gain}
    assert gain.compare_scores(*again).gain.model_dump() == pytest.approx(reported)
    assert reported["mean"] != 0


@pytest.mark.parametrize("lag", [0, 1])
def test_old_prediction_is_by_the_adapter_that_sampled(train_in_process, monkeypatch, tmp_path, lag):
    sampled, old, current, accumulate = [], [], [], trainer.accumulate_gradients
    names = ArtifactStore(tmp_path / "names")

    def on_task(task):
        if getattr(task, "keep_latents", False):
            sampled.append(task.policy.adapter)

    def record_policies(generator, policies, *rest):
        old.append(names.save_tensors(get_adapter_weights(policies.behavior_policy)))
        current.append(names.save_tensors(get_adapter_weights(policies.current_policy)))
        return accumulate(generator, policies, *rest)

    monkeypatch.setattr(trainer, "accumulate_gradients", record_policies)
    train_in_process(
        "run", load_short_demo(f"stages.0.lag={lag}", "stages.0.evaluation.every=4"), on_task=on_task
    )
    assert len(set(current)) == 4
    assert sampled == old == (current[:lag] + current)[:4]


def test_image_to_video_trains_on_a_table_of_first_frames(train_in_process, tmp_path):
    for seed, name in enumerate(("train", "select", "report")):
        Image.fromarray(create_first_frame(seed).numpy()).save(tmp_path / f"{name}.png")
        (tmp_path / f"{name}.csv").write_text(f"prompt,image\na cat,{name}.png\n")
    recipe = load_short_demo(
        "updates=1",
        f"model.path={get_tiny_model_directory('sana-i2v')}",
        f"video={{height: {SHAPE.height}, width: {SHAPE.width}, fps: {SHAPE.frames - 1}}}",
        "stages.0={clip_seconds: 1, sampler: {guidance: 2}}",
        *(f"stages.0.prompts.{name}={tmp_path / name}.csv" for name in ("train", "select", "report")),
    )

    def alter_scores(scores):
        return [create_score(1 + index, index, each.preset) for index, each in enumerate(scores)]

    run, _ = train_in_process("run", recipe, alter_scores=alter_scores)
    assert read_log_rows(run)[0]["grad_norm"] > 0
    assert json.loads(run.sample_scores.read_text().splitlines()[0])["image"].endswith("report.png")
    shutil.copy(tmp_path / "train.png", tmp_path / "report.png")
    with pytest.raises(DynscError, match="must be held out"):
        train_in_process("leaky", recipe)


def test_guard_violation_exports_nothing_and_is_reported(train_in_process, monkeypatch):
    monkeypatch.setattr(gain, "GUARD_BAND", -1)
    run, summary = train_in_process("run", load_short_demo("updates=2"))
    stored = json.loads(run.summary.read_text())
    assert (stored["format"], stored["valid"], summary.stages[0].update) == (1, False, 2)
    assert set(stored["gain"]) == {"mean", "low", "high"}
    assert "the report has 6 videos, and needs 100" in summary.stages[0].comparison.faults
    assert not run.adapter.exists()


def test_failed_scores_are_left_out_and_many_stop_the_run(train_in_process):
    def create_failure_injector(count):
        return lambda scores: [Score.from_error("v", "out of memory")] * count + scores[count:]

    run, _ = train_in_process("few", load_short_demo("updates=1"), alter_scores=create_failure_injector(1))
    assert read_log_rows(run)[0]["failed"] == pytest.approx(1 / 6)
    assert read_log_rows(run)[0]["grad_norm"] > 0
    with pytest.raises(DynscError, match="4 of 6 videos could not be scored: out of memory"):
        train_in_process("many", load_short_demo(), alter_scores=create_failure_injector(4))


def test_reward_edited_in_config_applies_on_resume(train_in_process, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_in_process("run", load_short_demo(), stop_after=2)
    config = tmp_path / "run" / "config.yaml"
    config.write_text(re.sub(r" *- wfd\n", "", config.read_text()))
    run, _ = train_in_process("run", load_recipe(str(config), []))
    assert load_latest_checkpoint(run.checkpoints).state["steerer"]["reward"]["costs"] == ["sr", "mad", "mrd"]


def test_change_of_preset_stops_the_run(train_in_process):
    with pytest.raises(DynscError, match="preset changed"):
        train_in_process(
            "run",
            load_short_demo(),
            alter_scores=lambda scores: [s.model_copy(update={"preset": "x@1"}) for s in scores],
        )


def test_unsupported_shape_is_refused_before_the_directory_is_created(train_in_process, tmp_path):
    with pytest.raises(DynscError, match="nearest is 64"):
        train_in_process("run", load_short_demo("video.width=60"))
    assert not (tmp_path / "run").exists()


def test_supervised_training_of_a_stock_pipeline_learns_and_resumes(train_in_process, tiny_wan):
    stage = (
        "{clip_seconds: 2, also_seconds: [1], clips: 4, batch_size: 4, checkpoint_every: 4, compile: false}"
    )
    overrides = [f"model.path={tiny_wan}", "updates=12", "video={height: 32, width: 32}", f"stages.0={stage}"]
    recipe = load_recipe("shapes-sft", [*overrides, "stages.0.optimizer={warmup: 0, learning_rate: 0.005}"])
    complete, _ = train_in_process("complete", recipe)
    losses = [row["validation_loss"] for row in read_log_rows(complete) if "validation_loss" in row]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.95 * losses[0]
    with pytest.raises(KeyboardInterrupt):
        train_in_process("interrupted", recipe, stop_after=6)
    interrupted, _ = train_in_process("interrupted", recipe)
    weights = [
        WanPipeline.from_pretrained(run.model).transformer.state_dict() for run in (complete, interrupted)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_server_term_receives_each_prompt_and_changes_the_update(train_in_process):
    tensors = []

    def measure_redness(frames, prompt):
        tensors.append(prompt)
        return float(next(iter(frames)).pixels[..., 0].mean())

    with serve_in_background(create_app(Scorer("shapes", functions={"red": measure_redness}))) as url:
        plain, _ = train_in_process("plain", load_short_demo("updates=1"), url=url)
        recipe = load_short_demo("updates=1", "stages.0.reward.terms={red: 5}")
        with pytest.raises(KeyboardInterrupt):
            train_in_process("red", recipe, stop_after=1, url=url)
        with (
            serve_in_background(
                create_app(Scorer("shapes", functions={"red": measure_redness, "also": measure_redness}))
            ) as other,
            pytest.raises(DynscError, match="different reward terms"),
        ):
            train_in_process("red", recipe, url=other)
        red, _ = train_in_process("red", recipe, url=url)
    reported = [json.loads(line) for line in red.sample_scores.read_text().splitlines()]
    assert sorted(tensors[-6:]) == sorted(row["prompt"] for row in reported)
    [before], [after] = read_log_rows(plain), read_log_rows(red)
    assert after["reward"] == before["reward"] and after["terms"]["red"] > 0
    assert after["grad_norm"] != pytest.approx(before["grad_norm"], rel=0.01)
    with pytest.raises(DynscError, match="no term 'red'"):
        train_in_process("unknown", recipe)
