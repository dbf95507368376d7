"""The term `sharpness`: the sharpness of the frames' edges, from 0 to 1."""

from dynsc.perception.detection.frame_statistics import FrameStatistics
from dynsc.rewards.registry import RewardContext, Term, TermInput


def create_terms(context: RewardContext) -> list[Term]:
    return [Term("sharpness", _compute_sharpness)]


def _compute_sharpness(sample: TermInput) -> float:
    statistics = FrameStatistics()
    for frame in sample.frames:
        statistics.add_frame(frame)
    return statistics.quality.sharpness
