"""An embedder for flat shapes: angular moments of the outline, concatenated with color features.

It is invariant to translation, scale and rotation.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from dynsc.perception.backends.protocol import Detection
from dynsc.perception.trajectory import normalize_embeddings

MOMENT_ORDERS = np.arange(2, 7)
"""An outline with k corners has a large angular moment of order k."""
MOMENT_WEIGHTS = np.array([1.5, 2.2, 3.2, 4.0, 3.0])
"""Higher orders have smaller moments. These weights make common polygons equidistant from a circle."""
DISPERSION_WEIGHT = 2.0
COLOR_BIN_CENTERS = np.linspace(-20, 275, 5)
COLOR_BIN_WIDTH = 80.0


class OutlineEmbedder:
    identity = ""

    def embed(self, subjects: Sequence[tuple[np.ndarray, Detection]]) -> np.ndarray:
        masks = [detection.estimate_mask() for _, detection in subjects]
        coordinates = [mask.nonzero() for mask in masks]
        # All subjects' pixels are concatenated, because a separate pass per small subject is slow.
        subject_indices = np.repeat(np.arange(len(masks)), [len(rows) for rows, _ in coordinates])
        rows, columns = np.concatenate(coordinates, axis=1)
        alphas = np.concatenate(
            [mask[indices] for mask, indices in zip(masks, coordinates, strict=True)], dtype=float
        )
        pixels = np.concatenate(
            [
                frame[detection.window][indices]
                for (frame, detection), indices in zip(subjects, coordinates, strict=True)
            ]
        )
        weights = sparse.csr_array(
            (alphas, (subject_indices, np.arange(len(alphas)))), (len(masks), len(alphas))
        )
        interior_weights = weights.power(8)  # boundary pixels are blended with the background
        colors = interior_weights @ pixels / np.maximum(interior_weights.sum(1), 1e-9)[:, None]
        features = [
            _compute_shape_features(columns + 1j * rows, subject_indices, weights),
            _compute_color_features(colors),
        ]
        return normalize_embeddings(np.hstack([normalize_embeddings(part) for part in features]))


def _compute_color_features(colors: np.ndarray) -> np.ndarray:
    """Return a constant and a soft RGB histogram for each of the colors (N, 3).

    The histogram's distance saturates for dissimilar colors. The constant sets that maximum to about the
    distance between a circle and a triangle, so that color and shape have equal weight.
    """
    channels = np.exp(-(((colors[..., None] - COLOR_BIN_CENTERS) / COLOR_BIN_WIDTH) ** 2))
    histograms = np.einsum("nr,ng,nb->nrgb", *channels.transpose(1, 0, 2)).reshape(len(colors), -1)
    return np.hstack([np.ones((len(colors), 1)), normalize_embeddings(histograms)])


def _compute_shape_features(
    points: np.ndarray, subject_indices: np.ndarray, weights: sparse.csr_array
) -> np.ndarray:
    """`points` (P,) are complex pixel coordinates, and `weights` (N, P) is each subject's alpha in them."""
    area = np.maximum(weights.sum(1), 1e-9)
    points = points - (weights @ points / area)[subject_indices]
    radii = np.maximum(np.abs(points), 1e-9)
    inertia, directions = np.maximum(weights @ radii**2, 1e-9), points / radii
    moments = np.abs([weights @ (radii**2 * directions**order) for order in MOMENT_ORDERS]) / inertia
    dispersion = 1 - area**2 / (2 * np.pi * (inertia + area / 6))  # 0 for a disc, more for a ring or a bar
    return np.column_stack([np.ones(len(area)), DISPERSION_WEIGHT * dispersion, MOMENT_WEIGHTS * moments.T])
