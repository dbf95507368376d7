"""Helpers of the server benchmarks."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np

from dynsc import Video

Measurements = dict[str, Any]


def create_videos(count: int) -> list[Video]:
    """Return videos of the demo's size, with three moving discs of which one may vanish."""
    random, (y, x) = np.random.default_rng(0), np.ogrid[:64, :64]
    videos = np.full((count, 21, 64, 64, 3), 20, np.uint8)
    for frames in videos:
        for row, last in zip((12, 32, 52), (21, 21, random.integers(8, 34)), strict=True):
            start, speed, color = (
                random.uniform(10, 24),
                random.uniform(0.5, 1.4),
                random.integers(90, 256, 3),
            )
            for index, frame in enumerate(frames[:last]):
                frame[np.hypot(x - start - speed * index, y - row) < 6] = color
    return [Video(frames, 8) for frames in videos]


@contextmanager
def run_server(*arguments: object) -> Iterator[tuple[str, int]]:
    """The URL and the process id of a dynsc command that serves."""
    command = [sys.executable, "-m", "dynsc_console", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1], server.pid
        finally:
            server.terminate()


def read_metric(http: httpx.Client, name: str) -> float:
    return float(re.search(rf"^{name} (\S+)", http.get("/metrics").text, re.MULTILINE)[1])


def report_and_exit(measurements: Measurements) -> None:
    """Print `measurements`, and exit with 1 if a target is missed."""
    print(json.dumps(measurements, indent=1))
    sys.exit(not measurements.get("met", True))
