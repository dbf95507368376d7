"""Image crops of an event's subject, just before and just after the event."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dynsc.perception.trajectory import Trajectory
from dynsc.results import Event
from dynsc.video.clip import Frame
from dynsc_console.report.overlay import get_track_color

CROP_SIDE = 224
CONTEXT_RATIO = 1.5
"""The ratio of a crop's side to the longer side of the subject's box."""
OFFSET_OBSERVATIONS = 2
"""The number of observations between an event and its other crop."""
TIME_TOLERANCE_SECONDS = 1e-4


@dataclass
class Crop:
    """A planned image. `save_crops` writes it, and sets `seconds` to the time of the frame it used."""

    path: Path
    seconds: float
    box: np.ndarray
    color: str


def plan_crops(event: Event, trajectory: Trajectory, path_stem: Path) -> tuple[Crop, Crop]:
    """Return the before and after crops. One without the subject uses its first or last box."""
    event_time, offset = event.seconds, OFFSET_OBSERVATIONS * trajectory.period
    if event.form != "abrupt":
        times = box_times = list(event.span)
    elif event.kind == "mutation" and trajectory.valid_mask.any():
        valid_times = trajectory.times[trajectory.valid_mask]
        index = np.searchsorted(valid_times, event_time)
        times = box_times = valid_times.take([index - OFFSET_OBSERVATIONS, index + 1], mode="clip").tolist()
    else:
        times, box_times = (
            [event_time - offset, event_time]
            if event.kind == "appearance"
            else [event_time, event_time + offset],
            [event_time, event_time],
        )
    before, after = (
        Crop(
            path_stem.with_suffix(f".{side}.jpg"),
            seconds,
            trajectory.interpolate_box(box_time),
            get_track_color(trajectory.id),
        )
        for side, seconds, box_time in zip(("before", "after"), times, box_times, strict=True)
    )
    return before, after


def save_crops(frames: Iterable[Frame], pairs: Sequence[tuple[Crop, Crop]]) -> Iterator[Frame]:
    """Yield `frames` unchanged, and write the (before, after) crops in `pairs`.

    For a time between two frames, a before crop uses the earlier frame and an after crop the later.
    """
    before_crops, after_crops = (
        sorted((pair[side] for pair in pairs), key=lambda crop: -crop.seconds) for side in (0, 1)
    )
    previous = None
    for frame in frames:
        while before_crops and before_crops[-1].seconds + TIME_TOLERANCE_SECONDS < frame.seconds:
            _save_crop(before_crops.pop(), previous or frame)
        while after_crops and after_crops[-1].seconds - TIME_TOLERANCE_SECONDS <= frame.seconds:
            _save_crop(after_crops.pop(), frame)
        previous = frame
        yield frame
    if previous:
        for crop in before_crops + after_crops:
            _save_crop(crop, previous)


def _save_crop(crop: Crop, frame: Frame) -> None:
    size = np.array(frame.pixels.shape[1::-1])
    corners = crop.box.reshape(2, 2) * size
    side = max(CONTEXT_RATIO * np.ptp(corners, axis=0).max(), 16)
    extent = np.minimum(side, size)
    origin = np.clip(corners.mean(0) - extent / 2, 0, size - extent)
    width, height = np.ceil(extent * CROP_SIDE / extent.max()).astype(int).tolist()
    left, top, right, bottom = np.concatenate([origin, np.minimum(origin + extent, size)]).tolist()
    image = Image.fromarray(frame.pixels).resize((width, height), box=(left, top, right, bottom))
    outline = (corners - origin) * CROP_SIDE / extent.max()
    ImageDraw.Draw(image).rectangle(outline.ravel().tolist(), outline=crop.color, width=2)
    image.save(crop.path, quality=88)
    crop.seconds = frame.seconds
