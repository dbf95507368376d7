"""Geometry of boxes of shape (..., 4): left, top, right, bottom. Arguments broadcast."""

import numpy as np


def get_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the widths and heights, (..., 2)."""
    return boxes[..., 2:] - boxes[..., :2]


def get_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the centers' x and y, (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return get_sizes(boxes).prod(-1)


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the areas of the boxes' intersections."""
    sizes = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return np.maximum(sizes, 0).prod(-1)


def compute_box_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the center offset in box sizes, plus a scale penalty: 0 for equal boxes, 1 for adjacent ones."""
    sizes = np.maximum(get_sizes(first), get_sizes(second))
    sizes = np.maximum(sizes, sizes.max(-1, keepdims=True) / 2)  # a thin box may move more than its width
    offsets = np.linalg.norm((get_centers(first) - get_centers(second)) / sizes, axis=-1)
    return offsets + np.abs(np.log(get_sizes(first).max(-1) / get_sizes(second).max(-1))) / 3
