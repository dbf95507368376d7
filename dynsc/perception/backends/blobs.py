"""A connected-component detector for flat-colored subjects on a uniform background of any color."""

import math

import numpy as np
from scipy import ndimage

from dynsc.errors import VideoTooLargeError
from dynsc.perception.backends.protocol import Detection, check_detection_count

MIN_CONTRAST = 32
"""The minimum difference between a subject and the background, in the most different channel."""
MIN_PIXELS = 3
SAME_COLOR_DISTANCE = 40
"""The RGB distance within which two colors belong to one subject."""
MAX_FLAT_DIFFERENCE = 12
"""A pixel is flat if no channel differs from a neighbor's by more than this."""
MIN_FLAT_FRACTION = 0.03
MAX_BOX_COVERAGE = 16
"""The total area of a frame's boxes, in frame areas. It bounds the memory of their masks."""
EIGHT_CONNECTIVITY = np.ones((3, 3), bool)


class BlobDetector:
    labels = frozenset({"shape"})
    identity = ""

    def detect(self, frames: np.ndarray) -> list[list[Detection]]:
        stride = max(1, min(frames.shape[1:3]) // 16)
        # Channels first, because numpy is slow along a last axis of size 3.
        residuals = frames.transpose(0, 3, 1, 2).astype(np.int16, order="C")
        backgrounds = np.median(residuals[..., ::stride, ::stride], axis=(2, 3), keepdims=True)
        residuals -= backgrounds.astype(np.int16)
        return [_detect_blobs(residual) for residual in residuals]


def _detect_blobs(residual: np.ndarray) -> list[Detection]:
    """`residual` (3, H, W) is the frame minus its background color."""
    components, component_count = ndimage.label(np.abs(residual).max(0) > MIN_CONTRAST, EIGHT_CONNECTIVITY)
    blob_ids = np.flatnonzero(np.bincount(components.ravel())[1:] >= MIN_PIXELS) + 1
    check_detection_count(len(blob_ids))
    windows = ndimage.find_objects(components, component_count)
    total_box_area = sum(components[windows[blob_id - 1]].size for blob_id in blob_ids)
    if total_box_area > MAX_BOX_COVERAGE * components.size:
        raise VideoTooLargeError(f"a frame's detections cover more than {MAX_BOX_COVERAGE} times its area")
    detections = []
    for blob_id in blob_ids:
        rows, columns = windows[blob_id - 1]
        crop = residual[:, rows, columns].astype(np.float32)
        segments = _split_by_color(crop, components[rows, columns] == blob_id)
        contrast = np.sqrt((crop * crop).sum(0))
        top, left = rows.start, columns.start
        for segment in segments:
            ys, xs = ndimage.find_objects(segment.view(np.uint8), 1)[0]
            box = np.array([left + xs.start, top + ys.start, left + xs.stop, top + ys.stop], float)
            mask = _estimate_alpha(contrast[ys, xs], segment[ys, xs])
            detections.append(Detection(box, "shape", 1.0, mask, is_touching=len(segments) > 1))
    return detections


def _estimate_alpha(contrast: np.ndarray, segment: np.ndarray) -> np.ndarray:
    """A boundary pixel blends subject and background, so its contrast gives the subpixel coverage."""
    values = contrast[segment]
    interior = values[values >= values.sum() / len(values) * 0.999]
    return np.minimum(contrast * segment / (interior.sum() / len(interior)), 1)


def _split_by_color(crop: np.ndarray, blob_mask: np.ndarray) -> list[np.ndarray]:
    """Return one mask per flat color. A steep gradient has no flat pixels, and is not split."""
    flat_colors = _get_flat_colors(crop, blob_mask)
    if not len(flat_colors) or math.dist(flat_colors.min(0), flat_colors.max(0)) < SAME_COLOR_DISTANCE:
        return [blob_mask]
    colors = _cluster_colors(flat_colors)
    if len(colors) < 2:
        return [blob_mask]
    # Seeds are the pixels close to a cluster's color. Blended pixels take the nearest seed's cluster.
    distances = np.linalg.norm(crop - np.array(colors)[..., None, None], axis=1)
    seeds, clusters = blob_mask & (distances.min(0) < SAME_COLOR_DISTANCE), distances.argmin(0)
    seeds &= np.any(
        [ndimage.binary_opening(seeds & (clusters == k), np.ones((2, 2))) for k in range(len(colors))], 0
    )
    nearest_seeds = ndimage.distance_transform_edt(~seeds, return_distances=False, return_indices=True)
    segments = [blob_mask & (clusters[tuple(nearest_seeds)] == k) for k in range(len(colors))]
    return [segment for segment in segments if segment.sum() >= MIN_PIXELS] or [blob_mask]


def _get_flat_colors(crop: np.ndarray, blob_mask: np.ndarray) -> np.ndarray:
    """Return the colors (N, 3) of the blob's flat pixels."""
    interior = crop[:, 1:-1, 1:-1]
    neighbors = np.array([crop[:, :-2, 1:-1], crop[:, 2:, 1:-1], crop[:, 1:-1, :-2], crop[:, 1:-1, 2:]])
    is_flat = (np.abs(neighbors - interior) <= MAX_FLAT_DIFFERENCE).all((0, 1))
    return interior[:, blob_mask[1:-1, 1:-1] & is_flat].T


def _cluster_colors(colors: np.ndarray) -> list[np.ndarray]:
    """Cluster colors (N, 3) greedily, and return the means of the large clusters."""
    min_size, means = max(2, MIN_FLAT_FRACTION * len(colors)), []
    while len(colors) >= min_size:
        candidates = colors[:: max(1, len(colors) // 8)]
        is_similar = ((colors - candidates[:, None]) ** 2).sum(-1) < SAME_COLOR_DISTANCE**2
        members = is_similar[is_similar.sum(1).argmax()]
        if members.sum() >= min_size:
            means.append(colors[members].mean(0))
        colors = colors[~members]
    return means
