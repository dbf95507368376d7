"""The detection pass over a video. It keeps each frame's boxes and embeddings, and no pixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dynsc.perception.backends.protocol import Detection, Detector, Embedder, check_detection_count
from dynsc.perception.boxes import compute_areas, get_centers
from dynsc.perception.detection.frame_statistics import FrameStatistics
from dynsc.perception.detection.keyframes import detect_batches
from dynsc.perception.detection.occlusion import estimate_occlusion, filter_detections
from dynsc.perception.presets import Preset
from dynsc.perception.trajectory import REFERENCE_FPS, FrameQuality
from dynsc.video.clip import Frame

EDGE_MARGIN_FRACTION = 0.01
"""A neural detector's box touches a frame edge within this fraction of the frame. `blobs` has no margin."""
MIN_EDGE_MARGIN_PIXELS = 1.0
CUT_JUMP_FRACTION = 0.5
"""A jump in a smaller fraction of the frame is a subject's event, which a cut would hide. On the uniform
background that `blobs` needs, that is true of every jump."""


@dataclass(frozen=True, eq=False)
class Observation:
    """One detection with its embedding. Coordinates are in the sampled frame's pixels."""

    frame_index: int
    seconds: float
    box: np.ndarray
    center: np.ndarray
    area: float
    """The visible area."""
    label: str
    confidence: float
    embedding: np.ndarray
    touched_edges: np.ndarray
    """(4,) whether it touches the left, top, right and bottom edge of the frame."""
    is_fully_visible: bool
    """Whether it touches neither a frame edge nor another subject."""


@dataclass(frozen=True)
class VideoObservations:
    frame_size: np.ndarray
    """The width and height of the sampled frames."""
    times: np.ndarray
    observations: list[list[Observation]]
    """By frame index."""
    cuts: list[int]
    """The first frame index of every shot but the first."""
    quality: FrameQuality

    @cached_property
    def period(self) -> float:
        """The mean interval between sampled frames, in seconds."""
        intervals = np.diff(self.times)
        return float(intervals.mean()) if len(intervals) else 1 / REFERENCE_FPS

    @cached_property
    def shots(self) -> list[range]:
        return [range(*ends) for ends in zip([0, *self.cuts], [*self.cuts, len(self.times)], strict=True)]

    @cached_property
    def boxes(self) -> list[np.ndarray]:
        """The boxes (N, 4) of each frame's observations."""
        return [np.array([each.box for each in row]).reshape(-1, 4) for row in self.observations]

    def get_shot(self, frame_index: int) -> range:
        return self.shots[np.searchsorted(self.cuts, frame_index, side="right")]


def detect_and_embed(
    frames: Iterator[Frame], detector: Detector, embedder: Embedder, preset: Preset
) -> VideoObservations:
    """Detect and embed the subjects of the sampled `frames`, and measure the whole frames, in one pass."""
    is_neural = preset.has_neural_detector

    def detect_subjects(pixels: np.ndarray) -> list[list[Detection]]:
        rows, frame_area = detector.detect(pixels), pixels[0].size // 3
        check_detection_count(max(map(len, rows)))
        return [filter_detections(row, preset, frame_area) for row in rows] if is_neural else rows

    statistics = FrameStatistics(CUT_JUMP_FRACTION if is_neural else None)
    times: list[float] = []
    observations: list[list[Observation]] = []
    for batch in detect_batches(frames, detect_subjects, preset):
        size = np.array(batch[0][0].pixels.shape[1::-1])
        margin = np.maximum(EDGE_MARGIN_FRACTION * size, MIN_EDGE_MARGIN_PIXELS) if is_neural else np.zeros(2)
        if is_neural:
            batch = [(frame, estimate_occlusion(detections)) for frame, detections in batch]
        subjects = [(frame.pixels, detection) for frame, detections in batch for detection in detections]
        embeddings = iter(embedder.embed(subjects) if subjects else ())
        for frame, detections in batch:
            statistics.add_frame(frame)
            observations.append(
                [
                    _create_observation(len(times), frame.seconds, detection, next(embeddings), size, margin)
                    for detection in detections
                ]
            )
            times.append(frame.seconds)
    cuts = statistics.cut_detector.cuts
    return VideoObservations(size, np.array(times), observations, cuts, statistics.quality)


def _create_observation(
    frame_index: int,
    seconds: float,
    detection: Detection,
    embedding: np.ndarray,
    frame_size: np.ndarray,
    edge_margin: np.ndarray,
) -> Observation:
    box, mask = detection.box, detection.mask
    if mask is None:
        area, center = float(compute_areas(box)) * (1 - detection.occluded_fraction), get_centers(box)
    else:
        area = float(mask.sum())
        moments = [weights @ np.arange(len(weights)) for weights in (mask.sum(0), mask.sum(1))]
        center = box[:2] + 0.5 + np.array(moments) / area
    touched_edges = np.concatenate([box[:2] <= edge_margin, box[2:] >= frame_size - edge_margin])
    return Observation(
        frame_index=frame_index,
        seconds=seconds,
        box=box,
        center=center,
        area=area,
        label=detection.label,
        confidence=detection.confidence,
        embedding=embedding,
        touched_edges=touched_edges,
        is_fully_visible=not (detection.is_touching or touched_edges.any()),
    )
