"""The card that estimates when a run will end."""

import math
from dataclasses import dataclass

import numpy as np

from dynsc_console.dashboard.cards.status_card import StatusCard
from dynsc_console.dashboard.cards.timing import (
    RECENT_UPDATE_COUNT,
    estimate_update_seconds,
    get_elapsed_seconds,
)
from dynsc_console.dashboard.runs import RunSnapshot, StageSnapshot
from dynsc_console.formatting.text import format_count, format_duration


@dataclass(frozen=True)
class RemainingTime:
    stage_seconds: float
    run_seconds: float
    """Later stages of the current kind are scaled by their frame count. Those of another kind are omitted."""


def build_forecast_card(run: RunSnapshot) -> StatusCard:
    if run.state == "finished":
        updates, elapsed = format_count(run.completed_updates, "update"), get_elapsed_seconds(run)
        return StatusCard("plain", "It has ended", f"{updates} took {format_duration(elapsed)}.")
    remaining, has_later_stages = estimate_remaining_time(run), bool(_list_later_stages(run))
    detail = f"{format_count(run.planned_updates - run.completed_updates, 'update')} to go."
    if run.state != "running":
        headline = "Not while it is stalled" if run.state == "stalled" else "Not until it is resumed"
        if remaining:
            qualifier = "at least" if has_later_stages else "about"
            detail += f" That needs {qualifier} {format_duration(remaining.run_seconds)}."
        return StatusCard("warn" if run.state in ("interrupted", None) else "bad", headline, detail)
    if not remaining:
        return StatusCard("plain", "Too early to tell", f"{detail} The estimate needs the stage's first one.")
    run_time = format_duration(remaining.run_seconds)
    if has_later_stages:
        detail += f" This stage ends in about {format_duration(remaining.stage_seconds)}."
        return StatusCard(
            "plain", f"In {run_time} or more", f"{detail} Later ones are timed once they start."
        )
    if run.completed_updates == run.planned_updates:
        detail = "It is writing the report."
    headline = f"In about {run_time}" if remaining.run_seconds >= 10 else "Any moment now"
    return StatusCard("plain", headline, detail)


def estimate_end_time(run: RunSnapshot) -> float | None:
    """Return the Unix time at which the run ended, or is expected to end."""
    if run.is_finished:
        return run.read_time - run.heartbeat_age_seconds
    remaining = estimate_remaining_time(run) if run.state == "running" else None
    return run.read_time + remaining.run_seconds if remaining else None


def estimate_remaining_time(run: RunSnapshot) -> RemainingTime | None:
    """Return None until the current stage has timed an update."""
    current = run.current_stage
    if not (update_seconds := estimate_update_seconds(current)):
        return None

    def estimate_stage_seconds(stage: StageSnapshot) -> float:
        update_count = stage.planned_updates - stage.completed_updates
        training = update_count * update_seconds * _get_batch_size(stage) / _get_batch_size(current)
        video_count = _count_evaluation_videos(stage) + _count_retention_videos(run, stage)
        length_ratio = stage.config.clip_seconds / current.config.clip_seconds
        return length_ratio * (training + video_count * _estimate_video_seconds(current))

    stage_seconds = estimate_stage_seconds(current)
    step_seconds = stage_seconds if current.completed_updates == current.planned_updates else update_seconds
    stage_seconds -= min(run.read_time - run.log_mtime, step_seconds)
    later_stages = [stage for stage in _list_later_stages(run) if stage.config.kind == current.config.kind]
    return RemainingTime(stage_seconds, stage_seconds + sum(map(estimate_stage_seconds, later_stages)))


def _list_later_stages(run: RunSnapshot) -> list[StageSnapshot]:
    return [stage for stage in run.stages if not stage.result and stage is not run.current_stage]


def _get_batch_size(stage: StageSnapshot) -> int:
    config = stage.config
    return config.groups * config.group_size if config.kind == "nft" else config.batch_size


def _estimate_video_seconds(stage: StageSnapshot) -> float:
    """Return the time to sample and score one evaluation video, or 0 if the log has no timing."""
    config, rows, latest = stage.config, stage.log.rows, stage.log.latest
    if config.kind != "nft":
        return 0.0
    if latest:
        seconds = rows["evaluation"][rows["update"] == latest.update][-1] / config.evaluation.select_videos
    else:
        step_ratio = config.evaluation.sampler.steps / config.sampler.steps
        seconds = step_ratio * rows["rollouts"][-RECENT_UPDATE_COUNT:].mean() / _get_batch_size(stage)
    return float(np.nan_to_num(seconds))


def _count_evaluation_videos(stage: StageSnapshot) -> int:
    """Count the videos still to be sampled for the baselines, the evaluations and the report."""
    config, planned, completed = stage.config, stage.planned_updates, stage.completed_updates
    if config.kind != "nft":
        return 0
    evaluation = config.evaluation
    video_count = 2 * evaluation.report_videos
    if completed < planned:
        evaluation_count = math.ceil(planned / evaluation.every) - completed // evaluation.every
        video_count += evaluation_count * evaluation.select_videos
    if not completed:
        video_count += evaluation.select_videos + config.steering.baseline_videos
    return video_count


def _count_retention_videos(run: RunSnapshot, stage: StageSnapshot) -> float:
    """Count the videos of the retention evaluations, weighted by their length relative to the stage's."""
    return sum(
        shorter.evaluation.report_videos * shorter.clip_seconds / stage.config.clip_seconds
        for shorter in run.recipe.list_shorter_stages(stage.config)
    )
