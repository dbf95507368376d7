"""The term `motion`: the mean speed of textured blocks, in frame diagonals per second, by block matching.

It is insensitive to flicker, noise and camera shake, which also change pixels.
"""

import math
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from dynsc.rewards.registry import RewardContext, Term, TermInput
from dynsc.video.clip import limit_frame_rate

FPS = 8
BLOCK_SIDE, BLOCK_COUNT = 8, 144
SEARCH_RADIUS = 7
"""In pixels of the downscaled frame. It corresponds to about 0.4 diagonals per second."""
MIN_TEXTURE_STD = 3
"""The minimum standard deviation of a matched block's intensity."""
MAX_ERROR_RATIO = 0.25
"""A match counts only if its error is under this fraction of the median error over all shifts."""
SMOOTHING_STEPS = FPS // 2
"""Steps over which velocities are averaged as vectors, so that camera shake cancels."""
_SHIFTS = np.arange(-SEARCH_RADIUS, SEARCH_RADIUS + 1)
_DISTANCES = np.hypot(_SHIFTS[:, None], _SHIFTS).ravel()
_BOX_FILTER = np.mean(
    [np.eye(len(_SHIFTS), BLOCK_SIDE + 2 * SEARCH_RADIUS, k) for k in range(BLOCK_SIDE)], axis=0
)
"""Takes the mean over a block's side, at each shift."""


def create_terms(context: RewardContext) -> list[Term]:
    return [Term("motion", _compute_motion)]


def _compute_motion(sample: TermInput) -> float:
    velocities, textured_counts = [], []
    frames = (
        (frame.seconds, _downscale_frame(frame.pixels)) for frame in limit_frame_rate(sample.frames, FPS)
    )
    for (start, before), (end, after) in pairwise(frames):
        is_textured = _extract_blocks(before, BLOCK_SIDE).std((2, 3)) >= MIN_TEXTURE_STD
        shifts = np.zeros((*is_textured.shape, 2))
        shifts[is_textured] = _estimate_shifts(_compute_match_errors(before, after, is_textured))
        velocities.append(shifts.reshape(-1, 2) / math.hypot(*before.shape) / (end - start))
        textured_counts.append(is_textured.sum())
    if not any(textured_counts):
        return 0.0
    smoothed = sliding_window_view(np.array(velocities), min(SMOOTHING_STEPS, len(velocities)), axis=0).mean(
        -1
    )
    return float(np.linalg.norm(smoothed, axis=-1).sum(1).mean() / np.mean(textured_counts))


def _downscale_frame(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    side = math.sqrt(height * width / BLOCK_COUNT)
    size = (BLOCK_SIDE * math.ceil(width / side), BLOCK_SIDE * math.ceil(height / side))
    return np.asarray(Image.fromarray(pixels).convert("F").resize(size, Image.Resampling.BILINEAR), float)


def _extract_blocks(image: np.ndarray, side: int) -> np.ndarray:
    """Return a (side, side) window at each block's position."""
    return sliding_window_view(image, (side, side))[::BLOCK_SIDE, ::BLOCK_SIDE]


def _compute_match_errors(before: np.ndarray, after: np.ndarray, is_textured: np.ndarray) -> np.ndarray:
    """Return one minus the normalized cross-correlation at each shift, which is invariant to flicker."""
    blocks = _extract_blocks(before, BLOCK_SIDE)[is_textured]
    blocks -= blocks.mean((1, 2), keepdims=True)
    blocks /= blocks.std((1, 2), keepdims=True)
    regions = _extract_blocks(np.pad(after, SEARCH_RADIUS, mode="edge"), BLOCK_SIDE + 2 * SEARCH_RADIUS)[
        is_textured
    ]
    products = (
        np.einsum("byxij,bij->byx", sliding_window_view(regions, (BLOCK_SIDE, BLOCK_SIDE), (1, 2)), blocks)
        / BLOCK_SIDE**2
    )
    mean, square = (_BOX_FILTER @ each @ _BOX_FILTER.T for each in (regions, regions**2))
    return 1 - products / np.sqrt(square - mean**2 + 1e-6)


def _estimate_shifts(errors: np.ndarray) -> np.ndarray:
    """Return each block's subpixel displacement (blocks, 2)."""
    flat = errors.reshape(len(errors), len(_DISTANCES))
    # A straight edge matches at any shift along itself (the aperture problem), so prefer small shifts.
    y, x = np.unravel_index((flat + 1e-3 * _DISTANCES).argmin(1), errors.shape[1:])
    block_indices, errors = np.arange(len(errors)), np.pad(errors, ((0, 0), (1, 1), (1, 1)), mode="reflect")
    best = errors[block_indices, y + 1, x + 1]
    offset_y = _interpolate_minimum(
        errors[block_indices, y, x + 1], best, errors[block_indices, y + 2, x + 1]
    )
    offset_x = _interpolate_minimum(
        errors[block_indices, y + 1, x], best, errors[block_indices, y + 1, x + 2]
    )
    shifts = np.stack([_SHIFTS[y] + offset_y, _SHIFTS[x] + offset_x], axis=1)
    return shifts * (best < MAX_ERROR_RATIO * np.median(flat, axis=1))[:, None]


def _interpolate_minimum(left: np.ndarray, middle: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the vertex of the parabola through three errors, limited so that its error is not negative."""
    curvature = np.maximum(left + right - 2 * middle, 1e-3)
    max_offset = np.minimum(np.sqrt(2 * np.maximum(middle - 1e-4, 0) / curvature), 0.5)
    return np.clip((left - right) / (2 * curvature), -max_offset, max_offset)
