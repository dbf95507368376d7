"""Abrupt events: unexplained track endpoints, and frame-to-frame jumps of a subject's embedding."""

from collections.abc import Iterable

import numpy as np

from dynsc.perception.backends.protocol import Embedder
from dynsc.perception.detection.observations import VideoObservations
from dynsc.perception.events.boundaries import is_endpoint_explained, is_endpoint_occluded
from dynsc.perception.events.event_verification import MIN_OBSERVATIONS, verify_events
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.endpoints import ObservedTrack, TrackEndpoint, list_endpoints
from dynsc.perception.trajectory import AbruptEvents, compute_cosine_distance
from dynsc.results import EventKind
from dynsc.video.clip import Frame


def detect_abrupt_events(
    tracks: list[ObservedTrack],
    video: VideoObservations,
    min_area: float,
    preset: Preset,
    frames: Iterable[Frame],
    embedder: Embedder,
) -> list[AbruptEvents]:
    """Return the abrupt events of each track.

    The `blobs` detector has no false negatives, so every unexplained endpoint is an event. With a neural
    detector, such endpoints and embedding jumps are only candidates, which are verified on `frames`.
    """
    if not preset.has_neural_detector:
        return [_list_unexplained_endpoints(track, video, min_area) for track in tracks]
    candidates = [
        (track_index, kind, endpoint)
        for track_index, track in enumerate(tracks)
        for kind, endpoint in _list_candidates(track, preset)
        if len(endpoint.recent_history) >= MIN_OBSERVATIONS
        and not is_endpoint_explained(endpoint, video, min_area)
    ]
    frame_indices = verify_events([endpoint for *_, endpoint in candidates], video, frames, embedder, preset)
    events: list[dict[int, tuple[EventKind, float]]] = [{} for _ in tracks]
    for (track_index, kind, endpoint), frame_index in zip(candidates, frame_indices, strict=True):
        if frame_index is not None:
            # Several candidates may lead to the same frame transition, which is one event.
            transition = min(frame_index, frame_index + endpoint.direction)
            events[track_index].setdefault(transition, (kind, float(video.times[frame_index])))
    return [tuple(track_events.values()) for track_events in events]


def _list_unexplained_endpoints(
    track: ObservedTrack, video: VideoObservations, min_area: float
) -> AbruptEvents:
    return tuple(
        (_get_event_kind(endpoint), endpoint.observation.seconds)
        for endpoint in list_endpoints(track)
        if not (is_endpoint_explained(endpoint, video, min_area) or is_endpoint_occluded(endpoint, video))
    )


def _list_candidates(track: ObservedTrack, preset: Preset) -> list[tuple[EventKind, TrackEndpoint]]:
    """Return the endpoints of the track and of its high-confidence part, and its embedding jumps."""
    confident_part = [each for each in track if each.confidence >= preset.sure_confidence]
    # Where both have an endpoint, the full track's is kept, because its history has no holes.
    all_endpoints = (list_endpoints(confident_part) if confident_part else []) + list_endpoints(track)
    endpoints = {(each.observation.frame_index, each.direction): each for each in all_endpoints}
    candidates = [(_get_event_kind(endpoint), endpoint) for endpoint in endpoints.values()]
    embeddings = np.array([observation.embedding for observation in track])
    distances = compute_cosine_distance(embeddings[:-1], embeddings[1:])
    for index in np.flatnonzero(distances > preset.abrupt).tolist():
        if (track[index].frame_index, 1) not in endpoints:
            candidates.append(("mutation", TrackEndpoint.from_end(track, index + 1)))
    return candidates


def _get_event_kind(endpoint: TrackEndpoint) -> EventKind:
    return "disappearance" if endpoint.direction > 0 else "appearance"
