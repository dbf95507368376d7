"""Cut detection from the differences between consecutive frames' thumbnails.

A cut is either a large median change, or a jump: an isolated spike of the mean change, as in a dark or
letterboxed video. A disappearing subject also causes a jump, but in a small fraction of the frame.
Flashes, and changes that preserve the image's structure (such as lighting), are not cuts.
"""

from collections import deque

import numpy as np

THUMBNAIL_SIZE = (32, 24)
MIN_SPIKE_RATIO = 2.5
"""The minimum ratio of a cut's change to that of the neighboring frames."""
MIN_CUT_CHANGE = 12
"""The minimum median change, in intensity levels, of a cut that is not a jump."""
MIN_JUMP_CHANGE = 2
"""The minimum mean change of a jump."""
JUMP_RADIUS = 4
"""A jump is compared with this many frames on each side, enough to span a slower source's repeated frames."""
BLACK_LEVEL = 3
"""The maximum intensity of letterbox bars."""
MIN_CONTENT_FRACTION = 0.25
"""The minimum fraction of the frame that letterbox bars are assumed to leave."""
MIN_RELATIVE_CHANGE = 0.1
"""A pixel counts as changed from this fraction of the image's mean brightness."""
FLASH_FRAMES = 3
"""The maximum length of a flash."""
FLASH_RESIDUAL = 0.4
"""The maximum difference between the frames before and after a flash, relative to its mean change."""
MAX_REPEAT_CHANGE = 0.5
"""A frame with a smaller mean change repeats the previous one."""
SAME_SCENE_CORRELATION = 0.3
"""The correlation of clipped gradients above which two thumbnails show one scene."""
MAX_SHIFT = 2
"""That correlation is maximized over translations of up to this many pixels."""


class CutDetector:
    """Accumulates a video's RGB thumbnails (H, W, 3) in order. Their dtype must be signed."""

    def __init__(self, jump_fraction: float | None) -> None:
        """A jump is a cut if it changes at least `jump_fraction` of the frame. With None, it never is.

        Only with a positive `jump_fraction` are changes that preserve the image's structure excluded.
        """
        self._jump_fraction = jump_fraction
        self._medians: list[float] = []
        self._means: list[float] = []
        self._jumps: list[int] = []
        """The indices of the frames that are cuts if their change is an isolated spike."""
        self._excluded: set[int] = set()
        self._recent: deque[np.ndarray] = deque(maxlen=FLASH_FRAMES + 1)

    def add_thumbnail(self, thumbnail: np.ndarray) -> None:
        frame_index, before = len(self._means), self._recent[-1] if self._recent else thumbnail
        # Over the three channels. Sorting finds their median four times as fast as np.median does.
        sums = np.sort(np.einsum("hwc->hw", np.abs(thumbnail - before)), axis=None)
        self._medians.append(float(sums[len(sums) // 2 - 1] + sums[len(sums) // 2]) / 6)
        self._means.append(float(sums.sum()) / thumbnail.size)
        if self._means[-1] >= MIN_JUMP_CHANGE:
            self._excluded.update(self._find_flash(thumbnail))
            fraction = self._jump_fraction
            is_jump = fraction is not None and (
                not fraction or _compute_changed_fraction(before, thumbnail) >= fraction
            )
            if is_jump:
                self._jumps.append(frame_index)
            is_candidate = is_jump or self._medians[-1] >= MIN_CUT_CHANGE
            if fraction and is_candidate and _correlate_structure(before, thumbnail) > SAME_SCENE_CORRELATION:
                self._excluded.add(frame_index)
        self._recent.append(thumbnail)

    def _find_flash(self, thumbnail: np.ndarray) -> range:
        """Return the indices of the flash that ends with `thumbnail`, including its own, if there is one."""
        frame_index = len(self._means) - 1
        for age in range(2, len(self._recent) + 1):
            onset = frame_index - age + 1
            if np.abs(thumbnail - self._recent[-age]).mean() < FLASH_RESIDUAL * self._means[onset]:
                return range(onset, frame_index + 1)
        return range(0)

    @property
    def cuts(self) -> list[int]:
        """The first frame index of every shot but the first."""
        means = self._means
        large = [
            frame_index
            for frame_index, change in enumerate(self._medians)
            if change >= MIN_CUT_CHANGE and change > MIN_SPIKE_RATIO * self._get_baseline_change(frame_index)
        ]
        isolated = [
            frame_index
            for frame_index in self._jumps
            if means[frame_index]
            > MIN_SPIKE_RATIO
            * max((means[each] for each in self._list_neighbors(frame_index, JUMP_RADIUS)), default=0)
        ]
        return sorted({*large, *isolated} - self._excluded)

    def _get_baseline_change(self, frame_index: int) -> float:
        """Return the neighbors' median change, ignoring the repeated frames of a slower source."""
        nearest = self._list_neighbors(frame_index, 2)
        moving = [each for each in nearest if self._means[each] >= MAX_REPEAT_CHANGE]
        counted = moving if len(moving) > 1 else nearest
        return float(np.median([self._medians[each] for each in counted] or [0]))

    def _list_neighbors(self, frame_index: int, radius: int) -> list[int]:
        """The first frame has no change, so it is excluded."""
        frames = range(max(1, frame_index - radius), min(frame_index + radius + 1, len(self._means)))
        return [each for each in frames if each != frame_index]


def _correlate_structure(before: np.ndarray, after: np.ndarray) -> float:
    """Return 0 for unrelated thumbnails and 1 for one scene in any lighting, ignoring letterbox bars."""
    is_content = np.maximum(before, after).mean(-1) > BLACK_LEVEL
    is_inside = is_content[:-1, :-1] & is_content[1:, :-1] & is_content[:-1, 1:]
    first, second = (_clip_gradients(each.mean(-1)) * is_inside for each in (before, after))
    padded = np.pad(second, [(0, 0), (MAX_SHIFT, MAX_SHIFT), (MAX_SHIFT, MAX_SHIFT)])
    shifted = np.lib.stride_tricks.sliding_window_view(padded, first.shape)[0]
    products = np.einsum("yxchw,chw->yx", shifted, first)
    return float(products.max() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-6))


def _clip_gradients(luma: np.ndarray) -> np.ndarray:
    """Return gradients (2, H - 1, W - 1), clipped so that strong edges do not dominate a correlation."""
    gradients = np.stack([luma[1:, :-1], luma[:-1, 1:]]) - luma[:-1, :-1]
    limit = max(float(np.abs(gradients).mean()), 1.0)
    gradients = gradients.clip(-limit, limit)
    return gradients - gradients.mean((1, 2), keepdims=True)


def _compute_changed_fraction(before: np.ndarray, after: np.ndarray) -> float:
    """Return the changed fraction of the area inside any letterbox bars. Global flicker does not count."""
    brightness = np.maximum(before, after).mean(-1)
    is_content = brightness > BLACK_LEVEL
    if not is_content.any():
        return 0.0
    change = (after - before)[is_content]
    is_changed = (
        np.abs(change - np.median(change, axis=0)).mean(-1)
        >= MIN_RELATIVE_CHANGE * brightness[is_content].mean()
    )
    return is_changed.sum() / max(is_content.sum(), MIN_CONTENT_FRACTION * is_content.size)
