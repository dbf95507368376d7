"""The checks that `plan` and `train` run before loading a model, and the options of `train`."""

import os
from pathlib import Path

import pytest

from dynsc import Scorer
from dynsc.perception.presets import PRESETS
from dynsc.runs.directory import RunDirectory
from dynsc.runs.status import QueueStatus, RunStatus
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.runs import SHORT, snapshot_directory

COMMANDS = [("plan",), ("train", "--out", "run")]


@pytest.mark.parametrize("command", COMMANDS, ids=["plan", "train"])
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("stages.nft.preset=dter", "no preset 'dter'"),
        ("stages.nft.preset=yolo", "allow_uncalibrated_preset=true"),
        ("stages.5.reward.terms={moton: 1}", "no term 'moton'"),
        ("stages.5.reward.terms={prompt_match: 1}", "define it with scorer.clip"),
    ],
)
def test_bad_preset_or_term_of_any_stage_is_refused(dynsc, command, override, cause):
    result = dynsc(*command, "wan-1.3b-curriculum", override)
    assert result.code == 1 and cause in result.err
    assert not Path("run").exists()


def test_servers_own_preset_and_terms_are_checked(dynsc):
    uncalibrated = PRESETS["shapes"].model_copy(update={"calibrated": False})
    with serve_in_background(create_app(Scorer(uncalibrated, functions={"red": lambda *_: 1.0}))) as url:
        for command in COMMANDS:
            assert "is not calibrated" in dynsc(*command, "demo", "--server", url).err
        allowed = "plan", "demo", "allow_uncalibrated_preset=true", "--server", url
        assert dynsc(*allowed, "stages.0.reward.terms={red: 1}").code == 0
        assert "no term 'blue'" in dynsc(*allowed, "stages.0.reward.terms={blue: 1}").err


def test_device_is_printed_before_training(dynsc, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("dynsc_trainer.entry_point.run_stages", interrupt)
    assert dynsc("train", "demo", "--out", "run", "--device", "cpu").out.startswith("Device: cpu\n")


@pytest.mark.slow
def test_run_logs_to_selected_trackers_and_finished_run_writes_nothing(dynsc, tmp_path):
    run, command = RunDirectory(tmp_path / "run"), ["train", "demo", *SHORT, "updates=1", "--out", "run"]
    assert "no tracker 'tb'" in dynsc(*command, "--track", "tb").err
    assert not run.root.exists()

    os.environ["DYNSC_TRACK"] = "tensorboard"
    trained = dynsc(*command, "--metrics-port", "0")
    assert trained.code == 0 and "Metrics on 127.0.0.1 port" in trained.out
    status = RunStatus.read(run.status)
    assert (status.state, status.queue) == ("finished", QueueStatus(workers=1, queued=0, running=0))
    assert len(status.servers) == 1
    assert b"report/valid" in b"".join(snapshot_directory(run.root / "tensorboard").values())

    before = snapshot_directory(run.root)
    assert dynsc(*command).code == 0
    assert snapshot_directory(run.root) == before
