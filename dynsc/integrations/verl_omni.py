"""A reward function for verl-omni."""

from typing import Any

from dynsc.integrations.remote import require_fps, score_videos
from dynsc.rewards.weights import DEFAULT_TERMS, Terms


class ScoringAbort(BaseException):
    """Not an `Exception`: verl-omni replaces any of those with the reward 0, which is DynSC's best."""


def compute_score(
    data_source: str,
    solution_image: Any,
    ground_truth: Any,
    extra_info: Any = None,
    *,
    url: str | None = None,
    fps: float | None = None,
    terms: Terms = DEFAULT_TERMS,
    **_: Any,
) -> dict[str, Any]:
    """`solution_image` is a uint8 video (T, 3, H, W), and `ground_truth` its prompt.

    `fps` is required. It has a default because verl-omni would also swallow the TypeError of a missing one.
    """
    prompt = ground_truth if isinstance(ground_truth, str) else None
    try:
        [score] = score_videos([solution_image], [prompt], url, require_fps(fps), terms)
    except Exception as error:
        raise ScoringAbort(f"dynsc can't score this sample: {error}") from error
    return score.rewards | {"score": score.reward}
