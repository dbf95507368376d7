"""Injection of known faults into real footage: a subject is removed, inserted, swapped or blended."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from dynsc.perception.boxes import get_sizes
from dynsc.perception.trajectory import Trajectory
from dynsc.rewards.scorer import ScoredVideo
from dynsc.video.clip import Frame

FaultKind = Literal["removal", "insertion", "swap", "drift"]
FAULT_KINDS: tuple[FaultKind, ...] = ("removal", "insertion", "swap", "drift")

MIN_HEIGHT = 48
"""The minimum height of a subject, in the footage's original pixels."""
CONTEXT_SECONDS = 1.0
"""The duration of an excerpt before its fault, and after it."""
SWAP_SECONDS = 0.5
MIN_EDGE_DISTANCE = 0.02
"""As a fraction of the frame."""
BOX_PADDING = 0.04
"""As a fraction of the box."""


@dataclass(frozen=True)
class InjectionSite:
    """A subject, and a time at which it is fully visible and away from the frame's edges."""

    subject: Trajectory
    seconds: float

    @property
    def span(self) -> tuple[float, float]:
        return self.seconds - CONTEXT_SECONDS, self.seconds + CONTEXT_SECONDS

    def crop_subject(self, frame: Frame) -> np.ndarray:
        """Return a view of the frame's pixels in the subject's padded box."""
        box, frame_size = self.subject.interpolate_box(frame.seconds), np.tile(frame.pixels.shape[1::-1], 2)
        padded = box + BOX_PADDING * np.concatenate([-get_sizes(box), get_sizes(box)])
        left, top, right, bottom = np.rint(padded.clip(0, 1) * frame_size).astype(int)
        return frame.pixels[top:bottom, left:right]


def choose_sites(video: ScoredVideo, frame_height: int, count: int, seed: int) -> list[InjectionSite]:
    """Return up to `count` random sites, taken from the subjects in round-robin order."""
    rng, candidates = random.Random(seed), []
    for subject in video.trajectories:
        is_inside = (subject.boxes.min(1) > MIN_EDGE_DISTANCE) & (
            subject.boxes.max(1) < 1 - MIN_EDGE_DISTANCE
        )
        is_large = get_sizes(subject.boxes)[:, 1] * frame_height >= MIN_HEIGHT
        sites = [
            InjectionSite(subject, float(seconds))
            for seconds in subject.times[is_inside & is_large & subject.valid_mask]
            if subject.times[0] + SWAP_SECONDS <= seconds <= subject.times[-1] - 1.5 * SWAP_SECONDS
        ]
        candidates.append(rng.sample(sites, min(count, len(sites))))
    rng.shuffle(candidates)
    return [sites[index] for index in range(count) for sites in candidates if index < len(sites)][:count]


def extract_excerpts(
    video: Iterable[Frame], sites: Sequence[InjectionSite]
) -> Iterator[tuple[int, list[Frame]]]:
    """Yield each site's index and frames as soon as its span ends, in one pass over the video."""
    pending: dict[int, list[Frame]] = {index: [] for index in range(len(sites))}
    for frame in video:
        for index in list(pending):
            start, end = sites[index].span
            if frame.seconds > end:
                yield index, pending.pop(index)
            elif frame.seconds >= start:
                pending[index].append(frame)
    yield from pending.items()


def inject_fault(
    frames: Sequence[Frame], site: InjectionSite, kind: FaultKind, replacement: np.ndarray
) -> list[Frame]:
    """Return a copy of the excerpt with the fault, timed from zero. `replacement` shows another object."""
    result = []
    for seconds, pixels in frames:
        elapsed, pixels = seconds - site.seconds + 1e-6, pixels.copy()
        region = site.crop_subject(Frame(seconds, pixels))
        if kind in ("removal", "insertion"):
            if (elapsed >= 0) == (kind == "removal"):
                region[:] = _inpaint_region(region)
        else:
            alpha = (
                float(0 <= elapsed < SWAP_SECONDS) if kind == "swap" else (elapsed / CONTEXT_SECONDS + 1) / 2
            )
            resized = np.asarray(Image.fromarray(replacement).resize(region.shape[1::-1]))
            region[:] = np.rint(region * (1 - alpha) + resized * alpha).clip(0, 255)
        result.append(Frame(seconds - frames[0].seconds, pixels))
    return result


def _inpaint_region(region: np.ndarray) -> np.ndarray:
    """Return the Coons patch that the region's four borders span, which leaves no seam."""
    v, u = np.linspace(0, 1, len(region))[:, None, None], np.linspace(0, 1, region.shape[1])[:, None]
    horizontal = region[:, :1] * (1 - u) + region[:, -1:] * u
    residual = region - horizontal
    return np.rint(horizontal + residual[:1] * (1 - v) + residual[-1:] * v).clip(0, 255)
