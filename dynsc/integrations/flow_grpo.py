"""A reward for flow_grpo, and for DiffusionNFT, which has the same `multi_score` table."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dynsc.integrations.remote import require_fps, score_videos
from dynsc.rewards.weights import DEFAULT_TERMS, Terms

RewardFunction = Callable[[Iterable[Any], Sequence[str], Any], tuple[list[Any], dict[str, list[float]]]]
MISSING_REWARD = -10.0
"""These loops drop this float32 value from their means. It is also the reward of a video with no subjects."""
SENTINEL_OFFSET = 1e-4


def dynsc_score(
    url: str | None = None, fps: float | None = None, terms: Terms = DEFAULT_TERMS
) -> RewardFunction:
    """Return `fn(videos, prompts, metadata)`, which returns the rewards and each term's values."""
    frame_rate = require_fps(fps)

    def compute_rewards(
        videos: Iterable[Any], prompts: Sequence[str], metadata: Any = None
    ) -> tuple[list[Any], dict[str, list[float]]]:
        scores = score_videos(videos, prompts, url, frame_rate, terms)
        names = scores[0].rewards if scores else ()
        return [_avoid_sentinel(each.reward) for each in scores], {
            name: [_avoid_sentinel(each.rewards[name]) for each in scores] for name in names
        }

    return compute_rewards


def _avoid_sentinel(reward: Any) -> float:
    return MISSING_REWARD - SENTINEL_OFFSET if np.float32(reward) == MISSING_REWARD else reward
