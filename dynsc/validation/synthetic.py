"""The DynSC paper's synthetic experiment: geometric objects, a known fraction of which have faults."""

import colorsys
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dynsc.video.clip import Frame

FRAME_COUNT, FPS = 480, 16
OBJECT_COUNT, MAX_FAULTY_OBJECTS = 20, 15
LIFETIME_SECONDS, MORPH_SECONDS, MUTATION_FRAMES = 10.0, 6.0, 8
WIDTH, HEIGHT, BACKGROUND = 448, 336, (24, 26, 32)
LANE_COUNT = 10
"""An object's lane is free again by the time the tenth one after it enters, so objects never overlap."""
CIRCLE = 0
CORNERS = (CIRCLE, 3, 4, 5)
LOCAL_FAULTS = ("mutation", "appearance", "disappearance")


@dataclass(frozen=True)
class SyntheticObject:
    start_seconds: float
    y: float
    moves_right: bool
    radius: float
    color: tuple[float, float, float]
    corners: int
    local_fault: str | None = None
    morphs: bool = False


@dataclass(frozen=True)
class SyntheticVideo:
    """The same seed gives the same objects, whatever their faults."""

    objects: list[SyntheticObject]

    @classmethod
    def from_seed(cls, seed: int, fraction: float, *, local: bool, slow: bool) -> "SyntheticVideo":
        """Give `fraction` of the objects an abrupt fault (`local`), a gradual morph (`slow`), or both."""
        rng = random.Random(seed)
        lanes = rng.sample(range(LANE_COUNT), LANE_COUNT)
        objects = [
            SyntheticObject(
                start_seconds=index * (FRAME_COUNT / FPS - LIFETIME_SECONDS) / (OBJECT_COUNT - 1),
                y=(lanes[index % LANE_COUNT] + 0.5) * HEIGHT / LANE_COUNT,
                moves_right=rng.random() < 0.5,
                radius=rng.uniform(12.5, 15),
                color=colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.6, 0.9), rng.uniform(200, 255)),
                corners=rng.choice(CORNERS),
            )
            for index in range(OBJECT_COUNT)
        ]
        faulty_indices = rng.sample(range(OBJECT_COUNT), MAX_FAULTY_OBJECTS)[: round(fraction * OBJECT_COUNT)]
        for order, index in enumerate(faulty_indices):
            fault = LOCAL_FAULTS[order % len(LOCAL_FAULTS)] if local else None
            objects[index] = replace(objects[index], local_fault=fault, morphs=slow)
        return cls(objects)

    def __iter__(self) -> Iterator[Frame]:
        background = np.full((HEIGHT, WIDTH, 3), BACKGROUND, np.uint8)
        for index in range(FRAME_COUNT):
            pixels = background.copy()
            for item in self.objects:
                _draw_object(pixels, item, index / FPS - item.start_seconds)
            yield Frame(index / FPS, pixels)


def _draw_object(pixels: np.ndarray, item: SyntheticObject, age: float) -> None:
    first = 0.3 * LIFETIME_SECONDS if item.local_fault == "appearance" else 0
    last = 0.7 * LIFETIME_SECONDS if item.local_fault == "disappearance" else LIFETIME_SECONDS
    if not first <= age <= last:
        return
    x = (WIDTH + 2 * item.radius) * age / LIFETIME_SECONDS - item.radius
    x = x if item.moves_right else WIDTH - x
    extent = item.radius + 1
    window = np.s_[
        int(item.y - extent) : int(item.y + extent) + 1,
        max(0, int(x - extent)) : min(WIDTH, int(x + extent) + 1),
    ]
    rows, columns = np.ogrid[window]
    offsets = (columns + 0.5 - x) + 1j * (rows + 0.5 - item.y)
    outline = item.radius * _compute_outline(item, age, np.angle(offsets * 1j))
    alpha = np.clip(outline - np.abs(offsets) + 0.5, 0, 1)[..., None]
    pixels[window] = np.rint(pixels[window] * (1 - alpha) + np.array(item.color) * alpha)


def _compute_outline(item: SyntheticObject, age: float, angles: np.ndarray) -> np.ndarray:
    """The distance from the center to the outline in each direction, in radii."""
    if item.local_fault == "mutation" and 0 <= (age - LIFETIME_SECONDS / 2) * FPS < MUTATION_FRAMES:
        return np.minimum(
            1, 0.2 / np.maximum(np.minimum(np.abs(np.sin(angles)), np.abs(np.cos(angles))), 1e-6)
        )
    progress = np.clip((age - (LIFETIME_SECONDS - MORPH_SECONDS) / 2) / MORPH_SECONDS, 0, 1) * item.morphs
    step, blend = divmod(float(progress) * (len(CORNERS) - 1), 1)
    start = CORNERS.index(item.corners) + int(step)
    before, after = (
        _compute_polygon_radii(CORNERS[(start + each) % len(CORNERS)], angles) for each in (0, 1)
    )
    return before + blend * (after - before)


def _compute_polygon_radii(corners: int, angles: np.ndarray) -> np.ndarray:
    if corners == CIRCLE:
        return np.ones_like(angles)
    half = np.pi / corners
    return np.cos(half) / np.cos(angles % (2 * half) - half)
