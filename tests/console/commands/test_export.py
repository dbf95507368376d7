import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dynsc_configs
from dynsc.config.model import SamplerConfig
from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import create_lora_policy, get_adapter_weights, save_adapter
from dynsc.generators.lora.files import read_lora
from dynsc.generators.lora.metadata import AdapterMetadata, read_header
from dynsc.runs.checkpoints import Checkpoint, save_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc.runs.recipe_paths import make_paths_absolute
from dynsc.runs.recipes import load_recipe
from tests.support.models import perturb_weights
from tests.support.videos import read_frames


def create_stored_run(root, *earlier, overrides=()):
    """A run of the demo's stage after `earlier` ones, as it is before any has a result."""
    demo = load_recipe(
        "demo", ["stages.0.clip_seconds=1", "stages.0.evaluation.sampler.steps=2", *overrides]
    ).model_dump()
    recipe, run = Recipe.model_validate(demo | {"stages": [*earlier, *demo["stages"]]}), RunDirectory(root)
    generator = load_generator(recipe.model, torch.device("cpu"))
    with run.acquire_lock(make_paths_absolute(recipe), {"weights": generator.fingerprint}):
        return run, recipe, generator


def add_adapter(run, recipe, generator):
    lora = recipe.stages[-1].lora
    weights = get_adapter_weights(create_lora_policy(generator.transformer, lora))
    perturb_weights(weights, size=0.02)
    save_adapter(run.adapter, weights, lora)


@pytest.fixture
def run(tmp_path):
    add_adapter(*create_stored_run(tmp_path / "run"))
    return tmp_path / "run"


@pytest.fixture
def generate_frames(dynsc, tmp_path_factory):
    def run_generate(*arguments):
        out = tmp_path_factory.mktemp("videos")
        result = dynsc("generate", *arguments, "--limit", 1, "--lossless", "--out", out)
        assert result.code == 0, result.err
        return read_frames(out).astype(int)

    return run_generate


@pytest.mark.slow
def test_each_export_format_reproduces_the_runs_video(dynsc, run, generate_frames):
    for form, out in (("diffusers", "lora"), ("comfyui", "comfy.safetensors"), ("merged", "whole")):
        assert dynsc("export", run, "--format", form, "--out", out).code == 0
    expected = generate_frames(run)
    assert np.abs(expected - generate_frames(run, "--base")).max() > 20
    assert np.array_equal(expected, generate_frames(run, "--base", "--lora", "lora"))
    assert np.array_equal(expected, generate_frames(run, "--base", "--lora", "comfy.safetensors"))
    assert np.abs(expected - generate_frames("whole")).max() <= 1


@pytest.mark.slow
def test_adapter_is_exported_without_torch(run, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from dynsc_console.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "export", run, "--out", tmp_path / "lora"], check=True)
    original = RunDirectory(run).adapter
    exported = tmp_path / "lora" / original.name
    torch.testing.assert_close(load_file(exported), load_file(original), atol=0, rtol=0)
    assert read_header(original).items() <= read_header(exported).items()
    assert AdapterMetadata.from_file(exported).sampler == SamplerConfig(steps=2, shift=5)


@pytest.mark.slow
def test_adapter_applies_to_the_model_that_an_earlier_stage_trained(dynsc, tmp_path, generate_frames):
    run, recipe, generator = create_stored_run(
        tmp_path / "run", {"kind": "sft", "data": "builtin:shapes", "clip_seconds": 1}
    )
    assert "no valid checkpoint" in dynsc("export", "run", "--out", "lora").err
    generator.transformer.proj_out.bias += 0.3
    generator.save(run.get_stage_directory("sft-1s", last=False).model)
    add_adapter(run, recipe, generator)
    assert "wrong on builtin:shapes" in dynsc("export", "run", "--out", "lora").err
    assert "use --format merged" in dynsc("export", "run", "--stage", "sft-1s", "--out", "x").err
    dynsc("export", "run", "--format", "merged", "--out", "whole")
    expected = generate_frames("run")
    assert np.abs(expected - generate_frames("whole")).max() <= 1
    assert np.array_equal(expected, generate_frames("run", "--stage", "sft-1s", "--lora", "lora"))
    assert np.abs(expected - generate_frames("run", "--base", "--lora", "lora")).max() > 20


@pytest.mark.parametrize(
    ("form", "out", "cause"),
    [
        ("diffusers", "mine.safetensors", "exists"),
        ("diffusers", "run/adapter", "exists"),
        ("comfyui", "mine.safetensors", "exists"),
        ("merged", ".", "exists"),
        ("diffusers", "new.pt", "must end in .safetensors"),
        ("comfyui", "new", "must end in .safetensors"),
        ("merged", "new.safetensors", "is a directory"),
    ],
)
def test_export_refuses_existing_or_misnamed_outputs(dynsc, run, form, out, cause):
    Path("mine.safetensors").write_text("mine")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    result = dynsc("export", run, "--format", form, "--out", out)
    assert result.code == 1 and cause in result.err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


EXPORTS = (("diffusers", "lora.safetensors"), ("comfyui", "comfy.safetensors"), ("merged", "whole"))
QUERY = "diffusion_model.blocks.0.self_attn.q"


def export_all_formats(dynsc, *arguments):
    for form, out in EXPORTS:
        result = dynsc("export", *arguments, "--format", form, "--out", out)
        assert result.code == 0, result.err


def write_wan_lora(path, **extra_tensors):
    down, up = 0.1 * torch.randn(2, 192, 2, generator=torch.Generator().manual_seed(0))
    factors = {f"{QUERY}.lora_A.weight": down.T.contiguous(), f"{QUERY}.lora_B.weight": up.clone()}
    save_file(factors | extra_tensors, path)
    return path


@pytest.mark.slow
def test_every_format_records_the_sampler_that_generate_defaults_to(dynsc, tmp_path, generate_frames):
    overrides = ["stages.0.sampler.guidance=3", "stages.0.sampler.shift=2"]
    add_adapter(*create_stored_run(tmp_path / "run", overrides=overrides))
    export_all_formats(dynsc, "run")
    expected, model = generate_frames("run"), ("builtin:shapes", "--seconds", 1)
    for source in (
        (*model, "--lora", "lora.safetensors"),
        (*model, "--lora", "comfy.safetensors"),
        (*model, "--lora", "run"),
        ["whole"],
    ):
        assert np.abs(expected - generate_frames(*source)).max() <= 1
    for option in (("--shift", 5), ("--guidance", 1)):
        assert np.abs(expected - generate_frames(*model, "--lora", "lora.safetensors", *option)).max() > 20
    assert json.loads(Path("whole/scheduler/scheduler_config.json").read_text())["flow_shift"] == 2


def test_loras_that_record_different_samplers_need_the_option(dynsc, tmp_path):
    for name, guidance in (("a", 2), ("b", 3)):
        add_adapter(*create_stored_run(tmp_path / name, overrides=[f"stages.0.sampler.guidance={guidance}"]))
    command = ("generate", "a", "--lora", "a", "--lora", "b:0.5", "--limit", 1, "--out", "o")
    assert "different samplers, so give --guidance\n" in dynsc(*command).err
    assert "2 steps, guidance 4, shift 5" in dynsc(*command, "--guidance", 4).out


@pytest.mark.slow
def test_every_lora_option_counts_at_its_strength(dynsc, run, generate_frames):
    assert dynsc("export", run, "--out", "a:1.safetensors").code == 0
    halves = ("--lora", "a:1.safetensors:0.5") * 2
    assert np.abs(generate_frames(run) - generate_frames(run, *halves)).max() <= 1
    assert np.array_equal(generate_frames(run, "--base"), generate_frames(run, "--lora", "a:1.safetensors:0"))
    for strength in ("nan", "strong"):
        assert "finite number" in dynsc("generate", run, "--lora", f"{run}:{strength}", "--out", "o").err


@pytest.mark.slow
def test_other_base_weights_are_refused(dynsc, tmp_path, monkeypatch):
    shutil.copytree(dynsc_configs.resolve_path("builtin:shapes", "models"), "model")
    run, recipe, generator = create_stored_run(tmp_path / "run", overrides=["model.path=model"])
    add_adapter(run, recipe, generator)
    generator.transformer.proj_out.bias += 0.3
    generator.save(tmp_path / "elsewhere" / "model")
    monkeypatch.chdir("elsewhere")
    generate = ("generate", run.root, "--limit", 1, "--out")
    assert dynsc(*generate, "original", "--dtype", "bfloat16").code == 0
    assert dynsc("export", run.root, "--out", "lora").code == 0

    shutil.rmtree(tmp_path / "model")
    shutil.copytree("model", tmp_path / "model")
    for command in (
        (*generate, "o"),
        (*generate, "o", "--base"),
        (*generate, "o", "--dtype", "bfloat16"),
        ("export", run.root, "--format", "merged", "--out", "o"),
    ):
        result = dynsc(*command)
        assert result.code == 1 and "has other weights than the run was trained on" in result.err
        assert not Path("o").exists()
    result = dynsc(
        "generate",
        "model",
        "--lora",
        "lora",
        "--prompt",
        "a",
        "--size",
        "64x64",
        "--fps",
        4,
        "--seconds",
        1,
        "--out",
        "o",
    )
    assert result.code == 0 and "was trained on other weights" in result.err


@pytest.mark.slow
def test_released_run_with_a_negative_gain_needs_an_explicit_checkpoint(dynsc, generate_frames):
    stored = Path(__file__).parents[2] / "stored" / "format-1"
    shutil.copytree(stored / "run", "run")
    summary = json.loads((stored / "summary.json").read_text())
    gain = {"mean": -0.4, "low": -0.5, "high": -0.3}
    [stage] = summary["stages"]
    for section in (summary, stage):
        section |= {"valid": True, "gain": gain}
    stage["comparison"] |= {"gain": gain, "faults": []}
    Path("run/summary.json").write_text(json.dumps(summary))
    for command in (("export", "run"), ("generate", "run"), ("generate", "demo", "--lora", "run")):
        result = dynsc(*command, "--out", "o")
        assert result.code == 1 and "the gain is not positive" in result.err and "--checkpoint" in result.err

    assert "no checkpoint '7'" in dynsc("export", "run", "--checkpoint", 7, "--out", "o").err
    export_all_formats(dynsc, "run", "--checkpoint", "last")
    expected = generate_frames("run", "--checkpoint", 2)
    assert not np.array_equal(expected, generate_frames("run", "--base"))
    for _, out in EXPORTS[:2]:
        assert np.array_equal(expected, generate_frames("run", "--base", "--lora", out))
    assert np.abs(expected - generate_frames("whole")).max() <= 1


@pytest.mark.slow
def test_checkpoint_of_all_the_weights_is_sampled_and_merged(dynsc, tmp_path, generate_frames):
    run, _, generator = create_stored_run(
        tmp_path / "run", {"kind": "sft", "data": "builtin:shapes", "clip_seconds": 1}
    )
    weights = {
        f"weight/{name}": each + 0.3 * (name == "proj_out.bias")
        for name, each in generator.transformer.named_parameters()
    }
    save_checkpoint(
        run.get_stage_directory("sft-1s", last=False).checkpoints, Checkpoint(1, 0.0, {"engine": weights}, {})
    )
    checkpoint = ("run", "--stage", "sft-1s", "--checkpoint", "last")
    assert dynsc("export", *checkpoint, "--format", "merged", "--out", "whole").code == 0
    expected = generate_frames(*checkpoint)
    assert np.array_equal(expected, generate_frames("whole"))
    assert np.abs(expected - generate_frames("run", "--base")).max() > 20


@pytest.mark.slow
def test_every_export_includes_the_frozen_loras_once(dynsc, tmp_path, generate_frames):
    path = write_wan_lora(tmp_path / "frozen.safetensors")
    add_adapter(
        *create_stored_run(
            tmp_path / "run", overrides=[f"model.frozen_loras=[{{path: {path}, strength: 2}}]"]
        )
    )
    export_all_formats(dynsc, "run")
    expected, model = generate_frames("run"), ("builtin:shapes", "--seconds", 1)
    assert np.abs(expected - generate_frames(*model, "--lora", "run")).max() > 20
    for source in (
        (*model, "--lora", "lora.safetensors"),
        (*model, "--lora", "comfy.safetensors"),
        (*model, "--lora", f"{path}:2", "--lora", "run"),
        ("run", "--lora", "lora.safetensors"),
        ["whole"],
    ):
        assert np.abs(expected - generate_frames(*source)).max() <= 1
    with pytest.raises(DynscError, match=r"includes its run's model\.frozen_loras"):
        read_lora("lora.safetensors")


def test_frozen_biases_are_exported_only_in_formats_that_hold_them(dynsc, tmp_path):
    path = write_wan_lora(tmp_path / "frozen.safetensors", **{f"{QUERY}.diff_b": torch.ones(192)})
    add_adapter(
        *create_stored_run(
            tmp_path / "run", overrides=[f"model.frozen_loras=[{{path: {path}, strength: 2}}]"]
        )
    )
    assert "choose comfyui or merged" in dynsc("export", "run", "--out", "a.safetensors").err
    assert dynsc("export", "run", "--format", "comfyui", "--out", "a.safetensors").code == 0
    assert load_file("a.safetensors")[f"{QUERY}.diff_b"].unique().tolist() == [2]
