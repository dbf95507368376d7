"""What the Redis exchange adds to a task, and Redis's memory over a long run.

python -m benchmarks.exchange redis://127.0.0.1:6379
"""

import statistics
import sys
import tempfile
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import redis

from dynsc.config.model import ModelConfig
from dynsc.exchange.messages import EncodePromptsTask, EncodeResult, Result, Task
from dynsc.exchange.redis.exchange import RedisExchange
from dynsc.runs.directory import RunDirectory
from dynsc_rollout_workers.consumer import TaskConsumer
from dynsc_rollout_workers.metrics import WorkerMetrics

WORKER_COUNT, BATCH_SIZE, BATCH_COUNT = 4, 100, 200
TASK = EncodePromptsTask(model=ModelConfig(path="none"), prompts=("x" * 1000,))


def handle_task(_: Task) -> Result:
    return EncodeResult(conditioning=("x" * 5000,))


def main(url: str, run: RunDirectory) -> None:
    consumers = [TaskConsumer(url, run, WorkerMetrics()) for _ in range(WORKER_COUNT)]
    open_handler = partial(nullcontext, handle_task)
    workers = [
        threading.Thread(target=each.consume_tasks, args=(open_handler,), daemon=True) for each in consumers
    ]
    for worker in workers:
        worker.start()
    with RedisExchange(url, run) as exchange, redis.Redis.from_url(url) as client:

        def time_tasks(count: int) -> float:
            start_time = time.perf_counter()
            for future in exchange.submit([TASK] * count):
                future.result()
            return time.perf_counter() - start_time

        print(f"round trip: {statistics.median(time_tasks(1) for _ in range(200)) * 1000:.1f} ms")
        total_seconds, cpu = 0.0, time.process_time()
        for batch in range(1, BATCH_COUNT + 1):
            total_seconds += time_tasks(BATCH_SIZE)
            if batch % (BATCH_COUNT // 4) == 0:
                print(f"Redis after {batch * BATCH_SIZE} tasks: {client.info('memory')['used_memory_human']}")
        tasks, cpu = BATCH_SIZE * BATCH_COUNT, time.process_time() - cpu
        print(f"{tasks / total_seconds:.0f} tasks/s; {cpu / tasks * 1000:.2f} ms of CPU each, both sides")
    run.summary.touch()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], RunDirectory(Path(directory)))
