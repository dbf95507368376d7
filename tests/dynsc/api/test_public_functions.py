"""The contract of the Python API: plain arguments, typed results and no printing."""

import logging
import subprocess
import sys

import pytest

import dynsc
from dynsc.utils.terminal import PACKAGE_NAMES


@pytest.fixture(autouse=True)
def library_logging(monkeypatch, tmp_path):
    """Remove the terminal handlers, which a program that imports dynsc does not have."""
    for name in PACKAGE_NAMES:
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
    monkeypatch.chdir(tmp_path)


def test_every_public_name_resolves():
    assert [getattr(dynsc, name).__name__ for name in dynsc.__all__] == dynsc.__all__
    assert set(dynsc.__all__) <= set(dir(dynsc))


def test_functions_return_results_and_log_without_printing(capsys, caplog):
    options = {"prompts": "a red circle", "count": 2, "size": (64, 64), "seconds": 2, "steps": 2, "seed": 5}
    generation = dynsc.generate_videos("demo", "output", **options)
    assert [(each.prompt, each.seed, each.path.is_file()) for each in generation.videos] == [
        ("a red circle", seed, True) for seed in (5, 6)
    ]
    assert (
        generation.generated_count,
        dynsc.generate_videos("demo", "output", **options).generated_count,
    ) == (2, 0)
    result = dynsc.compare_videos("output", "output", preset="shapes")
    assert (result.comparison.videos, result.failed) == (2, {})
    assert dynsc.plan_recipe("demo", "updates=3").stages[0].updates == 3
    assert capsys.readouterr().out == "" and "2 of 2 videos to make" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"count": 0},
        {"limit": -1},
        {"steps": 2.5},
        {"seed": -1},
        {"guidance": 0.5},
        {"dtype": "int8"},
        {"fps": "8"},
    ],
)
def test_generate_videos_checks_the_ranges_that_the_command_line_checks(options, tmp_path):
    with pytest.raises(dynsc.DynscError, match=f"--{next(iter(options))} must be"):
        dynsc.generate_videos("demo", "output", **options)
    assert not any(tmp_path.iterdir())


def test_export_adapter_refuses_an_unknown_format():
    with pytest.raises(dynsc.DynscError, match="one of diffusers, comfyui, merged, not 'gguf'"):
        dynsc.export_adapter("run", "adapter.safetensors", format="gguf")


@pytest.mark.slow
def test_original_checkpoint_is_refused_without_importing_torch(tmp_path):
    (tmp_path / "wan.safetensors").touch()
    script = """
import sys, dynsc
for call in (
    lambda: dynsc.generate_videos("wan.safetensors", "output", prompts="a bus"),
    lambda: dynsc.plan_recipe("wan-1.3b-5s", ["model.path=wan.safetensors"]),
):
    try:
        call()
    except dynsc.DynscError as error:
        print(error)
sys.exit("torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("is not a diffusers pipeline") == 2
