"""Drawing tracks and events on frames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dynsc.perception.trajectory import REFERENCE_FPS, Trajectory
from dynsc.results import Event, Score
from dynsc.video.clip import Frame, limit_frame_rate
from dynsc.video.encode import write_preview
from dynsc_console.formatting.text import format_track_name

OUTPUT_LONG_SIDE = 640
MAX_OUTPUT_FPS = 30
LABEL_HEIGHT = 20
TRACK_COLORS = ("#3d9df3", "#f0a818", "#22b884", "#b583f0", "#26c2d6", "#a3b82a", "#e88bc4", "#c4956a")
EVENT_COLOR, DARK_TEXT_COLOR, LIGHT_TEXT_COLOR = "#d92626", "#101010", "#ffffff"
EVENT_DISPLAY_SECONDS = 0.6

Rectangle = tuple[float, float, float, float]


@dataclass(frozen=True)
class TrackPath:
    """The part of a `Trajectory` that is drawn, rebuilt from a stored score."""

    id: int
    label: str
    period: float
    observed_times: np.ndarray
    boxes: np.ndarray
    """(N, 4), as fractions of the frame's width and height."""

    def interpolate_box(self, seconds: float) -> np.ndarray:
        return np.array([np.interp(seconds, self.observed_times, side) for side in self.boxes.T])


DrawableTrack = Trajectory | TrackPath


class BoxAnnotation(NamedTuple):
    box: np.ndarray
    text: str
    color: str
    text_color: str


def get_track_color(track_id: int) -> str:
    return TRACK_COLORS[(track_id - 1) % len(TRACK_COLORS)]


def read_track_paths(score: Score) -> list[TrackPath]:
    """Return the tracks of a score that was requested with `paths=True`. Any other score has none."""
    period = 1 / (score.sampled_fps or REFERENCE_FPS)
    paths = {track_id: np.array(path) for track_id, path in (score.paths or {}).items() if path}
    return [
        TrackPath(track.id, track.label, period, paths[track.id][:, 0], paths[track.id][:, 1:])
        for track in score.tracks
        if track.id in paths
    ]


def write_annotated_video(
    path: Path, frames: Iterable[Frame], tracks: Sequence[DrawableTrack], events: Sequence[Event]
) -> None:
    """Write an H.264 file that browsers can play, with `tracks` and their `events` drawn."""
    write_preview(path, annotate_frames(frames, tracks, events))


def annotate_frames(
    frames: Iterable[Frame], tracks: Sequence[DrawableTrack], events: Sequence[Event]
) -> Iterator[Frame]:
    for frame in limit_frame_rate(frames, MAX_OUTPUT_FPS):
        yield Frame(frame.seconds, np.asarray(draw_tracks(frame, tracks, events)))


def draw_tracks(frame: Frame, tracks: Sequence[DrawableTrack], events: Sequence[Event]) -> Image.Image:
    """Return the annotated frame, resized to `OUTPUT_LONG_SIDE` and to even sides."""
    size = np.array(frame.pixels.shape[1::-1])
    width, height = np.maximum(2 * np.round(size * OUTPUT_LONG_SIDE / size.max() / 2), 2).astype(int).tolist()
    image = Image.fromarray(frame.pixels).resize((width, height), Image.Resampling.BICUBIC)
    active_events = {
        event.track: event
        for event in events
        if event.span[0] - 1e-3 <= frame.seconds < max(event.span[1], event.seconds + EVENT_DISPLAY_SECONDS)
    }
    annotations = []
    for track in sorted(tracks, key=lambda track: track.id in active_events):
        name, box = format_track_name(track), track.interpolate_box(frame.seconds)
        if event := active_events.get(track.id):
            if (event.kind, event.form) == ("disappearance", "abrupt"):
                box = track.interpolate_box(event.seconds)
            annotations.append(BoxAnnotation(box, f"{name}: {event.kind}", EVENT_COLOR, LIGHT_TEXT_COLOR))
        elif np.abs(track.observed_times - frame.seconds).min() < 0.75 * track.period:
            annotations.append(BoxAnnotation(box, name, get_track_color(track.id), DARK_TEXT_COLOR))
    _draw_annotations(image, annotations)
    return image


def _draw_annotations(image: Image.Image, annotations: list[BoxAnnotation]) -> None:
    draw, font, scale = ImageDraw.Draw(image), ImageFont.load_default(15), np.tile(image.size, 2)
    for annotation in annotations:
        draw.rectangle((annotation.box * scale).tolist(), outline=annotation.color, width=2)
    labels: list[Rectangle] = []
    for box, text, color, text_color in annotations:
        label = _position_label(box * scale, draw.textlength(text, font) + 8, image.size, labels)
        draw.rectangle(label, fill=color)
        draw.text((label[0] + 4, label[1] + LABEL_HEIGHT / 2), text, text_color, font, anchor="lm")
        labels.append(label)


def _position_label(
    box: np.ndarray, width: float, image_size: tuple[int, int], other_labels: list[Rectangle]
) -> Rectangle:
    """Choose a position above or below `box` that is inside the image and overlaps the fewest labels."""
    left = max(min(box[0], image_size[0] - width), 0)
    tops = [box[1] - LABEL_HEIGHT, box[3], box[1] - 2 * LABEL_HEIGHT, box[3] + LABEL_HEIGHT, max(box[1], 0)]
    same_column = [other for other in other_labels if other[0] < left + width and left < other[2]]

    def compute_cost(top: float) -> tuple[bool, int]:
        overlap_count = sum(abs(other[1] - top) < LABEL_HEIGHT - 1 for other in same_column)
        return not 0 <= top <= image_size[1] - LABEL_HEIGHT, overlap_count

    top = min(tops, key=compute_cost)
    return left, top, left + width, top + LABEL_HEIGHT
