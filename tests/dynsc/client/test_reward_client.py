import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import tenacity
import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from PIL import Image

from dynsc import DynscError, RewardClient, Scorer
from dynsc.client import retry
from dynsc.client.reward_client import ServerUnavailableError
from dynsc.video.arrays import VideoArgumentError
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import bind_socket, get_url, serve_in_background
from tests.support.drawing import create_steady_shapes, render_video

VIDEO = render_video(create_steady_shapes, seconds=1.25, size=(48, 48))


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", tenacity.wait_fixed(0.02))


@pytest.fixture
def unreachable():
    """A bound socket that is not yet listening, and its URL."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved, f"http://127.0.0.1:{reserved.getsockname()[1]}"


@contextmanager
def serve_on_socket(app, listener):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def create_mock_replica(score, rejections=()):
    """Return an app that responds with each of `rejections`, then `score`, and its calls."""
    app, calls = FastAPI(), []

    @app.post("/v1/score")
    def score_video(request: Request):
        calls.append((time.monotonic(), request.headers["host"]))
        return Response(b"", *rejections[len(calls) - 1]) if len(calls) <= len(rejections) else score

    return app, calls


def test_client_accepts_pipeline_outputs(server, shapes):
    floats = torch.from_numpy(VIDEO.frames / 255).permute(0, 3, 1, 2)
    images = [Image.fromarray(frame) for frame in VIDEO.frames]
    expected = [shapes.score(VIDEO)] * 2
    with RewardClient(server) as client:
        for videos in (torch.stack([floats] * 2), [images] * 2, iter([floats[None], floats.transpose(0, 1)])):
            assert client.score(videos, VIDEO.fps) == expected


@pytest.mark.parametrize(
    ("video", "fps"),
    [(VIDEO.frames, None), (VIDEO.frames, 0), (VIDEO.frames.astype(float), 16), (None, 16)],
    ids=["missing fps", "zero fps", "float range", "type"],
)
def test_client_raises_the_scorers_argument_errors(server, shapes, video, fps):
    with pytest.raises(VideoArgumentError) as expected:
        shapes.score(video, fps)
    with RewardClient(server) as client, pytest.raises(VideoArgumentError) as actual:
        client.score([video], fps)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("video", [VIDEO, VIDEO.frames, "clip.mp4", Path("clip.mp4")], ids=type)
def test_client_rejects_a_single_video(server, video):
    with RewardClient(server) as client, pytest.raises(VideoArgumentError, match="in a list"):
        client.score(video, 16)


def test_load_is_balanced_and_a_dead_replica_fails_no_score(shapes, unreachable):
    score = shapes.score(VIDEO)
    (first, first_calls), (second, second_calls) = create_mock_replica(score), create_mock_replica(score)
    with serve_in_background(first) as a, serve_in_background(second) as b:
        with RewardClient(f"{unreachable[1]}, {a},{b}/,", attempts=1) as client:
            assert [client.score([VIDEO]) for _ in range(8)] == [[score]] * 8
        assert len(first_calls) == len(second_calls) == 4
        with RewardClient([a, unreachable[1], b], attempts=1) as client:
            assert client.score([VIDEO] * 8) == [score] * 8


def test_each_address_of_a_name_is_a_replica(shapes, monkeypatch):
    score, getaddrinfo_original, replica_calls = shapes.score(VIDEO), socket.getaddrinfo, []
    with ExitStack() as stack:
        port = 0
        for address in ("127.0.0.1", "127.0.0.2"):
            listener = stack.enter_context(bind_socket(address, port, None))
            port, (app, calls) = listener.getsockname()[1], create_mock_replica(score)
            stack.enter_context(serve_on_socket(app, listener))
            replica_calls.append(calls)

        def resolve_to_both(host, *rest):
            hosts = ("127.0.0.1", "127.0.0.2") if host == "rewards.test" else (host,)
            return [row for each in hosts for row in getaddrinfo_original(each, *rest)]

        monkeypatch.setattr(socket, "getaddrinfo", resolve_to_both)
        monkeypatch.setenv("no_proxy", "rewards.test")
        with RewardClient(f"http://rewards.test:{port}") as client:
            assert [client.score([VIDEO]) for _ in range(4)] == [[score]] * 4
    assert [[host for _, host in calls] for calls in replica_calls] == [[f"rewards.test:{port}"] * 2] * 2


def test_replicas_with_different_presets_are_refused(server, shapes):
    other = Scorer(shapes.preset.model_copy(update={"mutation": 0.5}))
    with serve_in_background(create_app(other)) as url:
        with RewardClient([server, url]) as client, pytest.raises(DynscError, match=other.fingerprint):
            client.preset()
        with RewardClient([server, url]) as client, pytest.raises(DynscError, match="are not comparable"):
            client.score([VIDEO] * 2)


def test_retry_after_is_honored_and_a_busy_server_does_not_count_as_an_outage(shapes):
    app, calls = create_mock_replica(shapes.score(VIDEO), [(429, {"Retry-After": "1"}), (429, {})])
    with serve_in_background(app) as url, RewardClient(url, patience=0.5) as client:
        assert client.score([VIDEO])[0].status == "scored"
    assert calls[1][0] - calls[0][0] >= 1


def test_client_waits_out_an_outage_and_logs_it_once(shapes, unreachable, monkeypatch, caplog):
    listener, url = unreachable
    with ExitStack() as stack:

        def start_late(state):
            if state.attempt_number == 8:
                stack.enter_context(serve_on_socket(create_app(shapes), listener))
            return 0.02

        monkeypatch.setattr(retry, "BACKOFF", start_late)
        with RewardClient(url, patience=120) as client:
            assert client.score([VIDEO]) == [shapes.score(VIDEO)]
    assert caplog.messages == [f"Waiting up to 120 s for the reward server at {url}."]


def test_wait_until_ready_ends_on_a_response_a_stop_or_the_timeout(server, unreachable):
    with RewardClient(server, patience=3600) as client:
        client.wait_until_ready(lambda: pytest.fail("the server responded"))
    checks = []
    with RewardClient(unreachable[1], patience=3600) as client:
        client.wait_until_ready(lambda: checks.append(1) or len(checks) >= 3)
    assert len(checks) == 4
    with RewardClient(unreachable[1], patience=0.05) as client, pytest.raises(ServerUnavailableError):
        client.wait_until_ready()


def test_outage_raises_and_only_a_bad_video_has_the_status_failed(server, unreachable, tmp_path):
    (tmp_path / "junk.mp4").write_bytes(b"junk")
    with RewardClient(server, patience=0.1) as client:
        assert client.score([tmp_path / "junk.mp4"])[0].status == "failed"
    with serve_in_background(create_mock_replica(None, [(503, {})] * 999)[0]) as broken:
        for url in (unreachable[1], broken, f"{server}/elsewhere"):
            with RewardClient(url, patience=0.1) as client, pytest.raises(ServerUnavailableError, match=url):
                client.score([VIDEO] * 3)


def test_messages_contain_no_password(unreachable):
    with RewardClient(unreachable[1].replace("//", "//user:sesame@"), attempts=1) as client:
        [score] = client.score([VIDEO])
    assert unreachable[1] in score.error and "sesame" not in score.error + client.url
    with pytest.raises(DynscError, match="percent-encode") as error:
        RewardClient(unreachable[1].replace("//", "//user:sesame/x@"))
    assert "sesame" not in str(error.value)


def test_no_loopback_address_goes_through_a_proxy(shapes, unreachable, monkeypatch):
    monkeypatch.setenv("http_proxy", unreachable[1])
    monkeypatch.setenv("no_proxy", "")
    with (
        bind_socket("127.0.0.2", 0, None) as listener,
        serve_on_socket(create_app(shapes), listener),
        RewardClient(get_url(listener), attempts=1) as client,
    ):
        assert client.preset() == shapes.fingerprint
