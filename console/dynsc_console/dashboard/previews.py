"""Stored videos transcoded for browsers, optionally with their tracks drawn."""

__lazy_modules__ = ["dynsc.rewards.scorer", "dynsc_console.report.overlay"]

import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError
from dynsc.perception.presets import PRESETS, find_preset
from dynsc.results import Event, Score
from dynsc.rewards.scorer import Scorer
from dynsc.video.sources import open_video
from dynsc_console.report.overlay import DrawableTrack, read_track_paths, write_annotated_video

CACHE_SIZE = 48


class Preview(NamedTuple):
    mp4: bytes
    events: list[Event]
    """The events that are drawn."""


class ScorerKey(NamedTuple):
    preset: str
    classes: tuple[str, ...]


class PreviewCache:
    """Keeps the last `CACHE_SIZE` previews, and one scorer, in memory."""

    def __init__(self, preset_override: str | None, device: str) -> None:
        if preset_override:
            find_preset(preset_override)
        self._preset_override, self._device = preset_override, device
        self._get_scorer = lru_cache(maxsize=1)(self._load_scorer)
        self._get_preview = lru_cache(maxsize=CACHE_SIZE)(self._render_preview)

    def get_plain(self, path: Path) -> Preview:
        return self._get_preview(path, path.stat().st_mtime_ns, None)

    def get_annotated(self, path: Path, recipe: Recipe) -> Preview:
        """Score the video again, as a report stores no boxes, and draw its tracks.

        Of `recipe`, only a built-in preset's name and `scorer.classes` are used. A preset file names models
        to load and `scorer.functions` names code to run, and a run directory is not trusted with either.
        """
        if not self._preset_override and recipe.preset not in PRESETS:
            raise DynscError(f"to draw tracks, start the dashboard with --preset {recipe.preset}")
        scorer_key = ScorerKey(self._preset_override or str(recipe.preset), tuple(recipe.scorer.classes))
        return self._get_preview(path, path.stat().st_mtime_ns, scorer_key)

    def _load_scorer(self, key: ScorerKey) -> "Scorer":
        return Scorer(find_preset(key.preset).apply_overrides(classes=key.classes), self._device)

    def _render_preview(self, path: Path, _mtime_ns: int, scorer_key: ScorerKey | None) -> Preview:
        if not scorer_key:
            return Preview(_encode_video(path, [], []), [])
        scored = self._get_scorer(scorer_key).score_frames(open_video(path), path.name)
        return Preview(_encode_video(path, scored.trajectories, scored.score.events), scored.score.events)


def render_stored_tracks(path: Path, score: Score | None) -> bytes:
    """Return the video as an mp4 for browsers, with the `paths` and events of `score`. No model is loaded."""
    return (
        _encode_video(path, read_track_paths(score), score.events) if score else _encode_video(path, [], [])
    )


def _encode_video(path: Path, tracks: "Sequence[DrawableTrack]", events: Sequence[Event]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="dynsc-") as directory:
        output_path = Path(directory, "preview.mp4")
        write_annotated_video(output_path, open_video(path), tracks, events)
        return output_path.read_bytes()
