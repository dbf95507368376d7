"""One video's section of a report: its annotated video, its subjects' timelines and its events' crops."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dynsc.metrics.consistency import compute_distances, compute_identity_drift
from dynsc.perception.trajectory import REFERENCE_FPS, Trajectory
from dynsc.results import Event, Score, TimedBox
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.video.clip import Frame
from dynsc.video.encode import write_preview
from dynsc_console.formatting.text import format_track_name
from dynsc_console.report.crops import Crop, plan_crops, save_crops
from dynsc_console.report.overlay import annotate_frames, get_track_color

MAX_GAP_PERIODS = 2.5
"""Observations more than this many frame periods apart are drawn as separate spans."""


@dataclass(frozen=True)
class SubjectTimeline:
    """One track. Times are in seconds."""

    track_id: int
    name: str
    color: str
    start: float
    end: float
    path: list[TimedBox]
    visible_spans: list[tuple[float, float]]
    drift_segments: list[list[tuple[float, float]]]
    """The connected parts of its identity drift curve, as (time, distance) points."""
    distances: dict[str, float]
    events: list[Event]


@dataclass(frozen=True)
class EventView:
    event: Event
    subject: SubjectTimeline
    before: Crop
    after: Crop


@dataclass(frozen=True)
class VideoSection:
    """Images and video stay in files, so that memory does not grow with the number of videos."""

    score: Score
    duration_seconds: float
    frame_times: list[float]
    """Of the annotated video's frames."""
    subjects: list[SubjectTimeline]
    events: list[EventView]
    video_path: Path
    poster_path: Path


def build_section(scored: ScoredVideo, frames: Iterable[Frame], output_directory: Path) -> VideoSection:
    """Iterate `frames` once, and write the annotated video, poster and crops to `output_directory`."""
    score, trajectories = scored.score, {trajectory.id: trajectory for trajectory in scored.trajectories}
    subjects = {trajectory.id: _build_timeline(trajectory, scored) for trajectory in scored.trajectories}
    events = [
        EventView(
            event,
            subjects[event.track],
            *plan_crops(event, trajectories[event.track], output_directory / str(index)),
        )
        for index, event in enumerate(score.events)
    ]
    video_path, poster_path = output_directory / "player.mp4", output_directory / "poster.jpg"
    frame_times: list[float] = []
    poster_time = _select_poster_time(scored.trajectories)

    def render_frames() -> Iterator[Frame]:
        source = save_crops(frames, [(view.before, view.after) for view in events])
        for frame in annotate_frames(source, scored.trajectories, score.events):
            if not frame_times or 0 <= poster_time - frame.seconds < 1 / REFERENCE_FPS:
                Image.fromarray(frame.pixels).save(poster_path, quality=80)
            frame_times.append(round(float(frame.seconds), 4))
            yield frame

    write_preview(video_path, render_frames())
    duration_seconds = max(scored.last_seconds, 1 / REFERENCE_FPS)
    return VideoSection(
        score, duration_seconds, frame_times, list(subjects.values()), events, video_path, poster_path
    )


def _select_poster_time(trajectories: list[Trajectory]) -> float:
    """Return a time at which the most subjects are visible."""
    if not trajectories:
        return 0.0
    observed_times = np.concatenate([trajectory.observed_times for trajectory in trajectories])
    times, counts = np.unique(observed_times, return_counts=True)
    peak_times = times[counts == counts.max()]
    return float(peak_times[len(peak_times) // 2])


def _build_timeline(trajectory: Trajectory, scored: ScoredVideo) -> SubjectTimeline:
    times, max_gap = trajectory.observed_times, MAX_GAP_PERIODS * trajectory.period
    curve = compute_identity_drift(trajectory, scored.last_seconds)
    # Each point of the curve pools two observations.
    segments = _split_at_gaps(np.column_stack(curve), curve.times, 2 * max_gap) if curve else []
    return SubjectTimeline(
        track_id=trajectory.id,
        name=format_track_name(trajectory),
        color=get_track_color(trajectory.id),
        start=times[0],
        end=times[-1],
        path=trajectory.path,
        visible_spans=[(span[0], span[-1]) for span in _split_at_gaps(times, times, max_gap)],
        drift_segments=[segment.tolist() for segment in segments],
        distances=compute_distances(trajectory, scored.last_seconds),
        events=[event for event in scored.score.events if event.track == trajectory.id],
    )


def _split_at_gaps(values: np.ndarray, times: np.ndarray, max_gap: float) -> list[np.ndarray]:
    return np.split(values, np.flatnonzero(np.diff(times) > max_gap) + 1)
