"""A scorer for many variants of one video, which caches its networks' outputs by frame and by crop."""

import hashlib
from collections.abc import Sequence

import numpy as np

from dynsc.perception.backends.protocol import Detection, Detector, Embedder
from dynsc.perception.presets import Preset
from dynsc.rewards.registry import RewardContext, RewardRegistry
from dynsc.rewards.scorer import Scorer


class CachingScorer(Scorer):
    """The cache is unbounded (one embedding per distinct crop), so this is not suitable for a server."""

    def __init__(self, preset: Preset, device: str = "auto") -> None:
        super().__init__(preset, device)
        self._device = device
        if "detector" in self.executors:
            self._detector = _CachingDetector(self._detector)
        if "embedder" in self.executors:
            self._embedder = _CachingEmbedder(self._embedder)

    def set_preset(self, preset: Preset) -> None:
        """Switch to a preset with other thresholds for the same models, keeping the cache."""
        self.preset, self.fingerprint = preset, self.get_fingerprint(preset)
        self.terms = RewardRegistry(RewardContext(preset, self._device))


class _CachingDetector:
    def __init__(self, detector: Detector) -> None:
        self._detector, self.labels, self.identity = detector, detector.labels, detector.identity
        self._cache: dict[bytes, list[Detection]] = {}

    def detect(self, frames: np.ndarray) -> list[list[Detection]]:
        keys = [_hash_arrays(frame) for frame in frames]
        misses = {key: index for index, key in enumerate(keys) if key not in self._cache}
        rows = (
            dict(zip(misses, self._detector.detect(frames[list(misses.values())]), strict=True))
            if misses
            else {}
        )
        # Masks are too large to cache.
        self._cache |= {key: row for key, row in rows.items() if all(each.mask is None for each in row)}
        return [rows[key] if key in rows else self._cache[key] for key in keys]


class _CachingEmbedder:
    def __init__(self, embedder: Embedder) -> None:
        self._embedder, self.identity = embedder, embedder.identity
        self._cache: dict[bytes, np.ndarray] = {}

    def embed(self, subjects: Sequence[tuple[np.ndarray, Detection]]) -> np.ndarray:
        keys = [
            _hash_arrays(frame[detection.window], detection.estimate_mask()) for frame, detection in subjects
        ]
        misses = {key: subject for key, subject in zip(keys, subjects, strict=True) if key not in self._cache}
        if misses:
            self._cache |= zip(misses, self._embedder.embed(list(misses.values())), strict=True)
        return np.array([self._cache[key] for key in keys])


def _hash_arrays(*arrays: np.ndarray) -> bytes:
    return hashlib.sha256(b"".join(str(array.shape).encode() + array.tobytes() for array in arrays)).digest()
