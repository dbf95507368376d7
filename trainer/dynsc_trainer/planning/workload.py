"""The model calls that a stage makes, counted from its recipe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.config.nft import NftStage
from dynsc.config.recipe import AnyStage, Recipe
from dynsc.config.sft import BUILTIN_SHAPES, SftStage
from dynsc.config.stage import VideoSize, split_into_chunks


class ModelCalls(NamedTuple):
    """Counted per clip or chunk, so a call on a batch of n counts n times."""

    forward: int = 0
    backward: int = 0
    encode: int = 0
    decode: int = 0


@dataclass(frozen=True)
class Phase:
    """Work that is sharded over the GPUs, which then wait for each other."""

    part: str
    shape: ClipShape
    """Of each model call: a clip, or one chunk of it."""
    calls_per_clip: ModelCalls
    batch_sizes: Sequence[int]
    """The units that are assigned to the GPUs round-robin, in clips."""
    repeat_count: int = 1

    def count_clips(self, gpu_count: int = 1) -> int:
        """Return the clips of all repeats on the busiest of `gpu_count` GPUs."""
        busy_ranks = range(min(gpu_count, len(self.batch_sizes)))
        return self.repeat_count * max(sum(self.batch_sizes[rank::gpu_count]) for rank in busy_ranks)


def count_guidance_passes(sampler: SamplerConfig) -> int:
    return 2 if sampler.guidance > 1 else 1


def get_call_shape(video: VideoSize, stage: AnyStage, seconds: float) -> tuple[ClipShape, int]:
    """Return the shape that the model is called on for a clip of `seconds`, and the clip's chunk count."""
    chunk_seconds = stage.chunk_seconds if isinstance(stage, NftStage) else None
    return split_into_chunks(video.get_clip_shape(seconds), chunk_seconds)


def list_phases(recipe: Recipe, stage: AnyStage) -> list[Phase]:
    """Return the phases of `stage`, assuming that every gain is valid and that it does not stop early."""
    phases = list(
        _list_nft_phases(recipe, stage) if isinstance(stage, NftStage) else _list_sft_phases(recipe, stage)
    )
    for shorter in recipe.list_shorter_stages(stage):
        part, video_count = f"recheck at {shorter.clip_seconds:g} s", shorter.evaluation.report_videos
        phases.append(_create_sampling_phase(recipe.video, shorter, part, video_count, 1, is_exact=True))
    return phases


def _split_batches(clip_count: int, batch_size: int) -> list[int]:
    return [min(batch_size, clip_count - start) for start in range(0, clip_count, batch_size)]


def _create_sampling_phase(
    video: VideoSize, stage: NftStage, part: str, video_count: int, repeat_count: int, *, is_exact: bool
) -> Phase:
    """With `is_exact` it uses the evaluation sampler, and otherwise the rollouts' with guidance reuse."""
    sampler, interval = (
        (stage.evaluation.sampler, 1) if is_exact else (stage.sampler, stage.guidance_interval)
    )
    negative_count = math.ceil(sampler.steps / interval) if sampler.guidance > 1 else 0
    shape, chunk_count = get_call_shape(video, stage, stage.clip_seconds)
    calls = ModelCalls(forward=chunk_count * (sampler.steps + negative_count), decode=chunk_count)
    return Phase(part, shape, calls, _split_batches(video_count, stage.micro_batch), repeat_count)


def _list_nft_phases(recipe: Recipe, stage: NftStage) -> Iterator[Phase]:
    objective, evaluation, updates = stage.objective, stage.evaluation, recipe.get_update_count(stage)
    create_phase = partial(_create_sampling_phase, recipe.video, stage)
    yield create_phase("rollouts", stage.steering.baseline_videos, 1, is_exact=False)
    yield create_phase("rollouts", stage.groups * stage.group_size, updates, is_exact=False)

    # While the behavior policy equals the current one, as in the first update, it needs no forward.
    is_off_policy = stage.lag or (objective.old_decay_rate and objective.old_decay_max)
    off_policy_updates = updates - 1 if is_off_policy else 0
    pass_count = count_guidance_passes(stage.sampler)
    shape, chunk_count = get_call_shape(recipe.video, stage, stage.clip_seconds)
    group_count = stage.groups * min(objective.chunks, chunk_count)
    group_batches = _split_batches(stage.trained_group_size * objective.timesteps, stage.micro_batch)
    for policy_count, update_count in ((1, updates - off_policy_updates), (2, off_policy_updates)):
        calls = ModelCalls(pass_count * (policy_count + objective.needs_reference), pass_count)
        yield Phase("training", shape, calls, group_batches * group_count, update_count)

    # The reference policy is evaluated first, and so is an adapter that is inherited from an nft stage.
    baseline_count = 1 + isinstance(recipe.get_parent_stage(stage), NftStage)
    selection_count = baseline_count + math.ceil(updates / evaluation.every)
    is_selection_exact = not evaluation.select_with_rollout_sampler
    yield create_phase("evaluation", evaluation.select_videos, selection_count, is_exact=is_selection_exact)
    yield create_phase("evaluation", evaluation.report_videos, 2, is_exact=True)


def _list_sft_phases(recipe: Recipe, stage: SftStage) -> Iterator[Phase]:
    """The size of a footage dataset is unknown before its scan, so every visit is assumed to encode."""
    updates, encode = recipe.get_update_count(stage), ModelCalls(encode=1)
    is_encoded_once = stage.data == BUILTIN_SHAPES and not stage.fluxflow.is_enabled
    for index, seconds in enumerate(stage.lengths):
        shape = recipe.video.get_clip_shape(seconds)
        batch = [1] * stage.scale_clip_count(stage.batch_size, seconds)
        update_count = len(range(index, updates, len(stage.lengths)))
        if is_encoded_once:
            yield Phase("encoding", shape, encode, [stage.scale_clip_count(stage.clips, seconds)])
        else:
            yield Phase("encoding", shape, encode, batch, update_count)
        yield Phase("training", shape, ModelCalls(forward=1, backward=1), batch, update_count)
    shape = recipe.video.get_clip_shape(stage.clip_seconds)
    batch, validation_count = [1] * stage.validation_samples, 1 + math.ceil(updates / stage.checkpoint_every)
    yield Phase("encoding", shape, encode, batch)
    yield Phase("validation", shape, ModelCalls(forward=1), batch, validation_count)
