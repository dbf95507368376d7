"""The measures that need no model: temporal flickering, motion smoothness and dynamic degree.

Each class takes a video's frames in order through `add_frame`, and holds at most three of them.
"""

__lazy_modules__ = ["cv2"]

from collections import deque
from statistics import fmean

import cv2
import numpy as np

from dynsc.video.clip import Frame

FLOW_SIDE = 256
"""Optical flow is estimated with the frames' shorter side resized to this many pixels."""
SAMPLING_FPS = 8
MIN_DYNAMIC_FLOW = 6.0
"""VBench's threshold on the largest flow between sampled frames, in pixels at a shorter side of 256."""
LARGEST_FLOW_FRACTION = 0.05
MIN_DYNAMIC_FRACTION = 0.25
"""The number of transitions that must exceed MIN_DYNAMIC_FLOW, as a fraction of the sampled frames."""


class FrameSampler:
    """Selects every n-th frame, with the n that gives about SAMPLING_FPS at the video's initial rate."""

    def __init__(self) -> None:
        self._frame_count, self._first_seconds, self._stride = 0, 0.0, 1

    def select_frame(self, frame: Frame) -> bool:
        index, self._frame_count = self._frame_count, self._frame_count + 1
        if index == 0:
            self._first_seconds = frame.seconds
        elif index == 1 and frame.seconds > self._first_seconds:
            fps = round(1 / (frame.seconds - self._first_seconds))
            self._stride = max(1, round(fps / SAMPLING_FPS))
        return index % self._stride == 0


class TemporalFlickering:
    def __init__(self) -> None:
        self._previous: np.ndarray | None = None
        self._errors: list[float] = []

    def add_frame(self, frame: Frame) -> None:
        if self._previous is not None:
            self._errors.append(_compute_mean_absolute_error(self._previous, frame.pixels))
        self._previous = frame.pixels

    def compute_result(self) -> float | None:
        return 1 - fmean(self._errors) / 255 if self._errors else None


class MotionSmoothness:
    def __init__(self) -> None:
        self._frames: deque[np.ndarray] = deque()
        self._errors: list[float] = []

    def add_frame(self, frame: Frame) -> None:
        self._frames.append(frame.pixels)
        if len(self._frames) == 3:
            before, middle, after = self._frames.popleft(), self._frames.popleft(), self._frames[0]
            self._errors.append(_compute_mean_absolute_error(_interpolate_midpoint(before, after), middle))

    def compute_result(self) -> float | None:
        return 1 - fmean(self._errors) / 255 if self._errors else None


class DynamicDegree:
    def __init__(self) -> None:
        self._sampler = FrameSampler()
        self._previous: np.ndarray | None = None
        self._is_dynamic: list[bool] = []

    def add_frame(self, frame: Frame) -> None:
        if not self._sampler.select_frame(frame):
            return
        current = _convert_to_flow_input(frame.pixels)
        if self._previous is not None:
            magnitudes = np.linalg.norm(_estimate_flow(self._previous, current), axis=-1).ravel()
            count = int(len(magnitudes) * LARGEST_FLOW_FRACTION)
            self._is_dynamic.append(bool(np.partition(magnitudes, -count)[-count:].mean() > MIN_DYNAMIC_FLOW))
        self._previous = current

    def compute_result(self) -> float | None:
        if not self._is_dynamic:
            return None
        sampled_count = len(self._is_dynamic) + 1
        return float(sum(self._is_dynamic) >= max(1, round(MIN_DYNAMIC_FRACTION * sampled_count)))


def _compute_mean_absolute_error(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first.astype(np.int16) - second).mean())


def _convert_to_flow_input(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = FLOW_SIDE / min(height, width)
    luma = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_RGB2GRAY)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(luma, (round(width * scale), round(height * scale)), interpolation=interpolation)


def _estimate_flow(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the DIS optical flow (H, W, 2), as x and y in pixels, between two grayscale images."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return estimator.calc(source, target, None)  # type: ignore[call-overload]


def _interpolate_midpoint(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the RGB uint8 frame halfway between two frames, assuming linear motion."""
    height, width = before.shape[:2]
    first, second = _convert_to_flow_input(before), _convert_to_flow_input(after)
    half_flow = (_estimate_flow(first, second) - _estimate_flow(second, first)) / 4
    half_flow = cv2.resize(half_flow, (width, height)) * (min(height, width) / FLOW_SIDE)
    grid = np.indices((height, width), np.float32)[::-1].transpose(1, 2, 0)

    def warp_frame(pixels: np.ndarray, flow: np.ndarray) -> np.ndarray:
        xs, ys = np.ascontiguousarray((grid + flow).transpose(2, 0, 1))
        return cv2.remap(
            np.ascontiguousarray(pixels), xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )

    return cv2.addWeighted(warp_frame(before, -half_flow), 0.5, warp_frame(after, half_flow), 0.5, 0)
