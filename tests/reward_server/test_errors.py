"""How each kind of scoring error reaches each protocol."""

import base64
import errno
import io
import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

from dynsc import RewardClient, Scorer
from dynsc.client.reward_client import ServerUnavailableError
from dynsc.errors import VideoTooLargeError
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from dynsc_reward_server.settings import ServerSettings
from tests.reward_server.test_http import encode_npy

FRAMES = np.zeros((2, 16, 16, 3), np.uint8)
CUDA_FAULT = "CUDA error: an illegal memory access was encountered"


@pytest.fixture
def post_to_each_protocol():
    """Returns the responses of /v1/score, /compute and /score from a server whose term raises `error`."""
    Image.fromarray(FRAMES[0]).save(png := io.BytesIO(), "PNG")
    Image.fromarray(FRAMES[0]).save(gif := io.BytesIO(), "GIF")
    frame, video = (base64.b64encode(file.getvalue()).decode() for file in (png, gif))
    item = {"history": [{"text": "", "video_b64": video}], "required_rewards": ["faulty"]}

    def post(error):
        def raise_error(frames, prompt):
            raise error

        app = create_app(Scorer("shapes", functions={"faulty": raise_error}), None, ServerSettings(fps=16))
        with serve_in_background(app) as url, httpx.Client(base_url=url, timeout=60) as http:
            return (
                http.post("/v1/score?fps=16&terms=faulty", content=encode_npy(FRAMES)),
                http.post("/compute?terms=faulty", json={"prompt": [""], "video": [[frame]]}),
                http.post("/score", json={"requests": [item]}),
            )

    return post


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (VideoTooLargeError("more than 300 detections in a frame"), 413),
        (MemoryError("Unable to allocate 290 GiB"), 413),
        (RuntimeError("The size of tensor a must match the size of tensor b"), 500),
        (RuntimeError("CUDA error: invalid configuration argument"), 500),
        (RecursionError("maximum recursion depth exceeded"), 500),
        (FileNotFoundError(errno.ENOENT, "No such file"), 500),
    ],
    ids=repr,
)
def test_permanent_error_is_a_failed_score(post_to_each_protocol, error, status):
    native, flow_factory, unirl = post_to_each_protocol(error)
    assert [each.status_code for each in (native, flow_factory, unirl)] == [status, 200, 200]
    assert native.json()["status"] == "failed" and str(error) in native.json()["error"]
    assert list(flow_factory.json()) == ["error"] and str(error) in flow_factory.json()["error"]
    assert unirl.json()["results"] == [{}] and str(error) in unirl.json()["errors"][0]["faulty"]


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), OSError(errno.ENOSPC, "No space left"), TimeoutError()],
    ids=repr,
)
def test_transient_error_asks_for_a_retry(post_to_each_protocol, error):
    for response in post_to_each_protocol(error):
        assert response.status_code == 503 and "Retry-After" in response.headers


def test_in_process_server_reports_a_cuda_fault_without_retries():
    def raise_fault(frames, prompt):
        raise torch.AcceleratorError(CUDA_FAULT)

    app = create_app(Scorer("shapes", functions={"faulty": raise_fault}))
    with serve_in_background(app) as url, RewardClient(url, patience=3600) as client:
        for terms in ("faulty", "dynsc"):
            with pytest.raises(ServerUnavailableError, match="illegal memory access"):
                client.score([FRAMES], 16, terms=terms)
        assert [httpx.get(url + path).status_code for path in ("/health", "/ready")] == [503, 503]


@pytest.mark.slow
def test_server_process_exits_after_a_cuda_fault(tmp_path):
    (tmp_path / "term.py").write_text(f"def score(frames, prompt): raise RuntimeError({CUDA_FAULT!r})")
    command = [sys.executable, "-m", "dynsc_console", "serve", "--preset=shapes", "--port=0", "--device=cpu"]
    command.append(f"--function=faulty={tmp_path}/term.py:score")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            announcement, _, url = server.stdout.readline().strip().partition(" at ")
            response = httpx.post(
                f"{url}/v1/score?fps=16&terms=faulty", content=encode_npy(FRAMES), timeout=60
            )
            _, stderr = server.communicate(timeout=120)
        finally:
            server.kill()
    assert announcement.endswith(" on cpu")
    assert response.status_code == 503 and "Retry-After" in response.headers
    assert server.returncode == 1 and CUDA_FAULT in stderr.splitlines()[-1]
