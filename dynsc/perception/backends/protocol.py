"""The interfaces of detectors and embedders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from dynsc.errors import VideoTooLargeError

NMS_IOU = 0.7
"""The IoU threshold of class-agnostic non-maximum suppression."""
MAX_DETECTIONS = 300
"""Per frame."""


def check_detection_count(detection_count: int) -> None:
    if detection_count > MAX_DETECTIONS:
        raise VideoTooLargeError(
            f"a frame has {detection_count:,} detections, and the limit is {MAX_DETECTIONS}"
        )


@dataclass(frozen=True, eq=False)
class Detection:
    box: np.ndarray
    """Left, top, right, bottom, in the frame's pixels."""
    label: str
    confidence: float
    mask: np.ndarray | None = None
    """The subject's alpha in each pixel of `window`."""
    is_touching: bool = False
    """Whether it touches another subject, or is occluded by one."""
    occluders: Sequence[np.ndarray] = ()
    """The boxes of the subjects in front of it. `mask` already excludes them."""
    occluded_fraction: float = 0.0
    """The fraction of the box that `occluders` cover."""

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and the columns that the box covers."""
        left, top, right, bottom = self.box.tolist()
        return slice(int(top), math.ceil(bottom)), slice(int(left), math.ceil(right))

    def estimate_mask(self) -> np.ndarray:
        """Return `mask` or, without one, a soft superellipse inside the box minus the occluders."""
        if self.mask is not None:
            return self.mask
        y, x = (indices + 0.5 for indices in np.ogrid[self.window])
        left, top, right, bottom = self.box
        u, v = (2 * x - left - right) / (right - left), (2 * y - top - bottom) / (bottom - top)
        mask = np.clip(4 * (1.15 - np.abs(u) ** 3 - np.abs(v) ** 3), 0, 1)
        for left, top, right, bottom in self.occluders:
            mask *= ~((left <= x) & (x <= right) & (top <= y) & (y <= bottom))
        return mask


class Detector(Protocol):
    labels: frozenset[str]
    identity: str
    """A hash of the loaded weights and their dtype. Empty if there are no weights."""

    def detect(self, frames: np.ndarray) -> list[list[Detection]]:
        """Return the detections in each of the RGB uint8 frames (N, H, W, 3). Calls are stateless."""


class Embedder(Protocol):
    identity: str
    """See `Detector.identity`."""

    def embed(self, subjects: Sequence[tuple[np.ndarray, Detection]]) -> np.ndarray:
        """Return unit vectors (N, D) for (frame, detection) pairs."""


@runtime_checkable
class PatchEmbedder(Protocol):
    def embed_patches(self, frames: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """Return (N, rows * columns, D) for RGB uint8 frames (N, H, W, 3), resized to the patch `grid`."""
