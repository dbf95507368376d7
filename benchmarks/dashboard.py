"""The dashboard on a log of 100,000 rows, every tenth with an evaluation.

python -m benchmarks.dashboard
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from benchmarks.servers import run_server
from dynsc.runs.directory import RunDirectory
from dynsc.runs.metrics_log import append_log_row
from tests.support.run_directories import create_comparison, create_log_row, start_run, write_status

ROW_COUNT, REPEAT_COUNT = 100_000, 20


def write_run(directory: Path) -> RunDirectory:
    run = start_run(directory, f"updates={2 * ROW_COUNT}")
    with run.metrics.open("w") as file:
        for update in range(1, ROW_COUNT + 1):
            evaluation = None if update % 10 else create_comparison(update // 2000 / 100)
            file.write(
                json.dumps(create_log_row(update, -1 + update / (update + ROW_COUNT), evaluation)) + "\n"
            )
    write_status(run)
    return run


def measure_requests(run: RunDirectory, server: psutil.Process, client: httpx.Client) -> None:
    updates = iter(range(ROW_COUNT + 1, 2 * ROW_COUNT))

    def time_request(
        name: str, path: str, repeats: int = REPEAT_COUNT, prepare_request: Callable[[], None] = lambda: None
    ) -> None:
        latencies, cpu_seconds = [], sum(server.cpu_times()[:2])
        for _ in range(repeats):
            prepare_request()
            start_time = time.perf_counter()
            size = len(client.get(path).raise_for_status().content)
            latencies.append(time.perf_counter() - start_time)
        latency, cpu_seconds = (
            statistics.median(latencies),
            (sum(server.cpu_times()[:2]) - cpu_seconds) / repeats,
        )
        print(f"{name}: {latency * 1000:.0f} ms, {cpu_seconds * 1000:.0f} ms of CPU, {size / 1000:.0f} kB")

    client.get("/health")
    print(f"start: {sum(server.cpu_times()[:2]):.2f} s of CPU, {server.memory_info().rss / 1e6:.0f} MB")
    time_request(
        f"first page, of a {run.metrics.stat().st_size / 1e6:.0f} MB log", "/run?run=long", repeats=1
    )
    time_request(
        "page after a new row",
        "/run?run=long",
        prepare_request=lambda: append_log_row(run.metrics, create_log_row(next(updates))),
    )
    time_request("all charts", "/data/charts?run=long")
    time_request("charts of 200 updates", "/data/charts?run=long&first=50000&last=50200")
    print(f"memory: {server.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run = write_run(Path(directory, "long"))
        with (
            run_server("dashboard", directory) as (url, process),
            httpx.Client(base_url=url, trust_env=False, timeout=None) as http,
        ):
            measure_requests(run, psutil.Process(process), http)
