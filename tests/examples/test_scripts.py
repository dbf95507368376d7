"""The scripts in examples/."""

import runpy
import sys
from pathlib import Path

import pytest

from dynsc.perception.presets import PRESETS
from dynsc.runs.directory import RunDirectory
from tests.support.runs import read_log_rows

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run_script


def test_score_videos_lists_failures_and_then_the_lowest_reward(run_example, input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    lines = run_example("score_videos.py", "shapes", "b.mp4", "a.mp4", "missing.mp4")
    assert [line.split()[0] for line in lines] == ["missing.mp4:", "a.mp4:", "disappearance", "b.mp4:"]


@pytest.mark.slow
def test_train_and_compare_exports_an_adapter_and_prints_a_verdict(run_example, tmp_path, tiny_overrides):
    lines = run_example("train_and_compare.py", tmp_path, *tiny_overrides)
    assert (tmp_path / "adapter.safetensors").is_file()
    assert "gain" in lines[-1] and "on 8 videos" in lines[-1]


@pytest.mark.slow
def test_recipe_functions_and_classes_train_without_a_separate_server(run_example, tmp_path, tiny_overrides):
    run_example("custom_reward.py", tmp_path, *tiny_overrides)
    run = RunDirectory(tmp_path)
    [row] = read_log_rows(run)
    assert 0 < row["terms"]["brightness"] < 1
    expected = PRESETS["shapes"].apply_overrides(classes=["shape"]).fingerprint
    assert expected != PRESETS["shapes"].fingerprint and expected in run.manifest.read_text()
