"""A disk cache of `Tracking`s, keyed by the video's content, the models and their settings."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dynsc.errors import DynscError, VideoError
from dynsc.perception.detection.frame_sampling import SampledFrames
from dynsc.perception.events.event_cues import EventWindows
from dynsc.perception.tracking.tracker import Tracking
from dynsc.perception.trajectory import FrameQuality, Trajectory
from dynsc.rewards.scorer import Scorer
from dynsc.utils.files import hash_file, write_atomically
from dynsc.validation.perturbations import PERTURBATIONS
from dynsc.video.clip import Frame
from dynsc.video.sources import open_video

CACHE_FORMAT = 2
"""Part of every key. Increment it when the fields of `Tracking` or `Trajectory` change."""
SCORING_SETTINGS = {"name": "", "calibrated": False, "mutation": 0.0, "event_model": None, "reward": None}
"""Constants in place of the settings that a tracking does not depend on."""


class TrackingCache:
    """An entry holds a clip's boxes, embeddings and cues, and stays valid for any reward or fitted model."""

    def __init__(self, scorer: Scorer, directory: Path, fps: float | None = None) -> None:
        self._scorer, self._directory, self._fps = scorer, directory, fps
        self._fingerprint = scorer.get_fingerprint(scorer.preset.model_copy(update=SCORING_SETTINGS))

    def get_tracking(self, path: Path, perturbation: str | None = None) -> Tracking:
        key = json.dumps([CACHE_FORMAT, hash_file(path), self._fps, perturbation, self._fingerprint])
        entry = self._directory / f"{hashlib.sha256(key.encode()).hexdigest()}.npz"
        if not entry.exists():
            try:
                video = open_video(path, self._fps)
                with PERTURBATIONS[perturbation](video) if perturbation else nullcontext(video) as frames:
                    _write_tracking(entry, self._track_subjects(frames))
            except VideoError as error:
                raise DynscError(f"{path}: {error}") from error
        return _read_tracking(entry)

    def _track_subjects(self, video: Iterable[Frame]) -> Tracking:
        return self._scorer.track_subjects(SampledFrames(video, self._scorer.preset.frame_pixels))


def _write_tracking(path: Path, tracking: Tracking) -> None:
    arrays: dict[str, Any] = {}

    def store_array(array: np.ndarray) -> dict[str, str]:
        name = str(len(arrays))
        arrays[name] = array
        return {"array": name}

    structure = json.dumps(asdict(tracking), default=store_array)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, structure=structure, **arrays)


def _read_tracking(path: Path) -> Tracking:
    with np.load(path) as arrays:
        fields = json.loads(
            arrays["structure"].item(),
            object_hook=lambda each: arrays[each["array"]] if "array" in each else each,
        )
    fields["quality"] = FrameQuality(*fields["quality"])
    fields["trajectories"] = [Trajectory(**each) for each in fields["trajectories"]]
    fields["windows"] = [EventWindows(**each) for each in fields["windows"]]
    return Tracking(**fields)
