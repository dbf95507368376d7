"""SFT with FluxFlow against without, on the built-in generator: python -m benchmarks.fluxflow [OUT]

Both fine-tune the shipped weights for one epoch on the same clips, noise and updates, so each renders and
encodes every clip once. Their samples of held-out prompts are paired by prompt and seed.
"""

import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from dynsc import Score, Scorer
from dynsc.config.model import ModelConfig, SamplerConfig
from dynsc.generators.families.registry import load_generator
from dynsc.generators.sampling import sample_videos
from dynsc.metrics.gain import compare_scores
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.runs.recipes import load_recipe
from dynsc_trainer.builtin.subjects import format_caption, split_combinations
from dynsc_trainer.runner import run_stages

CPU = torch.device("cpu")
SEEDS = (0, 1, 2)
UPDATES, BATCH, VIDEOS = 120, 32, 384
ARMS = {"plain": 0, "fluxflow": 2}
"""Shuffled frames, of 21. The paper's best counts were about an eighth of the clip."""


def create_recipe(seed: int, count: int):
    stage = {
        "also_seconds": [],
        "clips": UPDATES * BATCH,
        "batch_size": BATCH,
        "optimizer": "{learning_rate: 1.0e-4, warmup: 10}",
        "validation_samples": 256,
        "compile": False,
        "fluxflow.count": count,
    }
    overrides = [f"seed={seed}", f"updates={UPDATES}", "model.path=builtin:shapes"]
    return load_recipe("shapes-sft", overrides + [f"stages.0.{key}={value}" for key, value in stage.items()])


def score_held_out_prompts(model: str, seed: int) -> list[Score]:
    """Of the demo's report prompts, in 8 steps without guidance."""
    generator, scorer = load_generator(ModelConfig(path=model), CPU), Scorer("shapes")
    shape = create_recipe(seed, 0).video.get_clip_shape(5)
    *texts, negative = generator.encode_prompts([*map(format_caption, split_combinations()["report"]), ""])
    scores, sampler = [], SamplerConfig(steps=8)
    for first in range(seed * VIDEOS, (seed + 1) * VIDEOS, BATCH):
        seeds = range(first, first + BATCH)
        conditioning = [texts[each % len(texts)] for each in seeds]
        _, clips = sample_videos(
            generator, generator.transformer, conditioning, negative, seeds, shape, sampler
        )
        scores += [scorer.score(clip, embeddings=True) for clip in clips]
    return scores


def print_comparison(label: str, base: list[Score], other: list[Score]) -> float:
    result = compare_scores(base, other)
    gain, faults = result.gain, "; ".join(result.faults) or "guards held"
    interval = f"{gain.low:+.1%} to {gain.high:+.1%}"
    print(f"{label}, {result.videos} pairs: gain {gain.mean:+.1%} ({interval}), {faults}")
    print(
        "   ",
        ", ".join(f"{name} {each.base:.4g} to {each.trained:.4g}" for name, each in result.means.items()),
    )
    return gain.mean


def print_interval_over_seeds(label: str, values: list[float]) -> None:
    low, high = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    print(f"{label}: {np.mean(values):+.1%} ({low:+.1%} to {high:+.1%}, Student's t over the seeds)")


def main(output_directory: Path) -> None:
    scores = {arm: [] for arm in ARMS}
    gains, losses = [], []
    for seed in SEEDS:
        loss = {}
        for arm, count in ARMS.items():
            run, start_time = RunDirectory(output_directory / f"{arm}-{seed}"), time.process_time()
            summary = run_stages(
                create_recipe(seed, count), run, GeneratorCache(CPU, run), nullcontext, lambda *_: None
            )
            loss[arm], cpu_seconds = summary.stages[0].validation_loss, time.process_time() - start_time
            print(f"seed {seed}, {arm}: validation loss {loss[arm]:.5f}, {cpu_seconds:.0f} s of CPU")
            scores[arm] += score_held_out_prompts(str(run.model), seed)
        gains.append(
            print_comparison(f"seed {seed}, plain to FluxFlow", *(each[-VIDEOS:] for each in scores.values()))
        )
        losses.append(loss["fluxflow"] / loss["plain"] - 1)
    print_comparison("all seeds, plain to FluxFlow", *scores.values())
    print_interval_over_seeds("gain", gains)
    print_interval_over_seeds("change in validation loss", losses)
    shipped = score_held_out_prompts("builtin:shapes", SEEDS[0])
    for arm in ARMS:
        print_comparison(f"seed {SEEDS[0]}, shipped weights to {arm}", shipped, scores[arm][:VIDEOS])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary_directory))
