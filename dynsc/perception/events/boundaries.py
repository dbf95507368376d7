"""Causes of a track endpoint that are not events: a shot boundary, a frame edge, distance and occlusion."""

from collections.abc import Sequence

import numpy as np

from dynsc.perception.boxes import compute_areas, compute_intersections, get_sizes
from dynsc.perception.detection.observations import VideoObservations
from dynsc.perception.tracking.endpoints import TrackEndpoint
from dynsc.perception.trajectory import BOUNDARY_SECONDS, is_near_boundary

EXIT_VISIBLE_FRACTION = 0.5
"""A subject at a frame edge is entering or exiting if at most this fraction of it is inside the frame."""
OCCLUDED_FRACTION = 0.5


def is_endpoint_explained(endpoint: TrackEndpoint, video: VideoObservations, min_area: float) -> bool:
    """Whether the endpoint is at a shot boundary, or its subject crosses a frame edge or is too distant."""
    shot = video.get_shot(endpoint.observation.frame_index)
    boundary_seconds = video.times[shot[-1] if endpoint.direction > 0 else shot[0]]
    return (
        is_near_boundary(endpoint.observation.seconds, boundary_seconds)
        or _is_crossing_edge(endpoint, video)
        or max(each.area for each in endpoint.recent_history)
        < get_distant_area([each.area for each in endpoint.history], min_area)
    )


def is_endpoint_occluded(endpoint: TrackEndpoint, video: VideoObservations) -> bool:
    """Whether a box in the first frame beyond the endpoint covers the last or the predicted box."""
    frame_index, box = endpoint.observation.frame_index + endpoint.direction, endpoint.observation.box
    candidates = np.array([box, endpoint.predict_box(video.times[frame_index])])
    intersections = compute_intersections(candidates[:, None], video.boxes[frame_index])
    return bool((intersections >= OCCLUDED_FRACTION * compute_areas(box)).any())


def get_distant_area(areas: Sequence[float] | np.ndarray, min_area: float) -> float:
    """Return the area under which a subject with these `areas` is too distant to be compared."""
    return float(np.clip(max(areas) / 2, min_area, 3 * min_area))


def _is_crossing_edge(endpoint: TrackEndpoint, video: VideoObservations) -> bool:
    """Touching an edge is not enough: the subject must be mostly outside the frame, or predicted to be."""
    observation = endpoint.observation
    visible_size = get_sizes(observation.box)
    full_size = np.max([get_sizes(each.box) for each in endpoint.history], axis=0)
    if not any(each.is_fully_visible for each in endpoint.history):
        full_size = np.maximum(full_size, np.minimum(visible_size.max(), video.frame_size / 3))
    if (observation.touched_edges & np.tile(visible_size <= EXIT_VISIBLE_FRACTION * full_size, 2)).any():
        return True
    offset_seconds = endpoint.direction * max(video.period, BOUNDARY_SECONDS / 2)
    predicted_box = endpoint.predict_amodal_box(observation.seconds + offset_seconds)
    visible_area = compute_intersections(predicted_box, np.concatenate([[0, 0], video.frame_size]))
    return bool(visible_area <= EXIT_VISIBLE_FRACTION * compute_areas(predicted_box))
