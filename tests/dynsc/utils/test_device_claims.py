import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from typer.testing import CliRunner

from dynsc import DynscError
from dynsc.utils import devices
from dynsc.utils.devices import claim_device, claim_least_used
from dynsc_console import launcher
from dynsc_console.cli import app

GPUS = ["cuda:2", "cuda:3"]


@pytest.fixture(autouse=True)
def locks(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNSC_DEVICE_LOCKS", str(tmp_path / "locks"))


@pytest.fixture
def claim():
    with ExitStack() as stack:
        yield lambda role="worker": stack.enter_context(claim_least_used(GPUS, role))


def test_process_claims_the_gpu_with_the_fewest_of_its_role(claim):
    with claim_least_used(GPUS, "worker") as first:
        assert [first, claim(), claim(), claim(), claim()] == [*GPUS, *GPUS, "cuda:2"]
        assert claim("reward") == "cuda:2"
    assert [claim(), claim()] == GPUS


def test_concurrent_claims_are_balanced(claim):
    with ThreadPoolExecutor(12) as pool:
        assert Counter(pool.map(claim, ["worker"] * 12)) == {"cuda:2": 6, "cuda:3": 6}


@pytest.mark.slow
def test_killed_process_releases_its_gpu(claim):
    """A new interpreter, because a fork of this one could inherit a lock that another thread holds."""
    code = (
        f"from dynsc.utils.devices import claim_least_used\nwith claim_least_used({GPUS}, 'worker') as gpu:"
    )
    code += " print(gpu, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"cuda:2\n"
        assert claim() == "cuda:3"
        assert claim() == "cuda:2"
        holder.kill()
    assert claim() == "cuda:2"


@pytest.mark.parametrize(("names", "gpus"), [("auto", [0, 1, 2, 0]), ("CUDA:2, cuda:1,", [2, 1, 2, 1])])
def test_claimed_gpu_becomes_the_current_device(monkeypatch, names, gpus):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(devices, "resolve_device", torch.device)
    with ExitStack() as stack:
        claimed = [stack.enter_context(claim_device(names, "worker")) for _ in gpus]
    assert claimed == current == [torch.device("cuda", index) for index in gpus]


def test_cpu_needs_no_lock(tmp_path):
    with claim_device("cpu", "worker") as device:
        assert device.type == "cpu"
    assert not (tmp_path / "locks").exists()


@pytest.mark.parametrize(("names", "cause"), [(",", "no device is named"), ("cpu,3", "'3' is not a device")])
def test_invalid_device_list_is_rejected(names, cause):
    with pytest.raises(DynscError, match=cause), claim_device(names, "worker"):
        pass


def test_reward_servers_keep_their_claims_while_serving(monkeypatch, shapes):
    gpus = []

    def serve(*_):
        if len(gpus) < 3:
            CliRunner().invoke(app, ["serve", "--port=0", "--device=cuda:2,cuda:3"], catch_exceptions=False)

    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(devices, "resolve_device", torch.device)
    monkeypatch.setattr(launcher, "Scorer", lambda _, device, **__: gpus.append(device) or shapes)
    monkeypatch.setattr(launcher, "serve_app", serve)
    serve()
    assert gpus == [*GPUS, "cuda:2"]
