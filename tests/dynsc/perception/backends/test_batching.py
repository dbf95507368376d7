import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dynsc import RewardClient, Scorer
from dynsc.perception.backends import network
from dynsc.perception.backends.batching import BatchExecutor
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.drawing import create_vanishing_shapes, render_video
from tests.support.models import create_tiny_detr_preset


def test_shared_batches_keep_row_slots_and_isolate_errors():
    release, threads = threading.Event(), set()

    def model(batch):
        release.wait(60)
        threads.add(threading.get_ident())
        return [(1 / row, slot, len(batch)) for slot, row in enumerate(batch)]

    requests = [
        (range(10 * n, 11 * n + 1), np.full((16, 16 + n % 2, 3), n, np.uint8)) for n in (3, 1, 0, 9, 2, 5, 4)
    ]
    executor = BatchExecutor(model, batch_size=4)
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(executor, *request) for request in requests]
        while len(executor._requests) < len(requests):
            time.sleep(0.01)
        release.set()
    assert isinstance(futures.pop(2).exception(), ZeroDivisionError)
    del requests[2]
    assert executor.shared_batches and len(threads) == 1
    for (rows, frame), result in zip(requests, futures, strict=True):
        assert result.result() == executor(rows, frame)
        assert [each[0] for each in result.result()] == [1 / row for row in rows]


@pytest.mark.parametrize(("batch", "dtype"), [(0, torch.float32), (4, torch.float32), (4, torch.bfloat16)])
@pytest.mark.slow
def test_score_is_independent_of_concurrent_videos(tmp_path, monkeypatch, batch, dtype):
    monkeypatch.setattr(network, "select_dtype", lambda device: dtype)
    scorer = Scorer(create_tiny_detr_preset(tmp_path), "cpu", batch=batch)
    videos = [
        render_video(create_vanishing_shapes, seconds, size=(96, 80 if seconds == 2 else 64))
        for seconds in (1.25, 1.5, 1.75, 2)
    ]
    alone = [scorer.score(video, embeddings=True) for video in videos]
    assert all(score.tracks for score in alone)
    with serve_in_background(create_app(scorer)) as url, RewardClient(url, concurrency=8) as client:
        assert client.score(videos * 2, embeddings=True) == alone * 2
