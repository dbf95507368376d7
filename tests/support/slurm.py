"""Runs slurm/train.sbatch with mocks of `srun` and `scontrol`, and two local processes as its nodes."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.waiting import find_free_port

SCRIPT = Path(__file__).parents[2] / "slurm" / "train.sbatch"
MOCK_PROGRAMS = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        SLURM_NODEID=0 "$@" & first=$!
        SLURM_NODEID=1 "$@" & second=$!
        echo $first $second > "$(dirname "$0")/tasks"
        wait $first; status=$?
        wait $second && exit $status
    """,
    "scontrol": """
        if [[ $1 == show ]]; then printf '127.0.0.1\\n127.0.0.1\\n'; exit; fi
        echo "$@" >> "$(dirname "$0")/calls"
        kill -TERM $(cat "$(dirname "$0")/tasks")
    """,
}
"""`scontrol requeue` is recorded in `calls`, and terminates the tasks, as a preemption does."""


@contextmanager
def run_batch_script(mock_directory, *arguments):
    mock_directory.mkdir(exist_ok=True)
    for name, body in MOCK_PROGRAMS.items():
        (mock_directory / name).write_text(f"#!/bin/bash{body}")
        (mock_directory / name).chmod(0o755)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(mock_directory), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[0-1]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_ON_NODE": "1",
        "RANKS_PER_NODE": "1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(["bash", SCRIPT, *map(str, arguments)], env=environment) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in psutil.Process(job.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                job.kill()
