"""The adapters for other RL loops, called as those loops call them."""

import asyncio
import base64
import sys
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch

from dynsc import DynscError
from dynsc.integrations.flow_factory import create_reward_model
from dynsc.integrations.flow_grpo import dynsc_score
from dynsc.integrations.unirl import create_backend
from dynsc.integrations.verl_omni import ScoringAbort, compute_score
from dynsc.video.encode import write_video
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.reward_server.test_protocols import FRAMES, TERMS, VIDEOS

BATCH = torch.from_numpy(np.stack([video.frames for video in VIDEOS])).permute(0, 1, 4, 2, 3)


@pytest.fixture(scope="module")
def expected(shapes):
    return [shapes.score(video, terms=TERMS) for video in VIDEOS]


@pytest.fixture
def protected_server(shapes, monkeypatch):
    monkeypatch.setenv("DYNSC_TOKEN", "sesame")
    with serve_in_background(create_app(shapes, "sesame")) as url:
        yield url


def test_reward_functions_accept_their_frameworks_tensors(server, expected, monkeypatch):
    rewards, details = dynsc_score(server, 8, TERMS)((BATCH / 255).requires_grad_(), ("a", "b"), [{}, {}])
    assert rewards == [score.reward for score in expected]
    assert details["motion"] == [score.rewards["motion"] for score in expected]
    assert dynsc_score(server, 8, TERMS)((BATCH / 255).bfloat16(), ("a", "b"), None)[0] == rewards
    assert dynsc_score(server, 8, TERMS)(BATCH.transpose(1, 2), ("a", "b"), None)[0] == rewards
    monkeypatch.setenv("DYNSC_SERVER", server)
    result = compute_score("set", BATCH[1], "a", {}, fps=8, terms=TERMS, reward_router_address=None)
    assert result == {"score": rewards[1]} | expected[1].rewards


@pytest.mark.parametrize(
    ("videos", "cause"),
    [
        (torch.full((1, 4, 3, 16, 16), -1.0), r"\[0, 1\]"),
        (torch.full((1, 4, 3, 16, 16), 255.0), r"\[0, 1\]"),
        (torch.full((1, 4, 3, 16, 16), torch.nan), "NaN"),
        (torch.zeros(1, 3, 16, 16), "shape"),
        (torch.zeros(1, 4, 5, 16, 16), "shape"),
        (torch.zeros(1, 4001, 3, 16, 16), "can't be scored"),
    ],
)
def test_reward_functions_raise_on_invalid_videos(server, videos, cause):
    with pytest.raises(DynscError, match=cause):
        dynsc_score(server, 16)(videos, ["a"], None)


def test_flow_grpo_keeps_empty_scenes_in_its_mean(server):
    videos = torch.stack([BATCH[0], torch.zeros_like(BATCH[0])])
    rewards, details = dynsc_score(server, 8)(videos, ["a", "b"], None)
    for values in (rewards, details["dynsc"]):
        logged = np.float32(values)
        assert (logged != -10).all() and -10.001 < logged[1] < -10 < logged[0]


@pytest.mark.parametrize("fps", [None, 0])
def test_adapters_require_a_frame_rate(fps):
    with pytest.raises(DynscError, match="fps"):
        dynsc_score(fps=fps)
    with pytest.raises(DynscError, match="fps"):
        create_reward_model(SimpleNamespace(fps=fps), None)


@pytest.mark.parametrize(
    ("video", "options", "cause"),
    [
        (BATCH[0], {}, "fps is required"),
        (BATCH[0], {"fps": "fast"}, "fast"),
        (BATCH[0], {"fps": 8, "terms": "beauty"}, "no term 'beauty'"),
        (BATCH[0, 0], {"fps": 8}, "shape"),
        (torch.zeros(2, 3, 4, 4), {"fps": 8}, "too small"),
    ],
)
def test_verl_omni_cannot_replace_an_error_with_zero(server, video, options, cause):
    async def run_optional_reward():
        try:
            return await asyncio.to_thread(partial(compute_score, "set", video, "a", url=server, **options))
        except Exception:
            return 0.0

    with pytest.raises(ScoringAbort, match=cause):
        asyncio.run(run_optional_reward())


def test_flow_factory_sends_the_token_and_the_rate_outside_its_url(protected_server, expected, monkeypatch):
    class MockRemoteModel:
        def __init__(self, config, accelerator):
            self.client = SimpleNamespace(url=config.server_url, _session=httpx.Client(timeout=60))

    module = SimpleNamespace(RemotePointwiseRewardModel=MockRemoteModel)
    monkeypatch.setitem(sys.modules, "flow_factory.rewards.my_reward_remote", module)
    model = create_reward_model(SimpleNamespace(server_url=protected_server, fps=8, terms=TERMS), None)
    with model.client._session as session:
        reply = session.post(f"{model.client.url}/compute", json={"prompt": ["a"], "video": FRAMES[1:]})
    assert reply.json() == {"rewards": [expected[1].reward]}
    assert model.required_fields == ("prompt", "video") and "sesame" not in str(reply.url)


def test_unirl_sends_the_token_in_a_header_and_splits_its_shard(
    protected_server, shapes, tmp_path, monkeypatch
):
    request_sizes, items, expected_results = [], [], []

    class MockRemoteBackend:
        def __init__(self, *, config, base_device):
            self._session = httpx.Client(base_url=config.base_url, timeout=60)

        def _post_score(self, payload):
            request_sizes.append(len(payload["requests"]))
            return self._session.post("/score", json=payload).raise_for_status().json()

    for frame_count in (4, 6, 8):
        write_video(
            path := tmp_path / f"{frame_count}.mp4", VIDEOS[0].frames[:frame_count], 8, lossless=False
        )
        turn = {"text": "a", "video_b64": base64.b64encode(path.read_bytes()).decode()}
        items.append({"history": [turn], "required_rewards": ["motion"]})
        expected_results.append({"motion": {"score": shapes.score(path, terms="motion").reward}})
    monkeypatch.setitem(
        sys.modules, "unirl.reward.remote", SimpleNamespace(RemoteRewardBackend=MockRemoteBackend)
    )
    config = SimpleNamespace(base_url=protected_server, batch_size=2, raise_on_failure=True)
    backend = create_backend(config, "cpu")
    with backend._session:
        assert backend._post_score({"requests": items}) == {"results": expected_results, "errors": [{}] * 3}
        assert request_sizes == [2, 1]
        with pytest.raises(DynscError, match="no video_b64"):
            backend._post_score({"requests": [items[0] | {"history": [{"text": "a"}]}]})
    with pytest.raises(DynscError, match="raise_on_failure"):
        create_backend(SimpleNamespace(raise_on_failure=False), "cpu")
