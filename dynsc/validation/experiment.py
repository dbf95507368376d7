"""The synthetic experiment: the six metrics and a VBench-style whole-frame score, by kind of fault."""

from collections.abc import Callable, Iterable
from itertools import batched
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from dynsc.perception.backends.protocol import Detection, Embedder
from dynsc.perception.trajectory import compute_cosine_distance
from dynsc.results import METRICS
from dynsc.rewards.scorer import Scorer
from dynsc.validation.synthetic import SyntheticVideo
from dynsc.video.clip import Frame

CONDITIONS = (("none", 0.0), ("local", 0.25), ("local", 0.5), ("local", 0.75), ("global", 0.5), ("both", 0.5))
"""The kind of fault, and the fraction of the objects that have it."""
WHOLE_FRAME = "whole_frame"
BATCH_FRAMES = 32


class ConditionResult(BaseModel):
    faults: str
    share: float
    """The fraction of the objects that have faults."""
    values: dict[str, float]
    """Each metric's mean over the seeds."""


class Experiment(BaseModel):
    preset: str
    seeds: int
    rows: list[ConditionResult]
    sr_r_squared: float
    """Of the linear regression of SR on the fraction of local faults, over every seed's videos."""


def run_experiment(
    scorer: Scorer, whole_frames: Embedder, seeds: int, on_row: Callable[[ConditionResult], None]
) -> Experiment:
    """Score `seeds` videos in each of CONDITIONS.

    Args:
        whole_frames: The embedder of the whole-frame score.
        on_row: Called with each condition's result as soon as it is complete.
    """
    rows, points = [], []
    for faults, fraction in CONDITIONS:
        local, slow = faults in ("local", "both"), faults in ("global", "both")
        videos = (SyntheticVideo.from_seed(seed, fraction, local=local, slow=slow) for seed in range(seeds))
        results = [_measure_video(scorer, whole_frames, video) for video in videos]
        means = {name: fmean(result[name] for result in results) for name in results[0]}
        rows.append(ConditionResult(faults=faults, share=fraction, values=means))
        points += [(fraction, result["sr"]) for result in results if not slow]
        on_row(rows[-1])
    r_squared = float(np.corrcoef(np.transpose(points))[0, 1] ** 2)
    return Experiment(preset=scorer.fingerprint, seeds=seeds, rows=rows, sr_r_squared=r_squared)


def _measure_video(scorer: Scorer, embedder: Embedder, video: SyntheticVideo) -> dict[str, float]:
    metrics = scorer.score_frames(video, "synthetic").score.metrics
    values = {name: np.nan if getattr(metrics, name) is None else getattr(metrics, name) for name in METRICS}
    return values | {WHOLE_FRAME: compute_whole_frame_consistency(video, embedder)}


def compute_whole_frame_consistency(video: Iterable[Frame], embedder: Embedder) -> float:
    """Return the mean cosine similarity of each frame to the previous and the first. Higher is better."""
    batches = []
    for frames in batched(video, BATCH_FRAMES):  # noqa: B911
        height, width = frames[0].pixels.shape[:2]
        region = Detection(
            np.array([0.0, 0, width, height]), "frame", 1.0, np.ones((height, width), np.float32)
        )
        batches.append(embedder.embed([(frame.pixels, region) for frame in frames]))
    features = np.concatenate(batches)
    to_previous, to_first = (
        compute_cosine_distance(features[1:], each) for each in (features[:-1], features[0])
    )
    return float(1 - (to_previous + to_first).mean() / 2)
