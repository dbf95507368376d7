"""How well scores agree with labeled clips, with bootstrap intervals that resample scenes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from pydantic import BaseModel
from scipy import stats
from scipy.spatial.distance import pdist

from dynsc.metrics.gain import INTERVAL
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.validation.labels import Group, LabelledClip, LabelledFault

BOOTSTRAP_SAMPLES = 1000


@dataclass(frozen=True)
class ClipResult:
    clip: LabelledClip
    scored: ScoredVideo
    perturbed_rewards: Mapping[str, float] = field(default_factory=dict)
    """By perturbation. Empty if the clip was not perturbed."""

    @property
    def reward(self) -> float:
        return self.scored.reward

    @cached_property
    def missed_faults(self) -> list[LabelledFault]:
        trajectories = {each.id: each for each in self.scored.trajectories}
        return [
            fault
            for fault in self.clip.faults
            if not any(
                fault.contains_time(event.seconds) and fault.is_near(trajectories[event.track])
                for event in self.scored.score.events
            )
        ]


class Estimate(BaseModel):
    """A value with its 95% interval, and the number of faults, tracks or clips that it is computed from."""

    value: float
    low: float
    high: float
    count: int


AgreementMeasure = Callable[[Sequence[ClipResult]], tuple[float, int]]
"""A value, which is NaN if the clips do not define it, and its count."""


def compute_recall(results: Sequence[ClipResult]) -> tuple[float, int]:
    fault_count = sum(len(each.clip.faults) for each in results)
    return 1 - sum(len(each.missed_faults) for each in results) / (fault_count or math.nan), fault_count


def compute_false_event_rate(results: Sequence[ClipResult]) -> tuple[float, int]:
    scores = [each.scored.score for each in results if each.clip.group != "faulty"]
    track_count = sum(len(score.tracks) for score in scores)
    flagged_count = sum(len({event.track for event in score.events}) for score in scores)
    return flagged_count / (track_count or math.nan), track_count


def compute_auc(negative_group: Group, results: Sequence[ClipResult]) -> tuple[float, int]:
    """The fraction of (faulty, fault-free) pairs in which the faulty clip has the lower reward."""
    faulty, fault_free = (
        [each.reward for each in results if each.clip.group == group] for group in ("faulty", negative_group)
    )
    if not (faulty and fault_free):
        return math.nan, 0
    return float(np.sign(np.subtract.outer(fault_free, faulty)).mean() + 1) / 2, len(faulty) + len(fault_free)


def compute_motion_correlation(results: Sequence[ClipResult]) -> tuple[float, int]:
    pairs = [
        (each.reward, motion)
        for each in results
        if each.clip.group != "faulty" and (motion := each.scored.score.guards.motion) is not None
    ]
    if len(pairs) < 3 or not np.ptp(pairs, axis=0).all():
        return math.nan, 0
    return float(np.corrcoef(stats.rankdata(pairs, axis=0).T)[0, 1]), len(pairs)


def compute_instability(results: Sequence[ClipResult]) -> tuple[float, int]:
    """The mean change in reward under a perturbation, over the median gap between two clips' rewards."""
    changes = [abs(reward - each.reward) for each in results for reward in each.perturbed_rewards.values()]
    if not changes or len(results) < 2:
        return math.nan, 0
    median_gap = float(np.median(pdist([[each.reward] for each in results])))
    return float(np.mean(changes)) / (median_gap or math.nan), sum(
        bool(each.perturbed_rewards) for each in results
    )


MEASURES: dict[str, AgreementMeasure] = {
    "recall": compute_recall,
    "false_event_rate": compute_false_event_rate,
    "auc_camera": partial(compute_auc, "camera"),
    "auc_clean": partial(compute_auc, "clean"),
    "motion_correlation": compute_motion_correlation,
    "instability": compute_instability,
}


def measure_agreement(results: Sequence[ClipResult]) -> dict[str, Estimate | None]:
    """Each of MEASURES, or None where the clips do not define it."""
    by_scene = defaultdict(list)
    for result in results:
        by_scene[result.clip.scene].append(result)
    scenes = list(by_scene.values())
    draws = np.random.default_rng(0).integers(len(scenes), size=(BOOTSTRAP_SAMPLES, len(scenes)))
    resamples = [[result for index in draw for result in scenes[index]] for draw in draws]
    estimates: dict[str, Estimate | None] = dict.fromkeys(MEASURES)
    for name, measure in MEASURES.items():
        value, count = measure(results)
        if not math.isnan(value):
            low, high = np.nanpercentile([measure(resample)[0] for resample in resamples], INTERVAL)
            estimates[name] = Estimate(value=value, low=low, high=high, count=count)
    return estimates
