"""Wan-2.1-1.3B with random weights on a GPU, in dynsc and in plain diffusers with peft.

    python -m benchmarks.wan_gpu [RECIPE] [key=value ...] [--preset P] [--clip VIDEO]

It times each part of an update for one video, under the recipe's first nft stage and under DiffusionNFT's
reference schedule. A whole update is not run: its time is the sum of its parts, one after another on one
device, so it excludes the transport of videos and any overlap. Both implementations score with dynsc.

Random weights fix the generator's cost, but not the scorer's, which grows with the subjects that it finds.
For that, give a real preset and a clip such as the trained model would make.
"""

import argparse
import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

from benchmarks.random_models import create_full_size_detr, create_full_size_wan
from benchmarks.wan_implementations import DiffusersImplementation, DynscImplementation, Implementation
from dynsc import Scorer
from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.config.nft import NftStage, ObjectiveConfig, PromptFiles
from dynsc.generators.protocol import Generator
from dynsc.perception.presets import find_preset
from dynsc.runs.recipes import load_recipe
from dynsc.video.clip import Video
from dynsc.video.sources import open_video

SHAPE = ClipShape(frames=81, height=480, width=832, fps=16)
STAGE = NftStage(kind="nft", prompts=PromptFiles(train="", select="", report=""))
REPEATS = 3

Cost = tuple[float, float]
"""Seconds, and the peak GiB of all tensors on a CUDA device, which is NaN on any other."""
Costs = dict[str, Cost]


def measure_cost(part: Callable[[], object], device: torch.device, repeats: int) -> Cost:
    """Return the median time and the peak memory, after one warm-up call."""
    cuda = device.type == "cuda"

    def time_call() -> float:
        start_time = time.perf_counter()
        part()
        if cuda:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start_time

    time_call()
    if cuda:
        torch.cuda.reset_peak_memory_stats(device)
    median_seconds = median(time_call() for _ in range(repeats))
    return median_seconds, torch.cuda.max_memory_allocated(device) / 2**30 if cuda else math.nan


def measure_parts(
    wan: Generator,
    stage: NftStage = STAGE,
    shape: ClipShape = SHAPE,
    implementation: type[Implementation] = DynscImplementation,
    repeats: int = 1,
) -> Costs:
    """An implementation loads its own copy of the weights, so a `wan` that was never used takes no memory."""
    gc.collect()
    instance = implementation(wan.spec, wan.device, stage, shape)
    latents = instance.sample_step()
    parts: dict[str, Callable[[], object]] = {
        "decode": lambda: instance.decode_latents(
            latents
        ),  # first, so that every peak includes the VAE's weights
        "sampling step": instance.sample_step,
        "trained timestep": lambda: instance.train_timestep(latents),
    }
    return {name: measure_cost(part, wan.device, repeats) for name, part in parts.items()}


def create_schedules(stage: NftStage) -> dict[str, NftStage]:
    """Guidance doubles the model calls, so a guided recipe also gets a reference that is guided alike."""

    def create_reference(guidance: float) -> NftStage:
        objective = ObjectiveConfig(
            mix=1, timesteps=9, reference_weight=1e-4, old_decay_max=0.5, drift_limit=None
        )
        sampler = SamplerConfig(steps=10, guidance=guidance)
        return stage.model_copy(update={"sampler": sampler, "objective": objective, "lag": 0})

    guided = (
        {"guided reference": create_reference(stage.sampler.guidance)} if stage.sampler.guidance > 1 else {}
    )
    return {"recipe": stage, "reference": create_reference(1), **guided}


def estimate_update_cost(costs: Costs, stage: NftStage) -> Cost:
    trained = stage.objective.timesteps * stage.trained_group_size / stage.group_size
    calls = {"sampling step": stage.sampler.steps, "trained timestep": trained}
    video = sum(seconds * calls.get(name, 1) for name, (seconds, _) in costs.items())
    return stage.groups * stage.group_size * video, max(peak for _, peak in costs.values())


def _measure_scoring(
    scorer: Scorer, video: Video | str, device: torch.device, repeats: int
) -> tuple[Cost, int]:
    """Return the cost of scoring, and the number of tracks."""
    frames, scores = list(open_video(video)), []
    cost = measure_cost(
        lambda: scores.append(scorer.score_frames(frames, "", embeddings=True).score), device, repeats
    )
    return cost, len(scores[0].tracks)


def format_report(
    wan: Generator, stage: NftStage, shape: ClipShape, scoring: Cost, repeats: int
) -> Iterator[str]:
    updates = {}
    for name, schedule in create_schedules(stage).items():
        dynsc_costs, diffusers_costs = (
            measure_parts(wan, schedule, shape, implementation, repeats) | {"scoring": scoring}
            for implementation in (DynscImplementation, DiffusersImplementation)
        )
        updates[name] = (
            estimate_update_cost(dynsc_costs, schedule),
            estimate_update_cost(diffusers_costs, schedule),
        )
        rows = {part: (dynsc_costs[part], diffusers_costs[part]) for part in dynsc_costs} | {
            "whole update, derived": updates[name]
        }
        yield (
            f"\n{name}: {schedule.groups} x {schedule.group_size} videos, {schedule.sampler.steps} steps "
            f"at guidance {schedule.sampler.guidance:g}, {schedule.objective.timesteps} trained timesteps "
            f"on {schedule.trained_group_size} of each group"
        )
        yield f"{'':22}{'dynsc s':>10}{'peak GiB':>10}{'plain s':>10}{'peak GiB':>10}{'plain/dynsc':>13}"
        for part, (dynsc_cost, diffusers_cost) in rows.items():
            figures = "".join(
                f"{seconds:10.2f}{peak:10.1f}" for seconds, peak in (dynsc_cost, diffusers_cost)
            )
            yield f"{part:22}{figures}{diffusers_cost[0] / dynsc_cost[0]:13.2f}"
    (recipe, _), _ = updates.pop("recipe")
    yield "\nAn update's time, over that of the recipe in dynsc:"
    for name, ((dynsc_seconds, _), (diffusers_seconds, _)) in updates.items():
        yield f"{name}: {dynsc_seconds / recipe:.2f} in dynsc, {diffusers_seconds / recipe:.2f} plain"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="wan-1.3b-5s", help="Its model is not read.")
    parser.add_argument("keys", nargs="*", metavar="key=value")
    parser.add_argument("--preset", help="By default `detr`, with random weights.")
    parser.add_argument("--clip", help="A video to score, in place of the random model's.")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--repeats", type=int, default=REPEATS)
    options = parser.parse_intermixed_args(arguments)
    device, recipe = options.device, load_recipe(options.recipe, options.keys)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    stage = next(stage for stage in recipe.stages if isinstance(stage, NftStage))
    shape = recipe.video.get_clip_shape(stage.clip_seconds)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{shape.width}x{shape.height}x{shape.frames} on {hardware}, with torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        wan = create_full_size_wan(Path(temporary_directory, "wan"), device)
        video = options.clip or DynscImplementation(wan.spec, device, stage, shape).generate_video()
        preset = (
            find_preset(options.preset)
            if options.preset
            else create_full_size_detr(Path(temporary_directory))
        )
        gc.collect()
        scoring, track_count = _measure_scoring(Scorer(preset, str(device)), video, device, options.repeats)
        print(f"Scored with {options.preset or 'a random detr'}; subjects tracked: {track_count}")
        if preset.event_model:
            reduced_preset = preset.model_copy(update={"event_model": None, "patch_count": 0})
            (seconds, _), _ = _measure_scoring(
                Scorer(reduced_preset, str(device)), video, device, options.repeats
            )
            print(f"Scoring takes {scoring[0]:.2f} s with the event model, and {seconds:.2f} s without it")
        for line in format_report(wan, stage, shape, scoring, options.repeats):
            print(line, flush=True)


if __name__ == "__main__":
    main()
