from contextlib import nullcontext

import pytest
import torch
import yaml

from benchmarks.random_models import create_full_size_wan
from benchmarks.wan_gpu import measure_parts
from dynsc import Scorer
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc_console.launcher import run_training
from dynsc_trainer.runner import run_stages
from tests.support.drawing import create_steady_shapes, render_video
from tests.support.models import create_tiny_detr_preset
from tests.support.runs import load_short_demo, read_log_rows
from tests.support.sft import create_sft_recipe

pytestmark = pytest.mark.gpu


def run_short_demo(directory, *overrides):
    recipe_path = directory.with_suffix(".yaml")
    recipe_path.write_text(yaml.safe_dump(load_short_demo(*overrides).model_dump(mode="json")))
    run_training(recipe_path, directory, device="cuda")
    return RunDirectory(directory)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loop_runs_on_a_gpu(tmp_path, dtype):
    run = run_short_demo(tmp_path / "run", f"model.dtype={dtype}")
    assert all(row["grad_norm"] > 0 and row["failed"] == 0 for row in read_log_rows(run))
    assert read_log_rows(run)[-1]["reference_drift"] > 0
    assert run.side_by_side.exists()


def test_two_runs_on_a_gpu_log_the_same_gradients(tmp_path, record_property):
    runs = [run_short_demo(tmp_path / name, "updates=2") for name in ("first", "second")]
    first, second = ([row["grad_norm"] for row in read_log_rows(run)] for run in runs)
    record_property("gradient norms", (first, second))
    assert first == pytest.approx(second, rel=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["wan", "sana", "cogvideox"])
def test_sft_stage_trains_an_adapter_under_autocast(tmp_path, family, dtype):
    run = RunDirectory(tmp_path / "run")
    recipe = create_sft_recipe("builtin:shapes", family, updates=8, dtype=dtype, clips=8, lora={"rank": 4})
    run_stages(recipe, run, GeneratorCache(torch.device("cuda"), run), nullcontext, lambda done, status: None)
    rows = read_log_rows(run)
    assert all(row["grad_norm"] > 0 for row in rows)
    assert rows[-1]["validation_loss"] < rows[0]["initial_validation_loss"]


def test_pretrained_models_score_on_a_gpu(tmp_path):
    assert Scorer(create_tiny_detr_preset(tmp_path), "cuda").score(render_video(create_steady_shapes)).tracks


def test_wan_at_full_size_fits_in_24_gb(tmp_path, record_property):
    results = measure_parts(create_full_size_wan(tmp_path))
    record_property(torch.cuda.get_device_name(), results)
    assert max(peak for _, peak in results.values()) * 2**30 < 24e9
