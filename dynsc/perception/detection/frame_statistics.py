"""Whole-frame statistics: sharpness, brightness, repeated frames, motion and cuts."""

from collections import deque

import numpy as np
from PIL import Image

from dynsc.perception.trajectory import BOUNDARY_SECONDS, MOTION_WINDOW_SECONDS, REFERENCE_FPS, FrameQuality
from dynsc.video.clip import Frame
from dynsc.video.cuts import THUMBNAIL_SIZE, CutDetector

SHARPNESS_SIDE = 320
SHARPNESS_STEPS = (1, 2, 4)
REPLAY_RATIO = 0.1
"""A frame is a replay if its squared difference from an earlier frame is under this fraction of its
largest squared difference from the frames between them in the last BOUNDARY_SECONDS."""
REPLAY_HISTORY_FRAMES = 10 * REFERENCE_FPS
NOISE_LEVELS = 1.0
"""A change of a smoothed thumbnail by up to this many intensity levels is not motion."""


class FrameStatistics:
    """Accumulates statistics over a video's frames, in order. See `CutDetector` for `jump_fraction`."""

    def __init__(self, jump_fraction: float | None = None) -> None:
        self.cut_detector = CutDetector(jump_fraction)
        self._peak_intensities: list[float] = []
        self._difference_energy = np.zeros(len(SHARPNESS_STEPS))
        self._history: deque[Frame] = deque(maxlen=REPLAY_HISTORY_FRAMES)
        self._replay_count = 0
        self._windows: deque[list[np.ndarray]] = deque(maxlen=3)
        """The thumbnails of the latest windows of MOTION_WINDOW_SECONDS."""
        self._window_index = -1
        self._speeds: list[float] = []

    def add_frame(self, frame: Frame) -> None:
        image = Image.fromarray(frame.pixels)
        image.thumbnail((SHARPNESS_SIDE, SHARPNESS_SIDE), Image.Resampling.BOX)
        thumbnail = Frame(
            frame.seconds, np.asarray(image.resize(THUMBNAIL_SIZE, Image.Resampling.BOX), np.float32)
        )
        self._peak_intensities.append(float(np.asarray(image).max()) / 255)
        self._difference_energy += _compute_difference_energy(image)
        self.cut_detector.add_thumbnail(thumbnail.pixels)
        self._replay_count += self._is_replay(thumbnail)
        self._history.append(thumbnail)
        self._update_motion(thumbnail)

    def _is_replay(self, thumbnail: Frame) -> bool:
        if not self._history:
            return False
        differences = np.array([frame.pixels for frame in self._history])[::-1] - thumbnail.pixels
        squares = np.einsum("nhwc,nhwc->n", differences, differences)
        ages = thumbnail.seconds - np.array([frame.seconds for frame in self._history])[::-1]
        is_recent = ages <= max(BOUNDARY_SECONDS + 0.005, ages[0])
        return bool((squares < REPLAY_RATIO * np.maximum.accumulate(squares * is_recent)).any())

    def _update_motion(self, thumbnail: Frame) -> None:
        window_index = int(thumbnail.seconds / MOTION_WINDOW_SECONDS + 0.01)
        if window_index > self._window_index:
            if len(self._windows) > 1:
                before, after = (np.mean(self._windows[index], axis=0) for index in (-2, -1))
                self._speeds.append(_estimate_displacement(before, after) / MOTION_WINDOW_SECONDS)
            self._windows.append([])
            self._window_index = window_index
        self._windows[-1].append(thumbnail.pixels)

    @property
    def quality(self) -> FrameQuality:
        fine, middle, coarse = self._difference_energy
        # White noise adds equally to all three energies, and cancels. The 0.05 term scores pure noise 0.
        growth = (coarse - middle + 0.05 * fine) / (middle - fine) if middle > fine else np.inf
        return FrameQuality(
            # The growth is 2 across a step edge, less in fine texture, and 4 along a linear gradient.
            sharpness=float(np.clip(1 - growth / 4, 0, 1)),
            # Peak intensity, so that a bright subject on a black background does not count as dark.
            brightness=float(np.quantile(self._peak_intensities, 0.75)),
            novelty=1 - self._replay_count / len(self._peak_intensities),
            motion=float(np.median(self._speeds or [0])),
        )


def _compute_difference_energy(image: Image.Image) -> np.ndarray:
    """Return the luma's mean squared difference at each of SHARPNESS_STEPS. Codecs subsample the chroma."""
    luma = np.asarray(image.convert("L"), np.float32)
    return np.array(
        [
            sum(
                np.square(plane[step:] - plane[:-step]).mean()
                for plane in (luma, luma.T)
                if len(plane) > step
            )
            for step in SHARPNESS_STEPS
        ]
    )


def _estimate_displacement(before: np.ndarray, after: np.ndarray) -> float:
    """Return the mean normal flow between two thumbnails (H, W, 3), in frame diagonals.

    A change of exposure, as in a fade or a flicker, is removed first.
    """
    before, after = (thumbnail - thumbnail.mean((0, 1)) for thumbnail in (before, after))
    before = before * np.sqrt(np.square(after).mean((0, 1)) / (np.square(before).mean((0, 1)) + 1e-6))
    change = np.maximum(np.abs(after - before) - NOISE_LEVELS, 0).mean()
    gradient = np.hypot(*np.gradient(after, axis=(0, 1))).mean()
    return float(change / (gradient + 0.1) / np.hypot(*THUMBNAIL_SIZE))
