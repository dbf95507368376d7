"""Thresholds and cost scales for a detector and an embedder, from footage without faults."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np

from dynsc.errors import DynscError
from dynsc.metrics.consistency import compute_end_to_end_distance
from dynsc.perception.events.event_detection import compute_adjacent_distances
from dynsc.perception.presets import Preset
from dynsc.perception.trajectory import compute_cosine_distance
from dynsc.rewards.scorer import ScoredVideo

MIN_SUBJECTS = 4
MAX_SUBJECTS = 200


def calibrate_preset(preset: Preset, videos: Sequence[ScoredVideo]) -> Preset:
    """Return `preset` with thresholds between the within-subject and between-subject distances."""
    subjects = [
        each for video in videos for each in video.trajectories if len(compute_adjacent_distances(each)[0])
    ]
    video_costs = [video.score.costs for video in videos if video.score.costs]
    if len(subjects) < MIN_SUBJECTS or not video_costs:
        raise DynscError(
            f"calibration needs {MIN_SUBJECTS} fully visible subjects, and found {len(subjects)}"
        )
    embeddings = [each.embeddings[each.valid_mask] for each in subjects[:MAX_SUBJECTS]]
    between_subjects = float(
        np.median(
            [compute_cosine_distance(a[len(a) // 2], b[len(b) // 2]) for a, b in combinations(embeddings, 2)]
        )
    )
    max_adjacent = float(np.quantile([compute_adjacent_distances(each)[0].max() for each in subjects], 0.9))
    within_subject = float(np.quantile([compute_end_to_end_distance(each) for each in embeddings], 0.75))
    if max_adjacent >= between_subjects:
        raise DynscError("the embedder does not separate these subjects, so no threshold can be set")

    # Camera footage has no events, so the typical SR stays that of generated video.
    scales = {
        name: max(fmean(costs[name] for costs in video_costs), between_subjects / 50)
        for name in ("mad", "wfd", "mrd")
    }
    thresholds = {
        "mutation": (max_adjacent + between_subjects) / 2,
        "abrupt": between_subjects / 3,
        "same_look": min(within_subject, between_subjects / 2) + between_subjects / 10,
    }
    reward = preset.reward.model_copy(update={"scales": preset.reward.scales | _round_values(scales)})
    return preset.model_copy(update=_round_values(thresholds) | {"reward": reward, "calibrated": True})


def _round_values(values: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.2g}") for name, value in values.items()}
