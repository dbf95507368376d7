"""Each patch's nearest neighbor, by embedding, in the keyframes shortly before and after it.

A subject that moves or rotates has close matches. One that dissolves or fades in has none.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from PIL import Image

from dynsc.perception.backends.protocol import PatchEmbedder
from dynsc.perception.trajectory import normalize_embeddings
from dynsc.video.clip import Frame, limit_frame_rate

KEYFRAME_FPS = 2
LAGS = (1, 2, 4)
"""In keyframes: 0.5, 1 and 2 seconds."""
BATCH_KEYFRAMES = 4


class Matches(NamedTuple):
    """For each of the P patches of one keyframe, the distance and index of its match in another."""

    distances: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True)
class PatchMatches:
    grid: tuple[int, int]
    """The rows and columns of patches."""
    times: list[float]
    colors: list[np.ndarray]
    """(P, 3) the mean RGB of each patch, by keyframe."""
    matches: dict[tuple[int, int], Matches]
    """By the indices of the source keyframe and of the target keyframe."""


def match_patches(frames: Iterable[Frame], embedder: PatchEmbedder, patch_count: int) -> PatchMatches:
    """Match about `patch_count` patches per keyframe. Only max(LAGS) keyframes' embeddings are kept."""
    times: list[float] = []
    colors, matches = [], {}
    recent: deque[np.ndarray] = deque(maxlen=max(LAGS))
    for batch in batched(limit_frame_rate(frames, KEYFRAME_FPS), BATCH_KEYFRAMES):  # noqa: B911
        height, width = batch[0].pixels.shape[:2]
        grid = (round((patch_count * height / width) ** 0.5), round((patch_count * width / height) ** 0.5))
        embeddings = normalize_embeddings(
            embedder.embed_patches(np.stack([frame.pixels for frame in batch]), grid)
        )
        for frame, current in zip(batch, embeddings, strict=True):
            index = len(times)
            for lag in (lag for lag in LAGS if lag <= index):
                similarities = recent[-lag] @ current.T
                matches[index - lag, index] = _find_best_matches(similarities)
                matches[index, index - lag] = _find_best_matches(similarities.T)
            recent.append(current)
            times.append(frame.seconds)
            thumbnail = Image.fromarray(frame.pixels).resize(grid[::-1], Image.Resampling.BOX)
            colors.append(np.asarray(thumbnail, np.float32).reshape(-1, 3))
    return PatchMatches(grid, times, colors, matches)


def _find_best_matches(similarities: np.ndarray) -> Matches:
    indices = similarities.argmax(1)
    return Matches(1 - similarities[np.arange(len(indices)), indices], indices.astype(np.int32))
