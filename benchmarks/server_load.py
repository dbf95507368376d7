"""The reward server under load.

    python -m benchmarks.server_load load     32 clients and 2,000 requests, with the shapes preset
    python -m benchmarks.server_load large    /health while JSON bodies of 630 MB are read

The exit status is 1 if a target is missed.
"""

import argparse
import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import Event, Process, SimpleQueue
from statistics import median
from typing import Any

import httpx
import numpy as np

from benchmarks.servers import Measurements, create_videos, read_metric, report_and_exit, run_server
from dynsc import RewardClient, Score, Scorer, Video

MAX_HEALTH_MS, MAX_GROWTH_MB = 200, 10


def generate_load(url: str, videos: Sequence[Video], clients: int, requests: int) -> list[Score]:
    """Request n is for video n modulo their number. Each client has its own connection, and never retries."""

    def run_workload(first: int) -> dict[int, Score]:
        with RewardClient(url, attempts=1) as client:
            indices = range(first, requests, clients)
            return {n: client.score([videos[n % len(videos)]], embeddings=True)[0] for n in indices}

    with ThreadPoolExecutor(clients) as pool:
        scores = {n: score for part in pool.map(run_workload, range(clients)) for n, score in part.items()}
    return [scores[n] for n in range(requests)]


def monitor_server(url: str, done: Any, results: Any) -> None:
    """In a process of its own, so that the clients' threads don't slow it."""
    gc.freeze()
    latencies, memory = [], []
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        while not done.wait(0.05):
            latencies.append(1000 * http.get("/health").raise_for_status().elapsed.total_seconds())
            if len(latencies) % 5 == 1:
                memory.append(read_metric(http, "process_resident_memory_bytes") / 1e6)
    results.put((latencies, memory))


def run_monitored(run_workload: Callable[[str], Any]) -> tuple[Any, float, list[float], list[float]]:
    """Run the workload on a new server. Return its result, seconds, /health latencies and memory."""
    done, results = Event(), SimpleQueue()
    with run_server("serve", "--preset", "shapes", "--fps", 16) as (url, _):
        httpx.get(f"{url}/health", trust_env=False, timeout=60)
        Process(target=monitor_server, args=(url, done, results), daemon=True).start()
        start = time.perf_counter()
        result, seconds = run_workload(url), time.perf_counter() - start
        done.set()
        return result, seconds, *results.get()


def measure_large_bodies() -> Measurements:
    """They hold no real video, so that only their reading is measured."""
    megabyte = b"A" * 10**6
    item = b'{"requests": [{"required_rewards": ["dynsc"], "history": [{"text": "", "video_b64": "'
    bodies = {
        "/compute": [b'{"prompt": [""], "video": [["', *[megabyte, b'", "'] * 630, b'"]]}'],
        "/score": [item, *[megabyte] * 630, b'"}]}]}'],
    }

    def post_body(path: str, url: str) -> None:
        httpx.post(url + path, content=bodies[path], trust_env=False, timeout=600).raise_for_status()

    measurements = {}
    for path in bodies:
        _, seconds, latencies, _ = run_monitored(partial(post_body, path))
        measurements[path] = {"seconds": round(seconds, 1), "longest_health_ms": round(max(latencies))}
    return measurements | {
        "met": all(each["longest_health_ms"] <= MAX_HEALTH_MS for each in measurements.values())
    }


def measure_under_load(clients: int, requests: int) -> Measurements:
    videos, scorer = create_videos(50), Scorer("shapes")
    expected = [scorer.score(video, embeddings=True) for video in videos]
    scores, seconds, latencies, memory = run_monitored(
        lambda url: generate_load(url, videos, clients, requests)
    )
    quarters = [round(float(part.max()), 1) for part in np.array_split(memory, 4)]
    different = sum(score != expected[n % len(expected)] for n, score in enumerate(scores))
    return {
        "requests_per_second": round(requests / seconds, 1),
        "different_scores": different,
        "peak_mb_by_quarter": quarters,
        "health_ms": {
            "median": median(latencies),
            "p99": np.quantile(latencies, 0.99),
            "max": max(latencies),
        },
        "met": not different
        and max(latencies) <= MAX_HEALTH_MS
        and max(quarters) - quarters[0] <= MAX_GROWTH_MB,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("load", "large"))
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    arguments = parser.parse_args()
    report_and_exit(
        measure_under_load(arguments.clients, arguments.requests)
        if arguments.part == "load"
        else measure_large_bodies()
    )
