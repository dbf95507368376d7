import json
import shutil

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file
from torch.autograd.graph import saved_tensors_hooks

from dynsc import DynscError
from dynsc.runs.summary import RunSummary
from dynsc.utils.files import write_text
from dynsc_trainer.distributed import RankGroup
from dynsc_trainer.optimizer import OptimizerWrapper
from dynsc_trainer.sft.trainer import SftTrainer
from tests.support.footage import edit_in_place, save_raw_footage
from tests.support.pipelines import PIPELINES, get_tiny_model_directory, load_stock_pipeline
from tests.support.runs import read_log_rows, snapshot_directory
from tests.support.sft import create_sft_recipe, create_stage_context, run_sft

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LORA = {"rank": 2, "alpha": 6}


def read_validation_losses(run):
    rows = read_log_rows(run)
    return [
        rows[0]["initial_validation_loss"],
        *(row["validation_loss"] for row in rows if "validation_loss" in row),
    ]


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", PIPELINES)
@pytest.mark.slow
def test_every_family_learns_and_its_stock_pipeline_opens_the_result(footage, tmp_path, family, lora):
    recipe = create_sft_recipe(footage, family, updates=2, lora=lora, batch_size=2, fluxflow={"count": 2})
    run = run_sft(recipe, tmp_path)
    before, after = read_validation_losses(run)
    assert after < before and RunSummary.read(run.summary).stages[0].validation_loss == after
    assert run.adapter.exists() != run.model.exists() and not (tmp_path / "cache").exists()
    pipeline = load_stock_pipeline(family, None if lora else run.model)
    if lora:
        pipeline.load_lora_weights(run.adapter.parent)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
    base, trained = load_file(get_tiny_model_directory(family) / WEIGHTS), pipeline.transformer.state_dict()
    changed = {name for name in base if not torch.equal(base[name], trained[name])}
    assert any(".to_v." in name for name in changed) and ("proj_out.weight" in changed) != bool(lora)


@pytest.mark.slow
def test_resumed_run_is_identical_and_rejects_changed_data(footage, tmp_path):
    data = shutil.copytree(footage, tmp_path / "data")
    recipe = create_sft_recipe(data, "wan-i2v", updates=5, batch_size=4, micro_batch=3, fluxflow={"count": 2})
    uninterrupted = run_sft(recipe, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run_sft(recipe, tmp_path / "broken", stop_after=3)

    caption, checkpoints = (data / "1.txt").read_text(), snapshot_directory(tmp_path / "broken/checkpoints")
    (data / "1.txt").write_text("a cat sits")
    with pytest.raises(DynscError, match=r"videos or captions of .* have changed"):
        run_sft(recipe, tmp_path / "broken")
    assert snapshot_directory(tmp_path / "broken/checkpoints") == checkpoints
    (data / "1.txt").write_text(caption)

    write_text(outdated := tmp_path / "broken/artifacts/answer.json", "of weights that now change")
    resumed = run_sft(recipe, tmp_path / "broken")
    assert read_log_rows(resumed) == read_log_rows(uninterrupted) and not outdated.exists()
    assert (resumed.model / WEIGHTS).read_bytes() == (uninterrupted.model / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_same_size_edit_of_footage_refuses_the_resume(tmp_path):
    save_raw_footage(tmp_path / "data")
    recipe = create_sft_recipe(tmp_path / "data", updates=2, checkpoint_every=1)
    with pytest.raises(KeyboardInterrupt):
        run_sft(recipe, tmp_path / "run", stop_after=1)
    edit_in_place(tmp_path / "data" / "0.avi")
    with pytest.raises(DynscError, match=r"videos or captions of .* have changed"):
        run_sft(recipe, tmp_path / "run")


@pytest.mark.slow
def test_run_resumes_after_unreadable_files_are_removed(footage, tmp_path, caplog):
    data = shutil.copytree(footage, tmp_path / "data")
    for name in "ab":
        (data / f"{name}.mp4").write_text(name)
    recipe = create_sft_recipe(data, updates=1, footage={"default_caption": "a car", "max_unreadable": 0.2})
    with pytest.raises(DynscError, match="2 of 6 videos can't be read"):
        run_sft(recipe, tmp_path / "run")
    (data / "a.mp4").unlink()
    run_sft(recipe, tmp_path / "run")
    assert list(json.loads((tmp_path / "run/footage.json").read_text())["unreadable"]) == [
        str(data / "b.mp4")
    ]
    assert "1 unreadable" in caplog.text


@pytest.mark.slow
def test_ranks_and_micro_batches_sum_to_the_one_process_gradient(footage, tmp_path, monkeypatch):
    """Each rank runs by itself here, up to the step at which the optimizer would sum their gradients."""
    monkeypatch.setattr(RankGroup, "all_gather", lambda self, value: [value])
    monkeypatch.setattr(OptimizerWrapper, "step", lambda self: 1.0)
    monkeypatch.setattr(
        "dynsc_trainer.context.StageContext.create_optimizer",
        lambda context, model: OptimizerWrapper(model, context.stage.optimizer, 1),
    )

    def sum_over_ranks(size, **overrides):
        recipe = create_sft_recipe(
            footage, updates=1, fluxflow={"count": 2}, caption_dropout=0.3, **overrides
        )
        contexts = [
            create_stage_context(recipe, tmp_path / str(size), RankGroup(rank, size)) for rank in range(size)
        ]
        trainers = [SftTrainer(context, context.stage) for context in contexts]
        for trainer in trainers:
            trainer.start_stage()
        rows = [trainer.train_step(1) for trainer in trainers]
        gradients = [
            [each.grad for each in context.generator.transformer.parameters()] for context in contexts
        ]
        return (
            [sum(row[name] for row in rows) for name in ("loss", "validation_loss")],
            [sum(each for each in parts if each is not None) for parts in zip(*gradients, strict=True)],
        )

    expected = sum_over_ranks(1)
    for size in (2, 4):
        torch.testing.assert_close(sum_over_ranks(size, micro_batch=1), expected, rtol=1e-4, atol=1e-7)


def test_offloading_activations_leaves_the_update_unchanged(tmp_path, monkeypatch):
    saved_shapes = []

    def record_saved_tensors():
        return saved_tensors_hooks(
            lambda tensor: saved_shapes.append(tensor.shape) or tensor.clone(), torch.clone
        )

    def train_on_gpu_size(gpu_bytes):
        monkeypatch.setattr("dynsc_trainer.sft.trainer.get_gpu_memory_bytes", lambda device: gpu_bytes)
        context = create_stage_context(create_sft_recipe("builtin:shapes", updates=1, clips=3), tmp_path)
        trainer = SftTrainer(context, context.stage)
        trainer.start_stage()
        return trainer.train_step(1)

    monkeypatch.setattr("dynsc_trainer.sft.trainer.save_on_cpu", record_saved_tensors)
    expected = train_on_gpu_size(80e9)
    assert not saved_shapes
    assert train_on_gpu_size(1e9) == expected and saved_shapes


def test_loss_excludes_the_conditioning_frame(footage, tmp_path):
    def compute_loss(frame_offsets):
        context = create_stage_context(
            create_sft_recipe(footage, "sana-i2v", updates=1, batch_size=1), tmp_path
        )
        predict, offset = context.generator.predict, torch.tensor(frame_offsets).view(-1, 1, 1)
        context.generator.predict = lambda *args: predict(*args) + offset
        trainer = SftTrainer(context, context.stage)
        trainer.start_stage()
        return trainer.train_step(1)["loss"]

    assert compute_loss([0, 0, 0]) == compute_loss([9, 0, 0]) < compute_loss([0, 9, 0])


@pytest.mark.slow
def test_each_stage_starts_from_the_previous_result(footage, tmp_path):
    """An adapter on a bfloat16 base, a larger adapter, all the weights, and an adapter on those."""
    frozen = {"optimizer": {"learning_rate": 1e-12}, "updates": 1}
    then = [
        frozen | {"name": "larger", "lora": {"rank": 4, "alpha": 4}},
        frozen | {"name": "full", "lora": None},
        frozen | {"name": "last", "also_seconds": [0.5], "updates": 2},
    ]
    recipe = create_sft_recipe(
        footage, updates=2, then=then, dtype="bfloat16", lora=LORA, optimizer={"learning_rate": 0.05}
    )
    run = run_sft(recipe, tmp_path)
    first = load_file(run.get_stage_directory("sft-1s", last=False).adapter)
    base, merged = (
        load_file(each / WEIGHTS)
        for each in (get_tiny_model_directory("wan"), run.get_stage_directory("full", last=False).model)
    )
    down, up = (first[f"transformer.blocks.1.attn1.to_v.lora_{side}.weight"] for side in "AB")
    name = "blocks.1.attn1.to_v.weight"
    assert (up @ down).abs().max() > 1e-3
    torch.testing.assert_close(merged[name], base[name] + 3 * up @ down)
    encoder = load_file(run.get_stage_directory("full", last=False).model / "text_encoder/model.safetensors")
    assert {each.dtype for each in encoder.values()} == {torch.bfloat16}
    assert [row["clip_seconds"] for row in read_log_rows(run)[-2:]] == [1, 0.5] and run.adapter.exists()


@pytest.mark.slow
def test_validation_loss_falls_on_real_clips_of_mixed_sizes_and_rates(clips, tmp_path, tmp_path_factory):
    footage = {"default_caption": "a car runs", "validation_share": 0.2}
    directory = tmp_path_factory.mktemp("footage")
    shutil.copytree(clips, directory, ignore=shutil.ignore_patterns("labelled"), dirs_exist_ok=True)
    recipe = create_sft_recipe(
        directory, updates=24, batch_size=2, checkpoint_every=8, validation_samples=8, footage=footage
    )
    run = run_sft(recipe, tmp_path)
    losses, report = read_validation_losses(run), json.loads((tmp_path / "footage.json").read_text())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.8 * losses[0]
    assert (report["videos"], report["cuts"], report["unreadable"]) == (11, 5, {})
    assert WanPipeline.from_pretrained(run.model).transformer.dtype == torch.float32
