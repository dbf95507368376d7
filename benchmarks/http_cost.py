"""Scoring over HTTP against scoring in process.

    python -m benchmarks.http_cost          the CPU time of small clips, through a server in this process
    python -m benchmarks.http_cost VIDEO    the throughput of the detr preset

The exit status is 1 if the throughput misses its target.
"""

import argparse
import time
from collections.abc import Callable
from itertools import islice
from typing import Any

import httpx
import numpy as np

from benchmarks.servers import Measurements, create_videos, read_metric, report_and_exit, run_server
from dynsc import RewardClient, Scorer, Video
from dynsc.video.clip import limit_frame_rate
from dynsc.video.sources import open_video
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background

MIN_THROUGHPUT_RATIO = 0.9


def time_interleaved(clock: Callable[[], Any], rounds: int, **variants: Callable[[], object]) -> Measurements:
    """The median time of each, after a round to warm up. All must give the same result."""
    times: dict[str, list[Any]] = {name: [] for name in variants}
    for _ in range(rounds + 1):
        results = []
        for name, run in variants.items():
            start = clock()
            results.append(run())
            times[name].append(clock() - start)
        assert results.count(results[0]) == len(results), "the scores differ"
    return {name: np.median(each[1:], axis=0) for name, each in times.items()}


def measure_overhead(rounds: int) -> Measurements:
    videos, scorer = create_videos(16), Scorer("shapes")
    with serve_in_background(create_app(scorer, "token")) as url, RewardClient(url, "token") as client:
        seconds = time_interleaved(
            time.process_time,
            rounds,
            in_process=lambda: [scorer.score(video, embeddings=True) for video in videos],
            http=lambda: client.score(videos, embeddings=True),
        )
    return {f"{name}_cpu_ms_per_video": round(1000 * each / len(videos), 2) for name, each in seconds.items()}


def measure_throughput(path: str, rounds: int) -> Measurements:
    """On four clips of 1.5 s, sent raw as a rollout worker sends them."""
    frames = np.stack([frame.pixels for frame in islice(limit_frame_rate(open_video(path), 16), 96)])
    videos, scorer = [Video(part, 16) for part in np.array_split(frames, 4)], Scorer("detr")
    with (
        run_server("serve", "--preset", "detr") as (url, _),
        RewardClient(url) as client,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):

        def read_clocks() -> np.ndarray:
            """Wall time, and the CPU time of both processes."""
            cpu = time.process_time() + read_metric(http, "process_cpu_seconds_total")
            return np.array([time.perf_counter(), cpu])

        seconds = time_interleaved(
            read_clocks,
            rounds,
            in_process=lambda: list(map(scorer.score, videos)),
            http=lambda: client.score(videos),
        )
    by_wall, by_cpu = (seconds["in_process"] / seconds["http"]).tolist()
    return {
        "in_process_frames_per_second": round(len(frames) / seconds["in_process"][0], 1),
        "http_ratio": {"by_wall_time": round(by_wall, 3), "by_cpu_time": round(by_cpu, 3)},
        "met": by_wall >= MIN_THROUGHPUT_RATIO,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("video", nargs="?")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    report_and_exit(
        measure_throughput(arguments.video, arguments.rounds)
        if arguments.video
        else measure_overhead(arguments.rounds)
    )
