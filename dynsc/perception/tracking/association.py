"""Association of observations into tracklets, and stitching of tracklets across gaps.

Between consecutive frames, box distance decides and appearance only breaks ties, so a subject that changes
its appearance or class remains one track. Across a gap, appearance must match too.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from dynsc.errors import VideoTooLargeError
from dynsc.perception.boxes import compute_box_distances
from dynsc.perception.detection.observations import Observation, VideoObservations
from dynsc.perception.tracking.endpoints import ObservedTrack, TrackEndpoint, estimate_box_velocity
from dynsc.perception.trajectory import compute_distance_matrix

MAX_BOX_DISTANCE = 0.9
"""The gate on the box distance between a tracklet's predicted box and an observation."""
MAX_INITIAL_BOX_DISTANCE = 2.5
"""The gate for a tracklet of one observation, whose velocity is unknown, if the appearance matches."""
COINCIDENT_BOX_DISTANCE = MAX_BOX_DISTANCE / 3
"""The box distance within which the appearance need not match."""
APPEARANCE_WEIGHT = 0.3
MAX_GAP_SECONDS = 3.0
SHORT_GAP_SECONDS = 0.3
"""Across a gap this short, coincident boxes suffice."""
INFEASIBLE_COST = 1e6
MAX_TRACKLETS = 2000
"""The number that may start within any MAX_GAP_SECONDS. It keeps stitching linear in the duration."""


def associate_observations(
    video: VideoObservations, reid_threshold: float, *, has_neural_detector: bool
) -> list[ObservedTrack]:
    """Return the tracks of all shots. No track crosses a cut.

    Args:
        reid_threshold: The embedding distance within which two appearances match.
        has_neural_detector: Whether the detector may miss a subject and detect a neighbor instead.
    """
    tracks = []
    for shot in video.shots:
        tracklets = _build_tracklets(video, shot, reid_threshold, has_neural_detector)
        tracks += _stitch_tracklets(tracklets, reid_threshold)
    return tracks


def _build_tracklets(
    video: VideoObservations, shot: range, reid_threshold: float, has_neural_detector: bool
) -> list[ObservedTrack]:
    """Link observations in consecutive frames. The tracklets are ordered by their first frames."""
    tracklets: list[ObservedTrack] = []
    active: list[ObservedTrack] = []
    for frame_index in shot:
        observations = video.observations[frame_index]
        matches = _match_observations(active, observations, reid_threshold, has_neural_detector)
        active = [matches.get(column, []) for column in range(len(observations))]
        tracklets += [tracklet for tracklet in active if not tracklet]
        for tracklet, observation in zip(active, observations, strict=True):
            tracklet.append(observation)
        if len(tracklets) > MAX_TRACKLETS and (
            video.times[frame_index] - tracklets[-MAX_TRACKLETS - 1][0].seconds < MAX_GAP_SECONDS
        ):
            raise VideoTooLargeError(f"more than {MAX_TRACKLETS:,} tracks start within {MAX_GAP_SECONDS:g} s")
    return tracklets


def _match_observations(
    tracklets: list[ObservedTrack],
    observations: list[Observation],
    reid_threshold: float,
    has_neural_detector: bool,
) -> dict[int, ObservedTrack]:
    """Return the tracklet that each matched observation continues, by the observation's index."""
    if not (tracklets and observations):
        return {}
    seconds = observations[0].seconds
    predicted_boxes = np.array([TrackEndpoint.from_end(each).predict_box(seconds) for each in tracklets])
    observed_boxes = np.array([observation.box for observation in observations])
    box_distances = compute_box_distances(predicted_boxes[:, None], observed_boxes)
    last_embeddings = np.array([tracklet[-1].embedding for tracklet in tracklets])
    embeddings = np.array([observation.embedding for observation in observations])
    appearance_distances = compute_distance_matrix(last_embeddings, embeddings) / reid_threshold

    is_new = np.array([len(tracklet) == 1 for tracklet in tracklets])[:, None]
    is_similar = appearance_distances < 1
    is_feasible = box_distances < np.where(is_new & is_similar, MAX_INITIAL_BOX_DISTANCE, MAX_BOX_DISTANCE)
    if has_neural_detector:
        is_feasible &= (box_distances < COINCIDENT_BOX_DISTANCE) | is_similar
    # Costs are relative to leaving a pair unmatched, so two poor matches do not outweigh one good match.
    costs = (
        np.minimum(box_distances, MAX_BOX_DISTANCE)
        + APPEARANCE_WEIGHT * np.sqrt(np.minimum(appearance_distances, 9))
        - (MAX_BOX_DISTANCE + 3.1 * APPEARANCE_WEIGHT)
    )
    assignment = zip(*linear_sum_assignment(np.where(is_feasible, costs, 0)), strict=True)
    return {column: tracklets[row] for row, column in assignment if is_feasible[row, column]}


@dataclass(frozen=True)
class _TrackletStarts:
    """The start endpoints of N tracklets, in time order, as arrays."""

    seconds: np.ndarray
    boxes: np.ndarray
    reliable_seconds: np.ndarray
    reliable_boxes: np.ndarray
    velocities: np.ndarray
    embeddings: np.ndarray

    @classmethod
    def from_tracklets(cls, tracklets: list[ObservedTrack]) -> "_TrackletStarts":
        starts = [TrackEndpoint.from_start(tracklet) for tracklet in tracklets]
        return cls(
            seconds=np.array([start.observation.seconds for start in starts]),
            boxes=np.array([start.observation.box for start in starts]),
            reliable_seconds=np.array([start.reliable_history[0].seconds for start in starts]),
            reliable_boxes=np.array([start.reliable_history[0].box for start in starts]),
            velocities=np.array([estimate_box_velocity(start.reliable_history) for start in starts]),
            embeddings=np.array([start.appearance_embedding for start in starts]),
        )


def _stitch_tracklets(tracklets: list[ObservedTrack], reid_threshold: float) -> list[ObservedTrack]:
    """Join each tracklet to the later one, if any, that continues its subject."""
    count = len(tracklets)
    if count < 2:
        return tracklets
    starts = _TrackletStarts.from_tracklets(tracklets)
    costs = sparse.lil_array((count, 2 * count))  # column `count + row` means that `row` has no successor
    for row, tracklet in enumerate(tracklets):
        costs[row, count + row] = 2
        end = TrackEndpoint.from_end(tracklet)
        end_seconds = end.observation.seconds
        first, last = np.searchsorted(starts.seconds, [end_seconds, end_seconds + MAX_GAP_SECONDS], "right")
        if first < last:
            gap_costs = _compute_gap_costs(end, starts, slice(first, last), reid_threshold)
            feasible = np.flatnonzero(gap_costs < 1)
            costs[row, first + feasible] = 1 + gap_costs[feasible]
    successors = min_weight_full_bipartite_matching(costs.tocsr())[1]
    for row in reversed(range(count)):
        if successors[row] < count:
            tracklets[row] += tracklets[successors[row]]
    joined_rows = set(successors.tolist())
    return [track for row, track in enumerate(tracklets) if row not in joined_rows]


def _compute_gap_costs(
    end: TrackEndpoint, starts: _TrackletStarts, rows: slice, reid_threshold: float
) -> np.ndarray:
    """Return a cost for each of the `rows` of `starts`. It is under 1 if that start may continue `end`."""
    gap_seconds = starts.seconds[rows] - end.observation.seconds
    before, after = end.reliable_history[0], starts.reliable_boxes[rows]
    elapsed = starts.reliable_seconds[rows, None] - before.seconds
    box_distances = np.minimum.reduce(
        [
            compute_box_distances(before.box + estimate_box_velocity(end.reliable_history) * elapsed, after),
            compute_box_distances(after - starts.velocities[rows] * elapsed, before.box),
            compute_box_distances(end.observation.box, starts.boxes[rows]),
        ]
    )
    appearance_costs = np.maximum(1 - starts.embeddings[rows] @ end.appearance_embedding, 0) / reid_threshold
    position_costs = box_distances / (MAX_BOX_DISTANCE + gap_seconds / 2)
    is_similar = (position_costs < 1) & (appearance_costs < 1)
    is_coincident = (
        (gap_seconds <= SHORT_GAP_SECONDS)
        & (box_distances < COINCIDENT_BOX_DISTANCE)
        & (not end.observation.touched_edges.any())
    )
    mean_costs = (position_costs + appearance_costs + gap_seconds / MAX_GAP_SECONDS) / 3
    return np.select([is_similar, is_coincident], [mean_costs, 0.9], INFEASIBLE_COST)
