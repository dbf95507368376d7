"""What `dynsc worker` does before it joins a run. The rest is in tests/service."""

import signal
import socket

import pytest
from typer.testing import CliRunner

from dynsc import DynscError
from dynsc_console import launcher as launcher
from dynsc_console.cli import app
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.redis import RedisServer
from tests.support.waiting import find_free_port


@pytest.fixture
def run_worker(tmp_path, monkeypatch):
    """Its Redis is up, and its reward server is not."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with RedisServer() as redis_server:
        environment = {
            "DYNSC_REDIS": redis_server.url,
            "DYNSC_SERVER": f"http://127.0.0.1:{find_free_port()}",
        }
        yield lambda *options, directory=tmp_path: CliRunner().invoke(
            app, ["worker", str(directory), "--device=cpu", *options], env=environment, catch_exceptions=False
        )


def test_finished_run_needs_no_service(run_worker, tmp_path):
    (tmp_path / "summary.json").touch()
    result = run_worker("--redis=none")
    assert (result.exit_code, result.output) == (0, f"The run in {tmp_path} has finished.\n")


def test_file_is_refused_as_run_directory(run_worker, tmp_path):
    (tmp_path / "recipe.yaml").touch()
    with pytest.raises(DynscError, match="is a file"):
        run_worker(directory=tmp_path / "recipe.yaml")


def test_wait_for_the_reward_server_is_bounded_and_writes_nothing(run_worker, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "SERVER_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(DynscError, match="no reward server responds"):
        run_worker()
    assert list(tmp_path.iterdir()) == []


def test_worker_prints_its_device(run_worker, server, monkeypatch):
    monkeypatch.setattr(launcher.TaskConsumer, "consume_tasks", lambda *_: None)
    assert "Sampling on cpu.\n" in run_worker(f"--server={server}").output


def test_wrong_token_is_found_before_any_task_is_taken(run_worker, shapes):
    with (
        serve_in_background(create_app(shapes, "token")) as url,
        pytest.raises(DynscError, match="DYNSC_TOKEN"),
    ):
        run_worker(f"--server={url}")


def test_metrics_port_in_use_is_reported(run_worker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(DynscError, match=f"can't serve metrics on 127.0.0.1 port {port}"):
            run_worker(f"--metrics-port={port}")
