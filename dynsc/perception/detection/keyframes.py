"""Detection on keyframes only, with boxes interpolated in the frames between them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from dynsc.perception.backends.protocol import Detection
from dynsc.perception.boxes import compute_areas, compute_box_distances, get_centers
from dynsc.perception.detection.occlusion import is_contained
from dynsc.perception.presets import Preset
from dynsc.video.clip import Frame

BATCH_PIXELS = 2**22
MAX_MATCH_COST = 0.6
"""The box distance, with penalties, within which detections in consecutive keyframes match."""
MISMATCH_PENALTY = 0.2
"""Added to the box distance for a change of class or of velocity."""
MAX_AREA_RATIO = 3.0
"""Boxes whose areas differ by this factor never match."""
MAX_FAST_MATCH_COST = 2.5
"""The cost within which two unmatched detections may be one fast subject."""

DetectFunction = Callable[[np.ndarray], list[list[Detection]]]
Match = tuple[Detection, Detection]
DetectedFrame = tuple[Frame, list[Detection]]


def detect_batches(
    frames: Iterator[Frame], detect: DetectFunction, preset: Preset
) -> Iterator[list[DetectedFrame]]:
    """Yield every frame with its detections, in batches. Keyframes are `preset.detect_seconds` apart."""
    interpolator = _BoxInterpolator(detect, preset.sure_confidence)
    last_keyframe: DetectedFrame | None = None
    for segments in _batch_segments(frames, preset.detect_seconds):
        keyframe_detections = detect(np.stack([segment[-1].pixels for segment in segments]))
        batch = []
        for segment, detections in zip(segments, keyframe_detections, strict=True):
            keyframe = (segment[-1], detections)
            if last_keyframe and len(segment) > 1:
                batch += interpolator.interpolate_segment(last_keyframe, segment[:-1], keyframe)
            batch.append(last_keyframe := keyframe)
        yield batch


def _batch_segments(frames: Iterator[Frame], interval_seconds: float) -> Iterator[list[list[Frame]]]:
    """Yield batches of segments, each ending in a keyframe. The first and last frames are keyframes."""
    segments: list[list[Frame]] = []
    pixel_count, keyframe_seconds = 0, -np.inf
    for frame in frames:
        if not segments or frame.seconds - keyframe_seconds > interval_seconds + 0.03:
            keyframe_seconds = segments[-1][-1].seconds if segments else -np.inf
            if pixel_count >= BATCH_PIXELS:
                yield segments
                segments, pixel_count = [], 0
            segments.append([])
        segments[-1].append(frame)
        pixel_count += frame.pixels.size // 3
    if segments:
        yield segments


class _BoxInterpolator:
    """Interpolates the segments between keyframes, which must be given in time order."""

    def __init__(self, detect: DetectFunction, high_confidence: float) -> None:
        self._detect, self._high_confidence = detect, high_confidence
        self._velocities: dict[Detection, np.ndarray] = {}
        """Of the detections in the latest keyframe, in pixels per second."""

    def interpolate_segment(
        self, start: DetectedFrame, frames: list[Frame], end: DetectedFrame
    ) -> list[DetectedFrame]:
        (start_frame, before), (end_frame, after) = start, end
        duration = end_frame.seconds - start_frame.seconds
        shifts = np.array([self._velocities.get(detection, np.zeros(2)) * duration for detection in before])
        matches = _match_detections(before, after, shifts)
        lost, new = (_list_unmatched(row, matches, self._high_confidence) for row in (before, after))
        # A lost and a new detection may be one subject that is too fast to interpolate, so bisect.
        if frames and lost and new and (_compute_match_costs(lost, new) < MAX_FAST_MATCH_COST).any():
            half = len(frames) // 2
            middle = (frames[half], self._detect(frames[half].pixels[None])[0])
            return [
                *self.interpolate_segment(start, frames[:half], middle),
                middle,
                *self.interpolate_segment(middle, frames[half + 1 :], end),
            ]
        self._velocities = {last: get_centers(last.box - first.box) / duration for first, last in matches}
        fractions = [(frame.seconds - start_frame.seconds) / duration for frame in frames]
        return [
            (frame, [_interpolate_detection(*match, fraction) for match in matches])
            for frame, fraction in zip(frames, fractions, strict=True)
        ]


def _list_unmatched(
    detections: list[Detection], matches: list[Match], high_confidence: float
) -> list[Detection]:
    """Return the high-confidence detections that are in no match and inside no larger box."""
    return [
        detection
        for detection in detections
        if detection.confidence >= high_confidence
        and all(detection not in match for match in matches)
        and not any(
            is_contained(detection, other)
            for other in detections
            if compute_areas(other.box) > compute_areas(detection.box)
        )
    ]


def _compute_match_costs(before: list[Detection], after: list[Detection]) -> np.ndarray:
    """Return costs of shape (len(before), len(after)), infinite where the areas are incompatible."""
    first = np.array([detection.box for detection in before])[:, None]
    second = np.array([detection.box for detection in after])
    has_other_label = np.array([[old.label != new.label for new in after] for old in before])
    has_similar_area = np.abs(np.log(compute_areas(first) / compute_areas(second))) < np.log(MAX_AREA_RATIO)
    costs = compute_box_distances(first, second) + MISMATCH_PENALTY * has_other_label
    return np.where(has_similar_area, costs, np.inf)


def _match_detections(before: list[Detection], after: list[Detection], shifts: np.ndarray) -> list[Match]:
    """`shifts` (len(before), 2) are the displacements predicted at constant velocity."""
    if not (before and after):
        return []
    predicted = [
        replace(detection, box=detection.box + np.tile(shift, 2))
        for detection, shift in zip(before, shifts, strict=True)
    ]
    costs = np.minimum(
        _compute_match_costs(predicted, after), _compute_match_costs(before, after) + MISMATCH_PENALTY
    )
    assignment = zip(*linear_sum_assignment(np.minimum(costs, MAX_MATCH_COST)), strict=True)
    return [(before[row], after[column]) for row, column in assignment if costs[row, column] < MAX_MATCH_COST]


def _interpolate_detection(before: Detection, after: Detection, fraction: float) -> Detection:
    box = before.box + fraction * (after.box - before.box)
    confidence = min(before.confidence, after.confidence)
    return replace(before if fraction < 0.5 else after, box=box, confidence=confidence, mask=None)
