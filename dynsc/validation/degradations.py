"""Degradations that hide events, and must not raise the reward. Each maps frames to frames (T, H, W, 3)."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter


def _blur_frames(frames: np.ndarray) -> np.ndarray:
    blur = ImageFilter.GaussianBlur(max(3, frames.shape[2] / 100))
    return np.stack([np.asarray(Image.fromarray(frame).filter(blur)) for frame in frames])


DEGRADATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "frozen": lambda frames: np.repeat(frames[:1], len(frames), 0),
    "blurred": _blur_frames,
    "darkened": lambda frames: frames // 4,
    "looped": lambda frames: frames[np.arange(len(frames)) % (len(frames) // 4)],
    "stuttering": lambda frames: frames[np.arange(len(frames)) % 2],
    "emptied": lambda frames: np.full_like(frames, 20),
}
