"""Client code that the integrations share."""

import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from dynsc.client import RewardClient
from dynsc.errors import DynscError
from dynsc.results import Score
from dynsc.rewards.weights import Terms
from dynsc.utils.services import SERVER_VARIABLE, TOKEN_VARIABLE
from dynsc.video.arrays import VideoArgumentError
from dynsc.video.clip import check_fps

DEFAULT_SERVER = "http://127.0.0.1:8000"
SERVER_TIMEOUT_SECONDS = 180


def require_fps(fps: float | str | None) -> float:
    """Validate `fps`. No default is safe: Wan generates 16 frames per second, and CogVideoX 8."""
    if fps is None:
        raise VideoArgumentError("fps is required: give the frame rate of the generator, as in fps=16")
    check_fps(rate := float(fps))
    return rate


def get_auth_headers() -> dict[str, str]:
    token = os.environ.get(TOKEN_VARIABLE)
    return {"Authorization": f"Bearer {token}"} if token else {}


def score_videos(
    videos: Iterable[Any], prompts: Sequence[str | None], url: str | None, fps: float, terms: Terms
) -> list[Score]:
    """Score `videos`. The calling frameworks can't skip a sample, so a failed score raises `DynscError`."""
    client = _get_client(url or os.environ.get(SERVER_VARIABLE) or DEFAULT_SERVER, os.getpid())
    scores = client.score(videos, fps, prompts=prompts, terms=terms)
    for index, score in enumerate(scores):
        if score.status == "failed":
            raise DynscError(f"video {index} can't be scored: {score.error}")
    return scores


@cache
def _get_client(url: str, process_id: int) -> RewardClient:
    """Cached per process, because a forked process must not share its parent's connections."""
    return RewardClient(url, patience=SERVER_TIMEOUT_SECONDS)
