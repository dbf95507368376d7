"""The final list of a trajectory's events, which SR and ER count."""

import numpy as np

from dynsc.perception.trajectory import BOUNDARY_SECONDS, Trajectory, compute_cosine_distance
from dynsc.results import Event

MUTATION_MERGE_OBSERVATIONS = 3
"""Embedding jumps that are at most this many observations apart are one mutation."""


def detect_events(trajectory: Trajectory, mutation_threshold: float) -> list[Event]:
    """Return a trajectory's events in time order, merged from three detectors.

    1. `abrupt_events.detect_abrupt_events` found the unexplained endpoints and verified jumps while tracking.
    2. An adjacent distance above `mutation_threshold` is a mutation, as in the paper. It is detected here.
    3. `gradual_events.detect_gradual_events` found the fades, merges, splits and morphs.

    An event that duplicates one of an earlier detector is dropped.
    """
    verified_times = [seconds for kind, seconds in trajectory.abrupt_events if kind == "mutation"]
    merge_seconds = MUTATION_MERGE_OBSERVATIONS * trajectory.period
    events = [
        Event(track=trajectory.id, kind=kind, seconds=seconds) for kind, seconds in trajectory.abrupt_events
    ]
    events += [
        Event(track=trajectory.id, kind="mutation", seconds=seconds)
        for seconds in _find_mutation_times(trajectory, mutation_threshold)
        if not any(abs(seconds - verified) <= merge_seconds for verified in verified_times)
    ]
    events += [
        gradual_event
        for gradual_event in trajectory.gradual_events
        if not any(_is_within_span(event.seconds, gradual_event) for event in events)
    ]
    return sorted(events, key=lambda event: event.seconds)


def compute_adjacent_distances(trajectory: Trajectory) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance of each pooled pair of valid observations from the previous pair, and its time.

    Both alignments of the pairs are used. With only one, a step in the middle of a pair is split in two,
    and each half has only a quarter of its distance.
    """
    embeddings, times = trajectory.embeddings[trajectory.valid_mask], trajectory.times[trajectory.valid_mask]
    pooled = embeddings[:-1] + embeddings[1:]
    return compute_cosine_distance(pooled[:-2], pooled[2:]), times[2:-1]


def _find_mutation_times(trajectory: Trajectory, threshold: float) -> list[float]:
    """Return the time of the largest distance in each run of distances above `threshold`."""
    distances, times = compute_adjacent_distances(trajectory)
    indices = np.flatnonzero(distances > threshold)
    if not len(indices):
        return []
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > MUTATION_MERGE_OBSERVATIONS) + 1)
    return [float(times[run[distances[run].argmax()]]) for run in runs]


def _is_within_span(seconds: float, event: Event) -> bool:
    start, end = event.span
    return start - BOUNDARY_SECONDS <= seconds <= end + BOUNDARY_SECONDS
