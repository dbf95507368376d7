"""Deterministic batching of one network's inputs across concurrently scored videos.

Kernels are selected by the batch's shape, and round differently. So either each request runs as its own
batch, or all batches have one shape and a row's slot in the batch depends only on its own request.
"""

__lazy_modules__ = ["dynsc.utils.devices"]

import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynsc.perception.backends.protocol import Detection, Detector, Embedder, PatchEmbedder
from dynsc.utils.devices import resolve_device

GPU_BATCH_FRAMES = 8
CROPS_PER_FRAME = 4


@dataclass(eq=False)
class _Request:
    frame_shape: tuple[int, ...]
    rows: Sequence[Any]
    pending_rows: list[deque[int]]
    """For each batch slot, the indices of the rows that have not run yet."""
    results: dict[int, Any] = field(default_factory=dict)


class BatchExecutor:
    """Runs a model on one thread. With a positive `batch_size`, it fills batches from all pending requests.

    `batches`, `shared_batches` (those with rows of several requests) and `rows` are running counts.
    """

    def __init__(self, model: Callable[[Sequence[Any]], Any], batch_size: int = 0) -> None:
        self._model, self.batch_size = model, batch_size
        self._thread = ThreadPoolExecutor(1, "dynsc-model")
        self._requests: list[_Request] = []
        self._lock = threading.Lock()
        self.batches = self.shared_batches = self.rows = 0

    def __call__(self, rows: Any, first_frame: np.ndarray) -> Any:
        """Return the model's output for each row. Only requests with one frame size share a batch."""
        if not self.batch_size:
            return self._thread.submit(self._run_model, rows, len(rows)).result()
        first_slot = zlib.crc32(first_frame[::16, ::16].tobytes())
        first_rows = [(slot - first_slot) % self.batch_size for slot in range(self.batch_size)]
        pending_rows = [deque(range(row, len(rows), self.batch_size)) for row in first_rows]
        request = _Request(first_frame.shape, rows, pending_rows)
        with self._lock:
            self._requests.append(request)
        return self._thread.submit(self._complete_request, request).result()

    def _complete_request(self, request: _Request) -> list[Any]:
        try:
            while any(request.pending_rows):
                with self._lock:
                    others = [
                        other
                        for other in self._requests
                        if other is not request and other.frame_shape == request.frame_shape
                    ]
                try:
                    self._run_batch([request, *others])
                except Exception:
                    if not others:
                        raise
                    self._run_batch([request])  # another request's row may have caused the error
        finally:
            with self._lock:
                self._requests.remove(request)
        return [request.results[row] for row in range(len(request.rows))]

    def _run_batch(self, requests: list[_Request]) -> None:
        """Assign each slot to the first request with a row for it, and pad the other slots with a copy."""
        assignments = {
            slot: request
            for request in requests[::-1]
            for slot, indices in enumerate(request.pending_rows)
            if indices
        }
        rows = {slot: request.rows[request.pending_rows[slot][0]] for slot, request in assignments.items()}
        padding = rows[min(rows)]
        results = self._run_model([rows.get(slot, padding) for slot in range(self.batch_size)], len(rows))
        for slot, request in assignments.items():
            request.results[request.pending_rows[slot].popleft()] = results[slot]
        self.shared_batches += len(set(assignments.values())) > 1

    def _run_model(self, batch: Sequence[Any], row_count: int) -> Any:
        results = self._model(batch)
        self.batches, self.rows = self.batches + 1, self.rows + row_count
        return results


class SharedDetector:
    """A thread-safe `Detector`."""

    def __init__(self, detector: Detector, batch_frames: int) -> None:
        self.labels, self.identity = detector.labels, detector.identity
        self.executor = BatchExecutor(lambda batch: detector.detect(np.asarray(batch)), batch_frames)

    def detect(self, frames: np.ndarray) -> list[list[Detection]]:
        return self.executor(frames, frames[0])


class SharedEmbedder:
    """A thread-safe `Embedder`."""

    def __init__(self, embedder: Embedder, batch_frames: int) -> None:
        self.identity = embedder.identity
        self.executor = BatchExecutor(embedder.embed, batch_frames * CROPS_PER_FRAME)

    def embed(self, subjects: Sequence[tuple[np.ndarray, Detection]]) -> np.ndarray:
        return np.asarray(self.executor(subjects, subjects[0][0]))


class SharedPatchEmbedder:
    """A thread-safe `PatchEmbedder`. Each request is already a full batch of one video's frames."""

    def __init__(self, embedder: PatchEmbedder) -> None:
        self.executor = BatchExecutor(lambda arguments: embedder.embed_patches(*arguments))

    def embed_patches(self, frames: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        return self.executor((frames, grid), frames[0])


def resolve_batch_frames(requested: int | None, device: str) -> int:
    """The default is 0 on a CPU, where a larger batch is no faster per frame and padding costs time."""
    return requested if requested is not None else GPU_BATCH_FRAMES * (resolve_device(device).type != "cpu")
