"""Gradual events: a subject that fades, merges, splits or morphs over a second or more."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dynsc.perception.boxes import compute_areas, compute_intersections, get_sizes
from dynsc.perception.events.event_cues import EventWindows
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.tracker import Tracking
from dynsc.perception.trajectory import (
    BOUNDARY_SECONDS,
    MOTION_WINDOW_SECONDS,
    Trajectory,
    is_near_boundary,
    normalize_embeddings,
)
from dynsc.results import Event

REPORTING_THRESHOLD = 0.5
PEAK_RADIUS_SECONDS = 1.1
"""A window belongs to the event of a more probable window whose midpoint is within this time."""
MERGE_OVERLAP, MERGE_MARGIN = 0.2, 0.25
"""A subject merges into, or splits from, one that covers this fraction of its last or first box, once that is
expanded by this fraction of its longer side."""
BASELINE_GAIN = 0.35
"""The fraction of an embedding step that is applied to the identity where the event probability is 0."""
HALF_GAIN_SPEED = 0.7
"""The speed of translation and scaling, in box sizes per second, at which BASELINE_GAIN is halved."""


def detect_gradual_events(tracking: Tracking, preset: Preset) -> list[Trajectory]:
    """Return the trajectories with gradual events and identity embeddings, if `preset` has an event model."""
    if preset.event_model is None:
        return tracking.trajectories
    trajectories = []
    for trajectory, windows in zip(tracking.trajectories, tracking.windows, strict=True):
        probabilities = preset.event_model.predict_probabilities(windows.cues)
        events = [
            _build_event(trajectory, tracking, *peak) for peak in _find_peaks(windows.spans, probabilities)
        ]
        trajectories.append(
            replace(
                trajectory,
                gradual_events=tuple(events),
                gradual_probability=float(probabilities.max(initial=0)),
                identity_embeddings=_compute_identity_embeddings(trajectory, windows, probabilities),
            )
        )
    return trajectories


def _find_peaks(spans: np.ndarray, probabilities: np.ndarray) -> list[tuple[float, float, float, float]]:
    """Return the probability, time, start and end of each local maximum above REPORTING_THRESHOLD."""
    midpoints, is_reported = spans.mean(1), probabilities >= REPORTING_THRESHOLD
    peaks = []
    for index in np.flatnonzero(is_reported):
        members = np.flatnonzero(is_reported & (np.abs(midpoints - midpoints[index]) < PEAK_RADIUS_SECONDS))
        if members[probabilities[members].argmax()] == index:
            peaks.append((probabilities[index], midpoints[index], spans[members].min(), spans[members].max()))
    return peaks


def _build_event(
    trajectory: Trajectory, tracking: Tracking, probability: float, seconds: float, start: float, end: float
) -> Event:
    """The kind is a mutation, unless the track starts or ends within the span and not at a shot boundary."""
    event = Event(
        track=trajectory.id,
        kind="mutation",
        seconds=seconds,
        form="morph",
        start=start,
        end=end,
        box=tuple(trajectory.interpolate_box(seconds).round(3).tolist()),
        probability=round(probability, 3),
    )
    shot_boundaries = tracking.times[[0, *tracking.cuts, -1]]
    endpoints = [
        ("appearance", "split", trajectory.times[0]),
        ("disappearance", "merge", trajectory.times[-1]),
    ]
    for kind, form, endpoint in sorted(endpoints, key=lambda each: abs(each[2] - seconds)):
        if start <= endpoint <= end and not any(is_near_boundary(endpoint, each) for each in shot_boundaries):
            other = _find_overlapping_track(trajectory, tracking.trajectories, endpoint)
            return event.model_copy(
                update={"kind": kind, "form": form if other else "fade", "other_track": other}
            )
    return event


def _find_overlapping_track(
    trajectory: Trajectory, others: Sequence[Trajectory], seconds: float
) -> int | None:
    box = trajectory.interpolate_box(seconds)
    box += MERGE_MARGIN * get_sizes(box).max() * np.array([-1, -1, 1, 1])
    overlaps = [
        (float(compute_intersections(box, other.interpolate_box(seconds))), other.id)
        for other in others
        if other.times[0] < seconds < other.times[-1]
    ]
    overlap, track = max(overlaps, default=(0.0, None))
    return track if overlap >= MERGE_OVERLAP * compute_areas(box) else None


def _compute_identity_embeddings(
    trajectory: Trajectory, windows: EventWindows, probabilities: np.ndarray
) -> np.ndarray:
    """Return the embeddings (N, D), with the steps that pose, scale and occlusion explain attenuated."""
    times = trajectory.times[1:, None]
    is_covered = (windows.spans[:, 0] < times) & (times <= windows.spans[:, 1])
    event_probabilities = (is_covered * probabilities).max(1, initial=0)
    for _, seconds in trajectory.abrupt_events:
        event_probabilities[np.abs(times[:, 0] - seconds) <= BOUNDARY_SECONDS] = 1
    baseline_gains = BASELINE_GAIN / (1 + _estimate_box_speeds(trajectory)[1:] / HALF_GAIN_SPEED)
    gains = baseline_gains + (1 - baseline_gains) * event_probabilities
    steps = np.diff(trajectory.embeddings, axis=0) * gains[:, None]
    return normalize_embeddings(np.vstack([trajectory.embeddings[:1], steps]).cumsum(0))


def _estimate_box_speeds(trajectory: Trajectory) -> np.ndarray:
    """Return the smoothed mean speed (N,) of the box's four edges, in box sizes per second."""
    before, after = (
        trajectory.interpolate_box(trajectory.times + offset).T
        for offset in (-MOTION_WINDOW_SECONDS, MOTION_WINDOW_SECONDS)
    )
    sizes = np.tile(get_sizes(before + after) / 2, 2)
    return np.abs((after - before) / sizes).mean(1) / (2 * MOTION_WINDOW_SECONDS)
