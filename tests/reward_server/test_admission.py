import base64
import io
import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server_load import generate_load
from benchmarks.servers import create_videos
from dynsc import RewardClient, Scorer
from dynsc.client.reward_client import ServerUnavailableError
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from dynsc_reward_server.settings import ServerSettings
from tests.support.waiting import wait_until

FRAMES = np.zeros((2, 16, 16, 3), np.uint8)
np.save(_body := io.BytesIO(), FRAMES)
BODY, BLOCKING_PATH = _body.getvalue(), "/v1/score?fps=16&terms=blocking"


class BlockingTerm:
    """A reward term that blocks until `released` is set."""

    def __init__(self):
        self.released, self.calls = threading.Event(), 0

    def __call__(self, frames, prompt):
        self.calls += 1
        return float(self.released.wait(60))


def get_metrics(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def send_headers(url, size, path=BLOCKING_PATH):
    """Sends the headers of a request, and none of its body."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", path)
    connection.putheader("Content-Length", size)
    connection.endheaders()
    return closing(connection)


@pytest.fixture
def blocker():
    return BlockingTerm()


@pytest.fixture
def start_server(blocker):
    with ExitStack() as stack:
        scorer = Scorer("shapes", functions={"blocking": blocker})
        yield lambda **settings: stack.enter_context(
            serve_in_background(create_app(scorer, None, ServerSettings(**settings)))
        )
        blocker.released.set()


@pytest.mark.parametrize("bound", [{"queue": 2}, {"queue_bytes": 2 * len(BODY)}])
def test_full_queue_refuses_before_the_body_is_sent(blocker, start_server, bound):
    url = start_server(**bound)
    with ThreadPoolExecutor() as pool:
        pending = [pool.submit(httpx.post, url + BLOCKING_PATH, content=BODY, timeout=60) for _ in range(2)]
        wait_until(lambda: get_metrics(url)["dynsc_queue_bytes",] == 2 * len(BODY))
        with send_headers(url, len(BODY)) as connection:
            rejection = connection.getresponse()
        assert rejection.status == 429 and int(rejection.headers["Retry-After"]) >= 1
        assert [httpx.get(url + path).status_code for path in ("/health", "/ready")] == [200, 503]
        blocker.released.set()
        assert [each.result().json()["reward"] for each in pending] == [1, 1]
    after = get_metrics(url)
    assert after["dynsc_queue_requests",] == after["dynsc_queue_bytes",] == 0
    assert after["dynsc_requests_total", "429", "/v1/score"] == 1
    assert after["dynsc_videos_total", "scored"] == 2
    assert httpx.get(f"{url}/ready").status_code == 200


@pytest.mark.parametrize("path", ["/compute", "/score"])
def test_json_bodies_have_a_lower_size_limit(server, path):
    with send_headers(server, 640 * 2**20 + 1, path) as connection:
        assert connection.getresponse().status == 413


def test_stalled_upload_releases_its_slot(start_server):
    url = start_server(queue=1, idle_seconds=0.1)
    with send_headers(url, 10) as connection:
        assert connection.getresponse().status == 408
    assert httpx.get(f"{url}/ready").status_code == 200


def send_until_response(connection, chunk, interval_seconds):
    """Send `chunk` repeatedly, for at most 30 s, and return the response."""
    deadline = time.monotonic() + 30
    with suppress(ConnectionError):
        while not select.select([connection.sock], [], [], interval_seconds)[0]:
            assert time.monotonic() < deadline, "the server is still reading the upload"
            connection.send(chunk)
    return connection.getresponse()


@pytest.mark.parametrize("burst_size", [0, 2**22])
def test_upload_below_the_minimum_rate_is_dropped(start_server, burst_size):
    url = start_server(queue=1, idle_seconds=0.5)
    with send_headers(url, 2**28) as connection:
        connection.send(bytes(burst_size))
        response = send_until_response(connection, b"x", 0.05)
        assert response.status == 408 and b"16,384 bytes/s" in response.read()
    assert get_metrics(url)["dynsc_queue_bytes",] == 0
    assert httpx.get(f"{url}/ready").status_code == 200


@pytest.mark.slow
def test_upload_above_the_minimum_rate_may_outlast_the_timeout(blocker, start_server):
    blocker.released.set()
    with send_headers(start_server(idle_seconds=3, min_bytes_per_second=10), len(BODY)) as connection:
        for start in range(0, len(BODY), 40):
            time.sleep(0.1)
            connection.send(BODY[start : start + 40])
        assert connection.getresponse().status == 200


def test_declared_sizes_do_not_block_scoring(start_server):
    url = start_server(idle_seconds=60)
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(send_headers(url, ServerSettings().queue_bytes // 16)).send(b"x")
        wait_until(lambda: get_metrics(url)["dynsc_queue_requests",] == 16)
        assert httpx.post(f"{url}/v1/score?fps=16", content=BODY, timeout=60).status_code == 200


def test_received_bytes_never_exceed_the_queue_limit(start_server):
    url = start_server(queue_bytes=1000)
    with send_headers(url, 900) as first, send_headers(url, 900) as second:
        wait_until(lambda: get_metrics(url)["dynsc_queue_requests",] == 2)
        first.send(bytes(800))
        wait_until(lambda: get_metrics(url)["dynsc_queue_bytes",] == 800)
        second.send(bytes(800))
        assert second.getresponse().status == 429
        assert get_metrics(url)["dynsc_queue_bytes",] == 800


@pytest.mark.slow
def test_shutdown_does_not_wait_for_a_long_upload(blocker):
    scorer = Scorer("shapes", functions={"blocking": blocker})
    app = create_app(scorer, None, ServerSettings(idle_seconds=3, min_bytes_per_second=1))
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        with serve_in_background(app) as url:
            response = pool.submit(
                send_until_response, stack.enter_context(send_headers(url, 2**28)), b"x", 0.05
            )
            wait_until(lambda: response.done() or get_metrics(url)["dynsc_queue_bytes",])
        assert response.result().status == 408 and b"shutting down" in response.result().read()


def test_batch_of_a_disconnected_client_is_abandoned(blocker, start_server):
    url = start_server(terms="blocking", fps=16)
    Image.fromarray(FRAMES[0]).save(png := io.BytesIO(), "PNG")
    body = {"prompt": [""] * 20, "video": [[base64.b64encode(png.getvalue()).decode()]] * 20}
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/compute", json.dumps(body))
        wait_until(lambda: blocker.calls)
    get_metrics(url)
    blocker.released.set()
    wait_until(lambda: get_metrics(url)["dynsc_queue_requests",] == 0)
    assert blocker.calls <= 2


def test_waiting_video_whose_client_has_left_is_not_scored(blocker, start_server):
    url = start_server()
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(send_headers(url, len(BODY))).send(BODY)
        wait_until(lambda: blocker.calls and get_metrics(url)["dynsc_queue_requests",] == 5)
    get_metrics(url)
    blocker.released.set()
    wait_until(lambda: get_metrics(url)["dynsc_queue_requests",] == 0)
    assert blocker.calls <= 2


def test_shutdown_rejects_new_requests_and_finishes_admitted_ones(blocker):
    with ThreadPoolExecutor() as pool:
        with serve_in_background(create_app(Scorer("shapes", functions={"blocking": blocker}))) as url:
            pending = [
                pool.submit(httpx.post, url + BLOCKING_PATH, content=BODY, timeout=60) for _ in range(3)
            ]
            wait_until(lambda: get_metrics(url)["dynsc_queue_requests",] == 3)

            def is_refusing():
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", httpx.URL(url).port)):
                    return False
                blocker.released.set()
                return True

            watcher = pool.submit(wait_until, is_refusing)
        watcher.result()
        assert [each.result().json()["reward"] for each in pending] == [1, 1, 1]


def test_resource_error_is_not_a_failed_score():
    def raise_out_of_memory(frames, prompt):
        raise RuntimeError("CUDA out of memory")

    scorer = Scorer(
        "shapes", functions={"machine": raise_out_of_memory, "video": lambda frames, prompt: 1 / 0}
    )
    with serve_in_background(create_app(scorer)) as url, RewardClient(url, patience=0) as client:
        [score] = client.score([FRAMES], 16, terms="video")
        assert (score.status, score.reward) == ("failed", None) and "ZeroDivisionError" in score.error
        with pytest.raises(ServerUnavailableError, match="out of memory"):
            client.score([FRAMES], 16, terms="machine")


@pytest.mark.slow
def test_concurrent_scores_equal_sequential_scores(shapes):
    videos = create_videos(6)
    expected = [shapes.score(video, embeddings=True) for video in videos]
    assert len({score.reward for score in expected}) == 6
    with serve_in_background(create_app(shapes, None, ServerSettings(threads=3))) as url:
        assert generate_load(url, videos, clients=32, requests=96) == expected * 16
        before = get_metrics(url)
        httpx.post(f"{url}/made/up?terms=new")
        assert get_metrics(url).keys() == before.keys()
    assert before["dynsc_videos_total", "scored"] == 96
