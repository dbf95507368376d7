"""Every recipe key that changes on resume is applied or refused by name."""

import re
import shutil

import pytest
import torch

from dynsc import DynscError
from dynsc.config.model import AdapterConfig
from dynsc.config.recipe import NftStage, Recipe, SftStage
from dynsc.runs.checkpoints import load_latest_checkpoint, save_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc.runs.recipe_paths import make_paths_absolute
from dynsc.runs.recipes import load_recipe
from dynsc.runs.summary import StageSummary
from dynsc_trainer.resuming import ResumeState
from tests.support.runs import edit_config, load_tiny_demo, read_log_rows
from tests.support.schema import list_keys

# Each key has a value that differs from the run's.
TOP_LEVEL_MUTABLE = {"updates": 9, "zero": 1, "allow_uncalibrated_preset": True}
TOP_LEVEL_FIXED = {
    "seed": 1,
    "model.path": "other/model",
    "model.dtype": "bfloat16",
    "model.negative_prompt": "blur",
    "model.prompt_suffix": "fast",
    "model.pipeline": "WanImageToVideoPipeline",
    "model.frozen_loras": "[{path: other.safetensors}]",
    "start_lora": "other.safetensors",
    "scorer.classes": "[person]",
    "scorer.functions": "{mine: 'rewards.py:score'}",
    "scorer.clip": "ViT-B-32/openai",
    "scorer.videoalign": "/checkpoints",
    "video.height": 32,
    "video.width": 32,
    "video.fps": 8,
    "stages": "[{kind: sft, data: a, name: a}, {kind: sft, data: b, name: b}]",
}
SCORER_TERMS = {"scorer.functions": "mine", "scorer.clip": "prompt_match", "scorer.videoalign": "videoalign"}
COMMON_MUTABLE = {
    "updates": 3,
    "optimizer.learning_rate": 0.01,
    "optimizer.momentum": 0.1,
    "optimizer.weight_decay": 0.5,
    "optimizer.max_grad_norm": 0.001,
    "optimizer.warmup": 2,
    "optimizer.decay_after": 1,
    "optimizer.cooldown": 0.9,
    "checkpoint_every": 7,
    "gradient_checkpointing": True,
    "micro_batch": 1,
    "fsdp": True,
    "context_parallel": 2,
}
COMMON_FIXED = {
    "name": "renamed",
    "start": "base",
    "clip_seconds": 2,
    "lora.rank": 3,
    "lora.alpha": 8,
    "lora.targets": "[to_q]",
}
MUTABLE = {
    "nft": COMMON_MUTABLE
    | {
        "groups": 2,
        "group_size": 3,
        "lag": 1,
        "guidance_interval": 2,
        "evaluation.select_with_rollout_sampler": True,
        "preview_every": 2,
        "sampler.steps": 6,
        "sampler.guidance": 2,
        "sampler.shift": 2,
        "objective.mix": 0.5,
        "objective.reference_weight": 2,
        "objective.drift_limit": 1e-9,
        "objective.divergence_penalty_weight": 1,
        "objective.no_subject_penalty": 1,
        "objective.local_credit_seconds": 2,
        "objective.presence_bias": 0.5,
        "reward.log_compression": 1,
        "steering.local_gain": 1,
        "objective.advantage_clip": 0.5,
        "objective.timesteps": 2,
        "objective.chunks": 2,
        "objective.extremes": 1,
        "objective.local_credit": 0,
        "objective.skip_noisiest": 0,
        "objective.old_decay_rate": 0.1,
        "objective.old_decay_max": 0.3,
        "reward.costs": "[sr, mad]",
        "reward.terms": "{motion: 1}",
        "steering.strength": 2,
        "steering.tolerance": 0,
        "steering.memory": 0.1,
        "steering.persistence": 0.5,
        "steering.baseline_videos": 5,
        "evaluation.every": 1,
        "evaluation.select_videos": 5,
        "evaluation.report_videos": 5,
        "evaluation.average": 0.2,
        "evaluation.patience": 9,
        "evaluation.sampler.steps": 20,
        "evaluation.sampler.guidance": 3,
        "evaluation.sampler.shift": 4,
    },
    "sft": COMMON_MUTABLE
    | {
        "footage.max_unreadable": 0.5,
        "footage.readers": 1,
        "footage.scans": "scans",
        "fluxflow.count": 2,
        "fluxflow.ratio": 0.5,
        "fluxflow.block": 2,
        "caption_dropout": 0.9,
        "compile": True,
    },
}
FIXED = {
    "nft": COMMON_FIXED
    | {
        "preset": "detr",
        "chunk_seconds": 1,
        "prompts.train": "builtin:driving-train.txt",
        "prompts.select": "builtin:driving-select.txt",
        "prompts.report": "builtin:driving-report.txt",
    },
    "sft": COMMON_FIXED
    | {
        "data": "other",
        "footage.default_caption": "a road",
        "footage.validation_share": 0.5,
        "clips": 7,
        "batch_size": 7,
        "also_seconds": "[2]",
        "validation_samples": 7,
    },
}
SINGLE_RANK_MUTABLE = {key: value for key, value in MUTABLE["nft"].items() if key != "context_parallel"}
STAGE_CASES = [(kind, key) for kind in MUTABLE for key in MUTABLE[kind] | FIXED[kind]]


def test_every_key_of_the_schema_has_a_case():
    assert dict(list_keys(Recipe)).keys() == (TOP_LEVEL_MUTABLE | TOP_LEVEL_FIXED).keys()
    lora_keys = dict(list_keys(AdapterConfig, prefix="lora.")).keys()
    for kind, schema in {"nft": NftStage, "sft": SftStage}.items():
        keys = dict(list_keys(schema)).keys() - {"kind", "lora"} | lora_keys
        assert keys == (MUTABLE[kind] | FIXED[kind]).keys()


def create_run(root, kind="nft", data="builtin:shapes"):
    """With one stage, which has a checkpoint at update 2."""
    sft = f"stages=[{{kind: sft, data: '{data}', lora: {{}}, gradient_checkpointing: false}}]"
    recipe = make_paths_absolute(load_tiny_demo() if kind == "nft" else load_tiny_demo(sft))
    run = RunDirectory(root)
    with run.acquire_lock(recipe, {}):
        run.checkpoints.mkdir()
        (run.checkpoints / "00000002.safetensors").touch()
    return run


@pytest.mark.parametrize("key", TOP_LEVEL_MUTABLE | TOP_LEVEL_FIXED)
def test_top_level_key_is_accepted_or_refused_by_name(tmp_path, key):
    run = create_run(tmp_path)
    overrides = [f"{key}={(TOP_LEVEL_MUTABLE | TOP_LEVEL_FIXED)[key]}"]
    if key in SCORER_TERMS:
        overrides.append(f"stages.0.reward.terms.{SCORER_TERMS[key]}=1")
    recipe = edit_config(run, *overrides)
    if key in TOP_LEVEL_MUTABLE:
        assert ResumeState.from_run(recipe, run).started_count == 1
    else:
        with pytest.raises(DynscError, match=rf"{key}(\.mine)? is .* fixed"):
            ResumeState.from_run(recipe, run)


@pytest.mark.parametrize(("kind", "key"), STAGE_CASES)
@pytest.mark.slow
def test_stage_key_is_accepted_or_refused_by_name_in_each_state(tmp_path, kind, key):
    run = create_run(tmp_path / "run", kind, "builtin:shapes" if key == "clips" else tmp_path)
    recipe = edit_config(run, f"stages.0.{key}={(MUTABLE[kind] | FIXED[kind])[key]}")
    name = re.escape(f"stages.0.{key}")
    if key in MUTABLE[kind]:
        assert ResumeState.from_run(recipe, run).started_count == 1
    else:
        with pytest.raises(DynscError, match=rf"{name} is [^;]* fixed once its stage has started"):
            ResumeState.from_run(recipe, run)

    StageSummary(kind=kind, clip_seconds=1, updates=2).write(run.result)
    if key == "updates":
        assert ResumeState.from_run(recipe, run).extended_stage
    else:
        with pytest.raises(DynscError, match=rf"{name}[^;]* has finished"):
            ResumeState.from_run(recipe, run)

    run.result.unlink()
    shutil.rmtree(run.checkpoints)
    assert ResumeState.from_run(recipe, run).started_count == 0


def test_kind_change_of_a_started_stage_is_refused(tmp_path):
    run = create_run(tmp_path)
    with pytest.raises(DynscError, match=r"stages\.0\.kind is nft there and sft here"):
        ResumeState.from_run(edit_config(run, "stages=[{kind: sft, data: a}]"), run)


def test_command_line_can_only_raise_updates(tmp_path):
    run = create_run(tmp_path)
    assert ResumeState.from_run(edit_config(run, "updates=5"), run).started_count == 1
    assert ResumeState.from_run(load_tiny_demo("updates=6"), run).started_count == 1
    for overrides, key in ((["updates=4"], "updates"), (["updates=5", "stages.0.lag=1"], "lag")):
        with pytest.raises(DynscError, match=rf"stages\.0\.{key} is .*config\.yaml"):
            ResumeState.from_run(load_tiny_demo(*overrides), run)
    with pytest.raises(DynscError, match="2 updates are done"):
        ResumeState.from_run(load_recipe(str(run.config), ["updates=1"]), run)


def interrupt_first_update(task):
    if getattr(task, "keep_latents", False):
        raise KeyboardInterrupt


@pytest.mark.slow
def test_each_mutable_nft_key_resumes_with_the_baselines_of_a_fresh_run(train_with_mock_worker, tmp_path):
    """One at a time, so that no key relies on another's to have a baseline measured again."""
    original = train_with_mock_worker("original", load_tiny_demo(), on_task=interrupt_first_update)
    for key, value in SINGLE_RANK_MUTABLE.items():
        run = RunDirectory(shutil.copytree(original.root, tmp_path / key))
        recipe = edit_config(run, f"stages.0.{key}={value}")
        resumed, fresh = (
            load_latest_checkpoint(
                train_with_mock_worker(name, recipe, on_task=interrupt_first_update).checkpoints
            )
            for name in (key, f"fresh-{key}")
        )
        for score in resumed.state["selection"]["base"] + fresh.state["selection"]["base"]:
            del score["rewards"]  # the values of reward.terms, which no comparison reads
        assert resumed.state == fresh.state, key


@pytest.mark.slow
def test_all_mutable_nft_keys_train_as_in_a_fresh_run(train_with_mock_worker):
    run = train_with_mock_worker("resumed", load_tiny_demo(), on_task=interrupt_first_update)
    recipe = edit_config(run, *(f"stages.0.{key}={value}" for key, value in SINGLE_RANK_MUTABLE.items()))
    resumed, fresh = (train_with_mock_worker(name, recipe) for name in ("resumed", "fresh"))
    assert read_log_rows(resumed) == read_log_rows(fresh) and len(read_log_rows(fresh)) == 3
    assert resumed.sample_scores.read_text() == fresh.sample_scores.read_text()
    tensors = (load_latest_checkpoint(each.checkpoints).tensors for each in (resumed, fresh))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_new_evaluation_sampler_is_compared_with_a_base_on_that_sampler(train_with_mock_worker):
    def get_level(task):
        """More steps help the base as much as the policy, which halves each cost."""
        return (0.5 if task.policy else 1) / task.sampler.steps

    run = train_with_mock_worker("run", load_tiny_demo("updates=4"), stop_after=3, get_level=get_level)
    steering = load_latest_checkpoint(run.checkpoints).state["steerer"]["scales"]
    train_with_mock_worker(
        "run", edit_config(run, "stages.0.evaluation.sampler.steps=20"), get_level=get_level
    )
    state = load_latest_checkpoint(run.checkpoints).state
    assert read_log_rows(run)[-1]["evaluation"]["gain"]["mean"] == pytest.approx(0.5, abs=0.02)
    assert state["selection"]["best_gain"] == pytest.approx(0.5, abs=0.02)
    assert state["steerer"]["scales"] == steering


def test_baseline_settings_of_release_0_4_resume_without_new_baselines(train_with_mock_worker):
    recipe, tasks = load_tiny_demo(), []
    run = train_with_mock_worker("run", recipe, stop_after=1)
    checkpoint, stage = load_latest_checkpoint(run.checkpoints), recipe.stages[0].model_dump(mode="json")
    preset = checkpoint.state["baseline_settings"]["steering"][0]
    checkpoint.state["baseline_settings"] = {
        "steering": [preset, stage["sampler"], {"costs": stage["reward"]["costs"], "terms": {}}, 4],
        "evaluation": [preset, stage["evaluation"]["sampler"], 4],
    }
    save_checkpoint(run.checkpoints, checkpoint)
    train_with_mock_worker("run", recipe, on_task=tasks.append)
    assert next(task for task in tasks if task.kind == "rollout").keep_latents
