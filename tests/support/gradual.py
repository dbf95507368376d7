"""A scorer whose detector can miss and whose patch embedding is the patch's color, with no network."""

from dataclasses import replace

import numpy as np
from PIL import Image

from dynsc.perception.backends.blobs import BlobDetector
from dynsc.perception.backends.outline import OutlineEmbedder
from dynsc.perception.events.event_model import CUES, EventModel
from dynsc.perception.presets import PRESETS
from dynsc.rewards import scorer
from tests.support.drawing import GREEN, RED

PRESET = PRESETS["shapes"].model_copy(
    update={
        "detector": "boxes",
        "mutation": 1.0,
        "abrupt": 1.0,
        "same_look": 0.1,
        "patch_count": 256,
        "event_model": EventModel(weights=dict.fromkeys(CUES, 0) | {"unmatched": 60}, bias=-3),
    }
)


class BoxDetector(BlobDetector):
    def detect(self, frames):
        return [[replace(each, mask=None) for each in row] for row in super().detect(frames)]


class ColorPatchEmbedder(OutlineEmbedder):
    def embed_patches(self, frames, grid):
        colors = np.array([Image.fromarray(each).resize(grid[::-1], Image.Resampling.BOX) for each in frames])
        angles = colors.reshape(len(frames), -1, 3) * np.pi / 255
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)


def install_models(monkeypatch):
    monkeypatch.setattr(scorer, "load_detector", lambda *_: BoxDetector())
    monkeypatch.setattr(scorer, "load_embedder", lambda *_: ColorPatchEmbedder())


def blend_color(t, start, before=RED, after=GREEN):
    """`before` until `start`, and `after` from one second later."""
    return tuple(np.rint(np.add(before, np.subtract(after, before) * np.clip(t - start, 0, 1))).astype(int))
