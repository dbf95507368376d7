import json
from pathlib import Path

import pytest
import yaml

import dynsc as library
from dynsc.generators.families.wan import Wan
from dynsc.runs.recipes import load_recipe
from dynsc.video.sources import open_video
from dynsc_trainer import dry_run
from dynsc_trainer.cli import get_dry_run_directory
from dynsc_trainer.planning import estimate_recipe
from tests.support.runs import create_curriculum_recipe

SFT_STAGE = {
    "kind": "sft",
    "data": "builtin:shapes",
    "clip_seconds": 1,
    "micro_batch": 1,
    "updates": 500,
    "optimizer": {"learning_rate": 1e-6},
}
NFT_STAGE = {"micro_batch": 2, "updates": 50}


def write_recipe(directory, *stages):
    path = directory / "recipe.yaml"
    path.write_text(yaml.safe_dump(create_curriculum_recipe(*stages).model_dump(mode="json")))
    return path


@pytest.mark.slow
def test_dry_run_reports_every_stage_and_leaves_no_run(dynsc, tmp_path, server):
    (tmp_path / "train.txt").write_text("a red circle and a blue square <b>\n")
    recipe = write_recipe(tmp_path, SFT_STAGE, NFT_STAGE)
    overrides = ["stages.1.prompts.train=train.txt", "stages.1.evaluation.report_videos=100"]
    result = dynsc("train", recipe, *overrides, "--dry-run", "--out", "mine", "--server", server)
    assert result.code == 0 and "report_videos" not in result.err, result.err
    assert "Projected time on 1 x cpu" in result.out and "mine-dry-run/dry_run.html" in result.out
    directory = tmp_path / "mine-dry-run"
    assert not (tmp_path / "mine").exists()
    assert {path.name for path in directory.iterdir()} == {"dry_run.html", "dry_run.json", "rollouts"}

    sft, nft = json.loads((directory / "dry_run.json").read_text())["stages"]
    assert (sft["timed_clips"], sft["updates"], nft["timed_clips"], nft["updates"]) == (2, 500, 2, 50)
    assert 1e8 < sft["peak_bytes"] <= nft["peak_bytes"] < 1e11
    assert sft["projected_seconds_by_part"]["training"] == pytest.approx(500 * 16 * sft["timed_seconds"])
    assert nft["projected_seconds"] > 50 * 3 * nft["timed_seconds"] > 0
    assert len(nft["rollouts"]) == 4 and not sft["rollouts"]
    page = (directory / "dry_run.html").read_text()
    assert page.count("<video") == 4 and "blue square &lt;b&gt;" in page
    for rollout in nft["rollouts"]:
        score = rollout["score"]
        assert f"{score['reward']:.3f}" in page
        assert [frame.pixels.shape for frame in open_video(directory / score["video"])] == [(64, 64, 3)] * 21


@pytest.mark.slow
def test_failed_stage_keeps_earlier_measurements_and_its_videos(tmp_path, server, monkeypatch):
    decode = Wan.decode
    monkeypatch.setattr(Wan, "decode", lambda *args: decode(*args) * 0)
    recipe = write_recipe(tmp_path, SFT_STAGE | {"lora": {}}, NFT_STAGE | {"clip_seconds": 1})
    with pytest.raises(library.DynscError, match="have no subjects") as error:
        library.dry_run_training(recipe, tmp_path / "report", server=server)
    videos = tmp_path / "report/rollouts/no_subjects"
    assert str(error.value).endswith(str(videos)) and list(videos.glob("*.mp4"))
    report = dry_run.DryRunReport.read(tmp_path / "report/dry_run.json")
    assert [stage.name for stage in report.stages] == ["sft-1s"] and report.error.startswith("stage nft-")
    assert "Stopped in stage" in (tmp_path / "report/dry_run.html").read_text()
    assert not list((tmp_path / "report").glob(".*"))


@pytest.mark.parametrize("rank_count", [1, 8])
@pytest.mark.parametrize("name", ["wan-1.3b-curriculum", "cogvideox-5b-i2v-6s"])
def test_reduced_recipe_keeps_the_peak_memory_at_a_fraction_of_the_time(name, rank_count):
    recipe = load_recipe(name)
    full, reduced = (
        estimate_recipe(each, gpu_count=rank_count)
        for each in (recipe, dry_run.reduce_recipe(recipe, rank_count))
    )
    assert [stage.bytes_by_part for stage in reduced.stages] == [stage.bytes_by_part for stage in full.stages]
    assert reduced.wall_seconds < 0.02 * full.wall_seconds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required, except with --dry-run"),
        (["--dry-run", "--redis", "unix://redis.sock"], "without --redis"),
        (["--dry-run", "stages.0.clip_seconds=5.3"], "the nearest is"),
        (["--dry-run", "stages=[{kind: sft, data: absent}]"], "no data at 'absent'"),
    ],
)
def test_invalid_arguments_write_nothing(dynsc, tmp_path, arguments, message):
    result = dynsc("train", "demo", *arguments)
    assert result.code != 0 and message in " ".join(result.err.split())
    assert not list(tmp_path.iterdir())


def test_report_directory_is_named_after_the_recipe_by_default():
    assert get_dry_run_directory("wan-1.3b-5s", None) == Path("runs/wan-1.3b-5s-dry-run")
    assert get_dry_run_directory("recipes/mine.yaml", None) == Path("runs/mine-dry-run")
    assert get_dry_run_directory("demo", Path()) == Path(f"{Path.cwd()}-dry-run")
