"""A video's score: the one schema of the Python API, the command line and HTTP."""

from typing import Literal, Self, get_args

from pydantic import BaseModel

METRICS = ("sr", "er", "mad", "ed", "mrd", "wfd")
Cost = Literal["sr", "mad", "wfd", "mrd"]
COSTS: tuple[Cost, ...] = get_args(Cost)
"""The metrics that enter the reward."""

EventKind = Literal["appearance", "disappearance", "mutation"]
EventForm = Literal["abrupt", "fade", "merge", "split", "morph"]
TimedBox = tuple[float, float, float, float, float]
"""Seconds, and a box's left, top, right and bottom, as fractions of the frame's width and height."""


class Metrics(BaseModel):
    """Lower is better. A metric with no trajectory to measure is None."""

    sr: float | None = None
    er: float | None = None
    mad: float | None = None
    ed: float | None = None
    mrd: float | None = None
    wfd: float | None = None


class Guards(BaseModel):
    """Quantities that a generator could reduce in order to score as more consistent."""

    subjects: float = 0.0
    size: float | None = None
    motion: float | None = None


class Track(BaseModel):
    id: int
    label: str
    start: float
    end: float


class Event(BaseModel):
    track: int
    kind: EventKind
    seconds: float
    form: EventForm = "abrupt"
    start: float | None = None
    end: float | None = None
    """The span of a gradual event, whose probability peaks at `seconds`."""
    box: tuple[float, float, float, float] | None = None
    """A gradual event's box: left, top, right and bottom, as fractions of the width and height."""
    probability: float = 1.0
    other_track: int | None = None
    """The track that the subject merges into, or splits from."""

    @property
    def span(self) -> tuple[float, float]:
        return (
            (self.seconds, self.seconds) if self.start is None or self.end is None else (self.start, self.end)
        )


class Score(BaseModel):
    video: str
    status: Literal["scored", "no_subjects", "failed"]
    error: str | None = None
    preset: str | None = None
    calibrated: bool | None = None
    """Whether the preset's thresholds were calibrated for its detector and embedder."""
    duration_seconds: float | None = None
    sampled_fps: float | None = None
    """The mean rate of the frames that were tracked: the video's own, or about 16 if that is higher."""
    reward: float | None = None
    """The weighted sum of `rewards`: by default, the guarded reward. A failed video has none."""
    rewards: dict[str, float] = {}
    """The unweighted value of each requested term."""
    terms: dict[str, float] = {}
    """The summands of the guarded reward: `paper` and the penalties."""
    costs: dict[str, float] = {}
    """The four costs in `terms["paper"]`, before they are divided by their scales.

    Unlike in `metrics`, a borderline track or event counts by its probability.
    """
    metrics: Metrics = Metrics()
    guards: Guards = Guards()
    tracks: list[Track] = []
    events: list[Event] = []
    cuts: list[float] = []
    appearance: list[float] | None = None
    """The mean of the subjects' unit embeddings, if requested. Diversity is measured on it."""
    paths: dict[int, list[TimedBox]] | None = None
    """Each track's box in each of its frames, if requested."""

    @classmethod
    def from_error(cls, video: str, error: str, preset: str | None = None) -> Self:
        return cls(video=video, status="failed", error=error, preset=preset)
