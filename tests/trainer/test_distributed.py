"""Two real ranks under torchrun and DeepSpeed."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import load_file

from dynsc import DynscError
from dynsc.generators.families.registry import load_generator
from dynsc.runs.checkpoints import load_latest_checkpoint
from dynsc.runs.directory import RunDirectory
from dynsc_trainer.distributed import SINGLE_PROCESS, select_rank_device
from dynsc_trainer.parallelism import validate_parallelism
from tests.support.footage import write_footage_directory
from tests.support.pipelines import load_tiny_generator
from tests.support.redis import RedisServer
from tests.support.runs import SHORT, load_short_demo, read_log_rows
from tests.support.sft import create_sft_recipe, run_sft
from tests.support.slurm import run_batch_script
from tests.support.two_ranks import NFT_CASES, SFT_CASES, run_updates
from tests.support.waiting import TIMEOUT_SECONDS, find_free_port, wait_until


@contextmanager
def launch_module(*arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def launch_torchrun(*arguments):
    address = "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"
    return launch_module("torch.distributed.run", "--nproc-per-node=2", *address, "-m", *arguments)


def select_step(tensors, name):
    return {key.partition(":")[2]: value for key, value in tensors.items() if key.startswith(f"{name}:")}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The directory of the two ranks' outputs, and one process's nft tensors and sft run."""
    directory = tmp_path_factory.mktemp("ranks")
    footage = write_footage_directory(tmp_path_factory.mktemp("footage"), frames=16)
    recipe = create_sft_recipe(footage, updates=3, micro_batch=1, validation_samples=1)
    (directory / "sft.json").write_text(recipe.model_dump_json())
    with launch_torchrun("tests.support.two_ranks", directory) as process:
        tensors, run = run_updates(SINGLE_PROCESS, directory), run_sft(recipe, directory / "single")
        assert process.wait(TIMEOUT_SECONDS) == 0
    return directory, tensors, run


@pytest.mark.slow
def test_two_ranks_step_as_one_process_does(outputs):
    directory, single_process, _ = outputs
    assert single_process["uneven:norm"] > 0
    for name, (_, options) in NFT_CASES.items():
        first, second = (load_file(directory / f"{name}-rank{rank}.safetensors") for rank in (0, 1))
        torch.testing.assert_close({key: first[key] for key in second}, second, rtol=0, atol=0)
        assert any(":weight/" in key for key in second)
        # Context parallelism changes the rounding within each forward. The largest moment is about 0.1.
        tolerance = 1e-6 if "context_size" in options else 1e-8
        # After one step, Adam's first moment is a fixed share of the gradient.
        torch.testing.assert_close(
            get_first_moments(first), get_first_moments(single_process), rtol=1e-3, atol=tolerance
        )
        torch.testing.assert_close(first, single_process, rtol=1e-3, atol=2e-4)
        assert first["nan:norm"] == -1
        skipped, before = (select_step(first, step) | {"norm": 0, "loss": 0} for step in ("nan", "idle"))
        torch.testing.assert_close(skipped, before, rtol=0, atol=0)
        torch.testing.assert_close(
            select_step(first, "resumed"), select_step(first, "uninterrupted"), rtol=0, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", SFT_CASES)
def test_resumed_full_weight_stage_under_fsdp_equals_one_process(outputs, name):
    """Three micro-batches train and one validates, so the second rank's shards are padded."""
    directory, _, expected = outputs
    run = RunDirectory(directory / name)
    for row, expected_row in zip(read_log_rows(run), read_log_rows(expected), strict=True):
        losses = {
            key: pytest.approx(value, rel=1e-5)
            for key, value in expected_row.items()
            if isinstance(value, float)
        }
        assert row == expected_row | losses
    state, expected_state = (
        load_latest_checkpoint(each.checkpoints).tensors["engine"] for each in (run, expected)
    )
    assert state.keys() == expected_state.keys()
    for key, value in state.items():
        # AdamW normalizes a gradient that is only rounding error. The learning rate is 3e-3.
        tolerance = 1e-4 if key.startswith("weight/") else 1e-8
        torch.testing.assert_close(value, expected_state[key], rtol=1e-3, atol=tolerance)
    [weights_file] = (run.model / "transformer").glob("*.safetensors")
    assert all(torch.equal(value, state[f"weight/{key}"]) for key, value in load_file(weights_file).items())


@pytest.mark.parametrize(
    ("family", "options", "world_size", "message"),
    [
        ("wan", {"context_parallel": 2}, 3, "must divide the number of ranks, 3"),
        ("wan", {"context_parallel": 4}, 4, "must divide the number of attention heads, 2"),
        ("sana", {"context_parallel": 2}, 2, "supports Wan and not"),
        ("wan-a14b", {"fsdp": True}, 2, "several experts"),
    ],
)
def test_unsupported_parallelism_is_rejected(tmp_path, family, options, world_size, message):
    recipe, generator = create_sft_recipe(tmp_path, family, **options), load_tiny_generator(family)
    with pytest.raises(DynscError, match=message):
        validate_parallelism(recipe, recipe.stages, generator, world_size, has_local_worker=False)


def test_nft_stage_under_fsdp_rejects_an_in_process_worker_and_an_odd_token_count():
    recipe = load_short_demo("stages.0.fsdp=true")
    generator = load_generator(recipe.model, torch.device("cpu"))
    validate_parallelism(recipe, recipe.stages, generator, 2, has_local_worker=False)
    with pytest.raises(DynscError, match="give --redis"):
        validate_parallelism(recipe, recipe.stages, generator, 2, has_local_worker=True)
    recipe = load_short_demo(
        "stages.0={context_parallel: 2, clip_seconds: 2}", "video={height: 48, width: 48}"
    )
    with pytest.raises(DynscError, match="tokens in a clip of 2 s, 27"):
        validate_parallelism(recipe, recipe.stages, generator, 2, has_local_worker=False)


def get_first_moments(tensors):
    return {key: value for key, value in tensors.items() if key.startswith("uneven:exp_avg/")}


@pytest.mark.slow
def test_distributed_run_resumes_after_sigint_a_slurm_requeue_and_a_killed_rank(tmp_path, server):
    recipe = [
        "demo",
        *SHORT,
        "updates=8",
        "stages.0.micro_batch=4",
        "stages.0.evaluation.every=8",
        "stages.0.lag=1",
        "stages.0.clip_seconds=2",
        "stages.0.objective.timesteps=1",
        "stages.0.optimizer.learning_rate=3.0e-4",
    ]
    complete, interrupted = RunDirectory(tmp_path / "complete"), RunDirectory(tmp_path / "interrupted")
    with launch_torchrun("dynsc_console", "train", *recipe, "--out", complete.root) as process:
        assert process.wait(TIMEOUT_SECONDS) == 0

    def wait_for_checkpoint(update):
        wait_until(
            lambda: (
                (interrupted.checkpoints / f"{update:08d}.safetensors").exists() or process.poll() is not None
            )
        )
        return psutil.Process(process.pid).children()

    with launch_torchrun("dynsc_console", "train", *recipe, "--out", interrupted.root) as process:
        ranks = wait_for_checkpoint(2)
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) != 0
        assert not psutil.wait_procs(ranks, TIMEOUT_SECONDS)[1]

    with RedisServer() as redis:
        joined = "--redis", redis.url
        with launch_module(
            "dynsc_console", "worker", interrupted.root, *joined, "--server", server
        ) as worker:
            job = tmp_path / "slurm", *recipe, "--out", interrupted.root, *joined, "--device=cpu"
            with run_batch_script(*job) as process:
                wait_for_checkpoint(4)
                process.send_signal(signal.SIGUSR1)
                assert process.wait(TIMEOUT_SECONDS) != 0
            assert (tmp_path / "slurm" / "calls").read_text() == "requeue 7\n"
            with launch_torchrun("dynsc_trainer", *recipe, "--out", interrupted.root, *joined) as process:
                ranks = wait_for_checkpoint(6)
                ranks[1].kill()
                assert process.wait(TIMEOUT_SECONDS) != 0
            assert not interrupted.summary.exists()
            with run_batch_script(*job) as process:
                assert (process.wait(TIMEOUT_SECONDS), worker.wait(TIMEOUT_SECONDS)) == (0, 0)

    assert read_log_rows(interrupted) == read_log_rows(complete)
    ends = (load_latest_checkpoint(run.checkpoints).tensors for run in (interrupted, complete))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_batch_script_requires_an_output_directory(tmp_path, capfd):
    with run_batch_script(tmp_path, "demo") as job:
        assert job.wait(TIMEOUT_SECONDS) == 2
    assert "give --out DIR" in capfd.readouterr().err


def test_each_rank_gets_its_own_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [select_rank_device("auto", rank, 8) for rank in range(8)] == [f"cuda:{rank}" for rank in range(8)]
    assert [select_rank_device("cuda:4, cuda:6", rank, 2) for rank in (0, 1)] == ["cuda:4", "cuda:6"]
    for names in ("cuda", "cuda:0,cuda:0", "cuda:0,cuda:1,cuda:2"):
        with pytest.raises(DynscError, match="one device for each of this machine's 2 ranks"):
            select_rank_device(names, 0, 2)
