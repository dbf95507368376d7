"""Scorer options, and the in-process or remote scorer that they select."""

__lazy_modules__ = ["dynsc.client", "dynsc.rewards.scorer"]

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dynsc.client import RewardClient
from dynsc.errors import DynscError, VideoError
from dynsc.perception.presets import Preset, find_preset, require_preset
from dynsc.results import Score
from dynsc.rewards.scorer import Scorer
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.video.sources import open_video


@dataclass(frozen=True)
class ScorerOptions:
    """The options that all scoring commands share."""

    preset: str | Path | None = None
    server: str | None = None
    device: str = "auto"
    fps: float | None = None
    """The frame rate of inputs that have none: directories of frames, and `.npy` files."""
    detector: str | None = None
    embedder: str | None = None
    classes: str | Sequence[str] | None = None
    """A sequence of class names, or one comma-separated string."""

    def resolve_preset(self, default: str = "detr") -> Preset:
        """Return the preset with the overrides applied. No model is loaded."""
        classes = self.classes.split(",") if isinstance(self.classes, str) else self.classes or ()
        return find_preset(str(self.preset or default)).apply_overrides(self.detector, self.embedder, classes)


class LocalScorer:
    def __init__(self, options: ScorerOptions) -> None:
        self._options, self.preset = options, options.resolve_preset()

    @cached_property
    def scorer(self) -> "Scorer":
        """Loaded on first use, so that a wrong path is reported without waiting for the models."""
        return Scorer(self.preset, self._options.device)

    @property
    def fingerprint(self) -> str:
        return self.scorer.fingerprint

    def score_file(self, path: str, *, embeddings: bool = False) -> ScoredVideo:
        try:
            video = open_video(path, self._options.fps)
            return self.scorer.score_frames(video, path, embeddings=embeddings)
        except VideoError as error:
            return ScoredVideo(Score.from_error(path, str(error), self.preset.fingerprint), [], 0.0)


class RemoteScorer:
    def __init__(self, options: ScorerOptions, client: "RewardClient") -> None:
        if options.detector or options.embedder or options.classes:
            raise DynscError(
                "a server scores with its own models and classes; give those options to dynsc serve"
            )
        self._options, self.client, self.fingerprint = options, client, client.describe_server().fingerprint
        if options.preset:
            require_preset(f"the server at {client.url}", self.fingerprint, str(options.preset))

    def score_file(self, path: str, *, embeddings: bool = False) -> ScoredVideo:
        """The result has no trajectories, because a server sends only the score."""
        [score] = self.client.score([path], self._options.fps, embeddings=embeddings)
        return ScoredVideo(score, [], 0.0)


@contextmanager
def open_scorer(options: ScorerOptions) -> Iterator[LocalScorer | RemoteScorer]:
    """Yield a scorer. Both kinds give an unreadable video the status `failed`."""
    if options.server:
        with RewardClient(options.server) as client:
            yield RemoteScorer(options, client)
    else:
        yield LocalScorer(options)
