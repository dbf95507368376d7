"""Local template matching of one frame's box in another frame."""

import numpy as np
from PIL import Image

from dynsc.perception.boxes import get_sizes

GRID_CELLS = 12
"""A box is resampled to a square grid with this many cells per side."""
SEARCH_RADIUS = 3
"""In cells, around the predicted box."""
NOISE_STD = 4.0
"""In intensity levels. It regularizes the mismatch of low-contrast boxes."""
_SHIFTS = (
    np.mgrid[-SEARCH_RADIUS : SEARCH_RADIUS + 1, -SEARCH_RADIUS : SEARCH_RADIUS + 1][::-1].reshape(2, -1).T
)
_TAPER = np.sin(np.linspace(0, np.pi, GRID_CELLS + 2)[1:-1])
_WEIGHTS = np.repeat(np.outer(_TAPER, _TAPER), 3) / (3 * _TAPER.sum() ** 2)
"""Highest at the center, because a box's border is mostly background."""


def match_template(
    source: Image.Image, source_box: np.ndarray, target: Image.Image, predicted_box: np.ndarray
) -> tuple[float, np.ndarray]:
    """Search for `source_box` of `source` around `predicted_box` in `target`.

    Returns:
        The lowest mismatch, from 0 (identical pixels) to 1 (unrelated pixels), and the box that has it.
    """
    template, region = (
        _resample_box(source, source_box, 0),
        _resample_box(target, predicted_box, SEARCH_RADIUS),
    )
    windows = np.lib.stride_tricks.sliding_window_view(region, template.shape).reshape(-1, template.size)
    errors = np.square(windows - template.ravel()) @ _WEIGHTS
    # On a uniform background all shifts have equal errors. The shift penalty keeps noise from deciding.
    best = int((errors + np.square(_SHIFTS).sum(1) / SEARCH_RADIUS).argmin())
    shift = _SHIFTS[best] * get_sizes(predicted_box) / GRID_CELLS
    mismatch = errors[best] / (windows[best].var() + template.var() + NOISE_STD**2)
    return min(float(mismatch), 1.0), predicted_box + np.tile(shift, 2)


def _resample_box(image: Image.Image, box: np.ndarray, margin_cells: int) -> np.ndarray:
    """Return the box's grid with a margin on each side. Cells outside the frame replicate its edge."""
    cell_size, side = get_sizes(box) / GRID_CELLS, GRID_CELLS + 2 * margin_cells
    origin = (box[:2] - margin_cells * cell_size).clip((1 - side) * cell_size, image.size - cell_size)
    first = np.ceil(-origin / cell_size - 1e-6).clip(0, side - 1).astype(int)
    last = np.floor((image.size - origin) / cell_size + 1e-6).clip(first + 1, side).astype(int)
    corners = [*(origin + first * cell_size), *(origin + last * cell_size)]
    left, top, right, bottom = np.clip(corners, 0, image.size * 2)
    columns, rows = last - first
    grid = image.resize((columns, rows), Image.Resampling.BILINEAR, (left, top, right, bottom))
    padding = [*zip(first[::-1], side - last[::-1], strict=True), (0, 0)]
    return np.pad(np.asarray(grid, np.float32), padding, "edge")
