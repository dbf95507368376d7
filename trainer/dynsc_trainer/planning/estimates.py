"""The plan of a recipe: each stage's FLOPs, time, memory and disk space on the given GPUs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from dynsc.config.recipe import Recipe, get_stage_name
from dynsc.errors import DynscError
from dynsc_trainer.planning.checks import inspect_recipe
from dynsc_trainer.planning.costs import FLOAT32_SLOWDOWN, Flops
from dynsc_trainer.planning.published import get_architecture
from dynsc_trainer.planning.resources import BYTES_PER_GPU_GB, FRAGMENTATION, RESERVED_GB, StageResources
from dynsc_trainer.planning.suggestions import suggest_overrides
from dynsc_trainer.planning.workload import ModelCalls, Phase, list_phases

H100_BYTES = 80 * BYTES_PER_GPU_GB
COMMON_GPU_SIZES_GB = (16, 24, 32, 48, 80, 141)
SCORING_CPU_SECONDS = {"detr": 31 / 5, "shapes": 0.044 / 5}
"""By preset, per second of video, measured on one CPU core: see docs/planning.md."""
ASSUMPTIONS = (
    "Times are for H100s, scaled by FLOPs from Wan 1.3B's measured speed in bfloat16. A float32 nft stage is "
    f"assumed to be {FLOAT32_SLOWDOWN} times slower. Small models run slower than their FLOPs suggest.",
    "They exclude scoring, loading, compilation, prompt encoding, data transfer and early stopping.",
    f"Memory is that of tensors on each GPU. To fit, a stage needs {FRAGMENTATION:.0%} more, and "
    f"{RESERVED_GB} GB for CUDA and the scorer. A text encoder that does not fit is offloaded, "
    "so it is not in the peak.",
    "dynsc train --dry-run measures time and memory on your own devices.",
)


class StagePlan(BaseModel):
    name: str
    kind: Literal["nft", "sft"]
    clip_seconds: float
    updates: int
    frames: int
    tokens: int
    forward_flops: float
    """These three are of one model call: a clip at the stage's longest length, or a chunk."""
    calls_by_part: dict[str, dict[str, int]]
    """The fields of `ModelCalls`."""
    flops: float
    flops_by_part: dict[str, float]
    seconds: float
    seconds_by_part: dict[str, float]
    """These two are GPU time, summed over the GPUs."""
    wall_seconds: float
    wall_seconds_by_part: dict[str, float]
    scored_videos: int
    scoring_cpu_seconds: float | None
    """None for a preset without a measured rate."""
    peak_bytes: int
    bytes_by_part: dict[str, int]
    """Each includes the weights, and all but the text encoder's include the optimizer's state."""
    offloads_activations: bool
    """Whether checkpointed activations are moved to host memory, which is not counted."""
    card_gb: int | None
    """The smallest common GPU size that fits."""
    fits: bool
    """Whether the stage fits the planned GPUs."""
    suggested_overrides: list[str]
    """If it does not, overrides with which it does. Empty if none was found."""
    disk_bytes_by_part: dict[str, int]


class Plan(BaseModel):
    format: int = 1
    model: str
    parameters: int
    gpu_count: int
    gpu_memory_gb: float
    seconds: float
    wall_seconds: float
    scoring_cpu_seconds: float | None
    disk_bytes: int
    """The peak size of the run directory."""
    fits: bool
    stages: list[StagePlan]
    missing: list[str]
    """The inputs that `dynsc train` will ask for."""
    assumptions: tuple[str, ...] = ASSUMPTIONS


def estimate_recipe(recipe: Recipe, gpu_bytes: float = H100_BYTES, gpu_count: int = 1) -> Plan:
    """Validate `recipe`, and plan it for `gpu_count` GPUs of `gpu_bytes`, which all sample and train."""
    if gpu_count < 1 or not 0 < gpu_bytes < math.inf:
        raise DynscError(
            "expected at least 1 GPU with a positive memory size, "
            f"got {gpu_count} with {gpu_bytes / BYTES_PER_GPU_GB:g} GB"
        )
    for stage in recipe.stages:
        if gpu_count % stage.context_parallel:
            raise DynscError(
                f"stage {get_stage_name(stage)} has context_parallel={stage.context_parallel}, "
                f"which must divide --gpus, {gpu_count}"
            )
    model = get_architecture(recipe.model)
    missing = inspect_recipe(recipe, model).missing
    stages = [
        _estimate_stage(StageResources(recipe, stage, model, gpu_bytes, gpu_count)) for stage in recipe.stages
    ]
    scoring_seconds = [stage.scoring_cpu_seconds for stage in stages]
    return Plan(
        model=recipe.model.path,
        parameters=round(model.parameters),
        gpu_count=gpu_count,
        gpu_memory_gb=gpu_bytes / BYTES_PER_GPU_GB,
        seconds=sum(stage.seconds for stage in stages),
        wall_seconds=sum(stage.wall_seconds for stage in stages),
        scoring_cpu_seconds=None if None in scoring_seconds else sum(filter(None, scoring_seconds)),
        disk_bytes=_compute_peak_disk_bytes(stages),
        fits=all(stage.fits for stage in stages),
        stages=stages,
        missing=missing,
    )


def _compute_peak_disk_bytes(stages: Sequence[StagePlan]) -> int:
    peak_bytes = retained_bytes = 0
    for stage in stages:
        total_bytes = retained_bytes + sum(stage.disk_bytes_by_part.values())
        peak_bytes = max(peak_bytes, total_bytes)
        retained_bytes = total_bytes - stage.disk_bytes_by_part["temporary"]
    return peak_bytes


def _compute_clip_flops(resources: StageResources, phase: Phase) -> Flops:
    costs, calls = resources.get_costs(phase.shape), phase.calls_per_clip
    transformer_flops = calls.forward * costs.forward + calls.backward * costs.backward
    return transformer_flops + calls.encode * costs.encode + calls.decode * costs.decode


def estimate_wall_seconds(resources: StageResources) -> dict[str, float]:
    """Return the time of each part of a stage on `resources.gpu_count` H100s."""
    is_float32 = resources.is_float32 and resources.stage.kind == "nft"  # sft computes under autocast
    seconds: dict[str, float] = defaultdict(float)
    gpu_count = resources.gpu_count
    for phase in list_phases(resources.recipe, resources.stage):
        seconds_per_clip = _compute_clip_flops(resources, phase).estimate_seconds(is_float32)
        # The GPUs of a context-parallel group share their clips, except in sampling. Each runs the whole VAE.
        group_size = 1 if phase.calls_per_clip.decode else min(resources.stage.context_parallel, gpu_count)
        speedup = group_size if phase.calls_per_clip.forward else 1
        seconds[phase.part] += phase.count_clips(gpu_count // group_size) * seconds_per_clip / speedup
    return dict(seconds)


def _estimate_stage(resources: StageResources) -> StagePlan:
    recipe, stage = resources.recipe, resources.stage
    calls: dict[str, dict[str, int]] = defaultdict(lambda: ModelCalls()._asdict())
    flops: dict[str, float] = defaultdict(float)
    seconds = estimate_wall_seconds(replace(resources, gpu_count=1))
    wall_seconds = estimate_wall_seconds(resources)
    scored_videos, scored_video_seconds = 0, 0.0
    for phase in list_phases(recipe, stage):
        clip_count = phase.count_clips()
        for name, call_count in phase.calls_per_clip._asdict().items():
            calls[phase.part][name] += clip_count * call_count
        flops[phase.part] += clip_count * _compute_clip_flops(resources, phase).total
        if chunk_count := phase.calls_per_clip.decode:
            scored_videos += clip_count
            scored_video_seconds += clip_count * chunk_count * (phase.shape.frames - 1) / phase.shape.fps
    scoring_rate = SCORING_CPU_SECONDS.get(str(recipe.preset)) if scored_video_seconds else 0.0

    memory = resources.estimate_memory()
    text_encoding_bytes = resources.weight_bytes + resources.text_encoder_bytes
    longest, fits = resources.get_clip_costs(max(stage.lengths)), resources.fits
    return StagePlan(
        name=get_stage_name(stage),
        kind=stage.kind,
        clip_seconds=stage.clip_seconds,
        updates=recipe.get_update_count(stage),
        frames=longest.shape.frames,
        tokens=longest.tokens,
        forward_flops=longest.forward.total,
        calls_by_part=calls,
        flops=sum(flops.values()),
        flops_by_part=flops,
        seconds=sum(seconds.values()),
        seconds_by_part=seconds,
        wall_seconds=sum(wall_seconds.values()),
        wall_seconds_by_part=wall_seconds,
        scored_videos=scored_videos,
        scoring_cpu_seconds=None if scoring_rate is None else scoring_rate * scored_video_seconds,
        peak_bytes=round(max(memory.values())),
        bytes_by_part=_round_values(memory | {"text encoder": text_encoding_bytes}),
        offloads_activations=resources.offloads_activations,
        card_gb=_find_smallest_gpu(resources),
        fits=fits,
        suggested_overrides=[] if fits else suggest_overrides(resources),
        disk_bytes_by_part=_round_values(resources.estimate_disk()),
    )


def _round_values(values: dict[str, float]) -> dict[str, int]:
    return {key: round(value) for key, value in values.items()}


def _find_smallest_gpu(resources: StageResources) -> int | None:
    for gpu_gb in COMMON_GPU_SIZES_GB:
        if replace(resources, gpu_bytes=gpu_gb * BYTES_PER_GPU_GB).fits:
            return gpu_gb
    return None
