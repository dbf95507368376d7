"""Run directories as released versions wrote them. Each was interrupted after the third of four updates.

`format-1` is the first release's. `eb528b8` is that commit's, at lag 1 and with an averaged adapter.
`994c690` samples with guidance 2, is evaluated without guidance, and has no `drift_limit`.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from dynsc import DynscError, RewardClient
from dynsc.client.reward_client import ServerDescription
from dynsc.perception.presets import PRESETS
from dynsc.runs.checkpoints import load_latest_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc.runs.recipes import load_recipe
from dynsc.runs.stage_results import read_checkpoint_policy, read_stage_result
from dynsc.runs.summary import RunSummary
from dynsc_trainer.cli import print_training_result, print_verdict
from dynsc_trainer.entry_point import TrainingResult
from dynsc_trainer.planning import estimate_recipe
from dynsc_trainer.resuming import ResumeState
from tests.support.runs import read_log_rows, snapshot_directory

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(directory.name for directory in STORED.iterdir()))
def stored(request):
    return STORED / request.param


@pytest.fixture
def run(stored, tmp_path):
    return RunDirectory(shutil.copytree(stored / "run", tmp_path / "run"))


@pytest.mark.slow
def test_released_run_resumes(run, train_in_process):
    before = read_log_rows(run)
    _, summary = train_in_process("run", load_recipe(str(run.config)))
    after = read_log_rows(run)
    assert (summary.updates, after[:2]) == (4, before[:2])
    assert after[2]["metrics"] == pytest.approx(before[2]["metrics"], rel=0.05)


def test_released_run_results_are_read(run, train_in_process, stored, capsys):
    shutil.copy(stored / "summary.json", run.summary)
    recipe = load_recipe(str(run.config))
    _, summary = train_in_process("run", recipe)
    assert summary == RunSummary.read(run.summary)
    assert summary.gain.model_dump() == json.loads(run.summary.read_text())["gain"]
    print_training_result(TrainingResult(recipe, run, summary, is_main_rank=True), print_verdict)
    assert "of 4 against the base model" in capsys.readouterr().out
    assert read_stage_result(run).adapter == run.adapter


@pytest.mark.slow
@pytest.mark.usefixtures("valid_gains")
def test_released_run_measures_baselines_again_under_a_new_preset_fingerprint(
    run, train_in_process, monkeypatch
):
    def double_costs(scores):
        costs = [{name: 2 * cost for name, cost in score.costs.items()} for score in scores]
        return [
            each.model_copy(update={"preset": "shapes@new", "costs": cost})
            for each, cost in zip(scores, costs, strict=True)
        ]

    monkeypatch.setattr(
        RewardClient, "describe_server", lambda _: ServerDescription("shapes@new", "", True, ())
    )
    before = load_latest_checkpoint(run.checkpoints).state["steerer"]["scales"]
    _, summary = train_in_process("run", load_recipe(str(run.config)), alter_scores=double_costs)
    after = load_latest_checkpoint(run.checkpoints).state["steerer"]["scales"]
    assert after["sr"] == pytest.approx(2 * before["sr"], rel=0.2)
    assert (summary.updates, summary.stages[0].preset, run.adapter.exists()) == (4, "shapes@new", True)


@pytest.fixture
def latest_run(tmp_path):
    return RunDirectory(shutil.copytree(STORED / "994c690" / "run", tmp_path / "run"))


def replace_in_config(run, old, new):
    assert old in run.config.read_text()
    run.config.write_text(run.config.read_text().replace(old, new))


def test_reading_changes_no_file(run):
    before = snapshot_directory(run.root)
    assert read_checkpoint_policy(run, None, "best").update == 2
    assert ResumeState.from_run(load_recipe(str(run.config)), run).started_count == 1
    assert snapshot_directory(run.root) == before


@pytest.mark.slow
def test_original_command_keeps_the_format_1_defaults(latest_run, train_with_mock_worker, tmp_path):
    original = yaml.safe_load(latest_run.config.read_text())
    del original["stages"][0]["objective"]["drift_limit"]
    del original["stages"][0]["evaluation"]["sampler"]["guidance"]
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(original))
    for stop_after in (3, None):  # the second start reads format 2
        recipe = load_recipe(str(tmp_path / "mine.yaml"), run=latest_run)
        [stage] = recipe.stages
        assert (stage.sampler.guidance, stage.evaluation.sampler.guidance) == (2, 1)
        assert stage.objective.drift_limit is None
        train_with_mock_worker("run", recipe, stop_after)
    assert RunSummary.read(latest_run.summary).updates == 4
    assert json.loads(latest_run.manifest.read_text())["format"] == 2


def test_edited_lora_alpha_is_refused(latest_run):
    replace_in_config(latest_run, "alpha: 2", "alpha: 8")
    with pytest.raises(DynscError, match=r"lora\.alpha is 2 there and 8 here"):
        ResumeState.from_run(load_recipe(str(latest_run.config)), latest_run)


def test_relative_path_is_found_from_another_directory(latest_run, tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    replace_in_config(latest_run, "path: builtin:shapes", "path: model")
    monkeypatch.chdir(latest_run.checkpoints)
    assert read_stage_result(latest_run).model.path == str(tmp_path / "model")


@pytest.mark.slow
def test_finished_run_is_extended_by_editing_updates(latest_run, train_with_mock_worker):
    shutil.copy(STORED / "994c690" / "summary.json", latest_run.summary)
    replace_in_config(latest_run, "updates: 4", "updates: 5")
    train_with_mock_worker("run", load_recipe(str(latest_run.config)))
    assert [row["update"] for row in read_log_rows(latest_run)] == [1, 2, 3, 4, 5]


def test_negative_gain_is_neither_valid_nor_the_default_result(latest_run):
    summary = json.loads((STORED / "994c690" / "summary.json").read_text())
    [stage] = summary["stages"]
    summary["valid"], stage["valid"], stage["comparison"]["faults"] = True, True, []
    for each in (summary, stage, stage["comparison"]):
        each["gain"]["mean"] = -0.4
    latest_run.summary.write_text(json.dumps(summary))
    assert not RunSummary.read(latest_run.summary).valid
    with pytest.raises(DynscError, match=r"not positive.*--checkpoint"):
        read_stage_result(latest_run)
    with pytest.raises(DynscError, match="not positive"):
        estimate_recipe(load_recipe("demo", [f"start_lora={latest_run.root}"]))


def test_negative_gain_of_an_unfinished_run_is_not_the_default_result(latest_run):
    path = latest_run.checkpoints / "00000002.safetensors"
    path.write_bytes(path.read_bytes().replace(rb"best_gain\": 0.", rb"best_gain\":-0."))
    with pytest.raises(DynscError, match="no valid checkpoint"):
        read_stage_result(latest_run)


@pytest.mark.slow
def test_uncalibrated_preset_still_resumes(latest_run, train_with_mock_worker):
    replace_in_config(latest_run, "preset: shapes", "preset: yolo")
    yolo = PRESETS["yolo"]
    train_with_mock_worker("run", load_recipe(str(latest_run.config)), preset=yolo)
    assert RunSummary.read(latest_run.summary).stages[0].preset == yolo.fingerprint
