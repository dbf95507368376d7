"""The DynSC reward: the paper's formula, and the penalties against degenerate videos."""

from collections.abc import Mapping, Sequence

from dynsc.perception.presets import RewardSettings
from dynsc.perception.trajectory import FrameQuality
from dynsc.results import COSTS, Metrics

NO_SUBJECTS = -10.0
"""The reward of a video with no measurable subject, and the lower bound of every other's."""
SR_PRIOR_WEIGHT = 0.2
"""The weight of smoothed SR's prior, in tracks. It is small so that adding subjects gains almost nothing."""
MAX_FLOOR_PENALTY = 8.0
"""Of a video that is entirely still, blurred, dark or looped. It falls linearly to zero at the floor."""
NOVELTY_FLOOR = 0.8


def compute_paper_costs(metrics: Metrics, track_count: float, prior_sr: float) -> dict[str, float] | None:
    """Return the four costs, with SR smoothed toward `prior_sr`. None if any of them is undefined."""
    costs = {name: getattr(metrics, name) for name in COSTS}
    if None in costs.values():
        return None
    return costs | {
        "sr": (costs["sr"] * track_count + SR_PRIOR_WEIGHT * prior_sr) / (track_count + SR_PRIOR_WEIGHT)
    }


def compute_paper_reward(
    costs: Mapping[str, float], scales: Mapping[str, float], names: Sequence[str] = COSTS
) -> float:
    """Return minus the mean of the scaled costs in `names`, bounded below by NO_SUBJECTS."""
    return max(-sum(costs[name] / scales[name] for name in names) / len(names), NO_SUBJECTS)


def compute_penalties(
    cut_count: int, motion: float, quality: FrameQuality, settings: RewardSettings
) -> dict[str, float]:
    """Return non-positive terms for cuts, stillness, blur, darkness and looping, which all hide events."""

    def compute_floor_penalty(value: float, floor: float) -> float:
        return MAX_FLOOR_PENALTY * min(value / floor - 1, 0.0)

    return {
        "cuts": 0.0 - settings.cut_cost * cut_count,
        "stillness": compute_floor_penalty(motion, settings.motion_floor),
        "blur": compute_floor_penalty(quality.sharpness, settings.sharpness_floor),
        "darkness": compute_floor_penalty(quality.brightness, settings.brightness_floor),
        "looping": compute_floor_penalty(quality.novelty, NOVELTY_FLOOR),
    }


def compute_guarded_reward(terms: Mapping[str, float]) -> float:
    """Return the sum of `paper` and the penalties, bounded so that an empty video never scores higher."""
    return max(sum(terms.values()), NO_SUBJECTS)
