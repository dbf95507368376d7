"""The `detr` preset against an unoptimized baseline: python -m benchmarks.scoring_speed VIDEO...

The baseline has the same weights, input sizes, tracking and metrics. It runs the stock model on every
sampled frame and every crop, one at a time, in float32. The two alternate on excerpts of each video.
Times are CPU times, so run it with OMP_NUM_THREADS=1.
"""

import argparse
import time
from unittest import mock

import numpy as np
import torch
from scipy import stats

from benchmarks.excerpts import split_into_excerpts
from dynsc import Scorer
from dynsc.perception.backends import encoders, hub_detector, network
from dynsc.perception.presets import PRESETS
from dynsc.rewards.consistency import NO_SUBJECTS
from dynsc.video.clip import Frame
from dynsc.video.sources import open_video


class UnbatchedDetector(hub_detector.HubDetector):
    def detect(self, frames: np.ndarray) -> list:
        detect = super().detect
        return [row for frame in frames for row in detect(frame[None])]


def create_baseline_scorer() -> Scorer:
    with (
        mock.patch.object(network, "select_dtype", lambda _: torch.float32),
        mock.patch.object(network, "_fold_batch_norms", lambda _: None),
        mock.patch("dynsc.perception.backends.HubDetector", UnbatchedDetector),
    ):
        return Scorer(PRESETS["detr"].model_copy(update={"detect_seconds": 0.0}), "cpu")


def select_excerpts(path: str, seconds: float) -> list[list[Frame]]:
    """One from the start, and one from a third of the way in if the video is long enough."""
    indices = {0, int(max(frame.seconds for frame in open_video(path)) / 3 / seconds)}
    return [part for index, part in enumerate(split_into_excerpts(path, seconds)) if index in indices]


def time_scoring(scorer: Scorer, frames: list[Frame], crops_per_batch: int) -> tuple[float, float]:
    with mock.patch.object(encoders, "CROPS_PER_BATCH", crops_per_batch):
        start_time = time.process_time()
        reward = scorer.score_frames(frames, "excerpt").score.reward
        return time.process_time() - start_time, reward


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="+")
    parser.add_argument("--seconds", type=float, default=5, help="an excerpt's length")
    arguments = parser.parse_args()
    scorers = [(create_baseline_scorer(), 1), (Scorer("detr", "cpu"), encoders.CROPS_PER_BATCH)]
    for scorer, batch in scorers:
        time_scoring(scorer, next(split_into_excerpts(arguments.videos[0], 0.2)), batch)
    rows = []
    for video in arguments.videos:
        for excerpt in select_excerpts(video, arguments.seconds):
            rows.append([time_scoring(scorer, excerpt, batch) for scorer, batch in scorers])
            print(
                video, *(f"{seconds:.1f} s, reward {reward:.2f};" for seconds, reward in rows[-1]), flush=True
            )
    (baseline_time, dynsc_time), rewards = np.array(rows)[..., 0].sum(0), np.array(rows)[..., 1]
    print(f"baseline {baseline_time:.0f} s, dynsc {dynsc_time:.0f} s, ratio {baseline_time / dynsc_time:.1f}")
    for name, part in (
        ("in all", rewards),
        ("above the minimum reward", rewards[rewards.max(1) > NO_SUBJECTS]),
    ):
        print(f"rank correlation {stats.spearmanr(part).statistic:.3f} over {len(part)} excerpts {name}")
