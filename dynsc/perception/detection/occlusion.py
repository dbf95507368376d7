"""Filtering one frame's detections, and estimating which of them occlude which."""

from dataclasses import replace

import numpy as np

from dynsc.perception.backends.protocol import Detection
from dynsc.perception.boxes import compute_areas, compute_intersections
from dynsc.perception.presets import Preset

TOUCHING_OVERLAP, CONTAINED_OVERLAP, ENCLOSED_OVERLAP = 0.2, 0.7, 0.9
"""Thresholds on the fraction of a box's area that another box covers."""
HIGH_CONFIDENCE_AREA_FACTOR = 0.7
"""A high-confidence box is kept down to this fraction of the minimum area, so that the track of a receding
subject ends below the minimum and its end is not an event."""


def is_contained(inner: Detection, outer: Detection) -> bool:
    return bool(compute_intersections(inner.box, outer.box) > CONTAINED_OVERLAP * compute_areas(inner.box))


def filter_detections(detections: list[Detection], preset: Preset, frame_area: int) -> list[Detection]:
    """Drop small boxes, and low-confidence boxes inside a more confident one (its parts or duplicates)."""
    kept: list[Detection] = []
    for detection in sorted(detections, key=lambda detection: -detection.confidence):
        is_confident = detection.confidence >= preset.sure_confidence
        min_area = preset.tiny * frame_area * (HIGH_CONFIDENCE_AREA_FACTOR if is_confident else 1)
        if compute_areas(detection.box) < min_area:
            continue
        if is_confident or not any(is_contained(detection, other) for other in kept):
            kept.append(detection)
    return kept


def estimate_occlusion(detections: list[Detection]) -> list[Detection]:
    """Set each detection's occluders: overlapping boxes with a lower bottom edge and over half its area."""
    boxes, results = np.array([detection.box for detection in detections]), []
    for detection in detections:
        area = compute_areas(detection.box)
        is_in_front = (boxes[:, 3] > detection.box[3]) & (compute_areas(boxes) > area / 2)
        overlaps = compute_intersections(boxes, detection.box) / area * is_in_front
        # A box that encloses a detected subject, such as a rider's or a table's, does not occlude it.
        overlaps[overlaps > ENCLOSED_OVERLAP] = 0
        fraction = min(float(overlaps.sum()), ENCLOSED_OVERLAP)
        results.append(
            replace(
                detection,
                occluders=list(boxes[overlaps > 0]),
                occluded_fraction=fraction,
                is_touching=fraction > TOUCHING_OVERLAP,
            )
        )
    return results
