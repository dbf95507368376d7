"""The side-by-side video of a stage: the first pairs of its report, in stored order, with events marked."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dynsc.runs.layout import StageDirectory
from dynsc.video.clip import Frame
from dynsc.video.encode import write_video
from dynsc.video.sources import open_video

GRID_SIZE, PAGE_COUNT = 4, 4
TILE_SIDE, GAP, HEADER_HEIGHT = 144, 4, 44
"""In pixels."""
SIDE_TITLES = {"base": "Before", "best": "After"}
BACKGROUND_COLOR, TEXT_COLOR, EVENT_COLOR = (245, 245, 245), (20, 20, 20), (225, 30, 30)
EVENT_LABELS = {"appearance": "appears", "disappearance": "disappears", "mutation": "mutates"}


def write_side_by_side(stage: StageDirectory, fps: float) -> None:
    """Write `stage.side_by_side` from the stage's stored samples."""
    with stage.sample_scores.open(encoding="utf-8") as lines:
        pairs = [json.loads(line) for line in islice(lines, PAGE_COUNT * GRID_SIZE**2)]
    write_video(stage.side_by_side, _render_frames(stage, pairs), fps, lossless=False)


def _render_frames(stage: StageDirectory, pairs: list[dict[str, Any]]) -> Iterator[np.ndarray]:
    earlier_event_counts = dict.fromkeys(SIDE_TITLES, 0)
    for start in range(0, len(pairs), GRID_SIZE**2):
        page = pairs[start : start + GRID_SIZE**2]
        directories = (stage.base_samples, stage.best_samples)
        readers = [
            zip(*(open_video(directory / pair["video"]) for pair in page), strict=True)
            for directory in directories
        ]
        for frames_by_side in zip(*readers, strict=True):
            grids = []
            for side, frames in zip(SIDE_TITLES, frames_by_side, strict=True):
                current_time = frames[0].seconds + 1e-3
                events = [
                    [event for event in pair[side]["events"] if event["seconds"] <= current_time]
                    for pair in page
                ]
                event_count = earlier_event_counts[side] + sum(map(len, events))
                title = f"{SIDE_TITLES[side]}: {event_count} events in {start + len(page)} videos"
                grids.append(_render_grid(title, frames, events))
            yield np.hstack(grids)
        for side in SIDE_TITLES:
            earlier_event_counts[side] += sum(len(pair[side]["events"]) for pair in page)


def _render_grid(title: str, frames: tuple[Frame, ...], events: list[list[dict[str, Any]]]) -> np.ndarray:
    tiles = [ImageOps.contain(Image.fromarray(frame.pixels), (TILE_SIDE, TILE_SIDE)) for frame in frames]
    width, height = (2 * math.ceil(side / 2) + GAP for side in tiles[0].size)
    image = Image.new(
        "RGB", (GRID_SIZE * width + 5 * GAP, HEADER_HEIGHT + GRID_SIZE * height + 2 * GAP), BACKGROUND_COLOR
    )
    draw, label_font = ImageDraw.Draw(image), ImageFont.load_default(14)
    draw.text((3 * GAP, HEADER_HEIGHT / 2), title, TEXT_COLOR, ImageFont.load_default(22), anchor="lm")
    for index, (tile, tile_events) in enumerate(zip(tiles, events, strict=True)):
        left, top = 3 * GAP + index % GRID_SIZE * width, HEADER_HEIGHT + index // GRID_SIZE * height
        image.paste(tile, (left, top))
        if tile_events:
            draw.rectangle(
                (left, top, left + tile.width - 1, top + tile.height - 1), outline=EVENT_COLOR, width=3
            )
            label = EVENT_LABELS[tile_events[-1]["kind"]]
            draw.text(
                (left + 7, top + 5),
                label,
                BACKGROUND_COLOR,
                label_font,
                stroke_width=2,
                stroke_fill=EVENT_COLOR,
            )
    return np.asarray(image)
