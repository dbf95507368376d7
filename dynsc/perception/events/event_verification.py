"""Verification of candidate events on the pixels, which separates them from detector errors.

The subject is followed past the endpoint by template matching. If it was only missed, occluded or left
behind by the camera, its pixels change smoothly. An event is one of two patterns:

- a spike: one frame transition changes both pixels and embedding far more than its neighbors do;
- a dissolve: a fully visible subject has no match shortly afterwards, and no occluder is near.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, zip_longest

import numpy as np
from PIL import Image

from dynsc.perception.backends.protocol import Detection, Embedder
from dynsc.perception.boxes import compute_areas, compute_intersections
from dynsc.perception.detection.observations import VideoObservations
from dynsc.perception.detection.template_matching import match_template
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.endpoints import TrackEndpoint
from dynsc.perception.trajectory import compute_cosine_distance
from dynsc.video.clip import Frame

INSIDE_SECONDS, OUTSIDE_SECONDS = 0.4, 0.6
"""The extent of the verification window on each side of the endpoint."""
MIN_SPIKE_MISMATCH = 0.1
MIN_SPIKE_RATIO = 1.25
"""The minimum ratio of a spike's pixel mismatch to the largest of the two transitions on each side."""
MIN_EVIDENCE, MIN_EVIDENCE_LOW_CONFIDENCE = 6.0, 14.0
"""The minimum product of that ratio, the same ratio of embedding distances, and the embedding distance over
`Preset.abrupt`. The second value applies to a low-confidence subject, and to one at a frame edge."""
MAX_RELATIVE_DISTANCE = 3.0
"""Caps the last factor, so that a large embedding distance alone is never enough."""
MIN_OBSERVATIONS = 3
"""The minimum number of recent observations at a candidate endpoint."""
MIN_DISSOLVE_MISMATCH = 0.7
"""Between the endpoint's frame and the frame OUTSIDE_SECONDS beyond it."""
MIN_DISSOLVE_AREA_FRACTION = 0.85
"""Of the subject's recent area, at the endpoint. The area of a subject that moves behind scenery shrinks."""


@dataclass(frozen=True)
class _TemplateTrack:
    """A subject followed by template matching, from inside its track to beyond the endpoint."""

    frame_indices: list[int]
    boxes: list[np.ndarray]
    mismatches: np.ndarray
    """Between each frame and the next."""


def verify_events(
    endpoints: Sequence[TrackEndpoint],
    video: VideoObservations,
    frames: Iterable[Frame],
    embedder: Embedder,
    preset: Preset,
) -> list[int | None]:
    """Return, for each endpoint, the index of the last frame before its event, or None if it has no event.

    `frames` is read once, and only one verification window of it is held in memory.
    """
    inside, outside = (max(2, round(seconds / video.period)) for seconds in (INSIDE_SECONDS, OUTSIDE_SECONDS))
    windows, indices_by_last_frame = [], defaultdict(list)
    for index, endpoint in enumerate(endpoints):
        center = endpoint.observation.frame_index
        neighbors = (center + endpoint.direction * step for step in range(-inside, outside + 1))
        windows.append([frame_index for frame_index in neighbors if frame_index in video.get_shot(center)])
        indices_by_last_frame[max(windows[-1])].append(index)
    results: list[int | None] = [None] * len(endpoints)
    buffer: deque[tuple[int, Image.Image]] = deque(maxlen=inside + outside + 1)
    frame_count = max(indices_by_last_frame, default=-1) + 1
    for frame_index, frame in zip(range(frame_count), frames, strict=False):
        buffer.append((frame_index, Image.fromarray(frame.pixels)))
        for index in indices_by_last_frame.get(frame_index, ()):
            results[index] = _verify_event(
                endpoints[index], windows[index], dict(buffer), video, embedder, preset
            )
    return results


def _verify_event(
    endpoint: TrackEndpoint,
    window: list[int],
    images: Mapping[int, Image.Image],
    video: VideoObservations,
    embedder: Embedder,
    preset: Preset,
) -> int | None:
    track = _track_template(endpoint, window, images, video)
    confident_count = sum(each.confidence >= preset.sure_confidence for each in endpoint.recent_history)
    is_confident = confident_count >= MIN_OBSERVATIONS and not endpoint.observation.touched_edges.any()
    min_evidence = MIN_EVIDENCE if is_confident else MIN_EVIDENCE_LOW_CONFIDENCE
    spike_frame = _find_spike(endpoint, track, images, embedder, preset.abrupt, min_evidence)
    if spike_frame is not None:
        return spike_frame
    if is_confident and track.frame_indices == window and _is_dissolve(endpoint, track, images, video):
        return endpoint.observation.frame_index
    return None


def _track_template(
    endpoint: TrackEndpoint, window: list[int], images: Mapping[int, Image.Image], video: VideoObservations
) -> _TemplateTrack:
    """Follow the subject through the frame indices in `window`, until it is half outside the frame."""
    detected_boxes = {each.frame_index: each.box for each in endpoint.history}
    window = list(dropwhile(lambda frame_index: frame_index not in detected_boxes, window))
    box = endpoint.observation.box
    velocity = endpoint.predict_box(endpoint.observation.seconds + endpoint.direction * video.period) - box
    boxes, mismatches = [], []
    for current, following in zip_longest(window, window[1:]):
        box = detected_boxes.get(current, box)
        clipped_box = np.clip(box, 0, np.tile(video.frame_size, 2))
        if compute_areas(clipped_box) < compute_areas(box) / 2:
            break
        boxes.append(clipped_box)
        if following is not None:
            periods = abs(video.times[following] - video.times[current]) / video.period
            mismatch, matched_box = match_template(
                images[current], clipped_box, images[following], clipped_box + velocity * periods
            )
            mismatches.append(min(mismatch / periods, 1))
            box = box + matched_box - clipped_box
    return _TemplateTrack(window[: len(boxes)], boxes, np.array(mismatches[: len(boxes) - 1]))


def _find_spike(
    endpoint: TrackEndpoint,
    track: _TemplateTrack,
    images: Mapping[int, Image.Image],
    embedder: Embedder,
    abrupt_threshold: float,
    min_evidence: float,
) -> int | None:
    """Limb motion changes only the pixels, and box jitter only the embedding. An event changes both."""

    def compute_embedding_steps(first: int, last: int) -> np.ndarray:
        crops = zip(track.frame_indices[first : last + 1], track.boxes[first : last + 1], strict=True)
        subjects = [(np.asarray(images[frame_index]), Detection(box, "", 1.0)) for frame_index, box in crops]
        embeddings = embedder.embed(subjects)
        return compute_cosine_distance(embeddings[:-1], embeddings[1:])

    if not track.frame_indices:
        return None
    endpoint_index = (endpoint.observation.frame_index - track.frame_indices[0]) * endpoint.direction
    for index in range(max(endpoint_index - 1, 1), len(track.mismatches) - 1):
        first, last = max(index - 2, 0), index + 3
        pixel_ratio = _compute_spike_ratio(track.mismatches[first:last], index - first)
        if track.mismatches[index] > MIN_SPIKE_MISMATCH and pixel_ratio > MIN_SPIKE_RATIO:
            distance = min(
                compute_embedding_steps(index, index + 1)[0] / abrupt_threshold, MAX_RELATIVE_DISTANCE
            )
            if distance > 1:
                embedding_ratio = _compute_spike_ratio(compute_embedding_steps(first, last), index - first)
                if distance * pixel_ratio * embedding_ratio > min_evidence:
                    return track.frame_indices[index]
    return None


def _compute_spike_ratio(values: np.ndarray, index: int) -> float:
    return float(values[index] / max(np.delete(values, index).max(), 0.01))


def _is_dissolve(
    endpoint: TrackEndpoint,
    track: _TemplateTrack,
    images: Mapping[int, Image.Image],
    video: VideoObservations,
) -> bool:
    last, recent, direction = endpoint.observation, endpoint.recent_history, endpoint.direction
    is_intact = all(each.is_fully_visible for each in recent) and (
        last.area >= MIN_DISSOLVE_AREA_FRACTION * max(each.area for each in recent)
    )
    if not is_intact or endpoint.history[-1].frame_index * direction > track.frame_indices[0] * direction:
        return False
    for frame_index in track.frame_indices[track.frame_indices.index(last.frame_index) + 1 :]:
        predicted_box = endpoint.predict_box(video.times[frame_index])
        if (compute_intersections(predicted_box, video.boxes[frame_index]) > 0).any():
            return False
    final_index = track.frame_indices[-1]
    frame_count = abs(final_index - last.frame_index)
    mismatch, _ = match_template(images[last.frame_index], last.box, images[final_index], track.boxes[-1])
    # A subject that was already changing quickly would not match even if it were still present.
    return frame_count > 1 and mismatch > max(
        MIN_DISSOLVE_MISMATCH, frame_count * track.mismatches[:3].mean()
    )
