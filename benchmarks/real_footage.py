"""The `detr` preset on real clips: python -m benchmarks.real_footage mot|degradations|scaling VIDEO..."""

import resource
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.excerpts import split_into_excerpts
from dynsc import Scorer, Video
from dynsc.perception.boxes import compute_areas, compute_intersections
from dynsc.perception.detection.frame_sampling import sample_frames
from dynsc.perception.presets import PRESETS
from dynsc.validation.caching_scorer import CachingScorer
from dynsc.validation.degradations import DEGRADATIONS
from dynsc.validation.fault_injection import MIN_HEIGHT
from dynsc.video.clip import Frame
from dynsc.video.sources import open_video


def create_video(frames: list[Frame]) -> Video:
    return Video(np.stack([frame.pixels for frame in frames]), (len(frames) - 1) / frames[-1].seconds)


def measure_mot_coverage(scorer: Scorer, path: str) -> float:
    """The fraction of tall ground-truth boxes in the sampled frames that a track matches at IoU 0.5."""
    video = create_video(list(open_video(path)))
    truth = np.loadtxt(Path(path).with_suffix(".gt.txt"), delimiter=",")
    truth, size = truth[truth[:, 5] >= MIN_HEIGHT], np.tile(video.frames.shape[2:0:-1], 2)
    sampled = sample_frames(video, scorer.preset.frame_pixels)
    tracked_boxes: dict[int, list[np.ndarray]] = {
        round(frame.seconds * video.fps) + 1: [] for frame in sampled
    }
    for trajectory in scorer.score_frames(video, path).trajectories:
        for seconds, box in zip(trajectory.times, trajectory.boxes, strict=True):
            tracked_boxes[round(seconds * video.fps) + 1].append(box * size)
    matched = total = 0
    for frame, tracked in tracked_boxes.items():
        rows, predicted = truth[truth[:, 0] == frame], np.reshape(tracked, (-1, 4))
        expected = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]).clip(0, size)[:, None]
        intersections = compute_intersections(expected, predicted)
        is_match = intersections / (compute_areas(expected) + compute_areas(predicted) - intersections) >= 0.5
        matched, total = (
            matched + is_match[linear_sum_assignment(is_match, maximize=True)].sum(),
            total + len(rows),
        )
    return matched / total


def score_degradations(scorer: Scorer, path: str) -> dict[str, float]:
    """Return the reward under each degradation, for the 3 s in which the frames change most."""
    parts = (part for part in split_into_excerpts(path, 3) if part[-1].seconds > 1)
    video = create_video(
        max(parts, key=lambda part: np.std([each.pixels[::16, ::16] for each in part], 0).mean())
    )
    versions = {"original": video.frames} | {
        name: degrade(video.frames) for name, degrade in DEGRADATIONS.items()
    }
    return {name: round(scorer.score(frames, video.fps).reward, 2) for name, frames in versions.items()}


@dataclass
class LoopedVideo:
    """A video looped for `seconds`, so that every length has the same content."""

    video: Video
    seconds: float

    def __iter__(self) -> Iterator[Frame]:
        frames, fps = self.video.frames, self.video.fps
        for index in takewhile(lambda index: index / fps <= self.seconds, count()):
            yield Frame(index / fps, frames[index % len(frames)].copy())


def measure_scaling(scorer: Scorer, path: str) -> list[str]:
    lines, start = [], create_video(next(split_into_excerpts(path, 5)))
    scorer.score_frames(LoopedVideo(start, 0.5), "warm-up")
    for seconds in (5, 15, 60):
        video, start_time = LoopedVideo(start, seconds), time.process_time()
        scorer.score_frames(video, path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        lines.append(
            f"{seconds} s clip: {time.process_time() - start_time:.1f} s of CPU, peak {peak:.2f} GiB"
        )
    return lines


if __name__ == "__main__":
    check = {"mot": measure_mot_coverage, "degradations": score_degradations, "scaling": measure_scaling}[
        sys.argv[1]
    ]
    detr = (CachingScorer if check is score_degradations else Scorer)(PRESETS["detr"])
    for name in sys.argv[2:]:
        print(name, check(detr, name), flush=True)
