"""One video of one model, from its discovery to its measurements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from dynsc.api.evaluation.resampling import ResampledVideo, VideoInfo
from dynsc.results import Score

MAX_LOGGED_NAMES = 10

Problem = Literal["missing", "failed", "too_short", "mismatched"]


class VideoDetails(BaseModel):
    """What the report draws, besides the score."""

    identity_drift: list[tuple[float, float]] = []
    """Seconds, and the subjects' mean distance from their identity references. A server sends none."""
    event_boxes: list[tuple[float, float, float, float] | None] = []
    """One per event: left, top, right and bottom, as fractions of the frame's width and height."""


@dataclass
class VideoRecord:
    model: str
    name: str
    """The path relative to the model's directory."""
    path: Path | None = None
    """None for a saved score, and for a video that only other models have."""
    seconds: float | None = None
    """The nominal length, which selects the section of the table."""
    prompt: str | None = None
    scenario: str | None = None
    key: str = ""
    """Equal for the videos of different models that are paired."""
    info: VideoInfo | None = None
    frames: ResampledVideo | None = None
    score: Score | None = None
    details: VideoDetails = field(default_factory=VideoDetails)
    measures: dict[str, Any] = field(default_factory=dict)
    """The whole-frame measures, by name."""
    problem: Problem | None = None
    """Why the video is in no mean."""
    error: str | None = None

    @property
    def cluster(self) -> str:
        """The unit that the bootstrap resamples."""
        return self.prompt or self.key

    @property
    def status(self) -> str:
        return self.problem or (self.score.status if self.score else "missing")

    def mark_unscored(self, problem: Problem, error: str) -> None:
        self.problem, self.error, self.score = problem, error, None


def format_names(names: Sequence[str]) -> str:
    remainder = f" and {len(names) - MAX_LOGGED_NAMES} more" if len(names) > MAX_LOGGED_NAMES else ""
    return ", ".join(names[:MAX_LOGGED_NAMES]) + remainder
