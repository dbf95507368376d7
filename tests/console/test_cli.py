"""The command in a process of its own."""

import os
import signal
import subprocess
import sys
import time

import pytest

from dynsc.runs.directory import RunDirectory
from dynsc.video.sources import open_video
from tests.support.runs import SHORT, read_log_rows, snapshot_directory

DYNSC = [sys.executable, "-m", "dynsc_console"]


def run_dynsc(*arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run([*DYNSC, *map(str, arguments)], capture_output=True, text=True, env=environment)


def test_help_imports_nothing_heavy():
    code = (
        "import sys, dynsc_console.cli; print({'numpy', 'av', 'torch', 'jinja2', 'httpx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_train_resumes_after_a_kill_and_refuses_another_recipe(tmp_path):
    run = RunDirectory(tmp_path / "run")
    arguments = ["train", "demo", *SHORT, "updates=8", "--out", str(run.root)]
    with subprocess.Popen([*DYNSC, *arguments], stdout=subprocess.DEVNULL) as first:
        while first.poll() is None and not (run.checkpoints / "00000002.safetensors").exists():
            time.sleep(0.02)
        first.kill()
    assert first.returncode == -signal.SIGKILL

    before = snapshot_directory(run.root)
    refused = run_dynsc(*arguments, "seed=1")
    assert refused.returncode == 1 and "seed is 0 there and 1 here" in refused.stderr
    assert snapshot_directory(run.root) == before

    resumed = run_dynsc(*arguments)
    [warning] = resumed.stderr.splitlines()
    assert resumed.returncode == 0 and warning.startswith(
        "warning: stage nft-5s has evaluation.report_videos=6"
    )
    assert "resuming after update" in resumed.stdout and "Before" in resumed.stdout
    assert [row["update"] for row in read_log_rows(run)] == list(range(1, 9))
    assert str(run.side_by_side) in resumed.stdout
    assert len(list(open_video(run.side_by_side))) == 21
