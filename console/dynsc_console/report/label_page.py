"""The page of `dynsc validate --labels`: the measures, the missed faults and the false events."""

import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from dynsc.utils.files import write_atomically
from dynsc.validation.agreement import ClipResult, Estimate
from dynsc.validation.labels import TOLERANCE_DISTANCE
from dynsc.video.sources import open_video
from dynsc_console.formatting.text import describe_event, format_track_name
from dynsc_console.report.crops import Crop, plan_crops, save_crops
from dynsc_console.report.overlay import EVENT_COLOR
from dynsc_console.report.templating import create_environment

MEASURE_TITLES = {
    "recall": ("Recall of labelled faults", "faults"),
    "false_event_rate": ("Tracks with a false event", "tracks"),
    "auc_camera": ("AUC, faulty against camera clips", "clips"),
    "auc_clean": ("AUC, faulty against clean clips", "clips"),
    "motion_correlation": ("Correlation of reward with motion", "clips"),
    "instability": ("Change when perturbed, over median gap", "clips"),
}
"""Each measure's title, and the unit of its sample count."""


@dataclass(frozen=True)
class Disagreement:
    is_miss: bool
    clip_name: str
    description: str
    crops: tuple[Crop, Crop]


def write_label_page(
    path: Path,
    summary: str,
    estimates: Mapping[str, Estimate | None],
    results: Sequence[ClipResult],
    fps: float | None,
) -> None:
    with tempfile.TemporaryDirectory(prefix="dynsc-") as directory, write_atomically(path) as temporary_path:
        stems, disagreements = (Path(directory, str(index)) for index in count()), []
        for result in results:
            if clip_disagreements := list(_find_disagreements(result, stems)):
                deque(
                    save_crops(
                        open_video(result.clip.path, fps), [item.crops for item in clip_disagreements]
                    ),
                    maxlen=0,
                )
                disagreements += clip_disagreements
        create_environment().get_template("labels.html").stream(
            summary=summary,
            measures=[(*MEASURE_TITLES[name], estimate) for name, estimate in estimates.items()],
            disagreements=disagreements,
            results=sorted(results, key=lambda result: result.reward),
        ).dump(str(temporary_path), encoding="utf-8")


def _find_disagreements(result: ClipResult, stems: Iterator[Path]) -> Iterator[Disagreement]:
    name = result.clip.path.name
    for fault in result.missed_faults:
        stem, position = next(stems), np.array([fault.x, fault.y])
        box = np.concatenate([position - TOLERANCE_DISTANCE, position + TOLERANCE_DISTANCE])
        before = Crop(stem.with_suffix(".before.jpg"), fault.start, box, EVENT_COLOR)
        after = Crop(stem.with_suffix(".after.jpg"), fault.end, box, EVENT_COLOR)
        is_tracked = any(map(fault.is_near, result.scored.trajectories))
        description = f"{fault.subject} {fault.kind}, {'tracked' if is_tracked else 'no track nearby'}"
        yield Disagreement(True, name, description, (before, after))
    if result.clip.group != "faulty":
        trajectories = {trajectory.id: trajectory for trajectory in result.scored.trajectories}
        for event in result.scored.score.events:
            trajectory = trajectories[event.track]
            description = f"{format_track_name(trajectory)}: {describe_event(event)}"
            yield Disagreement(False, name, description, plan_crops(event, trajectory, next(stems)))
