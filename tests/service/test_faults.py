"""Each role is killed and restarted, and the run's outputs equal those of an uninterrupted run."""

import signal
from contextlib import ExitStack

import httpx
import pytest
from safetensors.numpy import load_file

from dynsc.runs.directory import RunDirectory
from tests.support.processes import DIE_AT_FILE_LIMIT, Breakpoint, Program
from tests.support.redis import RedisServer
from tests.support.runs import SHORT, read_log_rows, snapshot_directory
from tests.support.waiting import find_free_port, wait_until

pytestmark = pytest.mark.slow

STAGE = (
    "{lag: 1, micro_batch: 3, clip_seconds: 2, objective: {timesteps: 1}, optimizer: {learning_rate: 3.0e-4}}"
)
RECIPE = ["demo", *SHORT, f"stages.0={STAGE}"]
SECRET = "s3cret"

# (role, function, call number). Each is reached after a checkpoint, with tasks pending.
SAMPLING = "worker", "dynsc_rollout_workers.worker.RolloutWorker.start_task", 10
SCORING = "server", "dynsc.rewards.scorer.Scorer.score_frames", 24
TRAINING = "trainer", "dynsc_trainer.loop.append_log_row", 3
SAVING = "trainer", "dynsc.runs.checkpoints.save_file", 3
REPORTING = "trainer", "dynsc.exchange.artifacts.ArtifactStore.copy_artifact", 3


def load_weight_bytes(path):
    """Not the file's bytes, as safetensors writes its header in a random order."""
    return {name: array.tobytes() for name, array in load_file(path).items()}


class Deployment(ExitStack):
    """Redis, a reward server, two workers and a trainer. One role blocks at the breakpoint `location`."""

    def __init__(self, directory, location=(None, "", 0), **environment):
        super().__init__()
        self._directory, self._role = directory, location[0]
        self._environment = {"DYNSC_WORKER_TIMEOUT": "10000"} | environment
        self.run, self.breakpoint = RunDirectory(directory / "run"), Breakpoint(directory, *location[1:])
        self._programs = []

    def start(self):
        self.redis, port = self.enter_context(RedisServer(SECRET)), find_free_port()
        self._environment |= {
            "DYNSC_REDIS": self.redis.url,
            "DYNSC_SERVER": f"http://127.0.0.1:{port}",
            "DYNSC_TOKEN": SECRET,
        }
        self.server = self._start_program(
            "server", "dynsc_console", "serve", "--preset=shapes", f"--port={port}"
        )
        self.workers = [self.start_worker(), self.start_worker()]
        self.trainer = self.start_trainer()
        return self

    def start_worker(self):
        return self._start_program("worker", "dynsc_console", "worker", self.run.root, "--metrics-port=0")

    def start_trainer(self):
        return self._start_program("trainer", "dynsc_trainer", *RECIPE, "--out", self.run.root)

    def _start_program(self, role, *command):
        log, role_breakpoint = (
            self._directory / f"{len(self._programs)}-{role}.log",
            self.breakpoint if role == self._role else None,
        )
        self._programs.append(
            Program(log, *command, "--device=cpu", environment=self._environment, trap=role_breakpoint)
        )
        self.callback(self._programs[-1].kill)
        return self._programs[-1]

    def wait_for_breakpoint(self):
        return self.breakpoint.wait_until_hit([self.server, *self.workers, self.trainer])

    def wait_for_outputs(self):
        """Wait until the run has finished, and return its outputs without the timings."""
        for program in (self.trainer, *self.workers):
            assert program.wait() == 0, program.output
        for program in self._programs:
            assert SECRET not in program.output and "Traceback" not in program.output, program.output
        assert all(self.redis.client.ttl(key) != -1 for key in self.redis.client.scan_iter())
        return {
            "checkpoint": load_weight_bytes(max(self.run.checkpoints.glob("*.safetensors"))),
            "log": read_log_rows(self.run),
            "scores": self.run.sample_scores.read_text(),
            "checkpoints": sorted(path.name for path in self.run.checkpoints.iterdir()),
        }


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("unbroken")) as deployment:
        outputs = deployment.start().wait_for_outputs()
    assert [row["grad_norm"] > 0 for row in outputs["log"]] == [True] * 4
    return outputs


@pytest.fixture
def deploy(tmp_path):
    with ExitStack() as stack:
        yield lambda *location, **environment: stack.enter_context(
            Deployment(tmp_path, *location, **environment)
        ).start()


def test_run_survives_a_killed_worker(deploy, expected):
    deployment = deploy(SAMPLING, DYNSC_WORKER_TIMEOUT="4")
    worker = deployment.wait_for_breakpoint()
    worker.kill()
    worker.start()
    assert deployment.wait_for_outputs() == expected
    assert "the worker died" in deployment.trainer.output


def test_terminated_workers_task_is_resubmitted(deploy, expected):
    deployment = deploy(SAMPLING)
    worker = deployment.wait_for_breakpoint()
    port = worker.output.partition("Metrics on 127.0.0.1 port ")[2].partition(".")[0]
    assert "dynsc_worker_busy 1.0" in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    worker.process.terminate()
    assert deployment.wait_for_outputs() == expected
    assert "failed" not in deployment.trainer.output


def test_run_survives_a_killed_reward_server(deploy, expected):
    deployment = deploy(SCORING)
    deployment.wait_for_breakpoint().kill()
    deployment.server.start()
    assert deployment.wait_for_outputs() == expected


def test_run_survives_a_killed_redis(deploy, expected):
    deployment = deploy(SAMPLING)
    deployment.wait_for_breakpoint()
    deployment.redis.kill()
    deployment.breakpoint.release()
    wait_until(lambda: all("for Redis" in each.output for each in (deployment.trainer, *deployment.workers)))
    deployment.redis.start()
    assert deployment.wait_for_outputs() == expected


@pytest.mark.parametrize("location", [TRAINING, SAVING, REPORTING], ids=["training", "saving", "reporting"])
def test_killed_trainer_resumes_identically(deploy, expected, location):
    deployment = deploy(location)
    deployment.wait_for_breakpoint().kill()
    deployment.trainer.start()
    assert deployment.wait_for_outputs() == expected
    assert f"resuming after update {4 if location is REPORTING else 2}" in deployment.trainer.output


def get_partial_checkpoint_size(run):
    """No other file is this large."""
    return max(path.stat().st_size for path in run.checkpoints.iterdir()) * 3 // 4


def test_trainer_killed_during_a_checkpoint_write_resumes_identically(deploy, expected):
    deployment = deploy(TRAINING, **{DIE_AT_FILE_LIMIT: "1"})
    trainer, complete_files = deployment.wait_for_breakpoint(), set(deployment.run.checkpoints.iterdir())
    trainer.limit_files(get_partial_checkpoint_size(deployment.run))
    deployment.breakpoint.release()
    assert trainer.wait() == -signal.SIGXFSZ
    assert set(deployment.run.checkpoints.iterdir()) > complete_files
    trainer.start()
    assert deployment.wait_for_outputs() == expected


def test_second_trainer_is_rejected_and_full_disk_preserves_the_checkpoint(deploy, expected):
    deployment = deploy(TRAINING)
    trainer, before = deployment.wait_for_breakpoint(), snapshot_directory(deployment.run.checkpoints)

    second = deployment.start_trainer()
    assert second.wait() == 1
    assert second.output == f"Device: cpu\nerror: another trainer is running in {deployment.run.root}\n"

    trainer.limit_files(get_partial_checkpoint_size(deployment.run))
    deployment.breakpoint.release()
    assert trainer.wait() == 1
    error_line = trainer.output.splitlines()[-1]
    assert error_line.startswith("error: ") and str(deployment.run.checkpoints) in error_line
    assert "File too large" in error_line
    assert snapshot_directory(deployment.run.checkpoints) == before

    trainer.start()
    assert deployment.wait_for_outputs() == expected
