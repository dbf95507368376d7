"""`WholeFrameScorer`: any selection of the whole-frame measures, in one pass over a video."""

__lazy_modules__ = ["dynsc.whole_frame.encoders", "torch"]

import hashlib
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from dynsc.errors import DynscError
from dynsc.perception.backends import translate_load_errors
from dynsc.perception.presets import hash_local_weights
from dynsc.video.clip import Frame
from dynsc.whole_frame.encoders import ClipEncoder, DinoEncoder, VideoClassifier
from dynsc.whole_frame.measures import (
    DEFAULT_MEASURES,
    MEASURES,
    VIDEO_FEATURES,
    ModelRole,
    VideoFeatures,
    WholeFrameModels,
)
from dynsc.whole_frame.motion import DynamicDegree, FrameSampler, MotionSmoothness, TemporalFlickering

ALGORITHM_VERSION = 1
"""Part of every fingerprint. Increment it with any code change that changes a value."""
BATCH_FRAMES = 16
DEFAULT_MODELS = WholeFrameModels()


class Accumulator(Protocol):
    def add_frame(self, frame: Frame) -> None: ...

    def compute_result(self) -> Any: ...


MOTION_ACCUMULATORS: dict[str, type[Accumulator]] = {
    "temporal_flickering": TemporalFlickering,
    "motion_smoothness": MotionSmoothness,
    "dynamic_degree": DynamicDegree,
}


class WholeFrameScorer:
    """Computes per-video values. Each model is loaded on first use."""

    def __init__(
        self,
        names: Sequence[str] = DEFAULT_MEASURES,
        device: str = "auto",
        models: WholeFrameModels = DEFAULT_MODELS,
    ) -> None:
        """`names` are keys of MEASURES, or VIDEO_FEATURES. Any other name raises `DynscError`."""
        self.names, self.models, self._device = _validate_names(names), models, device
        self._loaded_models: dict[ModelRole, Any] = {}
        self._lock = threading.Lock()

    def get_fingerprint(self, name: str) -> str:
        """Return a cache key for `name`: a digest of the algorithm, and of the model's hub name or files."""
        _validate_names([name])
        digest = hashlib.sha256(str(ALGORITHM_VERSION).encode())
        if role := _get_model_role(name):
            model_name = getattr(self.models, role)
            digest.update(hash_local_weights(Path(model_name)) or model_name.encode())
        return f"{name}@{digest.hexdigest()[:8]}"

    def load_models(self) -> None:
        """Load the models of `names` now. Raises `DynscError` if one can't be loaded."""
        for role in filter(None, map(_get_model_role, self.names)):
            self._get_model(role)

    def score_frames(
        self, frames: Iterable[Frame], prompt: str | None = None, names: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Measure one video.

        Args:
            frames: All of them are used, at their own size and rate. They are iterated once.
            names: The values to compute. The default is the scorer's `names`.

        Returns:
            By name, a float, or `VideoFeatures` for VIDEO_FEATURES. The value is None if the video has too
            few frames, or if the measure needs a prompt and there is none.
        """
        names = self.names if names is None else _validate_names(names)
        has_prompt = bool(prompt and prompt.strip())
        # Measures with the same model share an accumulator.
        keys = {
            name: _get_model_role(name) or name
            for name in names
            if has_prompt or name == VIDEO_FEATURES or not MEASURES[name].needs_prompt
        }
        accumulators = {key: self._create_accumulator(name) for name, key in keys.items()}
        for frame in frames:
            for accumulator in accumulators.values():
                accumulator.add_frame(frame)
        results = {key: accumulator.compute_result() for key, accumulator in accumulators.items()}

        values: dict[str, Any] = dict.fromkeys(names)
        for name, key in keys.items():
            if (result := results[key]) is None:
                continue
            if name == "prompt_alignment":
                values[name] = float((result @ self._get_model("clip").embed_text(prompt)).mean())
            elif name in ("subject_consistency", "background_consistency"):
                values[name] = compute_consistency(result)
            else:
                values[name] = result
        return values

    def _create_accumulator(self, name: str) -> Accumulator:
        role = _get_model_role(name)
        if role is None:
            return MOTION_ACCUMULATORS[name]()
        model = self._get_model(role)
        return _ClipFeatures(model) if role == "video" else _FrameEmbeddings(model)

    def _get_model(self, role: ModelRole) -> Any:
        with self._lock:
            if role not in self._loaded_models:
                model_class = {"subject": DinoEncoder, "clip": ClipEncoder, "video": VideoClassifier}[role]
                model_name = getattr(self.models, role)
                with translate_load_errors(model_name):
                    self._loaded_models[role] = model_class(model_name, self._device)
            return self._loaded_models[role]


def compute_consistency(embeddings: np.ndarray) -> float | None:
    """Return the mean similarity of unit vectors (T, D) to the previous and the first, each clamped at 0."""
    if len(embeddings) < 2:
        return None
    similarities = [(embeddings[1:] * others).sum(1) for others in (embeddings[:-1], embeddings[0])]
    return float(np.clip(similarities, 0, 1).mean())


class _FrameEmbeddings:
    """Accumulates the embeddings (T, D) of all frames."""

    def __init__(self, encoder: "DinoEncoder | ClipEncoder") -> None:
        self._encoder = encoder
        self._pending: list[Tensor] = []
        self._batches: list[np.ndarray] = []

    def add_frame(self, frame: Frame) -> None:
        self._pending.append(self._encoder.preprocess_frame(frame.pixels))
        if len(self._pending) == BATCH_FRAMES:
            self._embed_pending()

    def compute_result(self) -> np.ndarray | None:
        if self._pending:
            self._embed_pending()
        return np.concatenate(self._batches).astype(float) if self._batches else None

    def _embed_pending(self) -> None:
        self._batches.append(self._encoder.embed_images(self._pending))
        self._pending = []


class _ClipFeatures:
    """Accumulates a classifier's mean outputs over a video's consecutive full clips, at about 8 fps."""

    def __init__(self, classifier: "VideoClassifier") -> None:
        self._classifier, self._sampler = classifier, FrameSampler()
        self._pending: list[Tensor] = []
        self._outputs: list[tuple[np.ndarray, np.ndarray]] = []

    def add_frame(self, frame: Frame) -> None:
        if self._sampler.select_frame(frame):
            self._pending.append(self._classifier.preprocess_frame(frame.pixels))
        if len(self._pending) == self._classifier.clip_length:
            self._outputs.append(self._classifier.classify_clip(self._pending))
            self._pending = []

    def compute_result(self) -> VideoFeatures | None:
        if not self._outputs:  # a video shorter than one clip is stretched by repeating frames
            if not self._pending:
                return None
            indices = np.linspace(0, len(self._pending) - 1, self._classifier.clip_length).round().astype(int)
            self._outputs.append(self._classifier.classify_clip([self._pending[index] for index in indices]))
        embeddings, logits = zip(*self._outputs, strict=True)
        return {"embedding": np.mean(embeddings, axis=0).tolist(), "logits": np.mean(logits, axis=0).tolist()}


def _get_model_role(name: str) -> ModelRole | None:
    return "video" if name == VIDEO_FEATURES else MEASURES[name].model_role


def _validate_names(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise DynscError(f"names must be a list of measure names, got the string '{names}'")
    for name in names:
        if name not in MEASURES and name != VIDEO_FEATURES:
            raise DynscError(f"unknown whole-frame measure '{name}'; expected one of {', '.join(MEASURES)}")
    return tuple(dict.fromkeys(names))
