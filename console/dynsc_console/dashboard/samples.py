"""The video pairs of a run: base and trained from each report, and best and worst from training rollouts.

The `list_*_pairs` functions return the JSON values that `static/videos.js` displays.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dynsc.errors import DynscError, get_first_line
from dynsc.results import Score
from dynsc.runs.rollout_previews import (
    DOCUMENT_NAME,
    PreviewSide,
    RolloutPreview,
    get_preview_video,
    list_rollout_previews,
)
from dynsc.utils.terminal import escape_control_characters
from dynsc_console.dashboard.run_index import NotFoundError
from dynsc_console.dashboard.runs import RunSnapshot, StageSnapshot, require_inside_run
from dynsc_console.formatting.text import describe_problem, format_track_name

ReportSide = Literal["base", "best"]
SortOrder = Literal["stored", "better", "worse"]
REPORT_SIDES: tuple[ReportSide, ...] = ("base", "best")
PREVIEW_SIDES: tuple[PreviewSide, ...] = ("best", "worst")


class StoredVideo(NamedTuple):
    path: Path
    score: Score


@dataclass(frozen=True)
class ReportPair:
    index: int
    file_name: str
    prompt: str
    scores: dict[ReportSide, Score]

    @property
    def reward_change(self) -> float:
        base, best = (self.scores[side].reward for side in REPORT_SIDES)
        return 0 if base is None or best is None else best - base


def list_stages_with_samples(run: RunSnapshot) -> list[StageSnapshot]:
    return [stage for stage in run.stages if stage.result and stage.directory.sample_scores.exists()]


def get_report_version(run: RunSnapshot) -> str:
    """Return a string that changes when a report is written or replaced. It is empty if there is none."""
    return _join_mtimes(stage.directory.sample_scores for stage in list_stages_with_samples(run))


def get_rollout_version(run: RunSnapshot) -> str:
    """Return a string that changes when a rollout preview is added or deleted."""
    return _join_mtimes(stage.directory.previews for stage in run.stages)


def list_report_pairs(run: RunSnapshot, stage_name: str, order: SortOrder) -> list[dict[str, Any]]:
    """The orders `better` and `worse` sort by the change in reward."""
    stage = _find_stage(list_stages_with_samples(run), stage_name)
    sign = {"stored": 0, "better": -1, "worse": 1}[order]
    validity = "" if stage.result and stage.result.valid else " (not valid)"
    titles = {"base": "Base", "best": f"Trained, update {stage.reported_update:,}{validity}"}
    version = _join_mtimes([stage.directory.sample_scores])
    return [
        {
            "key": f"{stage.name} {version} {order} {pair.index}",
            "prompt": escape_control_characters(pair.prompt),
            "summary": "events: " + " → ".join(map(_format_event_count, pair.scores.values())),
            "videos": [
                _serialize_video(titles[side], score, stage=stage.name, index=pair.index, side=side)
                for side, score in pair.scores.items()
            ],
        }
        for pair in sorted(_read_report_pairs(run, stage), key=lambda pair: sign * pair.reward_change)
    ]


def get_report_video(run: RunSnapshot, stage_name: str, index: int, side: ReportSide) -> StoredVideo:
    stage = _find_stage(list_stages_with_samples(run), stage_name)
    pairs = _read_report_pairs(run, stage)
    if not 0 <= index < len(pairs):
        raise NotFoundError(f"there is no pair with index {index}; the report has {len(pairs)}")
    directory = stage.directory.base_samples if side == "base" else stage.directory.best_samples
    return StoredVideo(_require_file(run, directory / pairs[index].file_name), pairs[index].scores[side])


def list_rollout_pairs(run: RunSnapshot) -> list[dict[str, Any]]:
    """Return the previews of all stages, newest first."""
    pairs = []
    for stage in run.stages:
        for path in stage.directory.previews.glob(f"*/{DOCUMENT_NAME}"):
            require_inside_run(run.directory, path)
        pairs += [_serialize_preview(stage, preview) for preview in list_rollout_previews(stage.directory)]
    return pairs[::-1]


def get_rollout_video(run: RunSnapshot, stage_name: str, update: int, side: PreviewSide) -> StoredVideo:
    """`update` is counted from the stage's start."""
    path = get_preview_video(_find_stage(run.stages, stage_name).directory, update, side)
    preview = RolloutPreview.read(_require_file(run, path.with_name(DOCUMENT_NAME)))
    return StoredVideo(_require_file(run, path), getattr(preview, side))


def _find_stage(stages: list[StageSnapshot], name: str) -> StageSnapshot:
    for stage in stages:
        if stage.name == name:
            return stage
    raise NotFoundError(f"the run has no videos of a stage named '{name}'")


def _require_file(run: RunSnapshot, path: Path) -> Path:
    if not require_inside_run(run.directory, path).is_file():
        raise NotFoundError(f"{path} is missing")
    return path


def _join_mtimes(paths: Iterable[Path]) -> str:
    mtimes = []
    for path in paths:
        with suppress(FileNotFoundError):
            mtimes.append(str(path.stat().st_mtime_ns))
    return " ".join(mtimes)


def _read_report_pairs(run: RunSnapshot, stage: StageSnapshot) -> list[ReportPair]:
    path = require_inside_run(run.directory, stage.directory.sample_scores)
    return _parse_sample_scores(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=8)
def _parse_sample_scores(path: Path, _mtime_ns: int) -> list[ReportPair]:
    def parse_row(index: int, row: dict[str, Any]) -> ReportPair:
        scores = {side: Score(video=row["video"], **row[side]) for side in REPORT_SIDES}
        return ReportPair(index, row["video"], row["prompt"], scores)

    try:
        with path.open("rb") as lines:
            return [parse_row(index, json.loads(line)) for index, line in enumerate(lines)]
    except (ValueError, KeyError, TypeError) as error:
        raise DynscError(f"{path} is damaged: {get_first_line(error)}") from error


def _serialize_preview(stage: StageSnapshot, preview: RolloutPreview) -> dict[str, Any]:
    update = f"update {stage.update_offset + preview.update:,}"
    version = _join_mtimes([get_preview_video(stage.directory, preview.update, "best")])
    query = {"stage": stage.name, "update": preview.update}
    return {
        "key": f"{stage.name} {version} {preview.update}",
        "prompt": escape_control_characters(preview.prompt),
        "summary": f"{update}; reward {_format_reward(preview.best)} and {_format_reward(preview.worst)}",
        "videos": [
            _serialize_video(f"{side.title()}, {update}", getattr(preview, side), side=side, **query)
            for side in PREVIEW_SIDES
        ],
    }


def _serialize_video(title: str, score: Score, **query: object) -> dict[str, Any]:
    """`query` holds the parameters with which the page requests the video."""
    track_names = {track.id: format_track_name(track) for track in score.tracks}
    events = [
        {
            "seconds": event.seconds,
            "text": f"{event.seconds:.1f} s: {track_names.get(event.track, '')}, {event.kind}",
        }
        for event in score.events
    ]
    outcome = f"Reward {_format_reward(score)}"
    if score.status == "scored" and not events:
        outcome += ", no events"
    return {
        "title": title,
        "outcome": outcome,
        "problem": describe_problem(score),
        "events": events,
        "query": query,
    }


def _format_reward(score: Score) -> str:
    return "n/a" if score.reward is None else f"{score.reward:.2f}"


def _format_event_count(score: Score) -> str:
    return str(len(score.events)) if score.status == "scored" else score.status.replace("_", " ")
