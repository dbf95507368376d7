"""Time to a valid gain, for `demo-long` and for DiffusionNFT's reference schedule at several learning rates.

    python -m benchmarks.schedules [key=value ...] [--seeds N ...] [--rates R ...]

The recipes alternate on one thread, with the same controller, EMA and held-out videos. Each run
outcomes at its first evaluation with a valid gain of 14%. Its time is all the CPU time of the trainer, the
worker and the reward server until then, less that of the held-out videos, which are the measurement.
"""

import argparse
import json
import math
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from dynsc import RewardClient, Scorer
from dynsc.config.recipe import Recipe
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.local import LocalExchange
from dynsc.exchange.messages import Result, RolloutTask, Task
from dynsc.metrics.gain import Comparison
from dynsc.prompts import read_prompts
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.recipes import load_recipe
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from dynsc_rollout_workers.worker import RolloutWorker
from dynsc_trainer.runner import run_stages

TARGET_GAIN = 0.14
EVALUATION_OVERRIDE = "stages.0.evaluation={every: 3, select_videos: 512}"
DYNSC_RECIPE = "demo-long"


@dataclass
class RunEnded(Exception):
    updates: int
    seconds: float
    gain: float | None
    """None for a run that missed the target."""


def measure_time_to_gain(
    recipe: Recipe, client: RewardClient, max_updates: int, base_results: dict[str, Result]
) -> RunEnded:
    """`base_results` caches the base model's held-out results across recipes."""
    held_out = {prompt.text for prompt in read_prompts(recipe.stages[0].prompts.select)}
    start_time = time.process_time()

    def handle_task(task: Task) -> Result:
        nonlocal start_time
        if not isinstance(task, RolloutTask) or task.samples[0].prompt not in held_out:
            return worker(task)
        pause_time, cache, key = (
            time.process_time(),
            {} if task.policy else base_results,
            task.model_dump_json(),
        )
        cache[key] = cache.get(key) or worker(task)
        start_time += time.process_time() - pause_time
        return cache[key]

    def check_progress(update: int, _: str) -> None:
        seconds = time.process_time() - start_time
        row = json.loads(run.metrics.read_text().splitlines()[-1]) if update else {}
        if "evaluation" in row:
            result = Comparison(**row["evaluation"])
            if result.gain and result.gain.mean >= TARGET_GAIN and not result.faults:
                raise RunEnded(update, seconds, result.gain.mean)
        if update >= max_updates:
            raise RunEnded(update, seconds, None)

    with tempfile.TemporaryDirectory() as directory:
        run = RunDirectory(Path(directory))
        generators = GeneratorCache(torch.device("cpu"), run)
        worker = RolloutWorker(generators, ArtifactStore(run.artifacts), client)
        try:
            summary = run_stages(
                recipe, run, generators, lambda: nullcontext(LocalExchange(handle_task)), check_progress
            )
        except RunEnded as outcome:
            return outcome
    return RunEnded(summary.updates, math.inf, None)  # it collapsed


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keys", nargs="*", metavar="key=value", help="Overrides for every recipe.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", type=float, nargs="+", default=[1.2e-3, 2.4e-3])
    parser.add_argument("--max-updates", type=int, default=30, help="The limit of each run.")
    options = parser.parse_intermixed_args(arguments)
    variants = {DYNSC_RECIPE: [DYNSC_RECIPE]} | {
        f"reference at {rate:g}": ["demo-reference", f"stages.0.optimizer.learning_rate={rate}"]
        for rate in options.rates
    }
    results: dict[str, list[RunEnded]] = {name: [] for name in variants}
    torch.set_num_threads(1)
    with serve_in_background(create_app(Scorer("shapes"))) as url, RewardClient(url) as client:
        for seed in options.seeds:
            base_results: dict[str, Result] = {}
            for name, (recipe, *keys) in variants.items():
                config = load_recipe(recipe, [f"seed={seed}", EVALUATION_OVERRIDE, *keys, *options.keys])
                results[name].append(
                    end := measure_time_to_gain(config, client, options.max_updates, base_results)
                )
                outcome = "missed the target" if end.gain is None else f"a valid {end.gain:.1%}"
                print(
                    f"seed {seed}, {name}: {outcome}, {end.updates} updates, {end.seconds:.1f} s", flush=True
                )
    means = {name: fmean(end.seconds for end in outcomes) for name, outcomes in results.items()}
    for name, outcomes in results.items():
        bound = "over " if any(end.gain is None for end in outcomes) else ""
        ratio = means[name] / means[DYNSC_RECIPE]
        print(f"{name}: {bound}{means[name]:.1f} s, {ratio:.2f} times that of {DYNSC_RECIPE}")


if __name__ == "__main__":
    main()
