"""Clips of polygons, drawn with Pillow and so independently of the built-in generator's renderer."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from dynsc import Video

RED, GREEN, BLUE = (230, 50, 50), (50, 200, 70), (60, 100, 250)
CIRCLE = 64


@dataclass(frozen=True)
class Shape:
    """Position and radius are fractions of the frame's width, height and shorter side."""

    x: float
    y: float = 0.5
    radius: float = 0.11
    corners: int = CIRCLE
    color: tuple = RED
    turn: float = 0.0


def render_video(scene, seconds=5.0, fps=16, size=(96, 96), background=(20, 22, 30)):
    """`scene(t)` lists the shapes at time t, back to front."""
    supersampling = 4 if max(size) < 300 else 1
    frames = []
    for index in range(round(seconds * fps) + 1):
        image = Image.new("RGB", (size[0] * supersampling, size[1] * supersampling), background)
        for shape in scene(index / fps):
            circle = (shape.x * image.width, shape.y * image.height, shape.radius * min(image.size))
            ImageDraw.Draw(image).regular_polygon(circle, shape.corners, shape.turn % 360, fill=shape.color)
        frames.append(np.asarray(image.reduce(supersampling)))
    return Video(np.stack(frames), fps)


def create_moving_shape(t, **changes):
    """Stays well inside the frame for 5 s."""
    return Shape(**{"x": 0.2 + 0.12 * t} | changes)


def create_steady_shapes(t):
    return [create_moving_shape(t)]


def create_vanishing_shapes(t):
    return [create_moving_shape(t, y=0.25, color=BLUE)] + ([create_moving_shape(t, y=0.7)] if t < 3 else [])
