"""How long a worker's device waits for a slow reward, with and without overlapped scoring.

python -m benchmarks.overlap redis://127.0.0.1:6379

The built-in generator samples, and a mock scorer sleeps. Idle time is the time not spent sampling.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from benchmarks.servers import Measurements, report_and_exit
from dynsc.config.model import ClipShape, ModelConfig, SamplerConfig
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.local import LocalExchange
from dynsc.exchange.messages import EncodePromptsTask, RolloutTask, SampleSpec
from dynsc.exchange.protocol import Exchange, TaskHandler
from dynsc.exchange.redis.exchange import RedisExchange
from dynsc.results import Score
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc_rollout_workers.consumer import TaskConsumer
from dynsc_rollout_workers.metrics import WorkerMetrics
from dynsc_rollout_workers.worker import RolloutWorker

MODEL = ModelConfig(path="builtin:shapes")
TASK_COUNT, MICRO_BATCH = 12, 8


class SlowScorer:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def score(self, videos: Sequence[Any], **_: Any) -> list[Score]:
        time.sleep(self._seconds)
        return [Score(video="mock", status="scored", reward=float(each.frames.mean())) for each in videos]


class TimedWorker(RolloutWorker):
    sampling_seconds = 0.0

    def _sample_rollouts(self, *arguments: Any) -> Any:
        start_time = time.perf_counter()
        outputs = super()._sample_rollouts(*arguments)
        self.sampling_seconds += time.perf_counter() - start_time
        return outputs


@contextmanager
def open_redis_exchange(url: str, run: RunDirectory, handler: TaskHandler) -> Iterator[Exchange]:
    consumer = TaskConsumer(url, run, WorkerMetrics())
    thread = threading.Thread(
        target=consumer.consume_tasks, args=(lambda: nullcontext(handler),), daemon=True
    )
    thread.start()
    with RedisExchange(url, run) as exchange:
        yield exchange
    run.summary.touch()
    thread.join()
    run.summary.unlink()


def measure_overlap(url: str, scoring_seconds: float, run: RunDirectory) -> Measurements:
    generators = GeneratorCache(torch.device("cpu"), run)
    worker = TimedWorker(generators, ArtifactStore(run.artifacts), SlowScorer(scoring_seconds))
    encode_task = EncodePromptsTask(model=MODEL, prompts=("a red circle and a blue square", ""))
    prompt, negative = worker(encode_task).conditioning
    tasks = [
        RolloutTask(
            model=MODEL,
            policy=None,
            samples=[SampleSpec(conditioning=[prompt], seed=first + index) for index in range(MICRO_BATCH)],
            negative=negative,
            shape=ClipShape(frames=21, height=64, width=64, fps=4),
            sampler=SamplerConfig(steps=5),
            keep_latents=True,
        )
        for first in range(0, TASK_COUNT * MICRO_BATCH, MICRO_BATCH)
    ]
    measurements, results = {}, []
    for mode, handler in (("sequential", worker), ("overlapped", worker.start_task)):
        exchanges = {
            "local": nullcontext(LocalExchange(handler)),
            "redis": open_redis_exchange(url, run, handler),
        }
        for name, context in exchanges.items():
            with context as exchange:
                exchange.submit(tasks[:1])[0].result()  # waits for the worker to join
                worker.sampling_seconds, start_time = 0.0, time.perf_counter()
                results.append([future.result() for future in exchange.submit(tasks)])
                idle_seconds = time.perf_counter() - start_time - worker.sampling_seconds
            measurements[f"{name}, {mode}"] = {
                "sampling_seconds": round(worker.sampling_seconds, 2),
                "idle_seconds": round(idle_seconds, 2),
            }
    is_identical = results.count(results[0]) == len(results)
    return measurements | {"identical_results": is_identical, "met": is_identical}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("redis")
    parser.add_argument("--scoring-seconds", type=float, default=0.3, help="per task")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        report_and_exit(
            measure_overlap(arguments.redis, arguments.scoring_seconds, RunDirectory(Path(directory)))
        )
