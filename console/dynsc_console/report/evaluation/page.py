"""The report's page. Its table and data come first, so it is usable before its videos are parsed."""

import base64
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynsc.api.arguments import ProgressFactory
from dynsc.api.evaluation import tables
from dynsc.api.evaluation.records import VideoRecord
from dynsc.api.evaluation.results import EvaluationResult, LengthSection, MeanEstimate
from dynsc.api.evaluation.statistics import estimate_identity_drift
from dynsc.utils.files import write_atomically
from dynsc.utils.progress import log_progress
from dynsc_console.formatting.text import describe_event, describe_problem, format_track_name
from dynsc_console.report.evaluation.previews import DIRECTORY_NAME, get_preview_name, write_previews
from dynsc_console.report.overlay import get_track_color
from dynsc_console.report.templating import create_environment

FILE_NAME = "report.html"
DEFAULT_EMBEDDED_BYTES = 100 * 10**6
BASE64_EXPANSION = 4 / 3


@dataclass(frozen=True)
class DriftChart:
    curves: dict[str, dict[float, MeanEstimate]]
    """By model, and then by time in seconds."""
    max_distance: float


def write_evaluation_report(
    result: EvaluationResult,
    max_embedded_bytes: int = DEFAULT_EMBEDDED_BYTES,
    open_progress: ProgressFactory = log_progress,
) -> Path:
    """Write `report.html` in the result's output directory, and return its path.

    Previews are embedded, the worst prompts first, up to `max_embedded_bytes`. The rest are linked.
    """
    evaluation, directory = result.evaluation, result.output_directory
    preview_directory = directory / DIRECTORY_NAME
    write_previews(
        [each.frames for each in result.videos if each.frames and each.score],
        preview_directory,
        open_progress,
    )
    by_length = [
        [each for each in result.videos if each.seconds == section.seconds] for section in evaluation.sections
    ]
    groups = [_group_by_key(records) for records in by_length]
    preview_names = _order_previews(groups, preview_directory)
    embedded_names, remaining_bytes = [], float(max_embedded_bytes)
    for name in preview_names:
        remaining_bytes -= BASE64_EXPANSION * (preview_directory / name).stat().st_size
        if remaining_bytes >= 0:
            embedded_names.append(name)

    colors = {model: get_track_color(number) for number, model in enumerate(evaluation.models, start=1)}
    data = {
        "models": [{"name": model, "color": color} for model, color in colors.items()],
        "baseline": list(colors).index(evaluation.baseline),
        "sections": [_describe_section(*each) for each in zip(evaluation.sections, groups, strict=True)],
        "embedded": embedded_names,
        "previewDirectory": DIRECTORY_NAME,
    }
    stream = (
        create_environment(__package__)
        .get_template("evaluation.html")
        .stream(
            evaluation=evaluation,
            tables=tables,
            colors=colors,
            charts=list(map(_build_drift_chart, by_length)),
            data=data,
            linked_count=len(preview_names) - len(embedded_names),
            payloads=(
                (name, base64.b64encode((preview_directory / name).read_bytes()).decode())
                for name in embedded_names
            ),
        )
    )
    with write_atomically(directory / FILE_NAME) as temporary_path:
        stream.dump(str(temporary_path), encoding="utf-8", errors="backslashreplace")
    return directory / FILE_NAME


def _group_by_key(records: Sequence[VideoRecord]) -> list[list[VideoRecord]]:
    """Return the paired videos, one per model in each group. The group with the lowest reward is first."""
    groups = defaultdict(list)
    for record in records:
        groups[record.key].append(record)

    def get_lowest_reward(group: list[VideoRecord]) -> float:
        return min(
            (each.score.reward for each in group if each.score and each.score.reward is not None),
            default=math.inf,
        )

    return sorted(groups.values(), key=get_lowest_reward)


def _order_previews(sections: Sequence[list[list[VideoRecord]]], directory: Path) -> list[str]:
    """Return the existing previews' names: those of each length's worst group, then the next worst."""
    ranked = sorted((each for groups in sections for each in enumerate(groups)), key=lambda each: each[0])
    names = (
        get_preview_name(record.frames)
        for _, group in ranked
        for record in group
        if record.frames and record.score
    )
    return [name for name in dict.fromkeys(names) if (directory / name).exists()]


def _describe_section(section: LengthSection, groups: Sequence[Sequence[VideoRecord]]) -> dict[str, Any]:
    common = section.video_format
    return {
        "duration": common.duration_seconds if common else 0,
        "fps": common.fps if common else 1,
        "aspect": common.size[0] / common.size[1] if common and common.size else 16 / 9,
        "groups": [
            {
                "title": group[0].cluster,
                "scenario": group[0].scenario,
                "videos": list(map(_describe_video, group)),
            }
            for group in groups
        ],
    }


def _describe_video(record: VideoRecord) -> dict[str, Any]:
    score = record.score
    if score is None:
        return {"name": record.name, "reward": None, "note": f"Not scored: {record.error}", "events": []}
    track_names, boxes = (
        {track.id: format_track_name(track) for track in score.tracks},
        record.details.event_boxes,
    )
    return {
        "name": record.name,
        "reward": score.reward,
        "note": describe_problem(score),
        "preview": record.frames and get_preview_name(record.frames),
        "events": [
            {
                "seconds": event.seconds,
                "span": event.span,
                "text": f"{track_names.get(event.track, 'subject')}: {describe_event(event)}",
                "box": boxes[index] if index < len(boxes) else event.box,
            }
            for index, event in enumerate(score.events)
        ],
    }


def _build_drift_chart(records: Sequence[VideoRecord]) -> DriftChart | None:
    models = dict.fromkeys(record.model for record in records)
    curves = {
        model: estimate_identity_drift([each for each in records if each.model == model]) for model in models
    }
    highest = max(
        (each.high or each.mean for curve in curves.values() for each in curve.values()), default=None
    )
    return None if highest is None else DriftChart(curves, 1.05 * highest or 1.0)
